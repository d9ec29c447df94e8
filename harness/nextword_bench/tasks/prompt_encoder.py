"""Tokenizes the prompts of a file for one case: the chat template, truncation and the length limit."""

import math
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

lazy from jinja2 import TemplateError

from nextword_bench.config.case import Case
from nextword_bench.data.chat import Message, add_system_message
from nextword_bench.data.prompts import Prompt
from nextword_bench.measurement.decoder_io import ContentSpans
from nextword_bench.models.huggingface.chat import apply_chat_template, find_content_spans
from nextword_bench.models.names import is_trained_model
from nextword_bench.models.protocol import Model
lazy from nextword_bench.models.huggingface.causal import HuggingFaceTokenizer

_MAX_TEMPLATE_TOKENS = 512  # a generous bound on the tokens that a template adds to the messages' contents
_MAX_CAUSE_CHARACTERS = 200


class EncodedPrompt(NamedTuple):
    tokens: list[int]
    content_spans: ContentSpans = ()
    is_chat_truncated: bool = False


class Exclusion(NamedTuple):
    """The reason why a prompt cannot be used."""

    reason: str  # completes "N prompts were left out: ..."
    advice: str


class PromptEncoder:
    """The encoder of prompts for the model and the settings of one case."""

    def __init__(self, case: Case, model: Model) -> None:
        self._case = case
        self._tokenizer = model.tokenizer
        self._max_positions = model.info.max_positions
        self._max_tokens = self._max_positions - case.new_tokens if self._max_positions else math.inf

    @cached_property
    def chat_backend(self) -> Any:
        """The model's transformers tokenizer if it has a chat template, and otherwise None."""
        if is_trained_model(self._case.model) or not isinstance(self._tokenizer, HuggingFaceTokenizer):
            return None
        return self._tokenizer.backend if self._tokenizer.backend.chat_template else None

    def encode_prompt(self, prompt: Prompt) -> EncodedPrompt | Exclusion:
        """Return the tokens of `prompt`, truncated to the case's `prompt_tokens`, or why it is excluded."""
        if prompt.is_blank:
            cause = (
                "no text" if prompt.messages is None else "no user message before the first assistant turn"
            )
            return Exclusion(cause, "remove such rows")
        prompt = self._add_system_message(prompt)
        encoded: EncodedPrompt | Exclusion
        if prompt.messages and self.chat_backend is not None:
            encoded = self._encode_chat(prompt.messages)
        else:
            encoded = EncodedPrompt(self._tokenizer.encode(prompt.plain_text)[: self._case.prompt_tokens])
        if isinstance(encoded, EncodedPrompt) and len(encoded.tokens) > self._max_tokens:
            return Exclusion(
                f"too long for {self._case.model}'s {self._max_positions:,} positions "
                f"with {self._case.new_tokens:,} new tokens",
                "lower --new-tokens, or cut the prompts with --prompt-tokens",
            )
        return encoded

    def may_exclude(self, prompt: Prompt) -> bool:
        """Return False if `prompt` certainly fits, so that a large file need not be tokenized in full."""
        if prompt.is_blank or len(prompt.messages or ()) > 1:  # a template may reject the order of the roles
            return True
        if self._case.prompt_tokens:
            return False
        byte_count = len(self._add_system_message(prompt).plain_text.encode(errors="replace"))
        return byte_count + _MAX_TEMPLATE_TOKENS > self._max_tokens  # a token has at least one byte

    def _add_system_message(self, prompt: Prompt) -> Prompt:
        if prompt.messages is None:
            return prompt
        return replace(prompt, messages=add_system_message(prompt.messages, self._case.system))

    def _encode_chat(self, messages: tuple[Message, ...]) -> EncodedPrompt | Exclusion:
        """Apply the template. Truncation removes the end of the last message, and no template token."""
        try:
            tokens = apply_chat_template(self.chat_backend, messages)
            spans = find_content_spans(self.chat_backend, messages, tokens)
        except TemplateError as error:
            return Exclusion(
                f"rejected by {self._case.model}'s chat template ({str(error)[:_MAX_CAUSE_CHARACTERS]})",
                "change the messages or --system",
            )
        excess_count = len(tokens) - (self._case.prompt_tokens or len(tokens))
        if excess_count <= 0:
            return EncodedPrompt(tokens, spans)
        if not spans or len(spans[-1]) <= excess_count:
            return Exclusion(
                f"the chat template and any earlier messages fill --prompt-tokens {self._case.prompt_tokens}",
                "raise --prompt-tokens, or omit it",
            )
        kept_span = spans[-1][:-excess_count]
        tokens = tokens[: kept_span.stop] + tokens[spans[-1].stop :]
        return EncodedPrompt(tokens, (*spans[:-1], kept_span), is_chat_truncated=True)
