"""Loading a Hugging Face checkpoint onto one device, or across several devices and the disk."""

import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import get_max_memory
from safetensors import SafetensorError
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
)
from transformers.utils.logging import set_tqdm_hook

from nextword_bench.config import devices
from nextword_bench.errors import UsageError
from nextword_bench.models.huggingface.hub import compute_revision, locate_checkpoint
from nextword_bench.models.huggingface.hub_kernels import block_hub_kernels, remove_hub_kernels


@dataclass(frozen=True)
class Checkpoint:
    """A loaded transformers module with its tokenizer."""

    name: str
    module: Any
    tokenizer: Any
    revision: str
    device: str  # the device of the input tensors
    placement: str  # a description of the weights' devices; empty if all weights are on `device`


def load_checkpoint(name: str, device: str, dtype: str) -> Checkpoint:
    """Load the checkpoint `name`, a directory or a Hub id, in evaluation mode."""
    directory = locate_checkpoint(name)
    try:
        module = _load_module(name, directory, device, dtype)
        tokenizer = AutoTokenizer.from_pretrained(directory, trust_remote_code=False)
    except UsageError:
        raise
    except (ImportError, OSError, ValueError, SafetensorError) as error:
        cause = str(error).strip().splitlines()[0]
        advice = "install what it needs" if isinstance(error, ImportError) else "save or download it again"
        raise UsageError(f"model {name!r} cannot be loaded; {advice}: {cause}") from error
    input_device = devices.get_main_device(device)
    if input_device != "cpu" and not devices.is_auto_device(device):
        input_device = str(module.device)  # includes the index: a later load may change the current GPU
    revision = compute_revision(directory)
    return Checkpoint(name, module.eval(), tokenizer, revision, input_device, _describe_placement(module))


def _load_module(name: str, directory: Path, device: str, dtype: str) -> Any:
    try:
        config = AutoConfig.from_pretrained(directory, trust_remote_code=False)
    except ValueError as error:
        raise UsageError(
            f"model {name!r} has an architecture that transformers lacks, and remote code is never run; "
            "upgrade transformers, or choose another model"
        ) from error
    auto_class: Any
    if config.is_encoder_decoder:
        auto_class, supported_types = AutoModelForSeq2SeqLM, MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES
    else:
        auto_class, supported_types = AutoModelForCausalLM, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    if config.model_type not in supported_types or _is_bidirectional(config):
        raise UsageError(
            f"model {name!r} ({config.model_type}) is not a causal language model or a text-to-text one; "
            "choose one like gpt2 or t5-small"
        )
    remove_hub_kernels(name, config)
    with disable_progress_bars(), block_hub_kernels(name):
        module, loading_info = auto_class.from_pretrained(
            directory,
            config=config,
            dtype=getattr(torch, dtype),
            use_safetensors=True,
            use_kernels=False,
            trust_remote_code=False,
            output_loading_info=True,
            **_build_device_map_arguments(device),
        )
    missing_keys = sorted(loading_info["missing_keys"])
    if missing_keys:
        raise UsageError(
            f"model {name!r} lacks {len(missing_keys)} weights, such as {missing_keys[0]}, which would be "
            "random; choose a checkpoint saved with its language-model head"
        )
    return module if devices.is_auto_device(device) else module.to(device)


def _is_bidirectional(config: Any) -> bool:
    """Return whether tokens attend to later ones. transformers loads such models as causal models too."""
    if config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES:
        return not (config.is_encoder_decoder or getattr(config, "is_decoder", False))
    return bool(config.model_type == "xlnet")


def _build_device_map_arguments(device: str) -> dict[str, Any]:
    """Return the `from_pretrained` arguments that distribute the weights if `device` is automatic.

    Weights offloaded to disk are read from the checkpoint's own files, so nothing is written.
    """
    if not devices.is_auto_device(device):
        return {}
    logging.getLogger("accelerate.big_modeling").setLevel(logging.ERROR)  # it warns about any offloading
    limit_bytes = devices.parse_memory_limit(device)
    return {"device_map": "auto", "max_memory": limit_bytes and dict.fromkeys(get_max_memory(), limit_bytes)}


def _describe_placement(module: Any) -> str:
    """Return the size of the weights on each device, or an empty string if all are on one device."""
    device_map = getattr(module, "hf_device_map", {})
    if len(set(device_map.values())) < 2 and "disk" not in device_map.values():
        return ""
    bytes_by_device: Counter[str] = Counter()
    for name, parameter in module.named_parameters():
        parent_names = [key for key in device_map if not key or f"{name}.".startswith(f"{key}.")]
        device = device_map[max(parent_names, key=len)]
        bytes_by_device[f"device {device}" if isinstance(device, int) else str(device)] += parameter.nbytes
    return ", ".join(f"{size / 1e6:,.0f} MB on {device}" for device, size in sorted(bytes_by_device.items()))


@contextmanager
def disable_progress_bars() -> Iterator[None]:
    """Disable the progress bars of transformers within the context."""
    previous_hook = set_tqdm_hook(lambda factory, args, kwargs: factory(*args, **kwargs | {"disable": True}))
    try:
        yield
    finally:
        set_tqdm_hook(previous_hook)
