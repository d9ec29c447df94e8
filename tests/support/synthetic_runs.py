"""Result directories written from synthetic measurements."""

import random
from datetime import UTC, datetime
from typing import NamedTuple

from nextword_bench.config.shards import select_shard_cases
from nextword_bench.config.strategy import Strategy
from nextword_bench.config.suite import Suite
from nextword_bench.config.suite_expansion import expand_suite
from nextword_bench.config.suite_reader import read_suite
from nextword_bench.measurement.measurements import MeasurementSet
from nextword_bench.results import csv_format
from nextword_bench.results.schema import CaseRecord, Run
from nextword_bench.results.writer import RunWriter
from nextword_bench.verification.schema import Branch, Divergence, Example


class SuggestionModel(NamedTuple):
    top3: float
    latency_ms: float
    memory_mb: float
    ngram_order: int | None = None


SUGGESTION_MODELS = {
    "ngram2": SuggestionModel(0.22, 0.02, 4, ngram_order=2),
    "ngram3": SuggestionModel(0.27, 0.03, 13, ngram_order=3),
    "ngram5": SuggestionModel(0.26, 0.04, 50, ngram_order=5),
    "lstm": SuggestionModel(0.31, 1.3, 28),
    "gpt2": SuggestionModel(0.46, 100, 580),
}
_STEP_MS_BY_DECODER = {"hf": 40, "cached": 20, "fast": 8}
_DEFAULT_STEP_MS = 30


def make_run(machine="Test CPU", **flags):
    """Return a `Run` with an unfinished record for each case that `flags` select."""
    suite = read_suite(None, flags)
    records = [CaseRecord(id=case.id, case=case, data="text#0") for case in expand_suite(suite, ["cpu"], 2)]
    return Run(
        suite=suite,
        machine={"cpu": machine, "cores": 2, "system": "Linux"},
        versions={"python": "3"},
        git_commit=None,
        git_dirty=None,
        cases=records,
    )


def make_measurements(latencies, **case_values):
    """Return a 32-token sample for each of `latencies`. `case_values` are measured once per case."""
    measurements = MeasurementSet()
    for sample, latency_ms in enumerate(latencies):
        sample_values = {"latency_ms": latency_ms, "ttft_ms": latency_ms / 4, "tokens": 32, "steps": 32}
        _add_values(measurements, sample_values, sample)
    defaults = {"tokens_checked": 32, "tokens_agreed": 32, "model_memory_mb": 500, "decode_memory_mb": 10}
    _add_values(measurements, defaults | case_values)
    return measurements


def write_run(path, measurements_by_decoder, **flags):
    """Write a run in which every case has the status `ok` and the measurements of its decoder."""
    run = make_run(decoder=list(measurements_by_decoder), **flags)
    with RunWriter.create(path, run) as writer:
        for record in run.cases:
            record.status, record.agreement_level = "ok", "same"
            writer.save_case(1, record, measurements_by_decoder[record.case.decoder])
    return run


def simulate_run(
    path, *grids, machine="Test CPU", commit=None, day=1, slowdown=None, text="Once", **settings
):
    """Write a finished run of `grids` to `path`, and return `path`.

    A decoder whose name ends in `wrong` mismatches, and one whose name ends in `broken` fails. `slowdown`
    maps decoders to factors on their times, and `text` is inserted into every note, prompt and output.
    """
    suite = Suite(cases=grids, **settings)
    run = make_run(machine).model_copy(update={"suite": suite, "git_commit": commit, "cases": []})
    run.started = datetime(2030, 1, day, tzinfo=UTC)
    csv_chunks = [csv_format.SAMPLES_HEADER]
    for case in select_shard_cases(suite, expand_suite(suite, ["cpu"], 2)):
        record = _make_record(case, text)
        run.cases.append(record)
        if record.status == "failed":
            continue
        time_scale = (slowdown or {}).get(case.decoder, 1) / (5 if case.device == "cuda" else 1)
        simulate_case = _simulate_suggestion if case.task == "suggest" else _simulate_generation
        measurements = simulate_case(case, time_scale, random.Random(f"{case.id}{day}"), suite.samples or 8)
        measurements.add("tokens_checked", 100)
        measurements.add("tokens_agreed", 75 if record.status == "mismatch" else 100)
        csv_chunks.append(csv_format.format_samples(1, case.id, measurements.values))
    run.samples_bytes = sum(map(len, csv_chunks))
    path.mkdir(parents=True)
    (path / "samples.csv").write_bytes(b"".join(csv_chunks))
    (path / "run.json").write_text(run.model_dump_json())
    with RunWriter(path, run):  # derives results.csv
        return path


def _make_record(case, text):
    record = CaseRecord(id=case.id, case=case, data="text#0")
    if case.decoder.endswith("broken"):
        record.status, record.note = "failed", text
        return record
    record.status, record.agreement_level, record.group_index = "ok", "same", 1
    if case.task != "suggest":
        record.examples = (Example(f"{text} upon", f" a time, by {case.strategy} {text}"),)
    if case.decoder.endswith("wrong"):
        record.status, record.agreement_level, record.note = "mismatch", None, f"first differs at {text}"
        actual, expected = Branch(" dog", f" barked {text}"), Branch(" cat", " purred")
        record.divergence = Divergence(0, 0, 2, 1.25, text, " there was a", actual, expected, True)
    return record


def _simulate_generation(case, time_scale, rng, sample_count):
    """Simulate a constant time per token, except for `naive`, where it grows by 2 ms per position."""
    measurements = MeasurementSet()
    strategy = Strategy.parse(case.strategy)
    is_speculative = case.decoder == "fast"
    first_step_ms = _STEP_MS_BY_DECODER.get(case.decoder, _DEFAULT_STEP_MS)
    growth_ms = 2 if case.decoder == "naive" else 0
    time_scale *= (case.batch * strategy.num_beams) ** 0.3 * (1.2 if strategy.do_sample else 1)
    for sample in range(sample_count):
        sample_scale = time_scale * rng.uniform(0.97, 1.03)
        tokens_ms = [
            sample_scale * (first_step_ms + growth_ms * position) for position in range(case.new_tokens)
        ]
        tokens_per_step = 2 if is_speculative else 1
        for step, start in enumerate(range(0, case.new_tokens, tokens_per_step)):
            measurements.add("step_ms", sum(tokens_ms[start : start + tokens_per_step]), sample, step)
        sample_values = {
            "latency_ms": sum(tokens_ms),
            "ttft_ms": tokens_ms[0],
            "tokens": case.batch * case.new_tokens,
            "steps": case.new_tokens,
            "step_mb": 500,
            "logprob": rng.gauss(-3 if strategy.do_sample else -1.5 / strategy.num_beams**0.2, 0.1),
            "repetition": rng.uniform(0, 0.02 if strategy.do_sample else 0.1 * strategy.num_beams),
        }
        _add_values(measurements, sample_values, sample)
    case_values = {"model_memory_mb": 500, "decode_memory_mb": 10 * case.batch, "bandwidth_gb_s": 40}
    if is_speculative:
        case_values |= {"model_memory_mb": 620, "draft_acceptance": 0.94}
    if case.task == "translate":
        case_values |= {"bleu": 40 - 4 / strategy.num_beams, "chrf": 58 - 3 / strategy.num_beams}
    _add_values(measurements, case_values)
    return measurements


def _simulate_suggestion(case, time_scale, rng, block_count):
    """Simulate blocks of 100 words, whose accuracy alternates 3 points around that of the model."""
    measurements = MeasurementSet()
    model = SUGGESTION_MODELS.get(case.model, SUGGESTION_MODELS["lstm"])
    for block in range(block_count):
        hit_count = 100 * model.top3 + (3 if block % 2 else -3)
        block_values = dict.fromkeys(["words", "characters", "tokens_scored", "nats"], 100) | {
            "tokens_unknown": 1,
            "top3_hits": hit_count,
            "top1_hits": hit_count / 2,
            "keys_saved": 50,
            "latency_ms": model.latency_ms * time_scale * rng.uniform(0.9, 1.1),
        }
        _add_values(measurements, block_values, block)
    case_values = {
        "model_memory_mb": model.memory_mb,
        "decode_memory_mb": 0,
        "vocabulary_size": 1000,
        "model_size_mb": model.memory_mb / 2,
    }
    if model.ngram_order:
        case_values["order"] = model.ngram_order
    _add_values(measurements, case_values)
    return measurements


def _add_values(measurements, values_by_metric, sample=None):
    for metric, value in values_by_metric.items():
        measurements.add(metric, value, sample)
