"""Tests the reader of /proc/PID/smaps against psutil's."""

import re
import subprocess
import sys

import psutil
import pytest

from nextword_bench.measurement.smaps import read_mappings

MAP_FILE_SCRIPT = """
import mmap, sys
with open(sys.argv[1], "r+b") as file:
    mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
mapping[0] = sum(mapping[::4096])
print(flush=True)
input()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_mappings_match_psutil_without_shared_libraries(tmp_path):
    path = tmp_path / "a file.bin"
    path.write_bytes(bytes(1 << 20))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", MAP_FILE_SCRIPT, path], **pipes) as process:
        process.stdout.readline()
        mappings, regions = read_mappings(process.pid), psutil.Process(process.pid).memory_maps(grouped=False)
        process.communicate(b"\n")
    assert [mapping.start for mapping in mappings] == [
        int(region.addr.split("-")[0], 16) for region in regions if not re.search(r"\.so[.\d]*$", region.path)
    ]
    [actual] = (mapping for mapping in mappings if mapping.path == str(path))
    [expected] = (region for region in regions if region.path == str(path))
    assert (actual.stop - actual.start, actual.rss) == (1 << 20, 1 << 20)
    for field in ("rss", "pss", "private_clean", "private_dirty", "anonymous", "swap"):
        assert getattr(actual, field) == getattr(expected, field), field
