"""Formatting of numbers, estimates and run metadata."""

import math
from collections.abc import Callable, Iterable
from datetime import datetime

from nextword_bench.config.tasks import EXACT_DIVERGENCE
from nextword_bench.measurement.statistics import Estimate
from nextword_bench.results.schema import Run
from nextword_bench.system.percent import format_percent

type NumberFormatter = Callable[[float], str]

_SHORT_COMMIT_LENGTH = 7


def format_number(value: float) -> str:
    """Format `value` with at least three significant digits and without an exponent."""
    if not math.isfinite(value) or value == 0:
        return f"{value:g}"
    rounded = float(f"{value:.3g}")
    decimal_count = max(0, 2 - math.floor(math.log10(abs(rounded))))
    return f"{value:,.{decimal_count}f}"


def format_amount(value: float) -> str:
    """Format `value` like `format_number`, but without decimals if it is an integer."""
    return f"{value:,.0f}" if float(value).is_integer() else format_number(value)


def format_relative_amount(value: float, reference: float) -> str:
    """Format `value` like `format_amount`, but with enough digits to stay on its side of `reference`."""
    for text in (format_amount(value), *(f"{value:,.{digit_count}g}" for digit_count in range(6, 18))):
        rounded = float(text.replace(",", ""))
        if (rounded < reference, rounded > reference) == (value < reference, value > reference):
            break
    return text


def format_count(count: int, noun: str) -> str:
    """Format `count` followed by `noun` in the singular or the plural."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def format_estimate(estimate: Estimate, formatter: NumberFormatter = format_number, unit: str = "") -> str:
    """Format the value of `estimate` and `unit`, followed by the confidence interval if there is one."""
    value, interval = f"{formatter(estimate.value)}{unit}", format_interval(estimate, formatter)
    return f"{value} ({interval})" if interval else value


def format_interval(estimate: Estimate, formatter: NumberFormatter) -> str:
    """Format the confidence interval of `estimate`, or return "" if it has none."""
    if estimate.low is None or estimate.high is None:
        return ""
    return f"{formatter(estimate.low)}-{formatter(estimate.high)}"


def format_factor(value: float) -> str:
    return f"{value:.2f}" if 0.1 <= value < 10 else format_number(value)


def format_ratio(ratio: Estimate) -> str:
    """Format `ratio` as a factor, such as `1.90x (1.80-2.00)`."""
    return format_estimate(ratio, format_factor, "x")


def format_divergence(divergence: Estimate) -> str:
    """Format a KL divergence. One that is only rounding error gets an exponent and no interval."""
    if divergence.value >= EXACT_DIVERGENCE:
        return format_estimate(divergence)
    return f"{divergence.value:.1e}" if divergence.value else "0"


def format_range(values: Iterable[float], formatter: NumberFormatter = format_number) -> str:
    """Format the minimum and the maximum of `values`, or one number if both round to it."""
    sorted_values = sorted(values)
    minimum, maximum = formatter(sorted_values[0]), formatter(sorted_values[-1])
    return minimum if minimum == maximum else f"{minimum} to {maximum}"


def format_percentage(fraction: Estimate, unit: str = "") -> str:
    """Format `fraction` and its confidence interval in percent, with one decimal."""
    return format_estimate(fraction, format_percent, unit)


def format_floored_percentage(fraction: float) -> str:
    """Format `fraction` in percent, rounded down, with the sign and at most one decimal."""
    return format_percent(fraction, round_down=True).removesuffix(".0") + "%"


def format_floored_estimate(fraction: Estimate, unit: str = "") -> str:
    """Format `fraction` like `format_percentage`, but rounded down, as agreement is everywhere."""
    return format_estimate(fraction, lambda value: format_percent(value, round_down=True), unit)


def format_point_difference(difference: Estimate, unit: str = "") -> str:
    """Format a difference of two fractions in signed percentage points."""
    # A small difference needs two decimals to show on which side of 0 its interval ends.
    decimal_count = 2 if abs(difference.value) < 0.01 else 1

    def format_points(value: float) -> str:
        return f"{100 * value:+.{decimal_count}f}"

    text = format_points(difference.value) + unit
    if difference.low is None or difference.high is None:
        return text
    return f"{text} ({format_points(difference.low)} to {format_points(difference.high)})"


def format_time(time: datetime) -> str:
    return f"{time:%Y-%m-%d %H:%M} UTC"


def format_start_time(run: Run) -> str:
    return format_time(run.started)


def format_commit(run: Run, dirty_suffix: str = " with changes") -> str:
    """Return the abbreviated commit of `run`, or "" if it has none. `dirty_suffix` marks local changes."""
    if not run.git_commit:
        return ""
    return run.git_commit[:_SHORT_COMMIT_LENGTH] + (dirty_suffix if run.git_dirty else "")


def format_library_versions(run: Run) -> str:
    return ", ".join(f"{name} {version}" for name, version in run.versions.items())
