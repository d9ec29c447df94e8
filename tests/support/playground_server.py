"""The playground's server on a thread of the test's process."""

import math
from contextlib import contextmanager
from threading import Thread
from types import SimpleNamespace

from nextword_bench.playground.server import create_listener, make_server


@contextmanager
def serve_processes(processes, port=0):
    with create_listener(port) as listener:
        server = make_server(processes)
        thread = Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}/"
        finally:
            server.should_exit = True
            thread.join()


def make_fake_process(name):
    """Return an in-process replacement for a `ModelProcess`, whose only suggestion is its own name."""

    async def suggest_words(text):
        words = [{"word": name, "probability": 0.5, "separator": ""}]
        return {"words": words, "prefix": "", "latency_ms": 1, "description": ""}

    async def score_text(text):
        return {"score": {"logprob": -math.inf, "token_count": 1, "unknown_count": 0}}

    return SimpleNamespace(name=name, suggest_words=suggest_words, score_text=score_text, kill=lambda: None)
