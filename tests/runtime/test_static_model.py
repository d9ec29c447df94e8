"""Tests of the static steps of `fast` and `cached` against `generate`, on the CPU and on CUDA."""

from dataclasses import replace
from functools import cache

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from nextword_bench.config.strategy import Strategy
from nextword_bench.decoders.cached import create_graph_decoder
from nextword_bench.decoders.factory import make_decoder
from nextword_bench.decoders.fast import create_static_decoder
from nextword_bench.generation.request import GenerationRequest, ignore_step
from nextword_bench.models.loader import load_model
from nextword_bench.runtime import module_runner
from nextword_bench.runtime.architectures import ARCHITECTURES
from nextword_bench.runtime.cuda_graph import GraphCache
from runtime_checks import assert_matches_generate, run_decoder
from runtime_models import save_varied_model
from tiny_models import POSITIONS

requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
DEVICES = ["cpu", pytest.param("cuda", marks=requires_cuda)]
HISTORY_RULES = "top_p=0.9,top_k=5,repetition_penalty=1.2,no_repeat_ngram_size=2"


@pytest.fixture(scope="module")
def load_varied_model(tmp_path_factory):
    get_directory = cache(lambda name: save_varied_model(name, tmp_path_factory.mktemp(name)))
    return lambda name, device="cpu", dtype="float32": load_model(get_directory(name), device, dtype)


def make_static_fast(model):
    """Return `fast` without the CPU kernels that it would choose for GPT-2."""
    return create_static_decoder(model, has_kernels=model.device != "cpu")


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_fast_matches_generate_under_random_strategies(load_varied_model, architecture, device):
    fast = make_static_fast(load_varied_model(architecture, device))
    first_seed = 12 * list(ARCHITECTURES).index(architecture)
    assert_matches_generate(load_varied_model(architecture, device), fast, range(first_seed, first_seed + 12))
    assert ("torch step" in fast.get_note()) == (device == "cpu"), fast.get_note()


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("architecture", ["gpt2", "llama", "mistral", "gpt_neox", "opt"])
def test_static_cached_matches_generate_under_random_strategies(get_tiny_model, architecture, device):
    model = load_model(get_tiny_model(architecture), device, "float32")
    cached = create_graph_decoder(model)
    assert cached.get_note() == "replayed a CUDA graph"
    assert_matches_generate(model, cached, range(6))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("architecture", ["mamba", "bloom"])
def test_cached_runs_eagerly_if_static_cache_is_unsupported(get_tiny_model, architecture, device):
    model = load_model(get_tiny_model(architecture), device, "float32")
    cached = create_graph_decoder(model)
    assert cached.get_note().startswith("ran eagerly: its ")
    request = GenerationRequest.from_prompts(model, [[1, 2, 3]], 5, Strategy(), stop_at_eos=False)
    assert run_decoder(cached, request) == run_decoder(make_decoder("hf", model), request)


def test_cached_runs_eagerly_if_its_static_step_differs(get_tiny_model, monkeypatch):
    step = module_runner.ModuleRunner.step
    monkeypatch.setattr(
        module_runner.ModuleRunner,
        "step",
        lambda runner, tokens, slot, padding: step(runner, tokens, slot, padding * 0),
    )
    assert "logits differ" in create_graph_decoder(load_model(get_tiny_model(), "cpu", "float32")).get_note()


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["gpt2", "mistral"])
@pytest.mark.parametrize("make_static_decoder", [make_static_fast, create_graph_decoder])
def test_traced_step_is_reused_by_later_calls(get_tiny_model, monkeypatch, make_static_decoder, architecture):
    """A trace, like a CUDA graph, records tensor addresses and runs none of the Python code again."""
    model, traces = load_model(get_tiny_model(architecture), "cpu", "float32"), []
    decoder = make_static_decoder(model)

    def trace_function(graphs, function, mutated):
        snapshots = [tensor.clone() for tensor in mutated]
        with torch.inference_mode(False), torch.no_grad(), torch.random.fork_rng([]):
            traces.append(make_fx(lambda: function())())
        for tensor, snapshot in zip(mutated, snapshots, strict=True):
            tensor.copy_(snapshot)
        return traces[-1]

    monkeypatch.setattr(GraphCache, "_capture_graph", trace_function)
    strategy = Strategy.parse("repetition_penalty=1.3,no_repeat_ngram_size=2")
    monkeypatch.setattr(
        "nextword_bench.generation.graph_loop.select_tokens", lambda scores, noise: scores.argmax(-1)
    )
    for prompts in ([[5], list(range(9, 30))], [[7, 8, 9, 7], [3, 4]]):
        request = GenerationRequest.from_prompts(model, prompts, 20, strategy, stop_at_eos=False)
        assert run_decoder(decoder, request) == run_decoder(make_decoder("hf", model), request)
    assert len(traces) == 1


def test_concurrent_states_do_not_share_a_cache(load_varied_model):
    model = load_varied_model("llama")
    static_model, mask = make_static_fast(model).model, torch.ones(1, 3)
    first_state, second_state = static_model.create_state(mask, 1), static_model.create_state(mask, 1)
    first_state.forward_tokens(torch.tensor([[1, 2, 3]]))
    second_state.forward_tokens(torch.tensor([[7, 8, 9]]))
    expected = model.module(torch.tensor([[1, 2, 3, 4]])).logits[:, -1:]
    assert torch.allclose(first_state.forward_tokens(torch.tensor([[4]])), expected, atol=1e-4)


@pytest.mark.parametrize("device", DEVICES)
def test_output_at_maximum_length_is_not_overwritten_by_the_next_call(load_varied_model, device):
    model = load_varied_model("gpt2", device)
    fast = make_static_fast(model)
    request = GenerationRequest.from_prompts(
        model, [list(range(POSITIONS - 4))], 4, Strategy(), stop_at_eos=False
    )
    with torch.inference_mode():
        output = fast(request, ignore_step)
        fast(replace(request, tokens=request.tokens + 1), ignore_step)
    assert output.tolist() == run_decoder(make_decoder("hf", model), request)[0]


@pytest.mark.slow
@requires_cuda
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("architecture", ["gpt2", "qwen3"])
@torch.inference_mode()
def test_cuda_fused_logits_match_the_float32_module_over_several_splits(
    load_varied_model, architecture, dtype
):
    reference, model = load_varied_model(architecture, "cuda"), load_varied_model(architecture, "cuda", dtype)
    tokens = torch.randint(280, (3, 600), generator=torch.Generator().manual_seed(0)).cuda()
    mask = (torch.arange(600) >= torch.tensor([[480], [500], [505]])).long().cuda()
    fast = make_decoder("fast", model)
    errors = []
    expected = reference.create_state(mask, 0).forward_tokens(tokens, logits_to_keep=90)
    for state in (fast.model.create_state(mask[:, :510], 90), model.create_state(mask[:, :510], 90)):
        state.forward_tokens(tokens[:, :510])
        actual = torch.cat(
            [state.forward_tokens(column) for column in tokens[:, 510:].split(1, dim=1)], dim=1
        )
        errors.append(float((actual - expected).norm() / expected.norm()))
    assert not fast.get_note()
    assert errors[0] <= max(1.5 * errors[1], 1e-5)


@pytest.mark.slow
@requires_cuda
@pytest.mark.parametrize("decoder_name", ["fast", "cached"])
@torch.inference_mode()
def test_cuda_step_is_one_graph_launch_and_never_synchronizes(get_tiny_model, decoder_name):
    model = load_model(get_tiny_model("llama"), "cuda", "float32")
    decoder = make_decoder(decoder_name, model)
    request = GenerationRequest.from_prompts(
        model, [[1, 2, 3]], 20, Strategy.parse(HISTORY_RULES), stop_at_eos=False
    )
    decoder(request, ignore_step)
    try:
        decoder(request, lambda: torch.cuda.set_sync_debug_mode("error"))
    finally:
        torch.cuda.set_sync_debug_mode("default")

    def count_launches(new_tokens):
        with torch.profiler.profile() as profile:
            decoder(replace(request, new_tokens=new_tokens), ignore_step)
        names = [event.name for event in profile.events()]
        return names.count("cudaGraphLaunch"), sum("LaunchKernel" in name for name in names)

    (short_graphs, short_kernels), (long_graphs, long_kernels) = count_launches(10), count_launches(20)
    assert long_graphs - short_graphs == 10
    assert long_kernels - short_kernels <= 2 * 10  # a replay sets the generator's seed and offset


@pytest.mark.slow
def test_hf_compiled_resets_and_reuses_its_cache(get_tiny_model, monkeypatch):
    model, addresses = load_model(get_tiny_model("mistral"), "cpu", "float32"), []
    compiled, generate = make_decoder("hf-compiled", model), model.module.generate

    def record_cache_address(*arguments, **keywords):
        output = generate(*arguments, **keywords)
        if "cache" in keywords:
            addresses.append(keywords["cache"].layers[0].keys.data_ptr())
        return output

    monkeypatch.setattr(model.module, "generate", record_cache_address)
    for prompt in ([4, 5, 6, 7, 8, 9, 3, 3], [9, 8, 7, 6, 5, 4, 9, 9], [3, 4]):
        request = GenerationRequest.from_prompts(model, [prompt], 9, Strategy(), stop_at_eos=False)
        with torch.compiler.set_stance("force_eager"):
            assert run_decoder(compiled, request) == run_decoder(make_decoder("hf", model), request)
    assert addresses == addresses[:1] * 3
