"""Tests of the in-process proxy."""

from contextlib import contextmanager

from nextword_bench.workers.proxy import wrap_calls


def test_wrap_calls_enters_a_new_context_for_every_call():
    events = []

    @contextmanager
    def record_context():
        events.append("enter")
        yield
        events.append("exit")

    proxy = wrap_calls(events, record_context)
    proxy.append("call")
    assert proxy.count("enter") == 2
    assert events == ["enter", "call", "exit", "enter", "exit"]
