"""Newly written files have exactly the keys and columns of format 1, and those listed as added.

The files in `format_1` were written by commit 3c3b7ff, and contain every kind of nested record.
"""

import json
from pathlib import Path

import pytest

from nextword_bench.cli.main import main
from nextword_bench.profiling.schema import Profile
from nextword_bench.results.microbenchmarks import MicrobenchmarkFile
from nextword_bench.results.reader import read_json
from nextword_bench.results.schema import Run
from nextword_bench.results.verdicts import Comparison
from synthetic_runs import simulate_run

FORMAT_DIRECTORY = Path(__file__).with_name("format_1")
CSV_HEADERS = {
    "results.csv": "case,task,model,decoder,strategy,device,dtype,threads,batch,prompt_tokens,new_tokens,"
    "seed,data,status,note,metric,value,low,high,unit,param,prompt_group",
    "samples.csv": "heat,case,sample,step,metric,value",
    "verdicts.csv": "case,metric,base,new,ratio,low,high,verdict",
}
# The synthetic runs have no records in these lists, which the round trip covers.
EMPTY_LISTS = ("cases.checks.", "growth.")
# Optional keys that later releases added. Their defaults describe the files that lack them.
ADDED_KEYS = {
    *("param", "draft_model", "system", "group_by", "tokenizer", "name", "decoder_arguments"),
    *("call_count", "prompt_count", "trial_count", "is_removed"),
}


def remove_added_keys(value, stored):
    """Return a JSON value without the empty `ADDED_KEYS` that the corresponding `stored` value lacks."""
    if isinstance(value, list) and isinstance(stored, list) and len(value) == len(stored):
        return list(map(remove_added_keys, value, stored, strict=True))
    if isinstance(value, dict) and isinstance(stored, dict):
        return {
            key: remove_added_keys(child, stored.get(key))
            for key, child in value.items()
            if child or key in stored or key not in ADDED_KEYS
        }
    return value


def collect_key_paths(value, prefix=""):
    """Return the dotted paths of all keys in a JSON value, without list indices."""
    paths = set()
    if isinstance(value, dict):
        for key, child in value.items():
            paths |= {prefix + key} | collect_key_paths(child, f"{prefix}{key}.")
    elif isinstance(value, list):
        for element in value:
            paths |= collect_key_paths(element, prefix)
    return paths


@pytest.mark.parametrize(
    ("name", "model_class"),
    [
        ("run.json", Run),
        ("verdicts.json", Comparison),
        ("profile.json", Profile),
        ("micro.json", MicrobenchmarkFile),
    ],
)
def test_round_trip_preserves_keys_and_values(name, model_class):
    path = FORMAT_DIRECTORY / name
    stored = json.loads(path.read_bytes())
    assert remove_added_keys(json.loads(read_json(model_class, path).model_dump_json()), stored) == stored


@pytest.mark.usefixtures("_disable_charts")
def test_commands_write_format_1_keys_and_columns(tmp_path):
    grid = {"decoder": ["cached", "custom.py:wrong"], "new_tokens": 2}
    shards = [simulate_run(tmp_path / str(number), grid, shard=(number, 2), samples=1) for number in (1, 2)]
    merged = tmp_path / "merged"
    assert main(["report", *map(str, shards), "--out", str(merged)]) == 0
    assert main(["compare", str(merged), str(merged), "--join", str(merged)]) == 1

    for name in ("run.json", "verdicts.json", "benchmark.json", "sources.json"):
        stored_paths = collect_key_paths(json.loads((FORMAT_DIRECTORY / name).read_bytes()))
        expected = {path for path in stored_paths if not path.startswith(EMPTY_LISTS)}
        written = collect_key_paths(json.loads((merged / name).read_bytes()))
        written = {path for path in written if name != "verdicts.json" or not path.startswith("cases")}
        assert expected <= written, name
        assert {path.rpartition(".")[2] for path in written - expected} <= ADDED_KEYS, name
    for name, header in CSV_HEADERS.items():
        assert (merged / name).read_text(encoding="utf-8").splitlines()[0] == header
