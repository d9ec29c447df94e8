"""Small random modules with the conventions that users' models have, and some invalid ones."""

from dataclasses import dataclass
from types import SimpleNamespace

import torch
from torch import nn
from torch.nn import functional

WIDTH = 16
POSITIONS = 24


class Lstm(nn.Module):
    """Its state has the batch on dimension 1, and two layers, so that dimension 0 can look like a batch."""

    def __init__(self, tokenizer):
        super().__init__()
        self.embedding = nn.Embedding(len(tokenizer), WIDTH)
        self.lstm = nn.LSTM(WIDTH, WIDTH, num_layers=2, batch_first=True, dropout=0.5)
        self.head = nn.Linear(WIDTH, len(tokenizer))
        for weight in self.parameters():
            nn.init.normal_(weight, std=0.7)

    def forward(self, input_ids, state=None):
        features, state = self.lstm(self.embedding(input_ids), state)
        return self.head(features), state


class ForgetfulLstm(Lstm):
    def forward(self, input_ids, state=None):
        logits, (hidden, cell) = super().forward(input_ids, state)
        return logits, (hidden, 0.9 * cell)


class FlatStateLstm(Lstm):
    """No dimension of its state is the batch."""

    def forward(self, input_ids, state):
        state = state and tuple(part.view(2, -1, WIDTH) for part in state)
        logits, state = super().forward(input_ids, state)
        return logits, [part.flatten() for part in state]


@dataclass(frozen=True, slots=True)
class KvCache:
    layers: list
    length: int


class _Transformer(nn.Module):
    """Its vocabulary is padded beyond the tokenizer's."""

    def __init__(self, tokenizer):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(len(tokenizer), WIDTH), nn.Embedding(POSITIONS, WIDTH)
        self.projection, self.dropout = nn.Linear(WIDTH, 3 * WIDTH), nn.Dropout(0.5)
        self.head = nn.Linear(WIDTH, len(tokenizer) + 40)
        nn.init.normal_(self.head.weight)

    def compute_logits(self, input_ids, cache=None, is_causal=True):
        start = cache.length if cache else 0
        hidden = self.tokens(input_ids) + self.positions(torch.arange(start, start + input_ids.shape[1]))
        queries, keys, values = self.projection(hidden).chunk(3, dim=-1)
        if cache:
            keys = torch.cat([cache.layers[0]["keys"], keys], dim=1)
            values = torch.cat([cache.layers[0]["values"], values], dim=1)
        # As in many implementations, the mask is right only if a call after the first has one token.
        attention = functional.scaled_dot_product_attention(
            queries, keys, values, is_causal=is_causal and not cache
        )
        cache = KvCache([{"keys": keys, "values": values}], keys.shape[1])
        return self.head(self.dropout(hidden + attention)), cache


class CachedTransformer(_Transformer):
    def forward(self, input_ids, state=None):
        return self.compute_logits(input_ids, state)


class NanoGpt(_Transformer):
    config = SimpleNamespace(block_size=POSITIONS - 4)

    def forward(self, idx, targets=None):
        logits, _ = self.compute_logits(idx)
        if targets is None:
            return logits[:, [-1]], None
        return logits, functional.cross_entropy(logits.flatten(0, 1), targets.view(-1))


class LastPositionOnly(_Transformer):
    def forward(self, input_ids):
        return {"logits": self.compute_logits(input_ids)[0][:, -1:]}


class OutputObject(_Transformer):
    def forward(self, input_ids):
        return SimpleNamespace(logits=self.compute_logits(input_ids)[0])


class UndeclaredLimit(Lstm):
    def forward(self, input_ids):
        assert input_ids.shape[1] <= 8, "too long"
        return super().forward(input_ids)[0]


class FlatLogits(Lstm):
    def forward(self, input_ids):
        return super().forward(input_ids)[0].flatten(0, 1)


class SmallVocabulary(Lstm):
    def __init__(self):
        super().__init__(range(20))


class RequiredHidden(Lstm):
    def forward(self, input_ids, hidden):
        return super().forward(input_ids, hidden)


class PermanentDropout(Lstm):
    def forward(self, input_ids):
        return functional.dropout(super().forward(input_ids)[0], 0.1)


class Bidirectional(_Transformer):
    def forward(self, input_ids):
        return self.compute_logits(input_ids, is_causal=False)[0].cumsum(1).flip(1)


def build_sequence_first(tokenizer):
    module = Lstm(tokenizer)
    module.lstm.batch_first = False
    return module


def build_with_config(config):
    return Lstm(config)


def build_nothing():
    return None


def decode_greedily(model, input_ids, max_new_tokens):
    for _ in range(max_new_tokens):
        input_ids = torch.cat([input_ids, model(input_ids)[0][:, -1:].argmax(dim=-1)], dim=1)
    return input_ids
