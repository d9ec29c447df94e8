"""The `profile` subcommand, which breaks down the time and memory of cases."""

import argparse

from nextword_bench.cli.arguments import add_case_arguments, collect_case_flags, format_command_line
lazy from nextword_bench.benchmark.pool import create_worker_pool
lazy from nextword_bench.config.suite_reader import read_suite
lazy from nextword_bench.profiling.output import check_profile_directory, publish_profile
lazy from nextword_bench.profiling.runner import run_profile


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_case_arguments(parser)
    parser.add_argument(
        "--out", metavar="DIR", help="the output directory (default: a new one under reports/)"
    )


def main(args: argparse.Namespace) -> int:
    flags = collect_case_flags(args)
    if args.suite is None:  # with any case flag set, the default is one case instead of the default suite
        flags["seed"] = flags["seed"] or [0]
    suite = read_suite(args.suite, flags)
    # The lazy imports resolve inside this block, while the fork server imports torch on another core.
    with create_worker_pool() as pool:
        output_directory = check_profile_directory(args.out)
        profile, trace_files = run_profile(suite, format_command_line(), pool)
    return publish_profile(profile, output_directory, trace_files)
