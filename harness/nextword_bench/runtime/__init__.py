"""The CPU and CUDA runtimes of `fast`, and the static-shape step that `cached` replays as a CUDA graph."""
