"""Batches and graphs: `./dev bench graphs`. docs/performance.md has the method."""

from __future__ import annotations

import asyncio
import contextlib
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from serving import run_parts

from helpers import MIB, ROOT
from services import Site, stage
from tensorferry.client import AsyncClient

EXAMPLES = ROOT / "docs/examples"
HANDLERS = """
import numpy as np

def encode(message, request):
    name = request.options["name"]
    return {name: np.full(request.parameters["size"], message["x"].numpy()[0], np.uint8)}

def think(message):
    return {"y": np.array([message["heard"].numpy().max(), message["seen"].numpy().max()])}
"""
Call = Callable[[], Awaitable[object]]


@contextlib.contextmanager
def running(prepare: Callable[[Site], object], threads: int) -> Iterator[str]:
    """Gives the address of the gateway."""
    with tempfile.TemporaryDirectory() as directory:
        site = Site(Path(directory))
        try:
            prepare(site)
            more = {
                "PYTHONPATH": os.pathsep.join(
                    [os.environ["PYTHONPATH"], *map(str, EXAMPLES.iterdir())]
                )
            }
            more |= {"OMP_NUM_THREADS": str(threads)}
            up = site.start("up", f"--group=bench-{time.time_ns()}", env=os.environ | more)
            up.expect("every pipeline is ready")
            yield up.expect(r"gRPC is at (\S+)")[1]
        finally:
            with contextlib.redirect_stdout(None):
                site.close()


async def tokens_a_second(address: str) -> tuple[float, list[bytes]]:
    async with AsyncClient(address) as client:

        async def complete(index: int) -> tuple[int, bytes]:
            prompt = {
                "prompt": [
                    "Count on from here: " + ", ".join(map(str, range(index, 2 * index + 3)))
                ]
            }
            outputs = [
                one async for one in client.stream("llm", prompt, parameters={"max_tokens": 64})
            ]
            return outputs[-1]["usage"].numpy()[1], b"".join(
                one["text"].strings()[0] for one in outputs
            )

        await complete(0)
        start = time.monotonic()
        counts, texts = zip(*await asyncio.gather(*map(complete, range(16))), strict=True)
        return sum(counts) / (time.monotonic() - start), list(texts)


def compare_batching(rounds: int) -> None:
    text = (EXAMPLES / "llm/pipeline.yaml").read_text()
    rates: dict[int, list[float]] = {1: [], 16: []}
    texts = []
    for concurrency in (1, 16) * rounds:
        changed = text.replace("concurrency: 16", f"concurrency: {concurrency}")
        with running(lambda site, changed=changed: site.write(changed), 1) as address:
            rate, made = asyncio.run(tokens_a_second(address))
        rates[concurrency].append(rate)
        texts.append(made)
    alone, batched = map(statistics.median, rates.values())
    print(f"The language model, 16 clients: {alone:.1f} tokens a second one at a time, and")
    print(f"{batched:.1f} in batches, which is {batched / alone:.2f} x.")
    print("The texts are the same." if texts.count(texts[0]) == len(texts) else "THE TEXTS DIFFER.")


async def measure(call: Call, seconds: float) -> tuple[float, float]:
    """The median latency of one client in ms, and the requests a second of eight."""

    async def repeat(end: float) -> list[float]:
        times = []
        while (start := time.monotonic()) < end:
            await call()
            times.append(time.monotonic() - start)
        return times

    await call()
    latency = statistics.median(await repeat(time.monotonic() + seconds))
    start = time.monotonic()
    done = await asyncio.gather(*(repeat(start + seconds) for _ in range(8)))
    return latency * 1000, sum(map(len, done)) / (time.monotonic() - start)


async def print_row(name: str, ours: Call, theirs: Call, rounds: int, seconds: float) -> None:
    assert await ours() == await theirs()
    rows = [[await measure(call, seconds) for call in (ours, theirs)] for _ in range(rounds)]
    (our_time, our_rate), (their_time, their_rate) = np.median(rows, axis=0)
    print(f"{name:26}{our_time:10.1f}{their_time:11.1f}{our_rate:22.1f}{their_rate:11.1f}")


def define_plain_graph(site: Site) -> None:
    (site.directory / "plain.py").write_text(HANDLERS)
    ears, eyes = (
        stage(name, "plain:encode", "$client", options={"name": name}) for name in ("heard", "seen")
    )
    site.define(ears, eyes, stage("think", "plain:think", ["heard", "seen"], join=True))


def deploy(name: str, ears: type, eyes: type, think: type) -> Any:
    """The encoders' results go to the third by reference, and not through the ingress."""
    from ray import serve

    class Ingress:
        def __init__(self, *handles: Any) -> None:
            self.ears, self.eyes, self.think = handles

        async def __call__(self, audio: Any, image: Any) -> Any:
            return await self.think.remote(self.ears.remote(audio), self.eyes.remote(image))

    def bound(kind: type, role: str, *arguments: Any) -> Any:
        options = {"ray_actor_options": {"num_cpus": 0}, "max_ongoing_requests": 16}
        quiet = {"enable_access_log": False, "log_level": "ERROR"}
        return serve.deployment(kind, name=role, logging_config=quiet, **options).bind(*arguments)

    stages = bound(ears, "ears"), bound(eyes, "eyes"), bound(think, "think")
    return serve.run(bound(Ingress, "ingress", *stages), name=name, route_prefix=None)


async def compare_plain(address: str, rounds: int) -> None:
    class Encode:
        def __call__(self, given: tuple[Any, int]) -> Any:
            return np.full(given[1], given[0][0], np.uint8)

    class Think:
        def __call__(self, heard: Any, seen: Any) -> Any:
            return np.array([heard.max(), seen.max()])

    handle = await asyncio.to_thread(deploy, "plain", Encode, Encode, Think)
    async with AsyncClient(address) as client:
        for name, sent, made in [
            ("1 KiB throughout", 1024, 1024),
            ("16 MiB from each encoder", 1024, 16 * MIB),
            ("and 16 MiB from the client", 16 * MIB, 16 * MIB),
        ]:
            x = np.full(sent, 7, np.uint8)

            async def ours(x: Any = x, made: int = made) -> object:
                return (
                    (await client.infer("p", {"x": x}, parameters={"size": made}))["y"]
                    .numpy()
                    .tolist()
                )

            async def theirs(x: Any = x, made: int = made) -> object:
                given = x, made
                return (await handle.remote(given, given)).tolist()

            await print_row(name, ours, theirs, rounds, 3)


async def compare_models(address: str, rounds: int) -> None:
    stages = yaml.safe_load((EXAMPLES / "omni/pipeline.yaml").read_text())["pipelines"]["omni"][
        "stages"
    ]

    def wrapping(index: int, use: Callable[..., Any]) -> type:
        class Wrapper:
            def __init__(self) -> None:
                import omni

                self.stage = getattr(omni, stages[index]["name"].title())(
                    **stages[index]["options"]
                )

            async def __call__(self, *arguments: Any) -> Any:
                import torch

                return use(self.stage, torch.tensor, *arguments)

        return Wrapper

    ears = wrapping(0, lambda stage, _, audio: stage.encode(audio).numpy())
    eyes = wrapping(1, lambda stage, tensor, image: stage.classify([tensor(image)])[0])
    think = wrapping(2, lambda stage, tensor, heard, seen: stage.transcribe(tensor(heard), seen))
    handle = await asyncio.to_thread(deploy, "omni", ears, eyes, think)
    inputs = {"audio": np.zeros(16_000, np.float32), "image": np.zeros((224, 224, 3), np.uint8)}
    async with AsyncClient(address) as client:

        async def ours() -> object:
            return (await client.infer("omni", inputs))["text"].strings()[0].decode()

        await print_row(
            "The omni example", ours, lambda: handle.remote(*inputs.values()), rounds, 4
        )


def compare_graphs(rounds: int) -> None:
    import ray
    from ray import serve

    path = os.pathsep.join([*sys.path, str(EXAMPLES / "omni")])
    environment = {"env_vars": {"PYTHONPATH": path, "OMP_NUM_THREADS": "1"}}
    ray.init(
        include_dashboard=False,
        log_to_driver=False,
        runtime_env=environment,
        _node_ip_address="127.0.0.1",
    )
    serve.start(proxy_location="Disabled")
    print("\n                 LATENCY, ms: OURS  RAY SERVE   REQUESTS/s: OURS  RAY SERVE")
    with running(define_plain_graph, 1) as address:
        asyncio.run(compare_plain(address, rounds))
    serve.delete("plain")
    with running(
        lambda site: site.write((EXAMPLES / "omni/pipeline.yaml").read_text()), 1
    ) as address:
        asyncio.run(compare_models(address, rounds))
    ray.shutdown()


if __name__ == "__main__":
    run_parts(__doc__, batching=compare_batching, graphs=compare_graphs)
