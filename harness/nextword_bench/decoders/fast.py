"""The `fast` decoder: the generation loops on this package's runtimes, with speculation on the CPU."""

from functools import partial
from typing import cast

from torch import Tensor

from nextword_bench.decoders.loop_decoder import LoopDecoder
from nextword_bench.errors import UnsupportedError
from nextword_bench.generation.graph_loop import decode_with_graphs
from nextword_bench.generation.request import GenerationRequest, StepCallback
from nextword_bench.generation.speculative import SpeculationStats, decode_speculatively
from nextword_bench.generation.token_loop import decode
from nextword_bench.models.protocol import DraftingModel, Model
from nextword_bench.runtime.architectures import build_network, find_architecture
from nextword_bench.runtime.runner_factory import RunnerFactory
from nextword_bench.runtime.static_model import StaticModel
lazy from nextword_bench.generation.compiled_sampling import load_sampling_kernel
lazy from nextword_bench.models.huggingface.causal import HuggingFaceModel
lazy from nextword_bench.runtime.cpu_model import PackedModel  # numba takes a second to import

# The host queues graphs faster than the device runs them, and each poll for end tokens drains that queue.
_ACCELERATOR_POLL_INTERVAL = 4


def create_fast_decoder(model: HuggingFaceModel) -> LoopDecoder:
    """Create the decoder on the CPU kernels, or for another device on the static step."""
    find_architecture(model.module.config)  # raises if the architecture is unsupported
    if model.placement:
        raise UnsupportedError("fast needs the whole model on one device; use cached")
    if model.device == "cpu":
        packed_model = PackedModel(build_network(model.module), model.tokenizer, model.info)
        note = "" if model.module.dtype.itemsize == 4 else "computed in float32 on the 16-bit weights"
        model.release_module()
        return _create_speculative_decoder(packed_model, note)
    return create_static_decoder(model, has_kernels=model.device.startswith("cuda"))


def create_static_decoder(model: HuggingFaceModel, has_kernels: bool) -> LoopDecoder:
    """Create the decoder on a step of fixed shapes. With `has_kernels`, it tries the fused Triton step."""
    factory = RunnerFactory(build_network(model.module), has_kernels)
    static_model = StaticModel(model, factory)
    static_model.release_buffers(static_model.acquire_buffers(1, 1))  # builds and checks the fused step
    return LoopDecoder(static_model, decode_static_model, get_note=factory.get_note, has_own_runtime=True)


def decode_static_model(model: Model, request: GenerationRequest, on_step: StepCallback) -> Tensor:
    """Run the graph loop on a `StaticModel`. An accelerator is polled for end tokens only at intervals."""
    poll_interval = 1 if request.tokens.is_cpu else _ACCELERATOR_POLL_INTERVAL
    return decode_with_graphs(model, request, on_step, poll_interval)


def _create_speculative_decoder(model: PackedModel, note: str) -> LoopDecoder:
    load_sampling_kernel()
    stats = SpeculationStats()
    loop = partial(_decode_drafting_model, stats=stats, tokens_per_pass=model.tokens_per_pass)
    return LoopDecoder(model, loop, get_note=lambda: note, has_own_runtime=True, speculation_stats=stats)


def _decode_drafting_model(
    model: Model,
    request: GenerationRequest,
    on_step: StepCallback,
    stats: SpeculationStats,
    tokens_per_pass: int,
) -> Tensor:
    if request.strategy.num_beams > 1:
        return decode(model, request, on_step)
    return decode_speculatively(cast(DraftingModel, model), request, on_step, stats, tokens_per_pass)
