"""Tests of word suggestion and perplexity under `fast`, against the transformers module."""

import random
from functools import cache

import numpy as np
import pytest

import nextword_bench as nb
from nextword_bench.errors import UnsupportedError
from nextword_bench.models.loader import load_model
from nextword_bench.playground import model_service
from nextword_bench.runtime import cpu_tree
from nextword_bench.runtime.cpu_model import PackedModel, PackedState
from nextword_bench.runtime.cpu_tree import PackedTreeState
from nextword_bench.suggestion.factory import load_packed_model, make_suggester
from nextword_bench.suggestion.packed import make_packed_suggester
from tiny_models import POSITIONS

pytestmark = pytest.mark.slow
LINES = ["the cat sat on the mat, and then", "It is a café", "the end of the tale " * 40]


@pytest.fixture(scope="module")
def get_models(get_tiny_model):
    """Return a function from an architecture to its transformers model and its packed model."""

    @cache
    def load_models(name):
        model, source = (load_model(get_tiny_model(name), "cpu", "float32") for _ in range(2))
        return model, load_packed_model("fast", source)

    return load_models


def assert_same_suggestions(actual, expected):
    assert [word for word, _ in actual] == [word for word, _ in expected]
    assert dict(actual) == pytest.approx(dict(expected), rel=1e-3)


@pytest.mark.parametrize("name", ["gpt2", "llama", "mistral"])
def test_suggestions_match_module_under_random_edits(get_models, name):
    model, packed_model = get_models(name)
    fast, cached = make_packed_suggester(packed_model), make_suggester("cached", model)
    rng, text = random.Random(1), "the dog sat on the cat, and that is the end of the tale. " * 2
    for _ in range(12):
        extended_texts = [text + rng.choice(["the ", "t", ", ", " ", "cat "])] * 6
        text = rng.choice([*extended_texts, text[:-1], text[:-4], text[2:], text + "\n"])
        assert_same_suggestions(fast.suggest(text, 3), cached.suggest(text, 3))


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_hits_and_likelihoods_match_module_as_cache_grows(get_models, monkeypatch, name):
    monkeypatch.setattr(cpu_tree, "_INITIAL_CAPACITY", 16)
    model, packed_model = get_models(name)
    fast, cached = make_packed_suggester(packed_model), make_suggester("cached", model)
    assert fast.compute_hits(LINES[:2]) == cached.compute_hits(LINES[:2])
    actual, expected = fast.compute_likelihoods(LINES), cached.compute_likelihoods(LINES)
    assert actual.token_counts.tolist() == expected.token_counts.tolist()
    assert actual.logprob == pytest.approx(expected.logprob, rel=1e-5)


def test_outputs_between_uncached_ancestors_have_their_own_logits(get_models):
    model, packed_model = get_models("llama")
    rows = []
    for suggester in (make_packed_suggester(packed_model), make_suggester("cached", model)):
        first, second = (suggester._trie.insert_sequence(tokens) for tokens in ([0, 5, 6, 7], [0, 9, 8]))
        nodes = [first[0], first[3], second[2]]
        suggester._trie.evaluate_nodes(nodes)
        rows.append(np.stack([node.logprobs for node in nodes]))
    assert rows[0] == pytest.approx(rows[1], abs=1e-4)


@pytest.mark.parametrize("draft_sign", [1, -1])
def test_draft_joins_children_to_root_pass_and_decides_nothing(get_models, monkeypatch, draft_sign):
    model, packed_model = get_models("gpt2")
    draft_tokens, forward_tree, logit_counts = PackedState.draft_tokens, PackedTreeState.forward_tree, []

    def record_pass(state, token_ids, positions, is_visible, logit_count):
        logit_counts.append(logit_count)
        return forward_tree(state, token_ids, positions, is_visible, logit_count)

    monkeypatch.setattr(PackedState, "draft_tokens", lambda *args: draft_sign * draft_tokens(*args))
    monkeypatch.setattr(PackedTreeState, "forward_tree", record_pass)
    actual = make_packed_suggester(packed_model).suggest("the ", 3)
    assert logit_counts[0] > 3
    assert_same_suggestions(actual, make_suggester("cached", model).suggest("the ", 3))


@pytest.mark.parametrize(
    ("token_id", "position", "slot_count", "message"),
    [
        (-1, 0, 1, "vocabulary"),
        (10**6, 0, 1, "vocabulary"),
        (0, -1, 1, "positions"),
        (0, POSITIONS, 1, "positions"),
        (0, 0, 2, "shape"),
    ],
)
def test_tree_state_rejects_invalid_indices(get_models, token_id, position, slot_count, message):
    state = PackedTreeState(get_models("gpt2")[1])
    with pytest.raises((IndexError, ValueError), match=message):
        state.forward_tree(np.array([token_id]), np.array([position]), np.ones((1, slot_count), bool), 1)


def test_predictor_shares_packed_weights_and_never_reloads_module(get_tiny_model):
    fast, cached = (nb.load(get_tiny_model("llama"), decoder) for decoder in ("fast", "cached"))
    assert_same_suggestions(fast.suggest("the cat "), cached.suggest("the cat "))
    assert fast.perplexity(LINES) == pytest.approx(cached.perplexity(LINES), rel=1e-5)
    assert fast._suggester._model is fast._decoder.model
    assert "module" not in vars(fast._model)


@pytest.mark.parametrize(("name", "is_packed"), [("gpt2", True), ("bloom", False)])
def test_playground_uses_fast_where_it_supports_the_model(get_tiny_model, name, is_packed):
    name = get_tiny_model(name)
    suggester, model = model_service._select_runtime(name, load_model(name, "cpu", "float32"))
    assert isinstance(model, PackedModel) == is_packed
    assert len(suggester.suggest("the ", 3)) == 3


def test_other_device_is_unsupported(get_tiny_model, monkeypatch):
    model = load_model(get_tiny_model(), "cpu", "float32")
    monkeypatch.setattr(model, "device", "cuda:0")
    with pytest.raises(UnsupportedError, match="only on a CPU; use cached on cuda:0"):
        make_suggester("fast", model)
