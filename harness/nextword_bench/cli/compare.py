"""The `compare` subcommand, which checks one saved run against another."""

import argparse
from pathlib import Path

from nextword_bench.cli.arguments import add_verdict_arguments, format_command_line
lazy from nextword_bench.guard.output import VerdictWriter, publish_verdicts
lazy from nextword_bench.guard.saved_comparison import compare_saved_runs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("base", metavar="BASE_DIR", type=Path)
    parser.add_argument("new", metavar="NEW_DIR", type=Path)
    parser.add_argument(
        "--drift",
        metavar="100%",
        help="the maximum change in the machine's speed between the runs (default: 100%%, a factor of 2)",
    )
    add_verdict_arguments(parser)


def main(args: argparse.Namespace) -> int:
    writer = VerdictWriter(args.out, args.join, format_command_line())
    comparison = compare_saved_runs(
        args.base, args.new, args.threshold, args.drift, bool(args.strict), args.accept
    )
    return publish_verdicts(comparison, writer)
