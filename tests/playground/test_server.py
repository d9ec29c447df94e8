"""Tests of the `playground` command and of its incremental scorer."""

import json
import math
import random
import re
import signal
import socket
import subprocess
import sys
from urllib.request import ProxyHandler, build_opener

import psutil
import pytest

import nextword_bench as nb
from nextword_bench.cli.main import main
from nextword_bench.decoders.counting import CountingModel
from nextword_bench.models.loader import load_model
from nextword_bench.playground import incremental_scorer
from nextword_bench.playground.incremental_scorer import IncrementalScorer
from nextword_bench.suggestion.likelihood import compute_token_logprobs
from nextword_bench.suggestion.subword import make_model_adapter
from run_helpers import has_exited, wait_until

UNIGRAMS = "-1\t<unk>\n-99\t<s>\n-1\t</s>\n-0.301\ttea\n-0.523\ttoast\n"
ARPA = f"\\data\\\nngram 1=5\n\n\\1-grams:\n{UNIGRAMS}\n\\end\\\n"


@pytest.mark.parametrize("name", ["gpt2", "mistral", "mamba", "lstm"])
@pytest.mark.slow
def test_incremental_score_matches_full_rescoring(get_tiny_model, monkeypatch, name):
    monkeypatch.setattr(incremental_scorer, "get_tokens_per_pass", lambda vocabulary_size: 5)
    model = load_model(name if name == "lstm" else get_tiny_model(name), "cpu", "float32")
    score = IncrementalScorer(model)
    encode = make_model_adapter(model).encode
    generator = random.Random(0)
    text = ""
    for step in range(25):
        if generator.random() < 0.2:
            text = text[:-6]
        else:
            text += generator.choice(["the ", "cat, ", "café ", "on the mat ", "\n"])
        text += "x y " * 40 * (step == 23)  # more than a tiny model has positions
        lines = [encode(line.strip()) for line in text.split("\n")]
        assert score(text).token_count == sum(len(line) - 1 for line in lines)
        assert score(text).logprob == pytest.approx(
            sum(map(sum, compute_token_logprobs(model, lines))), abs=1e-3
        )


@pytest.mark.slow
def test_appended_word_costs_only_its_tokens():
    token_counts = []
    model = CountingModel(
        load_model("lstm", "cpu", "float32"), lambda tokens: token_counts.append(tokens.numel())
    )
    score = IncrementalScorer(model)
    for text in ("", "We ", "We the ", "We the ", "We the people\n", "We the people\nof zzyzx "):
        last_score = score(text)
    assert (sum(token_counts), last_score.token_count, last_score.unknown_count) == (5, 5, 1)


def test_missing_extra_reports_install_command(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert main(["playground"]) == 2
    assert "run: pip install starlette uvicorn" in capsys.readouterr().err


@pytest.mark.slow
def test_busy_port_and_missing_model_exit_with_usage_error(tmp_path, capsys):
    pytest.importorskip("uvicorn", reason="needs the playground extra")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert main(["playground", "--port", str(listener.getsockname()[1])]) == 2
    assert "already in use" in capsys.readouterr().err
    assert main(["playground", "--model", str(tmp_path / "missing.arpa")]) == 2
    assert "missing.arpa" in capsys.readouterr().err


@pytest.mark.slow
def test_server_listens_on_loopback_and_leaves_no_process(tmp_path):
    pytest.importorskip("uvicorn", reason="needs the playground extra")
    model = tmp_path / "breakfast.arpa"
    model.write_text(ARPA)
    command = [sys.executable, "-m", "nextword_bench", "playground", "--model", model]
    with psutil.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        # A shell's background job ignores SIGINT, and its children inherit that.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    ) as server:
        try:
            address = re.search(r"http://\S+", server.stdout.readline()).group()
            with build_opener(ProxyHandler({})).open(
                address + "predictions", b'{"text": "tea jam t"}'
            ) as response:
                models, words, score = map(json.loads, response)
            listening = {
                connection.laddr.ip
                for connection in server.net_connections()
                if connection.status == "LISTEN"
            }
            children = [child for child in server.children() if "spawn_main" in " ".join(child.cmdline())]
        finally:
            server.send_signal(signal.SIGINT)
        assert server.communicate()[1] == "interrupted.\n"
    assert models["names"] == [str(model)]
    assert words["description"] == "1-gram, vocabulary 5"
    assert words["words"] == [
        suggestion._asdict() | {"separator": ""} for suggestion in nb.load(model).suggest("tea jam t", 10)
    ]
    assert ([suggestion["word"] for suggestion in words["words"]], words["prefix"]) == (["tea", "toast"], "t")
    assert score["score"] == {
        "logprob": pytest.approx(math.log(0.5 * 0.1), abs=1e-3),
        "token_count": 2,
        "unknown_count": 1,
    }
    assert listening == {"127.0.0.1"}
    assert [child.is_running() for child in children] == [False]


@pytest.mark.slow
def test_model_process_exits_when_server_is_killed(tmp_path):
    pytest.importorskip("uvicorn", reason="needs the playground extra")
    model = tmp_path / "breakfast.arpa"
    model.write_text(ARPA)
    command = [sys.executable, "-m", "nextword_bench", "playground", "--model", model]
    with psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as server:
        assert any(line.endswith("is ready\n") for line in server.stdout)
        children = server.children()
        server.kill()
    assert children
    wait_until(lambda: all(map(has_exited, children)))
