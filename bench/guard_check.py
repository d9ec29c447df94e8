"""Runs the guard on changes with a known effect, in temporary repositories, and checks its verdicts.

    python bench/guard_check.py [SCENARIO ...] [--runs N] [--log FILE]
    python bench/guard_check.py --summary FILE

guard_scenarios.py defines the scenarios. With --log, runs can be made one at a time: each appends a JSON
line to FILE, and keeps its output directory, with pairs.csv, in a directory beside FILE.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any

from guard_scenarios import (
    DECODER_FILE,
    HISTORY_COMMIT_COUNT,
    SCENARIOS,
    GuardScenario,
    HistoryScenario,
    SimulationScenario,
    Target,
    commit_change,
    commit_history,
    create_base_commit,
)
lazy from nextword_bench.guard.simulation import NoiseModel, simulate_runs

BENCH_DIRECTORY = Path(__file__).resolve().parent
COMMAND = [sys.executable, "-m", "nextword_bench"]
BACKGROUND_LOAD_SOURCE = """
import random, time
while True:
    end = time.monotonic() + random.uniform(0.2, 2)
    while time.monotonic() < end: pass
    time.sleep(random.uniform(0.2, 2))
"""
CALIBRATIONS = {"replay_quiet": False, "replay_busy": True}  # whether each has background load
PEER_RUN_COUNT = 15
PEER_THRESHOLDS = (0.05, 0.1, 0.2)


@dataclass(kw_only=True)
class RunRecord:
    """One line of the log."""

    scenario: str
    passed: bool = False
    exit_code: int | None = None  # None for a simulation
    verdict_counts: dict[str, int] = field(default_factory=dict)
    inconclusive_count: int = 0
    seconds: float = 0
    regressions: list[str] = field(default_factory=list)
    latency_ratio: float | None = None  # of the faulty case, to compare with the injected slowdown
    output_directory: str | None = None

    def count_verdicts(self, verdicts: Sequence[dict[str, Any]]) -> None:
        """Set the fields that summarize `verdicts`."""
        self.verdict_counts = dict(Counter(verdict["verdict"] for verdict in verdicts))
        self.inconclusive_count = self.verdict_counts.get("inconclusive", 0)


@contextmanager
def apply_background_load(is_enabled: bool) -> Iterator[None]:
    """If `is_enabled`, run a process that occupies one core for 0.2 to 2 s at a time."""
    if not is_enabled:
        yield
        return
    with subprocess.Popen([sys.executable, "-c", BACKGROUND_LOAD_SOURCE]) as process:
        try:
            yield
        finally:
            process.kill()


@contextmanager
def create_repository(suite: str) -> Iterator[Path]:
    """Provide a temporary repository with the correct decoder and the suite named `suite`."""
    with tempfile.TemporaryDirectory() as directory_name:
        create_base_commit(Path(directory_name), suite)
        yield Path(directory_name)


def run_command(name: str, arguments: Sequence[str], repository: Path, output_directory: Path) -> RunRecord:
    """Run nextword-bench in `repository`, and save its terminal output in `output_directory`."""
    start_s = time.perf_counter()
    process = subprocess.run(
        [*COMMAND, *arguments, "--out", str(output_directory)],
        cwd=repository,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    seconds = round(time.perf_counter() - start_s, 1)
    print(process.stdout, file=sys.stderr, flush=True)
    (output_directory / "terminal.txt").write_text(process.stdout)
    return RunRecord(scenario=name, exit_code=process.returncode, seconds=seconds)


def run_guard(name: str, scenario: GuardScenario, output_directory: Path) -> RunRecord:
    """Guard the commit of `scenario`. A guard that ends without verdicts has failed."""
    with create_repository(scenario.suite) as repository:
        commit_change(repository, scenario.change)
        arguments = ["guard", "suite.toml", "--against", "HEAD~1", *scenario.flags]
        with apply_background_load(scenario.has_background_load):
            record = run_command(name, arguments, repository, output_directory)
    verdicts_file = output_directory / "verdicts.json"
    if verdicts_file.exists():
        evaluate_verdicts(record, scenario, json.loads(verdicts_file.read_text())["verdicts"])
    return record


def evaluate_verdicts(record: RunRecord, scenario: GuardScenario, verdicts: Sequence[dict[str, Any]]) -> None:
    """Complete `record`. An alarm counts only for the faulty case and the expected metric."""
    record.count_verdicts(verdicts)
    regressions = [verdict for verdict in verdicts if verdict["verdict"] == "regressed"]
    record.regressions = [f"{verdict['case']}: {verdict['metric']}" for verdict in regressions]
    for verdict in filter(is_faulty_case, verdicts):
        if verdict["metric"] == "latency_ms":
            record.latency_ratio = verdict["ratio"]

    if scenario.expected_metric:
        is_detected = any(
            verdict["metric"] == scenario.expected_metric and scenario.expected_note in verdict["note"]
            for verdict in regressions
        )
        record.passed = record.exit_code == 1 and is_detected and all(map(is_faulty_case, regressions))
    else:
        unchanged_cases = {verdict["case"] for verdict in verdicts if verdict["verdict"] == "unchanged"}
        record.passed = record.exit_code == 0 and len(unchanged_cases) == scenario.unchanged_case_count


def is_faulty_case(verdict: dict[str, Any]) -> bool:
    return f"/{Path(DECODER_FILE).stem}" in verdict["case"]


def run_history(name: str, scenario: HistoryScenario, output_directory: Path) -> RunRecord:
    """Search a range with a step at a random commit. The search must name that commit and no other."""
    with create_repository("one_case") as repository:
        step_commit = commit_history(repository, scenario.change, random.randint(1, HISTORY_COMMIT_COUNT))
        arguments = ["history", f"HEAD~{HISTORY_COMMIT_COUNT}..HEAD", "suite.toml"]
        record = run_command(name, arguments, repository, output_directory)
    history_file = output_directory / "history.json"
    if not history_file.exists():
        return record
    history = json.loads(history_file.read_text())
    (case,) = history["cases"]
    record.count_verdicts([verdict for pair in case["comparisons"] for verdict in pair["verdicts"]])
    named_commits = set()
    for change in case["changes"]:
        commit, verdict = history["commits"][change["suspects"][-1]]["hash"], change["verdict"]
        named_commits.add((change["kind"], commit))
        if verdict["verdict"] == "regressed":
            record.regressions.append(f"{change['kind']} at {commit[:7]}: {verdict['metric']}")
            if verdict["metric"] == "latency_ms":
                record.latency_ratio = verdict["ratio"]
    is_detected = record.exit_code == 1 and record.latency_ratio is not None
    record.passed = is_detected and named_commits == {("step", step_commit)}
    return record


def run_simulation(name: str, scenario: SimulationScenario) -> RunRecord:
    start_s = time.perf_counter()
    noise = NoiseModel(process_sd=scenario.process_sd)
    unchanged = simulate_runs(noise, scenario.simulation_count)
    slowed = simulate_runs(noise, scenario.simulation_count, lambda *_: 1.1)
    print(
        f"Of {scenario.simulation_count:,} runs, an unchanged case was `improved` in "
        f"{unchanged.improved_count}, and one that is 10% slower was `ok` in {slowed.pass_count}.",
        file=sys.stderr,
    )
    alarm_count = unchanged.alarm_count
    return RunRecord(
        scenario=name,
        passed=alarm_count <= scenario.max_alarm_rate * scenario.simulation_count,
        verdict_counts={"regressed": alarm_count, "not_regressed": scenario.simulation_count - alarm_count},
        seconds=round(time.perf_counter() - start_s, 1),
    )


def run_scenario(name: str, log_file: Path) -> RunRecord:
    """Make one run of the scenario `name`, and append its record to `log_file`."""
    scenario = SCENARIOS[name]
    if isinstance(scenario, SimulationScenario):
        record = run_simulation(name, scenario)
    else:
        runs_directory = log_file.with_name(f"{log_file.stem}-runs")
        runs_directory.mkdir(exist_ok=True)
        prefix = time.strftime(f"{name}-%Y%m%d-%H%M%S-")
        output_directory = Path(tempfile.mkdtemp(prefix=prefix, dir=runs_directory))
        if isinstance(scenario, GuardScenario):
            record = run_guard(name, scenario, output_directory)
        else:
            record = run_history(name, scenario, output_directory)
        record.output_directory = os.path.relpath(output_directory, log_file.parent)
    line = json.dumps(asdict(record))
    with log_file.open("a") as file:
        print(line, file=file)
    print(line, flush=True)
    return record


def list_misses(target: Target, records: Sequence[RunRecord]) -> list[str]:
    """Return the parts of `target` that `records` miss. Too few runs are not a miss here."""
    if not records:
        return []
    scale = max(1, len(records) / target.run_count)
    seconds = [record.seconds for record in records]
    limits = [
        ("failed runs", sum(not record.passed for record in records), target.max_failure_count, scale),
        ("inconclusive runs", count_inconclusive_runs(records), target.max_inconclusive_count, scale),
        ("median s", statistics.median(seconds), target.max_median_s, 1),
        ("longest run s", max(seconds), target.max_run_s, 1),
    ]
    return [
        f"{label} {value:g} > {limit * factor:g}"
        for label, value, limit, factor in limits
        if limit is not None and value > limit * factor
    ]


def count_inconclusive_runs(records: Sequence[RunRecord]) -> int:
    return sum(record.inconclusive_count > 0 for record in records)


def describe_measurement(name: str, records: Sequence[RunRecord]) -> str:
    """Return the false alarms of a simulation, or else the median slowdown that the runs measured."""
    if isinstance(SCENARIOS[name], SimulationScenario):
        counts = sum((Counter(record.verdict_counts) for record in records), Counter())
        return f"{counts['regressed']} alarms in {counts.total():,}"
    ratios = [record.latency_ratio for record in records if record.latency_ratio is not None]
    return f"{statistics.median(ratios) - 1:+.1%}" if ratios else ""


def print_summary(records: Sequence[RunRecord], requires_all_runs: bool) -> bool:
    """Print a Markdown table with a row for each scenario, and return whether all targets are met."""
    print("| Scenario | Passed | With an `inconclusive` | Median time | Measured | Target |")
    print("|---|--:|--:|--:|--:|---|")
    are_targets_met = True
    for name, scenario in SCENARIOS.items():
        target = scenario.target
        runs = [record for record in records if record.scenario == name]
        if not runs and not (requires_all_runs and target.is_required):
            continue
        misses = list_misses(target, runs)
        is_incomplete = len(runs) < target.run_count
        outcome = f"incomplete: {len(runs)} of {target.run_count} runs" if is_incomplete else "met"
        are_targets_met &= not misses and not (is_incomplete and requires_all_runs and target.is_required)
        cells = [""] * 4
        if runs:
            cells = [
                f"{sum(run.passed for run in runs)} of {len(runs)}",
                str(count_inconclusive_runs(runs)),
                f"{statistics.median(run.seconds for run in runs):.0f} s",
                describe_measurement(name, runs),
            ]
        print(f"| {name} | {' | '.join(cells)} | {f'MISS: {", ".join(misses)}' if misses else outcome} |")
    return are_targets_met


def run_calibration(has_background_load: bool) -> None:
    with create_repository("four_cases") as repository, apply_background_load(has_background_load):
        subprocess.run([*COMMAND, "guard", "suite.toml", "--calibrate"], cwd=repository, check=True)


def measure_peer_alarms(run_count: int) -> None:
    """Print how often pytest-benchmark's medians on the four unchanged cases exceed the previous run's."""
    medians_by_run = []
    with tempfile.TemporaryDirectory() as directory:
        for run_index in range(run_count + 1):
            output_file = Path(directory, f"{run_index}.json")
            arguments = [BENCH_DIRECTORY / "guard_peer.py", f"--benchmark-json={output_file}"]
            with apply_background_load(run_index > run_count * 2 / 3):
                subprocess.run(
                    [sys.executable, "-m", "pytest", *arguments],
                    cwd=directory,
                    check=True,
                    capture_output=True,
                )
            benchmarks = json.loads(output_file.read_text())["benchmarks"]
            medians_by_run.append([benchmark["stats"]["median"] for benchmark in benchmarks])
    max_ratios = [
        max(current / previous for previous, current in zip(previous_run, current_run, strict=True))
        for previous_run, current_run in pairwise(medians_by_run)
    ]
    slowdowns = " ".join(f"{ratio - 1:+.0%}" for ratio in max_ratios)
    print(f"largest slowdown per run, the last third under background load: {slowdowns}")
    for threshold in PEER_THRESHOLDS:
        alarm_count = sum(ratio > 1 + threshold for ratio in max_ratios)
        print(f"pytest-benchmark at {threshold:.0%}: alarms in {alarm_count} of {run_count} runs")


def parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    names = [*SCENARIOS, *CALIBRATIONS, "peer"]
    parser.add_argument("scenarios", nargs="*", choices=names, metavar="SCENARIO", help="\n".join(names))
    parser.add_argument("--runs", type=int, metavar="N", help="per scenario (default: that of its target)")
    parser.add_argument("--log", type=Path, metavar="FILE", help="append a JSON line per run")
    parser.add_argument(
        "--summary", type=Path, metavar="FILE", help="print a log's table; exit 1 on a miss or too few runs"
    )
    args = parser.parse_args(argv)
    if args.runs is not None and args.runs < 1:
        parser.error(f"--runs must be at least 1, not {args.runs}")
    if args.summary and (args.scenarios or args.runs or args.log):
        parser.error("--summary runs nothing, so it takes no scenario, --runs or --log")
    if args.summary and not args.summary.is_file():
        parser.error(f"{args.summary} does not exist; write it with --log")
    return args


def main(argv: Sequence[str]) -> int:
    args = parse_arguments(argv)
    if args.summary:
        records = [RunRecord(**json.loads(line)) for line in args.summary.read_text().splitlines()]
        return 0 if print_summary(records, requires_all_runs=True) else 1

    records = []
    with tempfile.TemporaryDirectory() as directory:
        log_file = (args.log or Path(directory, "log.jsonl")).resolve()
        log_file.parent.mkdir(parents=True, exist_ok=True)
        for name in args.scenarios or SCENARIOS:
            if name in SCENARIOS:
                run_count = args.runs or SCENARIOS[name].target.run_count
                records += [run_scenario(name, log_file) for _ in range(run_count)]
            elif name in CALIBRATIONS:
                run_calibration(CALIBRATIONS[name])
            else:
                measure_peer_alarms(args.runs or PEER_RUN_COUNT)
    return 0 if not records or print_summary(records, requires_all_runs=False) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
