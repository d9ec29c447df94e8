"""The regression thresholds and absolute budgets that a suite sets for `guard` and `compare`."""

from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    TypeAdapter,
    ValidationError,
)

from nextword_bench.config.metrics import REGRESSION_RULES, TIME_METRICS, is_recorded_metric
from nextword_bench.errors import UsageError, make_unknown_name_error

_PERCENTAGE_ADVICE = "write a percentage with its sign, such as 5%"


def _convert_to_fraction(value: Any) -> Any:
    """Convert `5%` to 0.05. A bare number must be below 1, because 5 could mean either 5% or 500%."""
    try:
        if isinstance(value, str) and value.strip().endswith("%"):
            return float(value.strip()[:-1]) / 100
        if float(value) < 1:
            return value
    except TypeError, ValueError:
        pass
    raise ValueError(_PERCENTAGE_ADVICE)


def _check_guarded_metric(name: str) -> str:
    if name not in REGRESSION_RULES:
        raise make_unknown_name_error("guarded metric", name, REGRESSION_RULES)
    return name


def _check_bounded_metric(name: str) -> str:
    """Also accept a name for `record_metric`. Planning checks that a decoder takes that argument."""
    return name if is_recorded_metric(name) and name.isidentifier() else _check_guarded_metric(name)


# A fraction in memory, and a string such as "5%" in files and flags.
Percentage = Annotated[
    float,
    Field(ge=0, allow_inf_nan=False),
    BeforeValidator(_convert_to_fraction),
    PlainSerializer(lambda fraction: f"{100 * fraction:.10g}%"),
]
_GuardedMetric = Annotated[str, AfterValidator(_check_guarded_metric)]
_BoundedMetric = Annotated[str, AfterValidator(_check_bounded_metric)]


def parse_percentage(flag: str, text: str | float) -> float:
    """Return `text`, the value of the command-line `flag`, as a fraction."""
    try:
        return TypeAdapter[float](Percentage).validate_python(text)
    except ValidationError:
        raise UsageError(f"{flag} {text}: {_PERCENTAGE_ADVICE}") from None


class RegressionLimits(BaseModel):
    """A case's relative thresholds and its absolute lower and upper bounds, by metric."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    thresholds: dict[_GuardedMetric, Percentage] = {}
    at_least: dict[_BoundedMetric, float] = {}
    at_most: dict[_BoundedMetric, float] = {}

    def get_threshold(self, metric: str, time_threshold: float) -> float:
        """Return the threshold of `metric`. For a time metric, the default is `time_threshold`."""
        default = time_threshold if metric in TIME_METRICS else REGRESSION_RULES[metric].threshold
        return self.thresholds.get(metric, default)

    def merge_with(self, overrides: RegressionLimits) -> Self:
        """Return the union of these limits and `overrides`, which take precedence."""
        return self.model_copy(update={field: limits | getattr(overrides, field) for field, limits in self})
