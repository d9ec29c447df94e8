"""The interface of a decoder: its request, its step callback and its output."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol, Self, cast

import torch
from torch import Tensor

from nextword_bench.config.strategy import Strategy
from nextword_bench.errors import UnsupportedError, UsageError
from nextword_bench.models.protocol import Model
from nextword_bench.models.seq2seq import EncoderInput, Seq2SeqModel

LogitsProcessor = Callable[[Tensor, Tensor], Tensor]  # (input_ids, scores) -> scores, as in `generate`


class Decoder(Protocol):
    def __call__(self, request: GenerationRequest, on_step: StepCallback, /) -> Tensor:
        """Return each padded prompt followed by its new tokens, as `generate` does."""


class StepCallback(Protocol):
    def __call__(self, token_count: int = 1, /) -> None:
        """Report that a decoding step has added `token_count` tokens to each row."""


def ignore_step(token_count: int = 1, /) -> None:
    """Do nothing. This is the `StepCallback` of callers that do not time the steps."""


@dataclass(frozen=True)
class GenerationRequest:
    """The prompts, the strategy and the length limit of one decoder call."""

    tokens: Tensor  # [rows, prompt_width], padded on the left
    mask: Tensor  # [rows, prompt_width], 0 on the padding
    new_tokens: int  # the maximum per row
    strategy: Strategy
    end_tokens: tuple[int, ...]  # empty if generation does not stop at an end token
    pad_token: int
    source: EncoderInput | None = None  # for an encoder-decoder, whose `tokens` hold only its start token
    logits_processor: LogitsProcessor | None = None  # called at each step; None in timed calls

    @classmethod
    def from_prompts(
        cls,
        model: Model,
        prompts: Sequence[Sequence[int]],
        new_tokens: int,
        strategy: Strategy,
        stop_at_eos: bool,
    ) -> Self:
        """Pad `prompts` into a batch on the model's device. For an encoder-decoder, they are the source."""
        source = None
        if isinstance(model, Seq2SeqModel):
            forced_token = strategy.forced_bos_token_id
            first_token = model.first_token if forced_token is None else forced_token
            source = _make_encoder_input(model, prompts, first_token)
            prompts = [[model.start_token]] * len(prompts)
        elif strategy.forced_bos_token_id is not None:
            raise UnsupportedError(
                "forced_bos_token_id is for encoder-decoders; put that token in the prompt"
            )
        tokens, mask = _pad_sequences(model, prompts, pad_left=True)
        end_tokens = model.tokenizer.end_tokens if stop_at_eos else ()
        return cls(tokens, mask, new_tokens, strategy, end_tokens, model.tokenizer.pad_token, source)

    @property
    def prompt_width(self) -> int:
        return self.tokens.shape[1]

    @property
    def inputs(self) -> tuple[Tensor, Tensor]:
        """The `input_ids` and `attention_mask` arguments of `generate`."""
        return (self.source.tokens, self.source.mask) if self.source else (self.tokens, self.mask)

    @property
    def is_padded(self) -> bool:
        return not bool(self.inputs[1].all())

    def get_prompt(self, row: int) -> list[int]:
        """Return the tokens of `inputs` at index `row`, without padding."""
        tokens, mask = self.inputs
        return tokens[row][mask[row].bool()].tolist()

    def condition_model(self, model: Model) -> Model:
        """Return the model that continues `tokens`: `model`, or its decoder conditioned on `source`."""
        return cast(Seq2SeqModel, model).condition_on_source(self.source) if self.source else model

    def select_rows(self, rows: Tensor) -> Self:
        """Return a request for the prompts at the indices `rows`."""
        source = self.source and self.source.select_rows(rows)
        return replace(self, tokens=self.tokens[rows], mask=self.mask[rows], source=source)

    def repeat_rows(self, count: int) -> Self:
        """Return a request that has each prompt in `count` adjacent rows."""
        return self.select_rows(torch.arange(len(self.tokens) * count, device=self.tokens.device) // count)

    def check_length(self, model_name: str, max_positions: int | None) -> None:
        """Raise `UsageError` if the output or the source would exceed `max_positions`."""
        check_sequence_length(model_name, max_positions, self.prompt_width, self.new_tokens)
        source_width = self.inputs[0].shape[1]
        if max_positions is not None and source_width > max_positions:
            raise UsageError(
                f"a source of {source_width} tokens exceeds {model_name}'s {max_positions} positions; "
                "split it"
            )

    def process_logits(self, input_ids: Tensor, logits: Tensor) -> Tensor:
        """Convert the model's raw logits to float32 and apply `logits_processor`, if there is one."""
        scores = logits.float()
        return scores if self.logits_processor is None else self.logits_processor(input_ids, scores)

    def is_end_token(self, tokens: Tensor) -> Tensor:
        """Return a mask of the end tokens in `tokens`."""
        # `torch.isin` needs the end tokens as a tensor, and copying that would synchronize an accelerator.
        is_end = torch.zeros_like(tokens, dtype=torch.bool)
        for token in self.end_tokens:
            is_end |= tokens == token
        return is_end

    def extract_continuations(self, output: Tensor) -> list[list[int]]:
        """Return the new tokens in each row of a decoder's `output`, up to and including its end token."""
        rows: list[list[int]] = output[:, self.prompt_width :].tolist()
        for row in rows:
            for index, token in enumerate(row):
                if token in self.end_tokens:
                    del row[index + 1 :]
                    break
        return rows

    def append_continuations(self, continuations: Sequence[Sequence[int]]) -> Tensor:
        """Return each row of `tokens` followed by its continuation, padded on the right to one length."""
        max_length = max(map(len, continuations))
        padded_rows = [[*row, *[self.pad_token] * (max_length - len(row))] for row in continuations]
        return torch.cat([self.tokens, self.tokens.new_tensor(padded_rows)], dim=1)


def check_sequence_length(
    model_name: str, max_positions: int | None, prompt_length: int, new_tokens: int
) -> None:
    """Raise `UsageError` if `prompt_length + new_tokens` exceeds `max_positions`."""
    if max_positions is None or prompt_length + new_tokens <= max_positions:
        return
    if prompt_length < max_positions:
        advice = f"lower --new-tokens to {max_positions - prompt_length}"
    else:
        advice = "shorten the prompt"
    raise UsageError(
        f"prompt ({prompt_length}) + new tokens ({new_tokens}) exceeds {model_name}'s {max_positions} "
        f"positions; {advice}"
    )


def _make_encoder_input(
    model: Model, sequences: Sequence[Sequence[int]], first_token: int | None
) -> EncoderInput:
    vocabulary_size = model.info.vocabulary_size
    if first_token is not None and first_token >= vocabulary_size:
        raise UsageError(
            f"forced_bos_token_id={first_token} is none of the model's {vocabulary_size} tokens; check it"
        )
    return EncoderInput(*_pad_sequences(model, sequences, pad_left=False), first_token)


def _pad_sequences(model: Model, sequences: Sequence[Sequence[int]], pad_left: bool) -> tuple[Tensor, Tensor]:
    """Return `sequences` padded to one length, and the attention mask."""
    width = max(map(len, sequences))

    def pad_row(row: Sequence[int], value: int) -> list[int]:
        padding = [value] * (width - len(row))
        return [*padding, *row] if pad_left else [*row, *padding]

    pad_token = model.tokenizer.pad_token
    tokens = [pad_row(sequence, pad_token) for sequence in sequences]
    mask = [pad_row([1] * len(sequence), 0) for sequence in sequences]
    return torch.tensor(tokens, device=model.device), torch.tensor(mask, device=model.device)
