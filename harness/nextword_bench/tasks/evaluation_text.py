"""The text of the `suggest` task: the passages on which all models are scored, and the timed words."""

import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby

from nextword_bench.data.corpus import read_corpus
from nextword_bench.data.default_corpus import read_split
from nextword_bench.data.segmentation import check_segmented, find_target_ends, find_word_spans
from nextword_bench.errors import UsageError
from nextword_bench.system.paths import expand_user

DEFAULT_WORD_COUNT = 100_000  # gives top-3 accuracy to about 0.3 percentage points
TRANSFORMER_WORD_COUNT = 5_000  # the default if a suite has a transformer; gpt2 needs minutes on two cores

_WORDS_PER_INPUT = 10
_MIN_CHUNK_COUNT = 8  # for the progress bar, and for the ranks of a launch
_CHUNK_CHARACTERS = 16_384  # sufficient for large batches


@dataclass(frozen=True)
class EvaluationText:
    """A named list of test passages."""

    name: str
    passages: list[str]


@dataclass(frozen=True)
class SuggestInput:
    """The input of one sample, which makes a prediction for `line[:offset]` at each of `offsets`."""

    line: str
    offsets: list[int]
    previous_offset: int | None  # of the preceding word, which a keyboard would already have processed


def read_evaluation_text(file_name: str, encoding: str | None = None) -> EvaluationText:
    path = expand_user(file_name)
    passages = read_corpus([path], encoding, holdout=0).train
    check_segmented(passages, file_name)
    return EvaluationText(path.name, passages)


def select_held_out_text(passages_by_model: Mapping[str, list[str]]) -> EvaluationText:
    """Return the test split that the user's models share, or the default corpus's if there are no models."""
    default_passages = read_split("test")
    models_with_text = [model for model, passages in passages_by_model.items() if passages]
    if not models_with_text:
        for model in passages_by_model:
            if expand_user(model).is_dir():
                raise UsageError(f"{model} has no held-out text; name some that it has not seen with --text")
        return EvaluationText("sotu-test", default_passages)

    first_model, *other_models = models_with_text
    passages = passages_by_model[first_model]
    for model in other_models:
        if set(passages_by_model[model]) != set(passages):
            raise UsageError(
                f"{first_model} and {model} held out different text; name one for both with --text"
            )
    check_segmented(passages, f"the test text of {first_model}", ", and name it with --text")
    if passages == default_passages:
        return EvaluationText("sotu-test", passages)
    return EvaluationText(f"{expand_user(first_model).resolve().name}-test", passages)


def sample_passages(text: EvaluationText, word_count: int, seed: int) -> EvaluationText:
    """Draw passages up to `word_count` words, truncating the last one drawn, and keep their order."""
    passage_by_index: dict[int, str] = {}
    remaining_count = word_count
    for index in random.Random(seed).sample(range(len(text.passages)), len(text.passages)):
        passage = text.passages[index]
        word_ends = find_target_ends(passage)
        if len(word_ends) > remaining_count:
            passage = passage[: word_ends[remaining_count - 1]]
        if word_ends:
            passage_by_index[index] = passage
        remaining_count -= len(word_ends)
        if remaining_count <= 0:
            break
    if not any(map(find_word_spans, passage_by_index.values())):
        raise UsageError(f"there is no word in {text.name}; give text with a passage a line")
    return EvaluationText(text.name, [passage_by_index[index] for index in sorted(passage_by_index)])


def generate_inputs(lines: Sequence[str], seed: int) -> Iterator[SuggestInput]:
    """Yield inputs of a few adjacent words each, in random order, which together cover every word."""
    offsets_by_line = [[start for start, _ in find_word_spans(line)] for line in lines]
    locations = [
        (line_index, word_index)
        for line_index, offsets in enumerate(offsets_by_line)
        for word_index in range(0, len(offsets), _WORDS_PER_INPUT)
    ]
    for line_index, word_index in random.Random(seed).sample(locations, len(locations)):
        offsets = offsets_by_line[line_index]
        previous_offset = offsets[word_index - 1] if word_index else None
        yield SuggestInput(
            lines[line_index], offsets[word_index : word_index + _WORDS_PER_INPUT], previous_offset
        )


def split_into_chunks(lines: Sequence[str]) -> list[list[str]]:
    """Split `lines` into contiguous chunks of about equal length.

    Rounding depends on how lines are batched, so the chunks do not depend on the number of ranks.
    """
    starts = [0, *accumulate(map(len, lines))]
    total_length = starts[-1]
    chunk_count = max(_MIN_CHUNK_COUNT, total_length // _CHUNK_CHARACTERS)
    groups = groupby(range(len(lines)), lambda index: starts[index] * chunk_count // total_length)
    return [[lines[index] for index in indices] for _, indices in groups]
