"""Tests of the sentences that summarize a profile."""

from nextword_bench.profiling import charts, summary
from nextword_bench.profiling.schema import CaseProfile, Cost, MemoryProfile, PhaseBreakdown, Profile
from nextword_bench.report.findings import Severity
from synthetic_runs import make_run


def make_profile():
    cases = [
        CaseProfile(
            record=record,
            breakdown=PhaseBreakdown(
                phases_ms={"prefill": 0.1 * latency_ms, "forward": 0.9 * latency_ms},
                latency_ms=latency_ms,
                latency_samples_ms=[latency_ms] * 6,
            ),
            memory=MemoryProfile(model_mb=model_mb, peak_mb=peak_mb, timeline=[], functions=[]),
        )
        for record, (latency_ms, model_mb, peak_mb) in zip(
            make_run(decoder=["hf", "fast"]).cases, [(400, 360, 10), (100, 480, 2)], strict=True
        )
    ]
    return Profile(command="", environment={}, cases=cases)


def test_summary_compares_total_memory():
    profile = make_profile()
    labeled_cases = summary.label_profiles(profile)
    assert [line.text for line in summary.list_status_lines(profile, labeled_cases)] == [
        "fast takes less time than hf, and needs 112 MB more memory",
        "hf takes 400 ms a call and 370 MB",
        "fast takes 100 ms a call and 482 MB",
    ]
    assert summary.summarize_case(labeled_cases[1]).startswith("fast takes 100 ms a call and 482 MB")


def test_status_leads_with_failed_cases():
    profile = make_profile()
    profile.cases[1] = CaseProfile(record=profile.cases[1].record)
    profile.cases[1].record.record_failure(RuntimeError("out of memory"))
    assert summary.list_status_lines(profile, summary.label_profiles(profile)) == [
        (Severity.ERROR, "1 case failed"),
        (Severity.INFO, "hf takes 400 ms a call and 370 MB; forward is 90% of its time"),
    ]


def test_status_shows_failed_phase_check():
    profile = make_profile()
    profile.cases[1].breakdown.phases_ms["forward"] = 200
    *_, line = summary.list_status_lines(profile, summary.label_profiles(profile))
    assert line == (Severity.WARNING, "The phases do not add up to the latency in 1 case")


def test_charts_of_time_state_largest_phase_and_function(monkeypatch):
    profile = make_profile()
    for case in profile.cases:
        case.costs["function"] = {"attend (a.py)": Cost(self_ms=3), "sample (a.py)": Cost(self_ms=1)}
    for renderer in ("render_chart", "render_bar_chart"):
        monkeypatch.setattr(charts, renderer, lambda name, title, *_: title)
    assert list(charts.build_charts(summary.label_profiles(profile)))[:2] == [
        "The largest phase is forward, with 90% of the time",
        "hf spends 75% of its time in attend",
    ]
