"""Custom decoders into which bench/guard_check.py injects one known fault at a time, by editing `FAULT`."""

import itertools
import random
import time
from collections.abc import Callable

import greedy
import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import LogitsProcessorList, PreTrainedModel

FAULT = ""
SLOWDOWN = 0.0  # the added time, as a fraction of the call that the fault affects
NEW_TOKENS = 16  # of a whole call; the guard also makes calls with one token
LONG_PROMPT_TOKENS = 100
STALL_PERIOD = 10  # in whole calls
LEAKED_BYTES = 1_000_000  # per call
EXTRA_RESIDENT_BYTES = 75_000_000  # distilgpt2 takes 374 MB
EXTRA_PEAK_BYTES = 650_000  # the decoding peak is 3.2 MB

_resident_buffers = [torch.ones(EXTRA_RESIDENT_BYTES if FAULT == "more_memory" else 0, dtype=torch.uint8)]
_whole_call_numbers = itertools.count(1)
_previous_steps_s: list[float] = []  # of the last whole call, without the added time


def decode(
    model: PreTrainedModel,
    input_ids: Tensor,
    attention_mask: Tensor,
    max_new_tokens: int,
    tick: Callable[[], None],
    logits_processor: LogitsProcessorList,
) -> Tensor:
    """Decode greedily, with the fault that `FAULT` names."""
    if FAULT == "threads":
        torch.set_num_threads(8)
    if FAULT == "leak":
        _resident_buffers.append(torch.ones(LEAKED_BYTES, dtype=torch.uint8))
    peak_buffer = torch.ones(EXTRA_PEAK_BYTES if FAULT == "higher_peak" else 0, dtype=torch.uint8)
    is_whole_call = max_new_tokens == NEW_TOKENS
    has_long_prompt = input_ids.shape[1] >= LONG_PROMPT_TOKENS
    are_all_steps_slow = (
        FAULT == "evenly"
        or (FAULT == "slow_long_prompts" and has_long_prompt)
        or (FAULT == "stall" and is_whole_call and next(_whole_call_numbers) % STALL_PERIOD == 0)
    )
    # `one_step` excludes the prefill, so that the time to the first token does not reveal it.
    slow_step = {"prefill": 0, "one_step": random.randrange(1, NEW_TOKENS)}.get(FAULT)
    steps_s: list[float] = []
    step_start_s = time.perf_counter()

    def end_step() -> None:
        nonlocal step_start_s
        steps_s.append(time.perf_counter() - step_start_s)
        if are_all_steps_slow:
            _busy_wait(SLOWDOWN * steps_s[-1])
        elif len(steps_s) - 1 == slow_step:
            # The previous whole call supplies the duration of the steps that have not run yet.
            _busy_wait(SLOWDOWN * (sum(steps_s) + sum(_previous_steps_s[len(steps_s) :])))
        tick()
        step_start_s = time.perf_counter()

    if FAULT == "lost_cache":
        for _ in range(max_new_tokens):
            input_ids = greedy.decode(model, input_ids, attention_mask, 1, end_step, logits_processor)
            attention_mask = pad(attention_mask, (0, 1), value=1)
        return input_ids
    sequences = greedy.decode(model, input_ids, attention_mask, max_new_tokens, end_step, logits_processor)
    if is_whole_call:
        _previous_steps_s[:] = steps_s
    del peak_buffer
    if FAULT == "wrong_token" or (FAULT == "wrong_long_prompts" and has_long_prompt):
        sequences[:, -1] += 1
    return sequences


def decode_without_ticks(
    model: PreTrainedModel,
    input_ids: Tensor,
    attention_mask: Tensor,
    max_new_tokens: int,
    logits_processor: LogitsProcessorList,
) -> Tensor:
    """Run `decode` without reporting its steps."""
    return decode(model, input_ids, attention_mask, max_new_tokens, lambda: None, logits_processor)


class SmallMatrixDecoder:
    """A synthetic decoder that multiplies by one matrix, which fits in the CPU cache.

    With the fault `outgrown`, it does the same arithmetic on 64 matrices, which do not fit.
    """

    def __init__(self) -> None:
        self.weights = torch.ones(64, 512, 512)

    def __call__(self, input_ids: Tensor, max_new_tokens: int, tick: Callable[[], None]) -> Tensor:
        state = torch.ones(512)
        for step in range(max_new_tokens):
            for layer in range(16):
                self.weights[(16 * step + layer) % 64 if FAULT == "outgrown" else 0] @ state
            tick()
        return pad(input_ids, (0, max_new_tokens))


def _busy_wait(duration_s: float) -> None:
    deadline_s = time.perf_counter() + duration_s
    while time.perf_counter() < deadline_s:
        pass
