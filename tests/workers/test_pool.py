"""Tests of the worker pool with both backends: forked as on Linux, and spawned as on macOS and Windows."""

import os
import re
import subprocess
import sys
import time
from functools import partial
from importlib import import_module
from pathlib import Path

import psutil
import pytest

import nextword_bench as nb
from nextword_bench.errors import UnsupportedError, WorkerError, WorkerTimeoutError
from nextword_bench.workers.pool import RestartingWorker, WorkerPool
from run_helpers import has_exited, wait_until
from worker_test_methods import StubTarget
lazy from nextword_bench.workers import fork_backend

pytestmark = pytest.mark.slow
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks its workers")

PRELOAD_MODULE = "stub_library"
TIMEOUT_S = 60


class FailsToUnpickle:
    def __reduce__(self):
        return int, ("not a number",)


@pytest.fixture
def preload_file(tmp_path, monkeypatch):
    """Return the empty file that workers preload instead of torch."""
    file = tmp_path / f"{PRELOAD_MODULE}.py"
    file.touch()
    monkeypatch.syspath_prepend(Path(nb.__file__).parents[1])
    monkeypatch.syspath_prepend(tmp_path)
    if sys.platform == "linux":  # as outside the tests, and without ending the server of the other tests
        monkeypatch.setattr(fork_backend, "_MAX_IDLE_SERVERS", 1)
        monkeypatch.setattr(fork_backend, "_idle_backends", [])
    yield file
    if sys.platform == "linux":
        fork_backend._kill_idle_servers()


@pytest.fixture(params=[pytest.param("0", marks=linux_only, id="forked"), pytest.param("1", id="spawned")])
def backend(request, preload_file, monkeypatch):
    monkeypatch.setenv("NEXTWORD_PORTABLE", request.param)


@pytest.fixture
def pool(backend):
    with WorkerPool(PRELOAD_MODULE) as pool:
        yield pool


@pytest.fixture
def worker(pool):
    return pool.start_worker(StubTarget)


@pytest.fixture
def proxy(worker):
    return worker.get_proxy(TIMEOUT_S)


@pytest.fixture
def process_tree(proxy, tmp_path):
    """Return the worker's process, and a child that appends to the file `heartbeat`."""
    return [psutil.Process(proxy.get_pid()), psutil.Process(proxy.start_child(tmp_path / "heartbeat"))]


def is_file_growing(file, sleep):
    initial_size = file.stat().st_size
    sleep(0.1)
    return file.stat().st_size > initial_size


def get_new_worker_state():
    with WorkerPool(PRELOAD_MODULE) as pool:
        return pool.start_worker(StubTarget).get_proxy(TIMEOUT_S).get_inherited_state()


def test_proxy_passes_arguments_results_and_usage_errors(proxy):
    assert proxy.echo_arguments(1, timeout=2) == ((1,), {"timeout": 2})
    with pytest.raises(UnsupportedError, match="not supported"):
        proxy.raise_unsupported()


def test_idle_process_tree_is_suspended_and_close_ends_it(worker, proxy, process_tree, tmp_path):
    wait_until(lambda: is_file_growing(tmp_path / "heartbeat", proxy.sleep))
    time.sleep(0.1)
    assert not is_file_growing(tmp_path / "heartbeat", time.sleep)
    worker.close()
    wait_until(lambda: all(map(has_exited, process_tree)))


def test_suspended_call_resumes_without_unpickling_the_message(proxy):
    """Under a guard, the message would be unpickled with the classes of the base commit."""
    assert proxy.suspend_once() is None
    assert proxy.suspend_once(FailsToUnpickle()) == "done"


def test_timeout_ends_process_tree(worker, process_tree):
    with pytest.raises(WorkerTimeoutError, match="timed out"):
        worker.get_proxy(0.2).block_forever()
    wait_until(lambda: all(map(has_exited, process_tree)))


def test_crash_reports_exit_code_and_ends_process_tree(proxy, process_tree):
    with pytest.raises(WorkerError, match="code 7"):
        proxy.exit_process()
    wait_until(lambda: all(map(has_exited, process_tree)))


def test_factory_and_pickling_errors_report_their_cause(pool, proxy):
    with pytest.raises(WorkerError, match="No module named 'absent_module'"):
        pool.start_worker(partial(import_module, "absent_module")).get_proxy(TIMEOUT_S).get_pid()
    with pytest.raises(WorkerError, match=r"cannot be pickled: .*lambda"):
        proxy.return_unpicklable()
    with pytest.raises(WorkerError, match="invalid literal for int"):
        proxy.print_text(FailsToUnpickle())
    assert proxy.sleep(0) is None


def test_restarting_worker_is_replaced_only_after_worker_error(pool):
    proxy = RestartingWorker(pool, StubTarget).proxy
    first_pid = proxy.get_pid()
    with pytest.raises(UnsupportedError):
        proxy.raise_unsupported()
    assert proxy.get_pid() == first_pid
    with pytest.raises(WorkerError, match="code 7"):
        proxy.exit_process()
    assert proxy.get_pid() != first_pid


def test_warning_is_printed_once_even_if_its_call_crashes(backend, capfd):
    with WorkerPool(PRELOAD_MODULE) as pool:
        for _ in range(2):
            proxy = pool.start_worker(StubTarget).get_proxy(TIMEOUT_S)
            proxy.issue_warning("deprecated keyword")
        with pytest.raises(WorkerError, match="crashed"):
            proxy.issue_warning("slow path", should_exit=True)
    assert re.findall("FutureWarning: (.*)", capfd.readouterr().err) == ["deprecated keyword", "slow path"]


def test_worker_output_goes_to_stderr(backend, capfd):
    with WorkerPool(PRELOAD_MODULE) as pool:
        pool.start_worker(StubTarget).get_proxy(TIMEOUT_S).print_text("noise")
    stdout, stderr = capfd.readouterr()
    assert (stdout, stderr.strip()) == ("", "noise")


def test_killed_parent_leaves_no_suspended_worker(backend, tmp_path):
    script = f"""
from nextword_bench.workers.pool import WorkerPool
from worker_test_methods import StubTarget
proxy = WorkerPool({PRELOAD_MODULE!r}).start_worker(StubTarget).get_proxy({TIMEOUT_S})
print(proxy.get_pid(), proxy.start_child("heartbeat"), flush=True)
input()
"""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], cwd=tmp_path, env=environment, **pipes) as parent:
        process_tree = [psutil.Process(int(pid)) for pid in parent.stdout.readline().split()]
        assert len(process_tree) == 2
        parent.kill()
    wait_until(lambda: all(map(has_exited, process_tree)))


def test_missing_library_raises_usage_error(backend, preload_file):
    preload_file.write_text("import a_library_that_is_not_installed")
    with pytest.raises(nb.UsageError, match="can `import torch"):
        get_new_worker_state()


@linux_only
def test_extra_module_is_imported_once_and_only_for_workers_that_name_it(preload_file):
    extra_file, log_file = preload_file.with_name("extra_library.py"), preload_file.with_name("imports.log")
    extra_file.write_text(f"with open({str(log_file)!r}, 'a') as file: file.write('x')")

    def start_workers():
        with WorkerPool(PRELOAD_MODULE) as pool:
            proxies = [
                pool.start_worker(StubTarget, module_name).get_proxy(TIMEOUT_S)
                for module_name in ("extra_library", None, "extra_library")
            ]
            assert [proxy.is_imported("extra_library") for proxy in proxies] == [True, False, True]
            with pytest.raises(WorkerError, match="code 7"):
                proxies[0].exit_process()
            return psutil.Process(proxies[2].get_inherited_state()[0])

    child_server = start_workers()
    assert (start_workers(), log_file.read_text()) == (child_server, "x")
    os.utime(preload_file, (0, 0))
    assert (start_workers() != child_server, log_file.read_text()) == (True, "xx")
    wait_until(lambda: has_exited(child_server))


@linux_only
def test_fork_server_is_reused_until_environment_or_library_changes(preload_file, monkeypatch):
    first_pid = get_new_worker_state()[0]
    monkeypatch.chdir(preload_file.parent)
    assert get_new_worker_state() == (first_pid, str(preload_file.parent), None)

    monkeypatch.setenv("TEST_VARIABLE", "new")
    second_pid, _, variable_value = get_new_worker_state()
    assert (second_pid != first_pid, variable_value, psutil.pid_exists(first_pid)) == (True, "new", False)

    os.utime(preload_file, (0, 0))
    third_pid = get_new_worker_state()[0]
    assert third_pid != second_pid

    psutil.Process(third_pid).kill()
    assert get_new_worker_state()[0] != third_pid
