"""Tests of the charts of the `quality` task."""

import pytest

from nextword_bench.measurement.statistics import Estimate
from nextword_bench.report.builder import load_run_report
from nextword_bench.report.charts import divergence
from synthetic_runs import simulate_run

# The divergence at contexts of 128 and 512 tokens, and the memory in MB.
VALUES_BY_DECODER = {
    "hf": (1e-12, 1e-12, 700),
    "cached": (1e-9, 1e-9, 600),
    "a.py:int8": (0.01, 0.02, 300),
    "a.py:evict": (0.1, 0.4, 550),
}


@pytest.fixture(scope="module")
def group(tmp_path_factory):
    grid = {
        "task": "quality",
        "decoder": list(VALUES_BY_DECODER),
        "prompt_tokens": [128, 512],
        "new_tokens": 4,
    }
    (group,) = load_run_report(simulate_run(tmp_path_factory.mktemp("quality") / "run", grid)).groups
    for result in group.results:
        *divergences, memory_mb = VALUES_BY_DECODER[result.case.decoder]
        result.metrics["kl_divergence"] = Estimate(divergences[result.case.prompt_tokens == 512])
        result.metrics["post_prefill_total_mb"] = Estimate(memory_mb)
    return group


def test_pareto_front_uses_longest_context_and_ignores_rounding_error(group):
    assert next(divergence.draw_cost_charts(group)).title == (
        "The Pareto front runs from a.py:int8 (300 MB, KL 0.0200) to cached (600 MB, KL 1.0e-09)"
    )


def test_context_chart_states_largest_change(group):
    (chart,) = divergence.draw_context_chart(group)
    assert (
        chart.title == "a.py:evict has a KL divergence of 0.100 at a context of 128 tokens, and 0.400 at 512"
    )
