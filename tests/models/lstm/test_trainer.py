"""The `train lstm` command: batching, the loss, stopping criteria and checkpoints."""

import itertools
import json
import math
import random
import re
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors import safe_open

import nextword_bench as nb
from nextword_bench.cli.main import main
from nextword_bench.data.corpus import read_corpus
from nextword_bench.models.loader import load_trained_model
from nextword_bench.models.lstm import job, loss, trainer
from nextword_bench.models.lstm.batch_sampler import CONTEXT_TOKENS, MAX_SEGMENT_STEPS, BucketBatchSampler
from nextword_bench.models.lstm.config import LstmConfig, TrainingConfig
from nextword_bench.models.lstm.networks import build_network
from nextword_bench.models.names import MANIFEST_FILE
from nextword_bench.models.vocabulary import BEGIN, END

FAST_LEARNING_FLAGS = "--learning-rate 0.01 --dropout 0"


@pytest.fixture
def corpus_file(tmp_path, monkeypatch):
    """Change to a directory with text.txt, in which each line ends with an animal and its sound."""
    monkeypatch.chdir(tmp_path)
    rng = random.Random(0)
    endings = ["cat purrs", "dog barks", "owl hoots"]
    fillers = ["so", "now", "then", "here", "my", "old", "big", "red"]
    write_corpus(" ".join([*rng.choices(fillers, k=3), rng.choice(endings)]) for _ in range(120))


def write_corpus(lines):
    Path("text.txt").write_text("\n".join(lines), encoding="utf-8")


@pytest.fixture
def run_training(corpus_file):
    """Return a function that runs `train lstm` on text.txt and returns its exit code."""

    def run_command(flags="", output_directory="model"):
        defaults = f"--out {output_directory} --width 16 --epochs 2 --holdout 0.3"
        return main(f"train lstm text.txt {defaults} {flags}".split())

    return run_command


def read_manifest(directory="model"):
    return json.loads((Path(directory) / MANIFEST_FILE).read_text())


def read_weights_digest(directory):
    return read_manifest(directory)["sha256"]["arrays.safetensors"]


def list_current_directory():
    return sorted(path.name for path in Path().iterdir())


def set_step_duration(monkeypatch, seconds):
    """Replace the trainer's clock by one that advances by `seconds` at each reading."""
    monkeypatch.setattr(trainer, "time", SimpleNamespace(perf_counter=itertools.count(step=seconds).__next__))


def interrupt_at_step(monkeypatch, step):
    """Raise KeyboardInterrupt after `step` has updated the weights, and before its batch is counted."""
    run_step = trainer.Trainer._run_step

    def run_step_and_interrupt(self, *batch):
        run_step(self, *batch)
        if self.progress.steps == step:
            raise KeyboardInterrupt

    monkeypatch.setattr(trainer.Trainer, "_run_step", run_step_and_interrupt)


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        "--kind stacked",
        "--layers 1 --tokenizer whitespace",
        "--kind window --window 1",
        "--kind window --window 3",
        "--kind attention --window 6",
        "--kind char",
    ],
)
def test_model_learns_next_word(run_training, flags):
    assert run_training(f"--width 48 {flags} --epochs 14 --patience 14 {FAST_LEARNING_FLAGS}") == 0
    predictor = nb.load("model")
    for animal, sound in [("cat", "purrs"), ("dog", "barks"), ("owl", "hoots")]:
        assert predictor.suggest(f"so my big {animal} ", 1)[0].word == sound
    corpus = read_corpus(["text.txt"], holdout=0.3)
    reported_perplexity = read_manifest()["settings"]["validation_perplexity"]
    assert predictor.perplexity(corpus.validation) == pytest.approx(reported_perplexity, rel=2e-3)
    assert load_trained_model("model").read_test_passages() == corpus.test
    assert list_current_directory() == ["model", "text.txt"]


@pytest.mark.slow
def test_subword_model_suggests_whole_words(run_training, get_tiny_model):
    flags = f"--tokenizer {get_tiny_model()} --width 48 --epochs 10 --patience 10 {FAST_LEARNING_FLAGS}"
    assert run_training(flags) == 0
    predictor = nb.load("model")
    assert predictor.suggest("so my big owl ", 1)[0].word == "hoots"
    assert predictor.generate("so my big owl", 8)[0].text.startswith(" hoots")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["stacked", "attention", "char"])
@pytest.mark.parametrize(
    "lines", [["a"], ["a b c"] * 100, ["a b " * 100]], ids=["tiny", "repeated", "one-line"]
)
def test_degenerate_corpus_trains(run_training, kind, lines):
    write_corpus(lines)
    assert run_training(f"--kind {kind} --epochs 1") == 0
    predictor = nb.load("model")
    assert math.isfinite(predictor.perplexity("z z b"))
    assert "A" in [suggestion.word for suggestion in predictor.suggest("", 3)]


@pytest.mark.slow
def test_zero_holdout_trains_on_all_text_for_all_epochs(run_training, capsys):
    assert run_training("--holdout 0") == 0
    assert "no early stopping" in capsys.readouterr().out
    assert read_manifest()["train_words"] == 120 * 5
    assert read_manifest()["settings"]["epochs"] == 2
    assert load_trained_model("model").read_test_passages() == []


@pytest.mark.slow
def test_size_limit_selects_largest_fitting_width(run_training, capsys):
    assert run_training("--width 256 --epochs 1 --size 0.05") == 0
    size_bytes = load_trained_model("model").info.size_bytes
    assert f"width 24: {size_bytes / 1e6:.3f} MB" in capsys.readouterr().out
    assert run_training("--width 32 --epochs 1 --size 1", "wider") == 0
    assert size_bytes <= 50_000 < load_trained_model("wider").info.size_bytes
    assert run_training("--size 0.001", "too-small") == 2
    assert "width of 8" in capsys.readouterr().err


@pytest.mark.slow
def test_validation_file_is_used_for_validation(run_training):
    Path("valid.txt").write_text("my old owl purrs", encoding="utf-8")
    assert run_training("--holdout 0 --validation valid.txt") == 0
    reported_perplexity = read_manifest()["settings"]["validation_perplexity"]
    assert nb.load("model").perplexity("my old owl purrs") == pytest.approx(reported_perplexity, rel=2e-3)
    assert read_manifest()["train_words"] == 120 * 5


@pytest.mark.slow
def test_long_first_epoch_is_estimated_once(run_training, monkeypatch, capsys):
    set_step_duration(monkeypatch, 2)
    assert run_training("--holdout 0 --epochs 3") == 0
    output = capsys.readouterr().out
    assert re.findall(r"takes about (\d+) s", output) == re.findall(r"epoch 1: (\d+) s", output) != []


@pytest.mark.slow
def test_early_stopping_saves_best_epoch(run_training, capsys):
    rng = random.Random(0)
    write_corpus(" ".join(rng.choices("abcdefghijkl", k=7)) for _ in range(40))  # the model can only overfit
    assert run_training("--epochs 50 --patience 3 --learning-rate 0.03 --dropout 0") == 0
    assert "stopped improving" in capsys.readouterr().out
    perplexities = read_manifest()["settings"]["validation_perplexity_by_epoch"]
    assert min(perplexities) == perplexities[-4] < 0.99 * perplexities[-1]
    validation = read_corpus(["text.txt"], holdout=0.3).validation
    assert nb.load("model").perplexity(validation) == pytest.approx(perplexities[-4], rel=2e-3)


@pytest.mark.slow
def test_time_budget_accumulates_across_resumed_runs(run_training, monkeypatch, capsys):
    set_step_duration(monkeypatch, 1)
    assert run_training("--budget 5") == 0
    assert "time budget" in capsys.readouterr().out
    assert read_manifest()["train_s"] == 5
    assert 0 < read_manifest()["settings"]["epochs"] < 1
    assert run_training("--budget 8 --resume --checkpoint model.checkpoint", "resumed") == 0
    assert "after 5 steps" in capsys.readouterr().out
    assert run_training("--budget 8", "uninterrupted") == 0
    assert (
        read_weights_digest("resumed") == read_weights_digest("uninterrupted") != read_weights_digest("model")
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "step", "interval_s"), [("stacked", 25, 0), ("attention", 9, 0), ("char", 9, 30)]
)
def test_resume_after_interrupt_gives_same_weights(run_training, monkeypatch, capsys, kind, step, interval_s):
    monkeypatch.setattr(loss, "CANDIDATE_COUNT", 8)  # below the vocabulary size, so the softmax is sampled
    assert run_training(f"--kind {kind}", "uninterrupted") == 0
    with monkeypatch.context() as patch:
        patch.setattr(job, "CHECKPOINT_INTERVAL_S", interval_s)
        interrupt_at_step(patch, step)
        assert run_training(f"--kind {kind}") == 130
    assert "--resume" in capsys.readouterr().err
    assert not Path("model").exists()
    assert run_training(f"--kind {kind} --resume") == 0
    assert "resuming" in capsys.readouterr().out
    assert read_weights_digest("model") == read_weights_digest("uninterrupted")
    assert read_manifest()["settings"] == read_manifest("uninterrupted")["settings"]


@pytest.mark.slow
def test_finished_run_resumes_for_more_epochs(run_training):
    assert run_training("--epochs 1 --checkpoint saved") == 0
    assert run_training("--resume --checkpoint saved", "resumed") == 0
    assert run_training("", "uninterrupted") == 0
    assert run_training("--seed 1", "reseeded") == 0
    assert read_weights_digest("resumed") == read_weights_digest("uninterrupted")
    assert read_weights_digest("resumed") != read_weights_digest("reseeded")


@pytest.mark.slow
def test_manifest_and_checkpoint_use_format_1_keys(run_training):
    assert run_training("--epochs 1 --checkpoint saved") == 0
    settings = read_manifest()["settings"]
    assert set(settings) == {
        *("shape", "recipe", "epochs", "default_test_part"),
        *("validation_perplexity", "validation_perplexity_by_epoch"),
    }
    assert set(settings["shape"]) == {"kind", "width", "layers", "window"}
    assert set(settings["recipe"]) == {"learning_rate", "dropout", "weight_decay", "batch_tokens", "seed"}
    with safe_open("saved", "pt") as file:
        header, tensor_names = json.loads(file.metadata()["lstm"]), file.keys()
    assert set(header) == {"format", "job", "progress"}
    assert set(header["job"]) == {*settings["shape"], *settings["recipe"], "text"}
    assert set(header["progress"]) == {"epoch", "batch", "steps", "elapsed_s", "validation"}
    assert {"latest/bias", "averaged/bias", "best/bias", "0/exp_avg"} <= set(tensor_names)


@pytest.mark.slow
def test_partial_checkpoint_of_killed_writer_is_removed(run_training):
    Path(".model.checkpoint.partial").mkdir()
    Path(".model.checkpoint.partial/.tmp0").write_text("incomplete")
    assert run_training("--epochs 1") == 0
    assert list_current_directory() == ["model", "text.txt"]


@pytest.mark.slow
def test_existing_mismatched_or_corrupt_checkpoint_is_rejected(run_training, capsys):
    def capture_error(flags):
        assert run_training(f"--checkpoint saved {flags}", "second") == 2
        return capsys.readouterr().err

    assert run_training("--epochs 1 --checkpoint saved") == 0
    assert "add --resume" in capture_error("")
    assert "--width 16, not 32" in capture_error("--resume --width 32")
    assert "other text" in capture_error("--resume --holdout 0")
    Path("saved").write_bytes(Path("saved").read_bytes()[:-100])
    assert "corrupt" in capture_error("--resume")


@pytest.mark.parametrize(
    ("flags", "expected_message"),
    [
        ("--width 7", "--width is 7; it must be an even number"),
        ("--width 1000000", "lower --width"),
        ("--width 4000000000", "from 2 to 1000000"),
        ("--epochs 0", "--epochs is 0"),
        ("--budget 0", "--budget is 0"),
        ("--dropout 1", "--dropout is 1"),
        ("--learning-rate nan", "--learning-rate is nan"),
        ("--window 3", "has no window"),
        ("--kind window --window 2", "choose from"),
        ("--kind window --layers 3", "--layers"),
        ("--kind char --tokenizer words", "--kind char"),
        ("--checkpoint model/saved", "inside --out"),
        ("--checkpoint text.txt/saved", "another --checkpoint"),
        ("--checkpoint text.txt --resume", "not a checkpoint"),
    ],
)
def test_usage_error_prints_one_line_and_writes_no_model(run_training, capsys, flags, expected_message):
    assert run_training(flags) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert expected_message in line
    assert not Path("model").exists()


@pytest.mark.slow
def test_divergence_is_reported(run_training, monkeypatch, capsys):
    monkeypatch.setattr(
        loss.SampledSoftmaxLoss, "forward", lambda self, *_: self.network.bias.sum() * math.nan
    )
    assert run_training() == 2
    assert "lower --learning-rate" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_bar_appears_only_on_terminal(run_training, monkeypatch, capsys, is_terminal):
    monkeypatch.setattr("rich.console.Console.is_terminal", is_terminal)
    monkeypatch.setenv("TERM", "xterm")
    assert run_training() == 0
    output = capsys.readouterr().out
    assert ("epoch 2 of 2" in output and "100%" in output) == ("\x1b" in output) == is_terminal
    assert output.count(" s, validation perplexity") == 3


def test_epoch_contains_every_target_once_with_context():
    rng, token_ids = random.Random(0), itertools.count(3)
    lengths = [1, MAX_SEGMENT_STEPS - 1, MAX_SEGMENT_STEPS, 3 * MAX_SEGMENT_STEPS]
    lengths += rng.choices(range(1, 40), k=30)
    lines = [[BEGIN, *itertools.islice(token_ids, length), END] for length in lengths]
    sampler = BucketBatchSampler(np.concatenate(lines).astype(np.int32), 64)
    pair_counts = Counter()
    for segments in sampler.plan_epoch(0, 0):
        for inputs, targets in zip(*sampler.build_tensors(segments, "cpu"), strict=True):
            is_target = targets != loss.IGNORE_INDEX
            assert inputs[0] == BEGIN or not is_target[: CONTEXT_TOKENS - 1].any()
            pair_counts.update(zip(inputs[is_target].tolist(), targets[is_target].tolist(), strict=True))
    assert pair_counts == Counter(pair for line in lines for pair in itertools.pairwise(line))
    assert sampler.target_count == pair_counts.total()
    first_epoch, second_epoch = sampler.plan_epoch(0, 0), sampler.plan_epoch(0, 1)
    assert np.concatenate(first_epoch).tolist() != np.concatenate(second_epoch).tolist()


@pytest.mark.parametrize("world_size", [2, 3, 8])
def test_ranks_partition_batch_targets(world_size):
    lines = np.array([[BEGIN, token, END] for token in range(3, 8)], np.int32)
    sampler = BucketBatchSampler(lines.flatten(), 64)
    lstm_trainer = trainer.Trainer(LstmConfig(width=2), TrainingConfig(), 8, sampler, None)
    all_targets = []
    for rank in range(world_size):
        lstm_trainer._process_group = SimpleNamespace(rank=rank, world_size=world_size)
        _, targets = lstm_trainer._build_local_batch(np.arange(5))
        all_targets += targets[targets != loss.IGNORE_INDEX].tolist()
    assert sorted(all_targets) == sorted(lines[:, 1:].flatten())


def test_candidate_frequencies_match_inclusion_probabilities():
    torch.manual_seed(0)
    probabilities = loss.compute_inclusion_probabilities(10_000 // torch.arange(1, 41) ** 2, 10)
    samples = torch.stack([loss.sample_candidates(probabilities) for _ in range(2000)])
    assert samples.shape[1] == 10
    assert probabilities[0] == 1
    assert (samples.flatten().bincount() / 2000).tolist() == pytest.approx(probabilities.tolist(), abs=0.04)


@pytest.mark.slow
def test_sampled_loss_converges_to_true_distribution(monkeypatch):
    """Without the correction for inclusion probabilities, rare words would be several times too probable."""
    monkeypatch.setattr(loss, "CANDIDATE_COUNT", 12)
    torch.manual_seed(0)
    counts = 600 // torch.arange(1, 41)
    targets = torch.arange(40).repeat_interleave(counts)[:, None]
    network = build_network(LstmConfig(width=2, layers=1), 40)
    network.requires_grad_(False).embedding.weight.zero_()
    sampled_loss = loss.SampledSoftmaxLoss(network, counts)
    optimizer = torch.optim.Adam([network.bias.requires_grad_()])
    for step in range(300):
        optimizer.param_groups[0]["lr"] = 0.1 * (1 - step / 300)
        optimizer.zero_grad()
        sampled_loss(targets, targets).backward()
        optimizer.step()
    actual = network.bias.softmax(0).view(4, 10).sum(1)
    expected = (counts / counts.sum()).view(4, 10).sum(1)
    assert actual.tolist() == pytest.approx(expected.tolist(), rel=0.1)


@pytest.mark.slow
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_training_uses_available_gpu(run_training, capsys):
    assert run_training() == 0
    assert "on cuda" in capsys.readouterr().out
    assert math.isfinite(nb.load("model").perplexity("so my big cat purrs"))
