"""The `generate` task: a decoder continues prompts of real text."""

import json
import random
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import accumulate
from pathlib import Path
from typing import override

from nextword_bench.config.case import Case
from nextword_bench.data.default_corpus import read_split
from nextword_bench.data.prompts import Prompt, read_prompts
from nextword_bench.decoders.specs import DEFAULT_DECODER
from nextword_bench.errors import UsageError
from nextword_bench.measurement.decoder_io import GenerateInput, GenerateOutput
from nextword_bench.measurement.measurements import MeasurementSet
from nextword_bench.models.protocol import Model
from nextword_bench.system.paths import expand_user
from nextword_bench.system.redaction import is_text_placeholder
from nextword_bench.tasks.generate_runner import GenerateRunner
from nextword_bench.tasks.prompt_encoder import EncodedPrompt, PromptEncoder
from nextword_bench.tasks.prompt_pool import PromptPool, draw_prompt_pool
from nextword_bench.tasks.prompt_workload import GenerateWorkload, complete_workload
from nextword_bench.tasks.protocol import RunContext, format_data_id
from nextword_bench.tasks.token_driver import TokenDriver
from nextword_bench.verification.schema import VerificationResult
lazy from nextword_bench.entry import MeasuredModel
lazy from nextword_bench.generation.request import check_sequence_length, ignore_step
lazy from nextword_bench.measurement.prepared_call import PreparedCall
lazy from nextword_bench.verification.reference_worker import ReferenceWorker


class GenerateDriver(TokenDriver[GenerateWorkload, GenerateRunner]):
    runner_class = GenerateRunner

    @override
    def check_inputs(self, cases: Sequence[Case]) -> None:
        if any(is_text_placeholder(case.system or "") for case in cases):
            raise UsageError(
                "the system message was not stored, since the run had no --save-text; "
                "repeat its suite or all its case flags, with the original text for --system"
            )
        chat_files = set()
        for file_name, *options in dict.fromkeys((c.prompts, c.encoding, c.group_by) for c in cases):
            prompts = read_prompts(expand_user(file_name), *options) if file_name else []
            if any(prompt.messages for prompt in prompts):
                chat_files.add(file_name)
        system_files = [case.prompts for case in cases if case.system]
        if system_files and chat_files.isdisjoint(system_files):
            raise UsageError(
                f"--system applies only to chat prompts, and {system_files[0]} has none; remove it, or "
                'write the rows as {"messages": [{"role": "user", "content": "..."}]}'
            )

    @override
    def build_workload(self, case: Case, reference: ReferenceWorker, max_samples: int) -> GenerateWorkload:
        return reference.apply_function(_prepare_workload, case, max_samples)

    @override
    def evaluate_outputs(
        self,
        context: RunContext[GenerateWorkload, GenerateRunner],
        outputs: Sequence[GenerateOutput],
        measurements: MeasurementSet,
        result: VerificationResult,
    ) -> VerificationResult:
        """Add the log-probability and the repetition of the outputs."""
        if not any(output.error for output in outputs):
            items = [context.workload.get_input(sample) for sample in range(len(outputs))]
            result.measurements.extend(context.reference.measure_quality(context.case, items, outputs))
        return super().evaluate_outputs(context, outputs, measurements, result)


DRIVER = GenerateDriver


def _prepare_workload(reference: ReferenceWorker, case: Case, max_samples: int) -> GenerateWorkload:
    model = reference.load_causal_model(case)
    workload = build_generate_workload(case, model, max_samples)
    compile_kernels(case, model, workload.memory_input)
    return workload


def compile_kernels(case: Case, model: Model, item: GenerateInput) -> None:
    """Cache a local model's kernels on disk, so that no case pays the compiler's memory."""
    if case.is_local_model:
        measured_model = MeasuredModel(model)
        decoder = measured_model.make_decoder(DEFAULT_DECODER)
        call = PreparedCall(case, measured_model, decoder.decode, item, min(2, case.new_tokens))
        with call.enter_context():
            call(ignore_step)


def build_generate_workload(case: Case, model: Model, max_samples: int) -> GenerateWorkload:
    """Tokenize as many prompts as `max_samples` samples of each prompt group can use."""
    check_sequence_length(case.model, model.info.max_positions, case.prompt_tokens or 1, case.new_tokens)
    group_size = (max_samples + 1) * case.batch
    if case.prompts:
        prompts = read_prompts(expand_user(case.prompts), case.encoding, case.group_by)
        identities = [_format_prompt_identity(prompt) for prompt in prompts if not prompt.is_blank]
        data_id = format_data_id(Path(case.prompts).name, identities)
        pool = draw_prompt_pool(case, prompts, PromptEncoder(case, model), group_size)
    else:
        data_id = format_data_id("sotu-test", _read_passages())
        pool = _draw_corpus_pool(case, model, group_size)

    groups = pool.members_by_group if case.group_by else {}
    workload = GenerateWorkload(
        data_id=data_id,
        revision=model.info.revision,
        size_bytes=model.info.size_bytes,
        attention_implementation=model.info.attention_implementation,
        seed=case.seed,
        pool=[prompt.tokens for prompt in pool.prompts.values()],
        memory_input=GenerateInput([], case.seed),
        note="; ".join(pool.notes),
        prompt_indices=list(pool.prompts),
        content_spans=[prompt.content_spans for prompt in pool.prompts.values()],
        prompt_groups=tuple(groups),
        group_members=list(groups.values()),
    )
    return complete_workload(workload, case.batch, model)


def _format_prompt_identity(prompt: Prompt) -> str:
    """Return a text that changes with everything in `prompt` that a result depends on."""
    if prompt.messages is None and not prompt.group:
        return prompt.text
    return json.dumps([prompt.text, prompt.messages, prompt.group])


def _draw_corpus_pool(case: Case, model: Model, prompt_count: int) -> PromptPool:
    """Draw prompts of `prompt_tokens` tokens from the default corpus, shuffled by the seed."""
    passages = _read_passages()
    order = random.Random(case.seed).sample(range(len(passages)), len(passages))
    texts = _generate_windows(passages, order, word_count=case.prompt_tokens or 0)  # a word is 1+ tokens
    index_by_tokens: dict[tuple[int, ...], int] = {}  # prompts that are equal after truncation count once
    for index, text in zip(order, texts, strict=True):
        index_by_tokens.setdefault(tuple(model.tokenizer.encode(text)[: case.prompt_tokens]), index)
        if len(index_by_tokens) == prompt_count:
            break
    prompts = {index: EncodedPrompt(list(tokens)) for tokens, index in index_by_tokens.items()}
    return PromptPool(prompts, members_by_group={}, notes=[])


@cache
def _read_passages() -> list[str]:
    return read_split("test")


def _generate_windows(passages: list[str], indices: list[int], word_count: int) -> Iterator[str]:
    """Yield `word_count` words from the start of each passage in `indices`, continuing into later ones."""
    words = [word for passage in passages for word in passage.split()]
    starts = [0, *accumulate(len(passage.split()) for passage in passages)]
    for index in indices:
        yield " ".join(words[(starts[index] + offset) % len(words)] for offset in range(word_count))
