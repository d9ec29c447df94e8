"""The compiled forward pass of a `PackedNetwork`, which any number of threads execute together.

The pass is a sequence of stages, each divided into partitions. A thread claims the next partition, waits
until the previous stage is complete, and computes it. A thread that starts late or never blocks no other.
"""

import numpy as np

from nextword_bench.runtime.cpu_attention import finish_head, run_attention
from nextword_bench.runtime.cpu_kernels import (
    add_vector,
    apply_activation,
    compile_kernel,
    copy_vector,
    get_partition_range,
    multiply_vector,
    normalize_vector,
)
from nextword_bench.runtime.cpu_layout import (
    ATTENTION_OUTPUT,
    GATE,
    INT8,
    MATRICES_PER_LAYER,
    MLP_INPUT,
    MLP_OUTPUT,
    QKV,
    ForwardBatch,
    PackedNetwork,
    Workspace,
)
from nextword_bench.runtime.cpu_linear import multiply_panels, quantize_inputs, read_embedding
from nextword_bench.runtime.cpu_tiles import PANEL_WIDTH, PLANE_COUNT
from nextword_bench.runtime.intrinsics import (
    CACHE_LINE_BYTES,
    increment_counter,
    load_counter,
    prefetch_line,
    yield_thread,
)
from nextword_bench.runtime.threads import define_parallel_call
from nextword_bench.system.numba_cache import cached_njit

# A layer's stages, each with the matrix that it or the next stage multiplies by. A layer index equal to the
# layer count stands for the final norm and the head, in the first two stages.
_PREPARE, _MULTIPLY, _ATTEND = range(3)
_STAGES = (
    *((_PREPARE, QKV), (_MULTIPLY, QKV)),
    *((_ATTEND, ATTENTION_OUTPUT), (_PREPARE, ATTENTION_OUTPUT), (_MULTIPLY, ATTENTION_OUTPUT)),
    *((_PREPARE, MLP_INPUT), (_MULTIPLY, MLP_INPUT)),
    *((_PREPARE, MLP_OUTPUT), (_MULTIPLY, MLP_OUTPUT)),
)
_STAGE_COUNT = len(_STAGES)
_MAX_SPIN_COUNT = 2000  # a few microseconds; after that, the awaited thread may need this core
_COMPILED_MODULES = (
    "intrinsics",
    "threads",
    "cpu_tiles",
    "cpu_layout",
    "cpu_kernels",
    "cpu_linear",
    "cpu_attention",
)


@cached_njit(dependencies=_COMPILED_MODULES, is_self_contained=True, nogil=True, error_model="numpy")
def forward(
    network: PackedNetwork, batch: ForwardBatch, workspace: Workspace, openmp_address: int, thread_count: int
) -> None:
    """Compute partitions of the pass until none remains. `workspace.task_counters` must start at 0."""
    if thread_count == 1:
        _run_tasks(network, batch, workspace)
    else:
        _run_tasks_in_parallel(openmp_address, thread_count, (network, batch, workspace))


@compile_kernel
def _run_tasks(network: PackedNetwork, batch: ForwardBatch, workspace: Workspace) -> None:
    partition_count, layer_count = len(workspace.attention), len(network.windows)
    claimed_count, finished_count = workspace.task_counters[0], workspace.task_counters[1]
    while True:
        stage, partition = divmod(increment_counter(claimed_count), partition_count)
        if stage >= layer_count * _STAGE_COUNT + 2:
            return
        layer = stage // _STAGE_COUNT
        kind, role = _STAGES[stage % _STAGE_COUNT]

        # While it waits, a thread prefetches the weights that this partition reads next.
        matrix = network.matrices[layer * MATRICES_PER_LAYER + role]
        first_panel, _ = _get_panel_range(network, batch, layer, role, partition, partition_count)
        first_byte = 4 * (matrix.word_offset + first_panel * matrix.group_count * matrix.row_words)
        spin_count = 0
        while load_counter(finished_count) < stage * partition_count:
            if spin_count < _MAX_SPIN_COUNT:
                line, plane = divmod(spin_count, PLANE_COUNT)
                prefetch_line(network.planes[plane], first_byte + line * CACHE_LINE_BYTES)
                spin_count += 1
            else:
                yield_thread()

        # A token that needs no logits is skipped once the last layer has computed its key and value.
        is_after_last_qkv = stage >= (layer_count - 1) * _STAGE_COUNT + 2
        first_token = len(batch.rows) - len(batch.logits) if is_after_last_qkv else 0
        if kind == _PREPARE:
            _prepare_inputs(network, batch, workspace, layer, role, first_token, partition)
        elif kind == _MULTIPLY:
            _apply_matrix(network, batch, workspace, layer, role, first_token, partition)
        else:
            run_attention(network, batch, workspace, layer, first_token, partition)
        increment_counter(finished_count)


_run_tasks_in_parallel = define_parallel_call(_run_tasks)


@compile_kernel
def _get_panel_range(
    network: PackedNetwork, batch: ForwardBatch, layer: int, role: int, partition: int, partition_count: int
) -> tuple[int, int]:
    """Return the start and stop panel of `partition`. A head of the QKV matrix is never divided."""
    panel_count = network.matrices[layer * MATRICES_PER_LAYER + role].panel_count
    unit = batch.values.shape[4] // PANEL_WIDTH if role == QKV and layer < len(network.windows) else 1
    start, stop = get_partition_range(panel_count // unit, partition, partition_count)
    return start * unit, stop * unit


@compile_kernel
def _prepare_inputs(
    network: PackedNetwork,
    batch: ForwardBatch,
    workspace: Workspace,
    layer: int,
    role: int,
    first_token: int,
    partition: int,
) -> None:
    """Embed, normalize and quantize one partition of the tokens, as far as the matrix `role` needs each."""
    matrix, width = network.matrices[layer * MATRICES_PER_LAYER + role], network.norms.shape[2]
    start, stop = get_partition_range(len(batch.rows) - first_token, partition, len(workspace.attention))
    for token in range(first_token + start, first_token + stop):
        residual, hidden = workspace.residual[token, :width], workspace.hidden[token]
        if layer == 0 and role == QKV:
            read_embedding(network, batch.token_ids[token], residual)
            if len(network.position_embedding):
                add_vector(network.position_embedding[batch.positions[token]], residual)
        if role in (QKV, MLP_INPUT):
            norm = network.norms[2 * layer + (role == MLP_INPUT)]
            copy_vector(residual, hidden)
            normalize_vector(hidden, norm[0], network.epsilon, network.has_layer_norm)
            if network.has_layer_norm:
                add_vector(norm[1], hidden)
        if matrix.format == INT8:
            inputs = workspace.expanded[token] if role == MLP_OUTPUT else hidden
            quantize_inputs(matrix, inputs, workspace.quantized[token], workspace.input_scales[token])


@compile_kernel
def _apply_matrix(
    network: PackedNetwork,
    batch: ForwardBatch,
    workspace: Workspace,
    layer: int,
    role: int,
    first_token: int,
    partition: int,
) -> None:
    """Compute one partition of the output columns of the matrix `role`, with what follows it elementwise."""
    matrix, token_count = network.matrices[layer * MATRICES_PER_LAYER + role], len(batch.rows)
    start, stop = _get_panel_range(network, batch, layer, role, partition, len(workspace.attention))
    inputs = workspace.expanded if role == MLP_OUTPUT else workspace.hidden
    inputs = (workspace.quantized if matrix.format == INT8 else inputs)[first_token:token_count]
    scales = workspace.input_scales[first_token:]
    is_head, updates_residual = layer == len(network.windows), role in (ATTENTION_OUTPUT, MLP_OUTPUT)
    outputs = (workspace.residual if updates_residual else workspace.expanded)[first_token:token_count]
    if is_head:
        outputs = batch.logits
    # A literal 0 would make numba compile the products a second time.
    multiply_panels(network, matrix, (start, stop), inputs, scales, outputs, np.intp(0), updates_residual)

    if role == QKV and not is_head:
        head_panels = batch.values.shape[4] // PANEL_WIDTH
        for head in range(start // head_panels, stop // head_panels):
            finish_head(network, batch, layer, head, outputs)
    elif role == MLP_INPUT:
        gate = network.matrices[layer * MATRICES_PER_LAYER + GATE]
        gate_column = gate.panel_count * PANEL_WIDTH  # 0 without a gate, so that the inputs are activated
        if gate_column:
            multiply_panels(
                network, gate, (start, stop), inputs, scales, outputs, gate_column, updates_residual
            )
        for token in range(len(outputs)):
            activated = outputs[token, gate_column + start * PANEL_WIDTH : gate_column + stop * PANEL_WIDTH]
            apply_activation(activated, network.has_gelu)
            if gate_column:
                multiply_vector(activated, outputs[token, start * PANEL_WIDTH :])
