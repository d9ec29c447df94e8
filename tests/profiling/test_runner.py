"""The `profile` command, on decoders with known costs."""

import gzip
import json
import os
import platform
import shutil
import sys
from types import SimpleNamespace

import pytest
import torch

from browser import PHONE, browser, has_horizontal_overflow, visit  # noqa: F401
from nextword_bench.cli.main import main
from nextword_bench.profiling.schema import Profile
from nextword_bench.report.formatting import format_number
from project_paths import CUSTOM_DECODERS_DIRECTORY
from run_helpers import SMALL_SETTINGS, format_flags, run_command

pytestmark = pytest.mark.slow

STEP_COUNT = 4
DECODER_FILE = CUSTOM_DECODERS_DIRECTORY / "profiled.py"
SLEEP_FUNCTION = "sleep_4_ms (~/<i>$x$.py)"


def read_cases(directory):
    return Profile.model_validate_json((directory / "profile.json").read_text()).cases


@pytest.fixture(scope="module")
def profiled(get_tiny_model, tmp_path_factory):
    """A finished profile of `cached` and of the custom decoders, whose file name needs escaping."""
    home = tmp_path_factory.mktemp("home")
    decoder_file = shutil.copy(DECODER_FILE, home / "<i>$x$.py")
    output_directory = home / "out"
    (home / "project").mkdir()
    custom_names = ("decode_with_known_costs", "decode_slower_if_instrumented", "raise_error")
    decoders = ["cached", *(f"{decoder_file}:{name}" for name in custom_names)]
    settings = SMALL_SETTINGS | {"new_tokens": STEP_COUNT}
    flags = format_flags(model=get_tiny_model(), decoder=decoders, out=output_directory, **settings)
    process = run_command("profile", *flags, cwd=home / "project", env=os.environ | {"HOME": str(home)})
    assert output_directory.is_dir(), process.stderr
    cached, known_costs, distorted, failing = read_cases(output_directory)
    return SimpleNamespace(
        home=home,
        output_directory=output_directory,
        process=process,
        cached=cached,
        known_costs=known_costs,
        distorted=distorted,
        failing=failing,
    )


def test_added_function_and_operator_are_significant(profiled):
    case = profiled.known_costs
    assert case.costs["function"][SLEEP_FUNCTION].call_count == STEP_COUNT
    assert case.costs["operator"]["aten::sort"].call_count == STEP_COUNT
    assert {SLEEP_FUNCTION, "aten::sort"} <= set(case.significant_names)
    assert profiled.cached.significant_names == []
    assert list(case.breakdown.phases_ms) == ["prefill", "forward", "pick", "cache", "tensor", "python"]


def test_self_time_includes_native_calls(profiled):
    assert profiled.known_costs.costs["function"][SLEEP_FUNCTION].self_ms >= STEP_COUNT * 4


def test_profile_json_has_documented_keys(profiled):
    stored = json.loads((profiled.output_directory / "profile.json").read_text())
    case = stored["cases"][1]
    listing = case["memory"]["listings"][0]
    assert list(stored) == ["format", "finished", "command", "facts", "cases"]
    assert list(case) == ["record", "split", "costs", "clear", "memory", "trace", "compiled"]
    assert list(case["split"]) == ["phases_ms", "whole_ms", "calls_ms", "gap_low", "gap_high"]
    assert list(case["costs"]["operator"]["aten::sort"]) == ["calls", "own_ms", "total_ms", "charged_ms"]
    assert list(listing) == ["function", "lines", "users", "cut_short"]
    assert list(listing["lines"][0]) == ["number", "source", "hits", "rise_mb", "highest_mb"]


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_unmeasurable_memory_is_shown_with_reason(profiled):
    memory = profiled.distorted.memory
    assert (memory.model_mb, memory.peak_mb) == (None, None)
    assert "not measured: the decoder starts" in (profiled.output_directory / "index.html").read_text()


def test_memory_is_attributed_to_allocating_line(profiled):
    functions = profiled.known_costs.memory.functions
    (lines,) = (
        listing.lines for listing in functions if listing.function.startswith("decode_with_known_costs ")
    )
    retaining, allocating, freeing = (
        next(line for line in lines if fragment in line.source)
        for fragment in ("append", "5_000_000", "del ")
    )
    increments_mb = [retaining.increment_mb, allocating.increment_mb, freeing.increment_mb]
    assert increments_mb == pytest.approx([2, 5, -5], abs=0.7)
    assert retaining.hit_count == STEP_COUNT


def test_phase_sum_outside_tolerance_is_reported(profiled):
    assert not profiled.distorted.breakdown.is_within_tolerance
    assert (
        ":decode_slower_if_instrumented: the sum of its phases differs from its latency by +"
        in profiled.process.stdout
    )


def test_decoder_failure_affects_only_its_case(profiled):
    assert profiled.process.returncode == 1
    assert profiled.failing.record.note.startswith("ValueError: <b>")


def test_trace_contains_call_steps_and_cache_spans(profiled):
    trace = json.loads(gzip.decompress((profiled.output_directory / profiled.cached.trace_file).read_bytes()))
    names = [event["name"] for event in trace["traceEvents"] if event["ph"] == "X"]
    assert (names.count("call"), names.count("tick"), names.count("cache")) == (1, STEP_COUNT, 2 * STEP_COUNT)
    assert names.count("aten::addmm") == STEP_COUNT * 2 * 4


def test_output_omits_home_directory_and_host_name(profiled):
    for path in profiled.output_directory.iterdir():
        data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        assert str(profiled.home).encode() not in data
        assert f'"{platform.node()}"'.encode() not in data


def test_page_escapes_source_and_fits_phone_viewport(profiled, visit):  # noqa: F811
    page = visit(profiled.output_directory / "index.html", viewport=PHONE)
    text = page.inner_text("body")
    for expected in ("</code><script>alert(1)</script>", SLEEP_FUNCTION, "ValueError: <b>"):
        assert expected in text
    assert page.locator("script, i").count() == 0
    chart_top, findings_top = (
        page.locator(name).bounding_box()["y"] for name in ("#phases svg", ".findings")
    )
    assert chart_top < min(findings_top, PHONE["height"])
    assert "--out" not in page.inner_text("footer pre")
    assert page.locator(".scroll:has(.label)").evaluate_all(
        "all => all.every(box => box.scrollWidth <= box.clientWidth)"
    )
    memories = [case.memory for case in (profiled.cached, profiled.known_costs)]
    assert f"needs {format_number(max(memory.total_mb for memory in memories))} MB" in page.inner_text(
        "#memory h3"
    )
    assert not has_horizontal_overflow(page)


def test_existing_profile_is_not_overwritten(profiled, capsys):
    assert main(["profile", "--out", str(profiled.output_directory)]) == 2
    assert "profile.json" in capsys.readouterr().err


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_cuda_profile_lists_added_kernel_and_graph_kernels(get_tiny_model, tmp_path):
    decoders = ["fast", f"{DECODER_FILE}:decode_with_known_costs"]
    settings = SMALL_SETTINGS | {"device": "cuda", "new_tokens": STEP_COUNT}
    flags = format_flags(model=get_tiny_model(), decoder=decoders, out=tmp_path, **settings)
    assert main(["profile", *flags]) == 0
    fast, known_costs = read_cases(tmp_path)
    (sort_kernel,) = (name for name in known_costs.costs["operator"] if "sort" in name.lower())
    assert known_costs.costs["operator"][sort_kernel].call_count == STEP_COUNT
    assert sort_kernel in known_costs.significant_names
    assert fast.costs["operator"]["vectorized_layer_norm_kernel"].call_count == STEP_COUNT * (2 * 2 + 1)
