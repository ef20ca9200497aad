"""Stages for the tests of graphs, batches, async handlers and hooks."""

import asyncio
import gc
import os
import re
import time
from pathlib import Path

import numpy as np

import tensorferry
from handlers import HERE, note


def rename(message, request):
    """Gives its tensor `take`, doubled, the name `give`."""
    note(f"{request.options['give']} {request.id}")
    return {request.options["give"]: message[request.options["take"]].numpy() * 2}


def scribble(message, request):
    """Writes to its input wherever that seems allowed, and gives what it saw before and after."""
    name = request.options["name"]
    time.sleep(request.options["delay"])
    array = message["x"].numpy()
    seen = array.sum()
    if array.flags.writeable:
        array[:] = 0
    return {name: np.array([seen]), f"{name} path": message.path}


def report(message):
    return {"from": message.stage, "names": sorted(message), **message}


def add_up(message):
    total = sum(tensor.numpy().sum() for tensor in message.values())
    heap = re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1]
    return {"sum": np.array(total), "heap": np.array(int(heap) * 1024)}


def choose(message, request):
    for to in request.parameters["to"]:
        request.emit({"x": np.array([len(to)])}, to=to)


class Count:
    def __call__(self, message, request):
        request.state["n"] = request.state.get("n", 0) + 1

    def end(self, request):
        return {"count": np.array([request.state.get("n", 0)])}


def in_batches(messages, requests):
    note("batch " + ",".join(request.id for request in requests))
    while any(r.parameters.get("hold") for r in requests) and not (HERE / "go").exists():
        time.sleep(0.005)
    for request in requests:
        request.state["seen"] = True
        if request.parameters.get("emit"):
            request.emit({"early": request.empty(1, "int8")})
    if any(request.parameters.get("raise") for request in requests):
        raise RuntimeError("the whole batch")
    if any(request.parameters.get("short") for request in requests):
        return []
    return [
        tensorferry.InvalidArgument("negative")
        if x[0] < 0
        else {"y": x * 2, "size": np.array(len(messages))}
        for x in (message["x"].numpy() for message in messages)
    ]


async def in_async_batches(messages, requests):
    return await asyncio.to_thread(in_batches, messages, requests)


async def async_tokens(message, request):
    asked = request.parameters
    try:
        await asyncio.sleep(asked.get("sleep", 0))
        for index in range(asked["n"]):
            output = {"t": np.full(asked.get("words", 1), index)}
            if asked.get("how") == "emit_async":
                await request.emit_async(output)
            elif asked.get("how") == "emit":
                request.emit(output)
            else:
                yield output
        if asked.get("fail"):
            raise tensorferry.InvalidArgument("as asked")
    finally:
        note(f"left {request.id}")


class Meeting:
    """No request ends until `count` are in flight."""

    def __init__(self, count):
        self.loop = asyncio.get_running_loop()
        self.count = count
        self.full = asyncio.Event()

    async def __call__(self, message):
        assert asyncio.get_running_loop() is self.loop
        self.count -= 1
        if self.count == 0:
            self.full.set()
        await self.full.wait()
        return {"y": await self.double(message["x"].numpy())}

    @tensorferry.batched(max=8, wait=60)
    def double(self, arrays):
        return [
            ValueError("odd one") if a[0] == 3 else np.array([a[0] * 2, len(arrays)])
            for a in arrays
        ]


class Hooks:
    def __call__(self, message, request):
        note(f"call {request.id}")
        request.state["mine"] = request.id
        if request.parameters.get("fail"):
            raise RuntimeError("as asked")
        return {"env": os.environ.get("MINE", ""), "replica": np.array(request.replica)}

    def end(self, request):
        note(f"end {request.id}")

    def cancel(self, request):
        note(f"cancel {request.state['mine']}")

    def health(self):
        if (HERE / "raise").exists():
            raise RuntimeError("no GPU")
        return not (HERE / "sick").exists()

    def close(self):
        note("closed")


class AsyncHooks(Hooks):
    async def __call__(self, message, request):
        return super().__call__(message, request)

    async def end(self, request):
        super().end(request)

    async def cancel(self, request):
        await asyncio.sleep(0.01)
        super().cancel(request)

    async def health(self):
        return super().health()

    async def close(self):
        super().close()


class OtherMethods:
    def __call__(self, message):
        return message

    def close(self, what):
        raise AssertionError

    def cancel(self):
        raise AssertionError


SHARED = np.zeros((8, 100_000), np.int64)


async def reuses_an_array(message):
    for _ in range(3):
        SHARED[0] = message["x"].numpy()[0]
        yield {"y": SHARED[0]}


def _rows(messages):
    for row, message in zip(SHARED, messages, strict=False):
        row[:] = message["x"].numpy()[0]
    return [{"y": row} for row in SHARED[: len(messages)]]


async def reuses_rows(messages):
    return _rows(messages)


reuses_rows_when_batched = tensorferry.batched(max=2, wait=0)(_rows)


def reuses_in_a_list(message):
    SHARED[0] = message["x"].numpy()[0]
    return [{"y": SHARED[0]}] * 6


def _refuse(messages):
    gc.disable()
    try:
        raise ValueError("bad")
    except ValueError as error:
        results = [error] * len(messages)
    if messages[0]["x"].numpy()[0]:
        raise results[0]
    return results


def refuses(messages):
    return _refuse(messages)


async def refuses_async(messages):
    return _refuse(messages)


refuses_when_batched = tensorferry.batched(max=2)(_refuse)


async def hangs(messages):
    try:
        note("hanging")
        await asyncio.sleep(10**6)
    finally:
        note("ended")
