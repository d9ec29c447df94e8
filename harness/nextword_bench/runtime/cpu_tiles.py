"""Register-blocked matrix products for numba, one for each format of the weights.

They use LLVM's portable vector types, which LLVM splits into the registers that the CPU has. A *panel* is
`PANEL_WIDTH` output columns of a matrix, as rows of 32-bit words that are typed float32 in every format:

- float32: a word is one weight.
- bfloat16: word `i` holds column `i` in its low half, and column `i + PANEL_WIDTH / 2` in its high half.
- int8: a word holds one column's weights for 4 inputs, as two int16 values. Those are the weights of the
  first two inputs, and shifted left by 8 bits they are the weights of the other two. The inputs are int16.

A tile takes a panel as [rows, words], or as [groups, PLANE_COUNT, words] if its rows are spread over planes.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from llvmlite import ir
from numba import config, types
from numba.core import cgutils, codegen

from nextword_bench.runtime.intrinsics import (
    CACHE_LINE_BYTES,
    INT32,
    declare_function,
    emit_byte_pointer,
    emit_prefetch,
    intrinsic,
)

_CONFIGURED_FEATURES = config.CPU_FEATURES  # type: ignore[attr-defined]
_CPU_FEATURES = codegen.get_host_cpu_features() if _CONFIGURED_FEATURES is None else _CONFIGURED_FEATURES
# A tile of 6 rows by 2 registers has 12 accumulators, and fits AVX2's 16 registers.
PANEL_WIDTH = 32 if "+avx512f" in _CPU_FEATURES else 16
TILE_ROWS = 6
INT8_TILE_ROWS = 4  # an integer product needs more temporary registers
# Consecutive rows of a matrix lie in different planes, so a product reads that many sequential streams. One
# core then gets more from memory, since its prefetchers follow each stream separately. With 8 planes, some
# sizes of model lose a third on Zen 3.
PLANE_COUNT = 4

_FLOATS, _INTEGERS = (ir.VectorType(element, PANEL_WIDTH) for element in (ir.FloatType(), INT32))
_HALF_ROW = ir.VectorType(INT32, PANEL_WIDTH // 2)
_INT16_PAIRS = ir.VectorType(ir.IntType(16), 2 * PANEL_WIDTH)


@dataclass(frozen=True)
class _TileBuilder:
    """Emits the loads and the loops of one tile of `row_count` rows."""

    builder: Any
    row_count: int
    group_size: int
    inputs: Any
    panel: Any
    prefetch: Any

    def get_row_pointer(self, array: Any, row: int, element_type: Any) -> Any:
        stride = self.builder.extract_value(array.strides, 0)
        pointer = emit_byte_pointer(self.builder, array, self.builder.mul(stride, stride.type(row)))
        return self.builder.bitcast(pointer, element_type.as_pointer())

    def broadcast_element(self, array: Any, row: int, index: Any, vector_type: Any) -> Any:
        builder = self.builder
        scalar = builder.load(builder.gep(self.get_row_pointer(array, row, vector_type.element), [index]))
        first_lane = builder.insert_element(vector_type(None), scalar, INT32(0))
        return builder.shuffle_vector(first_lane, first_lane, _INTEGERS(None))

    def load_scales(self, row: int, input_scales: Any, column_scales: Any) -> Any:
        columns = self.builder.load(self.get_row_pointer(column_scales, 0, _FLOATS), align=4)
        return self.builder.fmul(columns, self.broadcast_element(input_scales, row, INT32(0), _FLOATS))

    def create_accumulators(self, vector_type: Any) -> list[Any]:
        return [cgutils.alloca_once_value(self.builder, vector_type(None)) for _ in range(self.row_count)]

    def loop_over_panel(self, row_type: Any, row_bytes: int) -> Iterator[tuple[Any, Any]]:
        """Emit the prefetching loop over the panel, and yield each row's index and words as `row_type`."""
        builder = self.builder
        group_count = builder.extract_value(self.panel.shape, 0)
        group_stride, row_stride, *_ = cgutils.unpack_tuple(builder, self.panel.strides)
        prefetch_start, prefetch_stride = cgutils.unpack_tuple(builder, self.prefetch)
        with _emit_rolled_loop(builder, group_count) as group, ExitStack() as branches:
            load_start = builder.mul(group, group_stride)
            prefetch_start = builder.add(prefetch_start, builder.mul(group, prefetch_stride))
            for row in map(group.type, range(self.group_size)):
                if row.constant:  # in one basic block, LLVM would load all rows first, and spill registers
                    branches.enter_context(builder.if_then(_emit_opaque_true(builder), likely=True))
                row_offset = builder.mul(row, row_stride)
                for line_offset in map(group.type, range(0, row_bytes, CACHE_LINE_BYTES)):
                    emit_prefetch(
                        builder, self.panel, builder.add(builder.add(prefetch_start, row_offset), line_offset)
                    )
                pointer = emit_byte_pointer(builder, self.panel, builder.add(load_start, row_offset))
                words = builder.load(builder.bitcast(pointer, row_type.as_pointer()), align=4)
                yield builder.add(builder.mul(group, group.type(self.group_size)), row), words


def _emit_opaque_true(builder: Any) -> Any:
    """Emit a condition that is true, and that LLVM cannot evaluate."""
    one = builder.asm(ir.FunctionType(INT32, [INT32]), "", "=r,0", [INT32(1)], side_effect=True)
    return builder.icmp_signed("!=", one, INT32(0))


@contextmanager
def _emit_rolled_loop(builder: Any, iteration_count: Any) -> Iterator[Any]:
    """Emit a loop that LLVM does not unroll further."""
    with cgutils.for_range(builder, iteration_count) as loop:
        yield loop.index
        latch_block = builder.block
    option = builder.module.add_metadata(["llvm.loop.unroll.disable"])
    loop_metadata = builder.module.add_metadata([str(len(builder.module.metadata)), option])
    loop_metadata.operands = loop_metadata, option  # LLVM requires the first operand to be a self-reference
    latch_block.terminator.set_metadata("llvm.loop", loop_metadata)


def _emit_float_sums(tile: _TileBuilder, is_bfloat16: bool) -> list[Any]:
    builder, accumulators = tile.builder, tile.create_accumulators(_FLOATS)
    multiply_add = declare_function(builder, f"llvm.fmuladd.v{PANEL_WIDTH}f32", _FLOATS, [_FLOATS] * 3)
    row_type = _HALF_ROW if is_bfloat16 else _FLOATS
    for step, weights in tile.loop_over_panel(row_type, 4 * row_type.count):
        if is_bfloat16:
            halves = builder.shl(weights, _HALF_ROW(16)), builder.and_(weights, _HALF_ROW(-0x10000))
            widened = builder.shuffle_vector(*halves, _INTEGERS(list(range(PANEL_WIDTH))))
            weights = builder.bitcast(widened, _FLOATS)
        for row, accumulator in enumerate(accumulators):
            operands = [
                tile.broadcast_element(tile.inputs, row, step, _FLOATS),
                weights,
                builder.load(accumulator),
            ]
            builder.store(builder.call(multiply_add, operands), accumulator)
    return [builder.load(accumulator) for accumulator in accumulators]


def _emit_int8_sums(tile: _TileBuilder) -> list[Any]:
    builder, accumulators = tile.builder, tile.create_accumulators(_INTEGERS)
    products_type = ir.VectorType(INT32, 2 * PANEL_WIDTH)
    lanes_by_parity = [_INTEGERS(list(range(parity, 2 * PANEL_WIDTH, 2))) for parity in (0, 1)]
    for step, values in tile.loop_over_panel(_INT16_PAIRS, 4 * PANEL_WIDTH):
        for pair, weights in enumerate((values, builder.shl(values, _INT16_PAIRS(8)))):
            index = builder.add(builder.add(step, step), step.type(pair))
            for row, accumulator in enumerate(accumulators):
                # LLVM selects one instruction for this sum of adjacent products.
                inputs = builder.bitcast(
                    tile.broadcast_element(tile.inputs, row, index, _INTEGERS), _INT16_PAIRS
                )
                products = builder.mul(*(builder.sext(factor, products_type) for factor in (weights, inputs)))
                sums = builder.add(
                    *(builder.shuffle_vector(products, products, lanes) for lanes in lanes_by_parity)
                )
                builder.store(builder.add(builder.load(accumulator), sums), accumulator)
    return [builder.sitofp(builder.load(accumulator), _FLOATS) for accumulator in accumulators]


def _define_tile(emit_sums: Callable[[_TileBuilder], list[Any]], max_rows: int) -> Any:
    @intrinsic
    def multiply_tile(
        typing_context: Any,
        inputs: Any,
        panel: Any,
        outputs: Any,
        accumulates: Any,
        prefetch: Any,
        scales: Any,
    ) -> Any:
        """Store `inputs @ panel` in `outputs`, or add it if `accumulates`. The rows are independent.

        `prefetch` is (start, group stride) in bytes. Beside each row, the loop prefetches that row of a panel
        that begins `start` after this one and has that stride.

        `scales` is None, or the factors of the product: [rows, 1] for the inputs, and [1, columns].
        """

        def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> None:
            def wrap_array(array_type: Any, value: Any) -> Any:
                return context.make_array(array_type)(context, builder, value)

            input_array, panel_array, output_array = map(
                wrap_array, signature.args[:3], values[:3], strict=True
            )
            scale_arrays = []
            if scales != types.none:
                scale_arrays = list(
                    map(wrap_array, scales, cgutils.unpack_tuple(builder, values[5]), strict=True)
                )
            group_size = PLANE_COUNT if panel.ndim == 3 else 1
            exit_block = builder.append_basic_block()
            switch = builder.switch(builder.extract_value(input_array.shape, 0), exit_block)
            for row_count in range(1, max_rows + 1):
                block = builder.append_basic_block()
                switch.add_case(row_count, block)
                builder.position_at_end(block)
                tile = _TileBuilder(builder, row_count, group_size, input_array, panel_array, values[4])
                for row, total in enumerate(emit_sums(tile)):
                    if scale_arrays:
                        total = builder.fmul(total, tile.load_scales(row, *scale_arrays))
                    destination = tile.get_row_pointer(output_array, row, _FLOATS)
                    previous = builder.select(values[3], builder.load(destination, align=4), _FLOATS(None))
                    builder.store(builder.fadd(previous, total), destination, align=4)
                builder.branch(exit_block)
            builder.position_at_end(exit_block)

        signature = types.none(inputs, panel, outputs, types.boolean, types.UniTuple(types.intp, 2), scales)
        return signature, generate_code

    return multiply_tile


multiply_float32_tile = _define_tile(partial(_emit_float_sums, is_bfloat16=False), TILE_ROWS)
multiply_bfloat16_tile = _define_tile(partial(_emit_float_sums, is_bfloat16=True), TILE_ROWS)
multiply_int8_tile = _define_tile(_emit_int8_sums, INT8_TILE_ROWS)
