"""Tests of the worker session and the free-memory check, with fake workers."""

from types import SimpleNamespace

import pytest

from nextword_bench.benchmark.session import WorkerSession, count_resident_workers, run_interleaved
from nextword_bench.errors import UnsupportedError, WorkerError
from nextword_bench.measurement.diagnostics import Diagnostics
from nextword_bench.measurement.measurements import Measurement, MeasurementSet
from nextword_bench.workers.pool import BackendError
from nextword_bench.workers.proxy import MethodProxy
from synthetic_runs import make_run

TIMEOUT_S = 5


class StubRunner:
    def load(self, case):
        return "revision-1"

    def set_up(self, for_memory_pass):
        return MeasurementSet([Measurement("load_s", 1)])

    def time_first_call(self, call_input):
        return MeasurementSet([Measurement("first_call_ms", 2)])

    def take_diagnostics(self):
        return Diagnostics(cpu_s=1)


class FakeWorker:
    """Calls `target` in this process, and records each call's method name, arguments and timeout."""

    def __init__(self, target):
        self.target, self.calls, self.is_closed = target, [], False

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()

    def get_proxy(self, timeout):
        def record_call(call):
            self.calls.append((call.method_name, call.arguments, timeout))
            return call.apply_to(self.target)

        return MethodProxy(record_call)

    def close(self):
        self.is_closed = True


class FakePool:
    def __init__(self):
        self.workers = []

    def start_worker(self, factory, extra_preload_module=None):
        self.workers.append(FakeWorker(factory()))
        return self.workers[-1]


@pytest.fixture
def pool():
    return FakePool()


def create_session(pool):
    return WorkerSession(pool, StubRunner, make_run(model="gpt2").cases[0], TIMEOUT_S, "first input")


def test_start_gives_every_stage_its_timeout(pool):
    with create_session(pool) as session:
        measurements = session.start()
    [worker] = pool.workers
    assert worker.calls == [
        ("load", (session.record.case,), None),
        ("set_up", (False,), 20),
        ("time_first_call", ("first input",), TIMEOUT_S),
    ]
    assert [measurement.metric for measurement in measurements.values] == ["load_s", "first_call_ms"]
    assert (session.revision, worker.is_closed) == ("revision-1", True)


def test_restart_replaces_worker_and_keeps_diagnostics(pool):
    session = create_session(pool)
    session.start()
    session.restart(for_memory_pass=True)
    session.collect_diagnostics()
    assert [worker.is_closed for worker in pool.workers] == [True, False]
    assert ("set_up", (True,), 20) in pool.workers[1].calls
    assert session.diagnostics.cpu_s == 2


def test_open_worker_reuses_running_worker_only_for_its_case(pool):
    session = create_session(pool)
    session.start()
    case = session.record.case
    with session.open_worker(case) as worker:
        assert worker is pool.workers[0]
    with session.open_worker(case.model_copy(update={"dtype": "float16"})) as worker:
        assert [method_name for method_name, _, _ in worker.calls] == ["load", "set_up"]
    assert [worker.is_closed for worker in pool.workers] == [False, True]
    session.close()
    with session.open_worker(case) as worker:
        assert worker is pool.workers[2]


@pytest.mark.parametrize(
    ("error", "initial_status", "expected_status"),
    [
        (WorkerError("crashed"), None, "failed"),
        (UnsupportedError("unsupported"), None, "skipped"),
        (WorkerError("crashed"), "ok", "ok"),
    ],
)
def test_failure_ends_only_its_own_session(pool, error, initial_status, expected_status):
    failing_session, other_session = sessions = [create_session(pool), create_session(pool)]
    failing_session.record.status = initial_status
    visited_sessions = []

    def raise_in_first_session(session):
        visited_sessions.append(session)
        if session is failing_session:
            raise error

    run_interleaved(sessions, WorkerSession.start)
    for _ in range(2):
        run_interleaved(sessions, raise_in_first_session)
    assert visited_sessions == [failing_session, other_session, other_session]
    assert [worker.is_closed for worker in pool.workers] == [True, False]
    assert [session.record.status for session in sessions] == [expected_status, None]


def test_backend_error_is_not_recorded_as_case_failure(pool):
    session = create_session(pool)
    with pytest.raises(BackendError), session.record_failure():
        raise BackendError("the fork server exited")
    assert session.record.status is None


def count_workers(get_free_bytes, model_bytes):
    reference = SimpleNamespace(proxy=SimpleNamespace(get_free_bytes=get_free_bytes))
    return count_resident_workers(reference, None, SimpleNamespace(size_bytes=model_bytes))


@pytest.mark.parametrize(
    ("free_mb", "model_mb", "expected_count"), [(8500, 500, 5), (8499, 500, 4), (8500, 0, 12), (100, 500, 2)]
)
def test_worker_count_follows_free_memory_and_model_size(free_mb, model_mb, expected_count):
    assert count_workers(lambda case: free_mb * 10**6, model_mb * 10**6) == expected_count


def test_worker_count_is_two_if_model_fails_to_load():
    def raise_worker_error(case):
        raise WorkerError("out of memory")

    assert count_workers(raise_worker_error, 0) == 2
