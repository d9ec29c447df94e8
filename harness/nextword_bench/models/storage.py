"""The model directory that `train` writes.

docs/formats.md describes the format, which every later release must be able to read.
"""

import gzip
import hashlib
import json
import os
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from nextword_bench.data.corpus import Corpus
from nextword_bench.data.fingerprints import compute_fingerprints, compute_seen_fraction
from nextword_bench.errors import UsageError
from nextword_bench.models.digests import compute_file_digest
from nextword_bench.models.held_out import HeldOutReference
from nextword_bench.models.names import ARRAYS_FILE, MANIFEST_FILE
from nextword_bench.models.protocol import ModelInfo
from nextword_bench.models.subwords import SubwordTokenizer
from nextword_bench.models.tokenization import TrainedTokenizer
from nextword_bench.models.vocabulary import Vocabulary
from nextword_bench.system.filesystem import (
    check_output_directory,
    check_writable,
    replace_atomically,
    translate_write_errors,
)

FORMAT_VERSION = 1
_TOKENS_FILE = "tokens.json"
_TEST_TEXT_FILE = "test.txt.gz"
_TEST_REFERENCE_FILE = "test.json"
_FINGERPRINTS_FILE = "seen.npy"
_NOT_EMPTY_MESSAGE = "{directory} already exists and is not empty; delete it or name another --out"


def check_model_destination(output_directory: Path) -> None:
    """Raise UsageError unless `output_directory` is absent or empty, and can be replaced by a rename."""
    check_output_directory(output_directory, {"*": _NOT_EMPTY_MESSAGE})
    if output_directory.resolve() == Path.cwd() or os.path.ismount(output_directory):
        raise UsageError(
            f"--out {output_directory} is the current directory or a mount point; name a new directory in it"
        )
    if output_directory.exists():  # the model is written next to it, and then renamed
        check_writable(output_directory.resolve().parent)


def save_model(
    output_directory: Path,
    *,
    kind: str,
    settings: Mapping[str, Any],
    tokenizer: TrainedTokenizer,
    arrays: Mapping[str, NDArray[Any]],
    corpus: Corpus,
    train_s: float,
) -> None:
    """Write a model to `output_directory` atomically.

    `kind` is "ngram" or "lstm". `settings` is stored in the manifest, and must be JSON-serializable.
    """
    check_model_destination(output_directory)
    model_directory = output_directory.resolve()
    with translate_write_errors(output_directory):
        model_directory.parent.mkdir(parents=True, exist_ok=True)
    with translate_write_errors(output_directory), replace_atomically(model_directory) as staging:
        staging.mkdir()
        (staging / _TOKENS_FILE).write_text(_serialize_tokenizer(tokenizer), encoding="utf-8")
        _write_arrays(staging / ARRAYS_FILE, arrays)
        shutil.copymode(staging / _TOKENS_FILE, staging / ARRAYS_FILE)  # safetensors writes with mode 0600
        _write_test_split(staging, corpus, model_directory)
        np.save(staging / _FINGERPRINTS_FILE, compute_fingerprints(corpus.train))
        manifest = {
            "format": FORMAT_VERSION,
            "kind": kind,
            "tokenizer": tokenizer.kind,
            "settings": dict(settings),
            "train_s": round(train_s, 3),
            "train_words": corpus.train_words,
            "sha256": {path.name: compute_file_digest(path) for path in sorted(staging.iterdir())},
        }
        (staging / MANIFEST_FILE).write_text(json.dumps(manifest, indent=2) + "\n", encoding="utf-8")


def _serialize_tokenizer(tokenizer: TrainedTokenizer) -> str:
    if isinstance(tokenizer, SubwordTokenizer):
        return tokenizer.definition
    fields = {"first_word": tokenizer.first_word_id, "spellings": tokenizer.surface_forms}
    return json.dumps(fields, ensure_ascii=False, separators=(",", ":"))


def _write_arrays(path: Path, arrays: Mapping[str, NDArray[Any]]) -> None:
    try:
        save_file({name: np.ascontiguousarray(array) for name, array in arrays.items()}, path)
    except SafetensorError as error:
        raise OSError(error) from None


def _write_test_split(staging: Path, corpus: Corpus, model_directory: Path) -> None:
    """Write the test passages, or a reference to them, into `staging`, which becomes `model_directory`."""
    if corpus.save_text:
        text = "".join(passage + "\n" for passage in corpus.test)
        (staging / _TEST_TEXT_FILE).write_bytes(gzip.compress(text.encode(), compresslevel=1, mtime=0))
    else:
        reference = HeldOutReference.from_corpus(corpus, model_directory)
        (staging / _TEST_REFERENCE_FILE).write_text(json.dumps(asdict(reference)), encoding="utf-8")


@dataclass(frozen=True)
class ModelDirectory:
    """A stored model. Each file is verified against its digest in the manifest when it is read."""

    path: Path
    kind: str
    tokenizer_kind: str
    settings: dict[str, Any]
    train_s: float
    train_words: int
    digests: dict[str, str]  # by file name

    @classmethod
    def open(cls, path: Path) -> Self:
        """Read the manifest of the model directory at `path`."""
        try:
            manifest = json.loads((path / MANIFEST_FILE).read_bytes())
            if manifest["format"] > FORMAT_VERSION:
                raise UsageError(
                    f"{path} has model format {manifest['format']}, and this release reads up to "
                    f"{FORMAT_VERSION}; upgrade nextword-bench"
                )
            return cls(
                path=path,
                kind=manifest["kind"],
                tokenizer_kind=manifest["tokenizer"],
                settings=manifest["settings"],
                train_s=manifest["train_s"],
                train_words=manifest["train_words"],
                digests=manifest["sha256"],
            )
        except OSError, UnicodeError, json.JSONDecodeError, KeyError, TypeError:
            raise _make_corruption_error(path / MANIFEST_FILE) from None

    def verify_digests(self) -> None:
        """Raise UsageError if any file in the manifest is missing or does not match its digest."""
        for file_name in self.digests:
            self._verify_file(file_name)

    def read_arrays(self) -> dict[str, NDArray[Any]]:
        return load_file(self._verify_file(ARRAYS_FILE))

    def read_tokenizer(self) -> TrainedTokenizer:
        text = self._verify_file(_TOKENS_FILE).read_text(encoding="utf-8")
        if self.tokenizer_kind == SubwordTokenizer.kind:
            return SubwordTokenizer(text)
        fields = json.loads(text)
        return Vocabulary(self.tokenizer_kind, fields["spellings"], fields["first_word"])

    def read_test_passages(self) -> list[str]:
        if _TEST_REFERENCE_FILE in self.digests:
            reference = HeldOutReference(**json.loads(self._verify_file(_TEST_REFERENCE_FILE).read_bytes()))
            return reference.read_passages(self.path)
        return gzip.decompress(self._verify_file(_TEST_TEXT_FILE).read_bytes()).decode().split("\n")[:-1]

    def compute_training_overlap(self, lines: Sequence[str]) -> float:
        """Return the fraction of `lines`, from 0 to 1, that is in the training split."""
        return compute_seen_fraction(lines, np.load(self._verify_file(_FINGERPRINTS_FILE)))

    def build_info(self, size_bytes: int, vocabulary_size: int) -> ModelInfo:
        """Return the model's metadata, with a revision derived from its arrays and its tokenizer."""
        combined_digests = self.digests[ARRAYS_FILE] + self.digests[_TOKENS_FILE]
        revision = hashlib.sha256(combined_digests.encode()).hexdigest()[:12]
        return ModelInfo(
            size_bytes, vocabulary_size, revision, train_s=self.train_s, train_words=self.train_words
        )

    def _verify_file(self, file_name: str) -> Path:
        """Return the path of `file_name` if the file matches its digest."""
        path = self.path / file_name
        with suppress(OSError, KeyError):
            if compute_file_digest(path) == self.digests[file_name]:
                return path
        raise _make_corruption_error(path)


def _make_corruption_error(path: Path) -> UsageError:
    return UsageError(
        f"{path} is missing, truncated or corrupt; copy the whole directory again, or train again"
    )
