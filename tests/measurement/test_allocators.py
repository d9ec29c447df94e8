"""Tests of peak memory under preloaded allocators that cache freed blocks."""

import os
import subprocess
import sys

import pytest

import nextword_bench as nb
from project_paths import CUSTOM_DECODERS_DIRECTORY
from run_helpers import format_flags, run_command, select_case

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="needs LD_PRELOAD")]

PEAK_SCRIPT = """
import torch
from nextword_bench.measurement import allocators, memory

def allocate_blocks():
    for float_count in (100_000, 50_000):  # 20 MB, then 10 MB, in blocks that an allocator would cache
        [torch.ones(float_count) for _ in range(50)]

torch.set_num_threads(1)
allocate_blocks()
print(allocators.detect_allocator(), memory.measure_memory(allocate_blocks, "cpu")[1])
"""


def make_preload_environment(library):
    """Return an environment that preloads `library`, or skip the test if the library is not installed."""
    environment = os.environ | {"LD_PRELOAD": library}
    if (
        "cannot be preloaded"
        in subprocess.run(["true"], env=environment, capture_output=True, text=True).stderr
    ):
        pytest.skip(f"needs {library}")
    return environment


def test_run_measures_peak_under_mimalloc(get_tiny_model, tmp_path):
    environment = make_preload_environment("libmimalloc.so.2")
    decoder = f"{CUSTOM_DECODERS_DIRECTORY / 'measured.py'}:allocate_blocks"
    settings = {"device": "cpu", "threads": 1, "new_tokens": 3, "min_agreement": 0, "samples": 1}
    arguments = format_flags(model=get_tiny_model(), decoder=decoder, out="out", **settings)
    process = run_command("run", *arguments, cwd=tmp_path, env=environment)
    assert process.returncode == 0, process.stderr
    peak_mb = select_case(nb.read(tmp_path / "out"), "allocate_blocks").value["decode_memory_mb"]
    assert peak_mb == pytest.approx(20, abs=2.5)


@pytest.mark.parametrize(
    ("allocator", "library"), [("tcmalloc", "libtcmalloc_minimal.so.4"), ("jemalloc", "libjemalloc.so.2")]
)
def test_peak_is_correct_under_preloaded_allocator(allocator, library):
    environment = make_preload_environment(library)
    output = subprocess.check_output([sys.executable, "-c", PEAK_SCRIPT], env=environment, text=True)
    detected_allocator, peak_bytes = output.split()
    assert detected_allocator == allocator
    assert int(peak_bytes) == pytest.approx(20e6, abs=2.5e6)
