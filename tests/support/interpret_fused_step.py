"""Runs the fused step in Triton's interpreter, and prints the outcome of each check as JSON.

It is a script because TRITON_INTERPRET=1 must be set before Triton is imported.
"""

import json
import sys
from pathlib import Path
from unittest.mock import patch

import torch

from nextword_bench.config.strategy import Strategy
from nextword_bench.decoders.factory import make_decoder
from nextword_bench.decoders.fast import decode_static_model
from nextword_bench.decoders.loop_decoder import LoopDecoder
from nextword_bench.generation.request import GenerationRequest, ignore_step
from nextword_bench.models.loader import load_model
from nextword_bench.runtime import fused_runner, static_model
from nextword_bench.runtime.architectures import ARCHITECTURES, build_network
from nextword_bench.runtime.runner_factory import RunnerFactory
from nextword_bench.runtime.tiling import TensorCoreTile, Tile
from runtime_models import save_varied_model

RAGGED_PROMPTS = [[9, 8, 7, 6, 5, 4, 3], [11, 12]]


@torch.inference_mode()
def decode_with_fused_step(directory, prompts, strategy):
    model = load_model(directory, "cpu", "float32")
    request = GenerationRequest.from_prompts(model, prompts, 3, Strategy.parse(strategy), stop_at_eos=False)
    factory = RunnerFactory(build_network(model.module), has_kernels=True)
    decoders = {
        "actual": LoopDecoder(static_model.StaticModel(model, factory), decode_static_model),
        "expected": make_decoder("hf", load_model(directory, "cpu", "float32")),
    }
    outcome = {}
    for name, decoder in decoders.items():
        torch.manual_seed(0)
        outcome[name] = decoder(request, ignore_step).tolist()
    return outcome | {"note": factory.get_note()}


def get_self_check_note(directory, dtype, row_count):
    factory = RunnerFactory(build_network(load_model(directory, "cpu", dtype).module), has_kernels=True)
    factory(row_count, 8)
    return factory.get_note()


def main():
    directories = {name: save_varied_model(name, Path(sys.argv[1], name)) for name in ARCHITECTURES}
    # Few large tiles keep the interpreter fast. Small splits make short sequences cross one.
    with (
        patch.object(static_model, "CAPACITY_BUCKET", 16),
        patch.object(fused_runner, "choose_attention_tile", lambda *_: Tile(8, 4)),
        patch.object(fused_runner, "choose_linear_tile", return_value=Tile(64, 4)) as choose_linear_tile,
    ):
        outcomes = {
            name: decode_with_fused_step(directory, RAGGED_PROMPTS[:1], "greedy")
            for name, directory in directories.items()
        }
        outcomes["bfloat16"] = get_self_check_note(directories["gpt2"], "bfloat16", 1)
        choose_linear_tile.return_value = Tile(64, 4, row_count=2)
        outcomes["ragged"] = decode_with_fused_step(directories["gpt2"], RAGGED_PROMPTS, "top_k=5")
        # The interpreter has no `tl.dot` for bfloat16.
        choose_linear_tile.return_value = TensorCoreTile(64, 2, 16, 3)
        outcomes["tensor cores"] = [
            get_self_check_note(directories[name], "float16", 2) for name in ("gpt2", "llama")
        ]
        with patch.object(fused_runner.kernels, "_apply_activation", lambda inputs, ACTIVATION: inputs):
            outcomes["faulty kernel"] = get_self_check_note(directories["gpt2"], "float16", 1)
    print(json.dumps(outcomes))


if __name__ == "__main__":
    main()
