"""End-to-end tests of the `generate` task across strategies, dtypes, devices and prompt files."""

import pandas as pd
import pytest
import torch

import nextword_bench as nb
from nextword_bench.cli.main import main
from run_helpers import SMALL_SETTINGS, format_flags, get_custom_decoder, select_case

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("skip_charts")]

DEVICES = [
    "cpu",
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")),
]


@pytest.mark.parametrize("device", DEVICES)
def test_cached_agrees_for_all_strategies_and_dtypes(get_tiny_model, tmp_path, device):
    table = nb.run(
        model=get_tiny_model("llama"),
        strategy=["greedy", "num_beams=3,num_return_sequences=2", "top_p=0.9,temperature=0.7"],
        dtype=["float32", "bfloat16", "float16"],
        samples=2,
        out=tmp_path,
        **SMALL_SETTINGS | {"device": device},
    )
    assert table.case.nunique() == 9
    assert set(table.status) == {"ok"}
    assert table[table.metric == "agreement"].value.tolist() == [1] * 9
    assert table[table.metric == "latency_ms"].low.isna().all()  # two samples give no interval


def test_custom_sampler_is_verified_by_distribution(get_tiny_model, tmp_path):
    names = [
        "sample_correctly",
        "sample_low_temperature",
        "sample_large_top_k",
        "forward_keywords",
        "decode_correctly",
    ]
    table = nb.run(
        model=get_tiny_model(),
        decoder=map(get_custom_decoder, names),
        strategy="top_k=10",
        batch=16,
        samples=6,
        out=tmp_path,
        **SMALL_SETTINGS,
    )
    rows = [select_case(table, name).loc["latency_ms"] for name in names]
    assert [row.status for row in rows] == ["ok", "mismatch", "mismatch", "ok", "skipped"]
    _, low_temperature, large_top_k, _, greedy_only = rows
    assert "do not fit" in low_temperature.note
    assert "first differs" in large_top_k.note
    assert "does not take top_k" in greedy_only.note


def test_suite_with_ragged_prompts_baseline_and_lossy_decoder(get_tiny_model, tmp_path, monkeypatch, capsys):
    (tmp_path / "prompts.csv").write_text('id,prompt\n1,z\n2,"z, z, z"\n')
    (tmp_path / "suite.toml").write_text(f"""
        samples = 50
        baseline = "naive"
        [[cases]]
        model = "{get_tiny_model()}"
        decoder = ["naive", "cached", "{get_custom_decoder("corrupt_third_token")}"]
        prompts = "prompts.csv"
        device = ["cpu", "cuda:99"]
        threads = 1
        batch = 2
        min_agreement = 0.5
    """)
    monkeypatch.chdir(tmp_path.anchor)  # the suite's paths are relative to its own directory
    flags = format_flags(samples=2, new_tokens=8, out=tmp_path / "out")
    assert main(["run", str(tmp_path / "suite.toml"), *flags]) == 0
    output = capsys.readouterr().out
    assert "(inexact)" in output
    assert output.splitlines()[-1].startswith("cached ran at")  # the exact decoder is the headline

    table = nb.read(tmp_path / "out")
    assert set(table.status[table.device != "cpu"]) == {"skipped"}
    table = table[table.device == "cpu"]
    cached = select_case(table, "cached")
    assert cached.value["tokens_fed"] == 2 * (7 + 7)
    assert cached.data.iloc[0].startswith("prompts.csv#")
    assert select_case(table, "naive").value["speedup"] == 1
    assert 0.5 <= select_case(table, "corrupt_third_token").value["agreement"] <= 7 / 8


def test_missing_device_fails_under_strict(get_tiny_model, tmp_path):
    settings = SMALL_SETTINGS | {"device": ["cpu", "cuda:99"]}
    flags = format_flags(model=get_tiny_model(), samples=1, out=tmp_path, **settings)
    assert main(["run", *flags, "--strict"]) == 1
    table = nb.read(tmp_path)
    (row,) = select_case(table, "cached", device="cuda:99").itertuples()
    assert row.status == "failed"
    assert "no cuda:99 device" in row.note
    assert pd.isna(row.value)
    assert set(select_case(table, "cached", device="cpu").status) == {"ok"}
