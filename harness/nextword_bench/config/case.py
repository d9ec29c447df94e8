"""The benchmark case: one combination of task, model, decoder and settings."""

from typing import Annotated, Any, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    SerializationInfo,
    model_validator,
)
from pydantic_core import PydanticKnownError

from nextword_bench.config.parameters import ParameterValue, parse_parameters
from nextword_bench.config.tasks import TASKS, Task, setting_applies
from nextword_bench.decoders.specs import HUGGINGFACE_REFERENCE, UNCACHED_REFERENCE
from nextword_bench.models.names import BUILT_IN_MODELS, is_local_model
from nextword_bench.system.redaction import compute_text_digest, format_text_placeholder

# In a case id, these settings are abbreviated to their first letters: t2-b1-p32-n32-s0.
NUMERIC_SETTINGS = ("threads", "batch", "prompt_tokens", "new_tokens", "words", "seed")


def _check_task_name(name: Any) -> Any:
    if not isinstance(name, str) or name not in TASKS:
        *other_names, last_name = map(repr, TASKS)
        raise PydanticKnownError("literal_error", {"expected": f"{', '.join(other_names)} or {last_name}"})
    return name


def _serialize_private_text(text: str, info: SerializationInfo) -> str:
    return text if (info.context or {}).get("save_text") else format_text_placeholder(text)


TaskName = Annotated[str, BeforeValidator(_check_task_name)]
# A user's text. JSON has a placeholder instead, unless the serialization context sets `save_text`.
PrivateText = Annotated[str, PlainSerializer(_serialize_private_text, when_used="json")]


class Case(BaseModel):
    """An immutable, hashable description of one measurement."""

    model_config = ConfigDict(frozen=True, validate_by_name=True, serialize_by_alias=True)

    task: TaskName
    model: str
    decoder: str
    strategy: str
    device: str
    dtype: str
    threads: int
    batch: int
    prompt_tokens: int | None  # None: the user's prompts keep their lengths
    new_tokens: int
    seed: int
    prompts: str | None
    stop_at_eos: bool
    min_agreement: float
    text: str | None  # None: the test split of the models, or the built-in translation pairs
    words: int | None  # None: as many as the run's slowest kind of model can score in minutes
    prefix: str | None = None  # None: for the built-in pairs, the prefix in the model's configuration
    param: str | None = None  # the keyword arguments that the decoder takes, as NAME=VALUE,NAME=VALUE
    draft_model: str | None = None  # None also if the decoder takes no draft model
    system: PrivateText | None = None  # the system message for chat prompts that have none
    group_by: str | None = None  # the key of the prompt file whose values are reported separately
    tokenizer: str | None = None  # that of a custom model
    name: str | None = None  # replaces `decoder` in the id
    # Whether it is an n-gram, LSTM or custom model. This is stored, since the model may be absent later.
    is_local_model: Annotated[bool, Field(alias="trained")] = False
    # The suite's --encoding, for the worker that reads `prompts` or `text`. It is not part of the id.
    encoding: str | None = Field(default=None, exclude=True)

    @model_validator(mode="before")
    @classmethod
    def _infer_is_local_model(cls, data: Any) -> Any:
        if not isinstance(data, dict) or data.keys() & {"is_local_model", "trained"}:
            return data
        if not isinstance(data.get("model"), str):
            return data
        return data | {"is_local_model": is_local_model(data["model"])}

    def get_setting(self, name: str) -> Any:
        """Return the value of the setting `name`, or None if it applies only to other tasks."""
        return getattr(self, name) if setting_applies(name, self.task) else None

    @property
    def task_spec(self) -> Task:
        """The row of `TASKS` for this case's task."""
        return TASKS[self.task]

    @property
    def id(self) -> str:
        """A readable identifier. The same settings give the same id in every run."""
        numbers = [(name, self.get_setting(name)) for name in NUMERIC_SETTINGS]
        components = [
            self.task,
            self.model,
            self.name or self.decoder,
            self.get_setting("strategy"),
            self.device,
            self.dtype,
            "-".join(f"{name[0]}{value}" for name, value in numbers if value is not None),
            self.get_setting("prompts"),
            self.get_setting("text"),
            "eos" if self.get_setting("stop_at_eos") else "",
            "" if self.prefix is None else f"prefix={self.prefix}",
            self.tokenizer and f"tokenizer={self.tokenizer}",
            self.system and f"system={compute_text_digest(self.system)}",
            self.group_by and f"by={self.group_by}",
            self.draft_model and f"draft={self.draft_model}",
            self.param,
            f"agree{self.min_agreement}" if self.min_agreement < 1 else "",
        ]
        return "/".join(filter(None, components))

    @property
    def decoder_parameters(self) -> dict[str, ParameterValue]:
        """The keyword arguments that `param` gives to the decoder."""
        return parse_parameters(self.param)

    @property
    def has_private_text(self) -> bool:
        """Whether its inputs are the user's text, or its model was trained on that and can reproduce it."""
        return bool(self.prompts or self.text or (self.is_local_model and self.model not in BUILT_IN_MODELS))

    @property
    def reference_decoder(self) -> str:
        """The name of the decoder against whose output this case is verified."""
        if self.task_spec.reference_decoder:
            return self.task_spec.reference_decoder
        return UNCACHED_REFERENCE if self.is_local_model else HUGGINGFACE_REFERENCE

    @property
    def workload_key(self) -> Self:
        """A key shared by the cases that speedups compare: only their decoder and its settings differ."""
        cleared = dict.fromkeys(("param", "draft_model", "name"))
        return self.model_copy(update={"decoder": self.reference_decoder, "min_agreement": 1.0, **cleared})

    @property
    def comparison_group(self) -> Self:
        """A key shared by the cases that are timed interleaved, because the report compares their times.

        It is `workload_key` without the setting whose values the task compares.
        """
        cleared: dict[str, Any] = {}
        if setting := self.task_spec.compared_setting:
            cleared[setting] = ""
        if "model" in cleared:
            cleared |= {"is_local_model": False, "tokenizer": None}
        return self.workload_key.model_copy(update=cleared)
