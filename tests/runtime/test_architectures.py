"""Tests of the conversion of transformers modules, and of the configurations that `fast` rejects."""

import pytest
import torch

import nextword_bench as nb
from nextword_bench.errors import UnsupportedError
from nextword_bench.models.loader import load_model
from nextword_bench.runtime.architectures import build_network
from runtime_models import save_varied_model
from tiny_models import save_tiny_model


@pytest.mark.parametrize("architecture", ["gpt2", "llama"])
def test_module_shares_repacked_weights_and_keeps_its_logits(tmp_path, architecture):
    module = load_model(save_varied_model(architecture, tmp_path), "cpu", "float32").module
    tokens = torch.arange(9)[None]
    expected = module(tokens).logits
    qkv = build_network(module).layers[0].qkv
    torch.testing.assert_close(module(tokens).logits, expected)
    assert qkv.weight.data_ptr() in {parameter.data_ptr() for parameter in module.parameters()}


@pytest.mark.parametrize(
    ("architecture", "settings", "reason"),
    [
        ("opt", {}, "this is a opt"),
        ("gpt2", {"activation_function": "relu"}, "not relu"),
        ("llama", {"hidden_act": "gelu"}, "not gelu"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "rope_type=dynamic"),
        ("llama", {"sliding_window": 4}, "sliding_window"),
        ("llama", {"attention_chunk_size": 4}, "attention_chunk_size"),
        ("llama", {"is_causal": False}, "is_causal"),
    ],
)
def test_unsupported_configuration_is_rejected_with_the_reason(tmp_path, architecture, settings, reason):
    save_tiny_model(architecture, tmp_path, **settings)
    with pytest.raises(UnsupportedError, match=reason):
        nb.load(tmp_path, "fast")
