"""The adapter from a custom module to the model protocol.

The module takes no attention mask, so only rows of equal length share a call, and padding never reaches it.
"""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from nextword_bench.models.custom.adapter import ModuleAdapter
from nextword_bench.models.custom.state_layout import StateLayout
from nextword_bench.models.protocol import DecodeState, ModelInfo, Tokenizer
from nextword_bench.models.uncached import UncachedState


@dataclass
class CustomModel:
    """A `Model` that runs a user's module. It passes the module its state only if `info.has_state`."""

    adapter: ModuleAdapter
    tokenizer: Tokenizer
    info: ModelInfo
    device: str

    @property
    def module(self) -> nn.Module:
        return self.adapter.module

    @property
    def state_layout(self) -> StateLayout | None:
        """The layout of the module's state, or None if this model recomputes every sequence."""
        return self.adapter.state_layout if self.info.has_state else None

    def make_variant(self, has_state: bool) -> Self:
        """Return a model with the same module that ignores its state, or that uses it if there is one."""
        has_state = has_state and self.adapter.state_layout is not None
        return replace(self, info=replace(self.info, has_state=has_state))

    def create_state(self, mask: Tensor, extra_capacity: int) -> DecodeState:
        if extra_capacity and not self.info.has_state:
            return UncachedState(self, mask)
        return CustomState(self.adapter, self.state_layout if extra_capacity else None, mask)


class _RowGroup(NamedTuple):
    """The rows of a batch that share a call of the module."""

    rows: list[int]  # their indices in the batch
    length: int  # of their prompts
    state: Any = None


class CustomState:
    """The module's state for each group of rows. Without a `layout`, it serves a single call."""

    def __init__(self, adapter: ModuleAdapter, layout: StateLayout | None, mask: Tensor) -> None:
        self._adapter, self._layout = adapter, layout
        self._lengths: list[int] = mask.sum(dim=1).tolist()
        self._groups: list[_RowGroup] = []

    def forward_tokens(self, tokens: Tensor, logits_to_keep: int = 1) -> Tensor:
        is_prefill = not self._groups
        groups = self._groups or self._group_prompts()
        group_logits = []
        for index, group in enumerate(groups):
            inputs = tokens if len(groups) == 1 else tokens[group.rows]
            if is_prefill:
                inputs = inputs[:, -group.length :]
            logits, state = self._adapter.forward_tokens(inputs, group.state, logits_to_keep)
            groups[index] = group._replace(state=state)
            group_logits.append(logits)
        if self._layout:
            self._groups = self._merge_groups(self._layout, groups) if is_prefill else groups

        kept_count = min(logits_to_keep, tokens.shape[1])
        if len(groups) == 1 and logits.shape[1] == kept_count:
            return logits
        batch_logits = logits.new_zeros(len(tokens), kept_count, logits.shape[2])  # 0 at the padding
        for group, logits in zip(groups, group_logits, strict=True):
            batch_logits[group.rows, -logits.shape[1] :] = logits
        return batch_logits

    def select_rows(self, rows: Tensor) -> None:
        layout = self._layout
        if layout is None:
            return
        old_rows: list[int] = rows.tolist()
        new_groups = []
        for group in self._groups:
            index_by_row = {row: index for index, row in enumerate(group.rows)}
            rows_by_key: defaultdict[Hashable, list[int]] = defaultdict(list)
            for new_row, old_row in enumerate(old_rows):
                if old_row in index_by_row:
                    rows_by_key[layout.get_batch_key(group.length, new_row)].append(new_row)
            for new_rows in rows_by_key.values():
                state = layout.select_rows(group.state, [index_by_row[old_rows[row]] for row in new_rows])
                new_groups.append(_RowGroup(new_rows, group.length, state))
        self._groups = new_groups

    def _group_prompts(self) -> list[_RowGroup]:
        rows_by_key: defaultdict[tuple[int, Hashable], list[int]] = defaultdict(list)
        for row, length in enumerate(self._lengths):
            rows_by_key[length, self._layout and self._layout.get_batch_key(length, row)].append(row)
        return [_RowGroup(rows, length) for (length, _), rows in rows_by_key.items()]

    @staticmethod
    def _merge_groups(layout: StateLayout, groups: list[_RowGroup]) -> list[_RowGroup]:
        """Join prompts of different lengths if the state allows it, so that a step takes a single call."""
        if len(groups) == 1 or layout.depends_on_length:
            return groups
        state = layout.concatenate_states([group.state for group in groups])
        order = torch.tensor([row for group in groups for row in group.rows]).argsort().tolist()
        return [_RowGroup(list(range(len(order))), 0, layout.select_rows(state, order))]
