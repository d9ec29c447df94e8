"""Paired trials and slowdown attribution, with fake workers that advance a fake clock."""

import os
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from nextword_bench.config.suite_expansion import expand_suite
from nextword_bench.config.suite_reader import read_suite
from nextword_bench.config.thresholds import RegressionLimits
from nextword_bench.errors import WorkerError, WorkerTimeoutError
from nextword_bench.guard.attribution import attribute_slowdowns
from nextword_bench.guard.case_comparison import CaseComparison
from nextword_bench.guard.paired_trial import PairedTrial
from nextword_bench.guard.revision import Revision, RevisionFailedError, RevisionRun
from nextword_bench.guard.sequential import MetricTest
from nextword_bench.measurement.case_runner import SegmentedCall
from nextword_bench.measurement.diagnostics import Diagnostics
from nextword_bench.measurement.measurements import MeasurementSet, TimedSegment
from nextword_bench.measurement.timer import select_core
from nextword_bench.results.schema import CaseRecord
from nextword_bench.results.verdicts import Verdict
from nextword_bench.workers.source_checkout import SourceCheckout

(CASE,) = expand_suite(read_suite(None, {"model": "any"}), ["cpu"], 1)
WORKLOAD = SimpleNamespace(memory_input=None, get_input=lambda sample: sample)
CHECKOUT = SourceCheckout(Path("/repository"), Path("/checkout"))
TIMEOUT_S = 10


class FakeWorker:
    """A pool, its worker and the worker's runner in one object. Every segment takes one second."""

    def __init__(self, step_token_counts, clock):
        self.step_token_counts = step_token_counts
        self.clock = clock
        self.step_index = 0
        self.stepwise_flags = []  # of the completed calls
        self.call_options = []  # `rehearse` and `core` of the completed calls
        self.latency_ms = 20.0
        self.timeout = None
        self.warmup_latencies_ms = []  # of the calls that every warm-up makes
        self.get_resident_mb = lambda call_count: 100

    def start_worker(self, factory, extra_preload_module=None):
        return self

    def get_proxy(self, timeout):
        self.timeout = timeout
        return self

    def close(self): ...

    def load(self, case):
        return "revision"

    def set_up(self, for_memory_pass):
        return MeasurementSet()

    def time_first_call(self, item):
        return MeasurementSet()

    def list_checkout_files(self):
        return []

    def replace_seen_prompts(self, item):
        return item

    def time_warm_up(self, item, new_tokens):
        return self.warmup_latencies_ms

    def measure_resident_mb(self):
        return self.get_resident_mb(len(self.stepwise_flags))

    def take_diagnostics(self):
        return Diagnostics()

    def measure_latency_ms(self, item):
        return self.latency_ms

    def measure_costs(self, *arguments, **keywords):
        raise WorkerError(f"no profiler in {CHECKOUT.directory / 'decoder.py'}")

    def time_segments(self, item, new_tokens, stepwise, rehearse, core):
        self.clock.now_s += min(1, self.timeout)
        if self.timeout < 1:
            raise WorkerTimeoutError("timed out: no response")
        if stepwise and self.step_index < len(self.step_token_counts):
            self.step_index += 1
            return None
        self.step_index = 0
        self.stepwise_flags.append(stepwise)
        token_counts = self.step_token_counts if stepwise else []
        self.call_options.append((rehearse, core))
        segments = [TimedSegment(20.0, 0.0)] * (len(token_counts) + 1)
        return SegmentedCall("output", segments, token_counts, 0, self.latency_ms, len(self.call_options))


@pytest.fixture
def create_runs(monkeypatch):
    """A function that returns the base's and the new revision's run, given the tokens of their steps."""
    clock = SimpleNamespace(now_s=0)
    monkeypatch.setattr(time, "monotonic", lambda: clock.now_s)

    def create_run(name, step_token_counts):
        revision = Revision(name, CHECKOUT, FakeWorker(step_token_counts, clock))
        return RevisionRun(revision, CaseRecord(id=CASE.id, case=CASE), WORKLOAD, TIMEOUT_S)

    return lambda base_steps, new_steps: (create_run("base", base_steps), create_run("new", new_steps))


def time_stepwise_pairs(*runs, screens_calls=False):
    test = MetricTest("latency_ms", 0.05, screens_calls=screens_calls)
    with PairedTrial(runs) as trial:
        trial.start_workers()
        return trial.time_pairs(test, stepwise=True, has_time=lambda: False)


def test_equal_steps_are_interleaved_with_separate_timeouts(create_runs):
    steps = [1, 5, 1, 3, 1, 1, 2]
    pairs = time_stepwise_pairs(*create_runs(steps, steps))
    assert [len(pair) for pair in pairs] == [len(steps) + 1] * 3


@pytest.mark.parametrize("new_steps", [[1, 2, 2, 3], [1, 2, 5]])
def test_unequal_steps_fall_back_to_pairing_calls(create_runs, new_steps):
    base, new = create_runs([1, 5, 2], new_steps)
    assert [len(pair) for pair in time_stepwise_pairs(base, new)] == [1, 1, 1]
    assert new.revision.pool.stepwise_flags == [True, False, False]
    assert new.times_ms == {"latency_ms": [20 * (len(new_steps) + 1), 20, 20]}


@pytest.mark.parametrize(("latency_ms", "expected_rehearsal"), [(9, True), (11, False)])
def test_second_call_shares_core_and_short_calls_are_rehearsed(create_runs, latency_ms, expected_rehearsal):
    base, new = create_runs([], [])
    new.revision.pool.latency_ms = latency_ms
    time_stepwise_pairs(base, new)
    rehearsals = [False, expected_rehearsal, expected_rehearsal]
    assert base.revision.pool.call_options == [(rehearse, None) for rehearse in rehearsals]
    assert new.revision.pool.call_options == list(zip(rehearsals, [1, 2, 3], strict=True))


@pytest.mark.skipif(sys.platform != "linux", reason="needs sched_setaffinity")
def test_selecting_core_leaves_affinity_unchanged():
    allowed_cores = os.sched_getaffinity(0)
    for core in (None, min(allowed_cores), max(allowed_cores) + 1):
        assert select_core(core) in allowed_cores
        assert os.sched_getaffinity(0) == allowed_cores


def test_first_trial_is_long_and_records_warmups(create_runs):
    base, new = create_runs([], [])
    new.revision.pool.warmup_latencies_ms = [70.0]
    trial = time_stepwise_pairs(base, new, screens_calls=True)
    assert trial.compute_complete_times(subtract_waits=False) == [(20, 90)] * 11


@pytest.mark.parametrize(
    ("get_resident_mb", "expected_growth_mb"),
    [
        pytest.param(lambda call_count: 100 + 1.5 * call_count, 1.5, id="leak"),
        pytest.param(lambda call_count: 100 + 10 * min(call_count, 4), 0, id="bounded cache"),
        pytest.param(lambda call_count: None, None, id="unreadable"),
    ],
)
def test_only_sustained_memory_growth_counts(create_runs, get_resident_mb, expected_growth_mb):
    base, new = create_runs([], [])
    new.revision.pool.get_resident_mb = get_resident_mb
    time_stepwise_pairs(base, new, screens_calls=True)
    assert [run.min_values.get("memory_growth_mb") for run in (base, new)] == [0, expected_growth_mb]


def test_timeout_covers_all_steps_of_a_call(create_runs):
    base, new = create_runs([1] * 3, range(10**9))
    with pytest.raises(RevisionFailedError):
        time_stepwise_pairs(base, new)
    assert new.record.note.startswith(f"timed out: a call took over {TIMEOUT_S} s")
    assert (base.record.status, new.revision.pool.step_index) == (None, TIMEOUT_S)


def test_profiler_failure_leaves_records_unchanged(create_runs):
    base, new = create_runs([], [])
    comparison = CaseComparison([], base, new, RegressionLimits(), reference=None)
    regression = Verdict(case=CASE.id, metric="latency_ms", base=10, new=20, ratio=2, verdict="regressed")
    deltas, notes = attribute_slowdowns([comparison], [regression])
    assert (deltas, notes) == ([], [f"{CASE.id} could not be profiled: no profiler in decoder.py"])
    assert (base.record.status, new.record.status) == (None, None)

    inconclusive = regression.model_copy(update={"verdict": "inconclusive"})
    assert attribute_slowdowns([comparison], [inconclusive]) == ([], [])
