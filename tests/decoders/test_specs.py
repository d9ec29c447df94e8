"""Tests of the decoder table, and of the rule that only the table knows the decoders' names."""

import ast
from pathlib import Path

import pytest

import nextword_bench as nb
from decoder_checks import LONG_PROMPT
from nextword_bench.decoders import specs
from nextword_bench.decoders.factory import make_decoder
from nextword_bench.decoders.specs import DECODERS, DecoderSpec, check_decoder_name, get_decoder_spec
from nextword_bench.errors import UnsupportedError
from nextword_bench.generation.request import ignore_step
from nextword_bench.models.loader import load_model
from stubs import StubMarkovModel, make_stub_request

PACKAGE_DIRECTORY = Path(nb.__file__).parent
NAME_CONSTANTS = {name for name, value in vars(specs).items() if name.isupper() and isinstance(value, str)}


def find_name_comparisons(source):
    """Return the lines on which `source` compares with a built-in decoder's name or lists such names."""

    def is_decoder_name(node):
        match node:
            case ast.Constant(value=str(value)):
                return value in DECODERS
            case ast.Name(id=name) | ast.Attribute(attr=name):
                return name in NAME_CONSTANTS
        return False

    def list_operands(node):
        match node:
            case ast.Compare():
                operands = [node.left, *node.comparators]
                return operands + [
                    element for operand in operands for element in getattr(operand, "elts", [])
                ]
            case ast.MatchValue():
                return [node.value]
            case ast.Call(func=ast.Attribute(attr="startswith" | "endswith")):
                return node.args
            case ast.Dict(keys=elements) | ast.Tuple(elts=elements) | ast.Set(elts=elements):
                # A single name may be a default value, or the name of a library.
                return elements if sum(map(is_decoder_name, elements)) > 1 else []
        return []

    nodes = ast.walk(ast.parse(source))
    return sorted({node.lineno for node in nodes if any(map(is_decoder_name, list_operands(node)))})


def test_only_specs_module_compares_decoder_names():
    locations = [
        f"{path.relative_to(PACKAGE_DIRECTORY)}:{line}"
        for path in sorted(PACKAGE_DIRECTORY.rglob("*.py"))
        if not path.samefile(specs.__file__)
        for line in find_name_comparisons(path.read_bytes())
    ]
    assert locations == [], "read a DecoderSpec field instead"


@pytest.mark.parametrize(
    "source",
    [
        'name == "fast"',
        'name in ["hf", other]',
        "name != specs.DEFAULT_DECODER",
        'name.startswith("hf")',
        'RANKS = {"cached": 2, "naive": 1}',
        'match name:\n case "hf": pass',
    ],
)
def test_name_comparison_is_detected(source):
    assert len(find_name_comparisons(source)) == 1


@pytest.mark.slow
@pytest.mark.parametrize("name", DECODERS)
def test_every_spec_creates_a_decoder(get_tiny_model, name):
    if name == "ctranslate2":
        pytest.importorskip("ctranslate2", reason="needs the ctranslate2 extra")
    model = load_model(get_tiny_model(), "cpu", "float32")
    needs_draft_model = "draft_model" in DECODERS[name].argument_names
    assert callable(make_decoder(name, model, {"draft_model": model.module} if needs_draft_model else {}))


@pytest.mark.parametrize("name", [*DECODERS, "custom.py:decode"])
def test_only_generic_decoders_accept_other_models(name):
    model = StubMarkovModel([[0.0, 1.0], [1.0, 0.0]])
    if get_decoder_spec(name).accepts_any_model:
        output = make_decoder(name, model)(make_stub_request(model, [[0]], 3), ignore_step)
        assert output.tolist() == [[0, 1, 0, 1]]
    else:
        with pytest.raises(UnsupportedError, match="needs a Hugging Face model"):
            make_decoder(name, model)


def test_assisted_decoder_names_the_model_that_it_rejects():
    with pytest.raises(UnsupportedError, match="as --model, and not only as --draft-model"):
        make_decoder("hf-assisted", StubMarkovModel([[1.0]]))


def test_new_row_is_usable_without_other_changes(get_tiny_model, monkeypatch):
    def repeat_last_token(request, on_step):
        return request.append_continuations(request.tokens[:, -1:].tolist())

    monkeypatch.setitem(DECODERS, "echo", DecoderSpec(lambda model: repeat_last_token))
    (completion,) = nb.load(get_tiny_model(), "echo").generate(f"{LONG_PROMPT}!", 1)
    assert completion.text == "!"


def test_extra_speedups_refer_to_built_in_decoders():
    baselines = {name for spec in DECODERS.values() for name in spec.extra_speedups.values()}
    assert baselines
    assert baselines <= DECODERS.keys()


def test_unknown_name_has_default_spec_but_no_decoder():
    spec = get_decoder_spec("removed")
    assert spec == DecoderSpec(spec.create)
    with pytest.raises(nb.UsageError, match="unknown decoder 'removed'"):
        spec.create(None)


@pytest.mark.parametrize(("name", "suggestion"), [("cachd", "'cached'"), ("custom.py", "'custom.py:NAME'")])
def test_invalid_name_gets_a_suggestion(name, suggestion):
    with pytest.raises(nb.UsageError, match=suggestion):
        check_decoder_name(name)
