"""Measures the weights that a custom decoder retains. If it converts the model, only the copy counts."""

import gc
import weakref
from collections.abc import Iterator, Sequence
from types import FrameType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, UntypedStorage

from nextword_bench.entry import MeasuredModel

# From float32 to one bit a weight. If even fewer bytes are reachable, the weights are stored elsewhere.
_MAX_COMPRESSION_RATIO = 32


def get_input_embeddings(module: Any) -> set[torch.nn.Module]:
    """Return the input embeddings of a transformers `module`, which even a custom forward pass calls."""
    stacks = [module.get_encoder(), module.get_decoder()] if module.config.is_encoder_decoder else [module]
    return {stack.get_input_embeddings() for stack in stacks}


class RetainedWeights:
    """Tracks a model's weights through weak references. Create it before the decoder."""

    def __init__(self, model: MeasuredModel) -> None:
        module = model.module
        self.embeddings = weakref.WeakSet(get_input_embeddings(module))
        self._model = model
        self._decoder = object()
        self._weights = weakref.WeakSet(parameter.untyped_storage() for parameter in module.parameters())
        self._buffers = weakref.WeakSet(buffer.untyped_storage() for buffer in module.buffers())
        self._original_weight_count = len(self._weights)
        self._original_bytes: int = model.size_bytes
        self._module_type = type(module)
        self._is_offloaded = any(parameter.is_meta for parameter in module.parameters())

    def transfer_ownership(self, decoder: object) -> None:
        """Keep the module alive only if `decoder` refers to it. Otherwise `model.module` becomes None."""
        self._decoder = decoder
        module_reference = weakref.ref(self._model.module)
        self._model.module = None
        gc.collect()
        self._model.module = module_reference()
        if self._has_replaced_weights():  # a step no longer reads the checkpoint's bytes
            size_bytes = self._count_array_bytes(list(_find_reachable_objects(decoder)))
            self._model.size_bytes = size_bytes or 0

    def measure_size_bytes(self) -> int | None:
        """Return the size of the decoder's arrays, or None without weights. Time nothing after this."""
        if self._is_offloaded:  # the weights are loaded and released in each forward pass
            return self._original_bytes
        gc.collect()
        objects = list(_find_reachable_objects(self._decoder))
        for value in objects:
            if type(value) is self._module_type:  # the module, or a copy of it
                self.embeddings |= get_input_embeddings(value)
        size_bytes = self._count_array_bytes(objects)
        if self._has_replaced_weights():
            self._copy_mapped_weights(list(filter(_is_plain_tensor, objects)))
        return size_bytes

    def _has_replaced_weights(self) -> bool:
        return len(self._weights) < self._original_weight_count

    def _count_array_bytes(self, objects: Sequence[Any]) -> int | None:
        """Sum the distinct tensors and arrays among `objects`, or return None if too small to be weights."""
        storages = {tensor.untyped_storage() for tensor in filter(_is_plain_tensor, objects)}
        bytes_by_address = {
            (str(storage.device), storage.data_ptr()): storage.nbytes()
            for storage in storages - set(self._buffers)
        }
        for value in objects:
            if issubclass(type(value), np.ndarray) and not isinstance(value.base, np.ndarray | Tensor):
                bytes_by_address["cpu", value.ctypes.data] = value.nbytes
        size_bytes = sum(bytes_by_address.values())
        return size_bytes if size_bytes * _MAX_COMPRESSION_RATIO >= self._original_bytes else None

    def _copy_mapped_weights(self, tensors: Sequence[Tensor]) -> None:
        """Copy the original weights among `tensors` out of the checkpoint.

        The checkpoint is one mapping, so a single remaining weight would keep the replaced ones resident.
        """
        copies: dict[UntypedStorage, UntypedStorage] = {}
        for tensor in tensors:
            if not tensor.is_cpu or tensor.untyped_storage() not in self._weights:
                continue
            storage = tensor.untyped_storage()
            if storage not in copies:
                copies[storage] = storage.clone()
            with torch.inference_mode(tensor.is_inference()):
                layout = (tensor.storage_offset(), tensor.shape, tensor.stride())
                tensor.data = tensor.new_empty(0).set_(copies[storage], *layout)


def _is_plain_tensor(value: object) -> bool:
    """Return whether `value` is a tensor with its own memory, unlike a meta tensor or a torchao wrapper."""
    value_type = type(value)  # `isinstance` would read `__class__`, which initializes lazy proxies
    return (
        issubclass(value_type, Tensor)
        and not hasattr(value_type, "__tensor_flatten__")
        and getattr(value, "layout", None) == torch.strided
        and not getattr(value, "is_meta", False)
    )


def _find_reachable_objects(root: object) -> Iterator[Any]:
    """Yield `root` and what it reaches through attributes, containers and closures, but not globals."""
    visited: dict[int, object] = {}  # the values stay referenced, so that no id is reused
    stack = [root]
    while stack:
        value = stack.pop()
        if id(value) not in visited:
            visited[id(value)] = value
            yield value
            stack += _get_referents(value)


def _get_referents(value: Any) -> list[Any]:
    value_type = type(value)
    if issubclass(value_type, type | ModuleType | FrameType):
        return []
    if value_type is FunctionType:
        return [value.__closure__, value.__defaults__]
    if issubclass(value_type, np.ndarray):
        return [value.base]
    if value_type is torch.ScriptObject:  # such as the packed weights of torch.ao's layers
        return [value.__getstate__()] if value._has_method("__getstate__") else []
    if issubclass(value_type, torch.jit.ScriptModule):
        return [value.state_dict(keep_vars=True)]
    return gc.get_referents(value)
