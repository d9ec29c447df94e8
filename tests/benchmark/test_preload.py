"""Tests that measuring code is resolved in a worker, although the parent imports it lazily."""

import subprocess
import sys

import pytest

from nextword_bench.benchmark.pool import NUMBA_PRELOAD_MODULE, create_worker_pool
from worker_test_methods import StubTarget

pytestmark = pytest.mark.slow

MEASURING_PACKAGES = ("config", "measurement", "verification", "tasks")


def test_worker_has_no_unresolved_first_party_or_torch_import():
    with create_worker_pool() as pool:
        proxy = pool.start_worker(StubTarget).get_proxy(timeout=60)
        imports_by_module = proxy.list_lazy_imports([f"nextword_bench.{name}" for name in MEASURING_PACKAGES])
        assert not proxy.is_imported("scipy.optimize")
        assert not proxy.is_imported("numba")
        assert pool.start_worker(StubTarget, NUMBA_PRELOAD_MODULE).get_proxy(timeout=60).is_imported("numba")
    assert {"nextword_bench.tasks.generate", "nextword_bench.measurement.timer"} <= imports_by_module.keys()
    unresolved_imports = [name for names in imports_by_module.values() for name in names]
    assert any("scipy" in name for name in unresolved_imports)
    assert [name for name in unresolved_imports if "nextword_bench" in name or "torch" in name] == []


def test_parent_does_not_import_torch():
    script = """
import sys
import nextword_bench.api, nextword_bench.benchmark.planning, nextword_bench.benchmark.scheduler
from nextword_bench.config.tasks import TASKS
from nextword_bench.tasks.loader import create_driver
for task_name in TASKS:
    create_driver(task_name)
print(sorted({"torch", "transformers", "numba"} & sys.modules.keys()))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"
