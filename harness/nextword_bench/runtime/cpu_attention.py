"""The numba kernels of attention over the paged KV cache."""

from nextword_bench.runtime.cpu_kernels import (
    F32,
    apply_softmax,
    compile_kernel,
    copy_vector,
    normalize_vector,
    rotate_head,
)
from nextword_bench.runtime.cpu_layout import Array, ForwardBatch, PackedNetwork, Workspace
from nextword_bench.runtime.cpu_tiles import PANEL_WIDTH, TILE_ROWS, multiply_float32_tile

_MASKED_SCORE = F32(-1e30)


@compile_kernel
def finish_head(
    network: PackedNetwork, batch: ForwardBatch, layer: int, head: int, projections: Array
) -> None:
    """Normalize, rotate and cache one `head` of every token's `projections`, as far as each applies to it.

    Heads are numbered through the queries, the keys and the values.
    """
    is_query, is_value = head < network.head_count, head >= network.head_count + network.kv_head_count
    cached_head = layer * network.kv_head_count + (head - network.head_count) % network.kv_head_count
    start = head * batch.values.shape[4]
    for token in range(len(batch.rows)):
        vector, position = projections[token, start : start + network.head_size], batch.positions[token]
        if not is_value and len(network.head_norms):
            normalize_vector(vector, network.head_norms[layer, 0 if is_query else 1], network.epsilon, False)
        if not is_value and len(batch.rotary_table):
            rotate_head(vector, batch.rotary_table[position, 0], batch.rotary_table[position, 1])
        block, slot = divmod(batch.slots[token], PANEL_WIDTH)
        page = batch.page_table[batch.rows[token], block]
        if is_value:
            copy_vector(vector, batch.values[page, cached_head, 1, slot])
        elif not is_query:
            keys = batch.keys[page, cached_head, 0]
            for i in range(len(vector)):
                keys[i, slot] = vector[i]


@compile_kernel
def run_attention(
    network: PackedNetwork,
    batch: ForwardBatch,
    workspace: Workspace,
    layer: int,
    first_token: int,
    partition: int,
) -> None:
    """Compute one partition of the attention of the tokens from `first_token` on.

    The queries that share a row and a KV head form tiles. A first pass over the tiles sums their costs, and
    the second computes those in this partition's share of the total.
    """
    rows, group_size = batch.rows, network.head_count // network.kv_head_count
    total_cost = 0
    for is_computing in (False, True):
        cost, stop_token = 0, first_token
        while stop_token < len(rows):
            start_token = stop_token
            while stop_token < len(rows) and rows[stop_token] == rows[start_token]:
                stop_token += 1
            for kv_head in range(network.kv_head_count):
                for start in range(start_token * group_size, stop_token * group_size, TILE_ROWS):
                    tile_cost = min(batch.slots[start // group_size], network.windows[layer]) + PANEL_WIDTH
                    midpoint = cost + tile_cost // 2
                    cost += tile_cost
                    if is_computing and midpoint * len(workspace.attention) // total_cost == partition:
                        stop = min(start + TILE_ROWS, stop_token * group_size)
                        _attend_tile(network, batch, workspace, layer, kv_head, start, stop, partition)
        total_cost = cost


@compile_kernel
def _attend_tile(
    network: PackedNetwork,
    batch: ForwardBatch,
    workspace: Workspace,
    layer: int,
    kv_head: int,
    start: int,
    stop: int,
    partition: int,
) -> None:
    """Compute the queries from `start` to `stop` of `kv_head`, numbered by token and then by head."""
    group_size, window = network.head_count // network.kv_head_count, network.windows[layer]
    head_size, padded_size = network.head_size, batch.values.shape[4]
    scratch = workspace.attention[partition, : stop - start]  # a query and later its result, then its scores
    for index in range(start, stop):
        column = (kv_head * group_size + index % group_size) * padded_size
        copy_vector(
            workspace.expanded[index // group_size, column : column + head_size], scratch[index - start]
        )

    pages, cached_head = (
        batch.page_table[batch.rows[start // group_size]],
        layer * network.kv_head_count + kv_head,
    )
    length = batch.slots[(stop - 1) // group_size] + 1
    first_block = max(0, batch.slots[start // group_size] + 1 - window) // PANEL_WIDTH
    last_block, page_bytes = (length - 1) // PANEL_WIDTH, batch.keys.strides[0]
    for block in range(first_block, last_block + 1):
        if block < last_block:
            next_offset = (pages[block + 1] - pages[block]) * page_bytes
        else:  # the first values
            next_offset = (pages[first_block] - pages[block]) * page_bytes + batch.keys.strides[2]
        keys = batch.keys[pages[block], cached_head, 0, :head_size]
        scores = scratch[:, padded_size + block * PANEL_WIDTH :]
        multiply_float32_tile(scratch, keys, scores, False, (next_offset, keys.strides[0]), None)

    for index in range(start, stop):
        weights, visible_stop = scratch[index - start, padded_size:], batch.slots[index // group_size] + 1
        visible_start = max(0, visible_stop - window)
        if len(batch.is_visible):
            is_visible = batch.is_visible[index // group_size]
            for slot in range(visible_stop):
                weights[slot] = weights[slot] if is_visible[slot] else _MASKED_SCORE
        apply_softmax(weights[visible_start:visible_stop], network.attention_scales[layer])
        for slot in range(first_block * PANEL_WIDTH, visible_start):
            weights[slot] = 0
        for slot in range(visible_stop, length):
            weights[slot] = 0

    for block in range(first_block, last_block + 1):
        next_offset = (pages[min(block + 1, last_block)] - pages[block]) * page_bytes
        values = batch.values[pages[block], cached_head, 1, : length - block * PANEL_WIDTH]
        block_weights = scratch[:, padded_size + block * PANEL_WIDTH :]
        for column in range(0, head_size, PANEL_WIDTH):
            panel, results = values[:, column:], scratch[:, column:]
            multiply_float32_tile(
                block_weights, panel, results, block > first_block, (next_offset, values.strides[0]), None
            )
    for index in range(start, stop):
        column = (kv_head * group_size + index % group_size) * head_size
        copy_vector(scratch[index - start, :head_size], workspace.hidden[index // group_size, column:])
