"""Tests of the whole-word search over subword and character models."""

import math
import random
from functools import cache

import numpy as np
import pytest
import torch

import nextword_bench as nb
from keystroke_simulation import simulate_keystrokes
from nextword_bench.data.segmentation import find_word_spans, is_word, normalize_word
from nextword_bench.models.loader import load_model
from nextword_bench.suggestion import best_first, subword
from nextword_bench.suggestion.factory import make_suggester
from nextword_bench.suggestion.subword_index import make_search_key
from nextword_bench.suggestion.tree_attention import TreeAttention, supports_tree_attention
from project_paths import STORED_DIRECTORY

LSTM_DIRECTORY = STORED_DIRECTORY / "lstm-1"
REPLACEMENT_CHARACTER = "\N{REPLACEMENT CHARACTER}"
# The LSTM compiles a numba kernel.
CHARACTER_LSTM = pytest.param("char", marks=pytest.mark.slow)


@pytest.fixture(scope="module")
def get_model(get_tiny_model):
    """Return a function that loads a stored LSTM by its kind, or a tiny transformer by its architecture."""

    @cache
    def load_named_model(name):
        directory = LSTM_DIRECTORY / name if (LSTM_DIRECTORY / name).exists() else get_tiny_model(name)
        return load_model(str(directory), "cpu", "float32")

    return load_named_model


@pytest.fixture
def input_positions(get_model):
    """Yield a list that collects the position ids of every forward pass of the tiny GPT-2."""
    positions = []
    hook = get_model("gpt2").module.register_forward_pre_hook(
        lambda module, args, keywords: positions.extend(keywords["position_ids"][0].tolist()),
        with_kwargs=True,
    )
    yield positions
    hook.remove()


def get_words(suggestions):
    return [suggestion.word for suggestion in suggestions]


def get_probabilities(suggestions):
    return [suggestion.probability for suggestion in suggestions]


@torch.inference_mode()
def search_exhaustively(model, context, leading_text, typed_text, min_logprob):
    """Return the words and probabilities of all token sequences above `min_logprob`, without any cache."""
    decode = model.tokenizer.decode
    token_texts = [decode([token], context) for token in range(model.info.vocabulary_size)]
    ends_word = np.array(
        [
            text[:1] != REPLACEMENT_CHARACTER and find_word_spans(f"a{text}a")[0] == (0, 1)
            for text in token_texts
        ]
    )
    required_key = make_search_key(leading_text + typed_text)
    probability_by_word, paths = {}, {(): 0.0}
    while paths:
        tokens = torch.tensor([[*context, *path] for path in paths])
        logits = model.create_state(torch.ones_like(tokens), 0).forward_tokens(tokens)[:, -1]
        next_paths = {}
        for (path, logprob), row in zip(paths.items(), logits.double().log_softmax(-1).numpy(), strict=True):
            text = decode(path, context)
            if make_search_key(text).startswith(required_key) and is_word(text[len(leading_text) :]):
                word = normalize_word(text[len(leading_text) :])
                probability = math.exp(logprob) * np.exp(row[ends_word]).sum()
                probability_by_word[word] = max(probability, probability_by_word.get(word, 0))
            for token in np.flatnonzero(logprob + row >= min_logprob).tolist():
                key = make_search_key(decode([*path, token], context).removesuffix(REPLACEMENT_CHARACTER))
                is_compatible = (key + required_key[len(key) :]).startswith(required_key)
                if is_compatible and is_word(key[len(leading_text) :] + "a"):
                    next_paths[*path, token] = logprob + row[token]
        paths = next_paths
    return sorted(probability_by_word.items(), key=lambda item: -item[1])


def assert_matches_exhaustive_search(model, suggester, context, leading_text, text, k):
    """Check the suggestions for `text`: the tokens `context`, then `leading_text`, then a partial word."""
    suggestions = suggester.suggest(text, k)
    assert len(suggestions) == k
    typed_text = text[text.rfind(" ") + 1 :]
    min_logprob = math.log(suggestions[-1].probability) - 0.01
    expected = dict(search_exhaustively(model, context, leading_text, typed_text, min_logprob)[:k])
    assert list(map(normalize_word, get_words(suggestions))) == list(expected)
    assert get_probabilities(suggestions) == pytest.approx(list(expected.values()), rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["gpt2", "llama", "mistral", "gpt_neox", "opt", "bloom", "mamba"])
def test_transformer_suggestions_match_exhaustive_search(get_model, architecture):
    model = get_model(architecture)
    suggester = make_suggester("cached", model)
    for context_text, typed_text, k in [
        ("", "", 3),
        ("the cat sat on the mat and", "", 5),
        ("the dog,", "t", 3),
    ]:
        context = [0, *model.tokenizer.encode(context_text)] if context_text else [0]
        leading_text = " " if context_text else ""
        text = context_text + leading_text + typed_text
        assert_matches_exhaustive_search(model, suggester, context, leading_text, text, k)


@pytest.mark.slow
def test_character_lstm_suggestions_match_exhaustive_search(get_model):
    model, rng = get_model("char"), random.Random(0)
    suggester = make_suggester("cached", model)
    for line in (LSTM_DIRECTORY / "text.txt").read_text(encoding="utf-8").splitlines():
        start, end = rng.choice(find_word_spans(line))
        text = line[: rng.randrange(start, end)]
        assert_matches_exhaustive_search(model, suggester, model.tokenizer.encode(line[:start]), "", text, 4)


def test_tree_attention_requires_full_attention(get_model):
    names = ["gpt2", "llama", "mistral", "bloom", "mamba"]
    assert [name for name in names if supports_tree_attention(get_model(name))] == ["gpt2", "llama"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "max_paths"), [("gpt2", 256), ("gpt2", 3), ("mistral", 8), ("char", 256), ("char", 2)]
)
def test_hits_match_keystroke_simulation(get_model, monkeypatch, name, max_paths):
    """A low `max_paths` truncates the searches, and both methods must then miss the same words."""
    monkeypatch.setattr(best_first, "MAX_PATHS_PER_WORD", max_paths)
    monkeypatch.setattr(subword, "_MAX_WORDS_PER_BATCH", 7)
    suggester, rng = make_suggester("cached", get_model(name)), random.Random(0)
    words = ["the", "cat", "at", "is", "It", "a", "don’t", "café", "on", "and", "Paris,", "(in", "x-y."]
    lines = ["...", " ".join(rng.choices(words, k=8))]
    for _ in range(2):  # lines built from suggestions, so that there are hits at every rank
        line = ""
        for _ in range(5):
            line += rng.choice(get_words(suggester.suggest(line, 5)) or words) + " "
        lines.append(line)
    expected = [simulate_keystrokes(suggester, line) for line in lines]
    assert suggester.compute_hits(lines) == expected
    typed_counts = {hit.typed_character_count for hits in expected for hit in hits}
    assert typed_counts > {0, None}  # immediate hits, misses, and hits after some characters


@pytest.mark.slow
def test_truncated_search_returns_prefix_of_full_result(get_model, monkeypatch):
    suggester = make_suggester("naive", get_model("char"))
    all_words = get_words(suggester.suggest("We met in ", 10))
    monkeypatch.setattr(best_first, "MAX_PATHS_PER_WORD", 2)
    words = get_words(suggester.suggest("We met in ", 10))
    assert 0 < len(words) < len(all_words)
    assert words == all_words[: len(words)]


@pytest.mark.parametrize("text", ["the ", "the c", "on the ma"])
def test_margin_drops_only_words_beyond_it(get_model, text):
    suggester = subword.SubwordSuggester(get_model("gpt2"))
    suggestions = suggester.suggest(text, 6)
    probabilities = get_probabilities(suggestions)
    margin = math.log(probabilities[0] / math.sqrt(probabilities[2] * probabilities[3]))
    suggester.clear_cache()
    assert get_words(suggester.suggest(text, 6, margin)) == get_words(suggestions[:3])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt2", "llama", "char"])
def test_cache_does_not_change_suggestions_under_random_edits(get_model, name):
    cached, naive = (make_suggester(decoder, get_model(name)) for decoder in ("cached", "naive"))
    rng, text = random.Random(1), ""
    for _ in range(20):
        extended_texts = [text + rng.choice(["the ", "t", ", ", " ", "cat "])] * 6
        text = rng.choice([*extended_texts, text[:-1], text[:-4], text[2:], text + "\n"])
        actual, expected = cached.suggest(text, 3), naive.suggest(text, 3)
        assert get_words(actual) == get_words(expected)
        assert get_probabilities(actual) == pytest.approx(get_probabilities(expected), rel=1e-3)


def test_context_is_encoded_once_until_cache_is_cleared(get_model, input_positions):
    suggester, text = make_suggester("cached", get_model("gpt2")), "the cat sat on the mat and"
    suggester.suggest(text + " ", 3)
    input_positions.clear()
    suggester.suggest(text + " ", 3)
    assert input_positions == []
    suggester.suggest(text + " then the dog ", 3)
    assert min(input_positions) > len(get_model("gpt2").tokenizer.encode(text))
    suggester.clear_cache()
    suggester.suggest(text + " then the dog ", 3)
    assert min(input_positions) == 0


def test_long_line_is_truncated_to_max_positions(get_model, input_positions):
    suggester, line = make_suggester("cached", get_model("gpt2")), "the cat sat on the mat, " * 2000
    assert len(suggester.suggest(line, 3)) == 3
    assert 48 <= max(input_positions) < get_model("gpt2").info.max_positions


def test_interrupted_search_leaves_cache_consistent(get_model):
    model = get_model("gpt2")
    suggester = make_suggester("cached", model)
    expected = suggester.suggest("the cat sat ", 3)
    suggester.suggest("the ", 3)

    def raise_interrupt(*_):
        raise KeyboardInterrupt

    second_layer = model.module.transformer.h[1]
    with second_layer.register_forward_pre_hook(raise_interrupt), pytest.raises(KeyboardInterrupt):
        suggester.suggest("the cat sat ", 3)
    assert get_words(suggester.suggest("the cat sat ", 3)) == get_words(expected)


@pytest.mark.parametrize("name", ["gpt2", CHARACTER_LSTM])
@pytest.mark.parametrize("text", ["\0", "a\udcff ", "<|endoftext|> ", "🙂", "the  ", "the\t", "the\r\n"])
def test_unusual_text_yields_only_words(get_model, name, text):
    words = get_words(make_suggester("cached", get_model(name)).suggest(text, 3))
    assert words
    assert all(map(is_word, words))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt2", "distilgpt2", "HuggingFaceTB/SmolLM2-135M"])
def test_real_model_suggests_multi_token_words(fetch_hub_model, name):
    model = load_model(fetch_hub_model(name), "cpu", "float32")
    suggester = make_suggester("cached", model)
    assert isinstance(suggester._evaluator, TreeAttention)
    assert len(model.tokenizer.encode(" Schwarzkopf")) > 1
    assert suggester.suggest("General Norman Schwarzk", 1)[0].word == "Schwarzkopf"
    context = [*model.tokenizer.encode(""), *model.tokenizer.encode("Thank you for your")]
    assert_matches_exhaustive_search(model, suggester, context, " ", "Thank you for your ", 3)
    assert suggester.compute_hits(["It’s a café"]) == [simulate_keystrokes(suggester, "It’s a café")]


@pytest.mark.slow
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_cuda_suggestions_match_cpu(get_tiny_model):
    for name in (get_tiny_model(), LSTM_DIRECTORY / "char"):
        expected, actual = (nb.load(name, device=device).suggest("the cat ") for device in ("cpu", "cuda"))
        assert get_words(actual) == get_words(expected)
