"""Training an n-gram model: tokenization, counting, pruning and smoothing."""

import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from nextword_bench.data.corpus import Corpus
from nextword_bench.errors import UsageError
from nextword_bench.models import storage
from nextword_bench.models.ngram import pruning, smoothing
from nextword_bench.models.ngram.config import NgramConfig
from nextword_bench.models.ngram.counting import MAX_TOKENS, count_ngrams
from nextword_bench.models.ngram.trie import NgramArrays, NgramTrie, build_trie, compute_trie_bytes
from nextword_bench.models.tokenization import TrainedTokenizer, build_tokenizer
from nextword_bench.models.vocabulary import TokenStream, Vocabulary


@dataclass(frozen=True)
class TrainingResult:
    """A trained n-gram model that is not saved yet."""

    config: NgramConfig
    tokenizer: TrainedTokenizer
    trie: NgramTrie
    discounts: list[tuple[float, ...]]  # by order
    fallback_orders: list[int]  # the orders whose discounts could not be estimated
    train_s: float

    def save_model(self, output_directory: Path, corpus: Corpus) -> None:
        """Write the model to `output_directory`, with a record of `corpus`, on which it was trained."""
        estimates = {"discounts": self.discounts, "fallback_orders": self.fallback_orders}
        storage.save_model(
            output_directory,
            kind="ngram",
            settings=asdict(self.config) | estimates,
            tokenizer=self.tokenizer,
            arrays=self.trie.get_stored_arrays(),
            corpus=corpus,
            train_s=self.train_s,
        )


def train_ngram_model(passages: Sequence[str], config: NgramConfig) -> TrainingResult:
    start_time = time.perf_counter()
    tokenizer, stream = build_tokenizer(config.tokenizer, passages, config.min_count, config.vocabulary_size)
    if len(stream) > MAX_TOKENS:
        raise UsageError(f"{len(stream):,} tokens exceed the limit of {MAX_TOKENS:,}; lower --sample")
    orders, discounts, fallback_orders = _estimate_probabilities(stream, tokenizer, config)
    trie = build_trie(orders)
    return TrainingResult(
        config, tokenizer, trie, discounts, fallback_orders, time.perf_counter() - start_time
    )


def _estimate_probabilities(
    stream: TokenStream, tokenizer: TrainedTokenizer, config: NgramConfig
) -> tuple[list[NgramArrays], list[tuple[float, ...]], list[int]]:
    """Return the smoothed n-grams and the discounts of each order, and the orders with fallback discounts."""
    orders = count_ngrams(stream, len(tokenizer), config.order)
    if config.smoothing == "counts":
        discounted_counts = smoothing.get_raw_counts(orders)
    else:
        discounted_counts = smoothing.compute_kneser_ney_counts(orders)
    keep_masks = pruning.prune_by_count(orders, config.prune)
    if config.keep_best is not None:
        unpruned = smoothing.interpolate_orders(
            orders, discounted_counts, pruning.prune_by_count(orders, [0])
        )
        first_word_id = 0
        if isinstance(tokenizer, Vocabulary) and tokenizer.has_word_tokens:
            first_word_id = tokenizer.first_word_id
        keep_masks = pruning.prune_to_top_k(orders, unpruned, keep_masks, config.keep_best, first_word_id)
    if config.size_mb is not None:
        max_bytes = _compute_max_trie_bytes(config.size_mb, config.order, tokenizer)
        keep_masks = pruning.prune_to_size(orders, keep_masks, max_bytes)
    return (
        smoothing.interpolate_orders(orders, discounted_counts, keep_masks),
        [discounted.discounts for discounted in discounted_counts],
        [order for order, discounted in enumerate(discounted_counts, 1) if discounted.uses_fallback],
    )


def _compute_max_trie_bytes(size_mb: float, order: int, tokenizer: TrainedTokenizer) -> float:
    """Return the bytes of `size_mb` that remain for the trie. Raise UsageError if the unigrams do not fit."""
    min_bytes = compute_trie_bytes([len(tokenizer), *[0] * (order - 1)]) + tokenizer.size_bytes
    if min_bytes > size_mb * 1e6:
        raise UsageError(
            f"the {len(tokenizer):,} unigrams alone take {min_bytes / 1e6:.3g} MB; "
            f"raise --size from {size_mb:g}, or lower --vocabulary-size"
        )
    return size_mb * 1e6 - tokenizer.size_bytes
