"""The architectures that `fast` runs: one row each, which maps a transformers module to a `Network`."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from nextword_bench.errors import UnsupportedError
from nextword_bench.models.huggingface.kv_cache import describe_cache_layers
from nextword_bench.runtime.network import Activation, Layer, Linear, Network, Norm

_ACTIVATIONS: dict[str, Activation] = {
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), "gelu_tanh"),
    **dict.fromkeys(("silu", "swish"), "silu"),
}
# The other types change their frequencies with the length of the sequence.
_STATIC_ROPE_TYPES = ("default", "linear", "llama3", "yarn")


@dataclass(frozen=True)
class Architecture:
    """A transformers model type that `fast` implements, with the function that converts its module."""

    name: str
    activation_key: str  # the configuration key that names the activation
    activation: Activation
    convert: Callable[[Any, Activation], Network]


def find_architecture(config: Any) -> Architecture:
    """Return the row for `config`, or raise `UnsupportedError` for a value that `fast` does not implement."""
    architecture = ARCHITECTURES.get(config.model_type)
    if architecture is None:
        names = ", ".join(row.name for row in ARCHITECTURES.values())
        raise UnsupportedError(f"fast runs {names}, and this is a {config.model_type}; use cached")
    activation = getattr(config, architecture.activation_key)
    if _ACTIVATIONS.get(activation) != architecture.activation:
        raise UnsupportedError(
            f"fast runs {architecture.name} with {architecture.activation}, and not {activation}; use cached"
        )
    if not getattr(config, "is_causal", True):
        raise UnsupportedError("fast does not implement is_causal=False; use cached")
    if getattr(config, "quantization_config", None):
        raise UnsupportedError("fast does not implement quantization_config; use cached")
    return architecture


def build_network(module: Any) -> Network:
    """Return the weights of `module` as a `Network` that shares memory with it."""
    architecture = find_architecture(module.config)
    with torch.inference_mode(False), torch.no_grad():
        network = architecture.convert(module, architecture.activation)
    # The cache of transformers obeys these keys even where the architecture's attention mask ignores them.
    cache_windows = [layer.window for layer in describe_cache_layers(module.config, itemsize=1)]
    if cache_windows != [layer.window or math.inf for layer in network.layers]:
        raise UnsupportedError(
            "fast does not implement this sliding_window, attention_chunk_size or layer_types for "
            f"{architecture.name}; use cached"
        )
    return network


def _compute_gpt2_attention_scales(config: Any) -> list[float]:
    scale = (config.n_embd // config.n_head) ** -0.5 if config.scale_attn_weights else 1.0
    return [
        scale / (index + 1) if config.scale_attn_by_inverse_layer_idx else scale
        for index in range(config.n_layer)
    ]


def _convert_gpt2(module: Any, activation: Activation) -> Network:
    config, body = module.config, module.transformer
    layers = tuple(
        Layer(
            attention_norm=_convert_layer_norm(block.ln_1),
            qkv=_convert_conv1d(block.attn.c_attn),
            query_norm=None,
            key_norm=None,
            attention_scale=scale,
            window=None,
            attention_output=_convert_conv1d(block.attn.c_proj),
            mlp_norm=_convert_layer_norm(block.ln_2),
            mlp_input=_convert_conv1d(block.mlp.c_fc),
            mlp_output=_convert_conv1d(block.mlp.c_proj),
        )
        for block, scale in zip(body.h, _compute_gpt2_attention_scales(config), strict=True)
    )
    return Network(
        token_embedding=body.wte.weight.data,
        position_embedding=body.wpe.weight.data,
        compute_rotary_table=None,
        layers=layers,
        final_norm=_convert_layer_norm(body.ln_f),
        head=_convert_linear(module.lm_head),
        head_count=config.n_head,
        kv_head_count=config.n_head,
        head_size=config.n_embd // config.n_head,
        activation=activation,
    )


def _convert_llama_family(
    module: Any,
    activation: Activation,
    get_window: Callable[[Any], int | None] = lambda attention: None,
    has_head_norms: bool = False,
) -> Network:
    """Convert a Llama-like `module`. `get_window` maps a layer's attention module to its sliding window."""
    config, body = module.config, module.model
    rope_type = config.rope_parameters["rope_type"]
    if rope_type not in _STATIC_ROPE_TYPES:
        raise UnsupportedError(f"fast does not implement rope_type={rope_type}; use cached")
    head_size = body.layers[0].self_attn.head_dim
    if 2 * len(body.rotary_emb.inv_freq) != head_size:
        raise UnsupportedError("fast does not implement partial_rotary_factor; use cached")

    def convert_layer(block: Any) -> Layer:
        attention, mlp = block.self_attn, block.mlp
        return Layer(
            attention_norm=_convert_rms_norm(block.input_layernorm),
            qkv=_concatenate_linears(attention.q_proj, attention.k_proj, attention.v_proj),
            query_norm=_convert_rms_norm(attention.q_norm) if has_head_norms else None,
            key_norm=_convert_rms_norm(attention.k_norm) if has_head_norms else None,
            attention_scale=attention.scaling,
            window=get_window(attention),
            attention_output=_convert_linear(attention.o_proj),
            mlp_norm=_convert_rms_norm(block.post_attention_layernorm),
            mlp_input=_concatenate_linears(mlp.gate_proj, mlp.up_proj),
            mlp_output=_convert_linear(mlp.down_proj),
        )

    return Network(
        token_embedding=body.embed_tokens.weight.data,
        position_embedding=None,
        compute_rotary_table=partial(_compute_rotary_table, body.rotary_emb),
        layers=tuple(map(convert_layer, body.layers)),
        final_norm=_convert_rms_norm(body.norm),
        head=_convert_linear(module.lm_head),
        head_count=config.num_attention_heads,
        kv_head_count=config.num_key_value_heads,
        head_size=head_size,
        activation=activation,
    )


def _compute_rotary_table(rotary_embedding: Any, positions: Tensor) -> Tensor:
    return torch.cat(rotary_embedding(positions.float(), positions[None]))


def _convert_layer_norm(norm: Any) -> Norm:
    return Norm(norm.weight.data, norm.bias.data, norm.eps)


def _convert_rms_norm(norm: Any) -> Norm:
    return Norm(norm.weight.data, None, norm.variance_epsilon)


def _convert_linear(linear: Any) -> Linear:
    return Linear(linear.weight.data, None if linear.bias is None else linear.bias.data)


def _convert_conv1d(conv: Any) -> Linear:
    """Transpose the [inputs, outputs] weight. The module gets a view of it, so memory does not double."""
    weight = conv.weight.data.T.contiguous()
    conv.weight.data = weight.T
    return Linear(weight, conv.bias.data)


def _concatenate_linears(*linears: Any) -> Linear:
    """Stack the outputs of `linears`. The modules get views of the result, so memory does not double."""
    weight = torch.cat([linear.weight.data for linear in linears])
    for linear, view in zip(linears, weight.split([len(linear.weight) for linear in linears]), strict=True):
        linear.weight.data = view
    has_bias = linears[0].bias is not None
    return Linear(weight, torch.cat([linear.bias.data for linear in linears]) if has_bias else None)


_convert_mistral = partial(
    _convert_llama_family, get_window=lambda attention: attention.config.sliding_window
)
_convert_qwen = partial(_convert_llama_family, get_window=lambda attention: attention.sliding_window)

ARCHITECTURES = {
    "gpt2": Architecture("GPT-2", "activation_function", "gelu_tanh", _convert_gpt2),
    "llama": Architecture("Llama", "hidden_act", "silu", _convert_llama_family),
    "mistral": Architecture("Mistral", "hidden_act", "silu", _convert_mistral),
    "qwen2": Architecture("Qwen2", "hidden_act", "silu", _convert_qwen),
    "qwen3": Architecture("Qwen3", "hidden_act", "silu", partial(_convert_qwen, has_head_norms=True)),
}
