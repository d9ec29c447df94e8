"""Worker processes and typed remote calls. This package knows nothing of benchmarks."""
