"""Events during a case's timed calls that determine whether its times are comparable."""

from collections import Counter
from dataclasses import dataclass, field

from nextword_bench.measurement.measurements import MeasurementSet
from nextword_bench.measurement.recorded_metrics import WeightedSum, merge_sums

# CPU time is exact for the process itself, but has a resolution of 10 ms for its children.
_CORE_TOLERANCE = 1.25
_CPU_TOLERANCE_S = 0.05


@dataclass
class Diagnostics:
    """The CPU use, recompilations, notes and recorded metrics of some timed calls."""

    cpu_s: float = 0  # of the process tree; measured only for a custom decoder
    wall_s: float = 0
    has_compiled: bool = False
    recompilations: Counter[str] = field(default_factory=Counter)  # the graph count, by function name
    notes: set[str] = field(default_factory=set)
    recorded_sums: dict[str, WeightedSum] = field(default_factory=dict)  # from `record_metric`, by metric

    def merge(self, other: Diagnostics) -> None:
        self.cpu_s += other.cpu_s
        self.wall_s += other.wall_s
        self.has_compiled |= other.has_compiled
        self.recompilations += other.recompilations
        self.notes |= other.notes
        self.recorded_sums = merge_sums(self.recorded_sums, other.recorded_sums)

    @property
    def cores_used(self) -> float:
        return self.cpu_s / self.wall_s if self.wall_s else 0

    def describe_excess_cores(self, threads: int) -> str:
        """Return an error message if the calls used more cores than `threads`, or else an empty string."""
        if self.cpu_s <= _CORE_TOLERANCE * threads * self.wall_s + _CPU_TOLERANCE_S:
            return ""
        return (
            f"its times are not comparable: it used {self.cores_used:.1f} cores under --threads {threads}; "
            "size its thread pools by torch.get_num_threads(), or raise --threads"
        )

    def to_measurements(self, threads: int) -> MeasurementSet:
        """Convert to the `recompilations` metric and notes, for a case that may use `threads` cores."""
        measurements = MeasurementSet(notes=sorted(self.notes))
        graph_count = self.recompilations.total()
        if self.has_compiled:
            measurements.add("recompilations", graph_count)
        if graph_count:
            noun = "recompilation" if graph_count == 1 else "recompilations"
            function_names = ", ".join(sorted(self.recompilations))
            measurements.notes.append(f"{graph_count} {noun} inside timed calls, of {function_names}")
        if reason := self.describe_excess_cores(threads):
            measurements.missing["speedup"] = "a decoder used more cores than --threads allows"
            measurements.notes.append(reason)
        return measurements
