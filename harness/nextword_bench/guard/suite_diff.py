"""The differences between the base's suite and the new one: renamed cases, removed cases and limits."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

from nextword_bench.config.case import Case
from nextword_bench.config.metrics import REGRESSION_RULES
from nextword_bench.config.thresholds import RegressionLimits
from nextword_bench.decoders.specs import is_custom_decoder


@dataclass(frozen=True)
class SuiteCases:
    """The cases of one revision's suite. The mappings are by case id."""

    cases: Mapping[str, Case]
    limits: Mapping[str, RegressionLimits]
    time_threshold: float

    def get_limits(self, case_id: str) -> RegressionLimits:
        """Return the case's limits, with an explicit threshold for every guarded metric."""
        limits = self.limits.get(case_id, RegressionLimits())
        return RegressionLimits.model_construct(
            thresholds={
                metric: limits.get_threshold(metric, self.time_threshold) for metric in REGRESSION_RULES
            },
            at_least=limits.at_least,
            at_most=limits.at_most,
        )


@dataclass(frozen=True)
class SuiteDiff:
    """Two suites, whose cases are matched by their identity. A `case_id` is that of a new case."""

    base: SuiteCases
    new: SuiteCases

    @cached_property
    def base_ids(self) -> dict[str, str]:
        """The id of the base's case, by the id of every new case that has one."""
        base_ids = {case_id: case_id for case_id in self.new.cases if case_id in self.base.cases}
        for compute_key in _MATCHING_KEYS:
            base_groups = _group_case_ids(self.base.cases, set(base_ids.values()), compute_key)
            for key, new_ids in _group_case_ids(self.new.cases, set(base_ids), compute_key).items():
                is_unambiguous = len(new_ids) == len(base_groups[key]) == 1
                if is_unambiguous and _can_match(
                    self.base.cases[base_groups[key][0]], self.new.cases[new_ids[0]]
                ):
                    base_ids[new_ids[0]] = base_groups[key][0]
        return base_ids

    def list_cases(self) -> list[Case]:
        """Return the base's cases, then the new ones."""
        return [*self.base.cases.values(), *self.new.cases.values()]

    def list_removed_ids(self) -> list[str]:
        matched_ids = set(self.base_ids.values())
        return [case_id for case_id in self.base.cases if case_id not in matched_ids]

    def get_base_decoder(self, case_id: str) -> str:
        """Return the decoder that the base runs for the case, which differs after a rename."""
        base_id = self.base_ids.get(case_id)
        return (self.new.cases[case_id] if base_id is None else self.base.cases[base_id]).decoder

    def get_limits(self, case_id: str) -> RegressionLimits:
        """Return the new suite's budgets, and the stricter of the two suites' thresholds for every metric."""
        limits = self.new.get_limits(case_id)
        if case_id in self.base_ids:
            for metric, base_threshold in self.base.get_limits(self.base_ids[case_id]).thresholds.items():
                limits.thresholds[metric] = min(base_threshold, limits.thresholds[metric])
        return limits

    def has_same_settings(self, case_id: str) -> bool:
        """Return whether the base has the case, with the same decoder and the same absolute budgets.

        The thresholds may differ: a case whose code is unchanged has no change to compare with them.
        """
        if self.base.cases.get(case_id) != self.new.cases[case_id]:
            return False
        base, new = self.base.get_limits(case_id), self.new.get_limits(case_id)
        return (base.at_least, base.at_most) == (new.at_least, new.at_most)

    def list_notes(self) -> list[str]:
        """Describe every rename and every changed limit, once for all the cases that it applies to."""
        return format_case_notes(
            (case_id, change)
            for case_id, base_id in self.base_ids.items()
            for change in self._describe_changes(base_id, case_id)
        )

    def _describe_changes(self, base_id: str, case_id: str) -> Iterator[str]:
        base_case, new_case = self.base.cases[base_id], self.new.cases[case_id]
        if base_case.decoder != new_case.decoder:
            yield f"the decoder was {base_case.decoder} and is now {new_case.decoder}"
        if base_case.name != new_case.name:
            yield f"the name was {base_case.name or 'unset'} and is now {new_case.name or 'unset'}"

        base, new = self.base.get_limits(base_id), self.new.get_limits(case_id)
        metrics_by_change = defaultdict[tuple[float, float], list[str]](list)
        for metric, threshold in new.thresholds.items():
            if threshold != base.thresholds[metric]:
                metrics_by_change[base.thresholds[metric], threshold].append(metric)
        for (base_threshold, threshold), metrics in metrics_by_change.items():
            yield (
                f"the threshold of {', '.join(metrics)} was {100 * base_threshold:g}% "
                f"and is now {100 * threshold:g}%; the stricter one applies"
            )
        budget_pairs = ("at least", base.at_least, new.at_least), ("at most", base.at_most, new.at_most)
        for bound, base_budgets, budgets in budget_pairs:
            for metric, base_budget in base_budgets.items():
                if budgets.get(metric) != base_budget:
                    current = f"{budgets[metric]:g}" if metric in budgets else "unset"
                    yield f"the budget {metric} {bound} {base_budget:g} is now {current}"


def format_case_notes(notes: Iterable[tuple[str, str]]) -> list[str]:
    """Format pairs of a case id and a note, so that a note that several cases share appears once."""
    case_ids_by_note = defaultdict[str, list[str]](list)
    for case_id, note in notes:
        case_ids_by_note[note].append(case_id)
    return [
        f"{first_id}{f' and {len(other_ids)} more' if other_ids else ''}: {note}"
        for note, (first_id, *other_ids) in case_ids_by_note.items()
    ]


def _compute_settings_key(case: Case) -> str:
    """Return the id of `case` without its decoder and its name."""
    return case.model_copy(update={"decoder": "", "name": None}).id


def _can_match(base: Case, new: Case) -> bool:
    """Return whether either the name alone or the path of a custom decoder alone has changed."""
    if base.decoder == new.decoder:
        return True
    return is_custom_decoder(base.decoder) and is_custom_decoder(new.decoder) and not (base.name and new.name)


def _group_case_ids(
    cases: Mapping[str, Case], excluded_ids: set[str], compute_key: Callable[[Case], Hashable]
) -> defaultdict[Hashable, list[str]]:
    groups = defaultdict[Hashable, list[str]](list)
    for case_id, case in cases.items():
        if case_id not in excluded_ids:
            groups[_compute_settings_key(case), compute_key(case)].append(case_id)
    return groups


# What two cases with different ids must share besides their settings, from the strongest evidence on.
_MATCHING_KEYS: tuple[Callable[[Case], Hashable], ...] = (
    lambda case: case.decoder,
    lambda case: case.decoder.rpartition(":")[2],  # the function or class, in a file that was moved
    lambda case: case.decoder.rpartition(":")[0],  # the file, in which the function or class was renamed
    lambda case: is_custom_decoder(case.decoder),
)
