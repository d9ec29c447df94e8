"""Runs one model in its own process, so that it shares no interpreter lock or queue with the others."""

import asyncio
import multiprocessing
import os
import signal
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, ThreadPoolExecutor
from threading import Thread

from nextword_bench.errors import UsageError
from nextword_bench.playground.model_service import Message, ModelService

_PROCESS_EXIT_MESSAGE = (
    "the model's process exited; restart the playground, with fewer models if memory ran out"
)

_service: ModelService  # set in the model's process only


class ModelProcess:
    """A model's process, which starts loading at once.

    A failed request gives `{"error": reason}`, with `"is_fatal": True` if every later one will fail too.
    """

    def __init__(self, name: str, create_service: Callable[[], ModelService]) -> None:
        self.name = name
        self._executor = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _initialize_process)
        # A process pool prefetches calls, which then cannot be cancelled. Those that wait here can.
        self._request_queue = ThreadPoolExecutor(1)
        self.load_result = self._request_queue.submit(self._call_in_process, _load_service, create_service)

    async def suggest_words(self, text: str) -> Message:
        return await self._enqueue_request(_suggest_words, text)

    async def score_text(self, text: str) -> Message:
        return await self._enqueue_request(_score_text, text)

    def kill(self) -> None:
        """Kill the process, so that every pending and later request fails at once."""
        self._executor.kill_workers()

    def close(self) -> None:
        self.kill()
        self._request_queue.shutdown(cancel_futures=True)

    def _enqueue_request(self, handler: Callable[[str], Message], text: str) -> asyncio.Future[Message]:
        def run_request() -> Message:
            load_error = self.load_result.result()
            return load_error | {"is_fatal": True} if load_error else self._call_in_process(handler, text)

        return asyncio.wrap_future(self._request_queue.submit(run_request))

    def _call_in_process[T](self, function: Callable[[T], Message], argument: T) -> Message:
        try:
            return self._executor.submit(_catch_errors, function, argument).result()
        except BrokenExecutor, RuntimeError:  # `submit` raises the latter after `kill`
            return {"error": _PROCESS_EXIT_MESSAGE, "is_fatal": True}


def _initialize_process() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the server handles Ctrl-C, and then kills this process
    # Under `spawn`, every lock that a library creates here would be reported as leaked at exit.
    if "fork" in multiprocessing.get_all_start_methods():  # Windows has neither `fork` nor such reports
        multiprocessing.set_start_method("fork", force=True)
    Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """Exit when the server does: a pool's worker would otherwise outlive a server that was killed."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _catch_errors[T](function: Callable[[T], Message], argument: T) -> Message:
    """Call `function`, and convert an exception to a message here, since it may not be picklable."""
    try:
        return function(argument)
    except UsageError as error:
        return {"error": str(error)}
    except Exception as error:
        return {"error": f"{type(error).__name__}: {error}"}


def _load_service(create_service: Callable[[], ModelService]) -> Message:
    global _service
    _service = create_service()
    return {}


def _suggest_words(text: str) -> Message:
    return _service.suggest_words(text)


def _score_text(text: str) -> Message:
    return _service.score_text(text)
