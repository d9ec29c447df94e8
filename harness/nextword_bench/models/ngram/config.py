"""The hyperparameters of an n-gram model."""

from dataclasses import dataclass

from nextword_bench.errors import UsageError, make_unknown_name_error

MAX_ORDER = 6
SMOOTHING_METHODS = ("kneser-ney", "counts")


@dataclass(frozen=True)
class NgramConfig:
    """The order, smoothing, pruning and vocabulary options. The field names are keys in the manifest."""

    order: int = 3
    smoothing: str = "kneser-ney"
    # N-grams with at most this count are pruned. There is one value per order, and the last one repeats.
    prune: tuple[int, ...] = (0,)
    keep_best: int | None = None  # the maximum number of words per context
    size_mb: float | None = None  # the maximum size of the trie and the vocabulary, enforced by pruning
    tokenizer: str = "words"
    min_count: int | None = None
    vocabulary_size: int | None = None

    def __post_init__(self) -> None:
        if not 1 <= self.order <= MAX_ORDER:
            raise UsageError(f"--order is {self.order}; give 1 to {MAX_ORDER}")
        if self.smoothing not in SMOOTHING_METHODS:
            raise make_unknown_name_error("smoothing", self.smoothing, SMOOTHING_METHODS)
        if self.keep_best is not None and self.keep_best < 1:
            raise UsageError(f"--keep-best is {self.keep_best}; give 1 or more")
        if len(self.prune) > self.order:
            raise UsageError(
                f"--prune has {len(self.prune)} counts for {self.order} orders; give one per order"
            )
        if self.prune[:1] != (0,):
            raise UsageError("--prune must start with 0 for unigrams, as in `0 1 1`; --min-count drops words")
        if list(self.prune) != sorted(self.prune):
            raise UsageError(
                "the counts of --prune must not decrease from one order to the next; try `0 1 2`"
            )
