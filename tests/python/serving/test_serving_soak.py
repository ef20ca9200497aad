"""Streams through a gateway whose replicas are killed, stopped and added, for SOAK_SECONDS."""

import collections
import itertools
import os
import random
import signal
import time

import grpc
import numpy as np
import pytest

from helpers import eventually
from services import stage

SECONDS = float(os.environ.get("SOAK_SECONDS", "8"))
REPLICAS = 3
HANDLERS = """
import os, time, numpy as np

def enter(request, stage):
    os.write(CALLS, f"{request.id} {stage}\\n".encode())

CALLS = os.open(os.path.dirname(__file__) + "/calls", os.O_WRONLY | os.O_APPEND | os.O_CREAT)

def spread(message, request):
    enter(request, "a")
    asked = request.parameters
    time.sleep(asked["delay"])
    seed = int(message["x"].numpy().sum())
    for index in range(asked["n"]):
        yield {"t": np.arange(asked["words"]) + seed + index}
    if asked["fail"]:
        raise RuntimeError("as asked")

class Double:
    def __call__(self, message, request):
        if not request.state:
            enter(request, "b")
        request.state["count"] = request.state.get("count", 0) + 1
        return {"t": message["t"].numpy() * 2}

    def end(self, request):
        return {"count": np.array(request.state.get("count", 0))}
"""


def one_request(client, name, rng):
    """Checks every byte, and that the status has a cause. Returns the status."""
    data = np.arange(rng.choice([1, 1000, 300_000])) + rng.randrange(10**6)
    words = rng.choice([1, 1, 500, 40_000])
    count = rng.randrange(min(2000, 4_000_000 // words) if rng.random() < 0.2 else 20)
    how = rng.choices(["read", "cancel", "stall", "late", "fail"], [30, 3, 1, 2, 2])[0]
    asked = {"n": count, "words": words, "fail": how == "fail", "delay": rng.choice([0, 0.01])}
    keys = {"priority": rng.randrange(3), "session": rng.choice(["", "", str(rng.randrange(9))])}
    timeout = rng.uniform(0.001, 0.05) if how == "late" else 120
    stream = client.stream(
        "p", {"x": data}, request_id=name, parameters=asked, timeout=timeout, **keys
    )
    first = (np.arange(words) + data.sum()) * 2
    turn = rng.randrange(count + 1)
    stalled = 0
    seen = 0
    try:
        for message in stream:
            if seen == count:
                assert message["count"].numpy() == count
            else:
                assert np.array_equal(message["t"].numpy(), first + 2 * seen), name
            if seen == turn and how == "cancel":
                stream.close()
                return "closed"
            if seen == turn and how == "stall":
                time.sleep(stalled := rng.choice([0.3, 0.3, 5]))
            seen += 1
    except grpc.RpcError as error:
        code = error.code().name
        has_cause = {
            "UNAVAILABLE": "stage '" in error.details() or "a worker" in error.details(),
            "INTERNAL": how == "fail" and "as asked" in error.details(),
            "DEADLINE_EXCEEDED": how == "late" or stalled > 1,
            "CANCELLED": how == "late" or stalled > 1,
        }
        assert has_cause.get(code), (name, how, code, error.details())  # noqa: PT017
        return code
    assert (seen, how != "fail") == (count + 1, True), name
    return "OK"


def disturb(site, start, rng, done):
    name, replica = rng.choice("ab"), rng.randrange(REPLICAS)
    worker = site.workers[name, replica]
    what = rng.choice(["kill", "drain", "pause", "long pause"])
    done[what] += 1
    if "pause" in what:
        worker.popen.send_signal(signal.SIGSTOP)
        time.sleep(0.3 if what == "pause" else 4)
        worker.popen.send_signal(signal.SIGCONT)
    else:
        worker.stop(signal.SIGKILL if what == "kill" else signal.SIGTERM)
        time.sleep(rng.random())
        start(name, replica).expect("is ready")
    time.sleep(rng.random())


@pytest.mark.parametrize("way", ["shm", "tcp"])
def test_every_request_ends_once_with_the_right_bytes_or_the_true_status(site, pool, way):
    (site.directory / "soaked.py").write_text(HANDLERS)
    serve, start = (
        (site.serve, site.start_worker) if way == "shm" else (site.serve_apart, site.start_apart)
    )
    serve(
        stage("a", "soaked:spread", replicas=REPLICAS, concurrency=2, drain_timeout="10s"),
        stage("b", "soaked:Double", replicas=REPLICAS, drain_timeout="10s"),
        gateway={"stall_timeout": "3s"},
        settings={"peer_timeout": "3s", "arena.max": "256MiB"},
    )
    end = time.monotonic() + SECONDS
    names = itertools.count()

    def call_until_the_end(seed):
        rng, client, statuses = random.Random(seed), site.sluggish_client(), collections.Counter()
        while time.monotonic() < end:
            statuses[one_request(client, str(next(names)), rng)] += 1
        return statuses

    callers = [pool.submit(call_until_the_end, seed) for seed in range(16)]
    rng, done = random.Random(), collections.Counter()
    while time.monotonic() < end and not any(caller.done() for caller in callers):
        disturb(site, start, rng, done)
    end = 0
    statuses = sum((caller.result() for caller in callers), collections.Counter())
    site.await_rest()
    memory = site.gateway.status("RssAnon") // 1024
    print(f"{way}: {dict(statuses)}, {dict(done)}, and the gateway's heap is {memory} MiB")

    calls = (site.directory / "calls").read_text().splitlines()
    assert len(calls) == len(set(calls)), "a stage has run a request twice"
    assert statuses["OK"] > statuses.total() / 2
    # A call that its client gave up at once may never have reached the gateway.
    unsure = statuses["DEADLINE_EXCEEDED"] + statuses["CANCELLED"]
    counted = site.gateway.metric("gateway_requests_total")
    assert statuses.total() - unsure <= counted <= statuses.total()
    assert site.gateway.metric("gateway_requests_total", status="OK") >= statuses["OK"]
    eventually(lambda: site.gateway.metric("gateway_ready_replicas") == 2 * REPLICAS)
