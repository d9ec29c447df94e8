"""The memory that a network needs for inference and training, computed without allocating it."""

from bisect import bisect_right
from dataclasses import replace

import torch

from nextword_bench.errors import UsageError
from nextword_bench.models.lstm.config import LstmConfig
from nextword_bench.models.lstm.networks import build_network
from nextword_bench.models.tokenization import TrainedTokenizer
from nextword_bench.system.process_group import get_process_group

# The latest weights, their gradient (twice), Adam's two moments, the averaged weights and the best weights.
_WEIGHT_COPIES = 7
_WIDTH_STEP = 8  # the number of floats in a vector register


def compute_size_bytes(config: LstmConfig, tokenizer: TrainedTokenizer) -> int:
    """Return the size of the model when loaded in float32, as `run` reports it."""
    return _compute_weight_bytes(config, len(tokenizer)) + tokenizer.size_bytes


def shrink_config_to_size(config: LstmConfig, tokenizer: TrainedTokenizer, size_mb: float) -> LstmConfig:
    """Return `config` with the largest width, up to its own, at which the model fits in `size_mb`."""
    widths = [*range(_WIDTH_STEP, config.width, _WIDTH_STEP), config.width]

    def compute_size_mb(width: int) -> float:
        return compute_size_bytes(replace(config, width=width), tokenizer) / 1e6

    fitting_count = bisect_right(widths, size_mb, key=compute_size_mb)
    if not fitting_count:
        raise UsageError(
            f"with {len(tokenizer):,} tokens, even a width of {widths[0]} takes "
            f"{compute_size_mb(widths[0]):.3g} MB; raise --size from {size_mb:g}, or lower --vocabulary-size"
        )
    return replace(config, width=widths[fitting_count - 1])


def check_training_memory(config: LstmConfig, vocabulary_size: int, available_bytes: int) -> None:
    """Raise UsageError if training would run out of memory.

    `available_bytes` is the host's free memory, which all local ranks share. With CUDA, the free memory of
    this rank's GPU applies instead.
    """
    required_bytes = _WEIGHT_COPIES * _compute_weight_bytes(config, vocabulary_size)
    process_group = get_process_group()
    if torch.cuda.is_available():
        available_bytes = torch.cuda.mem_get_info(process_group.local_rank % torch.cuda.device_count())[0]
    else:
        required_bytes *= process_group.local_world_size
    if required_bytes > available_bytes:
        raise UsageError(
            f"this network needs {required_bytes / 1e9:.1f} GB to train, and {available_bytes / 1e9:.1f} GB "
            "is free; lower --width or --vocabulary-size"
        )


def _compute_weight_bytes(config: LstmConfig, vocabulary_size: int) -> int:
    with torch.device("meta"):
        return sum(weight.nbytes for weight in build_network(config, vocabulary_size).parameters())
