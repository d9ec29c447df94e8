"""Fractions in percent. Only 1 is shown as 100, and only 0 as 0."""

import math

_ROUNDING_ERROR = 1e-9  # 100 * 0.29 is below 29


def convert_to_percent(fraction: float, decimal_count: int = 1) -> float:
    """Return `fraction` in percent. One below 1 does not round to 100 at `decimal_count` decimals."""
    return min(100 * fraction, 100 - 0.1**decimal_count) if fraction < 1 else 100 * fraction


def format_percent(fraction: float, decimal_count: int = 1, round_down: bool = False) -> str:
    """Format `fraction` in percent, without the sign. A positive one that would round to 0 is like `<0.1`.

    With `round_down`, a value does not seem to reach a minimum that it misses.
    """
    percent, scale = convert_to_percent(fraction, decimal_count), 10**decimal_count
    if round_down:
        percent = math.floor(scale * percent + _ROUNDING_ERROR) / scale
    if fraction > 0 and round(percent, decimal_count) == 0:
        return f"<{1 / scale:.{decimal_count}f}"
    return f"{percent:.{decimal_count}f}"
