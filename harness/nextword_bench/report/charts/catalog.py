"""The table of charts, from which a task selects by name."""

from collections.abc import Callable, Iterator

from nextword_bench.config.tasks import ChartName
from nextword_bench.report.charts import (
    divergence,
    performance,
    quality,
    scaling,
    speedup,
    sweep,
    timeline,
    tradeoffs,
)
from nextword_bench.report.charts.canvas import Chart
from nextword_bench.report.result_group import ResultGroup

CHARTS: dict[ChartName, Callable[[ResultGroup], Iterator[Chart]]] = {
    "speedup": speedup.draw_speedup_chart,
    "sweep": sweep.draw_sweep_charts,
    "latency": performance.draw_latency_chart,
    "devices": performance.draw_device_chart,
    "memory": performance.draw_memory_chart,
    "throughput": scaling.draw_throughput_chart,
    "position": scaling.draw_position_chart,
    "strategies": tradeoffs.draw_strategy_chart,
    "accuracy": tradeoffs.draw_accuracy_charts,
    "quality-time": tradeoffs.draw_translation_time_chart,
    "order": quality.draw_ngram_order_chart,
    "quality-beams": quality.draw_beam_width_chart,
    "divergence-context": divergence.draw_context_chart,
    "divergence-cost": divergence.draw_cost_charts,
}


def draw_charts(group: ResultGroup) -> Iterator[Chart]:
    """Yield the history charts of `group`, then the charts that its task lists."""
    yield from timeline.draw_history_charts(group)
    for name in group.task.charts:
        yield from CHARTS[name](group)
