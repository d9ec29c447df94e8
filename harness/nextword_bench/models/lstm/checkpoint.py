"""Training checkpoints: one safetensors file with JSON metadata in its header. Nothing is pickled."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from nextword_bench.errors import UsageError
from nextword_bench.models.lstm.networks import RecurrentNetwork
from nextword_bench.models.lstm.trainer import Trainer, TrainerState
from nextword_bench.system.filesystem import replace_atomically, translate_write_errors
from nextword_bench.system.process_group import get_process_group

FORMAT_VERSION = 1

# Tensors are stored as "GROUP/NAME". A group is a network's role or the index of an optimizer parameter.
_TensorGroups = dict[str, dict[str, Tensor]]


def save_checkpoint(path: Path, trainer: Trainer, job_identity: Mapping[str, Any]) -> None:
    """Write the state of `trainer` to `path` atomically.

    `job_identity` holds the settings that must be equal when training resumes.
    """
    tensors = {
        f"{role}/{name}": tensor
        for role, network in _get_networks_by_role(trainer).items()
        for name, tensor in network.state_dict().items()
    }
    for index, moments in trainer.optimizer.state_dict()["state"].items():
        tensors |= {f"{index}/{name}": tensor for name, tensor in moments.items()}
    header = {"format": FORMAT_VERSION, "job": job_identity, "progress": asdict(trainer.progress)}
    cpu_tensors = {name: tensor.cpu() for name, tensor in tensors.items()}
    with translate_write_errors(path, ", or name another --checkpoint"):
        path.parent.mkdir(parents=True, exist_ok=True)
        with replace_atomically(path, exclusive=True, sync=True) as staging_path:
            try:
                save_file(cpu_tensors, staging_path, {"lstm": json.dumps(header)})
            except SafetensorError as error:
                raise OSError(error) from None


def restore_checkpoint(path: Path, trainer: Trainer, job_identity: Mapping[str, Any]) -> None:
    """Load the checkpoint at `path` into `trainer`, if it was saved with the same `job_identity`.

    Rank 0 reads the file and broadcasts its contents, so other machines need no copy.
    """
    process_group = get_process_group()
    try:
        contents = ({}, {}) if process_group.rank else _read_checkpoint(path, job_identity)
        header, groups = process_group.broadcast(contents)
        for role, network in _get_networks_by_role(trainer).items():
            network.load_state_dict(groups.pop(role))
        trainer.progress = TrainerState(**header["progress"])
    except OSError, SafetensorError, json.JSONDecodeError, KeyError, TypeError:
        raise UsageError(f"{path} is corrupt or is not a checkpoint; move it to restart training") from None
    optimizer_state = {int(index): moments for index, moments in groups.items()}
    trainer.optimizer.load_state_dict(trainer.optimizer.state_dict() | {"state": optimizer_state})


def _read_checkpoint(path: Path, job_identity: Mapping[str, Any]) -> tuple[dict[str, Any], _TensorGroups]:
    groups: _TensorGroups = {}
    with safe_open(path, "pt") as file:
        header = json.loads(file.metadata()["lstm"])
        _check_header(path, header, job_identity)
        for key in file.keys():  # noqa: SIM118 (`file` is not a dictionary)
            group, name = key.split("/")
            groups.setdefault(group, {})[name] = file.get_tensor(key).clone()
    return header, groups


def _check_header(path: Path, header: Mapping[str, Any], job_identity: Mapping[str, Any]) -> None:
    if header["format"] > FORMAT_VERSION:
        raise UsageError(f"{path} was written by a later release; upgrade nextword-bench")
    for name, value in job_identity.items():
        saved_value = header["job"][name]
        if saved_value == value:
            continue
        if name == "text":
            cause = "other text or another vocabulary"
        else:
            cause = f"--{name.replace('_', '-')} {saved_value}, not {value}"
        raise UsageError(
            f"{path} was made with {cause}; repeat its command, or delete it to restart training"
        )


def _get_networks_by_role(trainer: Trainer) -> dict[str, RecurrentNetwork]:
    return {"latest": trainer.network, "averaged": trainer.averaged_network, "best": trainer.best_network}
