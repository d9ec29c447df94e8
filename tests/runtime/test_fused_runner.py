"""Tests of the Triton kernels without a GPU: they run in Triton's interpreter, and compile for sm_90."""

import json
import os
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from nextword_bench.decoders.fast import create_static_decoder
from nextword_bench.models.loader import load_model
from nextword_bench.runtime.architectures import ARCHITECTURES, build_network
from project_paths import SUPPORT_DIRECTORY
from runtime_checks import assert_matches_generate
lazy from nextword_bench.runtime.fused_runner import FusedRunner

pytestmark = pytest.mark.slow
triton = pytest.importorskip("triton", reason="torch installs Triton only on Linux")
SIZE_KEYS = (
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "vocab_size",
)


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    script = SUPPORT_DIRECTORY / "interpret_fused_step.py"
    environment = os.environ | {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    output = subprocess.check_output(
        [sys.executable, script, tmp_path_factory.mktemp("models")], env=environment
    )
    return json.loads(output.splitlines()[-1])


@pytest.mark.parametrize("name", [*ARCHITECTURES, "ragged"])
def test_interpreted_step_passes_its_self_check_and_matches_generate(outcomes, name):
    assert outcomes[name]["note"] == ""
    assert outcomes[name]["actual"] == outcomes[name]["expected"]


def test_interpreted_step_passes_its_self_check_in_16_bits(outcomes):
    assert [outcomes["bfloat16"], *outcomes["tensor cores"]] == ["", "", ""]


def test_self_check_rejects_a_faulty_kernel(outcomes):
    assert outcomes["faulty kernel"].startswith(
        "ran the torch step: the fused step failed: its logits differ"
    )


def test_torch_step_runs_with_a_note_if_the_kernels_fail_to_build(get_tiny_model):
    """Tensors on the CPU cannot be passed to a compiled kernel."""
    model = load_model(get_tiny_model("llama"), "cpu", "float32")
    fast = create_static_decoder(model, has_kernels=True)
    assert fast.get_note().startswith("ran the torch step: the fused step failed: ")
    assert_matches_generate(model, fast, range(2))


@pytest.fixture
def sm_90_driver(monkeypatch):
    """Let `warmup` specialize and compile a kernel as a launch on an H100 would."""
    driver = SimpleNamespace(
        get_current_device=lambda: "sm_90",
        get_current_stream=lambda device: 0,
        get_current_target=lambda: triton.backends.compiler.GPUTarget("cuda", 90, 32),
    )
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)


@pytest.mark.usefixtures("sm_90_driver")
@pytest.mark.parametrize(
    ("architecture", "sizes", "dtype", "row_count", "capacity"),
    [
        pytest.param("gpt2", (), "float32", 8, 1024, id="gpt2"),
        pytest.param("llama", (2048, 8192, 32, 8, 64, 128256), "bfloat16", 1, 256, id="Llama-3.2-1B"),
        pytest.param("mistral", (4096, 14336, 32, 8, 128, 32000), "float16", 1, 32768, id="Mistral-7B"),
        pytest.param("qwen2", (3584, 18944, 28, 4, 128, 152064), "float32", 1, 128, id="Qwen2-7B"),
        pytest.param("qwen3", (2560, 9728, 32, 8, 128, 151936), "bfloat16", 8, 4224, id="Qwen3-4B"),
    ],
)
def test_kernels_compile_at_real_sizes_without_spills(
    tmp_path, architecture, sizes, dtype, row_count, capacity
):
    config = AutoConfig.for_model(
        architecture, num_hidden_layers=1, **dict(zip(SIZE_KEYS, sizes, strict=False))
    )
    with torch.device("meta"):
        network = build_network(AutoModelForCausalLM.from_config(config, dtype=getattr(torch, dtype)))
        indices, logits = (
            torch.zeros(row_count, 1, dtype=torch.long),
            torch.empty(row_count, config.vocab_size),
        )
    runner = FusedRunner(network, row_count, capacity)
    launches = runner.plan_launches(indices, indices[0], indices, logits)
    assert len(launches) >= 7
    binary = tmp_path / "kernel.cubin"
    for launch in launches:
        kernel = launch.kernel.warmup(**launch.arguments, **launch.options, grid=launch.grid)
        binary.write_bytes(kernel.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", binary], text=True)
        assert re.search(r"STACK:(\d+)", usage)[1] == "0", (kernel.name, launch.grid, usage)
        assert kernel.metadata.shared <= 99 * 1024  # the smallest limit per block of any GPU since sm_80
