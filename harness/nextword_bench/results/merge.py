"""Merging the shards of a run, and concatenating the results of several runs."""

from collections.abc import Sequence
from dataclasses import dataclass

from nextword_bench.measurement.measurements import Measurement
from nextword_bench.results import csv_format
from nextword_bench.results.exports import export_pytest_benchmark
from nextword_bench.results.reader import RunReader
from nextword_bench.results.schema import Run


@dataclass(frozen=True, eq=False)
class MergedRun:
    """One run of a suite, which is either a single directory or a set of shards."""

    readers: list[RunReader]

    @property
    def shards(self) -> list[tuple[int, int]]:
        """The number and count of every shard that is present, in order."""
        return sorted(shard for reader in self.readers for shard in reader.run.shards)

    @property
    def missing_shards(self) -> list[int]:
        """The numbers, counted from 1, of the shards that are absent."""
        counts_by_number = dict(self.shards)
        shard_count = max(counts_by_number.values(), default=0)
        return [number for number in range(1, shard_count + 1) if number not in counts_by_number]

    @property
    def has_uniform_environment(self) -> bool:
        """Whether all shards have the same machine and library versions, so that one `run.json` fits them."""
        first = self.readers[0].run
        return all(
            (reader.run.machine, reader.run.versions) == (first.machine, first.versions)
            for reader in self.readers
        )

    def accepts_shard(self, run: Run) -> bool:
        """Return whether `run` is a missing shard of the same suite, commit and baseline."""
        first = self.readers[0].run
        return (
            bool(self.shards and run.shards)
            and self.shards[0][1] == run.shards[0][1]
            and not set(self.shards) & set(run.shards)
            and (first.git_commit, first.suite.cases) == (run.git_commit, run.suite.cases)
            and first.suite.baseline == run.suite.baseline
        )


def group_shards(readers: Sequence[RunReader]) -> list[MergedRun]:
    """Group `readers` into runs, oldest first.

    If a shard ran twice, the later copy is grouped with the latest copies of the other shards.
    """
    merged_runs: list[MergedRun] = []
    for reader in sorted(readers, key=lambda reader: reader.run.started)[::-1]:
        for merged_run in merged_runs:
            if merged_run.accepts_shard(reader.run):
                merged_run.readers.append(reader)
                merged_run.readers.sort(key=lambda shard: shard.run.shards)
                break
        else:
            merged_runs.append(MergedRun([reader]))
    return merged_runs[::-1]


def build_merged_files(merged_run: MergedRun) -> dict[str, bytes]:
    """Return the data files, by name, of one run that combines the shards of `merged_run`.

    The shards must have a uniform environment.
    """
    run = merged_run.readers[0].run.model_copy(deep=True)
    run.suite.shard = None
    run.merged = merged_run.shards
    run.cases = []
    sample_chunks = [csv_format.SAMPLES_HEADER]
    result_rows = []
    latencies = {}
    group_offset = 0
    for reader in merged_run.readers:
        for record in reader.run.cases:
            group_index = record.group_index and group_offset + record.group_index
            run.cases.append(record.model_copy(update={"group_index": group_index}))
            values = reader.select_measurements(record, "latency_ms").value
            latencies[group_index, record.id] = [Measurement("latency_ms", value) for value in values]
        sample_rows, group_offset = csv_format.renumber_groups(reader.read_sample_bytes(), group_offset)
        sample_chunks.append(sample_rows)
        result_rows += _list_result_rows(reader)
        run.started = min(run.started, reader.run.started)
        run.git_dirty = run.git_dirty or reader.run.git_dirty
    run.samples_bytes = sum(map(len, sample_chunks))
    run.results_rows = len(result_rows)
    return {
        "samples.csv": b"".join(sample_chunks),
        "results.csv": csv_format.format_csv([csv_format.RESULT_COLUMNS, *result_rows]),
        "run.json": run.to_json(),
        "benchmark.json": export_pytest_benchmark(run, latencies),
    }


def concatenate_results(readers: Sequence[RunReader]) -> bytes:
    """Return a `results.csv` with the rows of all `readers`, extended by the origin columns."""
    chunks = [csv_format.format_csv([[*csv_format.RESULT_COLUMNS, *csv_format.ORIGIN_COLUMNS]])]
    for reader in readers:
        origin = list(reader.origin.values())
        chunks.append(csv_format.format_csv([*row, *origin] for row in _list_result_rows(reader)))
    return b"".join(chunks)


def _list_result_rows(reader: RunReader) -> list[list[object]]:
    table = reader.results[csv_format.RESULT_COLUMNS]
    rows: list[list[object]] = table.to_numpy(dtype=object, na_value="").tolist()
    return rows
