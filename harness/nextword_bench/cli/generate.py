"""The `generate` subcommand, which continues one prompt and prints the text."""

import argparse
import re
import sys

from nextword_bench.cli.arguments import STRATEGY_HELP, add_model_arguments
from nextword_bench.config.input_limits import check_call_size
from nextword_bench.decoders.specs import DEFAULT_DECODER
from nextword_bench.errors import UsageError
lazy from nextword_bench.config.strategy import Strategy
lazy from nextword_bench.predictor import load
lazy from nextword_bench.report.explanation import format_explanation

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # except tab and newline


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prompt", metavar="PROMPT")
    add_model_arguments(parser)
    parser.add_argument(
        "--decoder", default=DEFAULT_DECODER, help=f"a decoder, as in `run` (default: {DEFAULT_DECODER})"
    )
    parser.add_argument("--strategy", default="greedy", help=STRATEGY_HELP)
    parser.add_argument(
        "--new-tokens", type=int, default=32, metavar="N", help="maximum tokens to generate (default: 32)"
    )
    parser.add_argument("--seed", type=int, help="the random seed, for reproducible sampling")
    parser.add_argument("--ignore-eos", action="store_true", help="do not stop at the end token")
    parser.add_argument(
        "--explain", action="store_true", help="show every step's candidates and selected token, or its beams"
    )
    parser.add_argument(
        "--candidates",
        type=int,
        metavar="N",
        help="with --explain, the maximum candidates per step (default: all, or the top 10 of more than 50)",
    )


def main(args: argparse.Namespace) -> int:
    strategy = Strategy.parse(args.strategy)
    check_call_size(1, strategy.rows_per_prompt, 0, args.new_tokens)
    keywords = strategy.to_keywords() | {"seed": args.seed, "ignore_eos": args.ignore_eos}
    if args.candidates is not None and not args.explain:
        raise UsageError("--candidates requires --explain; add --explain, or remove --candidates")
    predictor = load(args.model, args.decoder, args.device, args.dtype, tokenizer=args.tokenizer)
    prefix = "" if predictor.translates else args.prompt
    if args.explain:
        table = predictor.explain(args.prompt, args.new_tokens, candidates=args.candidates, **keywords)
        print(*format_explanation(prefix, table), sep="\n", end="\n\n")
        continuations = table.attrs["texts"]
    else:
        completions = predictor.generate(args.prompt, args.new_tokens, **keywords)
        continuations = [completion.text for completion in completions]
    # A pipe receives the exact text. In output for a person, control characters must not move the cursor.
    should_escape = args.explain or sys.stdout.isatty()
    for continuation in continuations:
        text = prefix + continuation
        print(_escape_control_characters(text) if should_escape else text)
    return 0


def _escape_control_characters(text: str) -> str:
    return _CONTROL_CHARACTERS.sub(lambda match: repr(match.group())[1:-1], text)
