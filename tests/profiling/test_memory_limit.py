"""Tests that `profile` starts only as many workers as fit in free memory."""

import json

import pytest

from nextword_bench.benchmark import session
from nextword_bench.cli.main import main
from nextword_bench.profiling import runner
from nextword_bench.workers.pool import WorkerPool
from run_helpers import format_flags


@pytest.mark.slow
def test_profile_limits_resident_workers(get_tiny_model, tmp_path, monkeypatch):
    live_counts = []
    start_worker = WorkerPool.start_worker

    def start_and_count(pool, *arguments):
        worker = start_worker(pool, *arguments)
        live_counts.append(len(pool._live_processes))
        return worker

    monkeypatch.setattr(WorkerPool, "start_worker", start_and_count)
    monkeypatch.setattr(session, "_WORKER_OVERHEAD_BYTES", 10**15)
    monkeypatch.setattr(runner, "needs_another_pair", lambda *_: False)  # one pair and one round, for speed
    monkeypatch.setattr(runner, "needs_another_round", lambda *_: False)
    settings = {"device": "cpu", "threads": 1, "new_tokens": 3, "min_agreement": 0}
    flags = format_flags(model=get_tiny_model(), decoder=["hf", "cached", "naive"], out=tmp_path, **settings)
    assert main(["profile", *flags]) == 0
    cases = json.loads((tmp_path / "profile.json").read_text())["cases"]
    assert [case["memory"]["peak_mb"] >= 0 for case in cases] == [True] * 3
    assert max(live_counts) == 3  # two cases and the reference worker
