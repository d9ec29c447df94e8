"""Invalid input gives a one-line error and exit code 2, before any measurement."""

import gzip
import itertools
import json
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch

import nextword_bench as nb
from nextword_bench.benchmark.planning import plan_benchmark
from nextword_bench.benchmark.pool import create_worker_pool
from nextword_bench.benchmark.reference import create_reference_client
from nextword_bench.cli.main import main
from nextword_bench.config import input_limits
from nextword_bench.config.suite_reader import read_suite
from nextword_bench.data.corpus import read_corpus
from nextword_bench.data.files import read_text
from nextword_bench.workers.pool import WorkerPool
from run_helpers import get_custom_decoder, run_command


def run_rejected_command(capsys, *arguments):
    """Assert that the command exits with 2 and writes no report, and return its one line of stderr."""
    capsys.readouterr()  # discard the output of fixtures
    assert main(list(map(str, arguments))) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert not Path("reports").exists()
    return line


@pytest.fixture(autouse=True)
def _change_to_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")


@pytest.fixture
def _forbid_workers(monkeypatch):
    """Fail if a worker pool is created, which would import torch before the input is rejected."""
    monkeypatch.setattr(
        WorkerPool, "__init__", lambda self, *arguments: pytest.fail("it was not refused at once")
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--decoder cahced", "did you mean 'cached'"),
        ("--decoder custom.py", "custom.py:NAME"),
        ("--strategy num_beam=4", "did you mean 'num_beams'"),
        ("--dtype fp32", "choose from float32"),
        ("--device gpu", "unknown device 'gpu'"),
        ("--task sugest", "'generate', 'suggest', 'translate' or 'quality'"),
        ("--batch 0", "greater than or equal to 1"),
        ("--batch 1 suite.toml", "put the suite before the flags"),
        ("--bach 1", "unrecognized arguments"),
        ("--text notes.txt", "belongs to the suggest task"),
        ("--prefix translate:", "belongs to the translate task"),
        ("--task translate --prompt-tokens 8", "belongs to the generate task"),
        ("--device auto", "as in auto:8GB"),
        ("--device auto:8", "with its unit"),
        ("--shard 0/4", "I from 1 to N"),
        ("--shard 3", "I from 1 to N"),
        ("nowhere.toml", "nowhere.toml"),
        ("--batch 65537", "less than or equal to 65536"),
        ("--samples 5001", "less than or equal to 5000"),
        ("--new-tokens 2000001", "less than or equal to 2000000"),
        ("--strategy num_beams=65537", "less than or equal to 65536"),
        ("--batch 8000 --strategy num_beams=100", "800,000 rows of 64 tokens exceed"),
    ],
)
@pytest.mark.usefixtures("_forbid_workers")
def test_invalid_flag_is_rejected(capsys, arguments, message):
    assert message in run_rejected_command(capsys, "run", *arguments.split())


def test_path_in_unknown_user_home_is_missing_file(capsys):
    assert "~typo/prompts.txt" in run_rejected_command(capsys, "run", "--prompts", "~typo/prompts.txt")


@pytest.mark.parametrize(
    ("suite", "message"),
    [
        ("[[cases]]\nnew_token = 4", "did you mean 'new_tokens'"),
        ("[[cases]]\nsamples = 4", "belongs above the first"),
        ("batch = 4\n[[cases]]", "belongs inside a"),
        ("shard = '1/2'\n[[cases]]", "use --shard"),
        ("[cases]\nbatch = 4", "two brackets"),
        ("threshold = 5\n[[cases]]", "write a percentage with its sign"),
        ("[[cases]]\nthresholds = { latency = '9%' }", "did you mean 'latency_ms'"),
        ("[[cases]]\nat_most = { top3 = 'high' }", "top3 = 'high'"),
        ("[[cases]]\nbatch = []", "at least 1 item"),
        ("[[cases]]\nmodel = gpt2", "`model = gpt2`"),
        ("[[cases]]\nmodel = “gpt2”", "LEFT DOUBLE QUOTATION MARK"),
        ('[[cases]]\nprompts = "C:\\Users\\prompts.txt"', "write the path with /"),
        ('[[cases]]\nprompts = "data\\new.txt"', "write the path with /"),
    ],
)
@pytest.mark.usefixtures("_forbid_workers")
def test_invalid_suite_is_rejected(capsys, suite, message):
    Path("suite.toml").write_text(suite, encoding="utf-8")
    assert message in run_rejected_command(capsys, "run", "suite.toml")


@pytest.mark.usefixtures("_forbid_workers")
@pytest.mark.parametrize(
    "flags",
    [{"seed": itertools.count()}, dict.fromkeys(["seed", "batch", "new_tokens", "threads"], range(1, 1001))],
)
def test_excess_cases_are_rejected_without_expansion(flags):
    with pytest.raises(nb.UsageError, match=r"10,000.*split the suite"):
        nb.run(**flags)


@pytest.mark.usefixtures("_forbid_workers")
@pytest.mark.parametrize(
    ("arguments", "limit"),
    [("run huge", "5 MB"), ("run --prompts huge", "1 MB"), ("guard --task translate --text huge", "1 MB")],
)
def test_oversized_file_is_rejected_before_reading(capsys, monkeypatch, arguments, limit):
    monkeypatch.setattr(input_limits, "MAX_TABLE_BYTES", 10**6)
    Path("huge").write_bytes(
        b"\xff" * (input_limits.MAX_SUITE_BYTES + 1)
    )  # decoding it would fail differently
    assert f"huge exceeds the limit of {limit}" in run_rejected_command(capsys, *arguments.split())


def test_size_limit_applies_to_decompressed_data():
    Path("compressed.gz").write_bytes(gzip.compress(b"line\n" * 10**6))
    with pytest.raises(nb.UsageError, match="exceeds the limit of 1 MB"):
        read_text("compressed.gz", max_bytes=10**6)


def test_corpus_memory_limit_counts_sampled_passages(monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=10_000))
    Path("text.txt").write_text("".join(f"passage {index}\n" for index in range(1000)))
    with pytest.raises(nb.UsageError, match="50% of the free memory"):
        read_corpus(["text.txt"])
    assert read_corpus(["text.txt"], sample=0.1).train


@pytest.mark.parametrize(
    ("task", "key"), [("generate", "prompts"), ("suggest", "text"), ("translate", "text")]
)
def test_missing_input_file_is_rejected_before_worker_calls(task, key):
    with pytest.raises(nb.UsageError, match=r"absent\.txt does not exist"):
        plan_benchmark(read_suite(None, {"task": task, key: "absent.txt"}), None, None)


@pytest.mark.slow
def test_planning_rejects_errors_detected_in_workers(get_tiny_model):
    flags_by_message = {
        "'gtp2' is not built in": {"model": "gtp2"},
        "128 positions; lower --new-tokens to 4": {"prompt_tokens": 124, "new_tokens": 10},
        "did you mean 'decode_correctly'": {"decoder": get_custom_decoder("decode_corretcly")},
        "did you mean 'input_ids'": {"decoder": get_custom_decoder("misspell_parameter")},
    }
    with create_worker_pool() as pool:
        reference = create_reference_client(pool)
        for message, flags in flags_by_message.items():
            with pytest.raises(nb.UsageError, match=message):
                plan_benchmark(read_suite(None, {"model": get_tiny_model()} | flags), pool, reference)


@pytest.mark.slow
def test_pickled_checkpoint_is_not_loaded(get_tiny_model):
    directory = Path(
        shutil.copytree(get_tiny_model(), "pickled", ignore=shutil.ignore_patterns("*.safetensors"))
    )
    torch.save({}, directory / "pytorch_model.bin")
    with pytest.raises(nb.UsageError, match="pickles are never loaded"):
        nb.load(directory)


@pytest.mark.slow
def test_checkpoint_code_is_not_executed(get_tiny_model):
    directory = Path(shutil.copytree(get_tiny_model(), "custom"))
    (directory / "code.py").write_text("open('ran', 'w')")
    classes = {"AutoConfig": "code.Config", "AutoModelForCausalLM": "code.Model"}
    (directory / "config.json").write_text(json.dumps({"model_type": "custom", "auto_map": classes}))
    with pytest.raises(nb.UsageError, match="remote code is never run"):
        nb.load(directory)
    assert not Path("ran").exists()


@pytest.mark.slow
def test_cached_model_loads_offline(get_tiny_model, tmp_path):
    repository = tmp_path / "hub" / "models--someone--tiny"
    shutil.copytree(get_tiny_model(), repository / "snapshots" / ("a" * 40))
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("a" * 40)
    environment = os.environ | {"HF_HUB_CACHE": str(tmp_path / "hub")}
    process = run_command("generate", "Hi", "--model", "someone/tiny", cwd=tmp_path, env=environment)
    assert (process.returncode, process.stdout[:2], process.stderr) == (0, "Hi", "")
