"""The result of one check on a group of trials."""

from dataclasses import dataclass, field

from nextword_bench.verification.trial import Trial


@dataclass(frozen=True)
class Difference:
    """A token, or its logits, that is not the reference's."""

    trial: Trial
    row: int
    position: int
    margin: float  # in logits; for a check of logits, the KL divergence
    token_count: int = 1  # a beam result differs from `position` to its end
    expected_token: int | None = None  # None if the reference has no single choice


@dataclass
class Outcome:
    """The differences that one check found, and its statistical results."""

    token_count: int
    errors: list[Difference] = field(default_factory=list)  # in the order of trial, row and position
    near_ties: list[Difference] = field(default_factory=list)
    failure: str = ""  # the cause, if it is more than one wrong token
    distribution_distance: float = 0  # from the reference's distribution, if chance does not explain it
    is_statistical: bool = False  # whether a sampler was tested in distribution, not token by token
    is_conclusive: bool = True  # False if the output differs, and the check cannot tell whether it may
    detectable_temperature_error: float | None = None  # as a fraction, for a statistical test that passed

    @property
    def has_passed(self) -> bool:
        return not (self.errors or self.failure)

    @property
    def error_count(self) -> int:
        return sum(difference.token_count for difference in self.errors)


def classify_differences(token_count: int, differences: list[Difference], tolerance: float) -> Outcome:
    """Return an outcome in which each difference within `tolerance` is a near-tie, and any other an error."""
    outcome = Outcome(token_count)
    for difference in differences:  # a NaN margin is an error
        (outcome.near_ties if difference.margin <= tolerance else outcome.errors).append(difference)
    return outcome
