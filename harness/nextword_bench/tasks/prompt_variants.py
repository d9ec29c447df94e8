"""Prompts of a given shape that a decoder has not seen, so that no cache of its own can match them."""

import random
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain

from nextword_bench.measurement.decoder_io import ContentSpans, GenerateInput, VariantRule

_MAX_RANDOM_TOKENS = 1000  # the replacement candidates that are tried after the prompt's own tokens


def list_editable_indices(prompt: Sequence[int], spans: ContentSpans, shared_prefix_length: int) -> list[int]:
    """Return the indices of the content after the shared prefix, or else that of the last content token."""
    indices = list(chain.from_iterable(spans or [range(len(prompt))]))
    return [index for index in indices if index >= shared_prefix_length] or indices[-1:]


class PromptHistory:
    """The prompts that one decoder instance has received."""

    def __init__(self, vocabulary_size: int) -> None:
        self._vocabulary_size = vocabulary_size
        self._seen_prompts: set[tuple[int, ...]] = set()

    def record_prompts(self, item: GenerateInput) -> None:
        self._seen_prompts.update(map(tuple, item.prompts))

    def has_seen(self, item: GenerateInput) -> bool:
        return not self._seen_prompts.isdisjoint(map(tuple, item.prompts))

    def make_variant(self, item: GenerateInput, reverse: bool = False) -> GenerateInput:
        """Replace each prompt's first token after the shared prefix, and record the result as seen.

        With `reverse`, the later tokens are reversed too, so that the continuation is not the prompt's own.
        The tokens of a chat template never change.
        """
        generator = random.Random(item.seed)
        prompts = [
            self._vary_prompt(prompt, spans, item.variant_rule, reverse, generator)
            for prompt, spans in zip(
                item.prompts, item.content_spans or [()] * len(item.prompts), strict=True
            )
        ]
        return replace(item, prompts=prompts)

    def _vary_prompt(
        self,
        prompt: list[int],
        spans: ContentSpans,
        rule: VariantRule,
        reverse: bool,
        generator: random.Random,
    ) -> list[int]:
        index, *later_indices = list_editable_indices(prompt, spans, rule.shared_prefix_length)
        later_tokens = [prompt[later_index] for later_index in later_indices]
        if reverse:
            later_tokens.reverse()
        reordered = prompt.copy()
        for later_index, token in zip(later_indices, later_tokens, strict=True):
            reordered[later_index] = token
        random_tokens = (generator.randrange(self._vocabulary_size) for _ in range(_MAX_RANDOM_TOKENS))
        variant = prompt  # a prompt repeats only if a tiny vocabulary has no unused token left
        for token in chain(dict.fromkeys(later_tokens), random_tokens):
            if token != prompt[index] and token not in rule.excluded_tokens:
                variant = [*reordered[:index], token, *reordered[index + 1 :]]
                if tuple(variant) not in self._seen_prompts:
                    break
        self._seen_prompts.add(tuple(variant))
        return variant
