"""The order in which a guard times a workload's samples, so that few calls span the prompts' lengths."""

from collections import deque
from collections.abc import Iterator

from nextword_bench.tasks.prompt_workload import GenerateWorkload
from nextword_bench.tasks.protocol import Workload


class SampleOrder:
    """A mapping from positions to samples: the longest prompt, the shortest, then ever finer quantiles.

    It is the identity if the workload has no prompts, or if they all have the same length.
    """

    def __init__(self, workload: Workload) -> None:
        self._workload = workload
        self._samples = _order_by_length(workload) if isinstance(workload, GenerateWorkload) else []

    def get_sample(self, position: int) -> int:
        if not self._samples:
            return position
        cycle_index, index = divmod(position, len(self._samples))
        return cycle_index * len(self._samples) + self._samples[index]

    def count_prompts(self, samples: set[int]) -> int:
        """Return the number of distinct prompts in `samples`, or of distinct inputs if they have none."""
        items = [self._workload.get_input(sample) for sample in samples]
        if isinstance(self._workload, GenerateWorkload):
            return len({tuple(prompt) for item in items for prompt in item.prompts})
        return len(set(map(repr, items)))


def _order_by_length(workload: GenerateWorkload) -> list[int]:
    """Return the samples of one pass over the pool, or an empty list if the lengths are all equal."""
    if len(set(map(len, workload.pool))) == 1:
        return []
    samples = range(workload.samples_per_pass)
    lengths = [list(map(len, workload.get_input(sample).prompts)) for sample in samples]
    ascending = sorted(samples, key=lambda sample: max(lengths[sample]))
    shortest = min(ascending, key=lambda sample: min(lengths[sample]))
    inner_samples = (ascending[index] for index in _generate_midpoints(len(ascending) - 1))
    return list(dict.fromkeys([ascending[-1], shortest, *inner_samples, ascending[0]]))


def _generate_midpoints(last_index: int) -> Iterator[int]:
    """Yield every index between 0 and `last_index`, both excluded, by breadth-first bisection."""
    intervals = deque([(0, last_index)])
    while intervals:
        low, high = intervals.popleft()
        if high - low > 1:
            middle = (low + high) // 2
            yield middle
            intervals += [(middle, high), (low, middle)]
