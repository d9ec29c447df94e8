"""Runs a probe in the decoder's worker."""

import sys
import textwrap
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from nextword_bench.config.case import Case
from nextword_bench.entry import DecodeFunction, MeasuredModel
from nextword_bench.generation.request import GenerationRequest, ignore_step
from nextword_bench.measurement.prepared_call import PreparedCall
from nextword_bench.system.redaction import redact_text
from nextword_bench.verification.probes import Probe, ProbeResult, ScoreSummary, SyntheticScoreConfig
from nextword_bench.verification.scores import (
    NEGLIGIBLE_SCORE,
    hash_sequence,
    summarize_scores,
    synthesize_acceptance_scores,
    synthesize_scores,
)

_MATRIX_PRODUCTS = {"linear", "addmm", "matmul", "__matmul__", "mm", "bmm", "einsum"}
_MAX_ERROR_LENGTH = 160


def run_probe(probe: Probe, case: Case, model: MeasuredModel, decode: DecodeFunction) -> ProbeResult:
    """Call `decode` on `probe`. An exception is returned as `error`, since a decoder may reject the input."""
    recorder, tracer = _ScoreRecorder(model.pad_token, probe.score_config), _DtypeTracer()

    try:
        call = PreparedCall(
            case.model_copy(update={"strategy": probe.strategy}),
            model,
            decode,
            probe.item,
            probe.new_tokens,
            logits_processor=recorder if probe.records_scores else None,
        )
        with ExitStack() as stack:
            stack.enter_context(call.enter_context())
            if "torch._dynamo" in sys.modules:  # compiling for each probe's shape would take minutes
                stack.enter_context(torch.compiler.set_stance("eager_on_recompile"))
            if probe.traces_dtypes:
                stack.enter_context(tracer)
            sequences = call(ignore_step)
    except Exception as error:
        message = redact_text(f"{type(error).__name__}: {error}")
        return ProbeResult(error=textwrap.shorten(message, _MAX_ERROR_LENGTH, placeholder="…"))
    output = call.parse_output(sequences)
    if output.error:
        return ProbeResult(output, computes_in_float32=tracer.computes_in_float32)
    request = call.request.repeat_rows(call.request.strategy.num_return_sequences)
    padding = {request.pad_token, *request.end_tokens, *model.end_tokens}
    return ProbeResult(
        output,
        summaries=_look_up_steps(recorder.summaries, request, output.rows),
        call_counts=_look_up_steps(dict(recorder.call_counts), request, output.rows),
        has_float32_scores=recorder.dtypes == {torch.float32},
        has_banned_tokens=recorder.has_banned_tokens,
        has_unpadded_rows=any(
            set(sequence[request.prompt_width + len(row) :]) - padding
            for sequence, row in zip(sequences.tolist(), output.rows, strict=True)
        ),
        computes_in_float32=tracer.computes_in_float32,
    )


class _ScoreRecorder:
    """A logits processor that records each sequence's last scores. Earlier ones may be a draft model's."""

    def __init__(self, pad_token: int, score_config: SyntheticScoreConfig | None) -> None:
        self._pad_token, self._score_config = pad_token, score_config
        self.summaries: dict[int, ScoreSummary] = {}  # by the sequence's hash
        self.call_counts = Counter[int]()
        self.dtypes: set[torch.dtype] = set()
        self.has_banned_tokens = False

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        self.dtypes.add(scores.dtype)
        self.has_banned_tokens |= bool(scores.min() <= NEGLIGIBLE_SCORE)
        hashes = [hash_sequence(row, self._pad_token) for row in input_ids.tolist()]
        token_ids, grouped_scores = summarize_scores(scores.float())
        summaries = map(ScoreSummary, token_ids.tolist(), grouped_scores.tolist(), strict=True)
        self.summaries.update(zip(hashes, summaries, strict=True))
        self.call_counts.update(set(hashes))
        if self._score_config is None:
            return scores
        if self._score_config.tests_acceptance:
            counts = [self.call_counts[sequence_hash] for sequence_hash in hashes]
            synthetic = synthesize_acceptance_scores(self._score_config, hashes, counts, scores.shape[1])
        else:
            synthetic = synthesize_scores(self._score_config, hashes, scores.shape[1])
        return synthetic.to(scores.device)


def _look_up_steps[T](
    by_hash: dict[int, T], request: GenerationRequest, rows: Sequence[list[int]]
) -> list[list[T]] | None:
    """Return the value for the sequence before each token of `rows`, or None if any is missing."""
    try:
        return [
            [by_hash[hash_sequence(prompt + row[:i], request.pad_token)] for i in range(len(row))]
            for prompt, row in zip(request.tokens.tolist(), rows, strict=True)
        ]
    except KeyError:
        return None


class _DtypeTracer(TorchFunctionMode):
    """Detects a decoder that keeps 16-bit weights or caches when it is given a float32 model."""

    def __init__(self) -> None:
        super().__init__()
        self._has_matrix_product = self._has_low_precision = False

    @property
    def computes_in_float32(self) -> bool:
        """Whether a matrix product was traced and no 16-bit tensor. Arithmetic outside torch gives False."""
        return self._has_matrix_product and not self._has_low_precision

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        result = function(*args, **kwargs or {})
        if isinstance(result, Tensor) and result.is_floating_point():
            self._has_low_precision |= result.dtype.itemsize < 4
            self._has_matrix_product |= getattr(function, "__name__", "") in _MATRIX_PRODUCTS
        return result
