import pytest

from nextword_bench.report.charts import catalog


@pytest.fixture
def _disable_charts(monkeypatch):
    """Skip drawing charts, which takes most of the time of writing a report."""
    monkeypatch.setattr(catalog, "draw_charts", lambda group: ())
