"""Custom decoders that are correct, that return wrong output, or that fail."""

import os
import signal
import subprocess
import time
from pathlib import Path

import torch

from sibling_module import call_generate


def decode_correctly(model, input_ids, attention_mask, max_new_tokens):
    return call_generate(model, input_ids, attention_mask, max_new_tokens)


def forward_keywords(model, input_ids, **keywords):
    return model.generate(input_ids, **keywords)


def corrupt_third_token(model, input_ids, attention_mask, max_new_tokens):
    output = call_generate(model, input_ids, attention_mask, max_new_tokens)
    output[:, input_ids.shape[1] :][:, 2:3] += 1
    return output % model.config.vocab_size


def omit_last_token(model, input_ids, attention_mask, max_new_tokens):
    return call_generate(model, input_ids, attention_mask, max_new_tokens)[:, :-1]


def omit_prompt(model, input_ids, attention_mask, max_new_tokens):
    return call_generate(model, input_ids, attention_mask, max_new_tokens)[:, input_ids.shape[1] :]


def return_text():
    return "hello"


def raise_error():
    raise ValueError("<b>=bad</b> shapes")


def exit_process():
    raise SystemExit(0)


def raise_segfault():
    os.kill(os.getpid(), signal.SIGSEGV)


def kill_process():
    os.kill(os.getpid(), signal.SIGKILL)


def exhaust_memory():
    return torch.empty(2**60, dtype=torch.uint8)


def hang_forever():
    time.sleep(3600)


def hang_on_request(model, input_ids, attention_mask, max_new_tokens):
    if Path("hang").exists():
        child = subprocess.Popen(["sleep", "3600"])
        Path("hanging").write_text(f"{os.getpid()} {child.pid}")
        time.sleep(3600)
    return call_generate(model, input_ids, attention_mask, max_new_tokens)


def allocate_temporary(model, input_ids, attention_mask, max_new_tokens):
    torch.ones(50_000_000)
    return call_generate(model, input_ids, attention_mask, max_new_tokens)


class RetainingDecoder:
    def __init__(self, model):
        self.model = model
        self.table = torch.ones(25_000_000)  # 100 MB

    def __call__(self, input_ids, attention_mask, max_new_tokens):
        return call_generate(self.model, input_ids, attention_mask, max_new_tokens)


def _sample_tokens(model, input_ids, mask, max_new_tokens, top_k, temperature):
    """Sample by inverse transform, which consumes random numbers differently from `generate`."""
    for _ in range(max_new_tokens):
        logits = model(input_ids, attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp(min=0)).logits
        top_logits, tokens = (logits[:, -1] / temperature).topk(top_k)
        mask = torch.cat([mask, torch.ones_like(mask[:, :1])], dim=1)
        index = (top_logits.softmax(-1).cumsum(-1) < torch.rand(len(top_logits), 1)).sum(-1, keepdim=True)
        input_ids = torch.cat([input_ids, tokens.gather(1, index.clamp(max=top_k - 1))], dim=1)
    return input_ids


def sample_correctly(model, input_ids, attention_mask, max_new_tokens, top_k):
    return _sample_tokens(model, input_ids, attention_mask, max_new_tokens, top_k, 1.0)


def sample_low_temperature(model, input_ids, attention_mask, max_new_tokens, top_k):
    return _sample_tokens(model, input_ids, attention_mask, max_new_tokens, top_k, 0.3)


def sample_large_top_k(model, input_ids, attention_mask, max_new_tokens, top_k):
    return _sample_tokens(model, input_ids, attention_mask, max_new_tokens, 2 * top_k, 1.0)


def misspell_parameter(model, input_idz): ...
