"""Collects the outcomes of a case's checks, and combines them into its verification result."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from nextword_bench.config.case import Case
from nextword_bench.decoders.specs import is_custom_decoder
from nextword_bench.measurement.measurements import MeasurementSet
from nextword_bench.models.protocol import Tokenizer
from nextword_bench.verification import excerpts
from nextword_bench.verification.outcome import Difference, Outcome
from nextword_bench.verification.schema import (
    MIN_LOSSY_AGREEMENT,
    AgreementLevel,
    Check,
    CheckName,
    Divergence,
    VerificationResult,
)
from nextword_bench.verification.trial import Rows, Trial

_MAX_LOSSY_MARGIN = 2  # in logits; quantization does not choose a token 7 times less probable than the best


@dataclass(frozen=True)
class _CheckResult:
    name: CheckName
    dtype: str
    outcome: Outcome


@dataclass
class VerificationLog:
    """The outcomes of one case's checks, in order. The first is that of the timed outputs."""

    case: Case
    tokenizer: Tokenizer
    run_reference: Callable[[Trial, str], Rows]  # called with a dtype
    skipped: dict[str, str] = field(default_factory=dict)  # the reason, by what was not checked
    has_unpadded_rows: bool = False
    _results: list[_CheckResult] = field(default_factory=list)

    def add_outcome(self, name: CheckName, dtype: str, outcome: Outcome) -> None:
        self._results.append(_CheckResult(name, dtype, outcome))

    @property
    def is_mismatch(self) -> bool:
        """Whether verification can stop early. The agreement of a lossy decoder needs all of its tokens."""
        return self.case.min_agreement == 1 and not all(result.outcome.has_passed for result in self._results)

    def count_tokens(self, dtype: str | None = None) -> int:
        """Count the checked tokens. A token whose logits were checked too counts once."""
        return sum(outcome.token_count for outcome in self._get_outcomes(dtype, with_logits=False))

    def is_conclusive(self, dtype: str) -> bool:
        return all(outcome.is_conclusive for outcome in self._get_outcomes(dtype))

    def build_result(self, unverified_reason: str = "") -> VerificationResult:
        """Combine the outcomes. `unverified_reason` is why they do not suffice to verify the decoder."""
        failures = [result for result in self._results if not result.outcome.has_passed]
        token_count = self.count_tokens()
        # A wrong token often has wrong logits too.
        error_count = max(
            sum(result.outcome.error_count for result in failures if (result.name == "logits") == is_logits)
            for is_logits in (False, True)
        )
        overlap = 1 - max(outcome.distribution_distance for outcome in self._get_outcomes())
        agreement = min(1 - error_count / token_count, overlap)
        measurements = MeasurementSet()
        notes = self._describe_failure(failures[0]) if failures else []
        agreement_level: AgreementLevel | None
        if agreement < self.case.min_agreement - 1e-12:
            agreement_level = None
            if self._may_be_lossy(failures):
                notes.append("if it is lossy on purpose, set --min-agreement")
        elif unverified_reason:
            agreement_level, notes = "unverified", [unverified_reason, *notes]
        elif failures:
            agreement_level, notes[0] = "inexact", f"inexact: {notes[0]}"
        else:
            agreement_level = self._get_agreement_level()
        if agreement_level != "unverified":
            measurements.add("tokens_checked", token_count)
            measurements.add("tokens_agreed", token_count - error_count)
            if overlap < 1:
                measurements.add("distribution_overlap", overlap)
        notes += self._describe_passes(agreement_level)
        notes += [f"{name} was not checked: {reason}" for name, reason in self.skipped.items()]
        token_failure = next(
            (result for result in failures if result.name != "logits" and result.outcome.errors), None
        )
        return VerificationResult(
            agreement_level,
            "; ".join(notes),
            measurements,
            divergence=self._build_divergence(token_failure) if token_failure else None,
            checks=self._build_checks(),
            has_unpadded_rows=self.has_unpadded_rows,
        )

    def _get_outcomes(self, dtype: str | None = None, with_logits: bool = True) -> list[Outcome]:
        return [
            result.outcome
            for result in self._results
            if dtype in (None, result.dtype) and (with_logits or result.name != "logits")
        ]

    def _get_agreement_level(self) -> AgreementLevel:
        if any(outcome.is_statistical for outcome in self._get_outcomes()):
            return "distribution"
        return "near-tie" if self._results[0].outcome.near_ties else "same"

    def _build_checks(self) -> tuple[Check, ...]:
        counts = Counter[tuple[CheckName, str]]()
        for result in self._results:
            counts[result.name, result.dtype] += result.outcome.token_count
        return tuple(Check(name, dtype, count) for (name, dtype), count in counts.items() if count)

    def _may_be_lossy(self, failures: list[_CheckResult]) -> bool:
        """Return whether the errors are as few and as small as those of quantization."""
        if not is_custom_decoder(self.case.decoder) or self.case.min_agreement < 1:
            return False
        return all(
            result.name != "selection"
            and result.outcome.errors
            and not result.outcome.distribution_distance
            and all(error.margin <= _MAX_LOSSY_MARGIN for error in result.outcome.errors)
            and (
                result.name == "logits"
                or 1 - result.outcome.error_count / result.outcome.token_count >= MIN_LOSSY_AGREEMENT
            )
            for result in failures
        )

    def _describe_failure(self, result: _CheckResult) -> list[str]:
        notes = [result.outcome.failure] if result.outcome.failure else []
        if result.outcome.errors:
            location = self._describe_difference(result.outcome.errors[0], has_margin=result.name != "logits")
            notes.append(f"first differs at {location}")
        if result.dtype != self.case.dtype:
            notes[0] = f"in {result.dtype}, {notes[0]}"
        return notes

    def _describe_passes(self, agreement_level: AgreementLevel | None) -> list[str]:
        notes = []
        timed_outcome = self._results[0].outcome
        ties = timed_outcome.near_ties
        if ties and agreement_level in ("near-tie", "inexact"):
            location = self._describe_difference(ties[0], has_margin=timed_outcome.is_conclusive)
            notes.append(f"{len(ties)} near-tie{'s' * (len(ties) > 1)}, first at {location}")
        if agreement_level == "distribution":
            errors = [outcome.detectable_temperature_error for outcome in self._get_outcomes()]
            smallest = min(filter(None, errors), default=None)
            power = f"enough to detect a temperature {smallest:.0%} too low" if smallest else ""
            notes.append(f"{self.count_tokens():,} draws fit, {power or 'but a wrong temperature might too'}")
        if self.has_unpadded_rows:
            notes.append("finished rows are not padded: it generates tokens after the end token")
        return notes

    def _describe_difference(self, difference: Difference, has_margin: bool = True) -> str:
        trial = difference.trial
        prompt_index = self._get_prompt_index(difference)
        details = [] if prompt_index is None else [f"prompt {prompt_index}"]
        if has_margin and not self.case.has_private_text:  # the note is stored
            details.append(repr(self.tokenizer.decode([trial.rows[difference.row][difference.position]])))
        if has_margin:
            details.append(f"margin {difference.margin:.2g}")
        location = f"new token {difference.position} of {trial.name}, row {difference.row}"
        return f"{location} ({', '.join(details)})" if details else location

    def _build_divergence(self, result: _CheckResult) -> Divergence | None:
        if result.name == "selection":  # text from synthetic scores is meaningless
            return None
        error = result.outcome.errors[0]
        trial, row, position = error.trial, error.row, error.position
        prefix, actual = trial.rows[row][:position], trial.rows[row][position:]
        expected = [] if error.expected_token is None else [error.expected_token]
        reference_row = (trial.reference or self.run_reference(trial, result.dtype))[row] if expected else []
        has_reference_continuation = bool(expected) and reference_row[: position + 1] == prefix + expected
        if has_reference_continuation:
            expected = reference_row[position:]
        prompt, common_prefix, branches = excerpts.decode_branches(
            self.tokenizer, trial.request, row, prefix, actual, expected
        )
        return Divergence(
            sample=trial.sample,
            row=row,
            position=position,
            margin=error.margin if math.isfinite(error.margin) else None,
            prompt=prompt,
            common_prefix=common_prefix,
            actual=branches[0],
            expected=branches[1] if expected else None,
            has_reference_continuation=has_reference_continuation,
            prompt_index=self._get_prompt_index(error),
        )

    def _get_prompt_index(self, difference: Difference) -> int | None:
        """Return the index of the row's prompt in the user's file, if it came from there."""
        trial = difference.trial
        indices = trial.item.prompt_indices if self.case.prompts or self.case.text else ()
        return indices[difference.row // trial.request.strategy.num_return_sequences] if indices else None
