"""Decoding strategies, expressed in the keywords of transformers' `generate`."""

from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from nextword_bench.config.input_limits import MAX_ROWS
from nextword_bench.errors import UsageError, make_unknown_name_error

_SAMPLING_KEYWORDS = {"temperature", "top_k", "top_p", "min_p"}
_BEAM_KEYWORDS = {"length_penalty", "early_stopping"}


class Strategy(BaseModel):
    """A validated decoding strategy. A keyword that is not given has no effect, whatever the model sets."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    num_beams: int = Field(1, ge=1, le=MAX_ROWS)
    num_return_sequences: int = Field(1, ge=1, le=MAX_ROWS)
    length_penalty: float = 1.0
    early_stopping: bool | Literal["never"] = False
    repetition_penalty: float = Field(1.0, gt=0)
    no_repeat_ngram_size: int = Field(0, ge=0)
    min_new_tokens: int = Field(0, ge=0)
    forced_bos_token_id: int | None = Field(None, ge=0)  # the target language, for multilingual models
    do_sample: bool = False
    temperature: float = Field(1.0, gt=0)
    top_k: int = Field(0, ge=0)
    top_p: float = Field(1.0, ge=0, le=1)
    min_p: float = Field(0.0, ge=0, le=1)

    @classmethod
    def parse(cls, text: str) -> Self:
        """Parse `greedy`, or comma-separated keywords such as `top_p=0.9,temperature=0.7`."""
        keywords: dict[str, str] = {}
        for assignment in text.split(","):
            name, separator, value = map(str.strip, assignment.partition("="))
            if name == "greedy" and not separator:
                continue
            if not separator:
                raise UsageError(
                    f"unknown strategy {text!r}; use greedy, or keywords such as num_beams=4 "
                    "or top_p=0.9,temperature=0.7"
                )
            if name in keywords:
                raise UsageError(f"strategy {text!r} names {name} twice; separate strategies with a space")
            keywords[name] = value
        strategy = cls.from_keywords(keywords)
        if "greedy" in text and (strategy.do_sample or strategy.num_beams > 1):
            raise UsageError(f"strategy {text!r} is not greedy; separate strategies with a space")
        return strategy

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> Self:
        """Validate the `keywords` that are not None. A sampling keyword implies `do_sample`."""
        values = {name: value for name, value in keywords.items() if value is not None}
        for name in values:
            if name not in cls.model_fields:
                raise make_unknown_name_error("strategy keyword", name, cls.model_fields)
        if _SAMPLING_KEYWORDS & values.keys():
            values.setdefault("do_sample", True)
        try:
            strategy = cls(**values)
        except ValidationError as error:
            details = error.errors()[0]
            raise UsageError(f"{details['loc'][0]}={details['input']}: {details['msg'].lower()}") from None
        strategy._check_consistency()
        return strategy

    @property
    def rows_per_prompt(self) -> int:
        """The number of batch rows that one prompt occupies."""
        return max(self.num_beams, self.num_return_sequences)

    def to_keywords(self) -> dict[str, Any]:
        """Return the keywords that were given, including `do_sample` if they imply it."""
        return self.model_dump(exclude_unset=True)

    def _check_consistency(self) -> None:
        sampling_keywords = _SAMPLING_KEYWORDS & self.model_fields_set
        if sampling_keywords and not self.do_sample:
            raise UsageError(
                f"{min(sampling_keywords)} implies sampling; remove it, or remove do_sample=False"
            )
        beam_keywords = _BEAM_KEYWORDS & self.model_fields_set
        if beam_keywords and self.num_beams == 1:
            raise UsageError(
                f"{min(beam_keywords)} applies only to beam search; add num_beams=4, or remove it"
            )
        if self.num_return_sequences > self.num_beams and (self.num_beams > 1 or not self.do_sample):
            raise UsageError(
                f"num_return_sequences={self.num_return_sequences} needs as many beams, or sampling; "
                f"set num_beams={self.num_return_sequences}"
            )
