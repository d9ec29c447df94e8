"""Draws the pool of a workload from the prompts of a file, and accounts for those that are left out."""

import random
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from nextword_bench.config.case import Case
from nextword_bench.data.prompts import Prompt
from nextword_bench.errors import UsageError
from nextword_bench.tasks.prompt_encoder import EncodedPrompt, Exclusion, PromptEncoder


@dataclass(frozen=True)
class PromptPool:
    """The drawn prompts, in the order in which the samples of each group take them."""

    prompts: dict[int, EncodedPrompt]  # by index in the file
    members_by_group: dict[str, list[int]]  # indices in the pool, by group in the file's order
    notes: list[str]


def draw_prompt_pool(
    case: Case, prompts: Sequence[Prompt], encoder: PromptEncoder, group_size: int
) -> PromptPool:
    """Draw up to `group_size` distinct prompts of each group, in an order that the seed determines.

    The longest and the shortest usable prompt of the file are appended if they were not drawn, since memory
    use and faults depend on them.
    """
    encodings: dict[int, EncodedPrompt | Exclusion] = {}  # by index in the file
    drawn: dict[int, EncodedPrompt] = {}
    members_by_group: dict[str, dict[tuple[int, ...], int]] = {prompt.group: {} for prompt in prompts}

    def draw_prompt(index: int) -> bool:
        """Add a prompt unless its group has one with the same tokens, and return whether it is usable."""
        if index not in encodings:
            encodings[index] = encoder.encode_prompt(prompts[index])
        encoded, members = encodings[index], members_by_group[prompts[index].group]
        if isinstance(encoded, Exclusion):
            return False
        if tuple(encoded.tokens) not in members:
            members[tuple(encoded.tokens)] = len(drawn)
            drawn[index] = encoded
        return True

    indices = [index for index, prompt in enumerate(prompts) if not prompt.is_blank]
    for index in random.Random(case.seed).sample(indices, len(indices)):
        if len(members_by_group[prompts[index].group]) < group_size:
            draw_prompt(index)
    indices.sort(key=lambda index: len(prompts[index].plain_text))
    for candidates in (reversed(indices), indices):
        any(map(draw_prompt, candidates))  # stops at the first usable prompt

    exclusions: Counter[Exclusion] = Counter()
    for index, prompt in enumerate(prompts):
        encoded = encodings.get(index)
        if encoded is None and encoder.may_exclude(prompt):
            encoded = encoder.encode_prompt(prompt)
        if isinstance(encoded, Exclusion):
            exclusions[encoded] += 1
    if not drawn:
        exclusion = encodings[indices[0]]
        assert isinstance(exclusion, Exclusion)
        raise UsageError(f"{case.prompts}: no prompt is usable: {exclusion.reason}; {exclusion.advice}")

    notes = [
        f"{count:,} of {len(prompts):,} prompts left out: {exclusion.reason}"
        for exclusion, count in exclusions.items()
    ]
    if empty_groups := [group for group, members in members_by_group.items() if not members]:
        notes.append(f"no usable prompt has the {case.group_by} {', '.join(empty_groups)}")
    notes += _describe_chat_encoding(case, prompts, encoder, drawn)
    groups = {group: list(members.values()) for group, members in members_by_group.items() if members}
    return PromptPool(drawn, groups, notes)


def _describe_chat_encoding(
    case: Case, prompts: Sequence[Prompt], encoder: PromptEncoder, drawn: dict[int, EncodedPrompt]
) -> Iterator[str]:
    """Yield a note for each way in which the tokens differ from the templated messages."""
    if all(prompt.messages is None for prompt in prompts):
        if case.system:
            yield "--system is not used, since the file has no chat prompts"
    elif encoder.chat_backend is None:
        yield f"{case.model} has no chat template, so chat prompts are given as plain text"
    if truncated_count := sum(encoded.is_chat_truncated for encoded in drawn.values()):
        yield (
            f"--prompt-tokens {case.prompt_tokens} cut the last message of {truncated_count:,} of the "
            f"{len(drawn):,} prompts drawn, and kept the chat template"
        )
