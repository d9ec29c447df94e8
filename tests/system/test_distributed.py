"""Tests under `accelerate launch`. The processes connect on a free port of 127.0.0.1."""

import json
import os
import random
import socket
import subprocess
import sys
import time
from pathlib import Path

import pandas as pd
import pytest

import nextword_bench as nb
from nextword_bench.cli.main import main
from nextword_bench.data.default_corpus import read_split
from nextword_bench.models.names import MANIFEST_FILE
from nextword_bench.results.reader import read_run
from nextword_bench.tasks import suggestion_accuracy
from nextword_bench.tasks.evaluation_text import split_into_chunks
from nextword_bench.verification.reference_worker import ReferenceWorker
from project_paths import CUSTOM_DECODERS_DIRECTORY
from run_helpers import COMMAND

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's loopback device and /proc")

LOOPBACK_VARIABLES = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
# Without dropout or a sampled softmax, training is deterministic.
# Batches of one to three rows divide unevenly.
TRAIN_COMMAND = "train lstm text.txt --width 16 --dropout 0 --holdout 0.3 --batch-tokens 24 --patience 9999"


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def run_launch(arguments, cwd):
    launcher = (
        f"-m accelerate.commands.launch --multi_gpu --num_processes 2 --main_process_port {find_free_port()}"
    )
    command = [sys.executable, *f"{launcher} -m nextword_bench {arguments}".split()]
    process = subprocess.run(
        command, cwd=cwd, env=os.environ | LOOPBACK_VARIABLES, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    return process.stdout


@pytest.fixture(scope="module")
def finished_launch(tmp_path_factory, get_tiny_model):
    """Run one launch that scores seven passages, and then times a decoder that monitors rank 1."""
    directory = tmp_path_factory.mktemp("launched")
    (directory / "text.txt").write_text("\n".join(line[:60].strip() for line in read_split("test")[20:27]))
    decoder_file = CUSTOM_DECODERS_DIRECTORY / "switch_logger.py"
    (directory / "suite.toml").write_text(
        '[[cases]]\ntask = "suggest"\nmodel = "lstm"\ntext = "text.txt"\n'
        f'[[cases]]\nmodel = "{get_tiny_model()}"\n'
        f'decoder = "{decoder_file}:decode"\nprompt_tokens = 8\nnew_tokens = 4\n'
    )
    return directory, run_launch("run suite.toml --device cpu --threads 1 --samples 3 --out run", directory)


@pytest.mark.slow
def test_two_ranks_match_single_process_counts(finished_launch, monkeypatch):
    directory, _ = finished_launch
    monkeypatch.setattr("nextword_bench.measurement.hardware.set_thread_count", lambda threads: None)
    record, lines = read_run(directory / "run").cases[0], (directory / "text.txt").read_text().splitlines()
    suggester = ReferenceWorker().load_suggester(record.case)
    expected = suggestion_accuracy.sum_into_blocks(
        [
            counts
            for chunk in split_into_chunks(lines)
            for counts in suggestion_accuracy.score_lines(suggester, chunk)
        ]
    )
    samples = pd.read_csv(directory / "run" / "samples.csv").query("case == @record.id")
    actual = samples.set_index(["metric", "sample"]).value
    assert "scored by 2 processes" in record.note
    assert len(actual["words"]) == 7
    assert actual["top1_hits"].sum() > 0
    values = actual.to_dict()
    for metric, value, block, _ in expected.values:
        assert values[metric, block] == (pytest.approx(value) if metric == "nats" else value)


@pytest.mark.slow
def test_rank_one_sleeps_while_rank_zero_times(finished_launch):
    thread_states = (finished_launch[0] / "switches.txt").read_text().splitlines()
    assert len(thread_states) > 3
    assert len(set(thread_states)) == 1
    assert thread_states[0].endswith("sleeping")


@pytest.mark.slow
def test_launch_measures_and_prints_once(finished_launch):
    directory, stdout = finished_launch
    assert [record.status for record in read_run(directory / "run").cases] == ["ok", "ok"]
    assert stdout.count("scored by 2 processes") == 1


def test_chunks_keep_all_lines_and_have_similar_sizes():
    rng = random.Random(0)
    for count in (1, 2, 7, 8, 9, 100, 3000):
        lines = ["x" * rng.randint(1, 400) for _ in range(count)]
        chunks = split_into_chunks(lines)
        assert [line for chunk in chunks for line in chunk] == lines
        sizes = [len("".join(chunk)) for chunk in chunks]
        assert min(sizes) > 0
        assert max(sizes) <= sum(sizes) / len(chunks) + 400


@pytest.mark.slow
def test_killed_rank_ends_training_and_resume_matches_single_process(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = random.Random(0)
    lines = (" ".join("abcdefghijkl"[rng.randrange(9) :]) + f" {index % 7}" for index in range(60))
    Path("text.txt").write_text("\n".join(lines))
    # No launcher terminates rank 0, as on another machine, so it must detect the exit of rank 1 itself.
    environment = (
        os.environ
        | LOOPBACK_VARIABLES
        | {"MASTER_PORT": str(find_free_port()), "WORLD_SIZE": "2", "OMP_NUM_THREADS": "1"}
    )
    rank_zero, rank_one = (
        subprocess.Popen(
            [*COMMAND, *f"{TRAIN_COMMAND} --out two --epochs 9999".split()],
            env=environment | {"RANK": rank},
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank in "01"
    )
    with rank_zero, rank_one:
        while not Path("two.checkpoint").exists() and rank_zero.poll() is None:
            time.sleep(0.01)
        rank_one.kill()
        stderr = rank_zero.communicate()[1]
    assert rank_zero.returncode == 1
    assert "--resume" in stderr.splitlines()[-1]
    assert not Path("two").exists()

    stdout = run_launch(f"{TRAIN_COMMAND} --out two --epochs 3 --resume", tmp_path)
    assert stdout.count("resuming in epoch 1") == stdout.count("2 processes") == 1
    assert main(f"{TRAIN_COMMAND} --out one --epochs 3".split()) == 0
    expected, actual = (
        json.loads(Path(name, MANIFEST_FILE).read_text())["settings"]["validation_perplexity_by_epoch"]
        for name in ("one", "two")
    )
    assert expected[-1] < 0.8 * expected[0]
    assert actual == pytest.approx(expected, rel=2e-3)
    assert nb.load("two").perplexity("j k l 1") == pytest.approx(
        nb.load("one").perplexity("j k l 1"), rel=0.01
    )
    assert sorted(path.name for path in Path().iterdir()) == ["one", "text.txt", "two"]


@pytest.mark.parametrize("command", ["guard", "train ngram absent.txt --out model", "compare a b"])
def test_other_commands_run_only_on_rank_zero(command, monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)
    for name, value in (
        LOOPBACK_VARIABLES | {"RANK": "1", "WORLD_SIZE": "2", "TORCHELASTIC_RUN_ID": "none"}
    ).items():
        monkeypatch.setenv(name, value)
    assert main(command.split()) == 0
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize("command", ["guard", "train ngram absent.txt --out model", "compare a b"])
def test_rank_variables_without_launcher_are_rejected(command, monkeypatch, capsys):
    for name, value in (LOOPBACK_VARIABLES | {"RANK": "1", "WORLD_SIZE": "2"}).items():
        monkeypatch.setenv(name, value)
    assert main(command.split()) == 2
    assert "unset MASTER_ADDR, RANK and WORLD_SIZE" in capsys.readouterr().err


def test_launch_without_process_group_is_rejected(monkeypatch, capsys):
    """`accelerate launch --cpu --num_processes 2` starts a single process with these variables."""
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    monkeypatch.setenv("ACCELERATE_USE_CPU", "True")
    assert main(["train", "lstm", "absent.txt", "--out", "model"]) == 2
    assert "--multi_gpu" in capsys.readouterr().err
