"""A model whose step has fixed shapes and addresses, so that CUDA replays it as a graph."""

import weakref
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from nextword_bench.models.protocol import Model
from nextword_bench.runtime.cuda_graph import GraphCache

CAPACITY_BUCKET = 128  # capacities are multiples of this, so that calls of similar lengths share graphs
_MAX_IDLE_BUFFERS = 2  # beam search uses one set for its prompts and one for its beams


class Runner(Protocol):
    """A forward pass over a KV cache with a fixed number of rows and slots.

    A token's slot is its column in the left-padded batch. Its position is the slot minus the row's padding.
    """

    @property
    def cache(self) -> Sequence[Tensor]:
        """The KV cache, as tensors of shape [rows, ..., capacity, head_size]."""

    def prefill(self, tokens: Tensor, start: int, padding: Tensor | None, logits_to_keep: int) -> Tensor:
        """Append [rows, n] `tokens` from slot `start`, and return the logits of the last positions."""

    def step(self, tokens: Tensor, slot: Tensor, padding: Tensor) -> Tensor:
        """Write [rows, 1] `tokens` at the [1] `slot`, and return their logits. It never synchronizes."""


class TokenSampler(Hashable, Protocol):
    """Chooses tokens inside a graph. Equal samplers share one graph."""

    def __call__(self, logits: Tensor, history: Tensor, slot: Tensor, padding: Tensor, /) -> Tensor:
        """Return one token for each row.

        `history` is right-aligned: its last column is at `slot`. Unused columns hold no valid token.
        """


class _StaticBuffers:
    """The tensors that a step reads and writes besides the weights. Later calls reuse them."""

    def __init__(self, runner: Runner, row_count: int, capacity: int) -> None:
        self.runner, self.shape = runner, (row_count, capacity)
        device = runner.cache[0].device
        self.history = torch.zeros(row_count, capacity + 1, dtype=torch.long, device=device)
        self.padding, self.slot = self.history.new_zeros(row_count, 1), self.history.new_zeros(1)
        self.graphs = GraphCache(device)

    def run_step(self) -> Tensor:
        return self.runner.step(self.history[:, -1:], self.slot, self.padding)

    def step_and_sample(self, sampler: TokenSampler) -> Tensor:
        """Run the step, append the sampled tokens to `history`, and increment `slot`."""
        tokens = sampler(self.run_step()[:, 0], self.history, self.slot, self.padding)
        self.slot += 1
        return self.history.copy_(torch.cat([self.history[:, 1:], tokens[:, None]], dim=1))


class StaticModel:
    """A `Model` that keeps a pool of static buffers, and assigns one set to each state."""

    def __init__(self, model: Model, create_runner: Callable[[int, int], Runner]) -> None:
        """Wrap `model`. `create_runner` takes the row count and the capacity."""
        self.tokenizer, self.info, self.device = model.tokenizer, model.info, model.device
        self._create_runner = create_runner
        self._idle_buffers: list[_StaticBuffers] = []

    def create_state(self, mask: Tensor, extra_capacity: int) -> StaticState:
        return StaticState(self, mask, mask.shape[1] + extra_capacity)

    def acquire_buffers(self, row_count: int, slot_count: int) -> _StaticBuffers:
        """Return idle or new buffers with `row_count` rows and at least `slot_count` slots."""
        shape = row_count, -(-slot_count // CAPACITY_BUCKET) * CAPACITY_BUCKET
        for buffers in self._idle_buffers:
            if buffers.shape == shape:
                self._idle_buffers.remove(buffers)
                return buffers
        with torch.inference_mode(False), torch.no_grad():
            return _StaticBuffers(self._create_runner(*shape), *shape)

    def release_buffers(self, buffers: _StaticBuffers) -> None:
        self._idle_buffers = [*self._idle_buffers, buffers][-_MAX_IDLE_BUFFERS:]


class StaticState:
    """The decoding state of one batch. It releases its buffers to the model when it is garbage-collected."""

    def __init__(self, model: StaticModel, mask: Tensor, slot_count: int) -> None:
        self._model, self._length, self._slot_count = model, 0, slot_count
        padding = (mask == 0).sum(dim=1, keepdim=True)
        self._is_padded = bool(padding.any())  # no work is queued yet, so synchronizing costs nothing
        self._acquire_buffers(len(mask))
        self._buffers.padding.copy_(padding)
        self._device_history: Tensor | None = None

    @torch.no_grad()
    def forward_tokens(self, tokens: Tensor, logits_to_keep: int = 1) -> Tensor:
        buffers, start = self._buffers, self._length
        self._length += tokens.shape[1]
        if tokens.shape[1] > 1:
            padding = buffers.padding if self._is_padded else None
            return buffers.runner.prefill(tokens, start, padding, logits_to_keep)
        buffers.history[:, -1:] = tokens
        buffers.slot.fill_(start)
        return buffers.graphs.replay("step", buffers.run_step).clone()

    def decode_next_token(self, history: Tensor, sampler: TokenSampler) -> Tensor:
        """Run the step on the last column of `history`, and return `history` with each row's next token.

        The result is a view of a static buffer. If `history` is the previous result, the host only replays
        a graph.
        """
        buffers = self._buffers
        if history is not self._device_history:
            buffers.history.fill_(self._model.info.vocabulary_size)
            buffers.history[:, -history.shape[1] :] = history
            buffers.slot.fill_(self._length)
        self._length += 1
        buffers.graphs.replay(
            sampler, partial(buffers.step_and_sample, sampler), [buffers.history, buffers.slot]
        )
        self._device_history = buffers.history[:, -self._length - 1 :]
        return self._device_history

    def select_rows(self, rows: Tensor) -> None:
        source = self._buffers
        if len(rows) != source.shape[0]:
            self._release_buffers()
            self._acquire_buffers(len(rows))
        for source_cache, cache in zip(source.runner.cache, self._buffers.runner.cache, strict=True):
            cache[..., : self._length, :] = source_cache[..., : self._length, :].index_select(0, rows)
        self._buffers.padding.copy_(source.padding[rows])

    def _acquire_buffers(self, row_count: int) -> None:
        self._buffers = self._model.acquire_buffers(row_count, self._slot_count)
        self._release_buffers = weakref.finalize(self, self._model.release_buffers, self._buffers)
