"""The guard's scoring of a suggester, with a fake worker."""

from contextlib import nullcontext
from types import SimpleNamespace

from nextword_bench.tasks import suggestion_accuracy
from nextword_bench.tasks.suggest import SuggestDriver


def test_every_line_is_scored_once_in_chunks_with_a_timeout(monkeypatch):
    lines = [f"line {index}" for index in range(80)]
    calls = []

    def get_proxy(timeout):
        return SimpleNamespace(score_lines=lambda chunk: calls.append((timeout, len(chunk))) or chunk)

    monkeypatch.setattr(suggestion_accuracy, "sum_into_blocks", list)
    context = SimpleNamespace(
        case=None,
        timeout=7,
        workload=SimpleNamespace(lines=lines),
        open_worker=lambda case: nullcontext(SimpleNamespace(get_proxy=get_proxy)),
    )
    assert SuggestDriver().score_decoder(context) == lines
    assert [timeout for timeout, _ in calls] == [7] * 8
