"""The `run` subcommand, which measures a suite and prints its table and findings."""

import argparse
import sys

from nextword_bench.cli.arguments import add_case_arguments, collect_case_flags
lazy from nextword_bench.api import run_benchmark
lazy from nextword_bench.report.terminal import print_report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_case_arguments(parser)
    parser.add_argument(
        "--out", metavar="DIR", help="the output directory (default: a new one under reports/)"
    )
    parser.add_argument(
        "--baseline", metavar="DECODER", help="the baseline of speedups (default: the reference decoder)"
    )
    parser.add_argument(
        "--samples",
        metavar="N",
        help="timed calls per case (default: until the interval is narrow, or for 10 s; for quality: 6)",
    )
    parser.add_argument("--micro", metavar="FILE", help="a pytest-benchmark JSON file to show in the report")
    parser.add_argument(
        "--resume", action="store_true", help="resume the run in --out (default: reports/latest)"
    )
    parser.add_argument(
        "--strict",
        action="store_true",
        default=None,
        help="also fail on a missing device or an unverified case",
    )
    parser.add_argument(
        "--save-text",
        action="store_true",
        default=None,
        help="store excerpts of your prompts and of their outputs in run.json and the report",
    )
    parser.add_argument(
        "--shard", metavar="I/N", help="measure shard I of N, counted from 1; `report` merges the shards"
    )


def main(args: argparse.Namespace) -> int:
    """Return 0 if at least one case passed and all others were skipped, or if the shard is empty."""
    flags = collect_case_flags(args, "baseline", "samples", "strict", "shard", "save_text")
    report = run_benchmark(args.suite, args.out, args.resume, flags, args.micro)
    if report is None:  # in a distributed launch, only rank 0 reports
        return 0

    print_report(report)
    run = report.latest_run.run
    statuses = {record.status for record in run.cases}
    shard_number, shard_count = run.suite.shard or (1, 1)
    if statuses <= {"skipped"} and shard_count > 1:
        print(f"Shard {shard_number} has nothing to measure. Give `report` its directory with the others.")
        return 0
    if statuses == {"skipped"}:
        print("error: nothing could be measured; the notes above give the reasons", file=sys.stderr)
    passing_statuses = {"ok"} if run.suite.strict else {"ok", "unverified"}
    measured_statuses = statuses - {"skipped"}
    return 0 if measured_statuses and measured_statuses <= passing_statuses else 1
