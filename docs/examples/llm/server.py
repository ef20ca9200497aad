"""An OpenAI-style /v1/completions in front of a gateway.

    pip install '.[client]' fastapi uvicorn torch transformers    # In the checkout.
    cd docs/examples/llm
    tensorferry up pipeline.yaml &
    uvicorn server:app &
    curl -N localhost:8000/v1/completions --json '{"prompt": "A ferry is", "stream": true}'

GATEWAY gives the gateway's address, if it is not 127.0.0.1:8001.
"""

import contextlib
import json
import os
import time
import uuid
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Any, Literal

import grpc
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, Response, StreamingResponse
from pydantic import BaseModel

from tensorferry.client import AsyncClient

Json = dict[str, Any]

HTTP_STATUS = {
    "INVALID_ARGUMENT": 400,
    "NOT_FOUND": 404,
    "RESOURCE_EXHAUSTED": 429,
    "UNAVAILABLE": 503,
    "DEADLINE_EXCEEDED": 504,
}


class Completion(BaseModel, extra="forbid"):
    model: str = "llm"
    prompt: str
    max_tokens: int = 16
    temperature: Literal[0] = 0
    stream: bool = False


@contextlib.asynccontextmanager
async def connect(app: FastAPI) -> AsyncIterator[None]:
    async with AsyncClient(os.environ.get("GATEWAY", "127.0.0.1:8001")) as app.state.client:
        yield


app = FastAPI(lifespan=connect)


async def generate(body: Completion, traceparent: str | None) -> AsyncGenerator[Json, None]:
    name = f"cmpl-{uuid.uuid4().hex}"
    head = {"id": name, "object": "text_completion", "created": int(time.time())}
    messages = app.state.client.stream(
        body.model,
        {"prompt": [body.prompt]},
        request_id=name,
        parameters={"max_tokens": body.max_tokens},
        traceparent=traceparent,
    )
    async with contextlib.aclosing(messages):
        async for message in messages:
            choice = {"index": 0, "text": message["text"].strings()[0].decode()}
            part: Json = {**head, "model": body.model, "choices": [choice]}
            choice["finish_reason"] = None
            if "finish_reason" in message:
                choice["finish_reason"] = message["finish_reason"].strings()[0].decode()
                read, written = message["usage"].numpy().tolist()
                counts = {"prompt_tokens": read, "completion_tokens": written}
                part["usage"] = {**counts, "total_tokens": read + written}
            yield part


def describe(error: Any) -> Json:
    return {"error": {"type": error.code().name, "message": error.details()}}


async def events(first: Json, rest: AsyncGenerator[Json, None]) -> AsyncIterator[str]:
    async with contextlib.aclosing(rest):
        yield f"data: {json.dumps(first)}\n\n"
        try:
            async for part in rest:
                yield f"data: {json.dumps(part)}\n\n"
            yield "data: [DONE]\n\n"
        except grpc.RpcError as error:
            yield f"data: {json.dumps(describe(error))}\n\n"


@app.post("/v1/completions")
async def complete(body: Completion, request: Request) -> Response:
    parts = generate(body, request.headers.get("traceparent"))
    try:
        # An error before the first part can still be an HTTP status.
        whole = await anext(parts)
        if body.stream:
            return StreamingResponse(events(whole, parts), media_type="text/event-stream")
        async for part in parts:
            if await request.is_disconnected():
                await parts.aclose()
            part["choices"][0]["text"] = whole["choices"][0]["text"] + part["choices"][0]["text"]
            whole = part
    except grpc.RpcError as error:
        return JSONResponse(describe(error), HTTP_STATUS.get(error.code().name, 500))
    return JSONResponse(whole)
