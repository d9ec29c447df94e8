"""`guard --calibrate`: the simulation on synthetic noise, and the command on real workers."""

import re

import numpy as np
import pytest

from nextword_bench.cli.main import main
from nextword_bench.guard import calibration
from nextword_bench.guard.calibration import NoiseRecording, NoiseSample, simulate_guard, simulate_slowdowns
from nextword_bench.guard.output import print_calibration
from run_helpers import SMALL_SETTINGS, format_flags, get_custom_decoder
from synthetic_timings import simulate_trial


def create_recording(noise):
    trials = [simulate_trial(np.random.default_rng(seed), 4, noise=noise) for seed in range(12)]
    sample = NoiseSample({"latency_ms": 0.05}, {"latency_ms": trials}, {"latency_ms": [0.8]}, [2] * 12)
    return NoiseRecording([sample], budget_s=45)


def parse_table(output):
    """Return the cells of the printed rows: slowdown, runs, alarms, inconclusive, seconds."""
    return [line.split() for line in output.splitlines() if re.match(r" *\d+\.\d%", line)]


@pytest.fixture
def reduce_run_counts(monkeypatch):
    monkeypatch.setattr(calibration, "UNCHANGED_RUN_COUNT", 20)
    monkeypatch.setattr(calibration, "SLOWED_RUN_COUNT", 10)


def test_simulated_detection_depends_on_recorded_noise():
    assert simulate_guard(create_recording(0.02), 0, 200).alarm_count == 0
    assert simulate_guard(create_recording(0.02), 0.1, 100).alarm_count == 100
    assert simulate_guard(create_recording(0.5), 0.1, 100).inconclusive_count > 80


@pytest.mark.usefixtures("reduce_run_counts")
@pytest.mark.parametrize(
    ("noise", "slowdowns", "smallest_slowdown"),
    [
        (0.02, [0, 0.05, 0.075, 0.1], "7.5%"),
        (3, [0, *calibration.SLOWDOWNS], "over 100%"),
    ],
)
def test_summary_names_smallest_detectable_slowdown(capsys, noise, slowdowns, smallest_slowdown):
    recording = create_recording(noise)
    print_calibration(recording.trial_count, simulate_slowdowns(recording))
    output = capsys.readouterr().out
    assert [row[0] for row in parse_table(output)] == [f"{slowdown:.1%}" for slowdown in slowdowns]
    assert output.endswith(f" {smallest_slowdown}.\n")


@pytest.mark.slow
@pytest.mark.usefixtures("reduce_run_counts")
def test_calibrate_records_trials_and_writes_no_files(get_tiny_model, tmp_path, monkeypatch, capsys):
    """The rates depend on the machine's load, so only what does not is asserted."""
    monkeypatch.chdir(tmp_path)  # which is no git repository
    flags = format_flags(model=get_tiny_model(), budget=0, **SMALL_SETTINGS | {"new_tokens": 1})
    assert main(["guard", "--calibrate", *flags]) == 0
    output = capsys.readouterr().out
    assert "Recorded 4 trials" in output
    expected_rows = [["0.0%", "20"], ["5.0%", "10"], ["7.5%", "10"], ["10.0%", "10"]]
    assert [row[:2] for row in parse_table(output)[:4]] == expected_rows
    assert re.search(r"False alarms: \d+ in 20 runs", output)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_calibrate_reports_failing_decoder(get_tiny_model, capsys):
    flags = format_flags(model=get_tiny_model(), decoder=get_custom_decoder("raise_error"), **SMALL_SETTINGS)
    assert main(["guard", "--calibrate", *flags]) == 2
    assert re.search(r":raise_error/\S+ failed: ", capsys.readouterr().err)


def test_calibrate_rejects_base(capsys):
    assert main(["guard", "--calibrate", "--against", "HEAD"]) == 2
    assert "--calibrate" in capsys.readouterr().err
