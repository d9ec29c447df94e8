"""Compares the logits of two implementations of one step, on the device that will run it."""

import torch
from torch import Tensor

from nextword_bench.errors import describe_error
from nextword_bench.system.redaction import redact_text

# In 16 bits, each is at least 2.5 times the relative error that rounding gives on gpt2 and SmolLM2-135M.
_MAX_RELATIVE_ERROR = {torch.float32: 1e-3, torch.float16: 0.03, torch.bfloat16: 0.2}


class SelfCheckError(Exception):
    """An optimized step does not compute what its reference does."""


def check_logits(actual: Tensor, expected: Tensor, dtype: torch.dtype) -> None:
    """Raise `SelfCheckError` unless the logits agree within the rounding of `dtype`."""
    # Softmax ignores a row's mean, which in GPT-2 is large enough to hide any error.
    actual, expected = (
        logits.float() - logits.float().mean(-1, keepdim=True) for logits in (actual, expected)
    )
    error = float((actual - expected).norm() / expected.norm())
    if not error <= _MAX_RELATIVE_ERROR[dtype]:
        raise SelfCheckError(f"its logits differ by {error:.2%}, above {_MAX_RELATIVE_ERROR[dtype]:.1%}")


def make_probe_tokens(row_count: int, width: int, vocabulary_size: int, device: torch.device) -> Tensor:
    """Return fixed pseudo-random tokens, without using the global generator."""
    generator = torch.Generator().manual_seed(0)
    return torch.randint(vocabulary_size, (row_count, width), generator=generator).to(device)


def describe_step_failure(error: Exception) -> str:
    """Return one line about `error`, for a case's note."""
    return str(error) if isinstance(error, SelfCheckError) else describe_error(error, redact_text)
