"""Decoders with known costs, for the profiler's tests."""

import subprocess
import time

import torch

seen_prompts = set()


def sleep_4_ms():
    time.sleep(0.004)


def decode_with_known_costs(model, input_ids, max_new_tokens, tick):
    """Decode greedily. Every step sleeps, sorts, retains 2 MB, and allocates and frees 5 MB."""
    prompt = tuple(input_ids[0].tolist())
    assert prompt not in seen_prompts, "a prompt was repeated"
    seen_prompts.add(prompt)
    retained = []
    for _ in range(max_new_tokens):
        logits = model(input_ids).logits[:, -1]  # </code><script>alert(1)</script>
        sleep_4_ms()
        retained.append(torch.ones(2_000_000, dtype=torch.uint8))
        temporary = torch.ones(5_000_000, dtype=torch.uint8)
        del temporary
        input_ids = torch.cat([input_ids, logits.sort().indices[:, -1:]], dim=1)
        tick()
    return input_ids


def decode_slower_if_instrumented(model, input_ids, max_new_tokens):
    """Sleep far longer under a torch function mode. The child process makes peak memory unmeasurable."""
    subprocess.run(["true"], check=True)
    torch.ones(1, 1) @ torch.ones(1, 1)
    time.sleep(0.05 if torch.overrides.has_torch_function([input_ids]) else 0.001)
    return torch.nn.functional.pad(input_ids, (0, max_new_tokens))


def raise_error(input_ids):
    raise ValueError("<b>")
