"""Sliding windows over a token sequence that is too long for one forward pass."""

from collections.abc import Iterator
from typing import NamedTuple


class Window(NamedTuple):
    """The slice `tokens[start:stop]`, of which the last `target_count` tokens are scored."""

    start: int
    stop: int
    target_count: int


def iter_sliding_windows(length: int, size: int, stride: int) -> Iterator[Window]:
    """Yield windows of at most `size` tokens that score each of `length` tokens but the first exactly once.

    Each window after the first has at most `stride` targets, and the preceding tokens as context.
    """
    if not 0 < stride < size:
        raise ValueError(f"a window of {size} needs a stride from 1 to {size - 1}, not {stride}")
    next_target = 1
    while next_target < length:
        stop = min(length, max(size, next_target + stride))
        yield Window(max(0, stop - size), stop, stop - next_target)
        next_target = stop
