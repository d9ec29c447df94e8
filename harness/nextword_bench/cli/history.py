"""The `history` subcommand, which finds the commits of a range at which a metric changed."""

import argparse

from nextword_bench.cli.arguments import (
    add_case_arguments,
    add_verdict_arguments,
    collect_case_flags,
    format_command_line,
)
from nextword_bench.errors import UsageError
lazy from nextword_bench.benchmark.pool import create_worker_pool
lazy from nextword_bench.config.suite_reader import read_suite
lazy from nextword_bench.guard.acceptance import parse_acceptances
lazy from nextword_bench.guard.history.commits import list_commits
lazy from nextword_bench.guard.history.output import check_history_directory, publish_history
lazy from nextword_bench.guard.history.runner import measure_history
lazy from nextword_bench.guard.repository import Repository


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("range", metavar="GOOD..BAD", help="two git refs, such as v1.0..HEAD")
    add_case_arguments(parser)
    parser.add_argument(
        "--stride",
        type=int,
        metavar="N",
        help="compare at least every Nth commit in full (default: 1 for up to 8 commits; else bisect)",
    )
    parser.add_argument(
        "--budget", metavar="S", help="stop an undecided comparison after S seconds (default: 45 per case)"
    )
    add_verdict_arguments(parser, allows_join=False)


def main(args: argparse.Namespace) -> int:
    if args.stride is not None and args.stride < 1:
        raise UsageError(f"--stride {args.stride} is not positive; --stride 1 measures every commit")
    repository = Repository.from_working_directory()
    commits = list_commits(repository, args.range)
    suite = read_suite(args.suite, collect_case_flags(args, "threshold", "budget", "strict"))
    with create_worker_pool() as pool:
        acceptances = parse_acceptances(args.accept)
        output_directory = check_history_directory(args.out)
        history = measure_history(suite, repository, commits, args.stride, acceptances, pool)
    history.command = format_command_line()
    return publish_history(history, output_directory)
