"""Tests of `--model FILE.py:NAME`. Expected values come from calling the module on one unpadded row."""

import math

import pytest
import torch

import nextword_bench as nb
from keystroke_simulation import simulate_keystrokes
from nextword_bench.config.strategy import Strategy
from nextword_bench.decoders.factory import make_decoder
from nextword_bench.errors import UnsupportedError, UsageError
from nextword_bench.generation.request import GenerationRequest, ignore_step
from nextword_bench.models.loader import load_model
from nextword_bench.suggestion import custom
from nextword_bench.suggestion.factory import make_suggester
from project_paths import TESTS_DIRECTORY
from run_helpers import select_case
from tiny_models import make_tokenizer

MODULES_FILE = TESTS_DIRECTORY / "custom_models" / "modules.py"
STATEFUL_NAMES = ["Lstm", "FlatStateLstm", "CachedTransformer"]
VALID_NAMES = [*STATEFUL_NAMES, "NanoGpt", "LastPositionOnly", "OutputObject"]
PROMPTS = [[5, 9, 200, 31], [77], [8, 0, 14, 3], [40, 41]]


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tokenizer")
    make_tokenizer().save_pretrained(directory)
    return str(directory)


def load_module(name, tokenizer, dtype="float32"):
    return load_model(f"{MODULES_FILE}:{name}", "cpu", dtype, tokenizer)


@torch.inference_mode()
def compute_expected_logits(model, tokens):
    """Return the logits after `tokens`, without the adapter."""
    module, input_ids = model.module, torch.tensor([tokens])
    if hasattr(module, "lstm"):
        logits = module.head(module.lstm(module.embedding(input_ids))[0])
    else:
        logits, _ = module.compute_logits(input_ids)
    return logits[0, -1, : model.info.vocabulary_size]


def make_request(model, prompts, strategy="greedy"):
    return GenerationRequest.from_prompts(model, prompts, 5, Strategy.parse(strategy), stop_at_eos=False)


@torch.inference_mode()
def generate_rows(decoder, model, prompts, strategy):
    torch.manual_seed(0)
    request = make_request(model, prompts, strategy)
    return request.extract_continuations(make_decoder(decoder, model)(request, ignore_step))


@pytest.mark.parametrize("name", VALID_NAMES)
@torch.inference_mode()
def test_padding_and_reordering_leave_logits_unchanged(tokenizer, name):
    model = load_module(name, tokenizer)
    request = make_request(model, PROMPTS)
    state = model.create_state(request.mask, extra_capacity=3)
    expected = torch.stack([compute_expected_logits(model, prompt) for prompt in PROMPTS])
    torch.testing.assert_close(state.forward_tokens(request.tokens, 3)[:, -1], expected)

    rows, new_tokens = [3, 0, 0, 1, 2], torch.arange(15).view(5, 3)
    state.select_rows(torch.tensor(rows))
    for row, tokens, logits in zip(
        rows, new_tokens.tolist(), state.forward_tokens(new_tokens, 2), strict=True
    ):
        expected = [compute_expected_logits(model, PROMPTS[row] + tokens[:stop]) for stop in (2, 3)]
        torch.testing.assert_close(logits, torch.stack(expected))


@pytest.mark.parametrize("name", [*STATEFUL_NAMES, "NanoGpt"])
def test_cached_matches_naive_on_ragged_batch(tokenizer, name):
    model = load_module(name, tokenizer)
    expected = [generate_rows("naive", model, [prompt], "num_beams=3")[0] for prompt in PROMPTS]
    assert generate_rows("cached", model, PROMPTS, "num_beams=3") == expected
    sampling = "top_k=20,num_return_sequences=2"
    assert generate_rows("cached", model, PROMPTS, sampling) == generate_rows(
        "naive", model, PROMPTS, sampling
    )


@pytest.mark.parametrize(
    ("name", "step_shapes"), [("Lstm", [(4, 1)]), ("CachedTransformer", [(2, 1), (1, 1), (1, 1)])]
)
def test_cached_feeds_one_token_and_joins_rows_if_possible(tokenizer, name, step_shapes):
    model, shapes = load_module(name, tokenizer), []
    model.module.register_forward_pre_hook(lambda _, arguments: shapes.append(arguments[0].shape))
    generate_rows("cached", model, PROMPTS, "greedy")
    assert shapes == [(2, 4), (1, 1), (1, 2), *step_shapes * 4]


@pytest.mark.parametrize(
    ("name", "max_positions", "has_state"),
    [("Lstm", None, True), ("NanoGpt", 20, False), ("OutputObject", 24, False)],
)
def test_model_info(tokenizer, name, max_positions, has_state):
    model = load_module(name, tokenizer, "bfloat16")
    assert (model.info.max_positions, model.info.has_state) == (max_positions, has_state)
    assert model.info.vocabulary_size == len(model.tokenizer.backend)
    assert model.info.size_bytes == 2 * sum(weight.numel() for weight in model.module.parameters())


@pytest.mark.parametrize("name", ["Lstm", "CachedTransformer", "NanoGpt", "ForgetfulLstm"])
def test_naive_perplexity_equals_direct_computation(tokenizer, name):
    model = load_module(name, tokenizer)
    tokens = [0, *model.tokenizer.encode("the dog sat on a mat"), 0]
    logprobs = [
        compute_expected_logits(model, tokens[:index]).log_softmax(-1)[tokens[index]].item()
        for index in range(1, len(tokens))
    ]
    predictor = nb.load(f"{MODULES_FILE}:{name}", "naive", tokenizer=tokenizer)
    expected = math.exp(-sum(logprobs) / len(logprobs))
    assert predictor.perplexity("the dog sat on a mat") == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("max_state_bytes", [1 << 28, 3000])
@pytest.mark.parametrize("name", STATEFUL_NAMES)
@torch.inference_mode()
def test_trie_nodes_get_logits_of_their_sequences(tokenizer, monkeypatch, name, max_state_bytes):
    monkeypatch.setattr(custom, "_MAX_STATE_BYTES", max_state_bytes)
    model = load_module(name, tokenizer)
    trie = make_suggester("cached", model)._trie
    nodes = []
    for sequences in ([[0, 1], [0, 1, 2, 3], [4, 5]], [[0, 1, 7], [0, 1, 8], [4, 5, 6], [0, 1, 2, 3, 9, 9]]):
        nodes += [trie.insert_sequence(sequence)[-1] for sequence in sequences]
        trie.evaluate_nodes(nodes)
        for node, sequence in zip(nodes[-len(sequences) :], sequences, strict=True):
            expected = compute_expected_logits(model, sequence).log_softmax(-1)
            torch.testing.assert_close(torch.from_numpy(node.logprobs), expected)
    assert 0 < sum(custom.count_state_bytes(node.state) for node in nodes) <= max_state_bytes


@pytest.mark.parametrize("name", ["Lstm", "NanoGpt"])
def test_word_vocabulary_hits_equal_keystroke_simulation(name):
    model = load_module(name, "lstm")
    line = " ".join(["We have the votes, and we will win."] * 3)  # longer than the context of NanoGpt
    expected = simulate_keystrokes(make_suggester("naive", model), line)
    assert any(hit.typed_character_count is not None for hit in expected)
    assert make_suggester("cached", model).compute_hits([line]) == [expected]


def test_revision_follows_weights_and_source(tmp_path, tokenizer):
    def write_model(directory, value, comment=""):
        directory.mkdir(exist_ok=True)
        (directory / "bias.txt").write_text(str(value))
        (directory / "network.py").write_text(MODULES_FILE.read_text() + comment)
        (directory / "own.py").write_text(
            "from pathlib import Path\nimport network\n"
            "def build(tokenizer):\n"
            "    module = network.Lstm(tokenizer)\n"
            "    module.head.bias.data += int(Path(network.__file__).with_name('bias.txt').read_text())\n"
            "    return module\n"
        )
        return f"{directory / 'own.py'}:build"

    def get_revision(name, dtype="float32"):
        return load_model(name, "cpu", dtype, tokenizer).info.revision

    revision = get_revision(write_model(tmp_path / "first", 1))
    assert get_revision(write_model(tmp_path / "copy", 1), "bfloat16") == revision
    assert get_revision(write_model(tmp_path / "weights", 2)) != revision
    assert get_revision(write_model(tmp_path / "first", 1, "# edited")) != revision


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("FlatLogits", r"returned shape \[12, \d+\] for input_ids of shape \[2, 6\]"),
        ("SmallVocabulary", "returns 20 logits per position, but tokenizer"),
        ("RequiredHidden", "requires 'hidden'; give it a default, or name it state"),
        ("PermanentDropout", "different logits for the same input_ids"),
        ("Bidirectional", "depend on later tokens"),
        ("build_sequence_first", "depend on other rows"),
        ("build_with_config", "missing a required argument: 'config'"),
        ("build_nothing", "returned NoneType"),
        ("Lstn", "did you mean 'Lstm'"),
    ],
)
def test_invalid_module_is_rejected(tokenizer, name, message):
    with pytest.raises(UsageError, match=message):
        load_module(name, tokenizer)


def test_invalid_settings_are_rejected(tokenizer, tmp_path):
    for model, tokenizer_name, message in [
        (f"{MODULES_FILE}:Lstm", None, "has no tokenizer; add --tokenizer"),
        (f"{MODULES_FILE}:Lstm", tmp_path, "cannot be loaded; give a Hugging Face id"),
        (MODULES_FILE, tokenizer, "is a Python file"),
        ("absent.py:build", tokenizer, "model file absent.py does not exist"),
        ("lstm", tokenizer, "has its own tokenizer"),
    ]:
        with pytest.raises(UsageError, match=message):
            nb.load(model, tokenizer=tokenizer_name)
    with pytest.raises(UnsupportedError, match="hf needs a Hugging Face model"):
        nb.load(f"{MODULES_FILE}:Lstm", "hf", tokenizer=tokenizer)
    with pytest.raises(UsageError, match="20 positions; lower --new-tokens to 19"):
        nb.load(f"{MODULES_FILE}:NanoGpt", tokenizer=tokenizer).generate("a")
    with pytest.raises(RuntimeError, match=r"input_ids \[1, 9\] .* max_positions\): too long"):
        nb.load(f"{MODULES_FILE}:UndeclaredLimit", tokenizer=tokenizer).generate("a", ignore_eos=True)


@pytest.mark.slow
@pytest.mark.usefixtures("skip_charts")
def test_run_verifies_state_against_naive(tokenizer, tmp_path):
    models = {name: f"{MODULES_FILE}:{name}" for name in ("Lstm", "ForgetfulLstm")}
    settings = {"tokenizer": tokenizer, "prompt_tokens": 4, "new_tokens": 6, "threads": 1}
    table = nb.run(model=list(models.values()), samples=2, out=tmp_path / "result", **settings)
    correct = select_case(table, "cached", model=models["Lstm"])
    assert set(correct.status) == {"ok"}
    assert correct.value["tokens_fed"] == 4 + 5
    assert set(select_case(table, "cached", model=models["ForgetfulLstm"]).status) == {"mismatch"}
