"""Checks of `param`, `draft_model` and recorded metrics against the decoders that receive them."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from nextword_bench.config.case import Case
from nextword_bench.config.metrics import REGRESSION_RULES, is_recorded_metric
from nextword_bench.config.parameters import DRAFT_MODEL_ARGUMENT, RECORD_METRIC_ARGUMENT, parse_parameters
from nextword_bench.config.strategy import Strategy
from nextword_bench.config.suite import Grid, Suite
from nextword_bench.errors import UsageError, make_unknown_name_error
from nextword_bench.models.names import is_local_model
lazy from nextword_bench.models import loader
lazy from nextword_bench.verification.reference_worker import ReferenceWorker


class DraftModelInfo(NamedTuple):
    revision: str
    size_bytes: int


def list_supplied_arguments(cases: Iterable[Case]) -> dict[str, set[str]]:
    """Return, by decoder, the arguments from `param` and `draft_model` that all of its cases have."""
    names_by_decoder: dict[str, set[str]] = {}
    for case in cases:
        names = {*case.decoder_parameters, *([DRAFT_MODEL_ARGUMENT] if case.draft_model else [])}
        names_by_decoder[case.decoder] = names_by_decoder.get(case.decoder, names) & names
    return names_by_decoder


def check_decoder_settings(suite: Suite) -> None:
    """Raise UsageError for a keyword, a draft model or a recorded metric that no decoder of `suite` uses."""
    grids_by_keyword: dict[str, list[Grid]] = {}
    for grid in suite.cases:
        for keyword in _list_keywords(grid):
            grids_by_keyword.setdefault(keyword, []).append(grid)
    for keyword, grids in sorted(grids_by_keyword.items()):
        names = _collect_argument_names(suite, grids)
        if names is not None and keyword not in names - {DRAFT_MODEL_ARGUMENT, RECORD_METRIC_ARGUMENT}:
            raise _make_unknown_keyword_error(keyword, names)

    draft_grids = [grid for grid in suite.cases if grid.draft_model]
    names = _collect_argument_names(suite, draft_grids)
    if draft_grids and names is not None and DRAFT_MODEL_ARGUMENT not in names:
        advice = "add hf-assisted or a decoder with that parameter"
        if all(grid.model and all(map(is_local_model, grid.model)) for grid in draft_grids):
            advice = "add a custom decoder with that parameter (hf-assisted runs only Hugging Face models)"
        raise UsageError(f"no decoder takes draft_model; remove it, or {advice}")

    for grid in suite.cases:
        names = _collect_argument_names(suite, [grid])
        for metric in filter(is_recorded_metric, [*grid.at_least, *grid.at_most]):
            if names is not None and RECORD_METRIC_ARGUMENT not in names:
                raise make_unknown_name_error("guarded metric", metric, REGRESSION_RULES)


def inspect_draft_model(reference: ReferenceWorker, case: Case) -> DraftModelInfo:
    """Load the draft model of `case` in the reference worker."""
    assert case.draft_model is not None
    info = loader.load_model(case.draft_model, case.device, case.dtype).info
    return DraftModelInfo(info.revision, info.size_bytes)


def _list_keywords(grid: Grid) -> set[str]:
    return {keyword for text in grid.param or () for keyword in parse_parameters(text)}


def _collect_argument_names(suite: Suite, grids: Sequence[Grid]) -> set[str] | None:
    """Return the optional arguments of all decoders in `grids`, or None if one could not be imported."""
    names: set[str] = set()
    for decoder in (decoder for grid in grids for decoder in grid.decoder):
        decoder_names = suite.get_argument_names(decoder)
        if decoder_names is None:
            return None
        names.update(decoder_names)
    return names


def _make_unknown_keyword_error(keyword: str, argument_names: set[str]) -> UsageError:
    if keyword in Strategy.model_fields:
        return UsageError(f"param {keyword} is a strategy keyword; give it to --strategy")
    if keyword == DRAFT_MODEL_ARGUMENT:
        return UsageError(f"param {keyword} has its own flag; use --draft-model")
    valid_keywords = sorted(argument_names - {DRAFT_MODEL_ARGUMENT, RECORD_METRIC_ARGUMENT})
    if not valid_keywords:
        return UsageError(
            f"no decoder takes the param {keyword!r}; remove it, or add it to a decoder's signature"
        )
    return make_unknown_name_error("param", keyword, valid_keywords)
