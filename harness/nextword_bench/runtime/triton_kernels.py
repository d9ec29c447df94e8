"""The Triton kernels of one decode step. Arithmetic is in float32, whatever the tensors' dtype."""

import triton
import triton.language as tl


@triton.jit
def _load_optional(vector: tl.tensor, indices: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Load `indices` of a bias or a gain, or return 0 if `vector` is None."""
    loaded = 0.0
    if vector is not None:
        loaded = tl.load(vector + indices, mask, 0)
    return loaded


@triton.jit
def _apply_norm(
    vector: tl.tensor,
    gains: tl.tensor,
    shifts: tl.tensor,
    epsilon: float,
    is_column: tl.tensor,
    SIZE: tl.constexpr,
    IS_CENTERED: tl.constexpr,
) -> tl.tensor:
    """Apply LayerNorm if IS_CENTERED, and else RMSNorm, to a [1, block] `vector`."""
    if IS_CENTERED:
        vector = tl.where(is_column, vector - tl.sum(vector, 1)[:, None] / SIZE, 0)
    return vector * gains * tl.rsqrt(tl.sum(vector * vector, 1)[:, None] / SIZE + epsilon) + shifts


@triton.jit
def _apply_activation(inputs: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "silu":
        inputs *= tl.sigmoid(inputs)
    if ACTIVATION == "gelu_tanh":  # (1 + tanh(x)) / 2 = sigmoid(2x), and 1.59... = 2 * sqrt(2 / pi)
        inputs *= tl.sigmoid(1.5957691216057308 * (inputs + 0.044715 * inputs * inputs * inputs))
    return inputs


@triton.jit
def embed_tokens(
    tokens: tl.tensor,
    token_stride: int,
    slot_pointer: tl.tensor,
    padding: tl.tensor,
    token_embedding: tl.tensor,
    position_embedding: tl.tensor,
    outputs: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Look up the token and position embeddings. Grid: (rows, blocks of the hidden size)."""
    row = tl.program_id(0)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    in_range = columns < WIDTH
    token = tl.load(tokens + row * token_stride)
    hidden = tl.load(token_embedding + token * WIDTH + columns, in_range).to(tl.float32)
    if position_embedding is not None:
        position = tl.load(slot_pointer) - tl.load(padding + row)
        hidden += tl.load(position_embedding + position * WIDTH + columns, in_range).to(tl.float32)
    tl.store(outputs + row * WIDTH + columns, hidden, in_range)


@triton.jit
def apply_linear(
    inputs: tl.tensor,
    norm_weight: tl.tensor,
    norm_bias: tl.tensor,
    epsilon: float,
    weight: tl.tensor,
    bias: tl.tensor,
    outputs: tl.tensor,
    INPUT_SIZE: tl.constexpr,
    OUTPUT_SIZE: tl.constexpr,
    ACTIVATION: tl.constexpr,
    IS_GATED: tl.constexpr,
    ACCUMULATES: tl.constexpr,
    INPUT_BLOCK: tl.constexpr,
    OUTPUT_BLOCK: tl.constexpr,
    ROWS_PER_PROGRAM: tl.constexpr,
) -> None:
    """Apply norm, matrix product, bias, activation, gate and residual. Grid: (output blocks, row groups).

    A program holds OUTPUT_BLOCK whole rows of `weight` in registers, and applies them to each of its inputs.
    """
    features = tl.program_id(0) * OUTPUT_BLOCK + tl.arange(0, OUTPUT_BLOCK)
    columns = tl.arange(0, INPUT_BLOCK)[None, :]
    is_feature, is_column = features < OUTPUT_SIZE, columns < INPUT_SIZE
    tile = weight + features[:, None].to(tl.int64) * INPUT_SIZE + columns
    in_tile = is_feature[:, None] & is_column
    weights = tl.load(tile, in_tile, 0, eviction_policy="evict_first")
    if IS_GATED:
        up_weights = tl.load(tile + OUTPUT_SIZE * INPUT_SIZE, in_tile, 0, eviction_policy="evict_first")
    gains, shifts = (
        _load_optional(norm_weight, columns, is_column),
        _load_optional(norm_bias, columns, is_column),
    )
    biases = _load_optional(bias, features, is_feature)
    if IS_GATED:
        up_biases = _load_optional(bias, OUTPUT_SIZE + features, is_feature)

    for index in range(ROWS_PER_PROGRAM):
        row = tl.program_id(1) * ROWS_PER_PROGRAM + index
        destination = outputs + row * OUTPUT_SIZE + features
        vector = tl.load(inputs + row * INPUT_SIZE + columns, is_column, 0).to(tl.float32)
        if ACCUMULATES:
            residual = tl.load(destination, is_feature)
        if norm_weight is not None:
            vector = _apply_norm(vector, gains, shifts, epsilon, is_column, INPUT_SIZE, norm_bias is not None)
        result = tl.sum(weights.to(tl.float32) * vector, 1) + biases
        result = _apply_activation(result, ACTIVATION)
        if IS_GATED:
            result *= tl.sum(up_weights.to(tl.float32) * vector, 1) + up_biases
        if ACCUMULATES:
            result += residual.to(tl.float32)
        tl.store(destination, result, is_feature)


@triton.jit
def normalize_rows(
    inputs: tl.tensor,
    norm_weight: tl.tensor,
    norm_bias: tl.tensor,
    epsilon: float,
    outputs: tl.tensor,
    INPUT_SIZE: tl.constexpr,
    INPUT_BLOCK: tl.constexpr,
) -> None:
    """Apply the norm that precedes `apply_linear_batch`. Grid: (rows,)."""
    columns = tl.arange(0, INPUT_BLOCK)[None, :]
    is_column = columns < INPUT_SIZE
    gains, shifts = (
        _load_optional(norm_weight, columns, is_column),
        _load_optional(norm_bias, columns, is_column),
    )
    offsets = tl.program_id(0) * INPUT_SIZE + columns
    vector = tl.load(inputs + offsets, is_column, 0).to(tl.float32)
    vector = _apply_norm(vector, gains, shifts, epsilon, is_column, INPUT_SIZE, norm_bias is not None)
    tl.store(outputs + offsets, vector, is_column)


@triton.jit
def apply_linear_batch(
    inputs: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    outputs: tl.tensor,
    row_count: int,
    INPUT_SIZE: tl.constexpr,
    OUTPUT_SIZE: tl.constexpr,
    ACTIVATION: tl.constexpr,
    IS_GATED: tl.constexpr,
    ACCUMULATES: tl.constexpr,
    SPLIT_COUNT: tl.constexpr,
    INPUT_BLOCK: tl.constexpr,
    OUTPUT_BLOCK: tl.constexpr,
    STAGE_COUNT: tl.constexpr,
) -> None:
    """Compute `apply_linear` without its norm on tensor cores, for up to 8 rows of a 16-bit dtype.

    Grid: (output blocks,). OUTPUT_BLOCK is too small to divide among the warps, so each warp multiplies one
    of SPLIT_COUNT slices of the inputs.
    """
    features = tl.program_id(0) * OUTPUT_BLOCK + tl.arange(0, OUTPUT_BLOCK)[:, None]
    rows = tl.arange(0, 8)[None, :]
    is_feature, is_row = features < OUTPUT_SIZE, rows < row_count
    weight_rows = weight + features.to(tl.int64) * INPUT_SIZE
    biases = _load_optional(bias, features, is_feature)
    if IS_GATED:
        up_biases = _load_optional(bias, OUTPUT_SIZE + features, is_feature)

    slices = tl.arange(0, SPLIT_COUNT)[:, None] * INPUT_BLOCK + tl.arange(0, INPUT_BLOCK)[None, :]
    sums = tl.zeros([SPLIT_COUNT, OUTPUT_BLOCK, 8], tl.float32)
    up_sums = tl.zeros([SPLIT_COUNT, OUTPUT_BLOCK, 8], tl.float32)
    for start in tl.range(0, INPUT_SIZE, SPLIT_COUNT * INPUT_BLOCK, num_stages=STAGE_COUNT):
        columns = start + slices
        in_vectors = (columns < INPUT_SIZE)[:, :, None] & is_row[None]
        vectors = tl.load(inputs + rows[None] * INPUT_SIZE + columns[:, :, None], in_vectors, 0)
        tile = weight_rows[None] + columns[:, None, :]
        in_tile = (columns < INPUT_SIZE)[:, None, :] & is_feature[None]
        sums = tl.dot(tl.load(tile, in_tile, 0), vectors, sums)
        if IS_GATED:
            up_sums = tl.dot(tl.load(tile + OUTPUT_SIZE * INPUT_SIZE, in_tile, 0), vectors, up_sums)
    result = _apply_activation(tl.sum(sums, 0) + biases, ACTIVATION)
    if IS_GATED:
        result *= tl.sum(up_sums, 0) + up_biases
    destination = outputs + rows * OUTPUT_SIZE + features
    if ACCUMULATES:
        result += tl.load(destination, is_feature & is_row).to(tl.float32)
    tl.store(destination, result, is_feature & is_row)


@triton.jit
def _load_head(
    head: tl.tensor,
    norm_weight: tl.tensor,
    epsilon: float,
    cosines: tl.tensor,
    sines: tl.tensor,
    columns: tl.tensor,
    HEAD_SIZE: tl.constexpr,
) -> tl.tensor:
    """Load a query or key head, [1, HEAD_BLOCK], with its RMSNorm and its rotation."""
    is_column = columns < HEAD_SIZE
    vector = tl.load(head + columns, is_column, 0).to(tl.float32)
    if cosines is not None:
        swapped_columns = (columns + HEAD_SIZE // 2) % HEAD_SIZE
        swapped = tl.load(head + swapped_columns, is_column, 0).to(tl.float32)
        if norm_weight is not None:
            scale = tl.rsqrt(tl.sum(vector * vector, 1)[:, None] / HEAD_SIZE + epsilon)
            vector *= scale * tl.load(norm_weight + columns, is_column, 0).to(tl.float32)
            swapped *= scale * tl.load(norm_weight + swapped_columns, is_column, 0).to(tl.float32)
        vector = vector * cosines + swapped * sines
    return vector


@triton.jit
def compute_attention(
    qkv: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    epsilon: float,
    cosine_table: tl.tensor,
    sine_table: tl.tensor,
    cache: tl.tensor,
    row_stride: tl.int64,
    capacity: int,
    slot_pointer: tl.tensor,
    padding: tl.tensor,
    window: int,
    scale: float,
    outputs: tl.tensor,
    log_sums: tl.tensor,
    HEAD_COUNT: tl.constexpr,
    KV_HEAD_COUNT: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    SLOT_BLOCK: tl.constexpr,
) -> None:
    """Apply rotary positions, write the cache, and attend to one split. Grid: (heads, splits, rows).

    With several splits, `outputs` and `log_sums` receive the partial results that `merge_splits` combines.
    """
    head, split, row = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    group_size: tl.constexpr = HEAD_COUNT // KV_HEAD_COUNT
    kv_head = head // group_size
    slot, pad_count = tl.load(slot_pointer).to(tl.int32), tl.load(padding + row).to(tl.int32)
    slots = split * SLOT_BLOCK + tl.arange(0, SLOT_BLOCK)[:, None]
    columns = tl.arange(0, HEAD_BLOCK)[None, :]
    is_column = columns < HEAD_SIZE
    is_visible = (slots >= tl.maximum(pad_count, slot - window + 1)) & (slots <= slot)
    key_cache = cache + row * row_stride + kv_head * capacity * HEAD_SIZE
    value_cache = key_cache + KV_HEAD_COUNT * capacity * HEAD_SIZE
    is_cached = is_visible & (slots < slot) & is_column
    keys = tl.load(key_cache + slots * HEAD_SIZE + columns, is_cached, 0)
    values = tl.load(value_cache + slots * HEAD_SIZE + columns, is_cached, 0)
    cosines = None
    sines = None
    if cosine_table is not None:
        cosines = tl.load(cosine_table + (slot - pad_count) * HEAD_SIZE + columns, is_column, 0)
        sines = tl.load(sine_table + (slot - pad_count) * HEAD_SIZE + columns, is_column, 0)

    heads = qkv + row * (HEAD_COUNT + 2 * KV_HEAD_COUNT) * HEAD_SIZE
    key_head = heads + (HEAD_COUNT + kv_head) * HEAD_SIZE
    value = tl.load(key_head + KV_HEAD_COUNT * HEAD_SIZE + columns, is_column, 0)
    query = _load_head(heads + head * HEAD_SIZE, query_norm, epsilon, cosines, sines, columns, HEAD_SIZE)
    key = _load_head(key_head, key_norm, epsilon, cosines, sines, columns, HEAD_SIZE).to(keys.dtype)

    keys, values = tl.where(slots == slot, key, keys), tl.where(slots == slot, value, values)
    scores = tl.sum(keys.to(tl.float32) * (query * scale), 1)[:, None]
    scores = tl.where(is_visible, scores, -float("inf"))
    maximum = tl.maximum(tl.max(scores, 0), -1e30)[None, :]  # finite for a split with no visible slot
    weights = tl.exp(scores - maximum)
    total = tl.maximum(tl.sum(weights, 0), 1e-30)[None, :]
    attended = tl.sum(weights * values.to(tl.float32), 0)[None, :] / total
    index = (row * HEAD_COUNT + head) * tl.num_programs(1) + split
    tl.store(outputs + index * HEAD_SIZE + columns, attended, is_column)
    if log_sums is not None:
        tl.store(log_sums + index + tl.zeros([1, 1], tl.int32), maximum + tl.log(total))
    if head % group_size == 0 and split == slot // SLOT_BLOCK:
        tl.store(key_cache + slot * HEAD_SIZE + columns, key, is_column)
        tl.store(value_cache + slot * HEAD_SIZE + columns, value, is_column)


@triton.jit
def merge_splits(
    partials: tl.tensor,
    log_sums: tl.tensor,
    split_count: int,
    outputs: tl.tensor,
    HEAD_SIZE: tl.constexpr,
    COLUMN_BLOCK: tl.constexpr,
    SPLIT_BLOCK: tl.constexpr,
) -> None:
    """Average a head's splits, weighted by their softmax sums. Grid: (rows * heads, column blocks)."""
    head = tl.program_id(0)
    splits = tl.arange(0, SPLIT_BLOCK)[:, None]
    columns = tl.program_id(1) * COLUMN_BLOCK + tl.arange(0, COLUMN_BLOCK)[None, :]
    is_split, is_column = splits < split_count, columns < HEAD_SIZE
    indices = head * split_count + splits
    split_log_sums = tl.load(log_sums + indices, is_split, -float("inf"))
    attended = tl.load(partials + indices * HEAD_SIZE + columns, is_split & is_column, 0)
    weights = tl.exp(split_log_sums - tl.max(split_log_sums, 0)[None, :])
    merged = tl.sum(weights * attended, 0)[None, :] / tl.sum(weights, 0)[None, :]
    tl.store(outputs + head * HEAD_SIZE + columns, merged, is_column)
