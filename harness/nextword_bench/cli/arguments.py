"""Arguments that several subcommands share."""

import argparse
import shlex
import sys
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from nextword_bench.config.tasks import DEFAULT_TASK, TASKS
from nextword_bench.decoders.specs import DECODERS, DEFAULT_DECODER
from nextword_bench.system.redaction import format_text_placeholder, redact_text


class _CaseFlag(NamedTuple):
    metavar: str
    help: str


def _mark_default(name: str, default: str) -> str:
    return f"{name} (default)" if name == default else name


STRATEGY_HELP = "greedy (default), or keywords such as num_beams=4 or top_p=0.9,temperature=0.7"
_TASK_HELP = "; ".join(
    f"{_mark_default(name, DEFAULT_TASK)}: {task.description}" for name, task in TASKS.items()
)
_DECODER_HELP = ", ".join(_mark_default(name, DEFAULT_DECODER) for name in DECODERS)
_MODEL_HELP = "a Hugging Face id, a built-in model, a directory or FILE.py:NAME"
TOKENIZER_HELP = "the tokenizer of --model FILE.py:NAME: a Hugging Face id, a directory or a built-in model"
_DTYPE_HELP = "float32 (default), bfloat16, float16, or auto for the checkpoint's own"

_CASE_FLAGS = {
    "task": _CaseFlag("TASK", _TASK_HELP),
    "model": _CaseFlag("MODEL", f"{_MODEL_HELP} (default: gpt2; for translate, t5-small)"),
    "tokenizer": _CaseFlag("ID", TOKENIZER_HELP),
    "decoder": _CaseFlag("DECODER", f"{_DECODER_HELP}, FILE.py:NAME or module:NAME"),
    "param": _CaseFlag(
        "KEYWORDS",
        "keyword arguments for the decoders, one set per case: draft_length=2 draft_length=4,bits=8",
    ),
    "draft_model": _CaseFlag("MODEL", "the draft model of hf-assisted and of decoders that take draft_model"),
    "strategy": _CaseFlag("STRATEGY", STRATEGY_HELP),
    "device": _CaseFlag(
        "DEVICE",
        "cpu, cuda, mps, ..., or auto:8GB to distribute a large model (default: all available devices)",
    ),
    "dtype": _CaseFlag("DTYPE", _DTYPE_HELP),
    "threads": _CaseFlag("N", "CPU threads (default: all usable cores)"),
    "batch": _CaseFlag("N", "prompts per call (default: 1)"),
    "prompt_tokens": _CaseFlag(
        "N", "tokens per prompt (default: 32, or the lengths of the --prompts; for quality: 256)"
    ),
    "new_tokens": _CaseFlag(
        "N", "tokens to generate (default: 32; for translate: at most 256; for quality: 128)"
    ),
    "prompts": _CaseFlag("FILE", "a file of prompts: plain lines, JSON Lines, JSON, CSV or Parquet"),
    "system": _CaseFlag("TEXT", "a system message for chat prompts that have none"),
    "group_by": _CaseFlag("KEY", "also report the results for each value of this key in the prompt file"),
    "text": _CaseFlag(
        "FILE",
        "for suggest: one passage per line (default: the test split that `train` held out); "
        "for translate: a TSV or CSV with the columns source and reference (default: built-in pairs); "
        "for quality: running text (default: the built-in test split)",
    ),
    "prefix": _CaseFlag(
        "TEXT", "for translate: the instruction before every source, such as 'translate English to French:'"
    ),
    "words": _CaseFlag(
        "N", "for suggest: words to score (default: 100,000; with a Hugging Face or custom model, 5,000)"
    ),
    "seed": _CaseFlag("N", "the random seed for selecting text and for sampling (default: 0)"),
    "min_agreement": _CaseFlag("FRACTION", "a case with lower agreement is a mismatch (default: 1)"),
}


def add_case_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the suite and the flags that define cases, for `run`, `guard` and `profile`."""
    parser.add_argument(
        "suite", nargs="?", metavar="SUITE.toml", help="must precede the flags, which override its keys"
    )
    parser.add_argument("--timeout", metavar="S", help="the timeout of one call, in seconds (default: 300)")
    parser.add_argument(
        "--encoding", help="the encoding of --prompts and --text (default: UTF-8, or by byte-order mark)"
    )
    group = parser.add_argument_group("case flags", "These take several values; their cross product is run.")
    for key, flag in _CASE_FLAGS.items():
        group.add_argument(
            f"--{key.replace('_', '-')}", nargs="+", action="extend", metavar=flag.metavar, help=flag.help
        )
    group.add_argument("--stop-at-eos", nargs="*", metavar="BOOL", help="stop a row at its end token")


def collect_case_flags(args: argparse.Namespace, *extra_keys: str) -> dict[str, Any]:
    """Return the flags of `add_case_arguments` and `extra_keys` by suite key, with None where not given."""
    keys = (*_CASE_FLAGS, "stop_at_eos", "timeout", "encoding", *extra_keys)
    flags = {key: getattr(args, key) for key in keys}
    if flags["stop_at_eos"] == []:  # the flag was given without a value
        flags["stop_at_eos"] = True
    return flags


def add_verdict_arguments(parser: argparse.ArgumentParser, allows_join: bool = True) -> None:
    """Add the flags that `guard`, `compare` and `history` share."""
    parser.add_argument(
        "--threshold", metavar="5%", help="the slowdown that counts as a regression (default: 5%%)"
    )
    parser.add_argument(
        "--strict",
        action="store_true",
        default=None,
        help="also fail on inconclusive, missing and base_failed",
    )
    parser.add_argument(
        "--accept",
        action="append",
        default=[],
        metavar="CASE_GLOB:METRIC=10%",
        help="accept an intended regression up to that size, or with CASE_GLOB:missing a removed case; "
        "it may be repeated, or be given as the commit trailer Accept-Regression",
    )
    destination = parser.add_mutually_exclusive_group()
    destination.add_argument(
        "--out", metavar="DIR", help="the output directory (default: a new one under reports/)"
    )
    if allows_join:
        destination.add_argument(
            "--join", metavar="DIR", help="add the verdicts to the run and report in DIR"
        )


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags that select one model, for `generate` and `suggest`."""
    parser.add_argument("--model", default="gpt2", help=f"{_MODEL_HELP} (default: gpt2)")
    parser.add_argument("--tokenizer", metavar="ID", help=TOKENIZER_HELP)
    parser.add_argument("--device", default="cpu", help="cpu, cuda, mps, ... (default: cpu)")
    parser.add_argument("--dtype", default="float32", help=_DTYPE_HELP)


def format_command_line() -> str:
    """Return the redacted command line of this process, for the footer of a report."""
    arguments = sys.argv[1:] if "--save-text" in sys.argv else _omit_system_messages(sys.argv[1:])
    return shlex.join(["nextword-bench", *map(redact_text, arguments)])


def _omit_system_messages(arguments: Iterable[str]) -> Iterator[str]:
    """Yield `arguments`, with a placeholder for each value of `--system`."""
    current_flag = ""
    for argument in arguments:
        flag, separator, value = argument.partition("=")
        if flag == "--system" and separator:
            yield f"{flag}={format_text_placeholder(value)}"
        elif argument.startswith("-") and " " not in flag:  # argparse parses text with a space as a value
            current_flag = flag
            yield argument
        else:
            yield format_text_placeholder(argument) if current_flag == "--system" else argument
