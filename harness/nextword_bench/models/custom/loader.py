"""Building a custom model from `FILE.py:NAME`."""

import hashlib
import inspect
import random
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from nextword_bench.errors import UsageError
from nextword_bench.models.custom.adapter import ModuleAdapter
from nextword_bench.models.custom.model import CustomModel
from nextword_bench.models.custom.tokenizer import TokenizerSource
from nextword_bench.models.protocol import ModelInfo
from nextword_bench.system.source_import import get_callable, import_source, isolate_local_imports

# Unlike `Module.to(dtype)`, these leave complex buffers, such as rotary tables, unchanged.
_CONVERTERS = {"float32": nn.Module.float, "bfloat16": nn.Module.bfloat16, "float16": nn.Module.half}


def load_custom_model(name: str, tokenizer: TokenizerSource, device: str, dtype: str) -> CustomModel:
    """Call the function or class `name`, and wrap its module in evaluation mode on `device` in `dtype`."""
    with _seed_generators(), torch.inference_mode(False):
        with isolate_local_imports(name) as source_files:
            module = _build_module(name, tokenizer.backend)
        revision = _compute_revision(module, source_files, tokenizer)  # before the dtype changes the weights
        _CONVERTERS[dtype](module).to(device).requires_grad_(False).eval()
        adapter = ModuleAdapter(name, module, device, tokenizer.token_count)
    bytes_by_weight = {(weight.data_ptr(), weight.shape): weight.nbytes for weight in _iter_weights(module)}
    info = ModelInfo(
        size_bytes=sum(bytes_by_weight.values()) + tokenizer.size_bytes,  # tied weights count once
        vocabulary_size=adapter.vocabulary_size,
        revision=revision,
        max_positions=adapter.max_positions,
        has_state=adapter.state_layout is not None,
    )
    return CustomModel(adapter, tokenizer.make_tokenizer(name, adapter.vocabulary_size), info, device)


@contextmanager
def _seed_generators() -> Iterator[None]:
    """Seed the random generators in this block, so that every worker initializes the same weights."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            random.seed(0)
            np.random.seed(0)
            torch.default_generator.manual_seed(0)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def _build_module(name: str, tokenizer: Any) -> nn.Module:
    factory = get_callable(name, import_source(name, "model"))
    if isinstance(factory, nn.Module):
        raise UsageError(f"{name} is an nn.Module instance; name a function that returns it, or its class")
    signature = inspect.signature(factory)
    arguments = {"tokenizer": tokenizer} if "tokenizer" in signature.parameters else {}
    try:
        signature.bind(**arguments)
    except TypeError as error:
        raise UsageError(
            f"{name} is called with no arguments, or with tokenizer alone, but it is {error}; "
            "name a function that builds the module"
        ) from None
    module = factory(**arguments)
    if not isinstance(module, nn.Module):
        raise UsageError(f"{name} returned {type(module).__name__}; return a torch.nn.Module")
    return module


def _compute_revision(module: nn.Module, source_files: list[Path], tokenizer: TokenizerSource) -> str:
    digest = hashlib.sha256(tokenizer.compute_digest())
    for path in source_files:
        digest.update(path.read_bytes())
    for weight in _iter_weights(module):
        values = weight.dequantize() if weight.is_quantized else weight.to_dense()
        digest.update(values.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:12]


def _iter_weights(module: nn.Module) -> Iterator[Tensor]:
    """Yield the tensors of the state dict, in which a quantized layer has a tuple of them."""
    for entry in module.state_dict().values():
        values = entry if isinstance(entry, tuple) else (entry,)
        yield from (value for value in values if isinstance(value, Tensor))
