"""Loading the tokenizer that `--tokenizer` names for a custom model."""

import hashlib
import json
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

lazy from transformers import AutoTokenizer

from nextword_bench.errors import UsageError
from nextword_bench.models.protocol import Tokenizer
from nextword_bench.models.tokenization import TrainedTokenizer
from nextword_bench.system.paths import expand_user
lazy from nextword_bench.models.huggingface.causal import HuggingFaceTokenizer


@dataclass(frozen=True)
class TokenizerSource:
    """The tokenizer of a custom model, before the size of the module's vocabulary is known."""

    name: str
    backend: Any  # what the user's function receives: a transformers tokenizer, or a trained model's
    ids_by_token: dict[str, int]
    min_vocabulary_size: int  # without tokens that were added later, for which a module may have no logits
    size_bytes: int = 0  # a trained model's size includes its vocabulary, and a Hugging Face model's does not

    @classmethod
    def from_trained(cls, name: str, tokenizer: TrainedTokenizer) -> Self:
        ids_by_token = {token: index for index, token in enumerate(tokenizer.tokens)}
        return cls(name, tokenizer, ids_by_token, len(tokenizer), tokenizer.size_bytes)

    @classmethod
    def from_pretrained(cls, name: str) -> Self:
        """Load the Hugging Face tokenizer `name`, a directory or an id. The cache takes precedence."""
        directory = expand_user(name)
        for local_files_only in (True,) if directory.is_dir() else (True, False):
            with suppress(OSError, ValueError, TypeError):
                backend = AutoTokenizer.from_pretrained(
                    directory if directory.is_dir() else name,
                    trust_remote_code=False,
                    local_files_only=local_files_only,
                )
                ids_by_token = backend.get_vocab()
                # Without a vocabulary file, transformers builds a tokenizer that has only special tokens.
                if len(ids_by_token) > len(backend.all_special_ids):
                    return cls(name, backend, ids_by_token, backend.vocab_size)
        raise UsageError(
            f"tokenizer {name!r} cannot be loaded; give a Hugging Face id, a directory written by "
            "save_pretrained or by `nextword-bench train`, or a built-in model"
        )

    @property
    def token_count(self) -> int:
        return max(self.min_vocabulary_size, max(self.ids_by_token.values()) + 1)

    def compute_digest(self) -> bytes:
        return hashlib.sha256(json.dumps(self.ids_by_token, sort_keys=True).encode()).digest()

    def make_tokenizer(self, model_name: str, vocabulary_size: int) -> Tokenizer:
        """Return the tokenizer of a module that has `vocabulary_size` logits, if those are enough."""
        if vocabulary_size < self.min_vocabulary_size:
            raise UsageError(
                f"{model_name} returns {vocabulary_size:,} logits per position, but tokenizer {self.name!r} "
                f"has {self.min_vocabulary_size:,} tokens; give the --tokenizer that it was trained with"
            )
        if isinstance(self.backend, TrainedTokenizer):
            return self.backend
        return HuggingFaceTokenizer(self.backend, None, vocabulary_size)
