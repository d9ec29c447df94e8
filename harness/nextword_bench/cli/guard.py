"""The `guard` subcommand, which measures the working tree against a commit."""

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
lazy from nextword_bench.guard.calibration import record_noise, simulate_slowdowns
lazy from nextword_bench.guard.output import VerdictWriter, print_calibration, publish_verdicts
lazy from nextword_bench.guard.runner import GuardOptions, guard_working_tree


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_case_arguments(parser)
    parser.add_argument(
        "--against",
        metavar="GITREF",
        help="the base (default: the merge base with the default branch; on that branch, the parent commit)",
    )
    parser.add_argument(
        "--base-python", metavar="PYTHON", help="run the base in another environment, to check an upgrade"
    )
    parser.add_argument("--all", action="store_true", help="also time the cases that use no changed file")
    parser.add_argument(
        "--budget", metavar="S", help="stop sampling undecided cases after S seconds (default: 45 per case)"
    )
    parser.add_argument(
        "--calibrate",
        action="store_true",
        help="estimate the guard's false-alarm and detection rates on this machine, from unchanged code",
    )
    add_verdict_arguments(parser)


def main(args: argparse.Namespace) -> int:
    if args.calibrate and (args.against or args.base_python or args.accept or args.out or args.join):
        raise UsageError("--calibrate has no base and writes no directory; give it only cases and a budget")
    flags = collect_case_flags(args, "threshold", "budget", "strict")
    suite = read_suite(args.suite, flags)
    # The lazy imports resolve inside this block, while the fork server imports torch on another core.
    with create_worker_pool() as pool:
        if args.calibrate:
            recording = record_noise(suite, pool)
            print_calibration(recording.trial_count, simulate_slowdowns(recording))
            return 0
        options = GuardOptions(
            suite_file=args.suite,
            flags=flags,
            base_ref=args.against,
            base_python=args.base_python,
            times_all_cases=args.all,
            acceptances=parse_acceptances(args.accept),
        )
        writer = VerdictWriter(args.out, args.join, format_command_line())
        comparison = guard_working_tree(suite, options, pool, writer)
    return publish_verdicts(comparison, writer)
