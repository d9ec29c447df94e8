"""A decoder call whose input is built before timing starts and whose output is validated afterwards."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from nextword_bench.config.case import Case
from nextword_bench.config.strategy import Strategy
from nextword_bench.entry import DecodeFunction, MeasuredModel, MeasuredRequest
from nextword_bench.generation.request import GenerationRequest, LogitsProcessor, StepCallback
from nextword_bench.measurement.decoder_io import GenerateInput, GenerateOutput
from nextword_bench.models.protocol import Model
from nextword_bench.models.seq2seq import EncoderInput


def make_request(
    case: Case, model: Model, item: GenerateInput, new_tokens: int | None = None
) -> GenerationRequest:
    """Build the request for `item`. `new_tokens` defaults to the case's value."""
    request = GenerationRequest.from_prompts(
        model, item.prompts, new_tokens or case.new_tokens, Strategy.parse(case.strategy), case.stop_at_eos
    )
    return request if item.end_tokens is None else replace(request, end_tokens=item.end_tokens)


class PreparedCall:
    """One call of a decoder, with all work that is not the decoder's done in advance.

    The decoder may come from another commit. It receives that commit's request, and `request` is a copy.
    """

    def __init__(
        self,
        case: Case,
        model: MeasuredModel,
        decode: DecodeFunction,
        item: GenerateInput,
        new_tokens: int | None = None,
        logits_processor: LogitsProcessor | None = None,
    ) -> None:
        new_tokens = new_tokens or case.new_tokens
        measured_request = model.make_request(
            item.prompts, new_tokens, case.strategy, case.stop_at_eos, item.end_tokens, logits_processor
        )
        self.request = _copy_request(measured_request, new_tokens, case.strategy, model.pad_token)
        self._request_handle = measured_request.handle
        self._decode = decode
        self._seed = item.seed
        self._vocabulary_size = model.vocabulary_size

    @property
    def shape(self) -> tuple[int, ...]:
        """Everything, apart from the token values, for which a decoder may compile or allocate."""
        input_ids, _ = self.request.inputs
        return (*input_ids.shape, self.request.new_tokens, self.request.is_padded)

    @contextmanager
    def enter_context(self) -> Iterator[None]:
        """Seed the random number generators and enter inference mode."""
        torch.manual_seed(self._seed)
        # A custom sampler may use these. Without a seed, all forked workers would share numpy's state.
        np.random.seed(self._seed % 2**32)
        random.seed(self._seed)
        with torch.inference_mode():
            yield

    def __call__(self, on_step: StepCallback) -> Tensor:
        return self._decode(self._request_handle, on_step)

    def parse_output(self, sequences: Tensor) -> GenerateOutput:
        """Extract the new tokens from the decoder's `sequences`, or describe why they are malformed."""
        request = self.request.repeat_rows(self.request.strategy.num_return_sequences)
        if error := _describe_prompt_error(request, sequences):
            return GenerateOutput([], error)
        rows = request.extract_continuations(sequences)
        return GenerateOutput(rows, _describe_row_error(request, rows, self._vocabulary_size))


def _copy_request(
    request: MeasuredRequest, new_tokens: int, strategy: str, pad_token: int
) -> GenerationRequest:
    """Clone the tensors too, since a decoder may modify its input in place."""
    source = None
    if request.source is not None:
        source_tokens, source_mask, first_token = request.source
        source = EncoderInput(source_tokens.clone(), source_mask.clone(), first_token)
    return GenerationRequest(
        tokens=request.tokens.clone(),
        mask=request.mask.clone(),
        new_tokens=new_tokens,
        strategy=Strategy.parse(strategy),
        end_tokens=request.end_tokens,
        pad_token=pad_token,
        source=source,
    )


def _describe_prompt_error(request: GenerationRequest, sequences: Tensor) -> str:
    """Return an empty string if `sequences` is a matrix of token ids that starts with the prompts."""
    row_count = len(request.tokens)
    if sequences.ndim != 2 or len(sequences) != row_count or sequences.is_floating_point():
        expected_shape = [row_count, request.prompt_width + request.new_tokens]
        return f"wrong shape: {list(sequences.shape)} of {sequences.dtype}, not {expected_shape} token ids"
    prefix = sequences[:, : request.prompt_width].to(request.tokens.device)
    if prefix.shape != request.tokens.shape or (prefix != request.tokens)[request.mask.bool()].any():
        expected_prefix = "the decoder's start token" if request.source else "the prompt"
        return f"the output does not start with {expected_prefix}; return it before the new tokens"
    return ""


def _describe_row_error(request: GenerationRequest, rows: list[list[int]], vocabulary_size: int) -> str:
    """Return an empty string if every row has a valid length and valid token ids."""
    for index, row in enumerate(rows):
        has_ended_early = 0 < len(row) < request.new_tokens and row[-1] in request.end_tokens
        if len(row) != request.new_tokens and not has_ended_early:
            return f"wrong length: row {index} has {len(row)} new tokens, not {request.new_tokens}"
        for token in row:
            if not 0 <= token < vocabulary_size:
                return f"row {index} has token {token}, which is outside the vocabulary"
    return ""
