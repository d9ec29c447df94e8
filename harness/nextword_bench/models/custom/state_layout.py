"""Batch operations on the state of a custom module, which has tensors in any nesting."""

import copy
import dataclasses
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class StateLayout:
    """Where the rows of a batch are in a module's state.

    Attributes:
        batch_dimensions: For each leaf of the state, its batch dimension, or None if all rows share the leaf.
            The attribute is None if the rows cannot be identified. Each row then has a state of its own.
        depends_on_length: The shapes or the shared leaves change with the number of tokens, as in a KV cache.
    """

    batch_dimensions: tuple[int | None, ...] | None
    depends_on_length: bool = True

    @classmethod
    def infer(cls, compute_state: Callable[[int, int], Any], max_length: int) -> Self:
        """Compare the states that `compute_state(row_count, length)` returns for three input shapes."""
        shapes = (2, max_length), (3, max_length), (2, 1)
        two_rows, three_rows, shorter = (list(_iter_leaves(compute_state(*shape))) for shape in shapes)
        if not len(two_rows) == len(three_rows) == len(shorter):
            return cls(None)
        dimensions: list[int | None] = []
        depends_on_length = False
        for leaf, taller_leaf, shorter_leaf in zip(two_rows, three_rows, shorter, strict=True):
            dimension = _find_batch_dimension(leaf, taller_leaf)
            if dimension is not None:
                depends_on_length |= not isinstance(shorter_leaf, Tensor) or leaf.shape != shorter_leaf.shape
            elif _are_equal(leaf, taller_leaf):
                depends_on_length |= not _are_equal(leaf, shorter_leaf)
            else:
                return cls(None)
            dimensions.append(dimension)
        return cls(tuple(dimensions), depends_on_length)

    def get_batch_key(self, length: int, row: Hashable) -> Hashable:
        """Return a key that is equal for rows whose states can be concatenated. `row` has `length` tokens."""
        if self.batch_dimensions is None:
            return row
        return length if self.depends_on_length else None

    def select_rows(self, state: Any, indices: Sequence[int]) -> Any:
        """Return a copy of `state` that has the rows at `indices`."""

        def select(dimension: int, tensors: Sequence[Tensor]) -> Tensor:
            return tensors[0].index_select(dimension, torch.tensor(indices, device=tensors[0].device))

        return self._map_batched_tensors(select, [state])

    def concatenate_states(self, states: Sequence[Any]) -> Any:
        """Return a copy that has the rows of all `states`, which must have one batch key."""
        return self._map_batched_tensors(lambda dimension, tensors: torch.cat(tensors, dimension), states)

    def _map_batched_tensors(
        self, function: Callable[[int, list[Tensor]], Tensor], states: Sequence[Any]
    ) -> Any:
        """Shared leaves are copied too, because a module may update its state in place."""
        if self.batch_dimensions is None:
            (state,) = states
            return copy.deepcopy(state)
        leaves = [
            _copy_leaf(variants[0]) if dimension is None else function(dimension, variants)
            for dimension, *variants in zip(self.batch_dimensions, *map(_iter_leaves, states), strict=True)
        ]
        return _replace_leaves(states[0], iter(leaves))


def count_state_bytes(state: Any) -> int:
    return sum(leaf.nbytes for leaf in _iter_leaves(state) if isinstance(leaf, Tensor))


def _find_batch_dimension(two_rows: Any, three_rows: Any) -> int | None:
    """Return the dimension that has the number of rows as its size, if no other one differs."""
    if isinstance(two_rows, Tensor) and isinstance(three_rows, Tensor):
        for dimension, size in enumerate(two_rows.shape):
            expected_shape = (*two_rows.shape[:dimension], 3, *two_rows.shape[dimension + 1 :])
            if size == 2 and three_rows.shape == expected_shape:
                return dimension
    return None


def _are_equal(first: Any, second: Any) -> bool:
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return first.equal(second)
    return first is second or (type(first) is type(second) and (first == second) is True)


def _copy_leaf(leaf: Any) -> Any:
    return leaf.clone() if isinstance(leaf, Tensor) else leaf


def _get_children(value: Any) -> Mapping[Any, Any] | None:
    """Return the items or attributes of a container by key, or None if `value` is a leaf."""
    if isinstance(value, Tensor | nn.Module) or callable(value):
        return None
    if isinstance(value, dict):
        return value
    if isinstance(value, tuple | list):
        return dict(enumerate(value))
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return getattr(value, "__dict__", None)


def _iter_leaves(value: Any) -> Iterator[Any]:
    children = _get_children(value)
    if children is None:
        yield value
    else:
        for child in children.values():
            yield from _iter_leaves(child)


def _replace_leaves(value: Any, leaves: Iterator[Any]) -> Any:
    """Return a copy of `value` that has the next items of `leaves`, in the order of `_iter_leaves`."""
    children = _get_children(value)
    if children is None:
        return next(leaves)
    new_children = {key: _replace_leaves(child, leaves) for key, child in children.items()}
    if isinstance(value, tuple):  # a named tuple's own constructor takes separate arguments
        return tuple.__new__(type(value), new_children.values())
    result = copy.copy(value)
    for key, child in new_children.items():
        if isinstance(result, dict | list):
            result[key] = child
        else:
            object.__setattr__(result, key, child)  # a frozen dataclass rejects `setattr`
    return result
