"""Text excerpts of outputs, redacted and truncated for storage with the results."""

from collections.abc import Sequence

from nextword_bench.data.segmentation import get_common_prefix_length
from nextword_bench.generation.request import GenerationRequest
from nextword_bench.models.protocol import Tokenizer
from nextword_bench.system.redaction import redact_text
from nextword_bench.verification.schema import Branch, Example

_MAX_CHARACTERS = 300


def make_example(
    tokenizer: Tokenizer, request: GenerationRequest, row: int, tokens: Sequence[int]
) -> Example:
    """Return the end of the prompt at index `row`, and the start of its continuation `tokens`."""
    prompt = request.get_prompt(row)
    return Example(_keep_end(tokenizer.decode(prompt)), _keep_start(tokenizer.decode(tokens, prefix=prompt)))


def decode_branches(
    tokenizer: Tokenizer,
    request: GenerationRequest,
    row: int,
    common_tokens: Sequence[int],
    *continuations: Sequence[int],
) -> tuple[str, str, list[Branch]]:
    """Return the text of the prompt at index `row`, of `common_tokens`, and of each continuation."""
    prompt = request.get_prompt(row)

    def decode_with(continuation: Sequence[int]) -> str:
        return tokenizer.decode([*common_tokens, *continuation], prefix=prompt)

    # The common tokens may end inside a character, which then belongs to each branch.
    common_text = decode_with([])
    start = get_common_prefix_length(
        common_text, *(decode_with(tokens) for tokens in continuations if tokens)
    )
    branches = []
    for tokens in continuations:
        text = decode_with(tokens)
        first_token_end = max(start + 1, len(decode_with(tokens[:1])))
        branches.append(Branch(_keep_start(text[start:first_token_end]), _keep_start(text[first_token_end:])))
    return _keep_end(tokenizer.decode(prompt)), _keep_end(common_text[:start]), branches


def _keep_start(text: str) -> str:
    text = redact_text(text)
    return text if len(text) <= _MAX_CHARACTERS else f"{text[:_MAX_CHARACTERS]}…"


def _keep_end(text: str) -> str:
    text = redact_text(text)
    return text if len(text) <= _MAX_CHARACTERS else f"…{text[-_MAX_CHARACTERS:]}"
