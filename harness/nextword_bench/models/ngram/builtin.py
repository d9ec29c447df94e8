"""The built-in n-gram models, which are trained on the default corpus at first use and then cached."""

import hashlib
import inspect
from importlib.metadata import version
from pathlib import Path

from nextword_bench.data import corpus, default_corpus, fingerprints, segmentation
from nextword_bench.errors import UsageError
from nextword_bench.models import storage, tokenization, vocabulary
from nextword_bench.models.ngram.config import NgramConfig
from nextword_bench.models.ngram.training import train_ngram_model
from nextword_bench.system.cache import get_or_build_directory

BUILT_IN_CONFIGS = {
    "ngram2": NgramConfig(order=2),
    "ngram3": NgramConfig(order=3),
    "ngram4": NgramConfig(order=4),
    "ngram5": NgramConfig(order=5),
    "ngram3-pruned": NgramConfig(order=3, prune=(0, 1, 1)),
}
# The modules outside this package that determine a trained model. They are listed as objects, not as paths,
# so that moving one cannot silently remove it from the cache key.
_TRAINING_DEPENDENCIES = (
    storage,
    tokenization,
    vocabulary,
    corpus,
    default_corpus,
    fingerprints,
    segmentation,
)


def get_built_in_directory(name: str) -> Path:
    """Return the cached model directory of the built-in `name`, training the model if necessary."""

    def build_model(directory: Path) -> None:
        train_passages, test_passages = default_corpus.read_split("train"), default_corpus.read_split("test")
        splits = corpus.Corpus(train_passages, [], test_passages, save_text=True)
        train_ngram_model(train_passages, BUILT_IN_CONFIGS[name]).save_model(directory, splits)

    return get_or_build_directory(f"ngrams/{name}-{_compute_source_digest()}", build_model, _is_valid_model)


def _is_valid_model(directory: Path) -> bool:
    try:
        storage.ModelDirectory.open(directory).verify_digests()
    except UsageError:
        return False
    return True


def _list_source_files() -> list[Path]:
    package_files = sorted(Path(__file__).parent.glob("*.py"))
    return [*package_files, *(Path(inspect.getfile(module)) for module in _TRAINING_DEPENDENCIES)]


def _compute_source_digest() -> str:
    """Return the cache key: a digest of the default corpus's version and of the training code.

    Two checkouts that a guard compares share a cached model only if they would train the same one.
    """
    digest = hashlib.sha256(version(corpus.DEFAULT_CORPUS).encode())
    for path in _list_source_files():
        digest.update(path.read_bytes())
    return digest.hexdigest()[:12]
