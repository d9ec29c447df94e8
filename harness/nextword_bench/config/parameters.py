"""The values of `--param`: sets of keyword arguments for a decoder, such as `draft_length=4,bits=8`."""

import json
import re
import tomllib
from collections.abc import Collection, Mapping
from typing import Any

from nextword_bench.errors import UsageError

type ParameterValue = bool | int | float | str

# Apart from the keywords, a decoder receives these arguments only if it names them.
DRAFT_MODEL_ARGUMENT = "draft_model"
RECORD_METRIC_ARGUMENT = "record_metric"

# One assignment: the text up to the next comma that is not inside quotes.
_ASSIGNMENT_PATTERN = re.compile(r"""(?:"(?:[^"\\]|\\.)*"|'[^']*'|[^,])+""")


def parse_parameters(text: str | None) -> dict[str, ParameterValue]:
    """Return the keyword arguments in `text`. A value is a TOML scalar, or otherwise a string."""
    return {name: _parse_value(value) for name, value in _split_assignments(text or "").items()}


def normalize_parameters(parameters: Any) -> Any:
    """Return a string or a mapping of keyword arguments as `NAME=VALUE,...`, without optional spaces."""
    if isinstance(parameters, Mapping):
        parameters = _join_assignments(
            {name: _format_value(name, value) for name, value in parameters.items()}
        )
    return _join_assignments(_split_assignments(parameters)) if isinstance(parameters, str) else parameters


def filter_parameters(text: str | None, names: Collection[str]) -> str | None:
    """Return the assignments of `text` whose keyword is in `names`, or None if there are none."""
    assignments = _split_assignments(text or "")
    return _join_assignments({name: value for name, value in assignments.items() if name in names}) or None


def _split_assignments(text: str) -> dict[str, str]:
    assignments: dict[str, str] = {}
    for assignment in _ASSIGNMENT_PATTERN.findall(text.strip()):
        name, _, value = map(str.strip, assignment.partition("="))
        if not name.isidentifier() or not value:
            raise UsageError(
                f"param {text!r}: {assignment.strip()!r} is not NAME=VALUE; "
                "separate sets with a space, as in draft_length=2 draft_length=4,bits=8"
            )
        if name in assignments:
            raise UsageError(f"param {text!r} names {name} twice; separate sets with a space")
        assignments[name] = value
    return assignments


def _join_assignments(assignments: Mapping[str, str]) -> str:
    return ",".join(f"{name}={value}" for name, value in assignments.items())


def _parse_value(text: str) -> ParameterValue:
    try:
        value = tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return text
    return value if isinstance(value, bool | int | float | str) else text


def _format_value(name: str, value: object) -> str:
    """Return the text that `_parse_value` converts back to `value`."""
    if isinstance(value, str):
        needs_quotes = not value.isidentifier() or _parse_value(value) != value
        return json.dumps(value, ensure_ascii=False) if needs_quotes else value
    if isinstance(value, bool | int | float):
        return str(value).lower()
    raise UsageError(f"param {name} = {value!r}: use a boolean, a number or a string")
