"""Attribution of time to phases, on a fake clock that only the test advances."""

import time

import pytest
import torch
from transformers import Cache, PreTrainedModel

from nextword_bench.config.strategy import Strategy
from nextword_bench.decoders.factory import make_decoder
from nextword_bench.generation import sampling
from nextword_bench.generation.request import GenerationRequest, ignore_step
from nextword_bench.models.loader import load_model
from nextword_bench.models.uncached import UncachedModel
from nextword_bench.profiling.hooks import BoundaryHooks
from nextword_bench.profiling.phase_timer import PhaseTimer

STEP_COUNT = 4


class FakeClock:
    def __init__(self):
        self.now_ms = 0

    def advance_ms(self, duration_ms):
        self.now_ms += duration_ms

    def add_cost(self, function, cost_ms):
        """Return `function` wrapped so that every call advances the clock by `cost_ms`."""

        def call_with_cost(*arguments, **keywords):
            self.advance_ms(cost_ms)
            return function(*arguments, **keywords)

        return call_with_cost


@pytest.fixture
def clock(monkeypatch):
    fake_clock = FakeClock()
    monkeypatch.setattr(time, "perf_counter_ns", lambda: int(1e6 * fake_clock.now_ms))
    return fake_clock


@pytest.fixture(scope="module")
def model(get_tiny_model):
    return load_model(get_tiny_model(), "cpu", "float32")


def make_request(model, strategy):
    return GenerationRequest.from_prompts(model, [[5, 6, 7]], STEP_COUNT, Strategy.parse(strategy), False)


def measure_spans_ms(model, call):
    """Return the nonzero durations of `call` by span kind."""
    hooks, timer = BoundaryHooks(), PhaseTimer(model.info.vocabulary_size, "cpu")
    with torch.inference_mode(), hooks.hook_models(), hooks.attach_listener(timer):
        timer.time_phases(call)
    return {kind: duration_ms for kind, duration_ms in timer.compute_durations_ms().items() if duration_ms}


@pytest.mark.parametrize("decoder_name", ["hf", "cached"])
@pytest.mark.parametrize("strategy", ["greedy", "num_beams=2"])
def test_time_is_attributed_to_its_phase(model, clock, monkeypatch, decoder_name, strategy):
    monkeypatch.setattr(model.module.lm_head, "forward", clock.add_cost(model.module.lm_head.forward, 1000))
    monkeypatch.setattr(Cache, "update", clock.add_cost(Cache.update, 10))
    request, decode = make_request(model, strategy), make_decoder(decoder_name, model)
    spans_ms = measure_spans_ms(model, lambda: decode(request, clock.add_cost(ignore_step, 1)))
    assert spans_ms == {"prefill": 1000, "forward": 3000, "cache": STEP_COUNT * 2 * 10, "python": STEP_COUNT}
    assert "__call__" not in vars(PreTrainedModel)  # the hooks were removed


def test_state_classes_of_this_package_are_hooked(model, clock, monkeypatch):
    """`create_state` runs outside the module, so only the hook on the uncached state can attribute it."""
    state = UncachedModel(model).create_state(torch.ones(1, 1, dtype=torch.long), STEP_COUNT)
    monkeypatch.setattr(model, "create_state", clock.add_cost(model.create_state, 100))

    def decode():
        for _ in range(STEP_COUNT):
            state.forward_tokens(torch.tensor([[5]]))

    assert measure_spans_ms(model, decode) == {"prefill": 100, "forward": 300}


@pytest.mark.parametrize("strategy", ["top_p=0.9", "num_beams=2,top_p=0.9"])
def test_token_selection_outside_torch_counts_as_pick(model, clock, monkeypatch, strategy):
    monkeypatch.setattr(sampling, "apply_top_p", clock.add_cost(sampling.apply_top_p, 1))
    request, decode = make_request(model, strategy), make_decoder("cached", model)
    assert measure_spans_ms(model, lambda: decode(request, ignore_step)) == {"pick": STEP_COUNT}


def test_inline_pass_ends_at_logits(model, clock):
    class SlowTensor(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            clock.advance_ms({"softmax": 10, "flip": 100, "cumsum": 1}.get(func.__name__, 0))
            return super().__torch_function__(func, types, args, kwargs)

    head_weight = model.module.lm_head.weight

    def decode():
        for _ in range(STEP_COUNT):
            hidden = model.module.transformer(torch.tensor([[5]])).last_hidden_state
            clock.advance_ms(1000)
            (hidden @ head_weight.T).as_subclass(SlowTensor).softmax(-1)
            torch.zeros(1, 1, 1, 1).as_subclass(SlowTensor).flip(0)
            torch.tensor([1]).as_subclass(SlowTensor).cumsum(0)

    expected = {"prefill": 1000, "forward": 3000, "pick operation": 40, "cache operation": 400, "python": 4}
    assert measure_spans_ms(model, decode) == expected


def test_inline_pass_without_matmul_head_ends_at_token_selection(model, clock):
    def decode():
        for _ in range(STEP_COUNT):
            hidden = model.module.transformer(torch.tensor([[5]])).last_hidden_state
            clock.advance_ms(1000)
            (hidden * model.module.lm_head.weight).sum(-1).softmax(-1)
            clock.advance_ms(1)

    assert measure_spans_ms(model, decode) == {"prefill": 1000, "forward": 3000, "python": STEP_COUNT}


@pytest.mark.parametrize(
    ("shape", "dtype", "expected_kind"),
    [
        ((100_000,), torch.float32, "tensor"),
        ((100_000,), torch.uint8, "tensor"),
        ((1, 2, 3, 4), torch.float32, "cache operation"),
        ((1, 1), torch.float32, "python"),
    ],
)
def test_fill_is_classified_by_its_result(clock, shape, dtype, expected_kind):
    timer = PhaseTimer(50, "cpu")

    def full(*arguments):
        clock.advance_ms(1)
        return torch.full(*arguments, dtype=dtype)

    timer.intercepts_operations = False
    timer.time_phases(lambda: timer.__torch_function__(full, (), (shape, 1)))
    assert timer.compute_durations_ms()[expected_kind] == 1
