"""The input and the output of a decoder call. They can be unpickled without torch."""

from dataclasses import KW_ONLY, dataclass

Prompts = list[list[int]]
# The token indices of each message's content in a prompt with a chat template. A plain prompt has none.
ContentSpans = tuple[range, ...]


@dataclass(frozen=True)
class VariantRule:
    """The constraints on a prompt variant, which keep it distinct from the prompts of all samples."""

    shared_prefix_length: int = 0  # of the prefix that all prompts of the pool have in common
    excluded_tokens: frozenset[int] = frozenset()  # the tokens that follow that prefix, and special tokens


@dataclass(frozen=True)
class GenerateInput:
    """The input of one decoder call."""

    prompts: Prompts
    seed: int
    _: KW_ONLY
    prompt_indices: tuple[int, ...] = ()  # each prompt's zero-based index in its source, before shuffling
    content_spans: tuple[ContentSpans, ...] = ()  # of each prompt; may be empty if all are plain
    variant_rule: VariantRule = VariantRule()
    end_tokens: tuple[int, ...] | None = None  # if set, verification has replaced the model's end tokens


@dataclass(frozen=True)
class GenerateOutput:
    """The output of one decoder call."""

    rows: list[list[int]]  # the new tokens of each row, up to and including its end token
    error: str = ""  # why the output is malformed, regardless of the reference's tokens
