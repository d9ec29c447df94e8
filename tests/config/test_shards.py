"""Partitioning of a suite among machines."""

import random

import pytest

from nextword_bench.cli.main import main
from nextword_bench.config.shards import select_shard_cases
from nextword_bench.config.suite import Grid, Suite
from nextword_bench.config.suite_expansion import expand_suite
from nextword_bench.results.reader import read_run
from run_helpers import SMALL_SETTINGS, format_flags


def make_random_grids(seed):
    rng = random.Random(seed)

    def sample_subset(*values):
        return rng.sample(values, rng.randint(1, len(values)))

    return [
        Grid(
            task=sample_subset("generate", "suggest"),
            model=sample_subset("gpt2", "ngram3", "lstm"),
            decoder=sample_subset("hf", "cached", "naive"),
            batch=sample_subset(1, 2, 8),
            threads=rng.choice([None, sample_subset(1, 2, 4)]),
            device=rng.choice([None, sample_subset("cpu", "cuda")]),
        )
        for _ in range(3)
    ]


@pytest.mark.parametrize("seed", range(8))
def test_partition_is_complete_and_machine_independent(seed):
    shard_count = seed % 4 + 2
    grids = make_random_grids(seed)
    suites = [Suite(cases=grids, shard=(index + 1, shard_count)) for index in range(shard_count)]
    shard_by_group = {}
    for devices, core_count in ((["cpu"], 2), (["cpu", "cuda"], 4), (["cpu", "mps"], 1)):
        all_cases = expand_suite(suites[0], devices, core_count)
        shards = [select_shard_cases(suite, all_cases) for suite in suites]
        assert sorted(case.id for shard in shards for case in shard) == sorted(case.id for case in all_cases)
        for index, shard in enumerate(shards):
            for case in shard:
                group = case.comparison_group.model_copy(update={"device": "any", "threads": 1})
                assert shard_by_group.setdefault(group, index) == index


def test_shards_are_balanced():
    grids = [
        Grid(batch=range(1, 7)),
        Grid(model="distilgpt2", batch=[1, 2], decoder=["hf", "cached", "naive"]),
    ]
    suites = [Suite(cases=grids, shard=f"{number}/3") for number in (1, 2, 3)]
    assert [len(select_shard_cases(suite, expand_suite(suite, ["cpu"], 2))) for suite in suites] == [4, 4, 4]


@pytest.mark.slow
def test_empty_shard_writes_run_without_loading_model(tmp_path, capsys):
    flags = format_flags(
        model=tmp_path / "absent", baseline="cached", shard="2/2", out=tmp_path / "out", **SMALL_SETTINGS
    )
    assert main(["run", *flags]) == 0
    run = read_run(tmp_path / "out")
    assert (run.suite.shard, run.cases) == ((2, 2), [])
    assert "nothing to measure" in capsys.readouterr().out
