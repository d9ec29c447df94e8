"""Expands the grids of a suite into cases."""

import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from nextword_bench.config import input_limits
from nextword_bench.config.case import Case
from nextword_bench.config.metrics import is_recorded_metric
from nextword_bench.config.parameters import (
    DRAFT_MODEL_ARGUMENT,
    RECORD_METRIC_ARGUMENT,
    filter_parameters,
)
from nextword_bench.config.suite import Grid, Suite
from nextword_bench.config.tasks import DEFAULT_SETTINGS, TASKS, setting_applies
from nextword_bench.config.thresholds import RegressionLimits
from nextword_bench.decoders.specs import is_custom_decoder
from nextword_bench.errors import UsageError
from nextword_bench.models.dtypes import resolve_dtype
from nextword_bench.models.names import is_custom_model

_DEFAULT_PROMPT_TOKENS = 32

type _Axes = dict[str, Sequence[Any]]  # the values of every field of Case in one cross product


def expand_suite(suite: Suite, available_devices: Sequence[str], core_count: int) -> list[Case]:
    """Return the distinct cases of `suite`. The other arguments are defaults for `device` and `threads`."""
    cases_by_id = {case.id: case for case, _ in iterate_cases(suite, available_devices, core_count)}
    return list(cases_by_id.values())


def resolve_case_limits(
    suite: Suite, available_devices: Sequence[str], core_count: int
) -> dict[str, RegressionLimits]:
    """Return the limits by case id. If grids share a case, the later grid's limit on a metric applies."""
    limits: dict[str, RegressionLimits] = {}
    for case, grid in iterate_cases(suite, available_devices, core_count):
        limits[case.id] = limits.get(case.id, RegressionLimits()).merge_with(grid)
        argument_names = suite.get_argument_names(case.decoder)
        if argument_names is not None and RECORD_METRIC_ARGUMENT not in argument_names:
            limits[case.id] = _remove_recorded_metrics(limits[case.id])
    return limits


def iterate_cases(
    suite: Suite, available_devices: Sequence[str], core_count: int
) -> Iterator[tuple[Case, Grid]]:
    """Yield every case with its grid, including those that an earlier grid has yielded."""
    get_dtype = functools.cache(resolve_dtype)
    for axes, grid in resolve_axes(suite, available_devices, core_count):
        for values in itertools.product(*axes.values()):
            settings = _clear_unused_settings(suite, dict(zip(axes, values, strict=True)))
            settings["dtype"] = get_dtype(settings["model"], settings["dtype"])
            is_named = len(grid.decoder) == 1 or is_custom_decoder(settings["decoder"])
            yield Case(**settings, name=grid.name if is_named else None, encoding=suite.encoding), grid


def resolve_axes(suite: Suite, available_devices: Sequence[str], core_count: int) -> list[tuple[_Axes, Grid]]:
    """Return the axes of every grid and task. The case limit is checked here, before any case is built."""
    resolved = []
    case_count = 0
    for grid in (_restrict_to_task(table, task_name) for table in suite.cases for task_name in table.task):
        axes = grid.model_dump(exclude={"name", *RegressionLimits.model_fields})
        axes["device"] = grid.device or available_devices
        axes["threads"] = grid.threads or [core_count]
        axes["prompt_tokens"] = grid.prompt_tokens or [None if grid.prompts else _DEFAULT_PROMPT_TOKENS]
        axes["strategy"] = ["".join(text.split()) for text in grid.strategy]
        axes = {key: [None] if values is None else values for key, values in axes.items()}
        case_count += math.prod(map(len, axes.values()))
        if case_count > input_limits.MAX_CASES:
            raise UsageError(
                f"{case_count:,} cases exceed the limit of {input_limits.MAX_CASES:,}; split the suite"
            )
        resolved.append((axes, grid))
    return resolved


def _remove_recorded_metrics(limits: RegressionLimits) -> RegressionLimits:
    def filter_bounds(bounds: Mapping[str, float]) -> dict[str, float]:
        return {metric: bound for metric, bound in bounds.items() if not is_recorded_metric(metric)}

    return limits.model_copy(
        update={"at_least": filter_bounds(limits.at_least), "at_most": filter_bounds(limits.at_most)}
    )


def _clear_unused_settings(suite: Suite, settings: dict[str, Any]) -> dict[str, Any]:
    """Clear the settings that the case's model, prompts or decoder cannot use, so that they add no cases."""
    if not is_custom_model(settings["model"]):
        settings["tokenizer"] = None
    if not settings["prompts"]:
        settings["system"] = settings["group_by"] = None
    names = suite.get_argument_names(settings["decoder"])
    if names is not None:
        settings["param"] = filter_parameters(settings["param"], names)
        if DRAFT_MODEL_ARGUMENT not in names:
            settings["draft_model"] = None
    settings["param"] = settings["param"] or None
    return settings


def _restrict_to_task(grid: Grid, task_name: str) -> Grid:
    """Return `grid` for one task. Other tasks' settings are reset, so that they add no duplicate cases."""
    settings = {
        key: value
        for key, value in grid.model_dump(exclude_none=True).items()
        if setting_applies(key, task_name)
    }
    defaults = {**DEFAULT_SETTINGS, **TASKS[task_name].defaults}
    return Grid.model_validate({**defaults, **settings, "task": [task_name]})
