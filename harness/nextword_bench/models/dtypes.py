"""Resolves `--dtype auto` from a checkpoint's files, without loading the model or importing torch."""

import json
from pathlib import Path

lazy from safetensors import SafetensorError, safe_open

from nextword_bench.config.devices import AUTO_DTYPE, DTYPES
from nextword_bench.errors import UsageError
from nextword_bench.models.names import is_custom_model, is_trained_model
lazy from nextword_bench.models.huggingface.hub import list_weight_files, locate_checkpoint

_SAFETENSORS_DTYPES = {"F32": "float32", "BF16": "bfloat16", "F16": "float16"}


def resolve_dtype(model_name: str, dtype: str) -> str:
    """Return `dtype`, or for `auto` the dtype of the model's checkpoint."""
    if dtype != AUTO_DTYPE:
        return dtype
    advice = f"name one of {', '.join(DTYPES)}"
    if is_custom_model(model_name):
        raise UsageError(f"--dtype auto needs a checkpoint, and {model_name} is code; {advice}")
    if is_trained_model(model_name):
        return "float32"
    directory = locate_checkpoint(model_name)
    try:
        checkpoint_dtype = _read_configured_dtype(directory) or _read_weight_dtype(directory)
    except (OSError, ValueError, SafetensorError) as error:
        raise UsageError(
            f"model {model_name!r} cannot be loaded; save or download it again: {error}"
        ) from None
    if checkpoint_dtype not in DTYPES:
        raise UsageError(
            f"--dtype auto: {model_name} has the dtype {checkpoint_dtype or 'unknown'}; {advice}"
        )
    return checkpoint_dtype


def _read_configured_dtype(directory: Path) -> str:
    """Return the dtype in `config.json`, which has priority in transformers too, or an empty string."""
    match json.loads((directory / "config.json").read_bytes()):
        case {"dtype": str(dtype)} | {"torch_dtype": str(dtype)}:
            return dtype
    return ""


def _read_weight_dtype(directory: Path) -> str:
    """Return the dtype of the first floating-point tensor, or an empty string."""
    with safe_open(list_weight_files(directory)[0], framework="numpy") as file:
        stored_dtypes = (file.get_slice(name).get_dtype() for name in file.keys())  # noqa: SIM118 (no dict)
        return next(filter(None, map(_SAFETENSORS_DTYPES.get, stored_dtypes)), "")
