"""A model directory's reference to its test passages: their hashes and the paths of their sources.

The directory can then be shared without the text, and `run --task suggest` still finds it in the corpus.
"""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from nextword_bench.data.corpus import (
    Corpus,
    hash_passage,
    is_default_corpus,
    list_corpus_files,
    read_passages,
)
from nextword_bench.errors import UsageError
from nextword_bench.system.paths import abbreviate_home, expand_user


@dataclass(frozen=True)
class HeldOutReference:
    """The contents of test.json. The field names are its keys."""

    paths: list[str]  # each source twice: absolute with `~`, and relative to the model directory
    has_default_corpus: bool
    encoding: str | None
    hashes: list[int]  # one per passage, in order

    @classmethod
    def from_corpus(cls, corpus: Corpus, model_directory: Path) -> Self:
        sources = corpus.test_sources if corpus.test else ()
        source_paths = [expand_user(source).resolve() for source in sources if not is_default_corpus(source)]
        stored_paths: list[str] = []
        for path in filter(_is_rereadable, source_paths):
            stored_paths += _iter_path_variants(path, model_directory)
        return cls(
            paths=stored_paths,
            has_default_corpus=any(map(is_default_corpus, sources)),
            encoding=corpus.encoding,
            hashes=list(map(hash_passage, corpus.test)),
        )

    def read_passages(self, model_directory: Path) -> list[str]:
        """Find the passages by hash, since the sources may have grown or been reordered after training."""
        missing_hashes = set(self.hashes)
        passages_by_hash: dict[int, str] = {}
        candidates = self._read_sources(model_directory)
        while missing_hashes and (passage := next(candidates, None)) is not None:
            passage_hash = hash_passage(passage)
            if passage_hash in missing_hashes:
                missing_hashes.remove(passage_hash)
                passages_by_hash[passage_hash] = passage
        if missing_hashes:
            cause = f"are no longer in {self.paths[0]}" if self.paths else "came from a pipe"
            raise UsageError(
                f"{model_directory} stores no text, and {len(missing_hashes):,} of its "
                f"{len(set(self.hashes)):,} test passages {cause}; "
                "name unseen text with --text, or train again with --save-text"
            )
        return [passages_by_hash[passage_hash] for passage_hash in self.hashes]

    def _read_sources(self, model_directory: Path) -> Iterator[str]:
        yield from (passage for passage, _ in read_passages([], self.has_default_corpus, None))
        paths = (model_directory.resolve() / expand_user(name) for name in self.paths)
        for file in list_corpus_files([path for path in paths if _is_rereadable(path)]):
            with suppress(UsageError):  # a non-text file added after training, such as model weights
                yield from (passage for passage, _ in read_passages([file], False, self.encoding))


def _is_rereadable(path: Path) -> bool:
    return path.is_file() or path.is_dir()


def _iter_path_variants(path: Path, model_directory: Path) -> Iterator[str]:
    """Yield `path` as an absolute path, and relative to `model_directory` unless that reveals the home path.

    The absolute path stays valid if the model moves, and the relative one if model and corpus move together.
    """
    absolute_path = abbreviate_home(path.as_posix())
    yield absolute_path
    if absolute_path == path.as_posix() or model_directory.is_relative_to(Path.home().resolve()):
        with suppress(ValueError):  # the two are on different Windows drives
            yield Path(os.path.relpath(path, model_directory)).as_posix()
