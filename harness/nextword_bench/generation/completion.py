"""Conversion of a decoder's output to the completions that the Python API returns."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, partial

import torch

from nextword_bench.generation.request import Decoder, GenerationRequest, ignore_step
from nextword_bench.generation.rescoring import compute_sequence_logprobs
from nextword_bench.models.protocol import Model


@dataclass(frozen=True)
class Completion:
    """One generated continuation of a prompt."""

    text: str  # without the prompt and the end token
    tokens: list[int]  # without the prompt, but with the end token
    _get_total_logprob: Callable[[], float] = field(repr=False, compare=False)

    @property
    def logprob(self) -> float:
        """The mean log-probability of the new tokens, in nats. The first access runs a forward pass."""
        return self._get_total_logprob() / len(self.tokens)


def generate_completions(
    model: Model,
    decoder: Decoder,
    request: GenerationRequest,
    prompts: Sequence[Sequence[int]],
    seed: int | None,
) -> list[Completion]:
    """Run `decoder` on `request`, and detokenize each continuation in the context of its prompt."""
    with torch.inference_mode(), _use_seed(seed, request.tokens.device):
        continuations = request.extract_continuations(decoder(request, ignore_step))
    copy_count = request.strategy.num_return_sequences

    @cache
    def compute_total_logprobs() -> list[float]:
        with torch.inference_mode():
            return compute_sequence_logprobs(model, request.repeat_rows(copy_count), continuations)

    def get_total_logprob(index: int) -> float:
        return compute_total_logprobs()[index]

    completions = []
    for index, tokens in enumerate(continuations):
        text_tokens = tokens[:-1] if tokens and tokens[-1] in request.end_tokens else tokens
        text = model.tokenizer.decode(text_tokens, prefix=prompts[index // copy_count])
        completions.append(Completion(text, tokens, partial(get_total_logprob, index)))
    return completions


@contextmanager
def _use_seed(seed: int | None, device: torch.device) -> Iterator[None]:
    """Seed the generator of `device` inside the block, and restore the caller's generators afterwards."""
    if seed is None:
        yield
    elif device.type == "cpu":
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(seed)  # `torch.manual_seed` would also seed every GPU
            yield
    else:
        with torch.random.fork_rng(range(torch.accelerator.device_count()), device_type=device.type):
            torch.manual_seed(seed)
            yield
