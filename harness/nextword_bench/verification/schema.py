"""The results of verification. The aliases are the keys in `run.json`. This module does not import torch."""

from dataclasses import dataclass, replace
from typing import Annotated, Literal

from pydantic import Field

from nextword_bench.measurement.measurements import MeasurementSet

# The relation between an accepted output and the reference's output, from closest to furthest.
AgreementLevel = Literal["same", "near-tie", "distribution", "inexact", "unverified"]
# The tokens of timed calls, of untimed calls and of calls with synthetic scores, and the decoder's logits.
CheckName = Literal["timed", "untimed", "selection", "logits"]

MIN_LOSSY_AGREEMENT = 0.5  # a decoder that agrees on fewer tokens does not approximate the reference


@dataclass(frozen=True)
class Example:
    """An excerpt of one prompt and its output."""

    prompt: str
    output: str


@dataclass(frozen=True)
class Branch:
    """The text of one output from the point of divergence."""

    token: str  # the first token that differs
    continuation: Annotated[str, Field(alias="rest")]


@dataclass(frozen=True)
class Divergence:
    """The first position at which an output differs from the reference's."""

    sample: int | None  # None for an untimed call
    row: int
    position: int
    margin: float | None  # None if the margin is not finite
    prompt: str
    common_prefix: Annotated[str, Field(alias="shared")]
    actual: Annotated[Branch, Field(alias="ours")]
    # None under sampling, where the reference excludes the actual token but has no single expected one.
    expected: Annotated[Branch | None, Field(alias="theirs")]
    # False if the reference's output does not start with `common_prefix`, so that only its token is known.
    has_reference_continuation: Annotated[bool, Field(alias="whole")]
    prompt_index: int | None = None  # zero-based, in the user's file


@dataclass(frozen=True)
class Check:
    """One type of check that was made, and the number of tokens that it covered."""

    name: CheckName
    dtype: str
    token_count: int


@dataclass(frozen=True)
class VerificationResult:
    """The outcome of verifying one case."""

    agreement_level: AgreementLevel | None  # None for a mismatch
    note: str
    measurements: MeasurementSet
    examples: tuple[Example, ...] = ()
    divergence: Divergence | None = None
    checks: tuple[Check, ...] = ()
    has_unpadded_rows: bool = False  # True if the decoder generates tokens after a row's end token

    @property
    def status(self) -> Literal["ok", "mismatch", "unverified"]:
        if self.agreement_level is None:
            return "mismatch"
        return "unverified" if self.agreement_level == "unverified" else "ok"

    def add_notes(self, *notes: str) -> VerificationResult:
        """Return a copy whose note ends with the non-empty `notes`."""
        return replace(self, note="; ".join(filter(None, [self.note, *notes])))
