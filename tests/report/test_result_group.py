"""Tests of how a report groups the results of custom models."""

from nextword_bench.report.result_group import build_result_groups
from nextword_bench.results.reader import RunReader
from synthetic_runs import simulate_run


def build_suggestion_group(path, tokenizers):
    grid = {"task": "suggest", "model": ["ngram3", "own.py:build"], "tokenizer": tokenizers}
    (group,) = build_result_groups([RunReader(simulate_run(path, grid))])
    return group


def test_custom_model_is_compared_with_models_that_have_no_tokenizer(tmp_path):
    group = build_suggestion_group(tmp_path / "run", ["gpt2"])
    assert group.varying_settings == ["model"]
    assert len({result.case.comparison_group for result in group.results}) == 1
    assert "tokenizer gpt2 for own.py:build" in group.describe_common_settings()


def test_several_tokenizers_of_one_model_are_a_setting(tmp_path):
    group = build_suggestion_group(tmp_path / "run", ["gpt2", "lstm"])
    assert group.varying_settings == ["model", "tokenizer"]
