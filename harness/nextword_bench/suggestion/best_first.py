"""Best-first search for words, over the token sequences that encode them.

A cost is a negative log-probability. A word costs at least as much as every path that leads to it, so a
search that has expanded all paths up to some cost has found all words up to that cost.

A search is a generator. It yields the nodes to evaluate, so that many searches can share a forward pass.
"""

import heapq
import math
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nextword_bench.suggestion.protocol import SUGGESTION_COUNT, SuggestionHit
from nextword_bench.suggestion.subword_index import (
    SubwordIndex,
    TokenIds,
    WordPrefix,
    is_compatible_prefix,
    make_search_key,
    parse_word_prefix,
)
from nextword_bench.suggestion.token_trie import Node, TokenTrie

# A word is suggested only if at most this many paths per requested word are as likely as it is. That bounds
# the work under a flat distribution, where the result is then shorter but still correct.
MAX_PATHS_PER_WORD = 256
# These are evaluated with the k best paths, because a pass over a few tokens costs about as much as one.
_EXTRA_PATHS_PER_PASS = 5
_FIRST_SORTED_COUNT = 64  # of the children of a path
_EMPTY_PREFIX = WordPrefix("", "", b"", is_word=False)

type SearchTask[Result] = Generator[list[Node], None, Result]
type _Children = Iterator[tuple[float, int]]  # costs and tokens, in ascending order of cost


@dataclass(frozen=True)
class WordStart:
    """The root of a search: a position at which a word starts."""

    trie: TokenTrie
    index: SubwordIndex
    node: Node  # the last token of the context
    leading_bytes: bytes  # the end of the context that belongs to the word's first token, usually a space
    max_tokens: int  # per word


class ScoredWord(NamedTuple):
    """A complete word. Instances sort like suggestions: by cost, and then by key."""

    cost: float
    key: str
    text: str


class _Path(NamedTuple):
    """A token sequence that starts at the root of a search."""

    cost: float
    node: Node
    decoded_bytes: bytes  # including `WordStart.leading_bytes`
    prefix: WordPrefix


def search_best_words(
    start: WordStart, typed_text: str, k: int, margin: float = math.inf, batch_size: int | None = None
) -> SearchTask[list[ScoredWord]]:
    """Find the `k` most likely words that start with `typed_text` and are within `margin` of the best.

    `batch_size` is the number of paths in the first passes. It affects only the speed.
    """
    search = _Search(start, make_search_key(typed_text), k, margin=margin)
    yield from search.run(batch_size or k + _EXTRA_PATHS_PER_PASS)
    return search.get_ranked_words()


def search_suggestion_hit(start: WordStart, word: str) -> SearchTask[SuggestionHit]:
    """Find the first keystroke at which `search_best_words` returns `word`, without a full search at each.

    Only words that outrank `word` matter, and a word that does so at one keystroke does so at all earlier
    ones. So this works backwards from the last character, and stops once such words fill the suggestions.
    """
    exact_search = _Search(start, make_search_key(word), 1, allows_longer=False)
    yield from exact_search.run(SUGGESTION_COUNT)
    matches = exact_search.get_ranked_words()
    if not matches:
        return SuggestionHit(None, None)
    better_words: list[ScoredWord] = []
    for typed_count in reversed(range(len(word))):
        typed_key = make_search_key(word[:typed_count])
        search = _Search(start, typed_key, SUGGESTION_COUNT, target=matches[0], known_words=better_words)
        yield from search.run(SUGGESTION_COUNT - len(search.words))
        if search.is_target_excluded():
            return SuggestionHit(None, typed_count + 1 if typed_count + 1 < len(word) else None)
        better_words = list(search.words.values())
    return SuggestionHit(len(better_words), 0)


def run_searches[Result](trie: TokenTrie, searches: Iterable[SearchTask[Result]]) -> list[Result]:
    """Run `searches` in lockstep, evaluating the nodes of each round together, and return their results."""
    active_searches = dict(enumerate(searches))
    results: dict[int, Result] = {}
    while active_searches:
        requested_nodes: list[Node] = []
        for index, search in list(active_searches.items()):
            try:
                requested_nodes += next(search)
            except StopIteration as stop:
                results[index] = stop.value
                del active_searches[index]
        trie.evaluate_nodes(requested_nodes)
    return [results[index] for index in range(len(results))]


def _iterate_children(costs: NDArray[np.float64], tokens: TokenIds) -> _Children:
    """Yield `costs` and `tokens` by ascending cost. Few are needed, so they are sorted lazily."""
    if len(costs) > _FIRST_SORTED_COUNT:
        is_first = costs <= np.partition(costs, _FIRST_SORTED_COUNT)[_FIRST_SORTED_COUNT]
        groups = [is_first, ~is_first]
    else:
        groups = [np.ones(len(costs), bool)]
    for is_member in groups:
        (indices,) = is_member.nonzero()
        order = indices[costs[indices].argsort()]
        yield from zip(map(float, costs[order]), map(int, tokens[order]), strict=True)


class _Search:
    """A search for the `k` best words whose key equals `typed_key` or, if `allows_longer`, starts with it.

    With a `target`, it stops at any `k` words that outrank that word, counting `known_words`.
    """

    def __init__(
        self,
        start: WordStart,
        typed_key: str,
        k: int,
        allows_longer: bool = True,
        target: ScoredWord | None = None,
        known_words: Iterable[ScoredWord] = (),
        margin: float = math.inf,
    ) -> None:
        self._start = start
        self._typed_key = typed_key
        self._k = k
        self._allows_longer = allows_longer
        self._target = target
        self._margin = margin
        self.words = {word.key: word for word in known_words}
        self._max_cost = target.cost if target else math.inf  # a word that costs more cannot be in the result
        self._max_paths = MAX_PATHS_PER_WORD * max(k, SUGGESTION_COUNT)
        self._lowest_costs: list[float] = []  # a max-heap of the `_max_paths` + 1 lowest expanded path costs
        self._cutoff_cost = math.inf  # the highest of those, once the heap is full
        # For each expanded path: its best remaining child's cost, a tie-breaker, the child's token, the
        # path, and its other children.
        self._frontier: list[tuple[float, int, int, _Path, _Children]] = []
        self._tie_breakers = count()

    def run(self, batch_size: int) -> SearchTask[None]:
        """Run the search. It evaluates `batch_size` paths at a time at first, and more as it goes on."""
        paths = [_Path(0.0, self._start.node, b"", _EMPTY_PREFIX)]
        evaluated_count = 0
        while paths:
            pending_nodes = [path.node for path in paths if path.node.logprobs is None]
            if pending_nodes:
                evaluated_count += len(pending_nodes)
                yield pending_nodes
            for path in paths:
                self._expand_path(path)
            paths = self._pop_pending_paths(max(batch_size, evaluated_count // 2))

    def get_ranked_words(self) -> list[ScoredWord]:
        """Return up to `k` words, best first."""
        best_words = sorted(word for word in self.words.values() if word.cost < self._cutoff_cost)[: self._k]
        return [word for word in best_words if word.cost <= self._max_cost]

    def is_target_excluded(self) -> bool:
        """Return whether `target` is known not to be among the suggestions."""
        if self._target is None:
            return False
        return len(self.words) >= self._k or self._cutoff_cost <= self._max_cost

    def _can_affect_result(self, cost: float) -> bool:
        return cost <= self._max_cost and cost < self._cutoff_cost and not self.is_target_excluded()

    def _pop_pending_paths(self, max_count: int) -> list[_Path]:
        """Pop the best paths that are not evaluated yet, and expand the evaluated ones that precede them."""
        paths: list[_Path] = []
        while self._frontier and len(paths) < max_count and self._can_affect_result(self._frontier[0][0]):
            cost, _, token, parent, siblings = heapq.heappop(self._frontier)
            self._push_next_child(parent, siblings)
            decoded_bytes = parent.decoded_bytes + self._start.index.token_bytes[token]
            prefix = self._match_prefix(decoded_bytes)
            if prefix is None:
                continue
            path = _Path(cost, self._start.trie.insert_child(parent.node, token), decoded_bytes, prefix)
            if path.node.logprobs is None:
                paths.append(path)
            else:
                self._expand_path(path)
        return [path for path in paths if self._can_affect_result(path.cost)]

    def _match_prefix(self, decoded_bytes: bytes) -> WordPrefix | None:
        """Return the word prefix in `decoded_bytes`, or None if it cannot lead to a matching word."""
        leading_bytes = self._start.leading_bytes
        if not decoded_bytes.startswith(leading_bytes):
            return _EMPTY_PREFIX if leading_bytes.startswith(decoded_bytes) else None
        prefix = parse_word_prefix(decoded_bytes[len(leading_bytes) :])
        if prefix is None or not is_compatible_prefix(prefix, self._typed_key):
            return None
        if self._allows_longer or len(prefix.key) + bool(prefix.pending_bytes) <= len(self._typed_key):
            return prefix
        return None

    def _expand_path(self, path: _Path) -> None:
        """Record the word that the evaluated `path` completes, if any, and queue its children."""
        self._update_cutoff(path.cost)
        if path.prefix.is_word and len(path.prefix.key) >= len(self._typed_key):
            word_cost = path.cost - path.node.end_logprob
            self._record_word(ScoredWord(word_cost, path.prefix.key, path.prefix.text))
        if path.node.position - self._start.node.position >= self._start.max_tokens:
            return
        assert path.node.logprobs is not None
        tokens = self._find_next_tokens(path)
        costs = path.cost - path.node.logprobs[tokens].astype(np.float64)
        (indices,) = (costs <= self._max_cost).nonzero()
        self._push_next_child(path, _iterate_children(costs[indices], tokens[indices]))

    def _update_cutoff(self, path_cost: float) -> None:
        heapq.heappush_max(self._lowest_costs, path_cost)
        if len(self._lowest_costs) > self._max_paths + 1:
            heapq.heappop_max(self._lowest_costs)
        if len(self._lowest_costs) > self._max_paths:
            self._cutoff_cost = self._lowest_costs[0]

    def _find_next_tokens(self, path: _Path) -> TokenIds:
        if path.prefix.pending_bytes:
            return self._start.index.fragment_tokens
        leading_text = self._start.leading_bytes[len(path.decoded_bytes) :].decode(errors="ignore")
        remaining_key = make_search_key(leading_text) + self._typed_key[len(path.prefix.key) :]
        return self._start.index.find_candidates(remaining_key, self._allows_longer)

    def _push_next_child(self, parent: _Path, children: _Children) -> None:
        child = next(children, None)
        if child is not None:
            cost, token = child
            heapq.heappush(self._frontier, (cost, next(self._tie_breakers), token, parent, children))

    def _record_word(self, word: ScoredWord) -> None:
        """Add `word` to `words`. Of all its capitalizations and tokenizations, the most likely is kept."""
        if word.cost > self._max_cost:
            return
        if self._target and (word.cost, word.key) >= (self._target.cost, self._target.key):
            return
        self.words[word.key] = min(word, self.words.get(word.key, word))
        self._max_cost = min(self._max_cost, word.cost + self._margin)
        if self._target is None and len(self.words) >= self._k:
            self._max_cost = min(self._max_cost, heapq.nsmallest(self._k, self.words.values())[-1].cost)
