"""Operator costs from trace events, and kernel names."""

import json

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from nextword_bench.models.loader import load_model
from nextword_bench.profiling.operator_profile import compute_event_costs, shorten_kernel_name


@pytest.mark.slow
def test_self_times_match_key_averages(get_tiny_model, tmp_path):
    module = load_model(get_tiny_model(), "cpu", "float32").module
    with torch.inference_mode(), profile(activities=[ProfilerActivity.CPU]) as profiler:
        module(torch.tensor([[5, 6, 7]]))
    profiler.export_chrome_trace(str(tmp_path / "trace.json"))
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    categories = ("cpu_op", "cuda_runtime", "overhead")  # with a GPU, `key_averages` has rows of the last two
    costs = compute_event_costs([event for event in events if event.get("cat") in categories])
    expected = {row.key: row.self_cpu_time_total / 1e3 for row in profiler.key_averages()}
    assert {name: cost.self_ms for name, cost in costs.items()} == pytest.approx(expected, abs=1e-3)
    assert costs["aten::addmm"].call_count == 2 * 4


@pytest.mark.parametrize(
    ("signature", "expected"),
    [
        (
            "void at::native::vectorized_elementwise_kernel<4, at::native::AUnaryFunctor<long, long, bool, "
            "at::native::(anonymous namespace)::CompareEqFunctor<long> >, std::array<char*, 2ul> >(int)",
            "vectorized_elementwise_kernel<CompareEqFunctor>",
        ),
        ("void at::native::CatArrayBatchedCopy<at::native::OpaqueType<4u>, 64>(int)", "CatArrayBatchedCopy"),
        ("std::enable_if<!(false), void>::type internal::gemvx::kernel<int>(int)", "internal::gemvx::kernel"),
        ("Memcpy DtoH (Device -> Pinned)", "Memcpy DtoH (Device -> Pinned)"),
        ("triton_poi_fused_add_0", "triton_poi_fused_add_0"),
    ],
)
def test_kernel_signature_is_shortened(signature, expected):
    assert shorten_kernel_name(signature) == expected
