"""Tiny random models that cover every `Architecture` row and its options, with odd sizes."""

import torch
from transformers import AutoModelForCausalLM

from tiny_models import save_tiny_model

_ODD_SIZES = {"hidden_size": 36, "intermediate_size": 50, "num_attention_heads": 6, "num_key_value_heads": 2}
_MIXED_WINDOWS = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}
_LLAMA3_ROPE = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_ROPE = {"rope_theta": 100.0, "original_max_position_embeddings": 32}
CONFIGURATIONS = {
    "gpt2": {
        "n_embd": 30,
        "n_head": 3,
        "n_inner": 77,
        "scale_attn_by_inverse_layer_idx": True,
        "tie_word_embeddings": False,
    },
    "llama": _ODD_SIZES | {"attention_bias": True, "mlp_bias": True, "rope_parameters": _ROPE | _LLAMA3_ROPE},
    "mistral": _ODD_SIZES | {"head_dim": 8, "sliding_window": 6, "tie_word_embeddings": True},
    "qwen2": _ODD_SIZES | _MIXED_WINDOWS | {"rope_parameters": _ROPE | {"rope_type": "yarn", "factor": 4.0}},
    "qwen3": _ODD_SIZES | _MIXED_WINDOWS | {"head_dim": 10, "rms_norm_eps": 0.01},
}


def save_varied_model(architecture, directory, dtype=torch.float32, **settings):
    """Save a model with random gains and biases too: their initial values of 1 and 0 would hide a misuse."""
    save_tiny_model(architecture, directory, initializer_range=0.2, **CONFIGURATIONS[architecture] | settings)
    module = AutoModelForCausalLM.from_pretrained(directory, use_kernels=False)
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for parameter in module.parameters():
            noise = torch.randn(parameter.shape, generator=generator) / 4 if parameter.ndim == 1 else 0
            parameter.data = parameter.data + noise  # a new tensor, since the file is about to be replaced
    module.to(dtype).save_pretrained(directory)
    return str(directory)
