"""Small random Hugging Face encoder-decoder models. They load in milliseconds."""

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForSeq2SeqLM, PreTrainedTokenizerFast

from tiny_models import POSITIONS

WORDS = ("the", "cat", "dog", "sat", "on", "mat", "and", "then", "end", "do:")
_T5 = {"d_model": 32, "d_kv": 6, "d_ff": 48, "num_layers": 2, "num_heads": 4, "decoder_start_token_id": 0}
_BART = {
    **dict.fromkeys(
        ("encoder_layers", "decoder_layers", "encoder_attention_heads", "decoder_attention_heads"), 2
    ),
    **dict.fromkeys(("d_model", "encoder_ffn_dim", "decoder_ffn_dim"), 32),
    "max_position_embeddings": POSITIONS,
    "init_std": 0.3,
    "decoder_start_token_id": 2,
}
# name: (architecture, its settings, the first token that the checkpoint forces)
TRANSLATORS = {
    "t5": ("t5", _T5 | {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 10}, None),
    "flan": (
        "t5",
        _T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False, "num_layers": 3},
        None,
    ),
    "bart": ("bart", _BART, 7),
    "marian": ("marian", _BART, None),
    "m2m": ("m2m_100", _BART, 9),
    "experts": (
        "nllb-moe",
        _BART | {"num_experts": 2, "encoder_sparse_step": 2, "decoder_sparse_step": 2},
        None,
    ),
}


def make_tokenizer():
    """Return a word-level tokenizer, so that the output of a random model can be scored as text."""
    words = ["<pad>", "</s>", "<unk>", *WORDS, *(f"w{number}" for number in range(200))]
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>", eos_token="</s>")


def save_tiny_translator(name, directory):
    """Save the random model `name`, a key of TRANSLATORS, to `directory`."""
    architecture, settings, forced_token = TRANSLATORS[name]
    tokenizer = make_tokenizer()
    config = AutoConfig.for_model(
        architecture, vocab_size=len(tokenizer), eos_token_id=1, pad_token_id=0, **settings
    )
    with torch.random.fork_rng([]), torch.no_grad():
        torch.manual_seed(0)
        module = AutoModelForSeq2SeqLM.from_config(config)
        for key, weight in module.named_parameters():
            # With its default initialization, T5's embeddings dominate and it repeats one token.
            if architecture == "t5" and "embed" not in key and "shared" not in key:
                weight.normal_(1 if "norm" in key else 0, 1 if "bias" in key else 0.3)
    module.generation_config.forced_bos_token_id = forced_token
    module.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
