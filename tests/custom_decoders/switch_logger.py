"""A decoder that logs, during its timed calls, the context switches of rank 1 of a launch."""

import os
from pathlib import Path

import psutil


def decode(model, input_ids, attention_mask, max_new_tokens):
    assert "WORLD_SIZE" not in os.environ
    launcher = psutil.Process().parents()[2]  # the parent of rank 0, which is the parent of the fork server
    (rank_one,) = (process for process in launcher.children() if process.environ().get("RANK") == "1")
    processes = [rank_one, *rank_one.children(recursive=True)]
    thread_ids = [thread.id for process in processes for thread in process.threads()]
    switch_count = sum(sum(psutil.Process(thread_id).num_ctx_switches()) for thread_id in thread_ids)
    with Path("switches.txt").open("a") as log:
        print(switch_count, rank_one.status(), file=log)
    return model.generate(
        input_ids, attention_mask=attention_mask, max_new_tokens=max_new_tokens, eos_token_id=None
    )
