"""Measure the n-gram models against their targets, and against KenLM if it is installed.

    python bench/ngram_benchmark.py WIKITEXT_2_DIRECTORY [--parts wikitext keyboard scaling large]

The directory contains `train.tokens` and `test.tokens`, optionally as .gz or .xz. KenLM is queried if the
`kenlm` package is installed, and trained if `lmplz` and `build_binary` are also on PATH. Memory is read from
Linux's /proc. The exit code is 1 if a target is missed.
"""

import argparse
import heapq
import math
import random
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean, median
from typing import Any

lazy import kenlm

import nextword_bench as nb
from nextword_bench.data import default_corpus
from nextword_bench.data.corpus import read_corpus
from nextword_bench.data.segmentation import find_word_spans, normalize_word, split_words_and_punctuation
from nextword_bench.models.ngram.arpa import write_arpa
from nextword_bench.models.ngram.builtin import get_built_in_directory
from nextword_bench.models.ngram.model import NgramModel, load_ngram_model
from nextword_bench.models.storage import ModelDirectory
from nextword_bench.models.vocabulary import SPECIAL_TOKENS
from nextword_bench.suggestion.factory import make_suggester
from ngram_text import write_zipf_text

HAS_KENLM = bool(find_spec("kenlm"))
HAS_LMPLZ = HAS_KENLM and bool(shutil.which("lmplz") and shutil.which("build_binary"))
SCALING_WORDS = 2_000_000  # compared with ten times as many
LARGE_WORDS = 100_000_000
_KENLM_CONTEXT_COUNT = 30
# The child reports its own peak memory, because `ru_maxrss` would start from this process's peak.
_TRAINING_SCRIPT = """
import sys
from nextword_bench.cli.main import main
exit_code = main(sys.argv[1:])
print(open("/proc/self/status").read())
sys.exit(exit_code)
"""


@dataclass(frozen=True)
class Result:
    """One line of output: a measured value with an optional upper limit."""

    label: str
    value: float
    limit: float = math.inf

    def __str__(self) -> str:
        line = f"{self.label:<62}{self.value:>12,.3f}"
        if self.limit == math.inf:
            return line
        return f"{line}  at most {self.limit:g}: {'met' if self.value <= self.limit else 'MISSED'}"


def time_interleaved(calls: Mapping[str, Callable[[], object]], round_count: int) -> dict[str, list[float]]:
    """Return the duration in seconds of each call in each round. Every round has a new random order."""
    durations: dict[str, list[float]] = {name: [] for name in calls}
    rng = random.Random(0)
    for _ in range(round_count):
        for name in rng.sample(list(calls), len(calls)):
            durations[name].append(time_call(calls[name]))
    return durations


def time_call(call: Callable[[], object]) -> float:
    start_time = time.perf_counter()
    call()
    return time.perf_counter() - start_time


def compute_paired_ratio(numerators: Sequence[float], denominators: Sequence[float]) -> float:
    return median(
        numerator / denominator for numerator, denominator in zip(numerators, denominators, strict=True)
    )


def run_command(*command: str | Path) -> str:
    process = subprocess.run(command, capture_output=True, text=True)
    if process.returncode:
        sys.exit(f"{command[0]} failed:\n{process.stderr}")
    return process.stdout


def train_in_subprocess(text_path: Path, output_directory: Path, *flags: str) -> int:
    """Run `train ngram` in a new process, and return that process's peak memory in bytes."""
    shutil.rmtree(output_directory, ignore_errors=True)
    arguments = ("train", "ngram", text_path, "--out", output_directory, *flags)
    output = run_command(sys.executable, "-c", _TRAINING_SCRIPT, *arguments)
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", output)[0])


def load_model_directory(directory: Path) -> NgramModel:
    return load_ngram_model(ModelDirectory.open(directory))


def read_wikitext_split(directory: Path, split: str) -> list[str]:
    """Return the lines of `split`. `lmplz` rejects a literal <unk>, so it is replaced for both trainers."""
    files = sorted(directory.glob(f"*{split}.tokens*"))
    if not files:
        sys.exit(f"{directory} has no {split}.tokens; name the directory of WikiText-2")
    return [line.replace("<unk>", "<rare>") for line in read_corpus(files[:1], holdout=0).train]


def measure_wikitext(args: argparse.Namespace, scratch: Path) -> Iterator[Result]:
    """Measure the training time, size and scoring speed of a 5-gram model of WikiText-2."""
    text_path, model_directory = scratch / "train.txt", scratch / "model"
    arpa_path, kenlm_path = scratch / "5.arpa", scratch / "5.bin"
    text_path.write_text("\n".join(read_wikitext_split(args.directory, "train")) + "\n", encoding="utf-8")

    def train_kenlm() -> None:
        # Allocating the default of -S, 80% of the machine's memory, takes longer than counting this text.
        run_command("lmplz", "-o", "5", "-S", "500M", "-T", scratch, "--text", text_path, "--arpa", arpa_path)
        run_command("build_binary", arpa_path, kenlm_path)

    flags = ("--order", "5", "--tokenizer", "whitespace", "--holdout", "0")
    calls: dict[str, Callable[[], object]] = {
        "nextword": partial(train_in_subprocess, text_path, model_directory, *flags)
    }
    if HAS_LMPLZ:
        calls["KenLM"] = train_kenlm
    durations = time_interleaved(calls, args.rounds)
    for name, seconds in durations.items():
        yield Result(f"order 5, text to model, {name} (s)", median(seconds))
    model = load_model_directory(model_directory)
    ngram_count = sum(model.trie.ngram_counts)
    if HAS_LMPLZ:
        ratio = compute_paired_ratio(durations["nextword"], durations["KenLM"])
        yield Result("  nextword / KenLM", ratio, limit=0.5)
        yield Result("bytes per n-gram, KenLM (probing)", kenlm_path.stat().st_size / ngram_count)
    elif HAS_KENLM:
        kenlm_path = arpa_path
        write_arpa(kenlm_path, model.trie, model.tokenizer)
    yield Result("bytes per n-gram, nextword", model.info.size_bytes / ngram_count, limit=14)
    test_lines = read_wikitext_split(args.directory, "test")
    yield from measure_scoring(model_directory, kenlm_path, test_lines, 5 * args.rounds)


def measure_scoring(
    model_directory: Path, kenlm_path: Path, lines: list[str], round_count: int
) -> Iterator[Result]:
    """Measure the perplexity of `lines` and the speed at which they are scored."""
    token_count = sum(len(line.split()) + 1 for line in lines)
    predictor = nb.load(model_directory)
    calls: dict[str, Callable[[], Any]] = {"nextword": partial(predictor.perplexity, lines)}
    if HAS_KENLM:
        score_line = load_kenlm_model(kenlm_path).score
        calls["KenLM"] = lambda: 10 ** (-sum(map(score_line, lines)) / token_count)
    for name, call in calls.items():
        yield Result(f"perplexity, {name}", call())
    calls["nextword, one call per line"] = lambda: list(map(predictor.perplexity, lines))
    durations = time_interleaved(calls, round_count)
    for name, seconds in durations.items():
        yield Result(f"scoring lines, {name} (M words/s)", token_count / median(seconds) / 1e6)
    if HAS_KENLM:
        ratio = compute_paired_ratio(durations["nextword"], durations["KenLM"])
        yield Result("  time, nextword / KenLM", ratio, limit=1)


def load_kenlm_model(path: Path) -> Any:
    config = kenlm.Config()
    config.show_progress, config.arpa_complain = False, kenlm.ARPALoadComplain.NONE
    return kenlm.Model(str(path), config)


def make_kenlm_suggester(model: NgramModel, arpa_path: Path) -> Callable[[str], list[str]]:
    """Return a top-3 function for `model` in KenLM. KenLM has no top-k query, so it scores every word."""
    write_arpa(arpa_path, model.trie, model.tokenizer)
    kenlm_model, words = load_kenlm_model(arpa_path), model.tokenizer.tokens[len(SPECIAL_TOKENS) :]

    def suggest_top3(text: str) -> list[str]:
        state, next_state = kenlm.State(), kenlm.State()
        kenlm_model.BeginSentenceWrite(state)
        for token in split_words_and_punctuation(text)[-2:]:
            kenlm_model.BaseScore(state, normalize_word(token), next_state)
            state, next_state = next_state, state
        return heapq.nlargest(3, words, key=lambda word: kenlm_model.BaseScore(state, word, next_state))

    return suggest_top3


def compute_top3_percent(model: NgramModel, lines: list[str]) -> float:
    hits_by_line = make_suggester("cached", model).compute_hits(lines)
    return 100 * fmean(hit.rank is not None for line_hits in hits_by_line for hit in line_hits)


def measure_suggestions(args: argparse.Namespace, scratch: Path) -> Iterator[Result]:
    """Measure the suggestion latency, size and top-3 accuracy of the built-in trigram models."""
    lines = default_corpus.read_split("test")
    contexts = [line[:start] for line in lines for start, _ in find_word_spans(line)]
    random.Random(0).shuffle(contexts)
    unpruned = load_model_directory(get_built_in_directory("ngram3"))
    pruned = load_model_directory(get_built_in_directory("ngram3-pruned"))
    suggest = nb.load("ngram3").suggest
    suggest("")  # compiles the kernels, or loads them from the cache
    suggest_with_kenlm = make_kenlm_suggester(unpruned, scratch / "3.arpa") if HAS_KENLM else None
    durations, kenlm_durations = [], []
    for index in range(_KENLM_CONTEXT_COUNT):
        durations += [time_call(partial(suggest, text)) for text in contexts[index::_KENLM_CONTEXT_COUNT]]
        if suggest_with_kenlm:
            kenlm_durations.append(time_call(partial(suggest_with_kenlm, contexts[index])))
    yield Result("ngram3, top 3 from text, median (µs)", 1e6 * median(durations), limit=50)
    if suggest_with_kenlm:
        yield Result("  KenLM, by scanning the vocabulary (µs)", 1e6 * median(kenlm_durations))

    unpruned_percent, pruned_percent = (
        compute_top3_percent(unpruned, lines),
        compute_top3_percent(pruned, lines),
    )
    yield Result("ngram3, size (MB)", unpruned.info.size_bytes / 1e6)
    yield Result("ngram3-pruned, size (MB)", pruned.info.size_bytes / 1e6, limit=3)
    yield Result(f"ngram3, top-3 on {len(contexts):,} words (%)", unpruned_percent)
    yield Result("  points that ngram3-pruned loses", unpruned_percent - pruned_percent, limit=1.5)


def measure_scaling(args: argparse.Namespace, scratch: Path) -> Iterator[Result]:
    """Measure how training time and memory grow with ten times the text.

    The start-up cost, measured on a single line, is subtracted because it would lower the ratios.
    """
    word_counts = {"startup": 20, "small": SCALING_WORDS, "large": 10 * SCALING_WORDS}
    peak_bytes: dict[str, int] = {}

    def train_and_record_peak(name: str) -> None:
        peak_bytes[name] = train_in_subprocess(scratch / f"{name}.txt", scratch / name)

    for name, word_count in word_counts.items():
        write_zipf_text(scratch / f"{name}.txt", word_count)
    calls = {name: partial(train_and_record_peak, name) for name in word_counts}
    durations = time_interleaved(calls, args.rounds)
    for metric, costs in (
        ("time (s)", {name: median(seconds) for name, seconds in durations.items()}),
        ("peak memory (MB)", {name: peak / 1e6 for name, peak in peak_bytes.items()}),
    ):
        for name, word_count in word_counts.items():
            yield Result(f"trigram on {word_count:,} words, {metric}", costs[name])
        ratio = (costs["large"] - costs["startup"]) / (costs["small"] - costs["startup"])
        yield Result("  ratio for ten times the text, excluding start-up", ratio, limit=12)


def measure_large_corpus(args: argparse.Namespace, scratch: Path) -> Iterator[Result]:
    """Measure the peak memory of training on LARGE_WORDS words."""
    text_path, model_directory = scratch / "large.txt", scratch / "large"
    write_zipf_text(text_path, LARGE_WORDS)
    peak_bytes = train_in_subprocess(text_path, model_directory, "--holdout", "0")
    yield Result(f"trigram on {LARGE_WORDS:,} words, peak memory (GB)", peak_bytes / 1e9, limit=16)
    yield Result("  n-grams (millions)", sum(load_model_directory(model_directory).trie.ngram_counts) / 1e6)


PARTS = {
    "wikitext": measure_wikitext,
    "keyboard": measure_suggestions,
    "scaling": measure_scaling,
    "large": measure_large_corpus,
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directory", type=Path, help="the directory of WikiText-2")
    parser.add_argument(
        "--parts",
        nargs="+",
        choices=PARTS,
        default=[name for name in PARTS if name != "large"],
        help="the measurements to run (default: all but `large`)",
    )
    parser.add_argument("--rounds", type=int, default=3, help="repetitions of each training run (default: 3)")
    args = parser.parse_args()
    if not HAS_LMPLZ:
        print("KenLM is not trained: that needs lmplz and build_binary on PATH, and the kenlm package")
    missed_target = False
    for name in args.parts:
        with tempfile.TemporaryDirectory() as scratch:
            for result in PARTS[name](args, Path(scratch)):
                print(result, flush=True)
                missed_target |= result.value > result.limit
    return int(missed_target)


if __name__ == "__main__":
    sys.exit(main())
