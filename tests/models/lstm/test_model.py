"""Inference with the four kinds of LSTM, stored in format 1. Every later release must read these unchanged.

Each model was trained on tests/stored/lstm-1/text.txt by `train lstm --kind KIND --holdout 0 --epochs 60
--dropout 0 --learning-rate 0.02 --width 10` (char: `--width 16`).
"""

import json
import math
import random
import shutil

import pytest
import torch

import nextword_bench as nb
from nextword_bench.data.segmentation import find_word_spans, normalize_word
from nextword_bench.models.loader import load_trained_model
from nextword_bench.models.lstm.config import LstmConfig
from nextword_bench.models.lstm.kernels import MAX_ROWS, NumbaStackedLstm
from nextword_bench.models.lstm.networks import build_network
from nextword_bench.models.names import MANIFEST_FILE
from nextword_bench.suggestion import likelihood
from nextword_bench.suggestion.factory import make_suggester
from nextword_bench.suggestion.protocol import SUGGESTION_COUNT, SuggestionHit
from project_paths import STORED_DIRECTORY

STORED_MODELS = STORED_DIRECTORY / "lstm-1"
WORD_KINDS = ["stacked", "window", "attention"]
KINDS = [*WORD_KINDS, "char"]
LINES = ["Thank you for your time.", "We met the cat in Rome."]
PROMPTS = ["We", "", "Thank you for your help, Anna. I think that the zebra", "It is late.\nThe cat"]


def suggest_words(predictor, text, k=3):
    return [suggestion.word for suggestion in predictor.suggest(text, k)]


@pytest.mark.parametrize(
    ("kind", "perplexity", "probabilities"),
    [
        ("stacked", 159.808, {"help": 0.46693, "time": 0.23418, "hat": 0.21504}),
        ("window", 83.0762, {"help": 0.48050, "time": 0.23359, "hat": 0.18729}),
        ("attention", 131.555, {"help": 0.50109, "time": 0.26477, "hat": 0.16617}),
        ("char", 4.03445, {"help": 0.56682, "hat": 0.19032, "time": 0.18210}),
    ],
)
def test_format_1_model_gives_recorded_results(kind, perplexity, probabilities):
    predictor = nb.load(STORED_MODELS / kind)
    assert predictor.perplexity(LINES) == pytest.approx(perplexity, rel=1e-4)
    assert dict(predictor.suggest("Thank you for your ")) == pytest.approx(probabilities, abs=1e-4)
    assert predictor.generate("We met in", 12)[0].text.startswith(" Paris, and")


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "strategy",
    [
        {},
        {"num_beams": 3, "num_return_sequences": 2},
        {"top_k": 5},
        {"top_p": 0.9, "temperature": 1.5},
        {"min_p": 0.05},
        {"num_beams": 2, "temperature": 2.0},
        {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2, "min_new_tokens": 4},
    ],
    ids=lambda strategy: ",".join(strategy) or "greedy",
)
@pytest.mark.slow
def test_cached_matches_naive_on_ragged_batch(kind, strategy):
    cached, naive = nb.load(STORED_MODELS / kind, "cached"), nb.load(STORED_MODELS / kind, "naive")
    for ignore_eos in (False, True):
        settings = strategy | {"seed": 1, "ignore_eos": ignore_eos}
        actual_completions = cached.generate(PROMPTS, 14, **settings)
        expected_completions = naive.generate(PROMPTS, 14, **settings)
        for actual, expected in zip(actual_completions, expected_completions, strict=True):
            if "num_beams" in strategy and actual.tokens != expected.tokens:
                # For a windowed model, reordered sentences are an exact tie, which rounding errors break.
                assert kind in ("window", "attention")
                assert sorted(actual.tokens) == sorted(expected.tokens)
                assert actual.logprob == pytest.approx(expected.logprob, abs=1e-6)
            else:
                assert actual.tokens == expected.tokens


@pytest.mark.parametrize("kind", KINDS)
def test_padding_and_earlier_lines_do_not_affect_output(kind):
    predictor = nb.load(STORED_MODELS / kind)
    for prompt, batched in zip(PROMPTS, predictor.generate(PROMPTS, 10, ignore_eos=True), strict=True):
        [unbatched] = predictor.generate(prompt.split("\n")[-1], 10, ignore_eos=True)
        assert batched.tokens == unbatched.tokens
        assert batched.logprob == pytest.approx(unbatched.logprob, abs=1e-4)


@pytest.mark.parametrize("kind", KINDS)
def test_likelihoods_match_torch_network(kind, monkeypatch):
    monkeypatch.setattr(likelihood, "_MAX_TOKENS_PER_PASS", 5)
    model = load_trained_model(str(STORED_MODELS / kind))
    network = build_network(model.network.config, len(model.tokenizer)).eval()
    network.load_state_dict(model.network.state_dict())
    likelihoods = make_suggester("cached", model).compute_likelihoods(LINES)
    for line, logprob in zip(LINES, likelihoods.logprob, strict=True):
        tokens = torch.tensor(model.tokenizer.encode(line + "\n"))
        features, _ = network(tokens[None, :-1], network.create_initial_state(1))
        logprobs = network.compute_logits(features[0]).log_softmax(-1)
        assert logprob == pytest.approx(logprobs.gather(1, tokens[1:, None]).sum().item(), abs=1e-3)


@pytest.mark.parametrize(
    ("row_count", "width", "scale"), [(1, 2, 1), (3, 38, 1), (2, 16, 8), (MAX_ROWS + 1, 8, 1)]
)
@torch.inference_mode()
def test_numba_network_matches_torch_network(row_count, width, scale):
    torch.manual_seed(0)
    reference = build_network(LstmConfig(width=width), 23).eval()
    compiled = NumbaStackedLstm(LstmConfig(width=width), 23, 0.0).eval()
    compiled.load_state_dict(reference.state_dict())
    for network in (reference, compiled):
        network.embedding.weight.mul_(20 * scale**2)  # at scale 8, the gates saturate
    tokens, state = torch.randint(20, (row_count, 9)), torch.randn(row_count, 2, 2, width)
    original_state = state.clone()
    torch.testing.assert_close(compiled(tokens, state), reference(tokens, state), atol=1e-4, rtol=1e-4)
    assert torch.equal(state, original_state)
    features = torch.randn(row_count, 1, width)
    expected_logits = reference.compute_logits(features)
    torch.testing.assert_close(compiled.compute_logits(features), expected_logits, atol=1e-3, rtol=1e-4)


def test_blockwise_logprobs_match_log_softmax():
    torch.manual_seed(0)
    network = build_network(LstmConfig(width=8), 700)
    features, targets = torch.randn(1100, 8), torch.randint(700, (1100,))
    network.bias.data.normal_()
    expected = network.compute_logits(features).log_softmax(1)[range(1100), targets]
    torch.testing.assert_close(network.compute_logprobs(features, targets), expected)


@pytest.mark.parametrize("kind", ["window", "attention"])
@pytest.mark.parametrize("window", [1, 3, 6])
@torch.inference_mode()
def test_token_affects_only_its_window(kind, window):
    torch.manual_seed(0)
    network = build_network(LstmConfig(kind, width=8, window=window), 20).eval()
    tokens = torch.arange(12).repeat(2, 1)
    tokens[1, 2] = 19
    features = network(tokens, network.create_initial_state(2))[0]
    is_affected = (features[0] - features[1]).abs().amax(-1) > 1e-6
    assert is_affected.nonzero()[:, 0].tolist() == list(range(2, 2 + window))


@pytest.mark.parametrize("kind", KINDS)
def test_suggestions_complete_and_capitalize_words(kind):
    predictor = nb.load(STORED_MODELS / kind)
    assert suggest_words(predictor, "Thank you for your h", 2) == ["help", "hat"]
    assert suggest_words(predictor, "We met in ", 1) == ["Paris"]
    assert suggest_words(predictor, "We met in Paris, ", 1) == ["and"]
    assert suggest_words(predictor, "Thank you for your hat. ", 1) in (["It"], ["Thank"])
    assert suggest_words(predictor, "The caf", 1) == ["café"]
    assert suggest_words(predictor, "I don'", 1) == ["don't"]
    assert suggest_words(predictor, "It is late.\nWe met in ") == suggest_words(predictor, "We met in ")


@pytest.mark.parametrize("kind", WORD_KINDS)
def test_suggestions_match_top_logits(kind, monkeypatch):
    monkeypatch.setattr(likelihood, "_MAX_TOKENS_PER_PASS", 4)
    model, rng = load_trained_model(str(STORED_MODELS / kind)), random.Random(0)
    suggester, vocabulary = make_suggester("cached", model), model.tokenizer
    words = vocabulary.tokens[vocabulary.first_word_id :]
    context = []
    for _ in range(60):
        extended = [*context, *rng.choices([*words, "zebra"], k=rng.choice([1, 1, 6]))]
        context = rng.choice([extended, extended, extended, context, context[:-1], context[1:]])
        line = "".join(word + " " for word in context)
        tokens = torch.tensor([vocabulary.encode(line)])
        logits = model.create_state(torch.ones_like(tokens), 0).forward_tokens(tokens)[0, 0]
        probabilities, indices = logits.softmax(-1)[vocabulary.first_word_id :].topk(3)
        expected = dict(zip([words[index] for index in indices], probabilities.tolist(), strict=True))
        actual = {normalize_word(word): probability for word, probability in suggester.suggest(line, 3)}
        assert actual == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("kind", WORD_KINDS)
def test_hits_match_suggesting_at_every_keystroke(kind, monkeypatch):
    monkeypatch.setattr(likelihood, "_MAX_TOKENS_PER_PASS", 4)
    suggester = make_suggester("cached", load_trained_model(str(STORED_MODELS / kind)))
    rng = random.Random(0)
    fragments = [*(STORED_MODELS / "text.txt").read_text(encoding="utf-8").split(), "zebra", "- - - - - -"]
    lines = ["?", *LINES, *(" ".join(rng.choices(fragments, k=15)) for _ in range(5))]
    for line, hits in zip(lines, suggester.compute_hits(lines), strict=True):
        for (start, end), hit in zip(find_word_spans(line), hits, strict=True):
            words_by_keystroke = [
                list(map(normalize_word, suggest_words(suggester, line[:offset], SUGGESTION_COUNT)))
                for offset in range(start, end)
            ]
            target = normalize_word(line[start:end])
            typed_count = next(
                (count for count, words in enumerate(words_by_keystroke) if target in words), None
            )
            rank = words_by_keystroke[0].index(target) if typed_count == 0 else None
            assert hit == SuggestionHit(rank, typed_count)


def test_growing_text_is_processed_incrementally_until_cache_is_cleared():
    model = load_trained_model(str(STORED_MODELS / "stacked"))
    suggester = make_suggester("cached", model)
    suggester.suggest("Thank you ", 3)
    input_lengths = []
    model.network.register_forward_pre_hook(lambda _, args: input_lengths.append(args[0].shape[1]))
    for text in ["Thank you f", "Thank you for ", "Thank you for your ", "Thank you for your h"]:
        suggester.suggest(text, 3)
    suggester.clear_cache()
    suggester.suggest("Thank you for your h", 3)
    assert input_lengths == [1, 1, 5]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("device", "dtype"),
    [("cpu", "bfloat16"), ("cpu", "float16"), ("cuda", "float32"), ("cuda", "bfloat16"), ("cuda", "float16")],
)
def test_other_dtypes_and_devices_stay_close_to_float32(kind, device, dtype):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    path = STORED_MODELS / kind
    reference, predictor = nb.load(path), nb.load(path, device=device, dtype=dtype)
    assert load_trained_model(str(path), device, dtype).network.bias.dtype == getattr(torch, dtype)
    expected_loss = math.log(reference.perplexity(LINES))
    assert math.log(predictor.perplexity(LINES)) == pytest.approx(expected_loss, rel=0.02)
    assert suggest_words(predictor, "We met in ", 1) == ["Paris"]
    assert predictor.generate(["We met in", "I"], 12, num_beams=2)[0].text.startswith(" Paris, and")


def test_loading_preserves_rng_state():
    rng_state = torch.get_rng_state()
    nb.load(STORED_MODELS / "window")
    assert torch.equal(torch.get_rng_state(), rng_state)


@pytest.mark.parametrize(
    "change", [{"width": 12}, {"width": 3}, {"kind": "window"}, {"kind": "gru"}, {"depth": 1}]
)
def test_settings_that_mismatch_weights_are_rejected(tmp_path, change):
    directory = shutil.copytree(STORED_MODELS / "stacked", tmp_path / "model")
    manifest = json.loads((directory / MANIFEST_FILE).read_text())
    manifest["settings"]["shape"] |= change
    (directory / MANIFEST_FILE).write_text(json.dumps(manifest))
    with pytest.raises(nb.UsageError, match="do not match its weights"):
        nb.load(directory)
