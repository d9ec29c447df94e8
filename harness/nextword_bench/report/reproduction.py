"""The commands that repeat a run or a comparison."""

import json
import shlex
from collections.abc import Iterator
from typing import Any, NamedTuple

from nextword_bench.config.suite import Suite
from nextword_bench.config.thresholds import RegressionLimits
from nextword_bench.results.output_directory import LATEST_LINK

_SUITE_FILE = "again.toml"
_RUN_FLAGS = {"samples", "timeout", "baseline", "strict", "encoding", "save_text"}


class ReproductionCommand(NamedTuple):
    command: str
    toml: str  # the suite file that `command` names, or "" if flags can express the suite


def build_reproduction_command(suite: Suite) -> ReproductionCommand:
    limit_fields = set(RegressionLimits.model_fields)
    grids = [
        {"task": grid.task} | grid.model_dump(exclude_defaults=True, exclude=limit_fields)
        for grid in suite.cases
    ]
    flags = suite.model_dump(include=_RUN_FLAGS, exclude_defaults=True)
    if suite.shard:
        flags["shard"] = "{}/{}".format(*suite.shard)
    if len(grids) == 1 and "name" not in grids[0]:  # `name` has no flag
        return ReproductionCommand(
            shlex.join(["nextword-bench", "run", *_format_flags(grids[0] | flags)]), ""
        )
    command = shlex.join(["nextword-bench", "run", _SUITE_FILE, *_format_flags(flags)])
    return ReproductionCommand(command, f"# {_SUITE_FILE}\n" + "\n\n".join(map(_format_toml_table, grids)))


def make_repeatable(command: str) -> str:
    """Return the recorded `command` without its output directory, which a second run would refuse.

    `--out` is removed, and `--join` names the run that a repeated `run` command writes.
    """
    arguments = iter(shlex.split(command))
    repeatable_arguments = []
    for argument in arguments:
        flag, separator, _ = argument.partition("=")
        if flag not in ("--out", "--join"):
            repeatable_arguments.append(argument)
        elif not separator:
            next(arguments, None)
        if flag == "--join":
            repeatable_arguments += [flag, LATEST_LINK.as_posix()]
    return shlex.join(repeatable_arguments)


def _format_toml_table(grid: dict[str, Any]) -> str:
    lines = [f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in grid.items()]
    return "\n".join(["[[cases]]", *lines])


def _format_flags(flags: dict[str, Any]) -> Iterator[str]:
    """Yield the command-line arguments for `flags`, each of which has one value or a list."""
    for key, value in flags.items():
        flag = f"--{key.replace('_', '-')}"
        arguments = list(map(str, value if isinstance(value, list) else [value]))
        if value is True:
            yield flag
        elif any(argument.startswith("-") for argument in arguments):  # argparse would parse it as a flag
            yield from (f"{flag}={argument}" for argument in arguments)
        else:
            yield from (flag, *arguments)
