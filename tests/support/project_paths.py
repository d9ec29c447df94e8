"""Directories of the repository that tests read."""

from pathlib import Path

TESTS_DIRECTORY = Path(__file__).parents[1]
SUPPORT_DIRECTORY = TESTS_DIRECTORY / "support"
STORED_DIRECTORY = TESTS_DIRECTORY / "stored"
CUSTOM_DECODERS_DIRECTORY = TESTS_DIRECTORY / "custom_decoders"
BENCH_DIRECTORY = TESTS_DIRECTORY.parent / "bench"
