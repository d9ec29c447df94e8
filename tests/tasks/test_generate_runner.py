"""End-to-end tests with decoders that could make `run` or `guard` report a wrong measurement."""

import json
import shutil
import signal
import socketserver
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import psutil
import pytest
import torch
from transformers import AutoModelForCausalLM

import nextword_bench as nb
from git_helpers import commit_all
from nextword_bench.cli.main import main
from nextword_bench.results.reader import read_run
from project_paths import CUSTOM_DECODERS_DIRECTORY
from run_helpers import format_flags, select_case, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("skip_charts")]
requires_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")

DECODER_FILE = CUSTOM_DECODERS_DIRECTORY / "measured.py"
# With min_agreement=0, verification makes no decoder call, so every call belongs to a measurement.
SETTINGS = {"device": "cpu", "threads": 1, "new_tokens": 3, "min_agreement": 0}


def format_decoder_names(*names):
    return [f"measured.py:{name}" for name in names]


def find_live_helpers(directory):
    pids = [int(path.stem.removeprefix("helper-")) for path in directory.glob("helper-*.started")]
    assert pids
    return list(filter(psutil.pid_exists, pids))


@pytest.fixture(scope="module")
def project(get_tiny_model, tmp_path_factory):
    """A git repository with the decoders and two distinct prompts, and a server that runs the model."""
    directory = tmp_path_factory.mktemp("project")
    model = AutoModelForCausalLM.from_pretrained(get_tiny_model())

    class GenerateHandler(socketserver.StreamRequestHandler):
        def handle(self):
            prompts, max_new_tokens = json.loads(self.rfile.readline())
            output = model.generate(torch.tensor(prompts), max_new_tokens=max_new_tokens, eos_token_id=None)
            self.wfile.write(json.dumps(output.tolist()).encode() + b"\n")

    shutil.copy(DECODER_FILE, directory)
    (directory / "prompts.txt").write_text("the cat sat\nand then the dog sat\nthe cat sat\n")
    commit_all(directory)
    with socketserver.TCPServer(("127.0.0.1", 0), GenerateHandler) as server:
        (directory / "port.txt").write_text(str(server.server_address[1]))
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield directory
        server.shutdown()


@pytest.fixture(scope="module")
def run(get_tiny_model, project):
    decoders = format_decoder_names(
        *("RepeatRejector", "tick_after_step", "tick_before_step", "set_two_threads", "use_four_cores"),
        *("ChildEngine", "start_process_per_call", "call_server"),
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(project)
        table = nb.run(
            model=get_tiny_model(),
            decoder=decoders,
            baseline=decoders[0],
            prompts="prompts.txt",
            samples=3,
            out=project / "run",
            **SETTINGS,
        )
    records = {record.case.decoder.partition(":")[2]: record for record in read_run(project / "run").cases}
    return SimpleNamespace(table=table, records=records, samples=nb.read_samples(project / "run"))


def count_samples(run, decoder):
    return len(run.samples.query(f"metric == 'latency_ms' and decoder == 'measured.py:{decoder}'"))


def test_workers_restart_to_avoid_repeated_prompts(run):
    record = run.records["RepeatRejector"]
    assert (record.status, count_samples(run, "RepeatRejector")) == ("ok", 3)
    assert "2 fresh workers" in record.note
    assert "distinct prompts: 2" in record.note


def test_misplaced_tick_is_noted_and_ignored(run):
    assert select_case(run.table, "tick_before_step").value["ttft_ms"] >= 50  # the decoder sleeps that long
    assert "misplaced" in run.records["tick_before_step"].note
    assert "misplaced" not in run.records["tick_after_step"].note


def test_ttft_method_is_recorded(run):
    assert run.records["tick_after_step"].ttft_method == "tick"
    assert run.records["RepeatRejector"].ttft_method == "single_token_call"
    assert "calls for one token" in select_case(run.table, "RepeatRejector").note["ttft_ms"]


def test_compare_rejects_ttft_from_different_methods(run, project, tmp_path):
    samples_file = shutil.copytree(project / "run", tmp_path / "unticked") / "samples.csv"
    samples_file.write_bytes(samples_file.read_bytes().replace(b",step_ms,", b",removed,"))
    main(["compare", str(project / "run"), str(samples_file.parent), "--out", str(tmp_path / "out")])
    verdicts = json.loads((tmp_path / "out" / "verdicts.json").read_text())["verdicts"]
    (verdict,) = (row for row in verdicts if "tick_after_step" in row["case"] and row["metric"] == "ttft_ms")
    assert verdict["verdict"] == "inconclusive"
    assert "from step callbacks" in verdict["note"]


@requires_linux
def test_child_process_memory_is_counted(run):
    engine, plain = (select_case(run.table, name).value for name in ("ChildEngine", "RepeatRejector"))
    assert 95 < engine["model_memory_mb"] - plain["model_memory_mb"] < 160  # a fork copies some pages
    assert engine["decode_memory_mb"] == pytest.approx(20, abs=3)


@requires_linux
@pytest.mark.parametrize(
    ("decoder", "reason"),
    [("call_server", "outside the process tree"), ("start_process_per_call", "starts or ends processes")],
)
def test_unmeasurable_memory_is_missing_with_reason(run, decoder, reason):
    rows = select_case(run.table, decoder).loc[["model_memory_mb", "decode_memory_mb"]]
    assert rows.value.isna().all()
    assert rows.note.str.contains(reason).all()


def test_repeated_prompts_are_dropped_for_remote_server(run):
    assert count_samples(run, "call_server") == 2


def test_exceeding_threads_forfeits_speedup(run):
    assert run.records["set_two_threads"].status == "failed"
    assert "2 threads under --threads 1" in run.records["set_two_threads"].note
    assert "not comparable" in run.records["use_four_cores"].note
    assert pd.isna(select_case(run.table, "use_four_cores").value["speedup"])
    assert select_case(run.table, "ChildEngine").value["speedup"] > 0


def test_recompilations_are_noted_and_eager_hf_compiled_is_skipped(get_tiny_model, tmp_path):
    decoders = [f"{DECODER_FILE}:RecompilingDecoder", "hf-compiled"]
    settings = SETTINGS | {"new_tokens": 1}  # generate never compiles the prefill
    table = nb.run(model=get_tiny_model(), decoder=decoders, samples=1, out=tmp_path, **settings)
    recompilations = select_case(table, "RecompilingDecoder").loc["recompilations"]
    assert recompilations.value == 2  # in the sample, and in the call that times the first token
    assert "2 recompilations" in recompilations.note
    assert "<lambda>" in recompilations.note
    (row,) = select_case(table, "hf-compiled").itertuples()
    assert row.status == "skipped"
    assert "compiled no graph" in row.note


def test_batch_larger_than_prompt_file_has_distinct_rows(get_tiny_model, project, tmp_path):
    table = nb.run(
        model=get_tiny_model(),
        decoder=f"{DECODER_FILE}:RepeatRejector",
        prompts=project / "prompts.txt",
        batch=5,
        samples=1,
        out=tmp_path,
        **SETTINGS,
    )
    assert set(table.status) == {"ok"}, table.note.iloc[0]
    assert "exceeds the distinct prompts (2)" in table.note.iloc[0]


def test_guard_avoids_repeats_and_fails_unmeasurable_budget(get_tiny_model, project, monkeypatch):
    monkeypatch.chdir(project)
    settings = SETTINGS | {"model": get_tiny_model(), "new_tokens": 2}
    header = "[[cases]]\n" + "".join(f"{key} = {value!r}\n" for key, value in settings.items())
    Path("suite.toml").write_text(
        f"{header}decoder = 'measured.py:RepeatRejector'\nprompts = 'prompts.txt'\n"
        f"{header}decoder = 'measured.py:call_server'\nat_most = {{ decode_memory_mb = 1000 }}\n"
    )
    assert main(["guard", "suite.toml", "--against", "HEAD", "--budget", "0", "--out", "guard"]) == 1
    comparison = json.loads(Path("guard", "verdicts.json").read_text())
    (failure,) = (verdict for verdict in comparison["verdicts"] if verdict["broken"])
    assert (failure["metric"], failure["verdict"]) == ("decode_memory_mb at most", "missing")
    assert "outside the process tree" in failure["note"]
    (latency,) = (
        verdict
        for verdict in comparison["verdicts"]
        if "RepeatRejector" in verdict["case"] and verdict["metric"] == "latency_ms"
    )
    assert latency["call_count"] > 11 > latency["prompt_count"]  # the other calls got variants


@requires_linux
def test_sigterm_runs_exit_handlers_and_cleans_up(get_tiny_model, project, tmp_path, monkeypatch):
    monkeypatch.chdir(project)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))

    def find_resources():
        return find_live_helpers(project), list(tmp_path.glob("nextword-*"))

    def terminate_when_hanging():
        wait_until((project / "hanging").exists)
        resources = find_resources()
        signal.pthread_kill(threading.main_thread().ident, signal.SIGTERM)
        return resources

    decoders = format_decoder_names("DetachedHelper")
    arguments = format_flags(model=get_tiny_model(), decoder=decoders, against="HEAD", **SETTINGS)
    with ThreadPoolExecutor() as executor:
        resources_before_signal = executor.submit(terminate_when_hanging)
        assert main(["guard", *arguments]) == 128 + signal.SIGTERM
    assert all(resources_before_signal.result())
    assert list(project.glob("helper-*.finished"))
    assert find_resources() == ([], [])
