"""Requests go to the replicas that can take them, whatever the others do."""

import collections
import json
import signal
import subprocess
import time

import numpy as np
import pytest

from helpers import MIB, PATIENT, eventually, run
from services import PROGRAM, fails, stage

DATA = {"x": np.arange(MIB // 8)}


def worker(name="a", **keys):
    return stage(name, "handlers:work", **keys)


def pid_of(message):
    return int(message["pid"].numpy()[0])


def starts(site):
    """Each call of the handler so far, as (request, pid)."""
    return [(name, int(pid)) for _, name, pid in map(str.split, site.notes().splitlines())]


def test_requests_go_round_a_call_that_outlives_its_request_and_it_shows(site, pool):
    client = site.serve(worker(replicas=2, call_timeout="3s"))
    with fails("DEADLINE_EXCEEDED"):
        client.infer("p", {}, parameters={"until": "go"}, timeout=2)
    [(_, stuck_pid)] = starts(site)
    calls = [pool.submit(client.infer, "p", DATA, timeout=PATIENT) for _ in range(20)]
    assert stuck_pid not in {pid_of(call.result()) for call in calls}

    stuck, fine = sorted(site.workers.values(), key=lambda one: one.popen.pid != stuck_pid)
    eventually(lambda: stuck.get("/healthz")[0] == 503)
    assert fine.get("/healthz")[0] == 200
    assert stuck.metric("stage_stuck_calls") == 1
    assert stuck.metric("stage_longest_call_seconds") >= 3
    site.await_replicas("a", 1)
    shown = json.loads(run(*PROGRAM, "top", "--json").stdout)["endpoints"]
    assert [one["stage"]["stuck"] for one in shown if one["pid"] == stuck_pid] == [1]
    assert "LONGEST CALL" in run(*PROGRAM, "top", "--once").stdout
    doctor = subprocess.run([*PROGRAM, "doctor"], capture_output=True, text=True, check=False)
    assert "has made no progress" in doctor.stdout

    (site.directory / "go").touch()
    site.await_replicas("a", 2)
    assert stuck.get("/healthz")[0] == 200
    site.await_rest()


def test_call_timeout_fails_a_silent_call_but_not_one_that_emits(site):
    client = site.serve(stage("a", "handlers:tokens", call_timeout="1s"))
    assert len(list(client.stream("p", {}, parameters={"n": 30, "pause": 0.05}))) == 30
    with fails("DEADLINE_EXCEEDED", "stage 'a'", "call_timeout"):
        client.infer("p", {}, parameters={"n": 1, "pause": 600})


@pytest.mark.parametrize("way", ["serve", "serve_apart"])
@pytest.mark.parametrize("before", [[], [stage("first")]])
def test_a_kill_fails_only_the_request_that_had_started(site, pool, way, before):
    client = getattr(site, way)(
        *map(dict, before), worker(replicas=2), settings={"peer_timeout": "3s"}
    )
    calls = {
        name: pool.submit(client.infer, "p", DATA, request_id=name, parameters={"until": "go"})
        for name in "abcdefgh"
    }
    replicas = [site.workers["a", 0], site.workers["a", 1]]
    eventually(lambda: [one.metric("stage_queued_requests") for one in replicas] == [3, 3])
    eventually(lambda: len(starts(site)) == 2)
    [running] = [name for name, pid in starts(site) if pid == replicas[0].popen.pid]
    replicas[0].stop(signal.SIGKILL)
    with fails("UNAVAILABLE", "stage 'a'"):
        calls.pop(running).result()
    (site.directory / "go").touch()
    for call in calls.values():
        np.testing.assert_array_equal(call.result()["x"].numpy(), DATA["x"])
    assert sorted(name for name, _ in starts(site)) == list("abcdefgh")
    site.await_rest()


def test_a_new_replica_takes_queued_requests(site, pool):
    site.define(worker(replicas=2))
    first = site.start_worker("a", 0)
    site.start_gateway()
    site.await_replicas("a", 1)
    blocker = pool.submit(site.client.infer, "p", {}, parameters={"until": "go"})
    eventually(lambda: starts(site))
    calls = [pool.submit(site.client.infer, "p", DATA) for _ in range(20)]
    eventually(lambda: first.metric("stage_queued_requests") == 20)
    second = site.start_worker("a", 1)
    assert {pid_of(call.result(PATIENT)) for call in calls} == {second.popen.pid}
    site.gateway.await_metric("gateway_moved_requests_total", 20)
    (site.directory / "go").touch()
    assert pid_of(blocker.result()) == first.popen.pid
    site.await_rest()


def test_two_gateways_share_the_replicas_and_one_that_is_stopped_holds_no_thread(site, pool):
    client = site.serve(worker(), settings={"peer_timeout": "50s"})
    stopped = site.gateway
    calls = [pool.submit(client.infer, "p", {}, parameters={"until": "go"}) for _ in range(30)]
    eventually(lambda: site.workers["a", 0].metric("stage_queued_requests") == 29)
    site.start_gateway("--name=other")
    site.await_replicas("a", 1)
    stopped.popen.send_signal(signal.SIGSTOP)
    (site.directory / "go").touch()
    assert len(site.client.infer("p", {}, timeout=PATIENT)) == 1
    stopped.popen.send_signal(signal.SIGCONT)
    assert [len(call.result(PATIENT)) for call in calls] == [1] * 30


def test_requests_that_pass_their_deadline_in_a_queue_count_as_that(site, pool):
    client = site.serve(worker(), gateway={"request_timeout": "30m"})
    blocker = pool.submit(client.infer, "p", {}, parameters={"until": "go"})
    eventually(lambda: starts(site))
    calls = []
    for _ in range(51):
        calls.append(pool.submit(client.infer, "p", {}, timeout=5))
        time.sleep(0.02)  # So that a stall of the machine delays only a few.
    for call in calls:
        with fails("DEADLINE_EXCEEDED"):
            call.result()
    replica = site.workers["a", 0]
    replica.await_metric("stage_requests_total", 51, stage="a")
    (site.directory / "go").touch()
    blocker.result()
    site.await_rest()
    # A call that is slow to reach the gateway has a later deadline there, and counts as cancelled.
    assert site.gateway.metric("gateway_requests_total", status="DEADLINE_EXCEEDED") > 25
    assert replica.metric("stage_requests_total", status="DEADLINE_EXCEEDED") > 25
    site.gateway.await_metric("gateway_request_seconds_bucket", 1, le="2500")
    replica.await_metric("stage_queue_seconds_bucket", 1, le="2500")


def test_priority_orders_a_queue(site, pool):
    client = site.serve(worker())
    calls = [pool.submit(client.infer, "p", {}, request_id="first", parameters={"until": "go"})]
    eventually(lambda: starts(site))
    for name, priority in {"e": 0, "c": 7, "a": 1, "f": 0, "d": 7, "b": 2}.items():
        calls.append(pool.submit(client.infer, "p", {}, request_id=name, priority=priority))
        eventually(lambda: site.workers["a", 0].metric("stage_active_requests") == len(calls))
    (site.directory / "go").touch()
    for call in calls:
        call.result()
    assert [name for name, _ in starts(site)] == ["first", *"abcdef"]


def test_a_session_keeps_its_replica_while_that_lives(site, pool):
    site.define(worker(replicas=3))
    for replica in range(2):
        site.start_worker("a", replica)
    site.start_gateway()
    site.await_replicas("a", 2)

    def homes():
        names = [f"user {index}" for index in range(20)] * 3
        found = collections.defaultdict(set)
        answers = pool.map(lambda name: site.client.infer("p", {}, session=name), names)
        for name, answer in zip(names, answers, strict=True):
            found[name].add(pid_of(answer))
        assert all(len(pids) == 1 for pids in found.values())
        return {name: pids.pop() for name, pids in found.items()}

    first = homes()
    assert len(set(first.values())) == 2
    site.start_gateway("--name=other")
    site.await_replicas("a", 2)
    assert homes() == first
    site.start_worker("a", 2)
    site.await_replicas("a", 3)
    assert homes() == first
    site.workers["a", 0].stop(signal.SIGKILL)
    site.await_replicas("a", 2)
    moved = {name for name, pid in homes().items() if pid != first[name]}
    assert moved == {name for name, pid in first.items() if pid == site.workers["a", 0].popen.pid}


STRICT = {"on_full": "wait", "arena.max": "64MiB"}


def test_credit_does_not_wait_behind_an_input_that_waits_for_room(site, pool):
    client = site.serve_apart(stage("a", "handlers:tokens", concurrency=2, settings=STRICT))

    def call(seed):
        asked = {"n": 12, "words": MIB // 8, "seed": seed}
        stream = client.stream("p", {"x": np.zeros(20 * MIB, np.uint8)}, parameters=asked)
        return [int(message["t"].numpy()[-1]) - seed for message in stream]

    assert list(pool.map(call, [100, 200])) == [list(range(12))] * 2


@pytest.mark.parametrize("way", ["serve", "serve_apart"])
def test_inputs_leave_room_for_replies(site, pool, way):
    client = getattr(site, way)(stage("a"), stage("b"), settings=STRICT)

    def call(seed):
        data = np.full(MIB, seed)
        return np.array_equal(client.infer("p", {"x": data})["x"].numpy(), data)

    assert list(pool.map(call, range(24))) == [True] * 24
    site.await_rest()


def test_a_request_that_has_moved_outlives_the_replica_that_lost_touch(site, pool):
    site.define(worker(replicas=["a", "spare"]), settings={"peer_timeout": "4s"})
    site.start_worker("a", 0)
    site.start_gateway()
    client = site.client
    site.await_replicas("a", 1)
    blocker = pool.submit(client.infer, "p", {}, parameters={"until": "go"})
    eventually(lambda: starts(site))
    moved = pool.submit(client.infer, "p", DATA, parameters={"until": "later"})
    first = site.workers["a", 0]
    eventually(lambda: first.metric("stage_queued_requests") == 1)
    first.popen.send_signal(signal.SIGSTOP)
    spare = site.start_worker("a", 1)
    with fails("UNAVAILABLE"):
        blocker.result()
    first.popen.send_signal(signal.SIGCONT)
    (site.directory / "go").touch()
    eventually(lambda: first.metric("stage_active_requests") == 0)
    (site.directory / "later").touch()
    assert pid_of(moved.result()) == spare.popen.pid
    assert len(starts(site)) == 2
