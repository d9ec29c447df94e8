"""Starts the model processes and the web server, and stops them together."""

import socket
from collections.abc import Sequence
from concurrent.futures import as_completed
from contextlib import ExitStack, closing
from functools import partial
from threading import Thread

import uvicorn

from nextword_bench.errors import UsageError
from nextword_bench.playground.model_process import ModelProcess
from nextword_bench.playground.model_service import ModelService
lazy from nextword_bench.playground.app import make_app  # imports torch, while the models are loading


def serve_playground(models: Sequence[str], device: str, port: int, tokenizer: str | None = None) -> None:
    """Serve `models` on `port` until Ctrl-C, or until every model has failed to load."""
    with create_listener(port) as listener, ExitStack() as stack:
        processes = [
            stack.enter_context(closing(ModelProcess(name, partial(ModelService, name, device, tokenizer))))
            for name in models
        ]
        server = make_server(processes)
        print(f"Open http://127.0.0.1:{listener.getsockname()[1]}/ in a browser. Ctrl-C stops.", flush=True)
        Thread(target=_print_load_results, args=(processes, server), daemon=True).start()
        server.run([listener])
        if all(process.load_result.done() and process.load_result.result() for process in processes):
            raise UsageError(processes[0].load_result.result()["error"])


def create_listener(port: int) -> socket.socket:
    try:
        listener = socket.create_server(("127.0.0.1", port))
    except (OSError, OverflowError) as error:
        cause = str(error.strerror).partition(" (")[0] if isinstance(error, OSError) else "no such port"
        raise UsageError(f"cannot listen on port {port} ({cause}); leave out --port for a free one") from None
    # Connections inherit this. Without it, a response waits 40 ms for the previous one to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def make_server(processes: Sequence[ModelProcess]) -> uvicorn.Server:
    return _Server(
        uvicorn.Config(make_app(processes), log_level="warning", lifespan="off", ws="none"), processes
    )


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, processes: Sequence[ModelProcess]) -> None:
        super().__init__(config)
        self._processes = processes

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Kill the models first: uvicorn waits for open responses, which may wait for a model to load."""
        for process in self._processes:
            process.kill()
        await super().shutdown(sockets)


def _print_load_results(processes: Sequence[ModelProcess], server: uvicorn.Server) -> None:
    """Print the result of every model as it loads, and stop `server` if all of them failed."""
    names_by_future = {process.load_result: process.name for process in processes}
    failure_count = 0
    for future in as_completed(names_by_future):
        error = future.result().get("error")
        failure_count += error is not None
        server.should_exit |= failure_count == len(processes)
        if not server.should_exit:
            status = f"unavailable: {error}" if error else "ready"
            print(f"{names_by_future[future]} is {status}", flush=True)
