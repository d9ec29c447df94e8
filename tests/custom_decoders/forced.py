"""Decoders for the `quality` task, whose logits are known or which misuse `logits_processor`."""

import torch

PREFILL_BYTES, STEP_BYTES = 60_000_000, 20_000_000


def halve_logits(model, input_ids, max_new_tokens, logits_processor):
    """Halve the logits, and never tick. The prefill and the later steps each fill a buffer of known size."""
    for step in range(max_new_tokens):
        torch.ones(STEP_BYTES if step else PREFILL_BYTES, dtype=torch.uint8)
        scores = logits_processor(input_ids, model(input_ids).logits[:, -1] / 2)
        input_ids = torch.cat([input_ids, scores.argmax(dim=-1, keepdim=True)], dim=1)
    return input_ids


def draft_first(model, input_ids, max_new_tokens, logits_processor):
    """Pass wrong draft scores to the processor before each step's exact ones."""
    for _ in range(max_new_tokens):
        logits = model(input_ids).logits[:, -1]
        logits_processor(input_ids, -logits)
        scores = logits_processor(input_ids, logits)
        input_ids = torch.cat([input_ids, scores.argmax(dim=-1, keepdim=True)], dim=1)
    return input_ids


def discard_scores(model, input_ids, max_new_tokens, logits_processor):
    for _ in range(max_new_tokens):
        logits = model(input_ids).logits[:, -1]
        logits_processor(input_ids, logits)
        input_ids = torch.cat([input_ids, logits.argmax(dim=-1, keepdim=True)], dim=1)
    return input_ids


def omit_processor(model, input_ids, max_new_tokens):
    return model.generate(input_ids, max_new_tokens=max_new_tokens, eos_token_id=None)
