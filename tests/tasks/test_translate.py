"""Tests of the `translate` task."""

import random

import pytest

import nextword_bench as nb
from nextword_bench.config.suite_expansion import expand_suite
from nextword_bench.config.suite_reader import read_suite
from nextword_bench.models.loader import load_model
from nextword_bench.tasks.translate import build_translate_workload
from project_paths import CUSTOM_DECODERS_DIRECTORY
from run_helpers import select_case
from tiny_translators import WORDS, save_tiny_translator

sacrebleu = pytest.importorskip("sacrebleu", reason="needs the translate extra")
pytestmark = pytest.mark.slow

DECODER_FILE = CUSTOM_DECODERS_DIRECTORY / "translators.py"
SOURCES = [" ".join(random.Random(seed).choices(WORDS, k=2 + seed % 5)) for seed in range(11)]
BEAM_STRATEGY = "num_beams=3,num_return_sequences=2"


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("bart")
    save_tiny_translator("bart", directory)
    return str(directory)


def translate_sources(model_directory, **strategy):
    prompts = [f"do: {source}" for source in SOURCES]
    return [completion.text for completion in nb.load(model_directory, "hf").generate(prompts, 8, **strategy)]


@pytest.fixture(scope="module")
def references(model_directory):
    """The output of beam search, so that the scores of other strategies lie between 0 and 100."""
    return translate_sources(model_directory, num_beams=3)


@pytest.fixture(scope="module")
def table(model_directory, references, tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    rows = [("source", "reference"), *zip(SOURCES, references, strict=True)]
    (directory / "pairs.tsv").write_text("".join(f"{source}\t{reference}\n" for source, reference in rows))
    (directory / "suite.toml").write_text(f"""
        [[cases]]
        device = "cpu"
        decoder = ["hf", "cached"]
        strategy = ["greedy", "{BEAM_STRATEGY}"]
        [[cases]]
        decoder = ["{DECODER_FILE}:truncate_translation", "{DECODER_FILE}:omit_start_token"]
        device = "cpu"
        min_agreement = 0.5
        [[cases]]
        device = "auto:0.01MB"
        decoder = "naive"
    """)
    return nb.run(
        directory / "suite.toml",
        task="translate",
        model=model_directory,
        text=directory / "pairs.tsv",
        prefix="do:",
        new_tokens=8,
        batch=4,
        samples=1,
        threads=1,
        out=directory / "out",
    )


def test_scores_cover_all_pairs_and_match_sacrebleu(table, model_directory, references):
    greedy = select_case(table, "cached", strategy="greedy")
    texts = translate_sources(model_directory)
    assert greedy.value["bleu"] == pytest.approx(sacrebleu.corpus_bleu(texts, [references]).score)
    assert greedy.value["chrf"] == pytest.approx(sacrebleu.corpus_chrf(texts, [references]).score)
    assert 0 < greedy.low["bleu"] < greedy.value["bleu"] < greedy.high["bleu"] < 100
    assert select_case(table, "cached", strategy=BEAM_STRATEGY).value["chrf"] == 100


def test_every_strategy_is_verified_and_measured(table):
    metrics = table[table.decoder == "cached"].pivot(index="strategy", columns="metric", values="value")
    assert metrics.agreement.tolist() == [1, 1]
    assert metrics[["speedup", "ttft_ms", "decode_memory_mb", "tokens_fed"]].notna().all(axis=None)


def test_lossy_decoder_is_scored_on_its_own_output(table):
    lossy = select_case(table, "truncate_translation")
    exact = select_case(table, "hf", strategy="greedy")
    assert lossy.value["chrf"] < exact.value["chrf"]
    assert "were cut at 8" in exact.note["chrf"]
    assert "were cut" not in lossy.note["chrf"]


def test_malformed_output_gets_no_score(table):
    rows = select_case(table, "omit_start_token")
    assert set(rows.status) == {"mismatch"}
    assert "start token" in rows.note["bleu"]
    assert rows.value[["bleu", "chrf"]].isna().all()


def test_offloaded_model_has_same_score_and_placement_note(table):
    offloaded = select_case(table, "naive")
    assert offloaded.value["bleu"] == select_case(table, "hf", strategy="greedy").value["bleu"]
    assert "on disk" in offloaded.note["latency_ms"]


def build_workload(model_name, model, **flags):
    (case,) = expand_suite(read_suite(None, {"task": "translate", "model": model_name} | flags), ["cpu"], 1)
    return build_translate_workload(case, model)


def test_overlong_source_error_names_its_line(model_directory, tmp_path):
    (tmp_path / "pairs.csv").write_text(f"source,reference\na,b\n{'cat ' * 200},c\n")
    model = load_model(model_directory, "cpu", "float32")
    with pytest.raises(nb.UsageError, match="line 3: 200 tokens exceed"):
        build_workload(model_directory, model, text=tmp_path / "pairs.csv", new_tokens=8)


def test_t5_prefix_defaults_only_for_built_in_pairs(fetch_hub_model, tmp_path):
    name = fetch_hub_model("t5-small")
    model = load_model(name, "cpu", "float32")
    workload = build_workload(name, model)
    assert workload.data_id.startswith("model-written")
    assert workload.pool == build_workload(name, model, prefix="translate English to French: ").pool
    (tmp_path / "pairs.csv").write_text("source,reference\na,b\n")
    with pytest.raises(nb.UsageError, match="--prefix 'translate English to French:'"):
        build_workload(name, model, text=tmp_path / "pairs.csv")
