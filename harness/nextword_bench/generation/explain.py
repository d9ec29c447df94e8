"""Tables of the candidates or beams at each decoding step. `attrs["texts"]` holds the returned texts."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import pandas as pd
import torch
from torch import Tensor

from nextword_bench.data.segmentation import get_common_prefix_length
from nextword_bench.generation.beam_search import compute_beam_scores
from nextword_bench.generation.completion import Completion, generate_completions
from nextword_bench.generation.logits_recorder import Continuation, LogitsRecorder, RecordingModel
from nextword_bench.generation.request import Decoder, GenerationRequest
from nextword_bench.generation.rescoring import rescore_continuations
from nextword_bench.generation.sampling import apply_history_rules, apply_sampling_filters
from nextword_bench.generation.token_loop import decode
from nextword_bench.models.protocol import Model, Tokenizer

# By default, a step lists all of its candidates up to the first count, and otherwise the second count.
_MAX_UNTRUNCATED_CANDIDATES = 50
_TRUNCATED_CANDIDATES = 10
# This many preceding tokens determine a token's leading space, its case, and a character that it completes.
_CONTEXT_TOKENS = 8


class _Candidate(NamedTuple):
    """One row of `explain_choices`. The field names are public column names."""

    rank: int
    token: str
    token_id: int
    probability: float  # after the penalties, the temperature and the filters
    model_probability: float  # before them
    chosen: bool
    survivors: int  # the number of tokens that pass the filters at this step, listed or not


class _Beam(NamedTuple):
    """One row of `explain_beams`. The field names are public column names."""

    text: str
    token: str  # the last token
    token_id: int
    total: float  # the sum of token scores, which ranks active beams
    score: float  # the total after the length penalty, which ranks finished beams
    finished: bool
    chosen: bool  # it is a returned sequence, or a prefix of one


def explain_choices(
    model: Model,
    decoder: Decoder | None,
    request: GenerationRequest,
    seed: int | None,
    max_candidates: int | None,
) -> pd.DataFrame:
    """Return a row for each step and candidate token of greedy decoding or sampling.

    If `decoder` is None, the token loop runs on `model` and its logits are recorded. Otherwise the output
    of `decoder` is rescored with `model`.
    """
    recorder = LogitsRecorder(request, partial(_list_candidates, model.tokenizer, request, max_candidates))
    completions = _generate_and_record(model, decoder, request, seed, recorder)
    rows = [
        {"sequence": sequence_number, "step": len(prefix), **candidate._asdict()}
        for sequence_number, completion in enumerate(completions, 1)
        for prefix in _iter_prefixes(completion.tokens)
        for candidate in recorder.records[prefix]
    ]
    return _build_table(rows, completions)


def explain_beams(model: Model, request: GenerationRequest, seed: int | None) -> pd.DataFrame:
    """Return a row for each beam that was expanded at a step, and for each final hypothesis."""
    strategy, prompt = request.strategy, request.tokens[0].tolist()

    def compute_token_score(logits: Tensor, history: Tensor, token: int) -> float:
        return float(compute_beam_scores(logits, history, request)[0, token])

    recorder = LogitsRecorder(request, compute_token_score)
    # `num_return_sequences` does not affect the search, so it can be raised to return every hypothesis.
    return_all = strategy.model_copy(update={"num_return_sequences": strategy.num_beams})
    hypotheses = _generate_and_record(model, None, replace(request, strategy=return_all), seed, recorder)
    completions = hypotheses[: strategy.num_return_sequences]
    chosen_prefixes = {prefix for completion in completions for prefix in _iter_prefixes(completion.tokens)}

    # With more beams than candidates, the surplus rows hold duplicates, ended sequences and banned tokens.
    is_finished_by_beam = {
        tokens: False
        for tokens in recorder.expanded_continuations
        if tokens and set(tokens).isdisjoint(request.end_tokens)
    }
    is_finished_by_beam |= {tuple(hypothesis.tokens): True for hypothesis in hypotheses}
    totals: dict[Continuation, float] = {(): 0.0}
    beams_by_step: dict[int, list[_Beam]] = {}
    for tokens, is_finished in is_finished_by_beam.items():
        total = totals[tokens] = totals.get(tokens[:-1], -math.inf) + recorder.records.get(tokens, -math.inf)
        if total > -math.inf:
            beam = _Beam(
                text=model.tokenizer.decode(tokens, prefix=prompt),
                token=_decode_token(model.tokenizer, [*prompt, *tokens[:-1]], tokens[-1]),
                token_id=tokens[-1],
                total=total,
                score=total / len(tokens) ** strategy.length_penalty,
                finished=is_finished,
                chosen=tokens in chosen_prefixes,
            )
            beams_by_step.setdefault(len(tokens), []).append(beam)
    rows = [
        {"step": step, "rank": rank, **beam._asdict()}
        for step in sorted(beams_by_step)
        for rank, beam in enumerate(sorted(beams_by_step[step], key=lambda beam: -beam.total), 1)
    ]
    return _build_table(rows, completions)


@torch.inference_mode()
def _generate_and_record[Record](
    model: Model,
    decoder: Decoder | None,
    request: GenerationRequest,
    seed: int | None,
    recorder: LogitsRecorder[Record],
) -> list[Completion]:
    """Generate the completions and fill `recorder`. See `explain_choices` for `decoder`."""
    recording_decoder = partial(decode, RecordingModel(model, recorder.record_step))
    completions = generate_completions(
        model, recording_decoder if decoder is None else decoder, request, request.tokens.tolist(), seed
    )
    continuations = [tuple(completion.tokens) for completion in completions]
    if decoder is not None:
        for step in rescore_continuations(model, request.repeat_rows(len(continuations)), continuations):
            recorder.record_step(step.history, step.logits)
    recorder.record_last_tokens(continuations)
    return completions


def _list_candidates(
    tokenizer: Tokenizer,
    request: GenerationRequest,
    max_candidates: int | None,
    logits: Tensor,
    history: Tensor,
    chosen_token: int,
) -> list[_Candidate]:
    """Return the best tokens that pass the filters, and `chosen_token` even if it is not among them."""
    (scores,) = apply_sampling_filters(apply_history_rules(logits, history, request), request.strategy)
    survivor_count = int(scores.isfinite().sum())
    if not max_candidates:
        is_truncated = survivor_count > _MAX_UNTRUNCATED_CANDIDATES
        max_candidates = _TRUNCATED_CANDIDATES if is_truncated else survivor_count
    ranked_tokens = scores.argsort(descending=True, stable=True).tolist()
    listed_indices = {*range(min(survivor_count, max_candidates)), ranked_tokens.index(chosen_token)}
    probabilities, model_probabilities = scores.softmax(-1).nan_to_num(), logits[0].softmax(-1)
    context = history[0].tolist()

    candidates = []
    for index in sorted(listed_indices):
        token = ranked_tokens[index]
        candidate = _Candidate(
            rank=index + 1,
            token=_decode_token(tokenizer, context, token),
            token_id=token,
            probability=float(probabilities[token]),
            model_probability=float(model_probabilities[token]),
            chosen=token == chosen_token,
            survivors=survivor_count,
        )
        candidates.append(candidate)
    return candidates


def _decode_token(tokenizer: Tokenizer, context: list[int], token: int) -> str:
    """Return the text that `token` adds to `context`. A multi-token character belongs to its last token."""
    recent_tokens = context[-_CONTEXT_TOKENS:]
    text_before, text_after = tokenizer.decode(recent_tokens), tokenizer.decode([*recent_tokens, token])
    return text_after[get_common_prefix_length(text_before, text_after) :]


def _iter_prefixes(tokens: Sequence[int]) -> Iterator[Continuation]:
    return (tuple(tokens[: length + 1]) for length in range(len(tokens)))


def _build_table(rows: list[dict[str, Any]], completions: list[Completion]) -> pd.DataFrame:
    table = pd.DataFrame(rows)
    table.attrs["texts"] = [completion.text for completion in completions]
    return table
