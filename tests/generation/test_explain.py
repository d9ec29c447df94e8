import math
from functools import cache
from itertools import pairwise

import pytest
import torch

import nextword_bench as nb
from nextword_bench.cli.main import main
from nextword_bench.generation.explain import explain_beams, explain_choices
from nextword_bench.models.loader import load_model
from nextword_bench.report.explanation import format_explanation
from stubs import StubMarkovModel, make_stub_request
from tiny_translators import save_tiny_translator

PROMPT = "the cat sat on"


def make_text_model(probabilities, token_texts, end_tokens=()):
    """Return a Markov model whose token i decodes to `token_texts[i]`."""
    model = StubMarkovModel(torch.tensor(probabilities).log(), end_tokens)
    model.tokenizer.decode = lambda tokens, prefix=(): "".join(token_texts[token] for token in tokens)
    return model


def explain_stub_choices(model, new_tokens=1, decoder=None, **strategy):
    request = make_stub_request(model, [[0]], new_tokens, **strategy)
    return explain_choices(model, decoder, request, seed=0, max_candidates=None)


def explain_stub_beams(model, prompt, new_tokens, **strategy):
    return explain_beams(model, make_stub_request(model, [prompt], new_tokens, **strategy), seed=None)


@pytest.fixture(scope="module")
def get_predictor(get_tiny_model):
    return cache(lambda decoder: nb.load(get_tiny_model(), decoder))


@pytest.fixture(scope="module")
def run_generate(get_tiny_model):
    """Return a function that calls `generate`, and returns its new tokens and its output with scores."""
    model = load_model(get_tiny_model(), "cpu", "float32")
    prompt = torch.tensor([model.tokenizer.encode(PROMPT)])

    def generate(new_tokens, **keywords):
        torch.manual_seed(3)
        output = model.module.generate(
            prompt, max_new_tokens=new_tokens, return_dict_in_generate=True, output_scores=True, **keywords
        )
        return output.sequences[:, prompt.shape[1] :].tolist(), output

    return generate


@pytest.fixture(scope="module")
def t5_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("t5")
    save_tiny_translator("t5", directory)
    return directory


@pytest.mark.slow
def test_gpt2_medium_first_step_matches_known_values(fetch_hub_model):
    predictor = nb.load(fetch_hub_model("gpt2-medium"))

    def list_percentages(**strategy):
        table = predictor.explain("i love", 1, **strategy)
        return list(zip(table.token, (100 * table.probability).round(2), strict=True))

    expected = [(" the", 22.54), (" it", 22.47), (" you", 21.72), (" to", 19.86), (" this", 13.4)]
    assert list_percentages(top_k=5) == expected
    nucleus = list_percentages(top_p=0.5)
    assert (len(nucleus), nucleus[0], nucleus[-1]) == (10, (" the", 17.06), (" them", 3.53))


def test_filtered_probabilities_are_renormalized():
    table = explain_stub_choices(make_text_model([[0.1, 0.4, 0.2, 0.3]], "abcd"), top_p=0.6)
    assert (list(table.token), list(table["rank"]), set(table.survivors)) == (["b", "d"], [1, 2], {2})
    assert list(table.probability) == pytest.approx([4 / 7, 3 / 7])
    assert list(table.model_probability) == pytest.approx([0.4, 0.3])


@pytest.mark.parametrize(
    "strategy",
    [
        {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2},
        {"top_k": 30, "temperature": 0.7, "do_sample": True, "num_return_sequences": 3},
        {"top_p": 0.8, "min_p": 0.05, "repetition_penalty": 1.3, "do_sample": True},
    ],
)
@pytest.mark.parametrize("decoder", ["cached", "naive", "hf"])
def test_step_distributions_and_tokens_match_generate(get_predictor, run_generate, decoder, strategy):
    predictor = get_predictor(decoder)
    table = predictor.explain(PROMPT, 6, seed=3, ignore_eos=True, candidates=1000, **strategy)
    tokens, output = run_generate(6, **strategy)
    assert table[table.chosen].groupby("sequence").token_id.agg(list).tolist() == tokens
    for (sequence, step), rows in table.groupby(["sequence", "step"]):
        scores = output.scores[step - 1][sequence - 1]
        assert set(rows.token_id) == set(scores.isfinite().nonzero()[:, 0].tolist())
        expected = scores.softmax(-1)[list(rows.token_id)].tolist()
        assert list(rows.probability) == pytest.approx(expected, abs=1e-4)
    completions = predictor.generate(PROMPT, 6, seed=3, ignore_eos=True, **strategy)
    assert table.attrs["texts"] == [completion.text for completion in completions]


def test_truncated_candidates_include_chosen_token(get_predictor):
    predictor = get_predictor("cached")
    table = predictor.explain(PROMPT, 8, seed=0, ignore_eos=True, temperature=50)
    assert table[table.chosen].step.tolist() == list(range(1, 9))
    assert table[table.chosen]["rank"].max() > 10
    assert table[~table.chosen]["rank"].max() == 10
    assert len(predictor.explain(PROMPT, 1, top_k=50)) == 50


def test_sequence_rows_stop_at_end_token():
    model = make_text_model([[0.6, 0.4]] * 2, "a.", end_tokens=(1,))
    table = explain_stub_choices(model, 20, do_sample=True, num_return_sequences=6)
    texts = table[table.chosen].groupby("sequence").token.agg("".join).tolist()
    assert texts == [text + "." for text in table.attrs["texts"]]
    assert len(set(texts)) > 1


def test_chosen_token_outside_filters_is_flagged():
    model = make_text_model([[0.5, 0.3, 0.2]] * 3, "abc")
    table = explain_stub_choices(model, decoder=lambda *_: torch.tensor([[0, 2]]), top_k=2)
    assert table[table.chosen][["token", "probability"]].values.tolist() == [["c", 0]]
    assert "'c'  ruled out" in list(format_explanation("a", table))[-1]


@pytest.mark.parametrize("strategy", [{}, {"repetition_penalty": 1.4, "length_penalty": 2.0}])
def test_step_beams_match_generate(get_predictor, run_generate, strategy):
    predictor = get_predictor("cached")
    table = predictor.explain(PROMPT, 5, ignore_eos=True, num_beams=3, **strategy)
    for step, beams in table.groupby("step"):
        tokens, output = run_generate(step, num_beams=3, num_return_sequences=3, **strategy)
        assert list(beams.token_id) == [row[-1] for row in tokens]
        assert list(beams.score) == pytest.approx(output.sequences_scores.tolist(), abs=1e-4)
        assert set(beams.finished) == {step == 5}
    (best,) = predictor.generate(PROMPT, 5, ignore_eos=True, num_beams=3, **strategy)
    assert (table[table.chosen].token_id.tolist(), table.attrs["texts"]) == (best.tokens, [best.text])


def test_finished_beams_are_listed_at_their_last_step():
    probabilities = [[0.08, 0.12, 0.8], [0.02, 0.97, 0.01], [0.3, 0.25, 0.45]]
    model = make_text_model(probabilities, "ab.", end_tokens=(2,))
    table = explain_stub_beams(model, [2], 8, num_beams=2, early_stopping=True)
    assert table[["step", "text", "finished", "chosen"]].values.tolist() == [
        [1, ".", True, False],
        [1, "a", False, True],
        [1, "b", False, False],
        [2, "a.", True, True],
    ]
    assert list(table.score) == pytest.approx([-0.7985, math.log(0.3), math.log(0.25), -0.7136], abs=1e-4)


@pytest.mark.parametrize("seed", range(5))
def test_surplus_beams_are_omitted(seed):
    probabilities = torch.rand(3, 3, generator=torch.Generator().manual_seed(seed)).softmax(-1)
    model = make_text_model(probabilities.tolist(), "ab.", end_tokens=(2,))
    table = explain_stub_beams(model, [0], 3, num_beams=20)
    assert table.groupby("step").size().tolist() == [3, 6, 12]
    for text, total in zip(table.text, table.total, strict=True):
        bigrams = pairwise(map("ab.".index, "a" + text))
        assert total == pytest.approx(sum(math.log(probabilities[bigram]) for bigram in bigrams), abs=1e-5)


@pytest.mark.parametrize("decoder", ["cached", "naive"])
@pytest.mark.parametrize("strategy", [{}, {"num_beams": 3}])
def test_encoder_decoder_explains_but_does_not_suggest(t5_directory, decoder, strategy):
    predictor = nb.load(t5_directory, decoder)
    table = predictor.explain(PROMPT, 4, **strategy)
    assert table[table.chosen].token_id.tolist() == predictor.generate(PROMPT, 4, **strategy)[0].tokens
    with pytest.raises(nb.UsageError, match="suggests no words"):
        predictor.suggest(PROMPT)


def test_control_characters_and_markup_are_escaped():
    token_texts = ["\n", "\x1b[2J", "[bold red]", "\u202e"]
    model = make_text_model([[0.1, 0.4, 0.3, 0.2]] * 4, token_texts)
    for table in (explain_stub_choices(model, 2), explain_stub_beams(model, [0], 2, num_beams=4)):
        lines = [line.removeprefix("\n") for line in format_explanation("\x07", table)]
        assert all(map(str.isprintable, lines))
        assert all(any(line.endswith(repr(text)) for line in lines) for text in token_texts)


def test_explain_flag_prints_steps_and_escaped_text(get_tiny_model, capsys):
    command = ["generate", "a\x1b[2J", "--model", get_tiny_model()]
    command += ["--strategy", "top_k=3", "--seed", "1", "--new-tokens", "2"]
    assert main(command) == 0
    plain_output = capsys.readouterr().out
    assert main([*command, "--explain", "--candidates", "2"]) == 0
    explanation = capsys.readouterr().out
    assert plain_output.startswith("a\x1b[2J")
    assert "\x1b" not in explanation
    assert "\n\na\\x1b[2J" in explanation
    assert explanation.count(": 3 candidates") == explanation.count("\n> ") == 2


@pytest.mark.parametrize(
    ("decoder", "prompts", "keywords", "message"),
    [
        ("cached", ["a", "b"], {}, "2 prompts"),
        ("cached", "a", {"candidates": 0}, "0 candidates"),
        ("cached", "a", {"candidates": 3, "num_beams": 2}, "lists its beams"),
        ("cached", "a", {"max_new_tokens": 500}, "exceeds"),
        ("hf", "a", {"num_beams": 2}, "hf does not show its beams"),
    ],
)
def test_invalid_arguments_are_rejected(get_predictor, decoder, prompts, keywords, message):
    with pytest.raises(nb.UsageError, match=message):
        get_predictor(decoder).explain(prompts, **keywords)
