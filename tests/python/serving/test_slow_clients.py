"""A client that stops reading or writing delays only itself."""

import asyncio
import os
import queue

import grpc
import numpy as np
import pytest

from helpers import MIB, PATIENT, eventually
from services import fails, stage
from tensorferry import client as client_module
from tensorferry.client import AsyncClient

ENDLESS = {"n": 10**9, "words": 512}


def numbers(stream):
    return [int(message["t"].numpy()[0]) for message in stream]


@pytest.mark.parametrize("after", [[], [stage("b")], [stage("b", "handlers:whoami")]])
def test_a_stalled_stream_gives_every_thread_back_and_can_go_on(site, after):
    client = site.serve(stage("a", "handlers:tokens"), *after)
    stalled = site.sluggish_client().stream("p", {}, parameters={"n": 4000, "words": 512})
    eventually(lambda: site.gateway.metric("gateway_stalled_calls") == 1)
    eventually(lambda: site.workers["a", 0].metric("stage_paused_requests") == 1)
    assert numbers(client.stream("p", {}, parameters={"n": 3}, timeout=PATIENT)) == [0, 1, 2]
    assert numbers(stalled) == list(range(4000))
    site.await_rest()
    site.workers["a", 0].await_metric("stage_handler_seconds_count", 2)
    site.gateway.await_metric("gateway_first_output_seconds_count", 2)
    site.gateway.await_metric("gateway_output_gap_seconds_count", 4001)


def test_a_stalled_stream_ends_at_stall_timeout_and_cleans_up_on_the_handlers_thread(site):
    site.serve(stage("a", "handlers:tokens"), gateway={"stall_timeout": "1s"})
    stalled = site.sluggish_client().stream(
        "p", {}, request_id="r", parameters=ENDLESS | {"note": 1}
    )
    eventually(lambda: "closed r True" in site.notes())
    site.await_rest()
    site.gateway.await_metric("gateway_requests_total", 1, status="DEADLINE_EXCEEDED")
    with pytest.raises(grpc.RpcError):
        list(stalled)


def test_a_stage_in_cxx_gives_its_thread_back_between_steps(site):
    client = site.serve(stage("a", os.environ["BUILD_DIR"] + "/bin/counting_stage"))
    stalled = site.sluggish_client().stream("p", {})
    eventually(lambda: site.gateway.metric("gateway_stalled_calls") == 1)
    assert len(client.infer("p", {"once": np.ones(1)}, timeout=PATIENT)) == 0
    assert [next(stalled)["i"].numpy()[-1] for _ in range(200)] == list(range(200))
    stalled.close()
    site.await_rest()


@pytest.mark.parametrize("concurrency", [1, 3])
def test_a_paused_generator_keeps_torchs_modes_to_itself(site, concurrency):
    site.serve(stage("a", "handlers:Modes", concurrency=concurrency))
    expected = {
        "no_grad": [False, False, False],
        "inference": [False, True, False],
        "autocast": [True, False, True],
        "": [True, False, False],
    }
    for _ in range(2):
        streams = [
            site.sluggish_client().stream("p", {}, parameters={"mode": mode, "n": 40})
            for mode in expected
        ]
        eventually(lambda: site.workers["a", 0].metric("stage_paused_requests") == 4)
        for messages in zip(*streams, strict=True):
            assert [one["modes"].numpy().tolist() for one in messages] == list(expected.values())


def test_clients_that_stop_reading_small_outputs_stay_within_the_bound(site):
    limits = {"max_bytes": "16MiB", "max_message": "2MiB"}
    client = site.serve(stage("a", "handlers:tokens"), gateway=limits)
    assert numbers(client.stream("p", {}, parameters={"n": 1})) == [0]
    before = site.gateway.status("RssAnon")
    sluggish = site.sluggish_client()
    streams = [
        sluggish.stream("p", {}, parameters=ENDLESS | {"words": [1, 2000][index % 2]})
        for index in range(60)
    ]
    eventually(lambda: site.gateway.metric("gateway_stalled_calls") == 60)
    eventually(lambda: site.workers["a", 0].metric("stage_paused_requests") == 60)
    assert site.gateway.status("RssAnon") - before < 60 * 512
    assert all(next(stream)["t"].numpy()[0] == 0 for stream in streams)


def test_a_thousand_streams_take_no_threads(site):
    site.serve(stage("a", "handlers:tokens"))

    async def main():
        async with AsyncClient(site.address, options={"grpc.http2.bdp_probe": 0}) as client:
            streams = [
                client.stream("p", {}, parameters=ENDLESS | {"seed": seed, "words": 1024})
                for seed in range(1000)
            ]
            for index in range(3):
                messages = await asyncio.gather(*map(anext, streams))
                assert numbers(messages) == [seed + index for seed in range(1000)]
            assert site.gateway.metric("gateway_requests_in_flight") == 1000
            assert site.gateway.status("Threads") <= 64
            assert site.gateway.status("RssAnon") < 1000 * 1024

    asyncio.run(main())
    site.await_rest()


@pytest.mark.parametrize("others", [True, False])
def test_an_upload_that_makes_no_progress_ends(site, others):
    limits = {"max_bytes": "512MiB", "stall_timeout": "10m" if others else "1s"}
    client = site.serve(stage("a"), gateway=limits, settings={"peer_timeout": "1s"})
    tensor = {"name": b"x", "dtype_code": 1, "dtype_bits": 8, "shape": [511 * MIB]}
    frames = queue.Queue()
    frames.put(
        client_module._message_class("InferRequest")(pipeline="p", header={"tensors": [tensor]})
    )
    stalled = client._infer(iter(frames.get, None))
    two = {"x": np.ones(2 * MIB, np.uint8)}
    if others:
        eventually(lambda: site.gateway.metric("gateway_bytes_in_flight") == 511 * MIB)
        with fails("RESOURCE_EXHAUSTED"):
            client.infer("p", two)
    with fails("DEADLINE_EXCEEDED", "no progress"):
        next(stalled)
    frames.put(None)
    assert client.infer("p", two).nbytes == 2 * MIB
    site.await_rest()
