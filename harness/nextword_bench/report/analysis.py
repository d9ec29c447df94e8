"""Derivation of the findings of one result group: its problems, its notes and its highlights."""

from statistics import median

from nextword_bench.report.findings import (
    AccuracyFinding,
    CaseNote,
    CaseProblem,
    DivergenceFinding,
    Highlight,
    LatencyFinding,
    NoValidResult,
    SpeculationFinding,
    Speedup,
    SpeedupFinding,
    TranslationFinding,
)
from nextword_bench.report.grouping import group_by
from nextword_bench.report.result_group import CaseResult, ResultGroup


def collect_notes(group: ResultGroup) -> list[CaseNote]:
    """Return each distinct note of the cases once, the most severe status first."""
    notes = []
    for status in ("failed", "mismatch", "unverified", "skipped", "ok"):
        results = [result for result in _select_by_status(group, status) if result.record.note]
        for results_with_note in group_by(results, lambda result: result.record.note):
            notes.append(CaseNote(group, results_with_note))
    return notes


def find_problems(group: ResultGroup) -> list[CaseProblem]:
    """Return a finding for each series that has wrong output, failed, or could not be verified."""
    problems = []
    for status in ("mismatch", "failed", "unverified"):
        for results in group_by(_select_by_status(group, status), lambda result: result.label):
            series_case_count = sum(result.label == results[0].label for result in group.results)
            problems.append(CaseProblem(group, results, series_case_count))
    return problems


def find_highlights(group: ResultGroup) -> list[Highlight]:
    """Return the main results of `group`, with its headline first.

    The metrics of the cases determine which findings apply, so a new task needs no code here.
    """
    timed_results = group.filter_by_metrics("latency_ms").results
    if not timed_results:
        return [NoValidResult()]
    if divergences := _find_divergences(group):
        return [*divergences]
    speedups = _find_speedups(group)
    if group.filter_by_metrics("latency_ms", "top3").results:
        accuracy = _find_best_accuracy(group)
        return [accuracy, *speedups] if accuracy.next_best else [*speedups, accuracy]

    findings: list[TranslationFinding | SpeedupFinding | LatencyFinding] = [*speedups]
    if group.filter_by_metrics("bleu", "chrf").results:
        translation = _find_best_translation(group)
        findings.insert(0 if translation.alternative else len(findings), translation)
    if not findings:
        first_workload = group_by(timed_results, lambda result: result.case.workload_key)[0]
        fastest = min(first_workload, key=lambda result: (result.is_inexact, result["latency_ms"]))
        findings.append(LatencyFinding(group, fastest))

    highlights: list[Highlight] = [*findings]
    speculation = _find_speculation(group)
    if speculation:
        # It follows the first finding on the same decoder, or else the headline.
        decoders = [finding.result.case.decoder for finding in findings]
        decoder = speculation.result.case.decoder
        highlights.insert(decoders.index(decoder) + 1 if decoder in decoders else 1, speculation)
    return highlights


def select_translations(group: ResultGroup) -> ResultGroup:
    """Return the largest set of models and strategies that translated the same text, under one decoder."""

    def count_workloads(subgroup: ResultGroup) -> int:
        return len({result.case.workload_key for result in subgroup.results})

    subgroups = group.filter_by_metrics("bleu", "chrf").split_by_settings("model", "strategy")
    return select_best_decoder(max(subgroups, key=count_workloads))


def select_best_decoder(group: ResultGroup) -> ResultGroup:
    """Keep the results of one decoder: that with the most cases, then an exact one, then the fastest."""

    def rank_decoder(results: list[CaseResult]) -> tuple[int, bool, float]:
        is_exact = not any(result.is_inexact for result in results)
        return len(results), is_exact, -sum(result["latency_ms"] for result in results)

    results_by_decoder = group_by(group.results, lambda result: result.decoder_label)
    return group.with_results(max(results_by_decoder, key=rank_decoder))


def _select_by_status(group: ResultGroup, status: str) -> list[CaseResult]:
    return [result for result in group.results if result.record.status == status]


def _find_speedups(group: ResultGroup) -> list[SpeedupFinding]:
    """Return a finding for each pair of decoders that was compared, the fastest correct one first."""
    speedups = [speedup for result in group.results for speedup in _list_speedups(result)]
    findings = []
    for pair_speedups in group_by(
        speedups, lambda speedup: (speedup.result.case.decoder, speedup.baseline.case.decoder)
    ):
        # Of the parameter sets on the first workload, the fastest exact one leads the finding.
        first_workload = group_by(pair_speedups, lambda speedup: speedup.result.case.workload_key)[0]
        best = max(first_workload, key=lambda speedup: (not speedup.result.is_inexact, speedup.ratio.value))
        pair_speedups.sort(key=lambda speedup: speedup is not best)
        decoder = best.result.case.decoder
        statuses = [result.record.status for result in group.results if result.case.decoder == decoder]
        findings.append(
            SpeedupFinding(
                group,
                pair_speedups,
                mismatch_count=statuses.count("mismatch"),
                inexact_count=sum(speedup.result.is_inexact for speedup in pair_speedups[1:]),
                unverified_count=statuses.count("unverified"),
            )
        )
    return sorted(findings, key=_rank_speedup_finding)


def _rank_speedup_finding(finding: SpeedupFinding) -> tuple[bool, bool, bool, float]:
    """Return a sort key that prefers output that is always correct, then the run's baseline, then speed."""
    return (
        finding.mismatch_count > 0,
        any(speedup.result.is_inexact for speedup in finding.series),
        finding.speedups[0].baseline.case.decoder != finding.result.baseline,
        -median(speedup.ratio.value for speedup in finding.series),
    )


def _list_speedups(result: CaseResult) -> list[Speedup]:
    """Return the speed-ups of `result` over its baseline and over the decoders in its `extra_speedups`."""
    metric_by_baseline = {result.baseline: "speedup"}
    for metric, decoder in result.decoder_spec.extra_speedups.items():
        metric_by_baseline.setdefault(decoder, metric)
    speedups = []
    for decoder, metric in metric_by_baseline.items():
        if decoder != result.case.decoder and result.has_metrics(metric):
            baseline = result.find_counterpart(decoder)
            if baseline:
                speedups.append(Speedup(result, baseline, result.metrics[metric]))
    return speedups


def _find_speculation(group: ResultGroup) -> SpeculationFinding | None:
    results = [
        result for result in group.filter_by_metrics().results if result.decoder_spec.trades_memory_for_speed
    ]
    if not results:
        return None
    result = max(results, key=lambda result: result.has_metrics("draft_acceptance"))
    if result.has_metrics("draft_acceptance") or result.has_metrics("extra_memory_mb"):
        return SpeculationFinding(group, result)
    return None


def _find_divergences(group: ResultGroup) -> list[DivergenceFinding]:
    """Return a finding for each series at its longest context. Lossy ones come first, the closest first."""
    findings = []
    scored_results = group.filter_by_metrics("top1_agreement").results
    for results in group_by(
        scored_results, lambda result: (result.label, result.case.model, result.case.dtype)
    ):
        result = max(results, key=lambda result: result.case.prompt_tokens or 0)
        baseline = None if result.is_baseline else result.find_counterpart(result.baseline)
        findings.append(DivergenceFinding(group, result, baseline))
    return sorted(
        findings,
        key=lambda finding: (
            not finding.result.is_inexact,
            not finding.baseline,
            finding.result["kl_divergence"],
        ),
    )


def _find_best_translation(group: ResultGroup) -> TranslationFinding:
    candidates = select_translations(group)
    best = max(candidates.results, key=lambda result: (result["bleu"], -result["latency_ms"]))
    fastest = min(candidates.results, key=lambda result: result["latency_ms"])
    others = [result for result in candidates.results if result is not best]
    alternative = max(others, key=lambda result: (result is fastest, result["bleu"]), default=None)
    return TranslationFinding(
        group,
        candidates,
        best,
        alternative,
        is_alternative_fastest=alternative is fastest,
        is_significant=alternative is not None and best.is_significantly_above([alternative], "bleu"),
    )


def _find_best_accuracy(group: ResultGroup) -> AccuracyFinding:
    """Rank the cases of the first comparison group by top-3 accuracy."""
    scored_results = group.filter_by_metrics("latency_ms", "top3").results
    ranking = group_by(scored_results, lambda result: result.case.comparison_group)[0]
    ranking.sort(key=lambda result: (-result["top3"], result["latency_ms"]))
    best = ranking[0]
    next_best = next((result for result in ranking if result.case.model != best.case.model), None)
    return AccuracyFinding(
        group,
        best,
        next_best,
        difference=best.compute_paired_difference(next_best, "top3") if next_best else None,
        is_significant=next_best is not None and best.is_significantly_above([next_best], "top3"),
        fastest=min(ranking, key=lambda result: result["latency_ms"]),
    )
