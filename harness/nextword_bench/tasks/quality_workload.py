"""The workload of the `quality` task: passages of real text, each a context and the tokens that follow it."""

import random
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import override

from nextword_bench.config.case import Case
from nextword_bench.data.corpus import is_default_corpus, list_corpus_files, read_passages
from nextword_bench.data.default_corpus import read_split
from nextword_bench.errors import UsageError
from nextword_bench.measurement.decoder_io import GenerateInput
from nextword_bench.models.protocol import Model
from nextword_bench.system.paths import expand_user
from nextword_bench.tasks.prompt_workload import GenerateWorkload, complete_workload
from nextword_bench.tasks.protocol import format_data_id
lazy from nextword_bench.generation.request import check_sequence_length

# The first call and the memory pass each score a passage too. The timed samples follow these two.
_FIRST_CALL_INDEX, _MEMORY_PASS_INDEX = 0, 1
_UNTIMED_PASSAGE_COUNT = 2
_MIN_TIMED_PASSAGES = 100  # a guard times more calls than it scores, and none may repeat a prompt
_MIN_CHARACTER_LIMIT = 1_000_000  # of a longer text only the start is tokenized
_MAX_CHARACTERS_PER_TOKEN = 8


@dataclass(frozen=True, kw_only=True)
class Passage(GenerateInput):
    """An input with one prompt, and the tokens that follow it in the text."""

    index: int  # in the workload
    forced_tokens: list[int]
    first_call_passage: Passage | None = None  # set in a workload's `memory_input`


@dataclass(frozen=True, kw_only=True)
class QualityWorkload(GenerateWorkload):
    """Passages in random order, of which the first `scored_count` are scored."""

    passages: list[Passage]
    scored_count: int

    @property
    def scored_passages(self) -> list[Passage]:
        return self.passages[: self.scored_count]

    @property
    def memory_passage(self) -> Passage:
        return self.passages[_MEMORY_PASS_INDEX]

    @override
    def get_input(self, sample: int) -> Passage:
        return self.passages[_UNTIMED_PASSAGE_COUNT + sample % len(self.pool)]


def read_quality_text(case: Case, max_characters: int = _MIN_CHARACTER_LIMIT) -> str:
    """Return the non-blank lines of the case's text, joined by line breaks, up to `max_characters`."""
    source_lines: Iterable[str]
    if case.text:
        passages = read_passages(list_corpus_files([case.text]), is_default_corpus(case.text), case.encoding)
        source_lines = (line for line, _ in passages)
    else:
        source_lines = read_split("test")
    lines, character_count = [], 0
    for line in source_lines:
        lines.append(line)
        character_count += len(line) + 1
        if character_count > max_characters:
            break
    if not lines:
        raise UsageError(f"there is no text in {case.text}; give a file of running text")
    return "\n".join(lines)[:max_characters]


def build_quality_workload(case: Case, model: Model, sample_count: int) -> QualityWorkload:
    """Select a passage for each of `sample_count` samples, for the first call and for the memory pass."""
    context_length, scored_length = case.prompt_tokens, case.new_tokens
    assert context_length is not None
    check_sequence_length(case.model, model.info.max_positions, context_length, scored_length)
    requested_count = sample_count + _UNTIMED_PASSAGE_COUNT
    required_tokens = context_length + requested_count * scored_length
    text = read_quality_text(case, max(_MIN_CHARACTER_LIMIT, _MAX_CHARACTERS_PER_TOKEN * required_tokens))
    source_name = expand_user(case.text).name if case.text else "sotu-test"
    tokens = _tokenize_text(model.tokenizer.encode, text)

    # The order does not depend on the context length, so every length scores the same tokens where it can.
    starts = list(range(len(tokens) - scored_length, 0, -scored_length))
    random.Random(case.seed).shuffle(starts)
    starts = [start for start in starts if start >= context_length]
    starts = starts[: max(requested_count, _MIN_TIMED_PASSAGES)]
    shortage = (
        f"{source_name} has {len(tokens):,} tokens, but {requested_count} passages of {scored_length:,} "
        f"after a context of {context_length:,} need {required_tokens:,}"
    )
    if len(starts) <= _UNTIMED_PASSAGE_COUNT:
        raise UsageError(f"{shortage}; give a longer --text, or lower --prompt-tokens or --new-tokens")
    begin_tokens = tokens[:1] if tokens[:1] == model.tokenizer.encode("")[:1] else []
    prompts = [
        [*begin_tokens, *tokens[start - context_length + len(begin_tokens) : start]] for start in starts
    ]

    workload = QualityWorkload(
        # Scores on different numbers of passages are not comparable.
        data_id=format_data_id(source_name, [text[:_MIN_CHARACTER_LIMIT], str(requested_count)]),
        revision=model.info.revision,
        size_bytes=model.info.size_bytes,
        attention_implementation=model.info.attention_implementation,
        seed=case.seed,
        pool=prompts[_UNTIMED_PASSAGE_COUNT:],
        memory_input=GenerateInput([], case.seed),
        passages=[],
        scored_count=min(requested_count, len(starts)),
    )
    variant_rule = complete_workload(workload, 1, model).memory_input.variant_rule
    passages = [
        Passage(
            [prompt],
            case.seed + index,
            variant_rule=variant_rule,
            index=index,
            forced_tokens=list(tokens[start : start + scored_length]),
        )
        for index, (prompt, start) in enumerate(zip(prompts, starts, strict=True))
    ]
    return replace(
        workload,
        passages=passages,
        memory_input=replace(passages[_MEMORY_PASS_INDEX], first_call_passage=passages[_FIRST_CALL_INDEX]),
        note=f"{shortage}, so {len(starts)} were scored" if len(starts) < requested_count else "",
    )


@lru_cache(maxsize=1)
def _tokenize_text(encode: Callable[[str], list[int]], text: str) -> Sequence[int]:
    """Cache the tokens, which the workloads of all context lengths share."""
    return encode(text)
