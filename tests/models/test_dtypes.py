"""Tests of `--dtype auto`."""

import json

import pytest
import torch

from nextword_bench import UsageError
from nextword_bench.config.suite_expansion import expand_suite
from nextword_bench.config.suite_reader import read_suite
from nextword_bench.models.dtypes import resolve_dtype
from nextword_bench.models.loader import load_model


@pytest.fixture
def checkpoint(get_tiny_model, tmp_path):
    """The directory of a model that is saved in bfloat16."""
    model = load_model(get_tiny_model(), "cpu", "bfloat16")
    model.module.save_pretrained(tmp_path)
    model.tokenizer.backend.save_pretrained(tmp_path)
    return tmp_path


def test_cases_and_loaded_model_have_resolved_dtype(checkpoint):
    suite = read_suite(None, {"model": [checkpoint, "ngram3"], "dtype": ["auto", "float32"]})
    assert [case.dtype for case in expand_suite(suite, ["cpu"], 1)] == ["bfloat16", "float32", "float32"]
    assert load_model(str(checkpoint), "cpu", "auto").module.dtype == torch.bfloat16


@pytest.mark.parametrize(("config", "expected"), [({"torch_dtype": "float16"}, "float16"), ({}, "bfloat16")])
def test_configuration_has_priority_over_weights(checkpoint, config, expected):
    (checkpoint / "config.json").write_text(json.dumps(config))
    assert resolve_dtype(str(checkpoint), "auto") == expected


def test_unresolvable_dtype_raises_usage_error(checkpoint):
    (checkpoint / "config.json").write_text('{"dtype": "float64"}')
    with pytest.raises(UsageError, match="has the dtype float64; name one of float32"):
        resolve_dtype(str(checkpoint), "auto")
    with pytest.raises(UsageError, match="needs a checkpoint"):
        resolve_dtype("model.py:create_model", "auto")
