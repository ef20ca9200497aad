"""Cancels, deaths, restarts and full arenas, seen through the gateway."""

import collections
import contextlib
import signal
import threading

import grpc
import numpy as np
import pytest

from helpers import MIB, PATIENT, eventually
from services import fails, stage

BIG = {"x": np.arange(MIB // 8)}


def holder(name, **keys):
    return stage(name, "handlers:hold", options={"name": name}, **keys)


def test_fault_10_cancel_and_deadline_at_every_stage(site):
    client = site.serve(holder("a"), holder("b"), holder("c"))
    for name in "abc":
        stream = client.stream("p", BIG, request_id=name, parameters={"at": name})
        eventually(lambda name=name: f"holding {name}" in site.notes())
        # This one waits in the queue behind it.
        with fails("DEADLINE_EXCEEDED"):
            client.infer("p", BIG, timeout=0.1)
        stream.close()
        eventually(lambda name=name: f"cancelled {name}" in site.notes())
        with fails("DEADLINE_EXCEEDED"):
            client.infer("p", BIG, request_id="late", parameters={"at": name}, timeout=0.3)
        site.await_rest()
    # A call that is slow to reach the gateway has a later deadline there, and counts as cancelled.
    assert site.gateway.metric("gateway_requests_total", status="CANCELLED") >= 3
    # A cancelled id can be used again.
    assert client.infer("p", BIG, request_id="a").nbytes == MIB


def test_fault_10_cancels_race_with_streams(site, pool):
    count = stage("a", "handlers:count", concurrency=4)
    client = site.serve(count, stage("b", replicas=2), stage("c"), settings={"arena.max": "8MiB"})

    def call(index):
        parameters = {"n": 10**6, "size": 100_000}
        stream = client.stream("p", BIG, parameters=parameters, timeout=index % 7 * 0.003 or None)
        with contextlib.closing(stream), contextlib.suppress(grpc.RpcError):
            for expected in range(index % 5 + 1):
                assert next(stream)["i"].numpy() == expected

    list(pool.map(call, range(300)))
    site.await_rest()


def test_fault_19_everyone_drains(site, pool):
    client = site.serve(holder("a"), stage("b"))
    calls = [pool.submit(client.infer, "p", BIG, parameters={"at": "a"}) for _ in range(6)]
    eventually(lambda: site.workers["a", 0].metric("stage_active_requests") == 6)
    for service in site.services:
        service.popen.terminate()
    for service in site.services:
        service.expect("draining")
        eventually(lambda service=service: service.get("/readyz")[0] == 503)
    with fails("UNAVAILABLE"):
        client.infer("p", BIG)
    (site.directory / "go").touch()
    for call in calls:
        np.testing.assert_array_equal(call.result()["x"].numpy(), BIG["x"])
    assert [service.popen.wait(PATIENT) for service in site.services] == [0, 0, 0]


@pytest.mark.parametrize("who", ["worker", "gateway"])
def test_fault_19_a_drain_is_bounded(site, pool, who):
    limit = {"drain_timeout": "200ms"}
    client = site.serve(stage("a", "handlers:stubborn", **limit), gateway=limit)
    call = pool.submit(client.infer, "p", BIG)
    eventually(lambda: "stuck" in site.notes())
    (site.gateway if who == "gateway" else site.workers["a", 0]).stop()
    with fails("UNAVAILABLE"):
        call.result()


def test_fault_22_a_full_arena_is_a_wait_or_an_error(site, pool):
    strict = {"arena.max": "4MiB", "on_full": "wait", "send_timeout": "20s"}
    client = site.serve(stage("a"), stage("b", "handlers:grow"), stage("c"), settings=strict)
    calls = [pool.submit(client.infer, "p", BIG, parameters={"size": 3 * MIB}) for _ in range(24)]
    assert [call.result().nbytes for call in calls] == [3 * MIB] * 24
    with fails("RESOURCE_EXHAUSTED", "stage 'b'", "arena.max"):
        client.infer("p", BIG, parameters={"size": 5 * MIB})
    with fails("RESOURCE_EXHAUSTED", "arena.max"):
        client.infer("p", {"x": np.zeros(5 * MIB, np.uint8)})
    site.await_rest()
    assert sum(service.metric("spills_total") for service in site.services) == 0


def test_a_kill_fails_exactly_the_requests_that_the_replica_held(site, pool):
    client = site.serve(stage("a"), holder("b", replicas=2, concurrency=32), stage("c"))
    calls = {
        str(index): pool.submit(
            client.infer, "p", BIG, request_id=str(index), parameters={"at": "b"}
        )
        for index in range(32)
    }
    eventually(lambda: site.notes().count("\n") == 32)
    victim = site.workers["b", 0]
    lines = [line.split() for line in site.notes().splitlines()]
    held = {name for _, name, pid in lines if int(pid) == victim.popen.pid}
    assert 0 < len(held) < 32
    victim.stop(signal.SIGKILL)
    for name in held:
        with fails("UNAVAILABLE", "stage 'b' (b-0)"):
            calls.pop(name).result()
    (site.directory / "go").touch()
    assert all(call.result().nbytes == MIB for call in calls.values())
    site.await_rest()


def test_a_request_on_its_way_to_a_dead_replica_takes_another(site, pool):
    client = site.serve(holder("a", concurrency=8), stage("b", replicas=2))
    calls = [pool.submit(client.infer, "p", BIG, parameters={"at": "a"}) for _ in range(8)]
    eventually(lambda: site.notes().count("holding") == 8)
    site.workers["b", 0].stop(signal.SIGKILL)
    site.await_replicas("b", 1)
    (site.directory / "go").touch()
    assert all(call.result().nbytes == MIB for call in calls)


def test_workers_let_go_when_the_gateway_dies(site, pool):
    client = site.serve(stage("a"), holder("b"))
    call = pool.submit(client.infer, "p", BIG, request_id="r", parameters={"at": "b"})
    eventually(lambda: "holding" in site.notes())
    site.gateway.stop(signal.SIGKILL)
    with fails("UNAVAILABLE"):
        call.result()
    eventually(lambda: "cancelled r" in site.notes())
    site.start_gateway()
    assert site.client.infer("p", BIG).nbytes == MIB
    site.await_rest()


def test_fault_22_across_nodes(site, pool):
    strict = {"arena.max": "4MiB", "on_full": "wait"}
    slow = stage("a", "delay", options={"time": "20ms"}, settings=strict)
    client = site.serve_apart(slow, stage("b", "handlers:grow"), stage("c", settings=strict))
    calls = [pool.submit(client.infer, "p", BIG, parameters={"size": MIB}) for _ in range(16)]
    assert [call.result().nbytes for call in calls] == [MIB] * 16
    for _ in range(5):
        with fails("RESOURCE_EXHAUSTED", "arena.max"):
            client.infer("p", BIG, parameters={"size": 5 * MIB})
    site.await_rest()


def test_queued_requests_do_not_each_wait_for_a_dead_node(site, pool):
    client = site.serve_apart(holder("a"), stage("b", replicas=2), settings={"peer_timeout": "1s"})
    # Half of them are routed to it. At a second each, they would pass their deadline.
    keys = {"parameters": {"at": "a"}, "timeout": 15}
    calls = [pool.submit(client.infer, "p", {}, **keys) for _ in range(40)]
    eventually(lambda: site.workers["a", 0].metric("stage_active_requests") == 40)
    site.workers["b", 0].stop(signal.SIGKILL)
    site.await_replicas("b", 1)
    (site.directory / "go").touch()
    assert [len(call.result()) for call in calls] == [0] * 40


@pytest.mark.parametrize("who", ["worker", "gateway"])
def test_a_long_pause_ends_the_request_on_both_sides(site, pool, who):
    client = site.serve(holder("a"), settings={"peer_timeout": "500ms"})
    call = pool.submit(client.infer, "p", BIG, request_id="r", parameters={"at": "a"})
    eventually(lambda: "holding" in site.notes())
    paused, awake = site.services[:: 1 if who == "worker" else -1]
    paused.popen.send_signal(signal.SIGSTOP)
    # Its word of the failure has timed out too.
    eventually(lambda: awake.metric("errors_total") >= (4 if who == "worker" else 1))
    paused.popen.send_signal(signal.SIGCONT)
    with fails("UNAVAILABLE"):
        call.result(PATIENT)
    eventually(lambda: "cancelled r" in site.notes())
    site.await_rest()


def test_cancelled_requests_do_not_pile_up_behind_a_busy_handler(site, pool):
    client = site.serve(holder("a"))
    call = pool.submit(client.infer, "p", BIG, parameters={"at": "a"})
    eventually(lambda: "holding" in site.notes())
    for _ in range(5):
        with fails("DEADLINE_EXCEEDED"):
            client.infer("p", BIG, timeout=0.05)
    eventually(lambda: site.workers["a", 0].metric("stage_active_requests") == 1)
    (site.directory / "go").touch()
    assert call.result().nbytes == MIB


@contextlib.contextmanager
def load(client, pool):
    """32 clients that call without a pause. Yields a function that waits for more calls."""
    outcomes = collections.deque()
    done = threading.Event()

    def loop(seed):
        data = np.random.default_rng(seed).integers(0, 255, 50_000, dtype=np.uint8)
        while not done.is_set():
            try:
                back = client.infer("p", {"x": data}, timeout=PATIENT)["x"].numpy()
                outcomes.append("OK" if np.array_equal(back, data) else "wrong bytes")
            except grpc.RpcError as error:
                outcomes.append(f"{error.code().name}: {error.details()}")

    def go_on():
        target = len(outcomes) + 150
        eventually(lambda: len(outcomes) > target)
        return collections.Counter(list(outcomes))

    loops = [pool.submit(loop, seed) for seed in range(32)]
    try:
        yield go_on
    finally:
        done.set()
        for one in loops:
            one.result()


@pytest.mark.parametrize("way", ["shm", "tcp"])
def test_a_rolling_restart_fails_nothing_and_a_kill_little(site, pool, way):
    stages = [
        stage(name, "delay", options={"time": "2ms"}, concurrency=4, replicas=2) for name in "abc"
    ]
    serve = site.serve_apart if way == "tcp" else site.serve
    start = site.start_apart if way == "tcp" else site.start_worker
    serve(*stages, settings={"peer_timeout": "2s"})
    with load(site.client, pool) as go_on:
        for name, replica in list(site.workers):
            go_on()
            assert site.workers[name, replica].stop() == 0
            start(name, replica)
            site.await_replicas(name, 2)
        assert set(go_on()) == {"OK"}

        site.workers["b", 1].stop(signal.SIGKILL)
        site.await_replicas("b", 1)
        go_on()
        failures = go_on() - collections.Counter(OK=10**9)
        assert all(why.startswith("UNAVAILABLE") for why in failures)
        assert failures.total() <= 32
        assert go_on() - collections.Counter(OK=10**9) == failures
    site.await_rest()
