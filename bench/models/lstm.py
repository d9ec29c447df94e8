"""An example of a custom model: a small LSTM that passes its state from call to call.

    nextword-bench run --task suggest --model bench/models/lstm.py:build ngram3 lstm --tokenizer lstm

The first call trains it on the default corpus and saves the weights, and later calls load them.
"""

import hashlib
import os
from pathlib import Path
from typing import Any

import platformdirs
import torch
from torch import Tensor, nn

from nextword_bench.data.default_corpus import read_split

type State = tuple[Tensor, Tensor]  # h and c, each [layers, rows, WIDTH]

WIDTH = 96
TRAINING_STEPS = 400
BATCH_SHAPE = (16, 25)  # rows, and tokens per row
LEARNING_RATE = 0.02


class Lstm(nn.Module):
    def __init__(self, vocabulary_size: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary_size, WIDTH)
        self.lstm = nn.LSTM(WIDTH, WIDTH, batch_first=True)
        self.head = nn.Linear(WIDTH, vocabulary_size)
        self.head.weight = self.embedding.weight
        nn.init.normal_(self.embedding.weight, std=0.1)

    def forward(self, input_ids: Tensor, state: State | None = None) -> tuple[Tensor, State]:
        """Return the logits, [rows, n, vocabulary], and the state from which the next call continues."""
        features, new_state = self.lstm(self.embedding(input_ids), state)
        return self.head(features), new_state


def build(tokenizer: Any) -> Lstm:
    """Return the trained LSTM. Every worker calls this function, so only the first call may train."""
    model = Lstm(len(tokenizer))
    settings = (len(tokenizer), tokenizer.encode("The first bill"), WIDTH, TRAINING_STEPS, LEARNING_RATE)
    digest = hashlib.sha256(repr(settings).encode()).hexdigest()[:12]
    weights_path = platformdirs.user_cache_path("example-lstm", ensure_exists=True) / f"{digest}.pt"
    if not weights_path.exists():
        train_model(model, encode_corpus(tokenizer))
        save_weights(model, weights_path)
    model.load_state_dict(torch.load(weights_path))
    return model


def encode_corpus(tokenizer: Any) -> Tensor:
    """Return the last passages of the training split as one stream, each with a begin and an end token."""
    passages = read_split("train")[-4000:]
    if hasattr(tokenizer, "encode_lines"):  # the tokenizer of a built-in model, or of one from `train`
        return torch.from_numpy(tokenizer.encode_lines(passages)).long()
    rows = tokenizer(passages)["input_ids"]
    return torch.tensor([token for row in rows for token in (*row, tokenizer.eos_token_id)])


def train_model(model: Lstm, stream: Tensor) -> None:
    row_count, length = BATCH_SHAPE
    with torch.no_grad():  # starting from the unigram distribution saves many steps
        model.head.bias.copy_((stream.bincount(minlength=model.head.out_features) + 0.5).log())
    optimizer = torch.optim.Adam(model.parameters(), LEARNING_RATE, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, TRAINING_STEPS)
    windows = stream.unfold(0, length + 1, 1)
    for _ in range(TRAINING_STEPS):
        batch = windows[torch.randint(len(windows), (row_count,))]
        logits, _ = model(batch[:, :-1])
        optimizer.zero_grad()
        nn.functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten()).backward()
        optimizer.step()
        schedule.step()


def save_weights(model: Lstm, path: Path) -> None:
    """Write the file atomically, since another process may be about to read it."""
    temporary_path = path.with_suffix(f".{os.getpid()}.tmp")
    torch.save(model.state_dict(), temporary_path)
    temporary_path.replace(path)
