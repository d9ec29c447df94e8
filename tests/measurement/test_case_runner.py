"""Tests of runners in the test's own process, on a fake clock."""

from types import SimpleNamespace

import pytest
import torch

from nextword_bench import entry
from nextword_bench.config.suite_expansion import expand_suite
from nextword_bench.config.suite_reader import read_suite
from nextword_bench.measurement import case_runner, timer
from nextword_bench.measurement.case_runner import CaseRunner
from nextword_bench.measurement.decoder_io import GenerateInput
from nextword_bench.measurement.measurements import Measurement, average_by_sample
from nextword_bench.tasks.generate_runner import GenerateRunner
from nextword_bench.tasks.loader import create_driver


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now_ms=0)
    monkeypatch.setattr(timer, "time", SimpleNamespace(perf_counter_ns=lambda: clock.now_ms * 10**6))
    return clock


@pytest.fixture
def case(get_tiny_model):
    suite = read_suite(None, {"model": get_tiny_model(), "new_tokens": 1})
    (case,) = expand_suite(suite, ["cpu"], torch.get_num_threads())
    return case


class FakeRunner(CaseRunner):
    """A runner with only the required methods. Its input lists the durations of its operations, in ms."""

    def __init__(self, clock):
        super().__init__()
        self.clock = clock
        self.call_count = 0

    def _create_decoder(self):
        return None

    def _run_input(self, item, invoke, new_tokens):
        def run_operations(on_step):
            for duration_ms in item:
                self.clock.now_ms += duration_ms
                on_step()
            return sum(item)

        self.call_count += 1
        self.clock.now_ms += 1000  # preparation, which must not be timed
        return invoke(run_operations)

    def count_operations(self, item):
        return len(item)


@pytest.fixture
def fake_runner(clock, case):
    runner = FakeRunner(clock)
    runner.load(case)
    runner.set_up()
    return runner


def test_default_methods_time_only_the_invoked_call(fake_runner):
    assert fake_runner.time_first_call([30, 50]).values == [Measurement("first_call_ms", 40)]
    output, measurements = fake_runner.time_sample([10, 20], 7)
    assert (output, measurements.values) == (30, [Measurement("latency_ms", 15, 7)])


def test_sample_is_rehearsed_only_after_a_short_call(fake_runner):
    call_counts = []
    for item in [10], [60], [60]:
        fake_runner.time_sample(item, 0)
        call_counts.append(fake_runner.call_count)
    assert call_counts == [2, 4, 5]


def test_rehearsal_is_reported_beside_the_timed_call(fake_runner):
    _, measurements = fake_runner.time_sample_with_rehearsal([10, 20], 7)
    assert measurements.values == [Measurement("latency_ms", 15, 7), Measurement("warmup_ms", 15, 7)]
    assert fake_runner.time_segments([10, 20], None, stepwise=False, rehearse=True).rehearsal_ms == 15


def test_p95_includes_stalls_in_warmup_calls():
    measurements = [Measurement("latency_ms", 100, sample) for sample in range(12)]
    measurements += [Measurement("warmup_ms", 100 if sample % 4 else 500, sample) for sample in range(12)]
    metrics = dict(create_driver("generate").derive_timing_metrics(measurements))
    assert (metrics["latency_ms"].value, metrics["latency_p95_ms"].value) == (100, 500)


@pytest.mark.parametrize(("stepwise", "expected_ms"), [(False, [15]), (True, [5, 10, 0])])
def test_segments_are_per_operation(fake_runner, monkeypatch, stepwise, expected_ms):
    suspensions = []
    monkeypatch.setattr(case_runner, "suspend_call", lambda: suspensions.append(None))
    call = fake_runner.time_segments([10, 20], None, stepwise, rehearse=False)
    assert [segment.elapsed_ms for segment in call.segments] == expected_ms
    assert len(suspensions) == len(call.step_token_counts) == len(expected_ms) - 1


def test_cost_of_new_shape_is_excluded_from_samples(clock, case, monkeypatch):
    seen_shapes = set()

    def decode_with_compilation(request, on_step):
        clock.now_ms += 60 if request.tokens.shape in seen_shapes else 260
        seen_shapes.add(request.tokens.shape)
        return torch.cat([request.tokens, request.tokens[:, :1]], dim=1)

    monkeypatch.setattr(entry, "make_decoder", lambda name, model, arguments: decode_with_compilation)
    runner = GenerateRunner()
    runner.load(case)
    runner.set_up()
    assert runner.time_first_call(GenerateInput([[1]], 0)).values == [Measurement("first_call_ms", 260)]
    for sample, prompt in enumerate([[2], [1, 2], [1, 2, 3]]):
        item = GenerateInput([prompt], 0)
        assert runner.time_warm_up(item) == ([260] if sample else [])
        _, measurements = runner.time_sample(item, sample)
        assert average_by_sample(measurements.values, "latency_ms") == {sample: 60}
