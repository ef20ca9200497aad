"""The gateway under many streams: `./dev bench serving`. docs/performance.md has the method."""

from __future__ import annotations

import argparse
import asyncio
import collections
import concurrent.futures
import contextlib
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import grpc
import numpy as np

from services import Site, stage
from tensorferry.client import AsyncClient, Client

HANDLERS = """
import json, time, numpy as np

def tokens(message, request):
    asked = request.parameters
    time.sleep(asked.get("stuck", 0))
    for index in range(asked["n"]):
        if "pause" in asked:
            time.sleep(asked["pause"])
        yield {"t": np.array([index] * asked.get("words", 1))}
"""
# The same tokens, in the same responses, from gRPC's own Python server.
BARE_SERVER = """
import concurrent.futures, json, time, grpc, numpy as np
from tensorferry.client import _message_class
Request, Response = _message_class("InferRequest"), _message_class("InferResponse")
HEADER = Response(header={"tensors": [{"name": b"t", "dtype_bits": 64, "shape": [1]}]}).header

def infer(requests, context):
    asked = json.loads(next(requests).parameters)
    for index in range(asked["n"]):
        if "pause" in asked:
            time.sleep(asked["pause"])
        yield Response(header=HEADER, chunk=np.array([index]).tobytes())

codecs = Request.FromString, Response.SerializeToString
methods = {"Infer": grpc.stream_stream_rpc_method_handler(infer, *codecs)}
service = grpc.method_handlers_generic_handler("tensorferry.gateway.v1.GatewayService", methods)
server = grpc.server(concurrent.futures.ThreadPoolExecutor(128), [service])
print("gRPC is at 127.0.0.1:%d" % server.add_insecure_port("127.0.0.1:0"), flush=True)
server.start()
server.wait_for_termination()
"""


@contextlib.contextmanager
def serving(*stages: dict[str, Any], **keys: Any) -> Iterator[Site]:
    with tempfile.TemporaryDirectory() as directory:
        site = Site(Path(directory))
        try:
            (site.directory / "timed.py").write_text(HANDLERS)
            site.serve(*stages, settings={"group": f"bench-{os.getpid()}"}, **keys)
            yield site
        finally:
            with contextlib.redirect_stdout(None):
                site.close()


def cpu_seconds(processes: list[Any]) -> float:
    # This is the clock that clock_getcpuclockid gives for a process.
    return sum(time.clock_gettime(~one.popen.pid << 3 | 2) for one in processes)


async def read_streams(address: str, streams: int, asked: dict[str, Any]) -> None:
    async with AsyncClient(address) as client:

        async def read() -> None:
            got = [one["t"].numpy()[0] async for one in client.stream("p", {}, parameters=asked)]
            assert got == list(range(asked["n"]))

        await asyncio.gather(*(read() for _ in range(streams)))


def token_cost(address: str, servers: list[Any], streams: int, asked: dict[str, Any]) -> float:
    before = cpu_seconds(servers)
    asyncio.run(read_streams(address, streams, asked))
    return (cpu_seconds(servers) - before) / (streams * asked["n"]) * 1e6


def compare_tokens(rounds: int) -> None:
    print("CPU FOR EACH TOKEN, IN us            BARE GRPCIO   WORKER AND GATEWAY   RATIO")
    for name, streams, threads, asked in [
        ("1 stream, at full speed", 1, 1, {"n": 20_000}),
        ("100 streams, at full speed", 100, 1, {"n": 300}),
        ("100 streams, a token each 20 ms", 100, 100, {"n": 100, "pause": 0.02}),
        ("1 stream, a token each 2 ms", 1, 1, {"n": 500, "pause": 0.002}),
    ]:
        with serving(stage("a", "timed:tokens", concurrency=threads)) as site:
            bare = site.spawn(sys.executable, "-c", BARE_SERVER)
            sides = [(bare.expect(r"gRPC is at (\S+)")[1], [bare]), (site.address, site.services)]
            costs = [[token_cost(*side, streams, asked) for side in sides] for _ in range(rounds)]
        theirs, ours = map(statistics.median, zip(*costs, strict=True))
        print(f"{name:36}{theirs:12.1f}{ours:21.1f}{ours / theirs:8.2f}")


def compare_stream_counts(rounds: int) -> None:
    print("\nOPEN STREAMS   us FOR EACH TOKEN: WORKER   GATEWAY   ITS THREADS   ITS HEAP, MiB")
    results = collections.defaultdict(list)
    for streams in (100, 1000) * rounds:
        # 4,000 tokens a second in all.
        asked = {"n": 40_000 // streams, "pause": streams / 4000}
        with (
            serving(stage("a", "timed:tokens", concurrency=streams)) as site,
            concurrent.futures.ThreadPoolExecutor() as pool,
        ):
            before = np.array([cpu_seconds([one]) for one in site.services])
            reading = pool.submit(asyncio.run, read_streams(site.address, streams, asked))
            peaks = []
            while concurrent.futures.wait([reading], 0.2).not_done:
                peaks.append(
                    (site.gateway.status("Threads"), site.gateway.status("RssAnon") / 1024)
                )
            reading.result()
            costs = np.array([cpu_seconds([one]) for one in site.services]) - before
        results[streams].append([*costs / 40_000 * 1e6, *np.max(peaks, axis=0)])
    for streams, rows in results.items():
        worker, gateway, threads, heap = np.median(rows, axis=0)
        print(f"{streams:12}{worker:28.1f}{gateway:10.1f}{threads:14.0f}{heap:16.0f}")


async def latencies(address: str, clients: int, seconds: float) -> list[float]:
    """Each client asks for 20 tokens, 1 ms apart, every 1.5 s or so."""
    times: list[float] = []
    end = time.monotonic() + seconds
    async with AsyncClient(address) as client:

        async def call_until_the_end(rng: np.random.Generator) -> None:
            while await asyncio.sleep(rng.exponential(1.5), True) and time.monotonic() < end:
                start = time.monotonic()
                stream = client.stream("p", {}, parameters={"n": 20, "pause": 0.001})
                assert len([one async for one in stream]) == 20
                times.append(time.monotonic() - start)

        await asyncio.gather(
            *(call_until_the_end(np.random.default_rng(i)) for i in range(clients))
        )
    return times


def make_trouble(address: str, stalled: int, begun: Any, stop: Any, passed: Any) -> None:
    os.nice(19)  # It stands for a client on another machine.
    with Client(address, options={"grpc.http2.bdp_probe": 0}) as client:
        streams = [
            client.stream("p", {}, parameters={"n": 10**9, "words": 512}) for _ in range(stalled)
        ]
        with contextlib.suppress(grpc.RpcError):
            client.infer("p", {}, parameters={"n": 1, "stuck": 10**6}, timeout=1)
        large = {"x": np.ones(1 << 30, np.uint8)}
        begun.set()
        while not stop.is_set():
            client.infer("p", large, parameters={"n": 1})
            passed.value += 1
        for stream in streams:
            stream.close()


def compare_trouble(rounds: int) -> None:
    print("\n90 CLIENTS                        REQUESTS   P50 ms   P99 ms")
    times = collections.defaultdict(list)
    spawn = multiprocessing.get_context("spawn")
    passed = spawn.Value("i", 0)
    for _ in range(rounds):
        with serving(stage("a", "timed:tokens", replicas=2, concurrency=8), stage("b")) as site:
            times["calm"] += asyncio.run(latencies(site.address, 90, 10))
            begun, stop = spawn.Event(), spawn.Event()
            trouble = spawn.Process(
                target=make_trouble, args=(site.address, 10, begun, stop, passed)
            )
            trouble.start()
            begun.wait()
            times["10 stalled, 1 stuck, 1 GiB"] += asyncio.run(latencies(site.address, 90, 10))
            assert site.gateway.metric("gateway_stalled_calls") == 10
            stop.set()
            trouble.join()
            assert trouble.exitcode == 0
    for name, taken in times.items():
        p50, p99 = np.percentile(taken, [50, 99]) * 1000
        print(f"{name:32}{len(taken):10}{p50:9.1f}{p99:9.1f}")
    print(f"No request failed, and {passed.value} of 1 GiB passed.")


def run_parts(description: str, **parts: Callable[[int], None]) -> None:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=parts)
    options = parser.parse_args()
    for name, compare in parts.items():
        if options.only in (None, name):
            compare(options.rounds)


if __name__ == "__main__":
    run_parts(
        __doc__, tokens=compare_tokens, streams=compare_stream_counts, trouble=compare_trouble
    )
