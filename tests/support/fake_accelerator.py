"""A fake accelerator that computes on the CPU, so that accelerator code runs with real values.

As on a real device, its tensors cannot be mixed with host tensors or converted to numpy.
"""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

DEVICE = torch.device("ve", 0)  # a device type that no dependency treats specially
_SYNCHRONIZING_FUNCTIONS = {
    *(Tensor.tolist, Tensor.item, Tensor.__bool__, Tensor.__int__, Tensor.__float__),
    *(Tensor.nonzero, Tensor.cpu, torch.equal),
}
_INDEXING_FUNCTIONS = {Tensor.__getitem__, Tensor.__setitem__}


class FakeDeviceTensor(Tensor):
    device = DEVICE
    is_cpu = False
    __torch_function__ = torch._C._disabled_torch_function_impl

    def numpy(self):
        raise TypeError("cannot convert a device tensor to numpy")


def move_to_fake_device(module):
    for submodule in module.modules():
        for tensors in (submodule._parameters, submodule._buffers):
            tensors.update({name: _convert_to_device(tensor) for name, tensor in tensors.items()})


class FakeAcceleratorMode(TorchFunctionMode):
    """A mode that implements `DEVICE`, and counts the operations that would synchronize with the host."""

    synchronize_count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        leaves = tree_leaves((args, kwargs))
        has_device_tensor = any(isinstance(leaf, FakeDeviceTensor) for leaf in leaves)
        has_host_tensor = any(type(leaf) is Tensor and leaf.ndim for leaf in leaves)
        is_device_indexing = function in _INDEXING_FUNCTIONS and isinstance(args[0], FakeDeviceTensor)
        if function not in (Tensor.to, Tensor.copy_) and not is_device_indexing:
            assert not (has_device_tensor and has_host_tensor), f"{function.__name__} mixes two devices"
        self.synchronize_count += has_device_tensor and function in _SYNCHRONIZING_FUNCTIONS

        has_device_argument = any(map(_is_fake_device, leaves))
        args, kwargs = tree_map(lambda leaf: "cpu" if _is_fake_device(leaf) else leaf, (args, kwargs or {}))
        result = function(*args, **kwargs)
        if function is Tensor.cpu:
            return result.as_subclass(Tensor)
        if (has_device_tensor or has_device_argument) and not isinstance(result, torch.Size):
            return tree_map(_convert_to_device, result)
        return result


def _is_fake_device(value):
    return isinstance(value, torch.device | str) and str(value) == str(DEVICE)


def _convert_to_device(value):
    if isinstance(value, Tensor) and type(value) is not FakeDeviceTensor:
        return value.as_subclass(FakeDeviceTensor)
    return value
