"""Recording of the logits behind each token of one prompt, without a change to the generation loop."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor

from nextword_bench.generation.request import GenerationRequest
from nextword_bench.models.protocol import DecodeState, Model
from nextword_bench.models.seq2seq import EncoderInput, Seq2SeqModel

type Continuation = tuple[int, ...]  # new tokens, without the prompt
type LogitsCallback = Callable[[Tensor, Tensor], None]  # (history, logits)


class LogitsRecorder[Record]:
    """A recorder that makes one record per token, and retains only the logits of the latest step.

    `make_record` receives the logits that a token was selected from, [1, vocabulary], the history before
    it, [1, positions], and the token.
    """

    def __init__(
        self, request: GenerationRequest, make_record: Callable[[Tensor, Tensor, int], Record]
    ) -> None:
        self._request = request
        self._make_record = make_record
        self._latest_step: dict[Continuation, tuple[Tensor, Tensor]] = {}  # logits and history
        self.records: dict[Continuation, Record] = {}  # of each continuation's last token
        self.expanded_continuations: list[Continuation] = []  # those that the model computed logits for

    def record_step(self, history: Tensor, logits: Tensor) -> None:
        """Record the last token in each row of `history`, and retain the `logits` that follow it."""
        continuations = list(map(tuple, history[:, self._request.prompt_width :].tolist()))
        self.record_last_tokens(continuations)
        rows = zip(logits.to(torch.float32, copy=True)[:, None], history[:, None], strict=True)
        self._latest_step = dict(zip(continuations, rows, strict=True))
        self.expanded_continuations += self._latest_step
        # An end token may never be passed to the model, so every possible one is recorded now.
        end_tokens = self._request.end_tokens
        self.record_last_tokens((*tokens, end_token) for tokens in continuations for end_token in end_tokens)

    def record_last_tokens(self, continuations: Iterable[Continuation]) -> None:
        """Make a record for each of `continuations` that extends a row of the latest step by one token."""
        for tokens in continuations:
            if tokens and tokens not in self.records and tokens[:-1] in self._latest_step:
                logits, history = self._latest_step[tokens[:-1]]
                self.records[tokens] = self._make_record(logits, history, tokens[-1])


class RecordingModel:
    """A model wrapper that passes the history and the next-token logits of each step to `on_logits`."""

    def __init__(self, model: Model, on_logits: LogitsCallback) -> None:
        self._model = model
        self._on_logits = on_logits
        self.tokenizer, self.info, self.device = model.tokenizer, model.info, model.device

    def condition_on_source(self, source: EncoderInput) -> RecordingModel:
        return RecordingModel(cast(Seq2SeqModel, self._model).condition_on_source(source), self._on_logits)

    def create_state(self, mask: Tensor, extra_capacity: int) -> DecodeState:
        state = self._model.create_state(mask, extra_capacity)
        return _RecordingState(state, self._on_logits, history=mask.new_empty(len(mask), 0))


@dataclass
class _RecordingState:
    state: DecodeState
    on_logits: LogitsCallback
    history: Tensor

    def forward_tokens(self, tokens: Tensor, logits_to_keep: int = 1) -> Tensor:
        self.history = torch.cat([self.history, tokens], dim=1)
        logits = self.state.forward_tokens(tokens, logits_to_keep)
        self.on_logits(self.history, logits[:, -1])
        return logits

    def select_rows(self, rows: Tensor) -> None:
        self.state.select_rows(rows)
        self.history = self.history[rows]
