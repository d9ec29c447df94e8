"""Tests of verification through `run` and `guard`, and a subset of the mutation benchmark."""

import json
import math
import shutil
from importlib import import_module
from pathlib import Path

import pytest

import nextword_bench as nb
from git_helpers import commit_all
from nextword_bench.cli.main import main
from nextword_bench.measurement import hardware
from nextword_bench.report.analysis import find_highlights
from nextword_bench.report.builder import load_run_report
from nextword_bench.report.messages import format_finding
from nextword_bench.report.tables import build_summary_columns
from nextword_bench.verification.reference_worker import ReferenceWorker
from nextword_bench.verification.verifier import MIN_VERIFIED_TOKENS
from project_paths import BENCH_DIRECTORY, CUSTOM_DECODERS_DIRECTORY
from run_helpers import format_flags, select_case
from tiny_models import save_tiny_model

pytestmark = pytest.mark.slow

SETTINGS = {"device": "cpu", "threads": 1, "prompt_tokens": 8, "new_tokens": 4, "samples": 1}
MAMBA_HYBRID = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 4, "mamba_chunk_size": 8}


def get_mutant(name):
    return f"{BENCH_DIRECTORY / 'mutants' / 'variants.py'}:{name}"


def get_test_decoder(name):
    return f"{CUSTOM_DECODERS_DIRECTORY / 'verified.py'}:{name}"


BFLOAT16 = {"dtype": "bfloat16", "batch": 2}
CASES = [
    BFLOAT16 | {"decoder": ["cached", get_mutant("PositionTableTooShort_tokens_only")]},
    BFLOAT16
    | {"decoder": [get_test_decoder("AlwaysBfloat16"), get_test_decoder("AlwaysBfloat16WithShortWindow")]},
    BFLOAT16 | {"decoder": get_mutant("BeamsIgnored_tokens_only"), "strategy": "num_beams=4"},
    {"decoder": get_test_decoder("return_zeros"), "strategy": "num_beams=4,temperature=0.7", "batch": 16},
    {
        "decoder": get_test_decoder("sample_beams_with_other_seed"),
        "strategy": "num_beams=2,top_k=9",
        "batch": 16,
    },
    {"decoder": get_mutant("NoiseSharedByRows_tokens_only"), "strategy": "top_k=50,num_return_sequences=4"},
    {"decoder": [get_mutant("MaskIgnored_tokens_only"), get_test_decoder("refuse_other_shapes")], "batch": 4},
    {"decoder": get_test_decoder("generate_past_end_token"), "stop_at_eos": True, "batch": 4},
    {"decoder": [get_mutant("CacheEvictsMiddle"), get_test_decoder("end_with_least_probable_token")]},
    {"decoder": ["hf", get_test_decoder("return_zeros")], "min_agreement": 0, "batch": 3},
]


@pytest.fixture(scope="module")
def results(get_tiny_model, tmp_path_factory):
    directory = tmp_path_factory.mktemp("verification")
    lines = []
    for case in CASES:
        lines += ["[[cases]]", *(f"{key} = {json.dumps(value)}" for key, value in case.items())]
    (directory / "suite.toml").write_text("\n".join(lines))
    return nb.run(
        directory / "suite.toml", out=directory / "results", model=get_tiny_model("llama"), **SETTINGS
    )


@pytest.fixture(scope="module")
def report_group(results):
    return load_run_report(Path(results.attrs["folder"])).groups[0]


def get_verdict(results, decoder, **settings):
    row = select_case(results, decoder, **settings).fillna({"note": ""}).loc["latency_ms"]
    return row.status, row.note


def format_summary(report_group, name):
    return format_finding(find_highlights(select_decoder(report_group, name))[0])


def select_decoder(report_group, name):
    return report_group.with_results(
        result for result in report_group.results if result.case.decoder.endswith(name)
    )


@pytest.mark.parametrize(
    ("decoder", "cause"),
    [
        ("PositionTableTooShort_tokens_only", "in float32, first differs"),
        ("BeamsIgnored_tokens_only", "first differs"),
        ("AlwaysBfloat16WithShortWindow", "float32 was not checked"),
        ("NoiseSharedByRows_tokens_only", "rows are not independent"),
        ("MaskIgnored_tokens_only", "an untimed ragged batch"),
        ("CacheEvictsMiddle", "its logits differ"),
    ],
)
def test_faulty_decoder_is_a_mismatch(results, decoder, cause):
    status, note = get_verdict(results, decoder)
    assert status == "mismatch"
    assert cause in note


def test_table_and_summary_name_the_checks_and_token_count(results, report_group):
    rows, cached = select_case(results, "cached"), select_decoder(report_group, "cached")
    token_count = int(rows.value["verified_tokens"])
    cells = {column.heading: column.cells[0] for column in build_summary_columns(cached)}
    assert (set(rows.status), token_count >= MIN_VERIFIED_TOKENS) == ({"ok"}, True)
    assert cells["agreement"].startswith(f"100% of {token_count}")
    assert cells["checked"] == "tokens+logits+float32"
    assert f"Checked on {token_count} tokens: {token_count - 8} from untimed inputs" in format_summary(
        report_group, "cached"
    )


def test_16_bit_decoder_skips_the_float32_pass(results):
    status, note = get_verdict(results, "AlwaysBfloat16")
    assert status == "ok"
    assert "float32 was not checked" in note
    assert "16 bits" in note


def test_decoder_that_refuses_probes_is_verified_on_its_own_shape(results):
    status, note = get_verdict(results, "refuse_other_shapes")
    assert status == "ok"
    assert "an untimed ragged batch was not checked: ValueError: prompts must have 8 tokens" in note
    assert select_case(results, "refuse_other_shapes").value["verified_tokens"] >= MIN_VERIFIED_TOKENS


def test_constant_sampled_beams_are_a_mismatch(results):
    status, note = get_verdict(results, "return_zeros", batch=16)
    assert status == "mismatch"
    assert "sampled beams do not fit" in note


def test_sampled_beams_with_other_random_numbers_are_unverified(results, report_group):
    rows = select_case(results, "sample_beams_with_other_seed")
    assert set(rows.status) == {"unverified"}
    assert math.isnan(rows.value["agreement"])
    assert "same distribution" not in format_summary(report_group, "with_other_seed")


def test_unpadded_rows_get_a_note(results, report_group):
    status, note = get_verdict(results, "generate_past_end_token")
    assert (status, note[:28]) == ("ok", "finished rows are not padded")
    assert "finished rows are not padded" in format_summary(report_group, "past_end_token")


def test_large_error_gets_no_advice_to_lower_min_agreement(results):
    status, note = get_verdict(results, "end_with_least_probable_token")
    assert (status, "new token 3" in note, "--min-agreement" in note) == ("mismatch", True, False)


def test_zero_agreement_gets_no_speedup(results):
    rows = select_case(results, "return_zeros", batch=3)
    assert (set(rows.status), rows.value["agreement"]) == ({"ok"}, 0)
    assert math.isnan(rows.value["speedup"])
    assert "return_zeros" not in "".join(
        format_finding(finding)
        for finding in load_run_report(Path(results.attrs["folder"])).findings
        if "speed" in format_finding(finding)
    )


@pytest.mark.parametrize(
    ("architecture", "config"),
    [
        ("bamba", MAMBA_HYBRID | {"attn_layer_indices": [1]}),
        ("falcon_h1", MAMBA_HYBRID | {"mamba_d_ssm": 64, "head_dim": 8}),
    ],
)
def test_model_that_resets_logits_to_keep_can_be_scored(tmp_path, architecture, config):
    save_tiny_model(architecture, tmp_path / "model", num_key_value_heads=2, **config)
    predictor = nb.load(tmp_path / "model")
    assert predictor.generate("the cat", 4, ignore_eos=True)[0].logprob < 0
    assert predictor.perplexity(["the cat sat"]) > 1
    if architecture == "bamba":
        table = nb.run(model=str(tmp_path / "model"), decoder="hf", out=tmp_path / "results", **SETTINGS)
        assert set(table.status) == {"ok"}


def test_guard_detects_a_fault_through_a_probe(get_tiny_model, tmp_path, monkeypatch):
    decoder = Path(shutil.copy(BENCH_DIRECTORY / "decoders" / "greedy.py", tmp_path))
    commit_all(tmp_path)
    decoder.write_text(decoder.read_text().replace("attention_mask=mask, ", ""))
    monkeypatch.chdir(tmp_path)
    flags = format_flags(model=get_tiny_model(), decoder="greedy.py:decode", against="HEAD", out="results")
    flags += format_flags(device="cpu", threads=1, batch=4, prompt_tokens=4, new_tokens=1, budget=1)
    assert main(["guard", *flags]) == 1
    [verdict] = json.loads((tmp_path / "results" / "verdicts.json").read_text())["verdicts"]
    assert (verdict["verdict"], "an untimed ragged batch" in verdict["note"]) == ("regressed", True)


@pytest.mark.parametrize(
    ("decoder", "dtype", "takes_processor"),
    [
        ("PositionOffByOne", "bfloat16", False),
        ("FourCachedTokensMasked", "bfloat16", False),
        ("GreedySamplesTopTwo", "bfloat16", False),
        ("TemperatureAfterTopP", "bfloat16", False),
        ("FastPathIgnoresMask", "float32", True),
        ("BeamValuesNotReordered", "float32", True),
        ("TopPDropsCrossingToken", "float32", True),
        ("TopKKeepsOneMore", "float32", False),
        ("NgramSizeOffByOne", "float32", True),
        ("DraftAcceptedIfSecondBest", "float32", True),
        ("RejectionResamplesTarget", "float32", True),
        ("MinNewTokensOffByOne", "float32", False),
        ("StopsAtFirstFinishedRow", "float32", False),
        ("EagerAttention", "bfloat16", True),
        ("BeamSearch", "bfloat16", False),
        ("RowByRow", "float32", True),
        ("Penalties", "float32", True),
        ("SpeculativeSampler", "float32", True),
    ],
)
def test_mutation_benchmark(get_tiny_model, monkeypatch, decoder, dtype, takes_processor):
    monkeypatch.syspath_prepend(BENCH_DIRECTORY)
    monkeypatch.setattr(hardware, "set_thread_count", lambda threads: None)  # it would change this process
    monkeypatch.setattr(hardware, "release_unused_memory", lambda: None)
    mutation = import_module("mutation")
    kind, expected = ("faulty", "mismatch") if decoder in mutation.FAULTY else ("correct", "ok")
    case = mutation.MutationCase(get_tiny_model(), dtype, kind, decoder, takes_processor)
    verdict = mutation.verify_mutation(case, ReferenceWorker(), threads=1)
    assert verdict.status == expected, verdict.note
