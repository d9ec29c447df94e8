"""The schema of a suite: its keys, their types and their defaults."""

import itertools
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from nextword_bench.config import input_limits
from nextword_bench.config.case import PrivateText, TaskName
from nextword_bench.config.metrics import DEFAULT_TIME_THRESHOLD
from nextword_bench.config.parameters import (
    normalize_parameters,
)
from nextword_bench.config.tasks import DEFAULT_TASK
from nextword_bench.config.thresholds import Percentage, RegressionLimits
from nextword_bench.data.files import check_encoding
from nextword_bench.decoders.specs import (
    DEFAULT_DECODER,
    get_decoder_spec,
    is_custom_decoder,
)
from nextword_bench.system.paths import abbreviate_home


def _coerce_to_list(value: Any) -> list[Any]:
    """Wrap a scalar in a list. An iterable, which may be infinite, is read only up to the case limit."""
    if not isinstance(value, Iterable) or isinstance(value, str | Mapping):
        return [value]
    values = list(itertools.islice(value, input_limits.MAX_CASES + 1))
    if len(values) > input_limits.MAX_CASES:
        raise ValueError(f"more values than the limit of {input_limits.MAX_CASES:,} cases; split the suite")
    return values


def _normalize_name(value: Any) -> Any:
    return abbreviate_home(os.fspath(value)) if isinstance(value, str | os.PathLike) else value


def _parse_shard(value: Any) -> tuple[int, int]:
    """Parse the string `I/N` or the pair `(I, N)`."""
    match = re.fullmatch(r"(\d+)/(\d+)", "/".join(map(str, _coerce_to_list(value))))
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise ValueError("write I/N with I from 1 to N, such as 2/4")
    return int(match[1]), int(match[2])


type _OneOrMany[T] = Annotated[list[T], BeforeValidator(_coerce_to_list), Field(min_length=1)]
_Name = Annotated[str, Field(min_length=1), BeforeValidator(_normalize_name)]
_TokenCount = Annotated[int, Field(ge=1, le=input_limits.MAX_TOKENS)]


class Grid(RegressionLimits, BaseModel):
    """One `[[cases]]` table. None stands for a default that depends on the machine or on other keys."""

    task: _OneOrMany[TaskName] = [DEFAULT_TASK]
    model: _OneOrMany[_Name] | None = None
    tokenizer: _OneOrMany[_Name] | None = None
    device: _OneOrMany[str] | None = None
    dtype: _OneOrMany[str] = ["float32"]
    threads: _OneOrMany[Annotated[int, Field(ge=1, le=input_limits.MAX_THREADS)]] | None = None
    prompts: _OneOrMany[_Name] | None = None
    system: _OneOrMany[Annotated[PrivateText, Field(min_length=1)]] | None = None
    group_by: _OneOrMany[Annotated[str, Field(min_length=1)]] | None = None
    text: _OneOrMany[_Name] | None = None
    prefix: _OneOrMany[Annotated[str, AfterValidator(str.strip)]] | None = None
    words: _OneOrMany[Annotated[int, Field(ge=1)]] | None = None
    strategy: _OneOrMany[str] = ["greedy"]
    batch: _OneOrMany[Annotated[int, Field(ge=1, le=input_limits.MAX_ROWS)]] = [1]
    prompt_tokens: _OneOrMany[_TokenCount] | None = None
    new_tokens: _OneOrMany[_TokenCount] | None = None
    seed: _OneOrMany[Annotated[int, Field(ge=0, lt=2**32)]] = [0]
    stop_at_eos: _OneOrMany[bool] = [False]
    min_agreement: _OneOrMany[Annotated[float, Field(ge=0, le=1)]] = [1.0]
    decoder: _OneOrMany[_Name] = [DEFAULT_DECODER]
    draft_model: _OneOrMany[_Name] | None = None
    param: _OneOrMany[Annotated[str, BeforeValidator(normalize_parameters)]] | None = None
    name: Annotated[str, Field(min_length=1)] | None = None  # of its custom decoder, or of its only decoder


class Suite(BaseModel):
    """The grids of a benchmark, and the settings that apply to all of them."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    samples: int | None = Field(default=None, ge=1, le=input_limits.MAX_SAMPLES)
    timeout: float = Field(default=300, gt=0, le=1e6)
    baseline: _Name | None = None
    strict: bool = False
    save_text: bool = False
    encoding: Annotated[str, AfterValidator(check_encoding)] | None = None
    shard: Annotated[tuple[int, int], BeforeValidator(_parse_shard)] | None = None  # (I, N), counted from 1
    threshold: Percentage = DEFAULT_TIME_THRESHOLD
    budget: float | None = Field(default=None, ge=0)
    cases: list[Grid] = Field(min_length=1)
    # The optional arguments of each custom decoder. Planning sets this; it is not a key of a file.
    decoder_arguments: dict[str, list[str]] = {}

    def get_argument_names(self, decoder: str) -> Sequence[str] | None:
        """Return the optional arguments that `decoder` takes, or None if it has not been inspected."""
        if is_custom_decoder(decoder):
            return self.decoder_arguments.get(decoder)
        return get_decoder_spec(decoder).argument_names
