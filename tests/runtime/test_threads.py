"""Tests of `run_on_threads`, with torch's OpenMP threads and with the fallback pool."""

from functools import partial

import numpy as np
import pytest
from numba import njit

from nextword_bench.runtime import threads
from nextword_bench.runtime.intrinsics import increment_counter, load_counter, yield_thread

pytestmark = pytest.mark.slow


@njit
def wait_for_all_threads(arrival_count, seen_counts):
    index = increment_counter(arrival_count)
    for _ in range(10**8):
        seen_counts[index] = load_counter(arrival_count)
        if seen_counts[index] == len(seen_counts):
            break
        yield_thread()


wait_in_parallel = threads.define_parallel_call(wait_for_all_threads)


@njit(nogil=True)
def start_threads(arrival_count, seen_counts, openmp_address, thread_count):
    if thread_count == 1:
        wait_for_all_threads(arrival_count, seen_counts)
    else:
        wait_in_parallel(openmp_address, thread_count, (arrival_count, seen_counts))


@pytest.mark.parametrize("has_openmp", [True, False])
def test_function_runs_on_two_threads_concurrently(monkeypatch, has_openmp):
    if not has_openmp:
        monkeypatch.setattr(threads, "_find_openmp_address", lambda: None)
    seen_counts = np.zeros(2, np.int64)
    threads.run_on_threads(partial(start_threads, np.zeros(1, np.int64), seen_counts), thread_count=2)
    assert seen_counts.tolist() == [2, 2]
