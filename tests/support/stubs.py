"""A stub model with explicit probabilities, and helpers that run the generation loops on it."""

from types import SimpleNamespace

import torch

from nextword_bench.config.strategy import Strategy
from nextword_bench.generation.request import GenerationRequest, ignore_step
from nextword_bench.generation.token_loop import decode
from nextword_bench.models.protocol import ModelInfo


class StubMarkovModel:
    """A first-order Markov model. Row i of `logits` holds the logits after token i."""

    device = "cpu"

    def __init__(self, logits, end_tokens=()):
        self.logits = torch.as_tensor(logits, dtype=torch.float32)
        self.info = ModelInfo(size_bytes=0, vocabulary_size=self.logits.shape[1], revision="")
        pad_token = end_tokens[0] if end_tokens else 0
        self.tokenizer = SimpleNamespace(end_tokens=end_tokens, pad_token=pad_token, decode=str)

    def create_state(self, mask, extra_capacity):
        return self

    def forward_tokens(self, tokens, logits_to_keep=1):
        return self.logits[tokens[:, -logits_to_keep:]]

    def select_rows(self, rows):
        pass


def make_stub_request(model, prompts, new_tokens, **strategy):
    return GenerationRequest.from_prompts(
        model, prompts, new_tokens, Strategy.from_keywords(strategy), stop_at_eos=True
    )


def generate_continuations(model, prompts, new_tokens, **strategy):
    request = make_stub_request(model, prompts, new_tokens, **strategy)
    return request.extract_continuations(decode(model, request, ignore_step))
