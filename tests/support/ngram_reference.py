"""A dictionary-based reference implementation of n-gram models, and helpers for the n-gram tests."""

import random
from collections import Counter, defaultdict

import numpy as np

from nextword_bench.models.ngram.config import NgramConfig
from nextword_bench.models.ngram.kernels import fill_logprob_rows
from nextword_bench.models.ngram.model import NgramModel
from nextword_bench.models.ngram.training import train_ngram_model
from nextword_bench.models.protocol import ModelInfo


def fit_ngram_model(lines, **settings):
    """Train an in-memory model on `lines`. `settings` are fields of `NgramConfig`."""
    result = train_ngram_model(lines, NgramConfig(**settings))
    return NgramModel(result.trie, result.tokenizer, ModelInfo(0, len(result.tokenizer), ""))


def compute_next_token_probabilities(model, context):
    """Return the probability of each token after the text `context`, by token."""
    rows = np.empty((1, len(model.tokenizer)))
    fill_logprob_rows(model.trie, np.array([model.tokenizer.encode(context)], np.int32), rows)
    return dict(zip(model.tokenizer.tokens, np.exp(rows[0]), strict=True))


def generate_random_lines(seed, count=120, words=40):
    """Return `count` lines, sampled from a Zipf distribution over `words` distinct words."""
    rng = random.Random(seed)
    vocabulary = [f"{'abc'[rank % 3]}{rank}" for rank in range(words)]
    weights = [1 / (rank + 1) ** 1.4 for rank in range(words)]
    return [" ".join(rng.choices(vocabulary, weights, k=rng.randint(1, 9))) for _ in range(count)]


def parse_arpa_entries(text):
    """Return the log-probability and back-off weight of each n-gram in the ARPA `text`."""
    entries = {}
    for line in text.split("\n"):
        if "\t" in line:
            logprob, ngram, *backoff = line.split("\t")
            entries[ngram] = (float(logprob), float(backoff[0]) if backoff else 0.0)
    return entries


class ReferenceModel:
    """An n-gram model that evaluates the smoothing formula directly on dictionaries of counts."""

    def __init__(self, lines, order, smoothing="kneser-ney", prune=(0,)):
        self.order, self.prune = order, prune
        self.raw_counts = Counter()
        for line in lines:
            tokens = ("<s>", *line.split(), "</s>")
            for n in range(1, order + 1):
                self.raw_counts.update(tokens[i : i + n] for i in range(len(tokens) - n + 1))
        del self.raw_counts["<s>",]
        self.words = {"<unk>", *(ngram[-1] for ngram in self.raw_counts)}
        is_smoothed = smoothing == "kneser-ney"
        continuation_counts = Counter(ngram[1:] for ngram in self.raw_counts)
        self.counts_by_context = defaultdict(dict)
        for ngram, count in self.raw_counts.items():
            is_adjusted = is_smoothed and len(ngram) < order and ngram[0] != "<s>"
            self.counts_by_context[ngram[:-1]][ngram[-1]] = (
                continuation_counts[ngram] if is_adjusted else count
            )
        self.discounts = [self._estimate_discounts(n) if is_smoothed else (0, 0, 0) for n in range(order)]

    def _estimate_discounts(self, context_length):
        count_of_counts = Counter()
        for context, counts in self.counts_by_context.items():
            if len(context) == context_length:
                count_of_counts.update(counts.values())
        if count_of_counts[1] and count_of_counts[2] and count_of_counts[3]:
            y = count_of_counts[1] / (count_of_counts[1] + 2 * count_of_counts[2])
            discounts = [k - (k + 1) * y * count_of_counts[k + 1] / count_of_counts[k] for k in (1, 2, 3)]
            if min(discounts) > 0:
                return discounts
        return 0.5, 1, 1.5

    def compute_probability(self, history, word):
        """Return the probability of `word` after `history`, the list of preceding words in its line."""
        longest_context = ("<s>", *history)[max(len(history) + 2 - self.order, 0) :]
        probability = 1 / len(self.words)
        for length in range(len(longest_context) + 1):
            context = longest_context[len(longest_context) - length :]
            counts = self.counts_by_context.get(context)
            if counts:
                threshold = self.prune[min(length, len(self.prune) - 1)]
                total = sum(counts.values())
                discounted = {
                    next_word: (count - self.discounts[length][min(count, 3) - 1]) / total
                    for next_word, count in counts.items()
                    if self.raw_counts[*context, next_word] > threshold
                }
                probability = discounted.get(word, 0) + (1 - sum(discounted.values())) * probability
        return probability
