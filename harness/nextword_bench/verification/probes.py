"""The messages of a probe, an untimed decoder call for verification. This module does not import torch."""

from dataclasses import dataclass, field
from typing import NamedTuple

from nextword_bench.measurement.decoder_io import GenerateInput, GenerateOutput


@dataclass(frozen=True)
class SyntheticScoreConfig:
    """Parameters of synthetic scores, which are a pseudorandom function of the sequence so far."""

    token_ids: tuple[int, ...]  # all other tokens get a negligible probability
    standard_deviation: float = 0
    offset: float = 0  # added to the log-probabilities; under `tests_acceptance`, to the drafted token's
    tests_acceptance: bool = False  # gives the scores that `acceptance` describes instead


@dataclass(frozen=True)
class Probe:
    """The input and the settings of one untimed decoder call."""

    name: str  # describes the input in a note
    item: GenerateInput
    new_tokens: int
    strategy: str
    dtype: str
    records_scores: bool = False  # whether the decoder gets a `logits_processor`
    # If set, the processor returns synthetic scores instead of the model's.
    score_config: SyntheticScoreConfig | None = None
    traces_dtypes: bool = False


class ScoreSummary(NamedTuple):
    """One row of scores, reduced to its most probable tokens."""

    token_ids: list[int]
    scores: list[float]  # of `token_ids`, followed by the log-sum-exp of all other tokens


@dataclass(frozen=True)
class ProbeResult:
    """The output of a probe, with what its logits processor recorded."""

    output: GenerateOutput = field(default_factory=lambda: GenerateOutput([]))
    error: str = ""  # why the call did not return
    # By row and new token. None unless the decoder passed the scores of every token to the processor.
    summaries: list[list[ScoreSummary]] | None = None
    call_counts: list[list[int]] | None = None  # likewise: the processor's calls for the sequence before it
    has_float32_scores: bool = False
    has_banned_tokens: bool = False  # the scores passed to the processor excluded some token
    has_unpadded_rows: bool = False  # some row continues after its end token
    computes_in_float32: bool = False  # set under `traces_dtypes`
