"""Times every feature at 0.1, 1 and 10 times its typical size.

python bench/features.py [--typical] [FEATURE ...]

`Command` is a complete process, including start-up. `Python` is a call in this process, after a warm-up.
Most times come from one run, so use an idle machine. It exits with 1 if a time grows superlinearly.
"""

import argparse
import io
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import chdir, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from functools import cache, partial
from itertools import count
from pathlib import Path

import feature_inputs as inputs
import nextword_bench as nb
from nextword_bench.cli.main import main as run_command

MODEL = "distilgpt2"
LLAMA_MODEL = "HuggingFaceTB/SmolLM2-135M"
CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CUSTOM_MODEL = f"{Path(__file__).resolve().parent / 'models' / 'lstm.py'}:build"
MAX_REPETITION_TIME_S = 5  # above the time to compile a kernel
MAX_GROWTH = 15  # for 10 times the size, allowing for n log n, longer attention, and noise

_output_names = (f"out-{number}" for number in count())


@dataclass(frozen=True)
class Feature:
    typical_size: int
    unit: str
    arguments: Callable[[int], list[object]] | None  # of the command, for a size
    call: Callable[[int], Callable[[], object]] | None = None  # by default, the command's own `main`


def make_output_flags() -> list[object]:
    return ["--out", next(_output_names)]


def make_run_arguments(*flags: object) -> list[object]:
    return ["run", "--device", "cpu", "--samples", 1, *flags, *make_output_flags()]


def make_train_arguments(kind: str, word_count: int, *flags: object) -> list[object]:
    return ["train", kind, inputs.write_corpus(word_count), *flags, *make_output_flags()]


@cache
def train_trigram(word_count: int) -> str:
    arguments = make_train_arguments("ngram", word_count)
    run_in_process(arguments)
    return str(arguments[-1])


def make_generate_feature(decoder: str, model: str = MODEL) -> Feature:
    flags = ["--model", model, "--decoder", decoder, "--ignore-eos"]
    return Feature(
        50,
        "tokens",
        lambda size: ["generate", inputs.make_text(20), *flags, "--new-tokens", size],
        lambda size: partial(
            load_cached(model, decoder).generate, inputs.make_text(20), size, ignore_eos=True
        ),
    )


def make_suggest_feature(model: str) -> Feature:
    return Feature(
        50,
        "words typed",
        lambda size: ["suggest", inputs.make_text(size), "--model", model],
        lambda size: partial(
            load_cached(model).suggest, f"{next(_output_names)} {inputs.make_text(size)}"
        ),  # no state is reused
    )


def make_perplexity_feature(model: str, word_count: int) -> Feature:
    return Feature(
        word_count,
        "words",
        None,
        lambda size: partial(load_cached(model).perplexity, inputs.make_lines(size)),
    )


def make_decoder_flags(new_tokens: int) -> list[object]:
    flags = ["--model", MODEL, "--device", "cpu", "--decoder", inputs.DECODER, "--new-tokens", new_tokens]
    return [*flags, *make_output_flags()]


load_cached = cache(nb.load)
SHORT_RUN_FLAGS = ("--model", MODEL, "--new-tokens", 2)
FEATURES = {
    "load ngram": Feature(
        1_000_000,
        "words trained on",
        lambda size: ["suggest", "of the ", "--model", train_trigram(size)],
        lambda size: partial(lambda directory: nb.load(directory).suggest("of the "), train_trigram(size)),
    ),
    "generate cached": make_generate_feature("cached"),
    "generate fast": make_generate_feature("fast"),
    "generate fast SmolLM2": make_generate_feature("fast", LLAMA_MODEL),
    "suggest ngram3": make_suggest_feature("ngram3"),
    "suggest lstm": make_suggest_feature("lstm"),
    f"suggest {MODEL}": make_suggest_feature(MODEL),
    "perplexity ngram3": make_perplexity_feature("ngram3", 100_000),
    "perplexity lstm": make_perplexity_feature("lstm", 10_000),
    f"perplexity {MODEL}": make_perplexity_feature(MODEL, 500),
    "train ngram": Feature(1_000_000, "words", lambda size: make_train_arguments("ngram", size)),
    "train lstm": Feature(
        10_000, "words, 1 epoch", lambda size: make_train_arguments("lstm", size, "--epochs", 1)
    ),
    "run cases": Feature(
        6, "cases", lambda size: make_run_arguments("--model", "ngram3", "--seed", *range(size))
    ),
    "run tokens": Feature(
        32, "tokens", lambda size: make_run_arguments("--model", MODEL, "--new-tokens", size)
    ),
    "run batch": Feature(
        8,
        "rows",
        lambda size: make_run_arguments(
            *SHORT_RUN_FLAGS, "--prompt-tokens", 8, "--batch", size, "--strategy", "top_p=0.9"
        ),
    ),
    "run prompts": Feature(
        100_000,
        "words",
        lambda size: make_run_arguments(
            *SHORT_RUN_FLAGS, "--prompt-tokens", 8, "--prompts", inputs.write_corpus(size)
        ),
    ),
    "run suggest": Feature(
        100_000,
        "words",
        lambda size: make_run_arguments(
            "--task", "suggest", "--model", "ngram3", "--text", inputs.write_corpus(size), "--words", size
        ),
    ),
    "run translate": Feature(
        48,
        "pairs",
        lambda size: make_run_arguments(
            *("--task", "translate", "--text", inputs.write_pairs(size), "--batch", min(size, 16)),
            *("--prefix", "translate English to French:"),
        ),
    ),
    "run quality": Feature(
        32,
        "scored tokens",
        lambda size: make_run_arguments(
            "--task", "quality", "--model", MODEL, "--prompt-tokens", 32, "--new-tokens", size
        ),
    ),
    "run sweep": Feature(
        2,
        "parameter sets",
        lambda size: make_run_arguments(
            *(*SHORT_RUN_FLAGS, "--decoder", inputs.write_decoder()),
            *("--param", *(f"variant={index}" for index in range(size))),
        ),
    ),
    "run chat": Feature(
        500,
        "prompts",
        lambda size: make_run_arguments(
            *("--model", CHAT_MODEL, "--decoder", "hf", "--new-tokens", 2),
            *("--prompts", inputs.write_chat_prompts(size), "--group-by", "category"),
        ),
    ),
    "run custom model": Feature(
        32,
        "tokens",
        lambda size: make_run_arguments("--model", CUSTOM_MODEL, "--tokenizer", "lstm", "--new-tokens", size),
    ),
    "guard": Feature(
        10,
        "tokens",
        lambda size: [
            "guard",
            "--against",
            inputs.commit_revisions(1, has_step=False),
            *make_decoder_flags(size),
        ],
    ),
    "history": Feature(
        10,
        "commits",
        lambda size: [
            "history",
            f"{inputs.commit_revisions(size, has_step=True)}..HEAD",
            *make_decoder_flags(4),
        ],
    ),
    "profile": Feature(
        32, "tokens", lambda size: ["profile", "--model", MODEL, "--new-tokens", size, *make_output_flags()]
    ),
    "report": Feature(30, "cases", lambda size: ["report", inputs.write_run(size), *make_output_flags()]),
    "compare": Feature(30, "cases", lambda size: ["compare", inputs.write_run(size), inputs.write_run(size)]),
    "read": Feature(30, "cases", None, lambda size: partial(nb.read, inputs.write_run(size))),
}


def run_in_process(arguments: list[object]) -> None:
    with redirect_stdout(io.StringIO()) as output, redirect_stderr(output):
        exit_code = run_command(list(map(str, arguments)))
    if exit_code:
        raise RuntimeError(output.getvalue())


def run_in_subprocess(arguments: list[object], environment: dict[str, str]) -> None:
    command = [sys.executable, "-m", "nextword_bench", *map(str, arguments)]
    process = subprocess.run(command, capture_output=True, env=environment)
    if process.returncode:
        raise RuntimeError(process.stderr.decode())


def time_call(call: Callable[[], object]) -> float:
    start_time = time.perf_counter()
    call()
    return time.perf_counter() - start_time


def time_warm_call(call: Callable[[int], Callable[[], object]], size: int) -> float:
    """Return the minimum of up to three calls, since the first may compile a kernel for `size`."""
    times = [time_call(call(size))]
    while len(times) < 3 and sum(times) < MAX_REPETITION_TIME_S:
        times.append(time_call(call(size)))
    return min(times)


def measure_feature(name: str, feature: Feature, environment: dict[str, str]) -> float:
    """Print the feature's row, and return its time at 10 times the typical size over its typical time."""
    small, typical, large = (
        max(1, feature.typical_size // 10),
        feature.typical_size,
        10 * feature.typical_size,
    )
    arguments = feature.arguments
    call = feature.call or (lambda size: partial(run_in_process, arguments(size)))
    call(small)()
    python = [time_warm_call(call, size) for size in (small, typical, large)]
    command = [
        time_call(partial(run_in_subprocess, arguments(size), environment))
        for size in (small, large)
        if arguments
    ]
    cells = [", ".join(f"{time_s:.3g}" for time_s in times) for times in (command, python)]
    growth = python[2] / python[1]
    print(f"| {name} | {typical:,} {feature.unit} | {cells[0]} | {cells[1]} | {growth:.1f} |", flush=True)
    return growth


def measure_typical_size(name: str, feature: Feature, environment: dict[str, str]) -> None:
    """Print the feature's row for its typical size. Python is timed only where it has a call of its own."""
    size, command_cell, python_cell = feature.typical_size, "", ""
    if feature.call:  # first, so that the command finds its kernels compiled
        python_cell = f"{time_warm_call(feature.call, size):.3g}"
    if feature.arguments:
        command_cell = f"{time_call(partial(run_in_subprocess, feature.arguments(size), environment)):.3g}"
    print(f"| {name} | {size:,} {feature.unit} | {command_cell} | {python_cell} |", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("prefixes", nargs="*", metavar="FEATURE", help="the start of a name (default: all)")
    parser.add_argument("--typical", action="store_true", help="time only the typical size")
    args = parser.parse_args()
    environment = dict(os.environ)  # before a library adds to it
    prefixes = tuple(args.prefixes or [""])
    selected = {name: feature for name, feature in FEATURES.items() if name.startswith(prefixes)}
    if not selected:
        parser.error(f"no such feature; choose from {', '.join(FEATURES)}")
    print(f"--help: {time_call(partial(run_in_subprocess, ['--help'], environment)):.2f} s\n")
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        if args.typical:
            print("| Feature | Typical size | Command, s | Python, s |\n|---|---|--:|--:|")
            for name, feature in selected.items():
                measure_typical_size(name, feature, environment)
            return 0
        print("| Feature | Typical size | Command, s: 0.1x, 10x | Python, s: 0.1x, 1x, 10x | 10x over 1x |")
        print("|---|---|---|---|--:|")
        growths = [measure_feature(name, feature, environment) for name, feature in selected.items()]
    return int(max(growths) > MAX_GROWTH)


if __name__ == "__main__":
    sys.exit(main())
