"""Captures functions of static tensors as CUDA graphs."""

import gc
from collections.abc import Callable, Hashable, Sequence
from functools import cache

import torch
from torch import Tensor

_MAX_GRAPHS = 8  # in one cache: one for each strategy, and one for each bucket of prompt lengths


class GraphCache:
    """The graphs over one set of static tensors. They share a memory pool, so they run one at a time."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._replays: dict[Hashable, Callable[[], Tensor]] = {}
        self._pool = torch.cuda.graph_pool_handle() if device.type == "cuda" else None

    def replay(self, key: Hashable, function: Callable[[], Tensor], mutated: Sequence[Tensor] = ()) -> Tensor:
        """Replay the graph for `key`, which is captured from `function` at its first use.

        `mutated` lists the inputs that `function` overwrites. The result is valid until the next replay.
        """
        replay = self._replays.pop(key, None) or self._capture_graph(function, mutated)
        self._replays[key] = replay
        if len(self._replays) > _MAX_GRAPHS:
            del self._replays[next(iter(self._replays))]
        return replay()

    def _capture_graph(
        self, function: Callable[[], Tensor], mutated: Sequence[Tensor]
    ) -> Callable[[], Tensor]:
        if self._device.type != "cuda":
            return function
        # Outside inference mode, or the generator's graph state would be unusable in the caller's own graphs.
        with torch.cuda.device(self._device), torch.inference_mode(False), torch.no_grad():
            stream, graph = _get_capture_stream(self._device), torch.cuda.CUDAGraph()
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                _run_warm_up(function, mutated, self._device)
            torch.cuda.current_stream().wait_stream(stream)
            was_collecting = gc.isenabled()
            gc.disable()  # freeing an unreferenced graph would invalidate the capture
            try:
                with torch.cuda.graph(graph, pool=self._pool, stream=stream):
                    output = function()
            finally:
                if was_collecting:
                    gc.enable()

        def replay_graph() -> Tensor:
            graph.replay()
            return output

        return replay_graph


@cache
def _get_capture_stream(device: torch.device) -> torch.cuda.Stream:
    """Return one stream for each device: cuBLAS keeps a workspace for every stream that it has seen."""
    return torch.cuda.Stream(device)


def _run_warm_up(function: Callable[[], Tensor], mutated: Sequence[Tensor], device: torch.device) -> None:
    """Call `function` so that libraries compile and allocate before the capture, then restore `mutated`."""
    snapshots = [tensor.clone() for tensor in mutated]
    with torch.random.fork_rng([device]):
        function()
    for tensor, snapshot in zip(mutated, snapshots, strict=True):
        tensor.copy_(snapshot)
