"""A decoder call under verification."""

from dataclasses import dataclass

from nextword_bench.generation.request import GenerationRequest
from nextword_bench.measurement.decoder_io import GenerateInput

Rows = list[list[int]]


@dataclass(eq=False)
class Trial:
    """The input and the output of one decoder call."""

    item: GenerateInput
    request: GenerationRequest  # has one row per returned sequence
    rows: Rows
    name: str  # identifies the input in a note, such as "sample 3", without quoting a prompt
    sample: int | None = None  # None for an untimed call
    reference: Rows | None = None  # the reference decoder's output, if it was run

    @property
    def token_count(self) -> int:
        return sum(map(len, self.rows))
