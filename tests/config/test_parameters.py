"""Tests of `param`, `draft_model` and the other settings that apply to only some of a grid's cases."""

import pytest

from nextword_bench import UsageError
from nextword_bench.benchmark.decoder_settings import check_decoder_settings
from nextword_bench.config.parameters import normalize_parameters, parse_parameters
from nextword_bench.config.suite_expansion import expand_suite, resolve_case_limits
from nextword_bench.config.suite_reader import read_suite


def expand_flags(decoder_arguments=None, path=None, **flags):
    suite = read_suite(path, flags)
    suite.decoder_arguments = decoder_arguments or {}
    check_decoder_settings(suite)
    return expand_suite(suite, ["cpu"], 1)


@pytest.fixture
def write_suite(tmp_path):
    def write_tables(*tables):
        path = tmp_path / "suite.toml"
        path.write_text("".join(f"[[cases]]\n{table}\n" for table in tables))
        return path

    return write_tables


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("bits=8, scale = 1e-3,fused=true", {"bits": 8, "scale": 0.001, "fused": True}),
        ("mode=fast,path=a/b.txt,date=2030-01-01", {"mode": "fast", "path": "a/b.txt", "date": "2030-01-01"}),
        ("""layers="1,2",bits='8'""", {"layers": "1,2", "bits": "8"}),
        ("", {}),
    ],
)
def test_values_are_toml_scalars_or_strings(text, expected):
    assert repr(parse_parameters(text)) == repr(expected)
    assert repr(parse_parameters(normalize_parameters(expected))) == repr(expected)


def test_every_decoder_runs_once_per_distinct_set_of_its_keywords():
    cases = expand_flags(
        {"a.py:swept": ["bits", "draft_length", "draft_model"], "a.py:plain": []},
        decoder=["hf", "hf-assisted", "a.py:swept", "a.py:plain"],
        param=["draft_length=2,bits=4", {"draft_length": 2, "bits": 8}],
        draft_model="small",
    )
    assert [(case.decoder, case.param, case.draft_model) for case in cases] == [
        ("hf", None, None),
        ("hf-assisted", "draft_length=2", "small"),
        ("a.py:swept", "draft_length=2,bits=4", "small"),
        ("a.py:swept", "draft_length=2,bits=8", "small"),
        ("a.py:plain", None, None),
    ]
    assert {case.workload_key for case in cases} == {cases[0]}
    assert cases[0].id == expand_flags(decoder="hf")[0].id


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"param": "bits"}, "'bits' is not NAME=VALUE"),
        ({"param": "bits=4,8"}, "'8' is not NAME=VALUE"),
        ({"param": "bits=4,bits=8"}, "names bits twice"),
        ({"param": {"bits": [4, 8]}}, "use a boolean, a number or a string"),
        ({"param": "bits=4"}, "no decoder takes the param 'bits'"),
        ({"param": "bit=4", "decoder": "a.py:f"}, "did you mean 'bits'"),
        ({"param": "top_k=4", "decoder": "a.py:f"}, "give it to --strategy"),
        ({"draft_model": "small", "decoder": "a.py:f"}, "no decoder takes draft_model"),
        ({"draft_model": "small", "model": "net.py:build", "tokenizer": "gpt2"}, "add a custom decoder"),
        ({"decoder": "hf-assisted"}, "add --draft-model"),
        ({"decoder": "hf-assisted", "draft_model": "ngram3"}, "not a Hugging Face model"),
        ({"system": "Be brief."}, "add --prompts"),
        ({"group_by": "category"}, "add --prompts"),
        ({"tokenizer": "gpt2"}, "only to a custom model"),
        ({"name": "greedy"}, "put it in a suite"),
    ],
)
def test_invalid_setting_is_rejected(flags, message):
    with pytest.raises(UsageError, match=message):
        expand_flags({"a.py:f": ["bits"]}, **flags)


def test_name_replaces_the_custom_decoder_in_the_id(write_suite):
    old, new = (
        [case.id for case in expand_flags(path=write_suite(f'name = "mine"\ndecoder = ["hf", "{file}:f"]'))]
        for file in ("old.py", "new.py")
    )
    assert old == new
    assert [case_id.split("/")[2] for case_id in new] == ["hf", "mine"]


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        (['name = "x"\ndecoder = ["a.py:f", "a.py:g"]'], "must identify one decoder"),
        (['name = "x"\ndecoder = "a.py:f"', 'name = "x"\ndecoder = "a.py:g"'], "both named 'x'"),
    ],
)
def test_ambiguous_name_is_rejected(write_suite, tables, message):
    with pytest.raises(UsageError, match=message):
        read_suite(write_suite(*tables), {})


def test_model_paths_are_relative_to_the_suite(write_suite, tmp_path, monkeypatch):
    (tmp_path / "small").mkdir()
    path = write_suite('model = "net.py:build"\ntokenizer = "small"\ndraft_model = ["small", "gpt2"]')
    monkeypatch.chdir(tmp_path.parent)
    (grid,) = read_suite(f"{tmp_path.name}/{path.name}", {}).cases
    assert grid.model == [f"{tmp_path.name}/net.py:build"]
    assert grid.tokenizer == [f"{tmp_path.name}/small"]
    assert grid.draft_model == [f"{tmp_path.name}/small", "gpt2"]


def test_budget_on_recorded_metric_applies_only_to_decoders_that_record(write_suite):
    suite = read_suite(
        write_suite('decoder = ["hf", "a:f"]\nat_least = { acceptance = 0.5, agreement = 1 }'), {}
    )
    suite.decoder_arguments = {"a:f": ["record_metric"]}
    limits = resolve_case_limits(suite, ["cpu"], 1).values()
    assert [list(limit.at_least) for limit in limits] == [["agreement"], ["acceptance", "agreement"]]
    suite.decoder_arguments = {"a:f": []}
    with pytest.raises(UsageError, match="unknown guarded metric 'acceptance'"):
        check_decoder_settings(suite)
