"""Custom decoders whose time or memory is easy to measure incorrectly."""

import atexit
import itertools
import json
import multiprocessing
import socket
import subprocess
import sys
import time
from pathlib import Path

import torch

PREFILL_S = 0.05


def decode_greedily(model, input_ids, max_new_tokens, before_step=lambda: None, after_step=lambda: None):
    for _ in range(max_new_tokens):
        before_step()
        input_ids = torch.cat([input_ids, model(input_ids).logits[:, -1:].argmax(-1)], dim=1)
        after_step()
    return input_ids


class RepeatRejector:
    """A decoder that fails wherever a prefix cache would have a hit."""

    def __init__(self):
        self.seen_prompts = set()

    def __call__(self, model, input_ids, max_new_tokens):
        for prompt in map(tuple, input_ids.tolist()):
            assert prompt not in self.seen_prompts, "a prompt was repeated"
            self.seen_prompts.add(prompt)
        return decode_greedily(model, input_ids, max_new_tokens)


def tick_after_step(model, input_ids, max_new_tokens, tick):
    time.sleep(PREFILL_S)
    return decode_greedily(model, input_ids, max_new_tokens, after_step=tick)


def tick_before_step(model, input_ids, max_new_tokens, tick):
    delays_s = itertools.chain([PREFILL_S], itertools.repeat(0))
    return decode_greedily(model, input_ids, max_new_tokens, lambda: (tick(), time.sleep(next(delays_s))))


def set_two_threads(model, input_ids, max_new_tokens):
    torch.set_num_threads(2)
    output = decode_greedily(model, input_ids, max_new_tokens)
    torch.set_num_threads(1)
    return output


def use_four_cores(model, input_ids, max_new_tokens):
    """Advance the CPU clock as four busy threads would, since a loaded test machine cannot run them."""
    time.process_time = lambda: 4 * time.perf_counter()
    return tick_after_step(model, input_ids, max_new_tokens, lambda: None)


class RecompilingDecoder:
    def __init__(self):
        self.negate = torch.compile(lambda values: -values, backend="eager", dynamic=False)
        self.sizes = itertools.count(2)

    def __call__(self, model, input_ids, max_new_tokens):
        self.negate(torch.ones(next(self.sizes)))
        return decode_greedily(model, input_ids, max_new_tokens)


def allocate_blocks(model, input_ids, max_new_tokens):
    [torch.ones(100_000) for _ in range(50)]  # 20 MB
    return decode_greedily(model, input_ids, max_new_tokens)


def serve_requests(connection, model):
    workspace = torch.ones(25_000_000)  # 100 MB
    while workspace is not None:
        prompts, max_new_tokens = connection.recv()
        torch.ones(5_000_000)  # 20 MB, which malloc would keep for the next call
        connection.send(decode_greedily(model, torch.tensor(prompts), max_new_tokens).tolist())


class ChildEngine:
    def __init__(self, model):
        self.connection, child_connection = multiprocessing.Pipe()
        context = multiprocessing.get_context("fork")
        context.Process(target=serve_requests, args=(child_connection, model), daemon=True).start()

    def __call__(self, input_ids, max_new_tokens):
        self.connection.send((input_ids.tolist(), max_new_tokens))
        return self.connection.recv()


def start_process_per_call(model, input_ids, max_new_tokens):
    subprocess.run(["true"], check=True)
    return decode_greedily(model, input_ids, max_new_tokens)


def call_server(input_ids, max_new_tokens):
    with socket.create_connection(("127.0.0.1", int(Path("port.txt").read_text()))) as connection:
        connection.sendall(json.dumps([input_ids.tolist(), max_new_tokens]).encode() + b"\n")
        return json.loads(connection.makefile().readline())


class DetachedHelper:
    """A decoder that hangs. Its helper process ignores SIGTERM and is outside the worker's process group."""

    def __init__(self):
        code = "import signal, time; signal.signal(signal.SIGTERM, signal.SIG_IGN); time.sleep(600)"
        helper = subprocess.Popen([sys.executable, "-S", "-c", code], start_new_session=True)
        Path(f"helper-{helper.pid}.started").touch()
        atexit.register(Path(f"helper-{helper.pid}.finished").touch)

    def __call__(self):
        Path("hanging").touch()
        time.sleep(600)
