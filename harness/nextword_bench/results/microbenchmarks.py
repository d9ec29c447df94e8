"""The schema of `micro.json`: pytest-benchmark results that a report shows next to the run's cases."""

from pathlib import Path

from pydantic import BaseModel, ValidationError

from nextword_bench.data.files import read_text
from nextword_bench.errors import UsageError

MICROBENCHMARK_FILE = "micro.json"


class MicrobenchmarkStats(BaseModel):
    """The quartiles of a microbenchmark's duration, in seconds, and its number of rounds."""

    median: float
    q1: float
    q3: float
    rounds: int


class Microbenchmark(BaseModel):
    """One benchmark in a pytest-benchmark file."""

    name: str
    stats: MicrobenchmarkStats


class MicrobenchmarkFile(BaseModel):
    """The reported part of a pytest-benchmark file. The remainder is dropped because it names the host."""

    benchmarks: list[Microbenchmark]


def read_microbenchmarks(path: Path) -> MicrobenchmarkFile:
    """Parse the pytest-benchmark JSON file at `path`."""
    try:
        return MicrobenchmarkFile.model_validate_json(read_text(path))
    except ValidationError:
        raise UsageError(f"{path} is not pytest-benchmark's JSON; write it with --benchmark-json") from None
