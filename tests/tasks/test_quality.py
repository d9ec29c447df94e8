"""Tests of the `quality` task."""

import math
import sys
import time

import pytest
import torch
from transformers import AutoModelForCausalLM

import nextword_bench as nb
from nextword_bench.config.suite_expansion import expand_suite
from nextword_bench.config.suite_reader import read_suite
from nextword_bench.measurement.measurements import MeasurementSet, average_by_sample
from nextword_bench.models.loader import load_model
from nextword_bench.report.builder import load_run_report
from nextword_bench.report.messages import format_finding
from nextword_bench.tasks.quality_metrics import QUALITY_METRICS, derive_quality_metrics
from nextword_bench.tasks.quality_runner import QualityRunner
from nextword_bench.tasks.quality_workload import Passage, build_quality_workload
from nextword_bench.tasks.teacher_forcing import LogitsFile, TokenForcer
from project_paths import CUSTOM_DECODERS_DIRECTORY
from run_helpers import select_case

DECODER_FILE = CUSTOM_DECODERS_DIRECTORY / "forced.py"
EXAMPLE_DIRECTORY = CUSTOM_DECODERS_DIRECTORY.parents[1] / "bench" / "decoders"
SETTINGS = {"task": "quality", "device": "cpu", "prompt_tokens": 12, "new_tokens": 5}


@pytest.fixture(scope="module")
def settings(get_tiny_model, tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "text.txt"
    path.write_text("\n".join(f"the cat sat on mat {index * 7919}" for index in range(60)))
    return SETTINGS | {"model": get_tiny_model("llama"), "text": path}


@pytest.fixture(scope="module")
def model(settings):
    return load_model(settings["model"], "cpu", "float32")


def make_case(settings, **overrides):
    (case,) = expand_suite(read_suite(None, settings | overrides), ["cpu"], torch.get_num_threads())
    return case


def start_runner(case, workload):
    runner = QualityRunner()
    runner.load(case)
    runner.set_up()
    runner.time_first_call(workload.memory_input)
    return runner


def compute_logits(module, passage, **arguments):
    with torch.inference_mode():
        tokens = torch.tensor([passage.prompts[0] + passage.forced_tokens[:-1]])
        return module(tokens, **arguments).logits[0, -len(passage.forced_tokens) :]


def derive_metrics(**values_by_metric):
    measurements = MeasurementSet()
    for metric, passages in values_by_metric.items():
        for index, values in enumerate(passages):
            for position, value in enumerate(values):
                measurements.add(metric, value, index, position)
    return dict(derive_quality_metrics(measurements.values))


def test_passages_are_contiguous_text_and_equal_across_contexts(settings, model):
    short, long = (
        build_quality_workload(make_case(settings, prompt_tokens=length), model, 4) for length in (8, 12)
    )
    text = settings["text"].read_text()
    assert len(long.scored_passages) == 6
    for short_passage, passage in zip(short.scored_passages, long.scored_passages, strict=True):
        assert (len(passage.prompts[0]), len(passage.forced_tokens)) == (12, 5)
        assert model.tokenizer.decode(passage.prompts[0] + passage.forced_tokens) in text
        assert short_passage.forced_tokens == passage.forced_tokens


def test_every_context_starts_with_the_begin_token(settings, model, monkeypatch):
    other_model = load_model(settings["model"], "cpu", "float32")
    monkeypatch.setattr(other_model.tokenizer, "encode", lambda text: [0, *map(ord, text)])
    for passage in build_quality_workload(make_case(settings), other_model, 4).passages:
        assert (passage.prompts[0][0], len(passage.prompts[0])) == (0, 12)


def test_short_text_scores_fewer_passages_or_is_rejected(settings, model, tmp_path):
    path = tmp_path / "short.txt"
    path.write_text("0123456789" * 3)
    workload = build_quality_workload(make_case(settings, text=path), model, 4)
    assert workload.scored_count == 3
    assert workload.note.endswith("need 42, so 3 were scored")
    with pytest.raises(nb.UsageError, match=r"short\.txt has 30 tokens.*give a longer --text"):
        build_quality_workload(make_case(settings, text=path, prompt_tokens=16), model, 4)


def test_forcer_keeps_last_scores_and_ignores_other_sequences():
    passage, logits_file = Passage([[1]], 0, index=3, forced_tokens=[2, 0]), LogitsFile(2, 3)
    forcer = TokenForcer(passage, logits_file)
    forcer(torch.tensor([[1]]), torch.tensor([[9.0, 9, 9]]))
    assert forcer(torch.tensor([[1]]), torch.tensor([[3.0, 2, 1]])).argmax() == 2
    assert "no scores for position 1 of passage 3" in forcer.describe_error()
    scores = forcer(torch.tensor([[1, 2], [1, 1]]), torch.tensor([[4.0, 5, 6], [7, 8, 9]]))
    assert (scores[0].argmax(), scores[1].tolist()) == (0, [7, 8, 9])
    assert forcer.describe_error() == ""
    assert logits_file.read_rows(passage, range(2)).tolist() == [[3, 2, 1], [4, 5, 6]]
    with pytest.raises(ValueError, match=r"shape \[1, 2\]; pass \[1, 3\]"):
        forcer(torch.tensor([[1]]), torch.zeros(1, 2))


def test_metrics_match_values_computed_on_paper():
    metrics = derive_metrics(
        token_kl=[[0, 0.2], [0.2, 0.4]] * 3,
        token_top1=[[1, 1], [1, 0]] * 3,
        token_loss=[[2, 2], [3, 5]] * 3,
        token_reference_loss=[[1.5, 1.5], [3, 4]] * 3,
    )
    expected = [0.2, 0.4, 0.75, math.exp(3), math.exp(0.5)]
    assert [metrics[name].value for name in QUALITY_METRICS] == pytest.approx(expected)
    half_width = 2.5706 * 0.1 / math.sqrt(5)  # Student's t over 6 passages
    assert metrics["kl_divergence"].low == pytest.approx(0.2 / math.exp(half_width / 0.2), rel=1e-4)
    assert metrics["perplexity_ratio"].high == pytest.approx(math.exp(0.5))  # pairing cancels the text


@pytest.mark.parametrize(
    ("matches", "expected"),
    [
        ([[1] * 100] * 6, (1, 0.025 ** (1 / 600), 1)),
        ([[0] * 100] * 6, (0, 0, 1 - 0.025 ** (1 / 600))),
        ([[1, 0]] * 10, (0.5, 0.27196, 0.72804)),  # Clopper and Pearson's, for 10 of 20
        ([[1] * 100, [1] * 80 + [0] * 20] * 3, (0.9, 0.78504, 1)),  # Student's, which is wider
        ([[1] * 100] * 5, (1, None, None)),
    ],
)
def test_top1_interval_is_at_least_binomial(matches, expected):
    metrics = derive_metrics(
        token_kl=matches, token_top1=matches, token_loss=matches, token_reference_loss=matches
    )
    agreement = metrics["top1_agreement"]
    assert (agreement.value, agreement.low, agreement.high) == pytest.approx(expected, abs=1e-5)


def test_token_with_zero_probability_gives_infinite_metrics():
    infinite = [[0, math.inf]] * 6
    metrics = derive_metrics(
        token_kl=infinite, token_top1=[[1, 0]] * 6, token_loss=infinite, token_reference_loss=[[1, 1]] * 6
    )
    assert [metrics[name].value for name in QUALITY_METRICS] == [math.inf, math.inf, 0.5, math.inf, math.inf]


def test_timed_sample_is_scored_and_excludes_processor_time(settings, model, monkeypatch):
    case = make_case(settings)
    workload = build_quality_workload(case, model, 4)
    runner, passage = start_runner(case, workload), workload.get_input(0)
    # The clock advances only while the processor stores logits.
    clock_s, write_row = [0], LogitsFile.write_row

    def write_row_slowly(*arguments):
        clock_s[0] += 1
        write_row(*arguments)

    monkeypatch.setattr(LogitsFile, "write_row", write_row_slowly)
    monkeypatch.setattr(time, "perf_counter", lambda: clock_s[0])
    monkeypatch.setattr(time, "perf_counter_ns", lambda: clock_s[0] * 10**9)
    output, measurements = runner.time_sample(passage, 0)
    assert output.rows == [passage.forced_tokens]
    assert average_by_sample(measurements.values, "latency_ms") == {0: 0}
    assert [entry.value for entry in measurements.values if entry.metric == "step_ms"] == [0] * 5
    assert (runner.force_passage(passage), clock_s) == ("", [5])  # no further call


def test_drafting_decoder_is_timed_on_its_own_tokens_and_scored_on_its_last_scores(settings, model):
    case = make_case(settings, decoder=f"{DECODER_FILE}:draft_first")
    workload = build_quality_workload(case, model, 4)
    runner, passage = start_runner(case, workload), workload.get_input(0)
    runner.warm_up(passage)
    assert runner.time_sample(passage, 0)[0].rows != [passage.forced_tokens]
    assert runner.force_passage(passage) == ""
    logits = torch.from_numpy(runner.read_logits(passage, range(5)))
    torch.testing.assert_close(logits, compute_logits(model.module, passage), atol=1e-4, rtol=0)


@pytest.mark.slow
def test_fast_is_scored_on_its_exact_logits(settings, model):
    case = make_case(settings, decoder="fast")
    workload = build_quality_workload(case, model, 4)
    runner, passage = start_runner(case, workload), workload.get_input(0)
    assert runner.force_passage(passage) == ""
    logits = torch.from_numpy(runner.read_logits(passage, range(5)))
    torch.testing.assert_close(logits, compute_logits(model.module, passage), atol=1e-4, rtol=0)


def test_evicting_example_equals_masked_attention(settings, model):
    case = make_case(settings, decoder=f"{EXAMPLE_DIRECTORY}/evict.py:decode", prompt_tokens=80)
    workload = build_quality_workload(case, model, 4)
    mask = torch.ones(84, 84, dtype=torch.bool).tril()
    for row in range(80, 84):
        mask[row, 4 : row - 60] = False
    passage = workload.passages[0]
    logits = torch.from_numpy(start_runner(case, workload).read_logits(passage, range(5)))
    expected = compute_logits(model.module, passage, attention_mask=mask[None, None])
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)


def test_int4_example_rounds_every_weight_to_nearest_level(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLE_DIRECTORY)
    from int4 import Int4Linear

    layer = torch.nn.Linear(64, 32, bias=False)
    errors = Int4Linear(layer)(torch.eye(64)).T - layer.weight
    level_spacing = 2 * layer.weight.abs().max() / 15
    assert 0.3 * level_spacing < errors.abs().max() < 0.6 * level_spacing


@pytest.mark.slow
class TestRun:
    @pytest.fixture(scope="class")
    @staticmethod
    def output_directory(tmp_path_factory):
        return tmp_path_factory.mktemp("quality") / "out"

    @pytest.fixture(scope="class")
    @staticmethod
    def table(settings, output_directory):
        names = [f"{DECODER_FILE}:{name}" for name in ("halve_logits", "discard_scores", "omit_processor")]
        return nb.run(**settings, decoder=["hf", *names], threads=1, samples=4, out=output_directory)

    def test_metrics_match_direct_computation(self, table, settings, model):
        module = AutoModelForCausalLM.from_pretrained(settings["model"])
        passages = build_quality_workload(make_case(settings), model, 4).scored_passages
        logits = torch.cat([compute_logits(module, passage) for passage in passages])
        tokens = torch.tensor([token for passage in passages for token in passage.forced_tokens])
        expected, actual = logits.log_softmax(dim=1), (logits / 2).log_softmax(dim=1)
        divergences = (expected.exp() * (expected - actual)).sum(dim=1)
        perplexity, reference_perplexity = (
            torch.nn.functional.nll_loss(scores, tokens).exp() for scores in (actual, expected)
        )
        values = [
            divergences.mean(),
            divergences.quantile(0.99),
            1,
            perplexity,
            perplexity / reference_perplexity,
        ]
        lossy = select_case(table, "halve_logits")
        assert set(lossy.status) == {"ok"}
        assert list(lossy.value[list(QUALITY_METRICS)]) == pytest.approx(list(map(float, values)), rel=1e-4)
        assert lossy.low["kl_divergence"] < lossy.value["kl_divergence"] < lossy.high["kl_divergence"]
        assert select_case(table, "hf").value["kl_divergence"] < 1e-9

    @pytest.mark.skipif(sys.platform != "linux", reason="needs a resettable peak")
    def test_post_prefill_memory_excludes_prefill_peak(self, table):
        values = select_case(table, "halve_logits").value
        assert values["decode_memory_mb"] == pytest.approx(60, abs=3)
        assert values["post_prefill_memory_mb"] == pytest.approx(20, abs=3)

    @pytest.mark.parametrize(
        ("decoder", "status", "reason"),
        [
            ("discard_scores", "mismatch", "did not return the forced token at position 0"),
            ("omit_processor", "skipped", "does not call logits_processor"),
        ],
    )
    def test_unforced_decoder_gets_no_figure(self, table, decoder, status, reason):
        rows = select_case(table, decoder)
        assert set(rows.status) == {status}
        assert reason in rows.note["latency_ms"]
        assert rows.value.reindex([*QUALITY_METRICS, "speedup", "agreement"]).isna().all()

    def test_report_states_lossy_decoder_first_and_has_pareto_charts(self, table, output_directory):
        text = format_finding(load_run_report(output_directory).findings[0])
        assert ":halve_logits has a KL divergence of 0." in text
        assert "top-1 agreement of 100.0%" in text
        for cost in ("memory", "latency"):
            assert (output_directory / f"quality-divergence-{cost}.png").exists()
