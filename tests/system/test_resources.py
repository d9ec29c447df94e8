"""Tests of the CPU and memory limits that are read from cgroups."""

import pytest

import nextword_bench as nb
from nextword_bench.results.reader import read_run
from nextword_bench.system import resources

CGROUP_LAYOUTS = {
    "v1": {
        "cgroup": "4:memory:/docker/a\n1:cpu,cpuacct:/docker/a\n0::/\n",
        "mountinfo": "1 0 0:1 /docker/a {0}/cpu rw - cgroup cgroup rw,cpu,cpuacct\n"
        "2 0 0:2 / {0}/memory rw - cgroup cgroup rw,memory\n",
        "cpu/cpu.cfs_quota_us": "150000",
        "cpu/cpu.cfs_period_us": "100000",
        "memory/docker/a/memory.limit_in_bytes": "1400000000",
        "memory/docker/a/memory.stat": "total_cache 900000000\ntotal_rss 400000000\n",
    },
    "nested v2": {
        "cgroup": "0::/job/step\n",
        "mountinfo": "1 0 0:1 / {0}/v2 rw shared:4 - cgroup2 cgroup2 rw\n",
        "v2/job/cpu.max": "100000 100000",
        "v2/job/memory.max": "1400000000",
        "v2/job/memory.stat": "anon 400000000\nfile 900000000\n",
        "v2/job/step/cpu.max": "max 100000",
        "v2/job/step/memory.max": "max",
    },
}


@pytest.fixture(params=CGROUP_LAYOUTS)
def _limited_cgroup(request, tmp_path, monkeypatch):
    """Limit this process to 1 core and 1.4 GB, of which 0.4 GB is in use."""
    for name, content in CGROUP_LAYOUTS[request.param].items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content.format(tmp_path))
    monkeypatch.setattr(resources, "_PROCESS_DIRECTORY", tmp_path)


@pytest.mark.slow
@pytest.mark.usefixtures("_limited_cgroup")
def test_run_takes_threads_and_memory_from_cgroup(get_tiny_model, tmp_path):
    # hf-lookup does not support batches, so the case is recorded without being measured.
    table = nb.run(model=get_tiny_model(), device="cpu", decoder="hf-lookup", batch=2, out=tmp_path / "out")
    assert table.threads.item() == 1
    assert read_run(tmp_path / "out").machine["memory_gb"] == 1
    assert resources.get_available_memory_bytes() == 1_000_000_000
