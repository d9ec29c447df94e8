"""Tests of one run with correct, mismatching and failing decoders, and of the files that it writes."""

import json
import os
import platform
from importlib.metadata import version
from types import SimpleNamespace

import pandas as pd
import pytest

import nextword_bench as nb
from nextword_bench.results.reader import read_run
from project_paths import BENCH_DIRECTORY
from run_helpers import SMALL_SETTINGS, format_flags, get_custom_decoder, run_command, select_case

pytestmark = pytest.mark.slow

EXAMPLES_DIRECTORY = BENCH_DIRECTORY / "decoders"
FAILURE_CAUSES = {
    "raise_error": "ValueError: <b>=bad</b> shapes (at basic.py:",
    "exit_process": "SystemExit",
    "raise_segfault": "SIGSEGV",
    "kill_process": "out of memory",
    "exhaust_memory": "out of memory",
    "hang_forever": "timed out",
    "return_text": "it returned str",
}
MISMATCH_CAUSES = {
    "corrupt_third_token": "first differs at new token 2 of sample 0",
    "omit_last_token": "has 5 new tokens, not 6",
    "omit_prompt": "does not start with the prompt",
}
CORRECT_DECODERS = ["decode_correctly", "forward_keywords", "allocate_temporary", "RetainingDecoder"]
SECRET = "q7_x-access-token-4-tests"  # its start is not base64, or a page's images could hold it by chance
LEAKING_DECODER = """
import os, platform

def leak_secrets(input_ids):
    token = os.environ["SOME_TOKEN"]  # it is repeated beyond the length at which a message is truncated
    raise OSError(f"{__file__} on {platform.node()} was refused with {f'{token} ' * 50}")
"""


@pytest.fixture(scope="module")
def finished_run(get_tiny_model, tmp_path_factory):
    home_directory = tmp_path_factory.mktemp("run")
    decoders = ["hf", "hf-nocache", "hf-lookup", "cached", "naive", f"{EXAMPLES_DIRECTORY}/greedy.py:decode"]
    decoders += [
        *map(get_custom_decoder, [*FAILURE_CAUSES, *MISMATCH_CAUSES, *CORRECT_DECODERS]),
        f"{home_directory}/leaky.py:leak_secrets",
    ]
    (home_directory / "leaky.py").write_text(LEAKING_DECODER)
    environment = os.environ | {"HOME": str(home_directory), "SOME_TOKEN": SECRET}
    flags = format_flags(
        model=get_tiny_model(), decoder=decoders, batch=2, samples=6, timeout=8, **SMALL_SETTINGS
    )
    process = run_command("run", *flags, cwd=home_directory, env=environment)
    directory = home_directory / "reports" / "latest"
    assert directory.is_dir(), process.stderr
    return SimpleNamespace(
        process=process, directory=directory, table=nb.read(directory), home_directory=home_directory
    )


@pytest.mark.parametrize(("decoder", "cause"), FAILURE_CAUSES.items())
def test_failing_decoder_records_its_cause(finished_run, decoder, cause):
    (row,) = select_case(finished_run.table, decoder).itertuples()
    assert row.status == "failed"
    assert cause in row.note
    assert pd.isna(row.value)


@pytest.mark.parametrize(("decoder", "cause"), MISMATCH_CAUSES.items())
def test_mismatching_decoder_gets_no_speedup(finished_run, decoder, cause):
    rows = select_case(finished_run.table, decoder)
    assert set(rows.status) == {"mismatch"}
    assert cause in rows.note["latency_ms"]
    assert pd.isna(rows.value["speedup"])


@pytest.mark.parametrize("decoder", ["hf", "hf-nocache", "cached", "naive", "decode", *CORRECT_DECODERS])
def test_correct_decoder_gets_every_metric(finished_run, decoder):
    rows = select_case(finished_run.table, decoder)
    assert set(rows.status) == {"ok"}
    assert rows.value["agreement"] == 1
    expected = {
        *("latency_ms", "ttft_ms", "tpot_ms", "tokens_per_s", "speedup", "load_s", "first_call_ms"),
        *("model_size_mb", "model_memory_mb", "decode_memory_mb", "forward_calls", "tokens_fed"),
        *("bandwidth_share", "logprob", "repetition"),
    }
    # The duration of its allocation varies by more than the time of 5 steps.
    if decoder == "allocate_temporary" and pd.isna(rows.value["tpot_ms"]):
        assert rows.note["tpot_ms"] == "a call for one token takes as long as a whole one"
        expected -= {"tpot_ms", "bandwidth_share"}
    assert set(rows.dropna(subset="value").index) >= expected
    assert rows.low["latency_ms"] <= rows.value["latency_ms"] <= rows.high["latency_ms"]


def test_unsupported_case_is_skipped_with_reason(finished_run):
    (row,) = select_case(finished_run.table, "hf-lookup").itertuples()
    assert (row.status, row.note[:27]) == ("skipped", "prompt lookup takes one row")


@pytest.mark.parametrize(
    ("decoder", "token_count"), [("cached", 13), ("hf", 13), ("naive", 63), ("hf-nocache", 63)]
)
def test_counters_show_cache_use(finished_run, decoder, token_count):
    values = select_case(finished_run.table, decoder).value
    assert (values["forward_calls"], values["tokens_fed"]) == (6, 2 * token_count)


def test_spike_counts_as_peak_and_table_as_resident_memory(finished_run):
    baseline, with_spike, with_table = (
        select_case(finished_run.table, name).value
        for name in ("decode_correctly", "allocate_temporary", "RetainingDecoder")
    )
    assert with_spike["decode_memory_mb"] == pytest.approx(200, rel=0.05)
    assert with_table["model_memory_mb"] - baseline["model_memory_mb"] == pytest.approx(100, rel=0.05)
    assert with_table["decode_memory_mb"] < 5


def test_metrics_derive_from_samples(finished_run):
    samples = pd.read_csv(finished_run.directory / "samples.csv")
    rows = select_case(finished_run.table, "cached")
    case_samples = samples[samples.case == rows.case.iloc[0]]
    latencies_ms = case_samples.value[case_samples.metric == "latency_ms"]
    assert len(latencies_ms) == 6
    assert rows.value["latency_ms"] == pytest.approx(latencies_ms.median())
    assert rows.value["tokens_per_s"] == pytest.approx((12_000 / latencies_ms).median())
    assert rows.value["ttft_ms"] == pytest.approx(
        case_samples.value[(case_samples.metric == "step_ms") & (case_samples.step == 0)].median()
    )


def test_command_prints_summary_and_exits_with_1(finished_run):
    assert finished_run.process.returncode == 1
    assert "with the same tokens" in finished_run.process.stdout.splitlines()[-1]
    assert "Traceback" not in finished_run.process.stderr


def test_output_directory_has_results_and_report(finished_run):
    assert {path.name for path in finished_run.directory.iterdir()} >= {
        *("run.json", "samples.csv", "results.csv", "index.html", "summary.md"),
        *("speedup.png", "latency.png", "position.png", "memory.png"),
    }
    record = json.loads((finished_run.directory / "run.json").read_text())
    assert (record["format"], record["versions"]["torch"]) == (1, version("torch"))


def test_error_message_is_escaped_in_report(finished_run):
    assert "&lt;b&gt;=bad" in (finished_run.directory / "index.html").read_text()
    assert r"\<b\>=bad" in (finished_run.directory / "summary.md").read_text()


def test_mismatch_records_both_continuations(finished_run):
    records = {
        record.case.decoder.rpartition(":")[2]: record for record in read_run(finished_run.directory).cases
    }
    mismatch, reference_example = records["corrupt_third_token"], records["hf"].examples[0]
    divergence = mismatch.divergence
    expected_text, actual_text = (
        divergence.common_prefix + branch.token + branch.continuation
        for branch in (divergence.expected, divergence.actual)
    )
    assert (divergence.prompt, expected_text) == (reference_example.prompt, reference_example.output)
    assert actual_text == mismatch.examples[0].output
    assert records["cached"].examples == records["hf"].examples
    assert "hf at new token 2" in (finished_run.directory / "index.html").read_text()


def test_output_has_no_secret_host_or_home_directory(finished_run):
    assert (
        "~/leaky.py on [host] was refused with [secret]"
        in select_case(finished_run.table, "leak_secrets").note.iloc[0]
    )
    for path in finished_run.directory.iterdir():
        for private_text in (SECRET[:4], f"{finished_run.home_directory}/", f"on {platform.node()} "):
            assert private_text.encode() not in path.read_bytes(), path.name


def test_existing_run_is_never_overwritten(finished_run, get_tiny_model):
    original_files = {path: path.read_bytes() for path in finished_run.directory.iterdir()}
    with pytest.raises(nb.UsageError, match="already holds a run"):
        nb.run(model=get_tiny_model(), out=finished_run.directory)
    with pytest.raises(nb.UsageError, match="cannot resume"):
        nb.run(model=get_tiny_model(), out=finished_run.directory, resume=True)
    assert {path: path.read_bytes() for path in finished_run.directory.iterdir()} == original_files
