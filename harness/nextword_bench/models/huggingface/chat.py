"""Tokenizes chat prompts through a tokenizer's chat template, and locates the messages in the tokens."""

from collections.abc import Sequence
from itertools import takewhile
from typing import Any

from nextword_bench.data.chat import Message

# Each replaces a message's content in turn. No content begins, or ends, with the tokens of both.
_PLACEHOLDERS = ("A", "0")


def apply_chat_template(backend: Any, messages: Sequence[Message]) -> list[int]:
    """Return the tokens of `messages` and of the generation prompt. Only the template adds a begin token.

    `backend` is a transformers tokenizer. A template may reject `messages` with `jinja2.TemplateError`.
    """
    conversation = [message._asdict() for message in messages]
    text = backend.apply_chat_template(conversation, add_generation_prompt=True, tokenize=False)
    return list(backend.encode(text, add_special_tokens=False, verbose=False))


def find_content_spans(backend: Any, messages: Sequence[Message], tokens: Sequence[int]) -> tuple[range, ...]:
    """Return the indices in `tokens` of each message's content. All other tokens belong to the template.

    A span is the part of `tokens` that changes if that content is replaced, so any template is supported.
    """
    spans = []
    for index, message in enumerate(messages):
        prefix_length = suffix_length = len(tokens)
        for placeholder in _PLACEHOLDERS:
            replaced = [*messages[:index], message._replace(content=placeholder), *messages[index + 1 :]]
            other_tokens = apply_chat_template(backend, replaced)
            prefix_length = min(prefix_length, _count_common_tokens(tokens, other_tokens))
            suffix_length = min(suffix_length, _count_common_tokens(tokens[::-1], other_tokens[::-1]))
        spans.append(range(prefix_length, len(tokens) - suffix_length))
    return tuple(filter(None, spans))


def _count_common_tokens(first: Sequence[int], second: Sequence[int]) -> int:
    """Return the length of the common prefix of `first` and `second`."""
    return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False)))
