"""Preventing transformers from downloading and running Hub kernels when a checkpoint is loaded."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn
from unittest.mock import patch

from transformers import PreTrainedConfig
from transformers.integrations import hub_kernels

from nextword_bench.errors import UnsupportedError

# Implementations that need torch alone. transformers replaces `flash_attention_2` with a Hub kernel.
_LOCAL_IMPLEMENTATIONS = {
    "_attn_implementation": (None, "eager", "sdpa", "flex_attention"),
    "_experts_implementation": (None, "eager", "auto", "grouped_mm", "batched_mm"),
}
# Quantization methods whose layers fetch a kernel as late as their first forward pass.
_DEQUANTIZED_METHODS = ("fp8", "mxfp8", "mxfp4", "metal")
_REFUSED_METHODS = ("eetq", "fbgemm_fp8", "nvfp4")


def remove_hub_kernels(name: str, config: PreTrainedConfig) -> None:
    """Reset each setting of `config` and its sub-configurations that selects a Hub kernel."""
    for attribute, local_values in _LOCAL_IMPLEMENTATIONS.items():
        if getattr(config, attribute) not in local_values:
            setattr(config, attribute, None)
    quantization = getattr(config, "quantization_config", None) or {}
    if quantization.get("quant_method") in _REFUSED_METHODS:
        raise _make_hub_kernel_error(name, f"{quantization['quant_method']} quantization")
    if quantization.get("quant_method") in _DEQUANTIZED_METHODS:
        quantization["dequantize"] = True
    for key in config.sub_configs:
        if isinstance(sub_config := getattr(config, key, None), PreTrainedConfig):
            remove_hub_kernels(name, sub_config)


@contextmanager
def block_hub_kernels(name: str) -> Iterator[None]:
    """Refuse the kernels that an architecture's own code requests while model `name` is constructed."""

    def refuse_kernel(repository: str, **kwargs: Any) -> NoReturn:
        raise _make_hub_kernel_error(name, repository)

    with patch.object(hub_kernels, "get_kernel_hub", refuse_kernel):
        yield


def _make_hub_kernel_error(name: str, requirement: str) -> UnsupportedError:
    return UnsupportedError(
        f"model {name!r} needs a kernel from the Hub ({requirement}), and code from the Hub is never run; "
        "choose an unquantized checkpoint or another model"
    )
