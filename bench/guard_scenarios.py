"""The scenarios of guard_check.py: changes with a known effect, and the repositories that contain them."""

import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

lazy from nextword_bench.data.default_corpus import read_split

DECODER_DIRECTORY = Path(__file__).resolve().parent / "decoders"
DECODER_FILE = "faulty.py"
RENAMED_DECODER_FILE = "faulty_renamed.py"
HISTORY_COMMIT_COUNT = 30

_PROMPT_COUNT = 50
_LONG_PROMPT_INDICES = range(7, _PROMPT_COUNT, 10)
_SHORT_PROMPT_WORDS, _LONG_PROMPT_WORDS = 24, 120
_RAISED_THRESHOLDS = 'thresholds = { latency_ms = "50%", ttft_ms = "50%" }\n'
_CASE_TABLE = '[[cases]]\nmodel = "distilgpt2"\ndevice = "cpu"\nnew_tokens = 16\n'
_FOUR_CASES = (
    f'{_CASE_TABLE}decoder = ["faulty.py:decode", "hf"]\n'
    f'{_CASE_TABLE}decoder = "cached"\nstrategy = ["top_k=50", "top_p=0.9"]\n'
)
_SUITES = {
    "four_cases": _FOUR_CASES,
    "mixed_prompts": _FOUR_CASES.replace(_CASE_TABLE, f'{_CASE_TABLE}prompts = "prompts.txt"\n'),
    "one_case": f'{_CASE_TABLE}decoder = "faulty.py:decode"\n',
    "no_ticks": f'{_CASE_TABLE}decoder = "faulty.py:decode_without_ticks"\n',
    "small_model": f'{_CASE_TABLE}decoder = "faulty.py:SmallMatrixDecoder"\nmin_agreement = 0\n',
    "ngram": '[[cases]]\nmodel = "ngram3"\ntask = ["generate", "suggest"]\ndevice = "cpu"\nwords = 2000\n',
}


@dataclass(frozen=True, kw_only=True)
class Target:
    """What the runs of a scenario must achieve. The counts scale if more than `run_count` runs are logged."""

    run_count: int
    max_failure_count: int = 0
    max_inconclusive_count: int | None = None  # of the runs with an `inconclusive` verdict
    max_median_s: float | None = None
    max_run_s: float | None = None
    is_required: bool = True  # whether a summary without this scenario is incomplete


@dataclass(frozen=True)
class Change:
    """A value of `FAULT` and of `SLOWDOWN` in decoders/faulty.py, and any other edits of the same commit."""

    fault: str = ""
    slowdown: float = 0
    renames_decoder: bool = False
    raises_thresholds: bool = False
    edits_readme: bool = False


@dataclass(frozen=True)
class GuardScenario:
    """A commit to guard. `expected_metric` must regress in the faulty case, and no other case may."""

    target: Target
    change: Change = Change()
    expected_metric: str = ""
    expected_note: str = ""  # a part of that verdict's note, which distinguishes a mismatch from a crash
    suite: str = "four_cases"
    flags: tuple[str, ...] = ()
    has_background_load: bool = False
    unchanged_case_count: int = 0  # without `expected_metric`, exactly this many cases must be `unchanged`


@dataclass(frozen=True)
class SimulationScenario:
    """Simulated guards of unchanged code, whose processes differ by `process_sd`. One run makes them all."""

    process_sd: float
    simulation_count: int = 2000
    max_alarm_rate: float = 0.01
    target: Target = Target(run_count=1)


@dataclass(frozen=True)
class HistoryScenario:
    """A range of commits that all edit the decoder's file, one of which makes `change`."""

    target: Target
    change: Change


type Scenario = GuardScenario | SimulationScenario | HistoryScenario

_ALL = ("--all",)
_TEN_PERCENT_TARGET = Target(run_count=5, max_median_s=100)
_FAULT_TARGET = Target(run_count=3)
_OPTIONAL_TARGET = Target(run_count=2, is_required=False)

SCENARIOS: dict[str, Scenario] = {
    "quiet": GuardScenario(Target(run_count=10, max_inconclusive_count=1), flags=_ALL),
    "busy": GuardScenario(Target(run_count=5), flags=_ALL, has_background_load=True),
    "offset_1": SimulationScenario(0.01),
    "offset_3": SimulationScenario(0.03),
    "offset_5": SimulationScenario(0.05),
    "evenly": GuardScenario(_TEN_PERCENT_TARGET, Change("evenly", 0.1), "latency_ms"),
    "prefill": GuardScenario(_TEN_PERCENT_TARGET, Change("prefill", 0.1), "latency_ms"),
    "one_step": GuardScenario(_TEN_PERCENT_TARGET, Change("one_step", 0.1), "latency_ms"),
    "five_percent": GuardScenario(
        Target(run_count=10, max_failure_count=2),
        Change("evenly", 0.05),
        "latency_ms",
        flags=("--threshold", "3%"),
    ),
    "wrong_long_prompts": GuardScenario(
        _FAULT_TARGET, Change("wrong_long_prompts"), "status", "mismatch", "mixed_prompts"
    ),
    "slow_long_prompts": GuardScenario(
        _FAULT_TARGET, Change("slow_long_prompts", 4), "latency_ms", suite="mixed_prompts"
    ),
    "stall": GuardScenario(_FAULT_TARGET, Change("stall", 4), "latency_ms"),
    "leak": GuardScenario(_FAULT_TARGET, Change("leak"), "memory_growth_mb"),
    "renamed": GuardScenario(_FAULT_TARGET, Change("evenly", 0.5, renames_decoder=True), "latency_ms"),
    "raised_threshold": GuardScenario(
        _FAULT_TARGET, Change("evenly", 0.27, raises_thresholds=True), "latency_ms"
    ),
    "readme": GuardScenario(
        Target(run_count=1, max_run_s=20), Change(edits_readme=True), unchanged_case_count=4
    ),
    "history": HistoryScenario(Target(run_count=1, max_run_s=300), Change("evenly", 0.15)),
    "lost_cache": GuardScenario(_OPTIONAL_TARGET, Change("lost_cache"), "tokens_fed", suite="one_case"),
    "more_memory": GuardScenario(
        _OPTIONAL_TARGET, Change("more_memory"), "model_memory_mb", suite="one_case"
    ),
    "higher_peak": GuardScenario(
        _OPTIONAL_TARGET, Change("higher_peak"), "decode_memory_mb", suite="one_case"
    ),
    "wrong_token": GuardScenario(_OPTIONAL_TARGET, Change("wrong_token"), "status", "mismatch", "one_case"),
    "threads": GuardScenario(_OPTIONAL_TARGET, Change("threads"), "status", "threads", "one_case"),
    "small_unchanged": GuardScenario(_OPTIONAL_TARGET, suite="small_model", flags=_ALL),
    "small_outgrown": GuardScenario(_OPTIONAL_TARGET, Change("outgrown"), "latency_ms", suite="small_model"),
    "no_ticks_unchanged": GuardScenario(_OPTIONAL_TARGET, suite="no_ticks", flags=_ALL),
    "no_ticks_slower": GuardScenario(_OPTIONAL_TARGET, Change("evenly", 0.1), "latency_ms", suite="no_ticks"),
    "ngram_unchanged": GuardScenario(_OPTIONAL_TARGET, suite="ngram", flags=_ALL),
}


def create_base_commit(directory: Path, suite: str) -> None:
    """Make `directory` a repository whose only commit has the correct decoder and the suite `suite`."""
    for name in (DECODER_FILE, "greedy.py"):
        shutil.copy(DECODER_DIRECTORY / name, directory)
    (directory / "suite.toml").write_text(_SUITES[suite])
    (directory / "README.md").write_text("# A decoder\n")
    if suite == "mixed_prompts":
        (directory / "prompts.txt").write_text(_build_mixed_prompts(), encoding="utf-8")
    _run_git(directory, "init", "-q")
    _commit_all(directory, "Add the decoder")


def commit_change(directory: Path, change: Change) -> None:
    """Commit `change` to the repository in `directory`. The commit is empty if `change` is."""
    _inject_fault(directory, change)
    if change.renames_decoder:
        (directory / DECODER_FILE).rename(directory / RENAMED_DECODER_FILE)
        _replace_text(directory / "suite.toml", DECODER_FILE, RENAMED_DECODER_FILE)
    if change.raises_thresholds:
        _replace_text(directory / "suite.toml", _CASE_TABLE, _CASE_TABLE + _RAISED_THRESHOLDS)
    if change.edits_readme:
        _replace_text(directory / "README.md", "A decoder", "A greedy decoder")
    _commit_all(directory, "Make the change")


def commit_history(directory: Path, change: Change, step_number: int) -> str:
    """Add commits that all edit the decoder, and return the hash of number `step_number`, with `change`."""
    for number in range(1, HISTORY_COMMIT_COUNT + 1):
        with (directory / DECODER_FILE).open("a") as file:
            file.write(f"REVISION_{number} = {number}\n")
        if number == step_number:
            _inject_fault(directory, change)
        _commit_all(directory, f"Add revision {number}")
    return _run_git(directory, "rev-parse", f"HEAD~{HISTORY_COMMIT_COUNT - step_number}")


def _inject_fault(directory: Path, change: Change) -> None:
    _replace_text(directory / DECODER_FILE, 'FAULT = ""', f'FAULT = "{change.fault}"')
    _replace_text(directory / DECODER_FILE, "SLOWDOWN = 0.0", f"SLOWDOWN = {float(change.slowdown)}")


def _build_mixed_prompts() -> str:
    """Return the lines of a prompt file in which every tenth prompt is five times as long as the others."""
    words = " ".join(read_split("test")).split()
    lines = []
    for index in range(_PROMPT_COUNT):
        word_count = _LONG_PROMPT_WORDS if index in _LONG_PROMPT_INDICES else _SHORT_PROMPT_WORDS
        lines.append(" ".join(words[index * _LONG_PROMPT_WORDS :][:word_count]))
    return "\n".join(lines) + "\n"


def _replace_text(path: Path, old: str, new: str) -> None:
    text = path.read_text()
    if old not in text:
        raise ValueError(f"{path.name} does not contain {old!r}, so the change cannot be made")
    path.write_text(text.replace(old, new))


def _commit_all(directory: Path, message: str) -> None:
    _run_git(directory, "add", ".")
    _run_git(directory, "commit", "--allow-empty", "-qm", message)


def _run_git(directory: Path, *arguments: str) -> str:
    identity = ["-c", "user.name=bench", "-c", "user.email=bench@example.invalid"]
    return subprocess.check_output(["git", *identity, *arguments], cwd=directory, text=True).strip()
