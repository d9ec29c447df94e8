"""Validates the values of a suite and their combinations, with a one-line message for each error."""

import itertools
import textwrap
from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from nextword_bench.config import input_limits
from nextword_bench.config.devices import check_device_and_dtype
from nextword_bench.config.parameters import DRAFT_MODEL_ARGUMENT
from nextword_bench.config.strategy import Strategy
from nextword_bench.config.suite import Grid, Suite
from nextword_bench.config.suite_expansion import iterate_cases, resolve_axes
from nextword_bench.config.tasks import TASKS, setting_applies
from nextword_bench.data.files import check_size
from nextword_bench.decoders.specs import check_decoder_name, get_decoder_spec, is_custom_decoder
from nextword_bench.errors import UsageError, make_unknown_name_error
from nextword_bench.models.names import is_custom_model, is_trained_model
from nextword_bench.system.paths import expand_user


def validate_suite(data: Mapping[str, Any], error_prefix: str) -> Suite:
    """Return the suite that `data` describes, or raise a UsageError that starts with `error_prefix`."""
    try:
        suite = Suite.model_validate(data)
        for grid in suite.cases:
            _check_names(grid)
    except ValidationError as error:
        raise UsageError(f"{error_prefix}{_describe_validation_error(error)}") from None
    except UsageError as error:
        raise UsageError(f"{error_prefix}{error}") from None
    return suite


def check_suite_consistency(suite: Suite) -> None:
    """Raise UsageError for settings that are valid alone but not together. Call this after all overrides."""
    _check_settings_apply(suite)
    _check_dependent_settings(suite)
    _check_input_limits(suite)
    _check_unique_names(suite)


def _check_settings_apply(suite: Suite) -> None:
    """Raise UsageError for a setting that applies to none of the suite's tasks."""
    task_names = {task_name for grid in suite.cases for task_name in grid.task}
    for grid in suite.cases:
        for key in grid.model_dump(exclude_defaults=True):
            accepting_tasks = [task_name for task_name in TASKS if setting_applies(key, task_name)]
            if task_names.isdisjoint(accepting_tasks):
                task_name = accepting_tasks[0]
                raise UsageError(
                    f"{key} belongs to the {task_name} task; remove it, or use --task {task_name}"
                )


def _check_dependent_settings(suite: Suite) -> None:
    """Raise UsageError for a setting that depends on another one, which no grid has."""
    for key in ("system", "group_by"):
        grids = [grid for grid in suite.cases if getattr(grid, key)]
        if grids and not any(grid.prompts for grid in grids):
            raise UsageError(f"{key} applies only to a prompt file; remove it, or add --prompts FILE")
    grids = [grid for grid in suite.cases if grid.tokenizer]
    if grids and not any(is_custom_model(model) for grid in grids for model in grid.model or ()):
        raise UsageError("tokenizer applies only to a custom model; remove it, or use --model FILE.py:NAME")
    for grid in suite.cases:
        for decoder in grid.decoder:
            if DRAFT_MODEL_ARGUMENT in get_decoder_spec(decoder).argument_names and not grid.draft_model:
                raise UsageError(f"{decoder} needs a draft model; add --draft-model")
        for name in grid.draft_model or ():
            if is_custom_model(name) or is_trained_model(name):
                raise UsageError(
                    f"draft_model {name} is not a Hugging Face model; give a Hub id or a directory from "
                    "save_pretrained, or load this model in the __init__ of a custom decoder"
                )


def _check_unique_names(suite: Suite) -> None:
    """Raise UsageError unless each `name` identifies exactly one decoder."""
    named_grids = [grid for grid in suite.cases if grid.name]
    if not named_grids:
        return
    for grid in named_grids:
        decoders = grid.decoder if len(grid.decoder) == 1 else list(filter(is_custom_decoder, grid.decoder))
        if len(decoders) != 1:
            raise UsageError(
                f"name {grid.name!r} must identify one decoder, but its table has {', '.join(grid.decoder)}; "
                "give each decoder its own [[cases]] table"
            )
    decoders_by_id: dict[str, str] = {}
    for case, _ in iterate_cases(suite, ["cpu"], 1):
        other_decoder = decoders_by_id.setdefault(case.id, case.decoder)
        if other_decoder != case.decoder:
            raise UsageError(
                f"{other_decoder} and {case.decoder} are both named {case.name or case.decoder!r}; "
                "give them different names"
            )


def _check_input_limits(suite: Suite) -> None:
    for axes, grid in resolve_axes(suite, ["cpu"], 1):
        rows_per_prompt = max(Strategy.parse(text).rows_per_prompt for text in grid.strategy)
        prompt_tokens = max(length or 0 for length in axes["prompt_tokens"])
        input_limits.check_call_size(max(grid.batch), rows_per_prompt, prompt_tokens, max(axes["new_tokens"]))
        if table_setting := TASKS[grid.task[0]].table_setting:
            for table_path in filter(None, axes[table_setting]):
                check_size(expand_user(table_path), input_limits.MAX_TABLE_BYTES)


def _check_names(grid: Grid) -> None:
    """Raise UsageError for an invalid decoder, strategy, device or dtype in `grid`."""
    for decoder in grid.decoder:
        check_decoder_name(decoder)
    for strategy in grid.strategy:
        Strategy.parse(strategy)
    for device, dtype in itertools.product(grid.device or ["cpu"], grid.dtype):
        check_device_and_dtype(device, dtype)
        if device == "auto":
            raise UsageError(
                "device 'auto' uses all free memory, which would differ between the decoders; "
                "give a memory limit, as in auto:8GB"
            )


def _describe_validation_error(error: ValidationError) -> str:
    """Return a one-line message for the first error. An unknown key, which may cause others, has priority."""
    details = min(error.errors(), key=lambda details: details["type"] != "extra_forbidden")
    key = [component for component in details["loc"] if isinstance(component, str)][-1]
    if details["type"] == "extra_forbidden":
        return _describe_unknown_key(key, is_in_grid=len(details["loc"]) > 1)
    value = textwrap.shorten(repr(details["input"]), 200, placeholder=" ...")
    if details["type"] == "value_error":  # raised by a validator of this package
        cause = str(details["ctx"]["error"])
        return cause if key == "[key]" else f"{key} = {value}: {cause}"
    if key == "cases":
        return "a suite needs at least one table headed [[cases]], with two brackets"
    if str(details["input"]).endswith(".toml"):
        return f"{details['input']} was read as a value of {key}; put the suite before the flags"
    return f"{key} = {value}: {details['msg'][0].lower()}{details['msg'][1:]}"


def _describe_unknown_key(key: str, is_in_grid: bool) -> str:
    if is_in_grid and key in Suite.model_fields:
        return f"key {key!r} belongs above the first [[cases]] table"
    if not is_in_grid and key in Grid.model_fields:
        return f"key {key!r} belongs inside a [[cases]] table"
    return str(make_unknown_name_error("key", key, [*Grid.model_fields, *Suite.model_fields]))
