"""The workload of the tasks that generate tokens from prompts."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from itertools import cycle, islice

from nextword_bench.measurement.decoder_io import ContentSpans, GenerateInput, Prompts, VariantRule
from nextword_bench.models.protocol import Model
from nextword_bench.tasks.prompt_variants import PromptHistory, list_editable_indices
from nextword_bench.tasks.protocol import Workload


@dataclass(frozen=True)
class GenerateWorkload(Workload[GenerateInput]):
    """A pool of prompts, of which each sample takes the next batch.

    With prompt groups, the samples cycle through the groups, and each takes the next batch of its group.
    `memory_input` is the batch of the longest prompts. The first call receives a variant of it.
    """

    pool: Prompts
    _: KW_ONLY
    prompt_indices: Sequence[int] = ()  # each prompt's index in its source
    content_spans: Sequence[ContentSpans] = ()  # of each prompt
    batch_filler: Prompts = field(default_factory=list)  # prompt variants, if a group is less than a batch
    filler_sources: Sequence[int] = ()  # the index in the pool of each variant's original
    # For each of `prompt_groups`, its indices in the concatenation of the pool and the filler.
    group_members: Sequence[Sequence[int]] = ()

    @property
    def batch_size(self) -> int:
        return len(self.memory_input.prompts)

    @property
    def distinct_input_count(self) -> int:
        return len(set(map(tuple, self.pool)))

    @property
    def samples_per_pass(self) -> int:
        """The number of samples after which every prompt has been used."""
        groups = self.list_group_members()
        return len(groups) * math.ceil(max(map(len, groups)) / self.batch_size)

    def list_group_members(self) -> Sequence[Sequence[int]]:
        """Return `group_members`, or a single group of all prompts if there are no prompt groups."""
        return self.group_members or [range(len(self.pool) + len(self.batch_filler))]

    def get_input(self, sample: int) -> GenerateInput:
        groups = self.list_group_members()
        batch_index, group_index = divmod(sample, len(groups))
        members = groups[group_index]
        positions = range(batch_index * self.batch_size, (batch_index + 1) * self.batch_size)
        indices = [members[position % len(members)] for position in positions]
        return self.select_prompts(indices, self.seed + sample)

    def select_prompts(self, indices: Sequence[int], seed: int) -> GenerateInput:
        """Build an input from the prompts at `indices` in the concatenation of the pool and the filler."""
        prompts = self.pool + self.batch_filler
        sources = [*range(len(self.pool)), *self.filler_sources]
        return GenerateInput(
            [prompts[index] for index in indices],
            seed,
            prompt_indices=tuple(self.prompt_indices[sources[i]] for i in indices if self.prompt_indices),
            content_spans=tuple(self.content_spans[sources[i]] for i in indices if self.content_spans),
            variant_rule=self.memory_input.variant_rule,
        )


def complete_workload[W: GenerateWorkload](workload: W, batch_size: int, model: Model) -> W:
    """Add the memory input and any filler to a workload that has only its pool.

    The filler consists of variants, since a decoder could share work between identical rows.
    """
    pool = workload.pool
    filler_sources: list[int] = []
    group_members = []
    for members in workload.list_group_members():
        missing_count = max(0, batch_size - len(members))
        first_filler_index = len(pool) + len(filler_sources)
        group_members.append([*members, *range(first_filler_index, first_filler_index + missing_count)])
        filler_sources += islice(cycle(members), missing_count)
    notes = [workload.note]
    if filler_sources:
        scope = " of a group" if workload.prompt_groups else ""
        min_size = min(map(len, workload.list_group_members()))
        notes.append(
            f"a batch of {batch_size} exceeds the distinct prompts{scope} ({min_size}), "
            "so its other rows are copies with one token changed"
        )
    rule = _make_variant_rule(workload, model)
    workload = replace(workload, memory_input=GenerateInput([], 0, variant_rule=rule))
    originals = workload.select_prompts(filler_sources, seed=0)
    filler = PromptHistory(model.info.vocabulary_size).make_variant(originals).prompts
    workload = replace(
        workload,
        batch_filler=filler,
        filler_sources=filler_sources,
        group_members=group_members if workload.prompt_groups else (),
        note="; ".join(filter(None, notes)),
    )

    # The longest prompts need the most memory. Ties go to the later prompt, which the samples reach last.
    prompts = pool + filler
    indices_by_length = sorted(range(len(prompts)), key=lambda index: len(prompts[index]))
    longest_indices = indices_by_length[::-1][:batch_size]
    return replace(workload, memory_input=workload.select_prompts(longest_indices, workload.seed))


def _make_variant_rule(workload: GenerateWorkload, model: Model) -> VariantRule:
    """Make variants keep the common prefix, such as a system message, and then differ from every prompt."""
    pool = workload.pool
    # The prefix that the lexicographic extremes have in common is common to all prompts.
    first_prompt, last_prompt = min(pool), max(pool)
    if first_prompt == last_prompt:
        shared_length = 1  # keeps a begin token
    else:
        shared_length = 0
        for first_token, last_token in zip(first_prompt, last_prompt, strict=False):
            if first_token != last_token:
                break
            shared_length += 1
    shared_length = min(shared_length, min(map(len, pool)) - 1)
    excluded_tokens = {*model.tokenizer.end_tokens, model.tokenizer.pad_token}
    for prompt, spans in zip(pool, workload.content_spans or [()] * len(pool), strict=True):
        excluded_tokens.add(prompt[list_editable_indices(prompt, spans, shared_length)[0]])
        if spans:  # the tokens that enclose a chat include the template's role markers
            excluded_tokens.update(prompt[: spans[0].start], prompt[spans[-1].stop :])
    return VariantRule(shared_length, frozenset(excluded_tokens))
