"""The schema of `run.json`."""

from collections.abc import Callable
from dataclasses import replace
from datetime import UTC, datetime
from typing import Annotated, Literal, override

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from nextword_bench.config.case import Case
from nextword_bench.config.suite import Suite
from nextword_bench.errors import DecoderNotFoundError, UnsupportedError
from nextword_bench.measurement.measurements import TtftMethod
from nextword_bench.system.redaction import redact_text
from nextword_bench.verification.schema import (
    AgreementLevel,
    Branch,
    Check,
    Divergence,
    Example,
    VerificationResult,
)

FORMAT_VERSION = 1

# The type of every stored free-text field. The CSV files, JUnit, the summary and the page derive from these.
RedactedText = Annotated[str, AfterValidator(redact_text)]


class StoredModel(BaseModel):
    """The base class of stored records. Where a field has an alias, the alias is its key in the file."""

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    @property
    def saves_text(self) -> bool:
        """Whether the file stores the `PrivateText` fields, and not their placeholders."""
        return False

    def to_json(self) -> bytes:
        """Return the contents of the file that stores this record."""
        return self.model_dump_json(indent=1, context={"save_text": self.saves_text}).encode() + b"\n"


def get_timestamp() -> datetime:
    """Return the current UTC time, truncated to seconds."""
    return datetime.now(UTC).replace(microsecond=0)


class CaseRecord(StoredModel, validate_assignment=True):
    """The status of one case and the provenance of its inputs. Its measurements are in `samples.csv`."""

    id: str
    case: Case
    data: str = ""  # the source of the text and a short hash: SOURCE#HASH
    revision: str = ""  # the model's revision
    attention_implementation: str = ""  # that of a Hugging Face model, as loaded
    source: str = ""  # the digest of a custom decoder's file
    status: Literal["ok", "unverified", "mismatch", "failed", "skipped"] | None = None  # None if unfinished
    note: RedactedText = ""
    agreement_level: Annotated[AgreementLevel | None, Field(alias="fidelity")] = None
    ttft_method: TtftMethod | None = None  # also None in runs that predate this field
    group_index: Annotated[int | None, Field(alias="heat")] = None  # the group that its metrics derive from
    missing: dict[str, RedactedText] = {}  # the reason, by metric, why a measurement could not be taken
    examples: tuple[Example, ...] = ()
    divergence: Annotated[Divergence | None, Field(alias="parting")] = None
    checks: tuple[Check, ...] = ()
    # The values of `case.group_by`. The samples cycle through them: see `get_prompt_group`.
    prompt_groups: tuple[str, ...] = Field(default=(), exclude_if=lambda groups: not groups)
    has_unpadded_rows: bool = False
    is_text_omitted: bool = False  # `examples` and the strings of `divergence` were not stored
    is_decoder_missing: bool = Field(default=False, exclude=True)  # it failed as its decoder is undefined

    @property
    def data_source(self) -> str:
        """The source of the text, without the hash."""
        return self.data.rpartition("#")[0]

    @property
    def is_comparable(self) -> bool:
        """Whether the case was measured and no check failed, so that it can be compared with a base."""
        return self.status in ("ok", "unverified")

    def get_prompt_group(self, sample: int) -> str:
        """Return the prompt group from which `sample` took its batch. The case must have prompt groups."""
        return self.prompt_groups[sample % len(self.prompt_groups)]

    def record_verification(self, result: VerificationResult, missing: dict[str, str]) -> None:
        """Finish the case with `result`. `missing` gives, by metric, why a measurement was not taken."""
        self.status = result.status
        self.note = result.note
        self.agreement_level = result.agreement_level
        self.examples = result.examples
        self.divergence = result.divergence
        self.checks = result.checks
        self.has_unpadded_rows = result.has_unpadded_rows
        self.missing = missing

    def record_failure(self, error: Exception, strict: bool = False) -> None:
        """Finish the case without metrics. An UnsupportedError only skips it, unless `strict` is set."""
        self.status = "skipped" if isinstance(error, UnsupportedError) and not strict else "failed"
        self.note = str(error)
        self.is_decoder_missing = isinstance(error, DecoderNotFoundError)

    def omit_text(self) -> None:
        """Remove the excerpts of prompts and outputs. The indices and positions of a mismatch remain."""
        self.examples = ()
        self.is_text_omitted = True
        if self.divergence is not None:
            empty = Branch("", "")
            expected = None if self.divergence.expected is None else empty
            self.divergence = replace(
                self.divergence, prompt="", common_prefix="", actual=empty, expected=expected
            )


class Run(StoredModel):
    """The contents of `run.json`: the suite, the environment and a record for every case."""

    format: int = FORMAT_VERSION
    started: datetime = Field(default_factory=get_timestamp)
    suite: Suite
    machine: dict[str, str | int]
    versions: dict[str, str]
    git_commit: str | None
    git_dirty: bool | None
    source_digest: str = ""  # the digest of this package's source files
    cases: list[CaseRecord]
    samples_bytes: int = 0  # the length of the prefix of samples.csv that belongs to finished cases
    results_rows: int = 0  # the minimum number of rows in results.csv
    merged: list[tuple[int, int]] = []  # the shards that `report` merged into this run

    @property
    @override
    def saves_text(self) -> bool:
        return self.suite.save_text

    @property
    def shards(self) -> list[tuple[int, int]]:
        """The number and count of every shard in this run; empty if the suite was not sharded."""
        return [self.suite.shard] if self.suite.shard else self.merged

    def group_cases(self, key: Callable[[Case], Case]) -> dict[Case, list[CaseRecord]]:
        """Group the records by the value of `key` for their cases, preserving their order."""
        groups: dict[Case, list[CaseRecord]] = {}
        for record in self.cases:
            groups.setdefault(key(record.case), []).append(record)
        return groups

    def get_baseline_decoder(self, case: Case) -> str:
        """Return the name of the decoder against which the speedup of `case` is computed."""
        return self.suite.baseline or case.reference_decoder

    def find_resume_conflict(self, planned_run: Run) -> str | None:
        """Return the reason why the measurements of `planned_run` cannot be added to this run, or None."""
        old_conditions, new_conditions = self._list_conditions(), planned_run._list_conditions()
        for key in old_conditions | new_conditions:
            if old_conditions.get(key) != new_conditions.get(key):
                return f"{key} was {old_conditions.get(key)} and is now {new_conditions.get(key)}"
        if self.source_digest != planned_run.source_digest:
            return "nextword-bench's own source has changed since it was started"

        planned_records = {record.id: record for record in planned_run.cases}
        if unmatched_ids := {record.id for record in self.cases} ^ planned_records.keys():
            return f"only one of the two has the case {min(unmatched_ids)}"
        for old in self.cases:
            if old.status not in ("ok", "unverified", "mismatch"):
                continue
            new, case = planned_records[old.id], old.case
            for name, old_digest, new_digest in (
                (case.prompts or case.text or "the text", old.data, new.data),
                (case.model, old.revision, new.revision),
                (case.decoder, old.source, new.source),
            ):
                if old_digest != new_digest:
                    return f"{name} has changed since it was measured"
        return None

    def _list_conditions(self) -> dict[str, object]:
        """Return the environment and the flags that must be unchanged for the run to be resumed."""
        return {
            **self.machine,
            **self.versions,
            "--shard": ", ".join(f"{number}/{count}" for number, count in self.shards) or None,
            "--samples": self.suite.samples,
            "--baseline": self.suite.baseline,
        }
