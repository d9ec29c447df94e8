"""Tests of the decoders that take a draft model, parameters or `record_metric`, in this process."""

from dataclasses import replace

import pytest
import torch

from decoder_checks import run_seeded_decoder
from nextword_bench.config.strategy import Strategy
from nextword_bench.decoders.custom import describe_custom_decoder
from nextword_bench.decoders.factory import make_decoder
from nextword_bench.entry import MeasuredModel
from nextword_bench.errors import UnsupportedError, UsageError
from nextword_bench.generation.request import GenerationRequest, ignore_step
from nextword_bench.measurement.draft_model import DraftModelTracker
from nextword_bench.measurement.recorded_metrics import MetricRecorder
from nextword_bench.models.loader import load_model
from nextword_bench.profiling.hooks import BoundaryHooks
from nextword_bench.profiling.phase_timer import PhaseTimer
from project_paths import BENCH_DIRECTORY

EXAMPLE = f"{BENCH_DIRECTORY / 'decoders/speculative.py'}:decode"
CLASS_SOURCE = """
class Decoder:
    def __init__(self, bits, top_k=0):
        self.settings = [bits, top_k]

    def __call__(self, record_metric, offset=0, top_k=-1, **kwargs):
        record_metric("unused", 1)
        return [*self.settings, offset, top_k, len(kwargs)]
"""


@pytest.fixture(scope="module")
def model(get_tiny_model):
    return load_model(get_tiny_model(), "cpu", "float32")


@pytest.fixture
def noisy_draft(get_tiny_model):
    """The target with perturbed weights, so that only some of its tokens are accepted."""
    module = load_model(get_tiny_model(), "cpu", "float32").module
    torch.manual_seed(0)
    for parameter in module.parameters():
        parameter.data = parameter * (1 + 0.1 * torch.randn_like(parameter))
    return module


def make_greedy_request(model, prompts):
    return GenerationRequest.from_prompts(model, prompts, 16, Strategy(), stop_at_eos=False)


@pytest.mark.parametrize("stops_at_eos", [False, True])
@pytest.mark.parametrize(
    ("name", "prompts"),
    [("hf-assisted", [[5, 6, 7]]), (EXAMPLE, [[5, 6, 7]]), (EXAMPLE, [[5, 6, 7, 8], [9]])],
    ids=["assisted", "example", "example-batch"],
)
def test_speculative_decoder_returns_the_tokens_of_generate(model, noisy_draft, name, prompts, stops_at_eos):
    request = make_greedy_request(model, prompts)
    if stops_at_eos:
        rows, _ = run_seeded_decoder("hf", model, request, 0)
        request = replace(request, end_tokens=(rows[0][6],))
    decoder = make_decoder(name, model, {"draft_model": noisy_draft, "draft_length": 3})
    with torch.inference_mode():
        output = decoder(request, ignore_step)
    assert request.extract_continuations(output) == run_seeded_decoder("hf", model, request, 0)[0]


def test_example_records_the_acceptance_of_assisted_generation(model, noisy_draft):
    recorder, request = MetricRecorder(), make_greedy_request(model, [[5, 6, 7]])
    arguments = {"draft_model": noisy_draft, "draft_length": 3}
    example_ticks, assisted_ticks = [], []
    with torch.inference_mode():
        example = make_decoder(EXAMPLE, model, arguments | {"record_metric": recorder.record_metric})
        example(request, example_ticks.append)
        assisted = make_decoder("hf-assisted", model, arguments)
        assisted(request, assisted_ticks.append)
    stats = assisted.speculation_stats
    assert 0 < stats.accepted_count < stats.proposed_count
    assert recorder.take_sums()["acceptance"] == pytest.approx((stats.accepted_count, stats.proposed_count))
    assert example_ticks == assisted_ticks
    assert sum(assisted_ticks) == 16


def test_profile_counts_draft_passes_as_drafting_and_not_as_prefill(model, get_tiny_model):
    draft = MeasuredModel(load_model(get_tiny_model(), "cpu", "float32"))
    DraftModelTracker(draft)
    hooks, timer = BoundaryHooks(), PhaseTimer(model.info.vocabulary_size, "cpu")
    with hooks.hook_models(), hooks.attach_listener(timer), torch.inference_mode():
        timer.time_phases(lambda: [module(torch.tensor([[5]])) for module in (draft.module, model.module)])
    assert timer.compute_durations_ms().keys() & {"draft", "prefill", "forward"} == {"draft", "prefill"}


def test_assisted_generation_rejects_invalid_settings(model, noisy_draft):
    with pytest.raises(UsageError, match="draft_length=0"):
        make_decoder("hf-assisted", model, {"draft_model": noisy_draft, "draft_length": 0})
    decoder = make_decoder("hf-assisted", model, {"draft_model": noisy_draft})
    with pytest.raises(UnsupportedError, match="takes one row"):
        decoder(make_greedy_request(model, [[5], [6]]), ignore_step)
    noisy_draft.config.vocab_size += 1
    with pytest.raises(UnsupportedError, match="same tokenizer"):
        make_decoder("hf-assisted", model, {"draft_model": noisy_draft})


def test_keywords_go_by_name_to_init_and_call(model, tmp_path):
    (tmp_path / "keywords.py").write_text(CLASS_SOURCE)
    name = f"{tmp_path / 'keywords.py'}:Decoder"
    assert describe_custom_decoder(name, ["bits"]).argument_names == [
        "bits",
        "offset",
        "record_metric",
        "top_k",
    ]
    decoder = make_decoder(name, model, {"bits": 4, "top_k": 7, "offset": 2})
    # The call's `top_k` is the strategy's, and **kwargs has only the three arguments for `generate`.
    assert decoder(make_greedy_request(model, [[5]]), ignore_step).tolist() == [4, 7, 2, -1, 3]
    with pytest.raises(UsageError, match="--param bits=VALUE"):
        describe_custom_decoder(name)
    with pytest.raises(UsageError, match="add --draft-model"):
        describe_custom_decoder(EXAMPLE)
