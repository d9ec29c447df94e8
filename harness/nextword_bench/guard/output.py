"""Output of `guard` and `compare`: the terminal, the output directory and GitHub's job summary."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from nextword_bench.errors import UsageError
from nextword_bench.report.rendering import render_directory
from nextword_bench.report.terminal import print_verdicts
from nextword_bench.report.verdict_messages import describe_verdict, format_comparison_headline
from nextword_bench.results import exports
from nextword_bench.results.output_directory import (
    check_result_directory,
    create_result_directory,
    resolve_run_directory,
    write_result_files,
)
from nextword_bench.results.reader import RunReader
from nextword_bench.results.verdicts import Comparison
from nextword_bench.system.filesystem import check_output_directory, check_writable, translate_write_errors
from nextword_bench.system.paths import PathLike
from nextword_bench.system.percent import format_percent
lazy from nextword_bench.guard.calibration import MIN_DETECTION_RATE, SLOWDOWNS, CalibrationResult

_VERDICT_CONFLICT = "{directory} already holds verdicts; choose another directory"
_RUN_CONFLICT = "{directory} holds a run; choose another --out, or add to its report with --join"


def check_verdict_directory(output_directory: PathLike | None, run_directory: PathLike | None) -> Path | None:
    """Return the directory for the verdicts, or None for a new one under reports/.

    `output_directory` is the value of --out, and `run_directory` that of --join. Raise `UsageError`, before
    anything is measured, if a file would be overwritten.
    """
    if output_directory and run_directory:
        raise UsageError("out and join both name the directory for the verdicts; give only one")
    name = output_directory or run_directory
    if name is None:
        check_result_directory(None)
        return None
    directory = resolve_run_directory(name)
    if run_directory:
        RunReader(directory).read_sample_bytes()  # raises unless the directory has a readable run
        check_writable(directory, ", or use --out")  # before the next check, whose advice is about --out
        check_output_directory(directory, {"verdicts.json": _VERDICT_CONFLICT})
    else:
        check_result_directory(directory, {"verdicts.json": _VERDICT_CONFLICT, "run.json": _RUN_CONFLICT})
    return directory


class VerdictWriter:
    """The writer of one comparison's directory. The arguments are those of `check_verdict_directory`."""

    def __init__(
        self, output_directory: PathLike | None, run_directory: PathLike | None, command: str = ""
    ) -> None:
        self.raw_files: dict[str, bytes] = {}  # by name; they are written with the verdicts
        self._directory = check_verdict_directory(output_directory, run_directory)
        self._command = command

    def save(self, comparison: Comparison) -> Path:
        """Write the final files and the job summary, and return their directory."""
        directory, files = self._write_files(comparison)
        append_job_summary(files["summary.md"])
        return directory

    @contextmanager
    def save_preliminary(self, comparison: Comparison) -> Iterator[None]:
        """Write the files before this block, so that the verdicts survive its interruption."""
        message = ""
        with suppress(UsageError):  # `save` reports the error, after the verdicts have been printed
            message = f"The verdicts are saved in {self._write_files(comparison)[0]}"
        try:
            yield
        except KeyboardInterrupt:
            raise KeyboardInterrupt(message) from None

    def _write_files(self, comparison: Comparison) -> tuple[Path, dict[str, bytes]]:
        comparison.command = self._command
        directory = self._directory = create_result_directory(self._directory, "verdicts-")
        descriptions = [describe_verdict(verdict) for verdict in comparison.verdicts]
        files = {
            **self.raw_files,
            "verdicts.csv": exports.export_verdicts_csv(comparison.verdicts),
            "junit.xml": exports.export_junit(comparison, descriptions),
            **dict(render_directory(directory, comparison)),
            "verdicts.json": comparison.to_json(),
        }
        write_result_files(directory, files)
        return directory, files


def publish_verdicts(comparison: Comparison, writer: VerdictWriter) -> int:
    """Print and save the verdicts, and return the exit code."""
    print_verdicts(comparison)  # first, so that no verdict is lost if the directory cannot be written
    directory = writer.save(comparison)
    print(f"Report: {directory / 'index.html'}\n{format_comparison_headline(comparison)}")
    return 0 if comparison.passed else 1


def append_job_summary(markdown: bytes) -> None:
    """Append `markdown` to the summary of the GitHub Actions job, if this process is part of one."""
    summary_file = os.environ.get("GITHUB_STEP_SUMMARY")
    if not summary_file:
        return
    path = Path(summary_file)
    with translate_write_errors(path, ", or unset GITHUB_STEP_SUMMARY"), path.open("ab") as file:
        file.write(b"\n" + markdown)


def print_calibration(trial_count: int, results: Iterable[CalibrationResult]) -> None:
    """Print every result as it arrives, then a summary. The first result must have no slowdown."""
    print(f"Recorded {trial_count} trials per case of unchanged code. Guards replayed from them:\n")
    print("slowdown   runs  alarms  inconclusive  timing s")
    printed_results = []
    for result in results:
        alarm_percent = format_percent(result.alarm_count / result.run_count)
        inconclusive_percent = format_percent(result.inconclusive_count / result.run_count)
        print(
            f"{result.slowdown:8.1%}  {result.run_count:5,}  {alarm_percent:>5}%  "
            f"{inconclusive_percent:>11}%  {result.median_s:8.0f}",
            flush=True,
        )
        printed_results.append(result)

    unchanged, *slowed = printed_results
    detected = [result for result in slowed if result.alarm_count >= MIN_DETECTION_RATE * result.run_count]
    smallest_slowdown = f"{100 * detected[0].slowdown:g}%" if detected else f"over {SLOWDOWNS[-1]:.0%}"
    print(
        f"\nFalse alarms: {unchanged.alarm_count} in {unchanged.run_count:,} runs. "
        f"The smallest slowdown caught in {MIN_DETECTION_RATE:.0%} of runs is {smallest_slowdown}."
    )
