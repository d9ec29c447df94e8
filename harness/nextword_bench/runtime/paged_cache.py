"""A paged KV cache. Beams share pages by copy-on-write, so reordering them copies at most one page a row."""

import numpy as np

from nextword_bench.models.huggingface.kv_cache import compute_reserved_length
from nextword_bench.runtime.cpu_layout import Array, allocate_aligned, round_up
from nextword_bench.runtime.cpu_tiles import PANEL_WIDTH

_PAGE_SIZE = PANEL_WIDTH  # in positions, so that the keys of a page are one panel
_UNALLOCATED = -1


def create_empty_pool(total_head_count: int, head_size: int) -> Array:
    """Return a pool of zero pages, for `total_head_count` heads over all layers."""
    # With an even head count, the pages of one head would all map to the same few sets of the CPU's cache.
    return allocate_aligned([0, total_head_count | 1, 2, _PAGE_SIZE, round_up(head_size)])


class PagedCache:
    """A pool of pages, and the page table that lists each row's pages in order."""

    def __init__(self, row_count: int, capacity: int, pool: Array) -> None:
        """Create an empty page table. `pool` may have zero pages, or stale data from an earlier call."""
        self._capacity = capacity
        self.page_table = np.full((row_count, _count_pages(capacity)), _UNALLOCATED)
        self.pool = pool
        # For each row, the indices of the pages that are known to be unshared.
        self._writable_ranges: list[range] = []

    def get_key_view(self) -> Array:
        """Return the pool with the last two dimensions that its keys have: they are stored transposed."""
        return self.pool.reshape(*self.pool.shape[:3], self.pool.shape[4], _PAGE_SIZE)

    def extend_capacity(self, capacity: int) -> None:
        """Widen the page table to `capacity` positions a row."""
        added_count = _count_pages(capacity) - self.page_table.shape[1]
        self.page_table = np.pad(self.page_table, [(0, 0), (0, added_count)], constant_values=_UNALLOCATED)
        self._capacity = capacity

    def select_rows(self, rows: Array) -> None:
        self.page_table = self.page_table[rows]
        self._writable_ranges = []

    def allocate_pages(self, starts: list[int], stops: list[int]) -> None:
        """Give each row unshared pages for its positions from `starts` to `stops`."""
        ranges = [
            range(start // _PAGE_SIZE, _count_pages(stop)) for start, stop in zip(starts, stops, strict=True)
        ]
        if ranges == self._writable_ranges:
            return
        self._writable_ranges = ranges
        self._grow_pool(max(stops))
        allocated_pages = self.page_table[self.page_table != _UNALLOCATED]
        reference_counts = np.bincount(allocated_pages, minlength=len(self.pool))
        free_pages = iter(np.flatnonzero(reference_counts == 0))
        for pages, indices in zip(self.page_table, ranges, strict=True):
            for index in indices:
                page = pages[index]
                if page == _UNALLOCATED:
                    pages[index] = next(free_pages)
                elif reference_counts[page] > 1:
                    pages[index] = next(free_pages)
                    reference_counts[page] -= 1
                    self.pool[pages[index]] = self.pool[page]

    def _grow_pool(self, length: int) -> None:
        """Make the pool large enough for `length` positions in every row."""
        row_count = len(self.page_table)
        if row_count * _count_pages(length) <= len(self.pool):
            return
        # A page becomes resident only when it is written, and the lowest free page is always used first.
        reserved_length = max(length, compute_reserved_length(length, self._capacity))
        used_pages = self.pool[: self.page_table.max() + 1]
        self.pool = allocate_aligned([row_count * _count_pages(reserved_length), *self.pool.shape[1:]])
        self.pool[: len(used_pages)] = used_pages


def _count_pages(position_count: int) -> int:
    return -(-position_count // _PAGE_SIZE)
