"""Upper limits on the size of inputs. They are far above real use, and are checked before any work starts."""

from nextword_bench.errors import UsageError

MAX_CASES = 10_000
MAX_SAMPLES = 5_000
MAX_THREADS = 1_024
MAX_ROWS = 65_536  # prompts per batch, and beams or returned sequences per prompt
MAX_TOKENS = 2_000_000  # for the prompt and for the new tokens separately
MAX_PROMPT_CHARACTERS = 10_000_000  # can be checked without tokenizing, which would take minutes
MAX_PROMPT_GROUPS = 100  # the values of --group-by; each needs samples of its own
MAX_CALL_TOKENS = 50_000_000  # summed over all rows of one call

MAX_SUITE_BYTES = 5_000_000
MAX_TABLE_BYTES = 250_000_000  # the uncompressed size of a file of prompts or translation pairs
MAX_ARPA_BYTES = 20_000_000_000
MAX_CORPUS_MEMORY_FRACTION = 0.5  # the fraction of free memory that the retained text may occupy


def check_call_size(prompt_count: int, rows_per_prompt: int, prompt_tokens: int, new_tokens: int) -> None:
    """Raise UsageError if a decoder call of this size exceeds `MAX_TOKENS` or `MAX_CALL_TOKENS`."""
    if new_tokens > MAX_TOKENS:
        raise UsageError(f"{new_tokens:,} new tokens exceed the limit of {MAX_TOKENS:,}; request fewer")
    row_count = prompt_count * rows_per_prompt
    row_length = prompt_tokens + new_tokens
    if row_count * row_length > MAX_CALL_TOKENS:
        raise UsageError(
            f"{row_count:,} rows of {row_length:,} tokens exceed the limit of {MAX_CALL_TOKENS:,} tokens per "
            "call; lower the batch size, the number of beams or the lengths"
        )
