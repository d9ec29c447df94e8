"""The `report` subcommand, which rebuilds the report of saved runs and merges shards."""

import argparse
import sys
from pathlib import Path

lazy from nextword_bench.report.rebuild import rebuild_report
lazy from nextword_bench.report.terminal import print_findings
lazy from nextword_bench.results.output_directory import resolve_run_directory


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "directories", nargs="+", metavar="DIR", type=Path, help="the result directories of runs or shards"
    )
    parser.add_argument(
        "--out", required=True, metavar="DIR", type=Path, help="a new directory, or the only input directory"
    )
    parser.add_argument(
        "--strict", action="store_true", help="exit with 1 if any result is failed, missing or unfinished"
    )


def main(args: argparse.Namespace) -> int:
    output_directory = resolve_run_directory(args.out)
    report, warnings = rebuild_report(args.directories, output_directory)
    for warning in warnings:
        print(warning, file=sys.stderr)
    print_findings(output_directory, report)
    return int(args.strict and not report.passed)
