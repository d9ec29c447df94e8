"""Recognizing models by name: built-in and custom ones, directories written by `train`, and ARPA files."""

from collections.abc import Sequence
from typing import Protocol

from nextword_bench.data.files import OPENERS_BY_SUFFIX
from nextword_bench.errors import UsageError
from nextword_bench.models.protocol import Model
from nextword_bench.system.paths import expand_user

BUILT_IN_MODELS = ("ngram2", "ngram3", "ngram4", "ngram5", "ngram3-pruned", "lstm")
MANIFEST_FILE = "nextword-model.json"
ARRAYS_FILE = "arrays.safetensors"
ARPA_SUFFIXES = (".arpa", *(f".arpa{suffix}" for suffix in OPENERS_BY_SUFFIX))


class TrainedModel(Model, Protocol):
    """An n-gram or LSTM model, which may have a record of its training corpus."""

    def read_test_passages(self) -> list[str]:
        """Return the held-out test split of the training corpus, or an empty list if there is none."""

    def compute_training_overlap(self, lines: Sequence[str]) -> float | None:
        """Return the fraction of `lines` that is in the training split, or None if that is unknown."""


def is_custom_model(name: str) -> bool:
    """Return whether `name` has the form `FILE.py:NAME`."""
    return name.rpartition(":")[0].endswith(".py")


def is_local_model(name: str) -> bool:
    """Return whether `name` is a trained or a custom model, and therefore no Hugging Face checkpoint."""
    return is_custom_model(name) or is_trained_model(name)


def check_model_name(name: str, tokenizer: str | None) -> None:
    """Raise UsageError unless there is a `tokenizer` exactly if `name` is a custom model."""
    if name.endswith(".py") and expand_user(name).is_file():
        raise UsageError(f"model {name!r} is a Python file; name the function that builds it: {name}:NAME")
    if is_custom_model(name) and not tokenizer:
        raise UsageError(
            f"model {name!r} has no tokenizer; add --tokenizer with a Hugging Face id, a directory or a "
            "built-in model"
        )
    if tokenizer and not is_custom_model(name):
        raise UsageError(f"{name} has its own tokenizer; remove --tokenizer, or use --model FILE.py:NAME")


def is_arpa_file(name: str) -> bool:
    """Return whether `name` is loaded as an ARPA file.

    Every other model is a directory, so an existing file is ARPA whatever its suffix: .lm, .txt or .3gram.
    """
    path = expand_user(name)
    if name.lower().endswith(ARPA_SUFFIXES):
        return not path.is_dir()
    return bool(path.suffix) and path.is_file()


def is_trained_model(name: str) -> bool:
    """Return whether `load_trained_model` handles `name`, including a model directory with missing files."""
    return (
        name in BUILT_IN_MODELS
        or is_arpa_file(name)
        or any((expand_user(name) / file_name).is_file() for file_name in (MANIFEST_FILE, ARRAYS_FILE))
    )
