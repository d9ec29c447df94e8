"""Readable names for cases, their settings, their decoders and their metrics."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from nextword_bench.config.case import NUMERIC_SETTINGS, Case
from nextword_bench.config.tasks import DEFAULT_TASK
from nextword_bench.system.redaction import format_text_placeholder


class SettingFormat(NamedTuple):
    """How a case setting is shown as a column heading and inside a sentence."""

    heading: str
    template: str = "{}"
    singular_template: str | None = None

    def format_value(self, value: object) -> str:
        template = self.singular_template if value == 1 and self.singular_template else self.template
        return template.format(value)


# The settings that can distinguish two cases, in display order.
SETTINGS = {
    "model": SettingFormat("model"),
    "tokenizer": SettingFormat("tokenizer", "tokenizer {}"),
    "device": SettingFormat("device"),
    "dtype": SettingFormat("dtype"),
    "threads": SettingFormat("threads", "{} threads", "{} thread"),
    "prompts": SettingFormat("prompts"),
    "system": SettingFormat("system", "system message {!r}"),
    "group_by": SettingFormat("group by", "grouped by {}"),
    "text": SettingFormat("text"),
    "prefix": SettingFormat("prefix", "prefix {!r}"),
    "words": SettingFormat("words", "at most {} words", "at most {} word"),
    "strategy": SettingFormat("strategy"),
    "batch": SettingFormat("batch", "batch {}"),
    "prompt_tokens": SettingFormat("prompt tokens", "{} prompt tokens", "{} prompt token"),
    "new_tokens": SettingFormat("new tokens", "{} new tokens", "{} new token"),
    "seed": SettingFormat("seed", "seed {}"),
    "stop_at_eos": SettingFormat("stop at eos", "stop at eos: {}"),
}
# The settings that distinguish the cases of one decoder on one workload. They are part of a case's label.
DECODER_SETTINGS = {
    "draft_model": SettingFormat("draft model", "draft model {}"),
    "param": SettingFormat("param"),
}
_METRIC_LABELS = {
    "latency_ms": "latency",
    "ttft_ms": "time to first token",
    "model_size_mb": "model size",
    "model_memory_mb": "model memory",
    "decode_memory_mb": "decode memory",
    "post_prefill_memory_mb": "memory after prefill",
    "memory_growth_mb": "memory growth",
    "kl_divergence": "KL divergence",
    "top1": "top-1 accuracy",
    "top3": "top-3 accuracy",
    "bleu": "BLEU",
    "chrf": "chrF",
}

# The component of a case id that abbreviates the numeric settings, and the setting of each letter.
_ID_NUMBERS = re.compile(r"t\d+(-[bpnws]\d+)+")
_SETTING_BY_LETTER = {name[0]: name for name in NUMERIC_SETTINGS}
_DECODER_DIRECTORY = re.compile(r"^.*[/\\](?=[^/\\]*:)")


class CaseLabel(NamedTuple):
    """What a case runs, and the settings that distinguish it from the other cases."""

    name: str
    settings: str = ""

    @property
    def text(self) -> str:
        return f"{self.name} ({self.settings})" if self.settings else self.name


def get_metric_label(metric: str) -> str:
    """Return the name of `metric` in words."""
    return _METRIC_LABELS.get(metric, metric)


def describe_settings(case: Case, names: Iterable[str]) -> str:
    """List the values of the settings in `names`, omitting those that do not apply to the task."""
    formats = SETTINGS | DECODER_SETTINGS
    values = {name: case.get_setting(name) for name in names}
    return ", ".join(formats[name].format_value(value) for name, value in values.items() if value is not None)


def omit_private_text(case: Case) -> Case:
    """Return `case` as it is stored, with a placeholder for its system message."""
    return case.model_copy(update={"system": case.system and format_text_placeholder(case.system)})


def shorten_decoder_names(decoders: Iterable[str]) -> dict[str, str]:
    """Map each of `decoders` to its name without the directory, unless another would get the same one."""
    short_names = {decoder: _DECODER_DIRECTORY.sub("", decoder) for decoder in decoders}
    counts = Counter(short_names.values())
    return {decoder: name if counts[name] == 1 else decoder for decoder, name in short_names.items()}


def label_cases(case_ids: Iterable[str], cases: Mapping[str, Case]) -> dict[str, CaseLabel]:
    """Return a distinct label for each of `case_ids`. One that is not in `cases` is labeled from its id."""
    case_ids = list(dict.fromkeys(case_ids))
    known_cases = {case_id: omit_private_text(cases[case_id]) for case_id in case_ids if case_id in cases}
    labels = _label_ids([case_id for case_id in case_ids if case_id not in cases])
    decoder_names = shorten_decoder_names(case.decoder for case in known_cases.values())
    settings_by_task: dict[str, list[str]] = {}
    for case_id, case in known_cases.items():
        if case.task not in settings_by_task:
            task_cases = [other for other in known_cases.values() if other.task == case.task]
            settings_by_task[case.task] = [
                name
                for name in SETTINGS | DECODER_SETTINGS
                if name != "model" and len({other.get_setting(name) for other in task_cases}) > 1
            ]
        task = "" if case.task == DEFAULT_TASK else case.task
        settings = ", ".join(filter(None, [task, describe_settings(case, settings_by_task[case.task])]))
        labels[case_id] = CaseLabel(f"{case.name or decoder_names[case.decoder]} on {case.model}", settings)
    counts = Counter(labels.values())
    return {
        case_id: labels[case_id] if counts[labels[case_id]] == 1 else _label_ids([case_id])[case_id]
        for case_id in case_ids
    }


def _label_ids(case_ids: list[str]) -> dict[str, CaseLabel]:
    """Label each id with the components and the numeric settings that not all of `case_ids` have."""
    parts_by_id = {case_id: _split_id(case_id) for case_id in case_ids}
    common_parts: set[str] = set()
    if len(case_ids) > 1:
        common_parts = set.intersection(*({*names, *numbers} for names, numbers in parts_by_id.values()))
    return {
        case_id: CaseLabel(
            "/".join([name for name in names if name not in common_parts] or names),
            ", ".join(number for number in numbers if number not in common_parts),
        )
        for case_id, (names, numbers) in parts_by_id.items()
    }


def _split_id(case_id: str) -> tuple[list[str], list[str]]:
    """Return the components of `case_id` except the abbreviated one, and that one's settings in words."""
    names, numbers = [], []
    for component in case_id.split("/"):
        if _ID_NUMBERS.fullmatch(component):
            numbers += [
                SETTINGS[_SETTING_BY_LETTER[part[0]]].format_value(int(part[1:]))
                for part in component.split("-")
            ]
        else:
            names.append(component)
    return names, numbers
