"""Stages as a graph: `from`, `when`, `join`, `reply` and `emit(to=)`."""

import itertools
import queue
import signal

import numpy as np
import pytest

from helpers import MIB, PATIENT, eventually
from services import fails, stage
from triton_client import connect, inputs, open_stream


def encoder(name, take, give, **keys):
    options = {"take": take, "give": give}
    return stage(name, "graph_handlers:rename", "$client", when=[take], options=options, **keys)


def omni(**keys):
    think = stage("think", "graph_handlers:report", ["ears", "eyes"], join=True, **keys)
    return encoder("ears", "audio", "heard"), encoder("eyes", "image", "seen"), think


def names(message):
    return [name.decode() for name in message["names"].strings()]


@pytest.mark.parametrize("way", ["serve", "serve_apart"])
@pytest.mark.parametrize("size", [3, MIB])
def test_two_encoders_feed_one_stage_and_either_may_be_skipped(site, way, size):
    client = getattr(site, way)(*omni())
    audio, image = np.arange(size), np.arange(size) + 7.5
    both = client.infer("p", {"audio": audio, "image": image}, request_id="both")
    assert (both.stage, both["from"].strings().item(), names(both)) == (
        "think",
        b"",
        ["heard", "seen"],
    )
    np.testing.assert_array_equal(both["heard"].numpy(), audio * 2)
    np.testing.assert_array_equal(both["seen"].numpy(), image * 2)
    one = client.infer("p", {"image": image}, request_id="one")
    assert (one["from"].strings().item(), names(one)) == (b"eyes", ["seen"])
    assert list(client.stream("p", {"other": image}, request_id="none")) == []
    assert sorted(site.notes().splitlines()) == ["heard both", "seen both", "seen one"]
    site.await_rest()
    site.workers["think", 0].await_metric("stage_requests_total", 2)


def test_a_request_that_skips_a_stage_needs_no_replica_of_it(site):
    client = site.serve(*omni(), settings={"peer_timeout": "1s"})
    site.workers["eyes", 0].stop(signal.SIGKILL)
    site.await_replicas("eyes", 0)
    assert names(client.infer("p", {"audio": np.ones(1)})) == ["heard"]
    with fails("UNAVAILABLE", "'eyes' has no ready replica"):
        client.infer("p", {"audio": np.ones(1), "image": np.ones(1)})
    site.await_rest()


@pytest.mark.parametrize("before", [[], [stage("first")]])
def test_a_fan_out_is_staged_once_and_no_receiver_can_change_it_for_another(site, before):
    source = "first" if before else "$client"
    readers = [
        stage(name, "graph_handlers:scribble", source, options={"name": name, "delay": delay})
        for name, delay in {"a": 0, "b": 0.1, "c": 0.3}.items()
    ]
    # The arenas have room for one copy.
    strict = {"arena.max": "12MiB", "on_full": "wait", "send_timeout": "2s"}
    client = site.serve(
        *before, *readers, stage("d", sources=["a", "b", "c"], join=True), settings=strict
    )
    answer = client.infer("p", {"x": np.ones(MIB)})
    assert [answer[name].numpy().item() for name in "abc"] == [MIB] * 3
    assert {answer[f"{name} path"].strings().item() for name in "abc"} == {b"shm"}
    site.await_rest()


def test_a_join_copies_nothing(site):
    tiny = {"arena.max": "1MiB", "on_full": "wait", "heap.max": "1MiB"}
    ears, eyes, _ = omni()
    think = stage("think", "graph_handlers:add_up", ["ears", "eyes"], join=True, settings=tiny)
    answer = site.serve(ears, eyes, think).infer(
        "p", {"audio": np.ones(8 * MIB), "image": np.ones(8 * MIB)}
    )
    assert answer["sum"].numpy() == 32 * MIB
    assert answer["heap"].numpy() < 64 * MIB


def test_a_name_or_meta_that_comes_twice_is_an_error(site):
    client = site.serve(stage("a"), stage("b", sources=["$client", "a"], join=True))
    with fails("INTERNAL", "stage 'b'", "'$client' and 'a' both sent a tensor 'x'"):
        client.infer("p", {"x": np.ones(1)})
    assert client.infer("p", {}, meta=b"the same").meta == b"the same"
    site.await_rest()


def test_several_stages_reply_and_emit_picks_a_receiver(site):
    stages = (
        stage("a", "graph_handlers:choose"),
        stage("bb", sources="a"),
        stage("ccc", sources="a", when=["x"]),
    )
    client = site.serve(*stages, reply=["a", "bb", "ccc"])

    def outputs(*to):
        stream = client.stream("p", {}, parameters={"to": to})
        return sorted((message.stage, message["x"].numpy().item()) for message in stream)

    assert outputs("") == [("a", 0), ("bb", 0), ("ccc", 0)]
    assert outputs("$client", "ccc", "ccc") == [("a", 7), ("ccc", 3), ("ccc", 3)]
    assert outputs() == []
    with fails("INTERNAL", "'d' is not among this stage's receivers, which are bb, ccc, $client"):
        outputs("d")
    site.await_rest()


def test_a_request_is_ok_only_once_a_stage_that_does_not_reply_has_finished(site):
    side = stage("side", "handlers:misbehave", "$client")
    client = site.serve(side, stage("main", sources="$client"))
    assert len(client.infer("p", {}, parameters={"how": "nothing"})) == 0
    with fails("INTERNAL", "stage 'side'", "boom"):
        client.infer("p", {}, parameters={"how": "raise"})
    with fails("INTERNAL", "not in the pipeline's `reply`"):
        client.infer("p", {}, parameters={"how": "emit"})
    site.await_rest()


def test_a_join_that_waits_for_the_end_of_a_long_stream_does_not_block_it(site):
    count = stage("count", "graph_handlers:Count")
    client = site.serve(count, stage("b", "graph_handlers:report", ["$client", "count"], join=True))
    pieces = ({"x": np.full(MIB // 8, index)} for index in range(40))
    outputs = list(client.stream("p", pieces, timeout=PATIENT))
    assert outputs[0]["count"].numpy() == 40
    assert [message["x"].numpy()[-1] for message in outputs] == list(range(40))
    with fails("RESOURCE_EXHAUSTED", "its join waits for 'count'"):
        list(client.stream("p", ({"x": np.zeros(MIB)} for _ in range(40)), timeout=PATIENT))
    site.await_rest()


def test_a_queued_join_moves_with_all_its_edges(site, pool):
    think = stage("think", "handlers:work", ["ears", "eyes"], join=True, replicas=2)
    client = site.serve(*omni()[:2], think)
    given = [
        {"audio": np.arange(MIB // 8) + i} | ({"image": np.ones(2)} if i % 2 else {})
        for i in range(8)
    ]
    calls = [pool.submit(client.infer, "p", one, parameters={"until": "go"}) for one in given]
    replicas = [site.workers["think", 0], site.workers["think", 1]]
    eventually(lambda: sum(one.metric("stage_queued_requests") for one in replicas) == 6)
    eventually(lambda: site.notes().count("start") == 2)
    replicas[0].stop(signal.SIGKILL)
    site.await_replicas("think", 1)
    (site.directory / "go").touch()
    served = [
        (one, call.result()) for one, call in zip(given, calls, strict=True) if not call.exception()
    ]
    assert len(served) == 7
    for one, answer in served:
        np.testing.assert_array_equal(answer["heard"].numpy(), one["audio"] * 2)
        assert ("seen" in answer) == ("image" in one)
    site.await_rest()


def test_a_waiting_join_keeps_no_work_from_its_replica(site, pool):
    think = stage("think", "handlers:work", ["ears", "eyes"], join=True, replicas=2)
    client = site.serve(*omni()[:2], think)
    audio = {"audio": np.arange(MIB // 8)}
    blocker = pool.submit(client.infer, "p", audio, parameters={"until": "go"})
    eventually(lambda: "start" in site.notes())
    pieces = [queue.Queue() for _ in range(4)]
    waiting = [client.stream("p", itertools.chain([audio], iter(one.get, None))) for one in pieces]
    replicas = [site.workers["think", 0], site.workers["think", 1]]
    eventually(lambda: sum(one.metric("stage_active_requests") for one in replicas) == 5)
    assert len(list(pool.map(lambda _: client.infer("p", audio, timeout=PATIENT), range(12)))) == 12
    for one, stream in zip(pieces, waiting, strict=True):
        one.put({"image": np.ones(1)})
        one.put(None)
        assert {"heard", "seen"} < set(next(stream))
    (site.directory / "go").touch()
    assert "heard" in blocker.result()
    site.await_rest()


def test_a_sequence_may_skip_a_stage_at_its_start(site):
    client = connect(
        site,
        stage("a", "handlers:total", when=["x"]),
        stage("b", sources="$client"),
        reply=["a", "b"],
    )
    answer = open_stream(client)
    client.async_stream_infer("p", inputs(other=np.ones(1)), sequence_id=1, sequence_start=True)
    for number in (1, 2):
        client.async_stream_infer("p", inputs(x=np.array([number])), sequence_id=1)
    seen = [answer().as_numpy("seen") for _ in range(5)]
    assert [one.tolist() for one in seen if one is not None] == [[1], [1, 2]]
    client.stop_stream()
