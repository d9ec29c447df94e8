"""Validation of device and dtype names, and detection and selection of devices."""

import re

lazy import torch

from nextword_bench.errors import MissingDeviceError, UsageError, make_unknown_name_error

DTYPES = ("float32", "bfloat16", "float16")
AUTO_DTYPE = "auto"  # stands for the dtype of the checkpoint
_DEVICE_TYPES = ("cpu", "cuda", "mps", "xpu", "hpu", "mtia", "npu")
_MEMORY_LIMIT_PATTERN = re.compile(r"auto:(\d+(?:\.\d+)?)([MG])B", re.IGNORECASE)
_BYTES_BY_UNIT = {"M": 1e6, "G": 1e9}


def check_device_and_dtype(device: str, dtype: str) -> None:
    """Raise UsageError unless both names are valid. The device need not be present."""
    if is_auto_device(device):
        parse_memory_limit(device)
    elif re.sub(r"(?<!cpu):\d+$", "", device) not in _DEVICE_TYPES:
        raise make_unknown_name_error("device", device, (*_DEVICE_TYPES, "auto:SIZE"))
    if dtype not in (*DTYPES, AUTO_DTYPE):
        raise make_unknown_name_error("dtype", dtype, (*DTYPES, AUTO_DTYPE))


def is_auto_device(device: str) -> bool:
    """Return whether accelerate's `device_map` distributes the weights over accelerators, RAM and disk."""
    return device.partition(":")[0] == "auto"


def parse_memory_limit(device: str) -> int | None:
    """Return the per-device limit on weights, in bytes, of `auto:SIZE`. Return None for plain `auto`."""
    if device == "auto":
        return None
    match = _MEMORY_LIMIT_PATTERN.fullmatch(device)
    if not match or float(match[1]) < 0.001:
        raise UsageError(
            f"device {device!r}: give a size above 0 with its unit, as in auto:500MB or auto:8GB"
        )
    return int(float(match[1]) * _BYTES_BY_UNIT[match[2].upper()])


def get_main_device(device: str) -> str:
    """Return the device that receives the inputs, and to which timers and memory measurements refer."""
    return list_available_devices()[-1] if is_auto_device(device) else device


def list_available_devices() -> list[str]:
    """Return `cpu`, followed by the type of the accelerator if torch finds one."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return ["cpu"] if accelerator is None else ["cpu", accelerator.type]


def select_device(device: str) -> None:
    """Make `device` the current device, to which timers and memory statistics refer."""
    if device == "cpu" or is_auto_device(device):
        return
    device_type, _, index = device.partition(":")
    available_devices = list_available_devices()
    if device_type not in available_devices or int(index or 0) >= torch.accelerator.device_count():
        raise MissingDeviceError(f"torch finds no {device} device here; use {' or '.join(available_devices)}")
    if index:
        torch.accelerator.set_device_index(int(index))
