"""Teacher forcing: the model's logits and log-probabilities for tokens that were already generated."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from nextword_bench.generation.request import GenerationRequest
from nextword_bench.models.protocol import Model

_MAX_LOGITS_PER_PASS = 32_000_000  # 128 MB in float32


@dataclass(frozen=True)
class TeacherForcedStep:
    """The model's logits at one position of a batch of continuations."""

    logits: Tensor  # [rows, vocabulary], float32
    history: Tensor  # [rows, positions]: the tokens before this position
    tokens: Tensor  # [rows]: the tokens at this position
    is_active: Tensor  # [rows]: False where the row had already ended

    def gather_token_scores(self, scores: Tensor) -> Tensor:
        """Return each row's entry of `scores` for its token, or 0 if the row had already ended."""
        return scores.gather(1, self.tokens[:, None])[:, 0].masked_fill(~self.is_active, 0)


def rescore_continuations(
    model: Model,
    request: GenerationRequest,
    continuations: Sequence[Sequence[int]],
    max_stride: int | None = None,
) -> Iterator[TeacherForcedStep]:
    """Yield each step of `continuations`, which holds one continuation per row of `request`.

    One forward pass computes as many steps as the memory limit allows, and at most `max_stride`.
    """
    sequences, prompt_width = request.append_continuations(continuations), request.prompt_width
    lengths = sequences.new_tensor([len(row) for row in continuations])
    step_count = sequences.shape[1] - prompt_width
    steps_in_memory = _MAX_LOGITS_PER_PASS // (len(sequences) * model.info.vocabulary_size)
    stride = max(1, min(step_count, max_stride or step_count, steps_in_memory))

    first_mask = pad(request.mask, (0, stride - 1), value=1)
    state = request.condition_model(model).create_state(first_mask, extra_capacity=step_count - stride)
    for start in range(0, step_count, stride):
        stop = min(start + stride, step_count)
        first_column = prompt_width + start - 1 if start else 0
        inputs = sequences[:, first_column : prompt_width + stop - 1]
        logits = state.forward_tokens(inputs, logits_to_keep=stop - start)
        for step in range(start, stop):
            column = prompt_width + step
            yield TeacherForcedStep(
                logits[:, step - start].float(), sequences[:, :column], sequences[:, column], step < lengths
            )


def compute_sequence_logprobs(
    model: Model, request: GenerationRequest, continuations: Sequence[Sequence[int]]
) -> list[float]:
    """Return the log-probability of each continuation in nats, before any filter or penalty."""
    steps = rescore_continuations(model, request, continuations)
    token_logprobs = [step.gather_token_scores(step.logits.log_softmax(dim=-1)) for step in steps]
    return torch.stack(token_logprobs).sum(dim=0).tolist()
