"""Runs one compiled function on several threads concurrently.

torch's OpenMP threads are used if they are accessible: they busy-wait after each torch operation, and would
compete for the cores with a second pool. Compiled code starts them, since a thread that runs Python code has
to wait for the GIL, and waking it takes a tenth of a draft pass.
"""

import ctypes
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils

from nextword_bench.runtime.intrinsics import BYTE_POINTER, INT32, intrinsic
from nextword_bench.system.resources import count_usable_cores

_THREAD_FUNCTION = ir.FunctionType(ir.VoidType(), [BYTE_POINTER])
# The function, its argument, the thread count and flags.
_GOMP_PARALLEL = ir.FunctionType(ir.VoidType(), [_THREAD_FUNCTION.as_pointer(), BYTE_POINTER, INT32, INT32])


def run_on_threads(function: Callable[[int, int], None], thread_count: int) -> None:
    """Run `function` on `thread_count` threads, including this one, and wait for all of them.

    It takes the address and the thread count for `define_parallel_call`. With a count of 1 it runs directly.
    """
    if thread_count == 1 or (address := _find_openmp_address()) is None:
        futures = [_get_thread_pool(os.getpid()).submit(function, 0, 1) for _ in range(thread_count - 1)]
        function(0, 1)
        for future in futures:
            future.result()
    else:
        function(address, thread_count)


def define_parallel_call(kernel: Any) -> Any:
    """Return an intrinsic that calls the numba function `kernel`, which must not raise, on OpenMP threads."""

    @intrinsic
    def call_in_parallel(typing_context: Any, address: Any, thread_count: Any, arguments: Any) -> Any:
        kernel.compile(tuple(arguments))
        compiled = kernel.overloads[tuple(arguments)]

        def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> None:
            shared_arguments = cgutils.alloca_once_value(builder, values[2])
            function = ir.Function(builder.module, _THREAD_FUNCTION, builder.module.get_unique_name("thread"))
            function.linkage = "internal"
            body = ir.IRBuilder(function.append_basic_block())
            loaded = cgutils.unpack_tuple(
                body, body.load(body.bitcast(function.args[0], shared_arguments.type))
            )
            context.add_linking_libs([compiled.library])
            context.call_internal_no_propagate(body, compiled.fndesc, compiled.signature, loaded)
            body.ret_void()
            parallel = builder.inttoptr(values[0], _GOMP_PARALLEL.as_pointer())
            builder.call(
                parallel, [function, builder.bitcast(shared_arguments, BYTE_POINTER), values[1], INT32(0)]
            )

        return types.none(types.intp, types.int32, arguments), generate_code

    return call_in_parallel


@cache
def _find_openmp_address() -> int | None:
    """Return the address of torch's `GOMP_parallel`, or None on Windows, where a library hides it."""
    function = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    return None if function is None else ctypes.cast(function, ctypes.c_void_p).value


@cache
def _get_thread_pool(pid: int) -> ThreadPoolExecutor:
    """Return the pool of the process `pid`. A forked process inherits no threads, so it needs a new pool."""
    return ThreadPoolExecutor(count_usable_cores())
