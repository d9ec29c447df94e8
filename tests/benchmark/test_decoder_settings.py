"""An end-to-end run of a parameter sweep with a draft model."""

import pytest

import nextword_bench as nb
from project_paths import BENCH_DIRECTORY
from run_helpers import SMALL_SETTINGS, select_case

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("skip_charts")]


@pytest.fixture(scope="module")
def sweep_table(get_tiny_model, tmp_path_factory):
    """The results of a sweep whose draft model is the target, so that every draft is accepted."""
    return nb.run(
        out=tmp_path_factory.mktemp("sweep") / "out",
        model=get_tiny_model(),
        draft_model=get_tiny_model(),
        decoder=["hf", "hf-assisted", f"{BENCH_DIRECTORY / 'decoders' / 'speculative.py'}:decode"],
        param=["draft_length=2"],
        samples=2,
        **SMALL_SETTINGS,
    )


@pytest.mark.parametrize(
    ("decoder", "metric"), [("hf-assisted", "draft_acceptance"), ("decode", "acceptance")]
)
def test_draft_model_is_measured_apart_from_the_target(sweep_table, decoder, metric):
    rows, baseline = select_case(sweep_table, decoder), select_case(sweep_table, "hf").value
    assert set(zip(rows.status, rows.param, strict=True)) == {("ok", "draft_length=2")}
    assert rows.value[metric] == 1
    assert rows.value["speedup"] > 0
    # Each of two rounds yields two draft tokens and one of the target's.
    assert (rows.value["forward_calls"], rows.value["draft_forward_calls"]) == (2, 4)
    assert rows.value["tokens_fed"] == baseline["tokens_fed"]
    assert rows.value["model_size_mb"] == pytest.approx(2 * baseline["model_size_mb"], rel=0.01)
    assert "draft_forward_calls" not in baseline
