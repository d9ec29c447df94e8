"""The table of tasks.

A row holds what other packages need to know about a task. The code of the task `NAME` is in `tasks/NAME.py`.
`--help` reads this module, so it imports only the standard library.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

type ChartName = Literal[
    "speedup",
    "sweep",
    "latency",
    "throughput",
    "devices",
    "memory",
    "position",
    "strategies",
    "accuracy",
    "order",
    "quality-beams",
    "quality-time",
    "divergence-context",
    "divergence-cost",
]

DEFAULT_TASK = "generate"
DEFAULT_SETTINGS: Mapping[str, Sequence[object]] = {"model": ["gpt2"], "new_tokens": [32]}
EXACT_DIVERGENCE = 1e-6  # a KL divergence in nats per token; float32 rounding alone gives less
GENERIC_CHARTS: tuple[ChartName, ...] = ("speedup", "sweep", "latency", "throughput", "devices", "memory")


@dataclass(frozen=True, kw_only=True)
class Task:
    """The properties of a task that the configuration, the commands and the report depend on."""

    description: str  # shown by --help
    # The task-specific settings that it accepts. A setting that no task lists applies to every task.
    settings: tuple[str, ...] = ()
    defaults: Mapping[str, Sequence[object]] = field(default_factory=dict)  # override `DEFAULT_SETTINGS`
    table_setting: str | None = None  # names the input file whose size is checked with the suite
    reference_decoder: str | None = None  # None selects the reference decoder by the type of model
    # Cases that differ only in this setting are interleaved too, since the report compares their times.
    compared_setting: str | None = None
    generates_tokens: bool = False  # if True, a call has a first token, steps and profiling phases
    uses_encoder_decoder: bool = False  # if True, the prompt is a source text, which the output omits
    # If True, real text is forced through `logits_processor`, whose calls also mark the steps of a call.
    forces_tokens: bool = False
    default_samples: int | None = None  # replaces adaptive sampling, so that every run scores the same text
    operation: str = "call"  # the noun for the unit of work that `latency_ms` measures
    sampling_fraction: float = 1.0  # of a run's time, for the progress bar; the remainder is scoring
    is_scoring_distributed: bool = False  # if True, every rank of a launch must have the task's models
    charts: tuple[ChartName, ...] = GENERIC_CHARTS

    @property
    def series_setting(self) -> Literal["decoder", "model"]:
        """The setting that determines a case's label and color in a report."""
        return "model" if self.compared_setting == "model" else "decoder"


TASKS: dict[str, Task] = {
    "generate": Task(
        description="continue prompts",
        settings=(
            *("strategy", "batch", "prompt_tokens", "new_tokens", "stop_at_eos"),
            *("prompts", "system", "group_by", "min_agreement"),
        ),
        table_setting="prompts",
        generates_tokens=True,
        charts=(*GENERIC_CHARTS, "position", "strategies"),
    ),
    "suggest": Task(
        description="suggest the next word",
        settings=("text", "words", "min_agreement"),
        reference_decoder="naive",
        compared_setting="model",
        operation="prediction",
        sampling_fraction=0.3,
        is_scoring_distributed=True,
        charts=("accuracy", "order", "speedup", "devices", "memory"),
    ),
    "translate": Task(
        description="translate sentence pairs",
        settings=("strategy", "batch", "new_tokens", "text", "prefix", "min_agreement"),
        # A translation runs to its end token, so `new_tokens` only stops one that never ends.
        defaults={"model": ["t5-small"], "new_tokens": [256], "stop_at_eos": [True]},
        table_setting="text",
        compared_setting="strategy",
        generates_tokens=True,
        uses_encoder_decoder=True,
        sampling_fraction=0.5,
        charts=("quality-beams", "quality-time", *GENERIC_CHARTS),
    ),
    "quality": Task(
        description="compare a decoder's logits with the float32 model's on real text",
        settings=("text", "prompt_tokens", "new_tokens"),
        defaults={"prompt_tokens": [256], "new_tokens": [128]},
        generates_tokens=True,
        forces_tokens=True,
        default_samples=6,
        sampling_fraction=0.9,
        charts=("divergence-context", "divergence-cost", "sweep", "latency", "devices", "memory"),
    ),
}


def setting_applies(setting: str, task_name: str) -> bool:
    """Return whether the task accepts `setting`, either as its own or as one that all tasks share."""
    if setting in TASKS[task_name].settings:
        return True
    return all(setting not in task.settings for task in TASKS.values())
