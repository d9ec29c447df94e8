"""Writes checkpoints with random weights and real models' shapes, for a GPU host that cannot download any.

    python bench/random_checkpoints.py DIRECTORY

The tokenizer is a small one, trained on the default corpus.
"""

import sys
from pathlib import Path

import torch
from tokenizers import ByteLevelBPETokenizer
from transformers import AutoModelForCausalLM, GPT2Config, LlamaConfig, PreTrainedTokenizerFast

from nextword_bench.data.default_corpus import read_split

END_TOKEN = "<|endoftext|>"
COMMON = {"bos_token_id": 0, "eos_token_id": 0, "tie_word_embeddings": True}
CONFIGS = {
    "gpt2": GPT2Config(dtype="float32", **COMMON),
    "SmolLM2-135M": LlamaConfig(
        vocab_size=49152,
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=30,
        num_attention_heads=9,
        num_key_value_heads=3,
        max_position_embeddings=8192,
        rms_norm_eps=1e-5,
        rope_parameters={"rope_type": "default", "rope_theta": 100_000.0},
        dtype="bfloat16",
        **COMMON,
    ),
    "Llama-3.2-1B": LlamaConfig(
        vocab_size=128256,
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=16,
        num_attention_heads=32,
        num_key_value_heads=8,
        max_position_embeddings=131072,
        rms_norm_eps=1e-5,
        rope_parameters={
            "rope_type": "llama3",
            "rope_theta": 500_000.0,
            "factor": 32.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        },
        dtype="bfloat16",
        **COMMON,
    ),
}


def train_tokenizer():
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(read_split("test"), 8000, show_progress=False, special_tokens=[END_TOKEN])
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer._tokenizer, bos_token=END_TOKEN, eos_token=END_TOKEN
    )


def main():
    tokenizer = train_tokenizer()
    for name, config in CONFIGS.items():
        directory = Path(sys.argv[1], name)
        torch.manual_seed(0)
        with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
            AutoModelForCausalLM.from_config(config).save_pretrained(directory)
        tokenizer.save_pretrained(directory)


if __name__ == "__main__":
    main()
