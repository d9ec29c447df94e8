"""Grouping and interleaving that preserve the order of the input."""

from collections.abc import Callable, Hashable, Iterable


def group_by[T](items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    """Group `items` by `key`, with the groups in order of first appearance."""
    items_by_key: dict[Hashable, list[T]] = {}
    for item in items:
        items_by_key.setdefault(key(item), []).append(item)
    return list(items_by_key.values())


def interleave_by[T](items: Iterable[T], key: Callable[[T], Hashable]) -> list[T]:
    """Reorder `items` round-robin: the first item of every `key`, then every second item, and so on."""
    indexed_items = [pair for group in group_by(items, key) for pair in enumerate(group)]
    return [item for _, item in sorted(indexed_items, key=lambda pair: pair[0])]
