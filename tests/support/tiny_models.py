"""Small random Hugging Face causal models with a byte-level tokenizer. They load in milliseconds."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

END = "<|endoftext|>"
POSITIONS = 128
_TOKENIZER_TEXT = "the cat sat on the mat and then the dog sat on the cat, and that is the end of the tale. "
_DECODER_SIZES = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": POSITIONS,
}
ARCHITECTURES = {
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": POSITIONS},
    "llama": _DECODER_SIZES | {"num_key_value_heads": 2},
    "mistral": _DECODER_SIZES | {"num_key_value_heads": 2, "sliding_window": 6},
    "gpt_neox": _DECODER_SIZES,
    "opt": _DECODER_SIZES | {"ffn_dim": 48, "word_embed_proj_dim": 32, "init_std": 0.3},
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 4},
    "mamba": {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4},
}


def make_tokenizer():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=280, special_tokens=[END], initial_alphabet=alphabet)
    tokenizer.train_from_iterator([_TOKENIZER_TEXT * 4], trainer)
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token=END, eos_token=END)


def save_tiny_model(architecture, directory, **settings):
    """Save a random model to `directory`. `settings` override fields of its configuration.

    The weights are larger than usual, so that the logits depend on the whole text and rarely tie.
    """
    tokenizer = make_tokenizer()
    special_tokens = {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": None}
    defaults = ARCHITECTURES.get(architecture, _DECODER_SIZES) | special_tokens | {"initializer_range": 0.3}
    config = AutoConfig.for_model(architecture, vocab_size=len(tokenizer), **defaults | settings)
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        AutoModelForCausalLM.from_config(config).save_pretrained(directory)
    tokenizer.save_pretrained(directory)
