"""The numba kernels that process one vector: norms, activations, rotation and softmax."""

from collections.abc import Callable
from typing import Any, cast

import numpy as np
from numba import njit

from nextword_bench.runtime.cpu_layout import Array

F32: Any = np.float32
# Without numba's runtime, a kernel cannot allocate, and slicing an array updates no reference count.
_KERNEL_OPTIONS: dict[str, Any] = {
    "error_model": "numpy",
    "_nrt": False,
    "no_cpython_wrapper": True,
    "no_cfunc_wrapper": True,
}


def compile_with_flags[F: Callable[..., Any]](*flags: str, **options: Any) -> Callable[[F], F]:
    """Return a decorator that compiles a kernel with LLVM's fast-math `flags`."""
    return cast("Callable[[F], F]", njit(fastmath=set(flags), **_KERNEL_OPTIONS, **options))


def compile_kernel[F: Callable[..., Any]](function: F) -> F:
    """Compile `function` with the flags that let LLVM vectorize sums. NaN and infinity still propagate."""
    return compile_with_flags("reassoc", "contract", "nsz", "arcp")(function)


@compile_kernel
def get_partition_range(item_count: int, partition: int, partition_count: int) -> tuple[int, int]:
    """Return the start and stop index of `partition`, if the items are divided evenly.

    They are rounded up, so that the last partition, which also caches keys and values, is the smallest.
    """
    return -(-item_count * partition // partition_count), -(-item_count * (partition + 1) // partition_count)


@compile_kernel
def copy_vector(source: Array, destination: Array) -> None:
    for i in range(len(source)):
        destination[i] = source[i]


@compile_kernel
def add_vector(source: Array, destination: Array) -> None:
    for i in range(len(source)):
        destination[i] += source[i]


@compile_kernel
def multiply_vector(source: Array, destination: Array) -> None:
    for i in range(len(source)):
        destination[i] *= source[i]


@compile_kernel
def normalize_vector(vector: Array, gain: Array, epsilon: float, subtracts_mean: bool) -> None:
    """Apply an RMSNorm in place, or with `subtracts_mean` a LayerNorm without its bias."""
    total, sum_of_squares, width = F32(0), F32(0), len(gain)
    if subtracts_mean:
        for i in range(width):
            total += vector[i]
    mean = total / F32(width)
    for i in range(width):
        sum_of_squares += (vector[i] - mean) * (vector[i] - mean)
    scale = F32(1 / np.sqrt(sum_of_squares / width + epsilon))
    for i in range(width):
        vector[i] = (vector[i] - mean) * scale * gain[i]


@compile_kernel
def rotate_head(head: Array, cosines: Array, sines: Array) -> None:
    """Rotate each element of the first half of `head` with its counterpart in the second half."""
    second_half = head[len(cosines) :]
    for i in range(len(cosines)):
        first, second = head[i], second_half[i]
        head[i] = first * cosines[i] - second * sines[i]
        second_half[i] = second * cosines[i] + first * sines[i]


@compile_kernel
def apply_activation(vector: Array, is_gelu: bool) -> None:
    """Apply SiLU, x / (1 + exp(-x)), in place; or GELU's tanh approximation, which is x / (1 + exp(-2u))."""
    linear = F32(-1.5957691216057308 if is_gelu else -1)
    cubic = F32(-0.07135481627260025 if is_gelu else 0)
    for i in range(len(vector)):
        x = vector[i]
        vector[i] = x / (F32(1) + compute_exp(x * (linear + cubic * x * x)))


@compile_with_flags("fast")
def apply_softmax(vector: Array, scale: float) -> None:
    maximum, total = vector[0], F32(0)
    for i in range(len(vector)):
        maximum = vector[i] if vector[i] > maximum else maximum
    for i in range(len(vector)):
        vector[i] = compute_exp((vector[i] - maximum) * scale)
        total += vector[i]
    for i in range(len(vector)):
        vector[i] /= total


@compile_with_flags("contract", forceinline=True)
def compute_exp(x: float) -> Any:
    """Return exp(x) to float32 precision, in vectorizable form: 2^n times a Taylor series of the remainder.

    Clamping `x` avoids subnormal products, which are slow. exp(-60) is negligible in every sum here.
    """
    x = F32(-60) if x < F32(-60) else F32(60) if x > F32(60) else x
    n = np.floor(x * F32(1.4426950408889634) + F32(0.5))
    r = x - n * F32(0.693359375) + n * F32(2.1219444005469057e-4)  # ln 2, as an exact part and a correction
    series = F32(1 / 120) + r * (F32(1 / 720) + r * F32(1 / 5040))
    series = F32(1) + r * (F32(1) + r * (F32(1 / 2) + r * (F32(1 / 6) + r * (F32(1 / 24) + r * series))))
    return series * np.int32((np.int32(n) + 127) << 23).view(np.float32)
