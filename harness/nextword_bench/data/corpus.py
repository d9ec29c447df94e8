"""Reads a corpus, and splits it into training, validation and test passages."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from hashlib import blake2b
from itertools import chain
from pathlib import Path

from nextword_bench.config.input_limits import MAX_CORPUS_MEMORY_FRACTION
from nextword_bench.data import default_corpus
from nextword_bench.data.files import get_content_suffix, read_blocks
from nextword_bench.data.records import NON_STREAMING_SUFFIXES, has_records, read_record_texts
from nextword_bench.errors import UsageError
from nextword_bench.system.paths import expand_user
from nextword_bench.system.resources import get_available_memory_bytes

DEFAULT_CORPUS = "sotu"
DEFAULT_HOLDOUT = 0.1
_BATCH_CHARACTERS = 1 << 18
_FIELD_NAMES = ("text", "prompt")
_HIDDEN_PREFIXES = (".", "~$", "desktop.ini", "thumbs.db")  # all but the first are Windows'


@dataclass(frozen=True)
class Corpus:
    """The three splits of a corpus. A passage is a non-blank line, stripped of surrounding whitespace."""

    train: list[str]
    validation: list[str]
    test: list[str]
    test_sources: Sequence[str | Path] = ()  # the files that `test` was read from
    encoding: str | None = None  # of `test_sources`
    save_text: bool = False  # a model directory stores a copy of `test` instead of a reference

    @cached_property
    def train_words(self) -> int:
        """The whitespace-separated word count, as `wc -w` gives it, which is the same for every tokenizer."""
        return sum(len(passage.split()) for passage in self.train)


def read_corpus(
    sources: Sequence[str | Path],
    encoding: str | None = None,
    holdout: float = DEFAULT_HOLDOUT,
    sample: float = 1.0,
) -> Corpus:
    """Read `sources` and split them by a hash of each passage, so that duplicates are in the same split.

    `holdout` is divided evenly between validation and test; the default corpus is split by year instead.
    `sample` subsamples the training split only, so models trained on different amounts share one test split.
    A corpus so small that its training split would be empty is not split.
    """
    check_fractions(holdout, sample)
    files = list_corpus_files(sources)
    _check_available_memory(files, holdout + (1 - holdout) * sample)
    splits: dict[default_corpus.Split, list[str]] = {"train": [], "validation": [], "test": []}
    has_dropped_passages = False
    for passage, fixed_split in read_passages(files, any(map(is_default_corpus, sources)), encoding):
        split_value, sample_value = _hash_to_unit_interval(passage) if holdout or sample < 1 else (0.0, 0.0)
        if fixed_split and holdout:
            split = fixed_split
        elif split_value < holdout / 2:
            split = "test"
        elif split_value < holdout:
            split = "validation"
        else:
            split = "train"
        if split != "train" or sample_value < sample:
            splits[split].append(passage)
        else:
            has_dropped_passages = True
    if splits["train"]:
        return Corpus(splits["train"], splits["validation"], splits["test"], sources, encoding)
    if has_dropped_passages:
        raise UsageError(f"--sample {sample:g} leaves no passage to train on; raise it")
    held_out = splits["validation"] + splits["test"]
    if held_out:
        return Corpus(held_out, [], [])
    raise UsageError(
        f"there is no text in {', '.join(map(str, sources))}; give files with one passage per line"
    )


def check_fractions(holdout: float, sample: float) -> None:
    if not 0 <= holdout < 1:
        raise UsageError(f"--holdout is {holdout:g}; give a fraction from 0 to below 1, such as 0.1")
    if not 0 < sample <= 1:
        raise UsageError(f"--sample is {sample:g}; give a fraction above 0 and up to 1, such as 0.1")


def list_corpus_files(sources: Sequence[str | Path]) -> list[Path]:
    """Return the unique files of `sources`. A directory expands to its non-hidden files, sorted."""
    files: dict[Path, Path] = {}
    for name in (source for source in sources if not is_default_corpus(source)):
        source = expand_user(name)
        if not source.exists():
            raise UsageError(f"{source} does not exist; name text files, directories or `{DEFAULT_CORPUS}`")
        for path in _list_visible_files(source) if source.is_dir() else [source]:
            files.setdefault(path.resolve(), path)
    return list(files.values())


def split_passages(text: str) -> list[str]:
    return list(filter(None, map(str.strip, text.split("\n"))))


def batch_passages(passages: Sequence[str]) -> Iterator[Sequence[str]]:
    """Yield slices of `passages` that amortize a numpy call and still fit in the CPU cache."""
    start = character_count = 0
    for end, passage in enumerate(passages, 1):
        character_count += len(passage)
        if character_count >= _BATCH_CHARACTERS or end == len(passages):
            yield passages[start:end]
            start, character_count = end, 0


def is_default_corpus(source: str | Path) -> bool:
    return source == DEFAULT_CORPUS and not Path(source).exists()


def _list_visible_files(directory: Path) -> Iterator[Path]:
    for path in sorted(directory.rglob("*")):
        names = path.relative_to(directory).parts
        if path.is_file() and not any(name.lower().startswith(_HIDDEN_PREFIXES) for name in names):
            yield path


def _check_available_memory(files: Sequence[Path], retained_fraction: float) -> None:
    """Raise if `files` exceed the memory limit. Streamed files count only with their `retained_fraction`."""
    required_bytes = sum(
        path.stat().st_size * (1 if get_content_suffix(path) in NON_STREAMING_SUFFIXES else retained_fraction)
        for path in files
    )
    max_bytes = MAX_CORPUS_MEMORY_FRACTION * get_available_memory_bytes()
    if required_bytes > max_bytes:
        raise UsageError(
            f"{required_bytes / 1e9:,.1f} GB of text exceed the limit of {max_bytes / 1e9:,.1f} GB, "
            f"which is {MAX_CORPUS_MEMORY_FRACTION:.0%} of the free memory; "
            "give less, or lower `train`'s --sample and --holdout"
        )


def read_passages(
    files: Sequence[Path], includes_default_corpus: bool, encoding: str | None
) -> Iterator[tuple[str, default_corpus.Split | None]]:
    """Yield every passage with its fixed split, which only those of the default corpus have."""
    if includes_default_corpus:
        for split in default_corpus.YEARS_BY_SPLIT:
            yield from ((passage, split) for passage in default_corpus.read_split(split))
    for path in files:
        for block in _read_text_blocks(path, encoding):
            yield from ((passage, None) for passage in split_passages(block))


def _read_text_blocks(path: Path, encoding: str | None) -> Iterator[str]:
    remaining_blocks = read_blocks(path, encoding)
    first_block = next(remaining_blocks, "")
    blocks = chain([first_block], remaining_blocks)
    return (
        read_record_texts(path, blocks, _FIELD_NAMES)
        if has_records(path, first_block, _FIELD_NAMES)
        else blocks
    )


def hash_passage(passage: str) -> int:
    """Return a 64-bit hash. It must never change: model directories store it, and it determines the split."""
    return int.from_bytes(blake2b(passage.encode(), digest_size=8).digest(), "big")


def _hash_to_unit_interval(passage: str) -> tuple[float, float]:
    """Return two independent numbers in [0, 1) that depend only on `passage`."""
    digest = hash_passage(passage)
    return (digest >> 32) / 2**32, (digest & 0xFFFFFFFF) / 2**32
