"""The Python entry points of `run`, `guard` and `compare`, from a suite to a finished directory."""

import os
import shlex
from collections.abc import Iterable, Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

lazy import pandas as pd

from nextword_bench.benchmark.pool import create_worker_pool
from nextword_bench.config.suite import Grid, Suite
from nextword_bench.config.suite_reader import override_suite, read_suite
from nextword_bench.errors import RegressionError
from nextword_bench.system.paths import PathLike, expand_user
from nextword_bench.system.process_group import get_process_group
from nextword_bench.workers.pool import WorkerPool

# These load after the pool has started, while the fork server imports torch on another core.
lazy from nextword_bench.benchmark.distributed_scoring import check_process_group, serve_rank_zero
lazy from nextword_bench.benchmark.planning import plan_benchmark
lazy from nextword_bench.benchmark.reference import create_reference_client
lazy from nextword_bench.benchmark.runner import RunEnvironment
lazy from nextword_bench.benchmark.scheduler import measure_cases
lazy from nextword_bench.guard.acceptance import parse_acceptances
lazy from nextword_bench.guard.output import VerdictWriter
lazy from nextword_bench.guard.runner import GuardOptions, guard_working_tree
lazy from nextword_bench.guard.saved_comparison import compare_saved_runs
lazy from nextword_bench.report.builder import Report, load_run_report
lazy from nextword_bench.report.progress import show_progress
lazy from nextword_bench.report.rendering import render_report
lazy from nextword_bench.report.verdict_messages import describe_failures
lazy from nextword_bench.results.dataframes import read
lazy from nextword_bench.results.exports import export_pytest_benchmark
lazy from nextword_bench.results.microbenchmarks import MICROBENCHMARK_FILE, read_microbenchmarks
lazy from nextword_bench.results.output_directory import (
    LATEST_LINK,
    check_result_directory,
    resolve_run_directory,
)
lazy from nextword_bench.results.verdicts import Comparison
lazy from nextword_bench.results.writer import RunWriter, read_resumable_run

_CHART_MODULE = "nextword_bench.report.charts.catalog"


def run(
    suite: PathLike | None = None,
    *,
    out: PathLike | None = None,
    resume: bool = False,
    micro: PathLike | None = None,
    **flags: Any,
) -> pd.DataFrame:
    """Measure a suite, the cross product of the keywords, or the suite with the keywords overriding it.

    The keywords are the flags of `nextword-bench run`, such as model, decoder, strategy, batch, new_tokens
    and samples, each one value or a list. Returns `results.csv`, with the result directory's path in
    `.attrs["folder"]`. Invalid input raises UsageError; a case that fails does not.
    Under `accelerate launch`, every process must call this, and each gets the table.
    """
    report = run_benchmark(suite, out, resume, flags, micro)
    return get_process_group().broadcast(read(report.latest_run.path) if report else pd.DataFrame())


def run_guard(
    suite: PathLike | None = None,
    *,
    against: str | None = None,
    base_python: PathLike | None = None,
    all: bool = False,
    accept: str | Iterable[str] = (),
    out: PathLike | None = None,
    join: PathLike | None = None,
    check: bool = False,
    **flags: Any,
) -> pd.DataFrame:
    """Measure the working tree of the current directory's repository against the commit `against`.

    The keywords are the flags of `nextword-bench guard`, including threshold, budget, strict and the case
    flags. Returns `verdicts.csv`, with its directory's path in `.attrs["folder"]` and the overall result in
    `.attrs["passed"]`. With `check`, RegressionError is raised where the command would exit with 1.
    """
    cases = read_suite(suite, flags)
    with create_worker_pool() as pool:
        options = GuardOptions(
            suite_file=suite,
            flags=flags,
            base_ref=against,
            base_python=None if base_python is None else os.fspath(base_python),
            times_all_cases=all,
            acceptances=parse_acceptances(accept),
        )
        writer = VerdictWriter(out, join)
        comparison = guard_working_tree(cases, options, pool, writer)
    return _read_verdicts(comparison, writer.save(comparison), check)


def compare_runs(
    base: PathLike,
    new: PathLike,
    *,
    threshold: str | float | None = None,
    drift: str | float | None = None,
    strict: bool = False,
    accept: str | Iterable[str] = (),
    out: PathLike | None = None,
    join: PathLike | None = None,
    check: bool = False,
) -> pd.DataFrame:
    """Compare the result directory `new` with `base`.

    The keywords are the flags of `nextword-bench compare`. The result and `check` are as for `run_guard`.
    """
    writer = VerdictWriter(out, join)
    comparison = compare_saved_runs(base, new, threshold, drift, strict, accept)
    return _read_verdicts(comparison, writer.save(comparison), check)


def _read_verdicts(comparison: Comparison, directory: Path, check: bool) -> pd.DataFrame:
    """Return the saved verdicts of `comparison`. With `check`, raise RegressionError if it has failed."""
    if check and not comparison.passed:
        raise RegressionError(f"{describe_failures(comparison)}\nReport: {directory / 'index.html'}")
    table = pd.read_csv(directory / "verdicts.csv")
    table.attrs = {"folder": str(directory.absolute()), "passed": comparison.passed}
    return table


def run_benchmark(
    suite_file: PathLike | None,
    output_directory: PathLike | None,
    resume: bool,
    flags: Mapping[str, Any],
    microbenchmark_file: PathLike | None,
) -> Report | None:
    """Measure the cases, write the result directory, and return its report.

    Under a launch, the other ranks only serve the scoring requests of rank 0, and return None.
    """
    process_group = get_process_group()
    if process_group.rank:
        serve_rank_zero()
        return None
    with process_group.broadcast_requests():
        suite = read_suite(suite_file, flags)
        directory = None if output_directory is None else expand_user(output_directory)
        with create_worker_pool() as pool:
            if resume:
                directory = resolve_run_directory(directory or LATEST_LINK)
                stored_suite = read_resumable_run(directory).suite
                if suite_file is None and all(flags.get(key) is None for key in Grid.model_fields):
                    suite = override_suite(stored_suite, flags)
            else:
                check_result_directory(directory)
            extra_files = _read_extra_files(microbenchmark_file)
            return _measure_suite(suite, pool, directory, resume, extra_files)


def _read_extra_files(microbenchmark_file: PathLike | None) -> dict[str, bytes]:
    """Return the validated files to copy into the result directory, by name."""
    if not microbenchmark_file:
        return {}
    microbenchmarks = read_microbenchmarks(expand_user(microbenchmark_file))
    return {MICROBENCHMARK_FILE: microbenchmarks.model_dump_json(indent=1).encode()}


def _measure_suite(
    suite: Suite, pool: WorkerPool, directory: Path | None, resume: bool, extra_files: Mapping[str, bytes]
) -> Report:
    import_module(_CHART_MODULE)  # importing matplotlib is slow, and overlaps the fork server's imports
    reference = create_reference_client(pool, suite)
    plan = plan_benchmark(suite, pool, reference)
    check_process_group(plan.workloads)
    writer = (
        RunWriter.resume(directory, plan.run)
        if resume and directory
        else RunWriter.create(directory, plan.run)
    )
    with writer:
        _measure_with_progress(writer, RunEnvironment(writer.run.suite, plan.workloads, pool, reference))
        for name, content in extra_files.items():
            writer.write_file(name, content)
        writer.write_file("benchmark.json", export_pytest_benchmark(writer.run, writer.samples))
        report = load_run_report(writer.path)
        for name, content in render_report(report):
            writer.write_file(name, content)
    return report


def _measure_with_progress(writer: RunWriter, environment: RunEnvironment) -> None:
    """Measure the pending cases under a progress bar. After Ctrl-C, the exception tells how to resume."""
    initial_count = writer.saved_case_count
    pending_count = len(writer.run.cases) - initial_count
    try:
        with show_progress(pending_count, lambda: writer.saved_case_count - initial_count) as report_progress:
            measure_cases(writer, environment, report_progress)
    except KeyboardInterrupt:
        raise KeyboardInterrupt(
            "The finished cases are saved; continue with: "
            f"nextword-bench run --resume --out {shlex.quote(str(writer.path))}"
        ) from None
