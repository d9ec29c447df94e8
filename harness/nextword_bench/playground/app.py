"""The playground's ASGI application: the static page and three endpoints."""

import asyncio
import sys
from collections.abc import AsyncIterator, Sequence
from pathlib import Path
from typing import Annotated

import torch
from pydantic import BaseModel, Field, ValidationError
from pydantic_core import to_json
from starlette.applications import Starlette
from starlette.datastructures import Headers, MutableHeaders
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, PlainTextResponse, Response, StreamingResponse
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp, Receive, Scope, Send
from starlette.types import Message as Event

from nextword_bench.config.strategy import Strategy
from nextword_bench.errors import UsageError
from nextword_bench.generation.sampling import apply_sampling_filters, draw_noise, select_tokens
from nextword_bench.playground.model_process import ModelProcess
from nextword_bench.playground.model_service import SUGGESTION_COUNT, Message

MAX_CHARACTERS = 10_000  # scoring a text cannot be interrupted
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "Cache-Control": "no-cache",
}


class _TextRequest(BaseModel):
    text: str


class _SamplingRequest(BaseModel):
    probabilities: list[Annotated[float, Field(ge=0, le=1)]] = Field(
        min_length=1, max_length=SUGGESTION_COUNT
    )
    strategy: dict[str, float]


def make_app(processes: Sequence[ModelProcess]) -> Starlette:
    async def list_models(request: Request) -> Response:
        return JSONResponse(_describe_models(processes))

    async def predict_words(request: Request) -> Response:
        text = _TextRequest.model_validate_json(await request.body()).text
        if len(text) > MAX_CHARACTERS:
            raise UsageError(f"the text has {len(text):,} characters; shorten it to {MAX_CHARACTERS:,}")
        return StreamingResponse(_stream_results(processes, text), media_type="application/x-ndjson")

    return Starlette(
        routes=[
            Route("/models", list_models),
            Route("/predictions", predict_words, methods=["POST"]),
            Route("/sample", _sample_word, methods=["POST"]),
            Mount("/", StaticFiles(directory=Path(__file__).parent / "static", html=True)),
        ],
        middleware=[
            # A request for another host name comes from another site, by DNS rebinding.
            Middleware(TrustedHostMiddleware, allowed_hosts=["127.0.0.1", "localhost"]),
            Middleware(_SameOriginMiddleware),
        ],
        exception_handlers=dict.fromkeys((UsageError, ValidationError, ClientDisconnect), _reject_request),
    )


def _describe_models(processes: Sequence[ModelProcess]) -> Message:
    return {"names": [process.name for process in processes], "suggestion_count": SUGGESTION_COUNT}


async def _stream_results(processes: Sequence[ModelProcess], text: str) -> AsyncIterator[bytes]:
    """Yield every model's suggestions and then its score, as JSON lines in order of completion.

    The first line lists the models, since the page may have been loaded from an earlier server on this port.
    They share one response: a browser opens at most six connections, and slow models could occupy them all.
    The page aborts the response at the next keystroke, which cancels the requests that have not started.
    """
    results: asyncio.Queue[Message] = asyncio.Queue()

    async def query_model(index: int, process: ModelProcess) -> None:
        results.put_nowait({"model": index} | await process.suggest_words(text))
        results.put_nowait({"model": index} | await process.score_text(text))

    tasks = [asyncio.create_task(query_model(index, process)) for index, process in enumerate(processes)]
    try:
        yield to_json(_describe_models(processes)) + b"\n"
        for _ in range(2 * len(processes)):
            yield to_json(await results.get(), inf_nan_mode="strings") + b"\n"
    finally:
        for task in tasks:
            task.cancel()


async def _sample_word(request: Request) -> Response:
    """Apply the token loop's sampling filters to the posted probabilities, and sample one index."""
    body = _SamplingRequest.model_validate_json(await request.body())
    strategy = Strategy.from_keywords({"do_sample": True} | body.strategy)
    # Words whose probabilities are all 0, as an ARPA file may have them, become equally likely.
    probabilities = torch.tensor([body.probabilities], dtype=torch.float64).clamp(min=sys.float_info.min)
    scores = apply_sampling_filters(probabilities.log().float(), strategy)
    index = select_tokens(scores, draw_noise(scores, strategy))
    # In float32, a low temperature would round words to 0 that no filter removed.
    return JSONResponse({"probabilities": scores[0].double().softmax(-1).tolist(), "index": int(index)})


def _reject_request(request: Request, error: Exception) -> Response:
    return PlainTextResponse(str(error), status_code=400)


class _SameOriginMiddleware:
    """Rejects cross-origin requests, and sets a Content-Security-Policy that allows only this origin."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(event: Event) -> None:
            if event["type"] == "http.response.start":
                MutableHeaders(scope=event).update(_HEADERS)
            await send(event)

        headers = Headers(scope=scope)
        origin = f"http://{headers['host']}"
        rejection = PlainTextResponse("cross-origin requests are not allowed", status_code=403)
        app = self._app if headers.get("origin", origin) == origin else rejection
        await app(scope, receive, send_with_headers)
