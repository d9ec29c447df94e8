"""N-gram estimation, pruning, scoring and top-k search."""

import math
import random
from collections import defaultdict

import numpy as np
import pytest

from nextword_bench import UsageError
from nextword_bench.models.ngram import counting, kernels, smoothing
from nextword_bench.models.ngram.arpa import write_arpa
from nextword_bench.models.ngram.config import NgramConfig
from nextword_bench.models.ngram.token_hash_table import TokenHashTable
from nextword_bench.models.ngram.training import train_ngram_model
from nextword_bench.models.vocabulary import build_vocabulary
from nextword_bench.suggestion.factory import make_suggester
from ngram_reference import (
    ReferenceModel,
    compute_next_token_probabilities,
    fit_ngram_model,
    generate_random_lines,
    parse_arpa_entries,
)

ORDERS = range(1, 7)
LINES = generate_random_lines(0, 300)
BACKOFF_LINES = ["a b c", "a b c", "a b d", "x b e"]


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(
    "settings", [{}, {"smoothing": "counts"}, {"prune": (0, 1, 2)}, {"smoothing": "counts", "prune": (0, 1)}]
)
def test_probabilities_match_reference(order, settings):
    settings = settings | {"prune": settings.get("prune", (0,))[:order]}
    lines = generate_random_lines(order)
    model = fit_ngram_model(lines, order=order, **settings)
    reference = ReferenceModel(lines, order, **settings)
    for line in [*lines[:3], *generate_random_lines(99, 3), "a0 new b1", ""]:
        expected = {word: reference.compute_probability(line.split(), word) for word in reference.words}
        actual = compute_next_token_probabilities(model, line)
        assert actual == pytest.approx(expected | {"<s>": 0}, rel=1e-5, abs=1e-12)


@pytest.mark.parametrize("order", ORDERS)
def test_line_likelihoods_match_reference(order):
    train_lines = generate_random_lines(order)
    test_lines = [*generate_random_lines(order, 5), *generate_random_lines(50, 10, words=80), "new"]
    reference = ReferenceModel(train_lines, order)
    suggester = make_suggester("cached", fit_ngram_model(train_lines, order=order))
    likelihoods = suggester.compute_likelihoods(test_lines)
    for index, words in enumerate(map(str.split, test_lines)):
        probabilities = [
            reference.compute_probability(words[:position], word)
            for position, word in enumerate([*words, "</s>"])
        ]
        assert likelihoods.logprob[index] == pytest.approx(np.log(probabilities).sum(), rel=1e-5)
        assert likelihoods.token_counts[index] == len(words) + 1
        assert likelihoods.unknown_counts[index] == sum(word not in reference.words for word in words)


def test_line_score_is_independent_of_batch_position():
    lines = generate_random_lines(0, 2000)
    suggester = make_suggester("cached", fit_ngram_model(lines, order=5))
    batched = suggester.compute_likelihoods(lines)
    assert batched.token_counts.sum() > 2 * kernels._SCORING_BLOCK_TOKENS
    expected = [suggester.compute_likelihoods([line]).logprob[0] for line in lines]
    assert batched.logprob == pytest.approx(expected)


def test_block_sizes_do_not_change_model(monkeypatch):
    lines = generate_random_lines(1, 300)
    expected_trie = fit_ngram_model(lines, order=4).trie
    monkeypatch.setattr(counting, "_BLOCK_POSITIONS", 7)
    monkeypatch.setattr(smoothing, "_BLOCK_NGRAMS", 5)
    for actual, expected in zip(fit_ngram_model(lines, order=4).trie, expected_trie, strict=True):
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("copy_count", [1, 100])
def test_repetitive_text_uses_fallback_discounts(copy_count):
    lines = ["a b c"] * copy_count
    result = train_ngram_model(lines, NgramConfig())
    assert result.fallback_orders == [1, 2, 3]
    assert set(result.discounts) == {(0.5, 1, 1.5)}
    model = fit_ngram_model(lines)
    for context in ["", "a", "a b", "b c", "c a", "z z"]:
        probabilities = compute_next_token_probabilities(model, context)
        assert probabilities.pop("<s>") < 1e-90
        assert min(probabilities.values()) > 1e-6
        assert sum(probabilities.values()) == pytest.approx(1)


def test_unknown_words_score_finitely_and_begin_is_not_counted():
    likelihoods = make_suggester("cached", fit_ngram_model(["a b", "a c"])).compute_likelihoods(["z z b"])
    assert math.isfinite(likelihoods.logprob[0])
    assert (likelihoods.token_counts[0], likelihoods.unknown_counts[0]) == (4, 2)


def test_kneser_ney_ranks_unigrams_by_continuation_count():
    lines = ["a varied", "b varied", "c varied", *["san francisco"] * 10]
    smoothed = compute_next_token_probabilities(fit_ngram_model(lines), "z")
    unsmoothed = compute_next_token_probabilities(fit_ngram_model(lines, smoothing="counts"), "z")
    assert smoothed["varied"] > smoothed["francisco"]
    assert unsmoothed["varied"] < unsmoothed["francisco"]


@pytest.mark.parametrize(("context", "expected"), [("a b", 2 / 3), ("z b", 2 / 4), ("z z", 2 / 16)])
def test_unsmoothed_counts_back_off_to_shorter_contexts(context, expected):
    model = fit_ngram_model(BACKOFF_LINES, smoothing="counts")
    assert compute_next_token_probabilities(model, context)["c"] == pytest.approx(expected)


def test_unsmoothed_counts_fill_suggestions_with_zero_probability_words():
    suggester = make_suggester("cached", fit_ngram_model(BACKOFF_LINES, smoothing="counts"))
    words, probabilities = zip(*suggester.suggest("a b ", 4), strict=True)
    assert words == ("c", "d", "e", "b")
    assert probabilities[2:] == (0, 0)
    assert suggester.compute_likelihoods(["a b e"]).logprob[0] == -math.inf


@pytest.mark.parametrize("k", [1, 3])
def test_keep_best_retains_top_k_words_per_context(k, tmp_path):
    def read_trigram_logprobs(model):
        write_arpa(tmp_path / "model.arpa", model.trie, model.tokenizer)
        logprobs_by_context = defaultdict(dict)
        for ngram, (logprob, _) in parse_arpa_entries((tmp_path / "model.arpa").read_text()).items():
            *context, word = ngram.split()
            if len(context) == 2 and word != "</s>":
                logprobs_by_context[tuple(context)][word] = logprob
        return logprobs_by_context

    lines = generate_random_lines(2, 400)
    unpruned = read_trigram_logprobs(fit_ngram_model(lines))
    pruned = read_trigram_logprobs(fit_ngram_model(lines, keep_best=k))
    assert max(map(len, unpruned.values())) > k
    for context, logprobs in unpruned.items():
        assert sorted(logprobs[word] for word in pruned[context]) == sorted(logprobs.values())[-k:]


@pytest.mark.parametrize("settings", [{"keep_best": 1}, {"keep_best": 2, "prune": (0, 0, 1)}])
def test_keep_best_distributions_sum_to_one(settings):
    lines = generate_random_lines(3)
    model = fit_ngram_model(lines, order=4, **settings)
    totals = [sum(compute_next_token_probabilities(model, line).values()) for line in lines[:30]]
    assert totals == pytest.approx([1] * 30)


@pytest.mark.parametrize("settings", [{"order": 2}, {"order": 5}, {"order": 4, "keep_best": 3}])
@pytest.mark.parametrize("size_fraction", [0.35, 0.6, 0.95, 2])
def test_size_limit_is_filled_within_one_ngram(settings, size_fraction):
    unpruned = train_ngram_model(LINES, NgramConfig(**settings))
    max_bytes = size_fraction * unpruned.trie.size_bytes
    size_mb = (max_bytes + unpruned.tokenizer.size_bytes) / 1e6
    pruned = train_ngram_model(LINES, NgramConfig(**settings, size_mb=size_mb))
    assert min(max_bytes, unpruned.trie.size_bytes) - 19 < pruned.trie.size_bytes <= max_bytes + 1e-6
    histories = np.lib.stride_tricks.sliding_window_view(pruned.tokenizer.encode_lines(LINES), 4).copy()
    rows = np.empty((len(histories), len(pruned.tokenizer)))
    kernels.fill_logprob_rows(pruned.trie, histories, rows)
    assert np.exp(rows).sum(axis=1) == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize("prune", [(0, 1), (0, 0, 1), (0, 1, 2)])
def test_size_limit_reproduces_count_pruned_model(prune):
    count_pruned = train_ngram_model(LINES, NgramConfig(order=4, prune=prune))
    size_mb = (count_pruned.trie.size_bytes + count_pruned.tokenizer.size_bytes + 1) / 1e6
    size_pruned = train_ngram_model(LINES, NgramConfig(order=4, size_mb=size_mb))
    assert size_pruned.trie.logprobs.tolist() == count_pruned.trie.logprobs.tolist()


@pytest.mark.parametrize(
    "settings",
    [{"order": 1}, {"order": 2}, {"order": 5}, {"prune": (0, 1)}, {"keep_best": 2}, {"smoothing": "counts"}],
)
def test_top_k_search_matches_full_sort(settings):
    lines = generate_random_lines(4, 1500, words=900)
    model, rng = fit_ngram_model(lines, **settings), random.Random(0)
    suggester = make_suggester("cached", model)
    words = model.tokenizer.tokens[model.tokenizer.first_word_id :]
    assert len(words) > 300
    for line in [*lines[:20], *generate_random_lines(5, 20)]:
        prefix, k = rng.choice(["", "", "a", "b1"]), rng.choice([1, 3, 10, 300])
        probabilities = compute_next_token_probabilities(model, line)
        completions = [word for word in words if word.startswith(prefix)]
        expected_words = sorted(completions, key=lambda word: -probabilities[word])[:k]
        suggestions = suggester.suggest(f"{line} {prefix}", k)
        assert [suggestion.word for suggestion in suggestions] == expected_words
        expected_probabilities = [probabilities[word] for word in expected_words]
        assert [suggestion.probability for suggestion in suggestions] == pytest.approx(expected_probabilities)


@pytest.mark.slow
def test_token_ids_above_16_bits_are_not_truncated():
    lines = [f"w{index:05} w{index + 1:05}" for index in range(70_000)]
    model = fit_ngram_model(lines, order=2, tokenizer="whitespace")
    probabilities = compute_next_token_probabilities(model, "w69000")
    assert max(probabilities.keys() - {"</s>"}, key=probabilities.get) == "w69001"


def test_token_hash_table_matches_vocabulary():
    rng = random.Random(0)
    fragments = ["a", "b", "ab", "é", "語", "<s>", "<unk>", "\xa0", "\ud800", *" \t\0\f\r\n  "]
    lines = ["".join(rng.choices(fragments, k=rng.randint(0, 12))) for _ in range(600)]
    vocabulary, _ = build_vocabulary("whitespace", lines[:300])
    hash_table = TokenHashTable(vocabulary)
    for batch in (lines, [""], ["a"], ["a b a b"], []):
        assert hash_table.encode_lines(batch).tolist() == vocabulary.encode_lines(batch).tolist()


@pytest.mark.parametrize(
    ("settings", "expected_message"),
    [
        ({"order": 0}, "--order"),
        ({"order": 7}, "--order"),
        ({"keep_best": 0}, "--keep-best"),
        ({"prune": (1,)}, "--min-count"),
        ({"prune": (0, 2, 1)}, "must not decrease"),
        ({"prune": (0, 1, 1, 1)}, "4 counts for 3 orders"),
        ({"smoothing": "kneser"}, "kneser-ney"),
    ],
)
def test_invalid_config_is_rejected(settings, expected_message):
    with pytest.raises(UsageError, match=expected_message):
        NgramConfig(**settings)
