"""Stages for the tests of pipelines."""

import contextlib
import ctypes
import json
import logging
import os
import subprocess
import threading
import time
import weakref
from pathlib import Path

import numpy as np

import tensorferry

HERE = Path(__file__).parent


def note(line):
    with (HERE / "notes").open("a") as notes:
        print(line, file=notes)


def describe(message, request):
    logging.info("described")
    facts = {name: getattr(request, name) for name in ("id", "traceparent", "parameters")}
    facts |= {"options": request.options, "remaining": request.remaining, "path": message.path}
    return {"facts": json.dumps(facts)}


def count(message, request):
    """Streams n numbers, each with `size` bytes."""
    for index in range(request.parameters["n"]):
        note(f"count {index}")
        yield {"i": np.array(index), "pad": np.zeros(request.parameters.get("size", 0), np.uint8)}
    if request.parameters.get("fail"):
        raise RuntimeError("after the last")


def fail_when_told(message, request):
    """Yields its message, and fails once a file says go."""
    yield message
    while not (HERE / "go").exists():
        time.sleep(0.01)
    raise RuntimeError("as told")


def misbehave(message, request):
    match request.parameters["how"]:
        case "raise":
            raise ValueError("boom\nx" + "é" * request.parameters.get("length", 0))
        case "refuse":
            raise tensorferry.InvalidArgument("not that")
        case "exit":
            raise SystemExit(3)
        case "nothing":
            return None
        case "number":
            return 7
        case "object":
            return {"y": object()}
        case "swallow":
            try:
                request.emit({"y": object()})
            except tensorferry.Error:
                return {"y": np.zeros(2, np.float32)}
        case "dtype":
            return {"y": np.zeros(2, np.int8)}
        case "complex":
            return {"y": np.zeros(2, np.complex64)}
        case "parts":
            return [{"a": np.array([1])}, {"b": np.array([2])}]
    return {"y": np.zeros(2, np.float32)}


def hold(message, request):
    """Holds the request if it names this stage, until it is cancelled or a file says go."""
    if request.parameters.get("at") == request.options["name"]:
        note(f"holding {request.id} {os.getpid()}")
        while not (HERE / "go").exists():
            if request.wait_cancelled(0.01):
                note(f"cancelled {request.id}")
                break
    return message


def thrice(message):
    yield from [message] * 3


def to_gpu(message):
    from stand_in import DeviceArray, Driver

    return {"x": DeviceArray(Driver(), message["x"].numpy()), "note": "from a GPU"}


def twins(message):
    yield from [{"x": message["x"], "y": message["x"]}] * 40


def whoami(message):
    return {"pid": np.array(os.getpid()), "path": message.path, **message}


def stubborn(message):
    note("stuck")
    time.sleep(600)


def grow(message, request):
    return {"y": np.zeros(request.parameters["size"], np.uint8)}


class Gather:
    """Keeps the numbers of each request, and notes how many calls overlap."""

    def __init__(self, scale):
        note("loaded")
        self.scale = scale
        self.lock = threading.Lock()
        self.running = self.most = 0

    def __call__(self, message, request):
        with self.lock:
            self.running += 1
            self.most = max(self.most, self.running)
        time.sleep(0.002)
        if not request.state:
            request.state["token"] = token = set()
            weakref.finalize(token, note, f"freed {request.id}")
        request.state.setdefault("seen", []).append(int(message["i"].numpy()) * self.scale)
        with self.lock:
            self.running -= 1

    def end(self, request):
        out = request.empty(len(request.state["seen"]), "int64")
        out.numpy()[:] = request.state["seen"]
        return {"seen": out, "most": np.array(self.most)}, b"the end"


class Hoard:
    def __init__(self):
        self.kept = []

    def __call__(self, message, request):
        if request.parameters.get("keep"):
            self.kept.append(message)
        if request.parameters.get("thin"):
            del self.kept[::2]
        return [{}, {}] if request.parameters.get("twice") else {}


class Parent:
    def __init__(self):
        note(subprocess.Popen(["sleep", "600"]).pid)

    def __call__(self, message):
        return message


class Slow:
    def __init__(self):
        while not (HERE / "go").exists():
            time.sleep(0.01)

    def __call__(self, message):
        return message


def tokens(message, request):
    """Streams n rows of `words` numbers, which are its seed plus the row's index."""
    asked = request.parameters
    try:
        for index in range(asked["n"]):
            if asked.get("pause"):
                time.sleep(asked["pause"])
            yield {"t": np.full(asked.get("words", 1), asked.get("seed", 0) + index, np.int64)}
    finally:
        if asked.get("note"):
            note(f"closed {request.id} {threading.current_thread() is threading.main_thread()}")


def work(message, request):
    """Notes the call, and takes `seconds`, or until the file `until` exists, come what may."""
    note(f"start {request.id} {os.getpid()}")
    time.sleep(request.parameters.get("seconds", 0))
    while "until" in request.parameters and not (HERE / request.parameters["until"]).exists():
        time.sleep(0.005)
    if request.parameters.get("crash"):
        ctypes.string_at(0)
    return {"pid": np.array([os.getpid()]), **message}


def total(message, request):
    """Adds up what a sequence has sent."""
    time.sleep(request.parameters.get("seconds", 0))
    if request.parameters.get("fail"):
        raise RuntimeError("as asked")
    if not request.state:
        request.state["token"] = token = set()
        weakref.finalize(token, note, f"freed {request.parameters.get('sequence_id')}")
    request.state.setdefault("seen", []).extend(message["x"].numpy().tolist())
    return {
        "x": message["x"],
        "seen": np.array(request.state["seen"]),
        "pid": np.array([os.getpid()]),
    }


class Modes:
    """Streams which of torch's modes hold, from inside a `with` if it is asked to."""

    def __init__(self):
        import torch

        self.torch = torch

    def __call__(self, message, request):
        torch = self.torch
        contexts = {
            "": contextlib.nullcontext,
            "no_grad": torch.no_grad,
            "inference": torch.inference_mode,
            "autocast": lambda: torch.autocast("cpu"),
        }
        with contexts[request.parameters["mode"]]():
            for _ in range(request.parameters["n"]):
                modes = [
                    torch.is_grad_enabled(),
                    torch.is_inference_mode_enabled(),
                    torch.is_autocast_enabled("cpu"),
                ]
                yield {"modes": np.array(modes), "pad": np.zeros(1 << 18, np.uint8)}
