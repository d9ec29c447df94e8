"""The state of a token loop: the sequences so far, their sampling noise, and which of them are finished."""

from contextlib import suppress

import torch
from torch import Tensor

from nextword_bench.errors import UnsupportedError
from nextword_bench.generation.request import GenerationRequest
from nextword_bench.generation.sampling import (
    apply_history_rules,
    apply_sampling_filters,
    draw_noise,
    select_tokens,
)
from nextword_bench.models.protocol import DecodeState


class SequenceBatch:
    """The sequences being generated for `request`. `history` holds the rows that are still in the batch."""

    def __init__(self, request: GenerationRequest) -> None:
        self.history = request.tokens
        self._request = request
        self._row_count = len(request.tokens)  # including the removed rows
        self._row_indices = torch.arange(self._row_count, device=request.tokens.device)
        self._has_ended = torch.zeros_like(self._row_indices, dtype=torch.bool)
        self._removed_rows: list[tuple[Tensor, Tensor]] = []  # row indices and sequences
        self._noise_by_position: dict[int, Tensor | None] = {}

    @property
    def remaining_token_count(self) -> int:
        return self._request.prompt_width + self._request.new_tokens - self.history.shape[1]

    def select_next_tokens(self, logits: Tensor, history: Tensor) -> Tensor:
        """Select the tokens that follow `history`, which may extend `self.history` by draft tokens.

        The noise is drawn once per position, so a draft and its verification use the same noise.
        """
        scores = apply_history_rules(self._request.process_logits(history, logits), history, self._request)
        position = history.shape[1]
        if position not in self._noise_by_position:
            # Removed rows still draw noise, or that of the other rows would change.
            self._noise_by_position[position] = self._draw_noise(scores[:1].expand(self._row_count, -1))
        noise = self._noise_by_position[position]
        if noise is not None and self._removed_rows:
            noise = noise[self._row_indices]
        return self._select_tokens(scores, noise)

    def append_tokens(self, tokens: Tensor) -> None:
        """Append one token to each row. A row that has ended gets the pad token instead."""
        del self._noise_by_position[self.history.shape[1]]
        if self._request.end_tokens:
            tokens = tokens.masked_fill(self._has_ended, self._request.pad_token)
            self._has_ended |= self._request.is_end_token(tokens)
        self.history = torch.cat([self.history, tokens[:, None]], dim=1)

    def is_finished(self) -> bool:
        """Return whether every row has produced an end token."""
        return bool(self._request.end_tokens and self._has_ended.all())

    def prepare_next_step(self, state: DecodeState, poll_interval: int = 1) -> bool:
        """Return whether another step is needed.

        On the CPU, where every row costs time, rows that have ended are removed from the batch and from
        `state`. An accelerator is polled only every `poll_interval` steps, because a poll synchronizes it.
        """
        if not self.remaining_token_count:
            return False
        if not self._request.end_tokens:
            return True
        if not self.history.is_cpu:
            is_poll_due = self.history.shape[1] % poll_interval == 0
            return not (is_poll_due and self.is_finished())
        if self._has_ended.any() and not self.is_finished():
            with suppress(UnsupportedError):  # some recurrent states cannot drop a row
                self._remove_ended_rows(state)
        return not self.is_finished()

    def build_output(self) -> Tensor:
        """Return all sequences in their original order, padded to the length of the longest."""
        if self._request.end_tokens and not self.history.is_cpu:
            return pad_finished_rows(self.history, self._request)  # steps may have run since the last poll
        if not self._removed_rows:
            return self.history
        output = self.history.new_full((self._row_count, self.history.shape[1]), self._request.pad_token)
        for row_indices, sequences in [*self._removed_rows, (self._row_indices, self.history)]:
            output[row_indices, : sequences.shape[1]] = sequences
        return output

    def _draw_noise(self, scores: Tensor) -> Tensor | None:
        return draw_noise(scores, self._request.strategy)

    def _select_tokens(self, scores: Tensor, noise: Tensor | None) -> Tensor:
        return select_tokens(apply_sampling_filters(scores, self._request.strategy), noise)

    def _remove_ended_rows(self, state: DecodeState) -> None:
        active_rows = (~self._has_ended).nonzero()[:, 0]
        state.select_rows(active_rows)  # first, so that nothing has changed if it raises
        self._removed_rows.append((self._row_indices[self._has_ended], self.history[self._has_ended]))
        self.history = self.history[active_rows]
        self._row_indices = self._row_indices[active_rows]
        self._has_ended = self._has_ended[active_rows]
        self._request = self._request.select_rows(active_rows)


def pad_finished_rows(sequences: Tensor, request: GenerationRequest) -> Tensor:
    """Replace what follows each row's end token by the pad token, and drop the columns that no row uses."""
    lengths = [request.prompt_width + len(row) for row in request.extract_continuations(sequences)]
    columns = torch.arange(max(lengths), device=sequences.device)
    is_padding = columns >= sequences.new_tensor(lengths)[:, None]
    return sequences[:, : max(lengths)].masked_fill(is_padding, request.pad_token)
