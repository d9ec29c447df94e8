"""This process's rank under `accelerate launch`, as its environment variables give it."""

import os
from typing import NamedTuple

from nextword_bench.errors import UsageError

_RANK_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")  # the fields of DistributedRank
_LAUNCH_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT", "OMP_NUM_THREADS")
_LAUNCH_PREFIXES = ("LOCAL_RANK", "LOCAL_WORLD_SIZE", "ACCELERATE_", "TORCHELASTIC_")
_LAUNCHER_VARIABLE = "TORCHELASTIC_RUN_ID"  # set by torchrun, which `accelerate launch` uses
_UNSET_ADVICE = "to run it alone, unset MASTER_ADDR, RANK and WORLD_SIZE"


class LostProcessError(Exception):
    """Another process of the launch has exited or never connected. The message is one line."""


class DistributedRank(NamedTuple):
    """A process's rank in a launch. The defaults describe a process that runs alone."""

    rank: int = 0  # only rank 0 times, writes and prints
    world_size: int = 1
    local_rank: int = 0  # among the processes on this machine
    local_world_size: int = 1


def get_distributed_rank() -> DistributedRank:
    """Read this process's rank from the environment. Raise UsageError if the variables are inconsistent."""
    defaults = DistributedRank()
    if "MASTER_ADDR" not in os.environ:
        return defaults
    if "WORLD_SIZE" not in os.environ and "ACCELERATE_USE_CPU" in os.environ:
        raise UsageError(
            "accelerate was asked for several processes, but has not created a process group; "
            "launch with --multi_gpu and without --cpu, even where there is no GPU"
        )
    try:
        values = [
            int(os.environ.get(name, default))
            for name, default in zip(_RANK_VARIABLES, defaults, strict=True)
        ]
    except ValueError as error:
        raise UsageError(
            f"one of {', '.join(_RANK_VARIABLES)} is not an integer ({error}); {_UNSET_ADVICE}"
        ) from None
    rank, world_size, *_ = values
    if world_size == 1:  # a RANK without a WORLD_SIZE is left over from an earlier launch
        return defaults
    if not 0 <= rank < world_size:
        raise UsageError(f"RANK={rank} is outside WORLD_SIZE={world_size}; {_UNSET_ADVICE}")
    return DistributedRank(*values)


def defers_to_rank_zero() -> bool:
    """Return whether this process should exit at once, because rank 0 runs the command alone.

    Only a launcher guarantees that rank 0 exists. Without one, an exit code of 0 would report success
    for a command that nothing ran, so this raises UsageError.
    """
    rank, world_size, *_ = get_distributed_rank()
    if rank and _LAUNCHER_VARIABLE not in os.environ:
        raise UsageError(
            f"the environment has RANK={rank} and WORLD_SIZE={world_size}, but no launcher started this "
            f"process, and only process 0 runs this command; {_UNSET_ADVICE}"
        )
    return bool(rank)


def get_standalone_environment() -> dict[str, str]:
    """Return the environment without the launcher's variables, so that a worker does not act as a rank."""
    if get_distributed_rank().world_size == 1:
        return dict(os.environ)
    return {
        name: value
        for name, value in os.environ.items()
        if name not in _LAUNCH_VARIABLES and not name.startswith(_LAUNCH_PREFIXES)
    }
