"""Greedy decoding of Llama with gpt-fast's compiled step. NEXTWORD_GPT_FAST is the path of its checkout."""

import os
import sys

import torch

sys.path.insert(0, os.environ["NEXTWORD_GPT_FAST"])
import generate as gpt_fast
from model import ModelArgs, Transformer

CAPACITY_BUCKET = 256  # each new capacity compiles the step again


def interleave_rotary_halves(weight, head_size):
    """Reorder each head's rows: transformers pairs features i and i + head_size / 2, gpt-fast i and i + 1."""
    return weight.unflatten(0, (-1, 2, head_size // 2)).transpose(1, 2).flatten(0, 2)


def convert_model(module):
    config, rope = module.config, module.config.rope_parameters
    arguments = ModelArgs(
        block_size=min(8192, config.max_position_embeddings),
        vocab_size=config.vocab_size,
        n_layer=config.num_hidden_layers,
        n_head=config.num_attention_heads,
        dim=config.hidden_size,
        intermediate_size=config.intermediate_size,
        n_local_heads=config.num_key_value_heads,
        rope_base=rope["rope_theta"],
        norm_eps=config.rms_norm_eps,
        rope_scaling=rope if rope["rope_type"] == "llama3" else None,
    )
    with torch.device("meta"):
        model = Transformer(arguments)
    body = module.model
    model.tok_embeddings, model.norm.weight, model.output = (
        body.embed_tokens,
        body.norm.weight,
        module.lm_head,
    )
    for target, source in zip(model.layers, body.layers, strict=True):
        attention, mlp = source.self_attn, source.mlp
        rotated = [
            interleave_rotary_halves(linear.weight, arguments.head_dim)
            for linear in (attention.q_proj, attention.k_proj)
        ]
        target.attention.wqkv.weight = torch.nn.Parameter(torch.cat([*rotated, attention.v_proj.weight]))
        target.attention.wo = attention.o_proj
        target.feed_forward.w1, target.feed_forward.w3 = mlp.gate_proj, mlp.up_proj
        target.feed_forward.w2 = mlp.down_proj
        target.attention_norm.weight = source.input_layernorm.weight
        target.ffn_norm.weight = source.post_attention_layernorm.weight
    return model.eval()


class GptFast:
    def __init__(self, model):
        self.model = convert_model(model)
        gpt_fast.decode_one_token = torch.compile(
            gpt_fast.decode_one_token, mode="reduce-overhead", fullgraph=True
        )

    def __call__(self, input_ids, attention_mask, max_new_tokens, tick):
        """Decode the rows sequentially, since gpt-fast does not support padding."""
        new_tokens = [
            self.decode_row(
                row[mask.bool()][None].int(), max_new_tokens, tick if len(input_ids) == 1 else int
            )
            for row, mask in zip(input_ids, attention_mask, strict=True)
        ]
        return torch.cat([input_ids, torch.cat(new_tokens)], dim=1)

    @torch.inference_mode(False)
    @torch.no_grad()
    def decode_row(self, prompt, max_new_tokens, tick):
        width, prompt = prompt.shape[1], prompt.clone()
        with torch.device(prompt.device):
            self.model.setup_caches(1, -(-(width + max_new_tokens) // CAPACITY_BUCKET) * CAPACITY_BUCKET)
            positions, position = torch.arange(width), torch.tensor([width], dtype=torch.int)
        first_token = gpt_fast.prefill(self.model, prompt, positions, temperature=0.0).clone()
        tick()
        later_tokens, _ = gpt_fast.decode_n_tokens(
            self.model, first_token, position, max_new_tokens - 1, callback=lambda _: tick(), temperature=0.0
        )
        return torch.cat([first_token, *later_tokens], dim=1)
