"""Reads a suite from a TOML file and from flags."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nextword_bench.config.suite import Grid, Suite
from nextword_bench.config.suite_validation import check_suite_consistency, validate_suite
from nextword_bench.data.toml import read_toml, resolve_relative_path
from nextword_bench.errors import UsageError, make_unknown_name_error
from nextword_bench.models.names import BUILT_IN_MODELS, is_custom_model
from nextword_bench.system.paths import PathLike, expand_user

DEFAULT_SUITE_PATH = Path(__file__).with_name("default_suite.toml")


def read_suite(path: PathLike | None, flags: Mapping[str, Any], content_path: Path | None = None) -> Suite:
    """Read the suite at `path` and override its keys with the `flags` that are not None.

    Without a path or any case flag, the default suite is read. `content_path` is another commit's copy of the
    file, which is read as if it were at `path`.
    """
    has_case_flags = any(flags.get(key) is not None for key in Grid.model_fields)
    if path is None and not has_case_flags:
        path = DEFAULT_SUITE_PATH
    suite = _read_suite_file(expand_user(path), content_path) if path else Suite(cases=[Grid()])
    return override_suite(suite, flags)


def override_suite(suite: Suite, flags: Mapping[str, Any]) -> Suite:
    """Return a validated copy of `suite` whose keys are overridden by the `flags` that are not None."""
    grid_flags = {key: value for key, value in flags.items() if value is not None}
    suite_keys = [key for key in Suite.model_fields if key in grid_flags and key != "cases"]
    suite_flags = {key: grid_flags.pop(key) for key in suite_keys}
    if "name" in grid_flags:
        raise UsageError("name is a key of a [[cases]] table, not a flag; put it in a suite")
    if "decoder_arguments" in grid_flags:
        raise make_unknown_name_error("key", "decoder_arguments", Grid.model_fields)
    if "decoder" in grid_flags:  # a table's name identifies the decoder that the flag replaces
        grid_flags["name"] = None
    data = suite.model_dump(exclude_unset=True) | suite_flags
    data["cases"] = [grid | grid_flags for grid in data["cases"]]
    suite = validate_suite(data, error_prefix="")
    check_suite_consistency(suite)
    return suite


def _read_suite_file(path: Path, content_path: Path | None) -> Suite:
    """Parse the suite at `path`, and resolve the paths in it relative to its directory."""
    suite = validate_suite(read_toml(path, content_path), error_prefix=f"{path}: ")
    if suite.shard:
        raise UsageError(f"{path}: all shards read the same suite; remove the key shard, and use --shard I/N")
    if suite.decoder_arguments:
        raise UsageError(f"{path}: decoder_arguments is read from the decoders' signatures; remove the key")
    if suite.baseline:
        suite.baseline = _resolve_source_path(path, suite.baseline)
    for grid in suite.cases:
        grid.decoder = [_resolve_source_path(path, name) for name in grid.decoder]
        if grid.model:
            grid.model = [_resolve_model_path(path, name) for name in grid.model]
        if grid.draft_model:
            grid.draft_model = [_resolve_model_path(path, name) for name in grid.draft_model]
        if grid.tokenizer:
            grid.tokenizer = [_resolve_model_path(path, name) for name in grid.tokenizer]
        if grid.prompts:
            grid.prompts = [resolve_relative_path(path, name) for name in grid.prompts]
        if grid.text:
            grid.text = [resolve_relative_path(path, name) for name in grid.text]
    return suite


def _resolve_model_path(suite_path: Path, name: str) -> str:
    """Return the path of the model `name` if it exists next to the suite, and otherwise `name`.

    As on the command line, a built-in name takes precedence over a directory, which is named `./NAME`.
    """
    if name in BUILT_IN_MODELS:
        return name
    if is_custom_model(name):
        return _resolve_source_path(suite_path, name)
    model_path = resolve_relative_path(suite_path, name)
    if not Path(model_path).exists():
        return name
    return f"./{model_path}" if model_path in BUILT_IN_MODELS else model_path


def _resolve_source_path(suite_path: Path, name: str) -> str:
    file_name, _, attribute = name.rpartition(":")
    if not file_name.endswith(".py"):
        return name
    return f"{resolve_relative_path(suite_path, file_name)}:{attribute}"
