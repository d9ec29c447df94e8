"""Exports for other tools: verdicts as CSV and JUnit XML, and runs as pytest-benchmark JSON."""

import json
import re
from collections.abc import Sequence
from typing import Any
from xml.etree import ElementTree

import numpy as np

from nextword_bench.results.aggregation import MeasurementsByCase
from nextword_bench.results.csv_format import format_csv
from nextword_bench.results.schema import CaseRecord, Run
from nextword_bench.results.verdicts import Comparison, Verdict

_VERDICT_COLUMNS = ("case", "metric", "base", "new", "ratio", "low", "high", "verdict")
_INVALID_XML_CHARACTERS = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def export_verdicts_csv(verdicts: Sequence[Verdict]) -> bytes:
    """Return the contents of `verdicts.csv`."""
    rows = [[getattr(verdict, column) for column in _VERDICT_COLUMNS] for verdict in verdicts]
    return format_csv([_VERDICT_COLUMNS, *rows])


def export_junit(comparison: Comparison, messages: Sequence[str]) -> bytes:
    """Return JUnit XML with one test per verdict, and the corresponding item of `messages` as its message.

    A verdict that is neither a failure, `ok` nor `improved` is a skipped test.
    """
    tests = [
        (verdict.case, verdict.metric, message, _get_junit_outcome(verdict, comparison.strict))
        for verdict, message in zip(comparison.verdicts, messages, strict=True)
    ]
    if not comparison.has_checked_case:
        tests.append(("nextword-bench", "compared", "nothing was compared", "failure"))
    outcomes = [outcome for *_, outcome in tests]
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(
        root,
        "testsuite",
        tests=str(len(tests)),
        failures=str(outcomes.count("failure")),
        skipped=str(outcomes.count("skipped")),
        name="nextword-bench",
    )
    for case_id, metric, message, outcome in tests:
        class_name = _INVALID_XML_CHARACTERS.sub("?", case_id)
        test = ElementTree.SubElement(suite, "testcase", classname=class_name, name=metric)
        if outcome:
            ElementTree.SubElement(test, outcome, message=_INVALID_XML_CHARACTERS.sub("?", message))
    return bytes(ElementTree.tostring(root, encoding="utf-8", xml_declaration=True))


def export_pytest_benchmark(run: Run, samples: MeasurementsByCase) -> bytes:
    """Return pytest-benchmark JSON with one benchmark per passed case, and one round per timed call."""
    report = {
        "machine_info": {
            "cpu": {"brand_raw": run.machine["cpu"], "count": run.machine["cores"]},
            "system": run.machine["system"],
            "python_version": run.versions["python"],
        },
        "commit_info": {"id": run.git_commit or "unversioned", "dirty": bool(run.git_dirty)},
        "benchmarks": [_build_benchmark(record, samples) for record in run.cases if record.status == "ok"],
        "datetime": run.started.isoformat(),
        "version": "5.0.0",
    }
    return json.dumps(report, indent=1).encode()


def _get_junit_outcome(verdict: Verdict, strict: bool) -> str:
    """Return the name of the test's child element, or an empty string for a passed test."""
    if verdict.is_failure(strict):
        return "failure"
    return "" if verdict.verdict in ("ok", "improved") else "skipped"


def _build_benchmark(record: CaseRecord, samples: MeasurementsByCase) -> dict[str, Any]:
    latencies_s = [
        measurement.value / 1e3
        for measurement in samples[record.group_index, record.id]
        if measurement.metric == "latency_ms"
    ]
    return {
        "group": record.case.comparison_group.id,
        "name": record.id,
        "fullname": record.id,
        "params": record.case.model_dump(mode="json"),
        "param": None,
        "extra_info": {"data": record.data},
        "options": {"timer": "perf_counter", "warmup": True},
        "stats": _compute_benchmark_stats(latencies_s),
    }


def _compute_benchmark_stats(latencies_s: list[float]) -> dict[str, Any]:
    data = np.array(latencies_s)
    q1, median, q3 = np.quantile(data, [0.25, 0.5, 0.75], method="hazen")  # pytest-benchmark's definition
    iqr = q3 - q1
    stddev = data.std(ddof=1) if len(data) > 1 else 0.0
    inliers = data[(data >= q1 - 1.5 * iqr) & (data <= q3 + 1.5 * iqr)]
    stddev_outlier_count = int((abs(data - data.mean()) > stddev).sum())
    iqr_outlier_count = len(data) - len(inliers)
    return {
        "min": data.min(),
        "max": data.max(),
        "mean": data.mean(),
        "stddev": stddev,
        "median": median,
        "q1": q1,
        "q3": q3,
        "iqr": iqr,
        "ld15iqr": inliers.min(),
        "hd15iqr": inliers.max(),
        "stddev_outliers": stddev_outlier_count,
        "iqr_outliers": iqr_outlier_count,
        "outliers": f"{stddev_outlier_count};{iqr_outlier_count}",
        "rounds": len(data),
        "iterations": 1,
        "total": data.sum(),
        "ops": 1 / data.mean(),
        "data": latencies_s,
    }
