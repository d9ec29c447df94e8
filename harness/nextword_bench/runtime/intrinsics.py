"""LLVM intrinsics for numba: atomic counters, a prefetch, a strided view and a thread yield."""

import ctypes
import sys
from typing import Any

from llvmlite import binding, ir
from numba import extending, types
from numba.core import cgutils

intrinsic: Any = extending.intrinsic  # typed as Any because callers omit the `typing_context` argument

CACHE_LINE_BYTES = 64
INT32, BYTE_POINTER = ir.IntType(32), ir.IntType(8).as_pointer()
_PREFETCH_FLAGS = INT32(0), INT32(2), INT32(1)  # for reading, into the L2 cache, as data

# The symbol is registered explicitly, since LLVM aborts the process if its own lookup fails.
_YIELD_SYMBOL = "nextword_bench_yield_thread"
_YIELD = ctypes.CDLL("kernel32").SwitchToThread if sys.platform == "win32" else ctypes.CDLL(None).sched_yield
binding.add_symbol(_YIELD_SYMBOL, ctypes.cast(_YIELD, ctypes.c_void_p).value)


def declare_function(builder: Any, name: str, return_type: Any, argument_types: list[Any]) -> Any:
    return cgutils.get_or_insert_function(builder.module, ir.FunctionType(return_type, argument_types), name)


def emit_byte_pointer(builder: Any, array: Any, byte_offset: Any) -> Any:
    return builder.gep(builder.bitcast(array.data, BYTE_POINTER), [byte_offset])


def emit_prefetch(builder: Any, array: Any, byte_offset: Any) -> None:
    """Emit a prefetch at `byte_offset` from the start of `array`. An invalid address is harmless."""
    function = declare_function(builder, "llvm.prefetch.p0", ir.VoidType(), [BYTE_POINTER, *[INT32] * 3])
    builder.call(function, [emit_byte_pointer(builder, array, byte_offset), *_PREFETCH_FLAGS])


@intrinsic
def prefetch_line(typing_context: Any, array: Any, byte_offset: Any) -> Any:
    """Start loading the cache line at `byte_offset` from the start of `array`."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> None:
        emit_prefetch(builder, context.make_array(array)(context, builder, values[0]), values[1])

    return types.none(array, types.intp), generate_code


@intrinsic
def create_strided_view(typing_context: Any, array: Any, shape: Any, strides: Any) -> Any:
    """Return a view of `array` that owns no reference. numba's `as_strided` needs its runtime."""
    view_type = types.Array(array.dtype, len(shape), "A")

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        source, view = (
            context.make_array(array)(context, builder, values[0]),
            context.make_array(view_type)(context, builder),
        )
        context.populate_array(
            view, data=source.data, shape=values[1], strides=values[2], itemsize=source.itemsize, meminfo=None
        )
        return view._getvalue()

    sizes_type = types.UniTuple(types.intp, len(shape))
    return view_type(array, sizes_type, sizes_type), generate_code


@intrinsic
def increment_counter(typing_context: Any, counter: Any) -> Any:
    """Atomically add 1 to `counter[0]`, and return its previous value."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pointer = context.make_array(counter)(context, builder, values[0]).data
        return builder.atomic_rmw("add", pointer, ir.IntType(64)(1), "acq_rel")

    return types.int64(counter), generate_code


@intrinsic
def load_counter(typing_context: Any, counter: Any) -> Any:
    """Return `counter[0]` with acquire ordering, so that all writes before its increments are visible."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pointer = context.make_array(counter)(context, builder, values[0]).data
        return builder.load_atomic(pointer, "acquire", 8)

    return types.int64(counter), generate_code


@intrinsic
def yield_thread(typing_context: Any) -> Any:
    """Let the operating system schedule another thread on this core."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.call(declare_function(builder, _YIELD_SYMBOL, INT32, []), [])

    return types.none(), generate_code
