"""The `report` command: build a report from result directories, without overwriting any measurement."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, Field

from nextword_bench.errors import UsageError
from nextword_bench.report.builder import Report, build_report
from nextword_bench.report.rendering import render_report
from nextword_bench.results.merge import MergedRun, build_merged_files, concatenate_results, group_shards
from nextword_bench.results.microbenchmarks import MICROBENCHMARK_FILE
from nextword_bench.results.output_directory import (
    DATA_FILES,
    SOURCES_FILE,
    check_result_directory,
    create_result_directory,
    resolve_run_directory,
    write_result_files,
)
from nextword_bench.results.reader import RunReader, compute_run_digest, read_json
from nextword_bench.results.verdicts import Comparison
from nextword_bench.system.filesystem import check_writable, translate_write_errors

_RUN_FILE = "run.json"
_VERDICTS_FILE = "verdicts.json"


class ReportManifest(BaseModel, validate_by_name=True, serialize_by_alias=True):
    """The content of `sources.json`, which marks a directory that `report` built from others."""

    runs: list[str] = []  # the digest of each input run
    files: list[str] = []  # the names of the files that were written
    run_digest: Annotated[str, Field(alias="own")] = ""  # of the directory's run.json, if it has one


def rebuild_report(input_directories: Sequence[Path], output_directory: Path) -> tuple[Report, list[str]]:
    """Write the report of `input_directories`. Return it, with a warning for each input that it omits."""
    directories = _select_inputs(input_directories, output_directory)
    if len(directories) == 1:
        return _rebuild_single_report(directories[0], output_directory), []
    warnings = [
        f"{directory}'s verdicts are left out; they are in its own report"
        for directory in directories
        if (directory / _VERDICTS_FILE).exists()
    ]
    return _build_combined_report(directories, output_directory), warnings


def _select_inputs(input_directories: Sequence[Path], output_directory: Path) -> list[Path]:
    """Resolve and deduplicate `input_directories`."""
    directories_by_target = {
        directory.resolve(): directory for directory in map(resolve_run_directory, input_directories)
    }
    output_target = output_directory.resolve()
    # A pattern such as reports/* can match the previous report itself.
    is_output_matched = len(directories_by_target) > 1 and output_target in directories_by_target
    if is_output_matched and _read_manifest(output_directory).runs:
        del directories_by_target[output_target]
    return list(directories_by_target.values())


def _rebuild_single_report(directory: Path, output_directory: Path) -> Report:
    """Render the run and the verdicts in `directory`, in place or with a copy of its data files."""
    verdicts_path = directory / _VERDICTS_FILE
    comparison = read_json(Comparison, verdicts_path) if verdicts_path.exists() else None
    has_only_verdicts = comparison is not None and not (directory / _RUN_FILE).exists()
    runs = [] if has_only_verdicts else [MergedRun([RunReader(directory)])]
    report = build_report(runs, comparison)
    if directory.resolve() == output_directory.resolve():
        check_writable(output_directory)
        write_result_files(output_directory, dict(render_report(report)))
        return report

    digests = list(_read_manifest(directory).runs)
    if runs:
        digests.append(report.latest_run.digest)
    if comparison:
        digests.append(f"verdicts of {comparison.finished.isoformat()}")
    _check_replaceable(output_directory, digests)
    if runs:
        report.latest_run.read_sample_bytes()  # raises an error, so that a truncated file is not copied
    files = {name: (directory / name).read_bytes() for name in DATA_FILES if (directory / name).exists()}
    _write_report_directory(output_directory, digests, files | dict(render_report(report)))
    return report


def _build_combined_report(directories: Sequence[Path], output_directory: Path) -> Report:
    """Merge the shards of one run into a run directory, or else concatenate the results of all runs."""
    readers = [RunReader(directory) for directory in directories if not _is_report_without_run(directory)]
    # A run that an earlier report has merged into another input must not be counted twice.
    merged_digests = {
        digest for reader in readers for digest in _read_manifest(reader.path).runs if digest != reader.digest
    }
    readers_by_digest = {reader.digest: reader for reader in readers if reader.digest not in merged_digests}
    if not readers_by_digest:
        raise UsageError("none of these directories holds a run; name directories that `run` wrote")
    runs = group_shards(list(readers_by_digest.values()))
    digests = sorted(merged_digests | readers_by_digest.keys())
    _check_replaceable(output_directory, digests)

    if len(runs) == 1 and runs[0].has_uniform_environment:
        files = build_merged_files(runs[0])
        for reader in runs[0].readers:
            if (reader.path / MICROBENCHMARK_FILE).exists():
                files[MICROBENCHMARK_FILE] = (reader.path / MICROBENCHMARK_FILE).read_bytes()
    else:
        files = {"results.csv": concatenate_results([reader for run in runs for reader in run.readers])}
    report = build_report(runs, None)
    _write_report_directory(output_directory, digests, files | dict(render_report(report)))
    return report


def _check_replaceable(output_directory: Path, digests: Sequence[str]) -> None:
    """Require that `output_directory` is unused, or has a report whose runs are all among `digests`."""
    manifest = _read_manifest(output_directory)
    if set(manifest.runs) - set(digests):
        raise UsageError(
            f"{output_directory} holds a report of runs that are not among these; choose another --out"
        )
    run_path = output_directory / _RUN_FILE
    if run_path.exists() and compute_run_digest(run_path.read_bytes()) != manifest.run_digest:
        raise UsageError(
            f"{output_directory} holds a run, which the report would replace; choose another --out"
        )
    check_result_directory(output_directory, replaceable=[*manifest.files, SOURCES_FILE])


def _write_report_directory(output_directory: Path, digests: list[str], files: dict[str, bytes]) -> None:
    """Write the manifest and `files`, and delete the other files of an earlier report."""
    stale_names = set(_read_manifest(output_directory).files) - files.keys()
    create_result_directory(output_directory)
    with translate_write_errors(output_directory):
        for path in list(output_directory.iterdir()):
            if path.name in stale_names:
                path.unlink()
    run_digest = compute_run_digest(files[_RUN_FILE]) if _RUN_FILE in files else ""
    manifest = ReportManifest(runs=digests, files=list(files), run_digest=run_digest)
    write_result_files(output_directory, {SOURCES_FILE: manifest.model_dump_json(indent=1).encode(), **files})


def _is_report_without_run(directory: Path) -> bool:
    is_report = (directory / _VERDICTS_FILE).exists() or (directory / SOURCES_FILE).exists()
    return is_report and not (directory / _RUN_FILE).exists()


def _read_manifest(directory: Path) -> ReportManifest:
    path = directory / SOURCES_FILE
    return read_json(ReportManifest, path) if path.exists() else ReportManifest()
