"""`batch`, async handlers, `batched`, the hooks, and handlers under test."""

import asyncio
import contextlib
import itertools
import os
import queue
import threading

import numpy as np
import pytest

import tensorferry
from helpers import MIB, PATIENT, eventually
from services import fails, stage
from tensorferry import testing

BATCHED = ["graph_handlers:in_batches", "graph_handlers:in_async_batches"]


def number(value):
    return {"x": np.array([value])}


@pytest.mark.parametrize("handler", BATCHED)
def test_a_batch_fills_and_one_bad_request_fails_alone(site, pool, handler):
    client = site.serve(stage("a", handler, batch={"max": 8, "wait": "50s"}))
    calls = [pool.submit(client.infer, "p", number(value)) for value in range(-1, 15)]
    with fails("INVALID_ARGUMENT", "negative"):
        calls[0].result()
    assert [(c.result()["y"].numpy().item(), c.result()["size"].numpy()) for c in calls[1:]] == [
        (2 * value, 8) for value in range(15)
    ]
    site.await_rest()


@pytest.mark.parametrize("handler", BATCHED)
def test_a_cancelled_request_leaves_its_batch_and_a_short_batch_goes_after_its_wait(
    site, pool, handler
):
    client = site.serve(stage("a", handler, batch={"max": 8, "wait": "300ms"}))
    worker = site.workers["a", 0]
    held = pool.submit(client.infer, "p", number(0), request_id="held", parameters={"hold": 1})
    eventually(lambda: "batch held" in site.notes())
    streams = {name: client.stream("p", number(1), request_id=name) for name in "abc"}
    eventually(lambda: worker.metric("stage_queued_requests") == 3)
    streams.pop("b").close()
    eventually(lambda: worker.metric("stage_queued_requests") == 2)
    (site.directory / "go").touch()
    assert held.result()["size"].numpy() == 1
    assert [next(stream)["y"].numpy().item() for stream in streams.values()] == [2, 2]
    assert "b" not in site.notes().replace("batch", "")
    for parameter, why in {
        "raise": "the whole batch",
        "short": "a list of 1 results, and not 0",
    }.items():
        with fails("INTERNAL", why):
            client.infer("p", number(0), parameters={parameter: 1})
    site.await_rest()


def test_requests_do_not_wait_behind_a_short_batch_while_another_replica_is_free(site, pool):
    client = site.serve(stage("a", BATCHED[0], batch={"max": 8, "wait": "1ms"}, replicas=2))
    held = pool.submit(client.infer, "p", number(0), parameters={"hold": 1})
    eventually(lambda: "batch" in site.notes())
    answers = pool.map(lambda value: client.infer("p", number(value), timeout=PATIENT), range(30))
    assert [answer["y"].numpy().item() for answer in answers] == list(range(0, 60, 2))
    (site.directory / "go").touch()
    assert len(held.result()) == 2


def test_a_stage_in_cxx_has_batches_and_hooks(site, pool):
    program = os.environ["BUILD_DIR"] + "/bin/batch_stage"
    client = site.serve(
        stage(
            "a",
            program,
            batch={"max": 4, "wait": "50s"},
            options={"sick": str(site.directory / "sick")},
        )
    )
    calls = [pool.submit(client.infer, "p", number(value)) for value in range(-1, 3)]
    with fails("INVALID_ARGUMENT", "negative"):
        calls[0].result()
    assert [call.result()["y"].numpy().tolist() for call in calls[1:]] == [[0, 4], [2, 4], [4, 4]]
    worker = site.workers["a", 0]
    worker.expect("cancel hook")
    (site.directory / "sick").touch()
    eventually(lambda: worker.get("/readyz")[0] == 503)
    assert worker.stop() == 0
    assert "close hook" in worker.log


def test_async_requests_share_one_loop_and_meet_in_a_batched_method(site, pool):
    client = site.serve(stage("a", "graph_handlers:Meeting", concurrency=16, options={"count": 16}))
    calls = [pool.submit(client.infer, "p", number(value)) for value in range(16)]
    with fails("INTERNAL", "odd one"):
        calls.pop(3).result()
    assert [call.result()["y"].numpy().tolist() for call in calls] == [
        [2 * v, 8] for v in range(16) if v != 3
    ]
    site.await_rest()


def test_a_cancel_ends_an_async_handler_that_is_waiting(site):
    client = site.serve(stage("a", "graph_handlers:async_tokens"))
    stream = client.stream("p", {}, request_id="r", parameters={"n": 1, "sleep": 10**6})
    eventually(lambda: site.workers["a", 0].metric("stage_running_calls") == 1)
    stream.close()
    eventually(lambda: "left r" in site.notes())
    with fails("INVALID_ARGUMENT", "as asked"):
        list(client.stream("p", {}, parameters={"n": 2, "fail": 1}))
    site.await_rest()
    assert site.workers["a", 0].stop() == 0


@pytest.mark.parametrize("how", ["yield", "emit_async"])
@pytest.mark.parametrize("words", [512, MIB // 8])
def test_a_stalled_client_takes_no_place_at_an_async_stage(site, how, words):
    client = site.serve(stage("a", "graph_handlers:async_tokens"))
    count = 2 * MIB // words
    asked = {"n": count, "words": words, "how": how}
    stalled = [site.sluggish_client().stream("p", {}, request_id=r, parameters=asked) for r in "rs"]
    eventually(lambda: site.workers["a", 0].metric("stage_paused_requests") == 2)
    assert client.infer("p", {}, parameters={"n": 1}, timeout=PATIENT)["t"].numpy() == 0
    stalled[1].close()
    eventually(lambda: "left s" in site.notes())
    assert [message["t"].numpy()[-1] for message in stalled[0]] == list(range(count))
    site.await_rest()


def test_a_plain_emit_never_blocks_the_loop(site):
    client = site.serve(stage("a", "graph_handlers:async_tokens"))
    asked = {"n": 20, "words": MIB // 8, "how": "emit"}
    assert len(list(client.stream("p", {}, parameters=asked))) == 20
    stalled = site.sluggish_client().stream("p", {}, request_id="r", parameters=asked | {"n": 999})
    eventually(lambda: "left r" in site.notes())
    with fails("RESOURCE_EXHAUSTED", "emit_async"):
        list(stalled)


@pytest.mark.parametrize("handler", ["Hooks", "AsyncHooks"])
def test_hooks_and_env(site, handler):
    client = site.serve(
        stage("a", f"graph_handlers:{handler}", replicas=2, env={"MINE": "gpu {replica}, {x}"})
    )
    answers = [client.infer("p", {}, request_id="ok") for _ in range(2)]
    assert {(one["env"].strings().item(), one["replica"].numpy().item()) for one in answers} == {
        (b"gpu 0, {x}", 0),
        (b"gpu 1, {x}", 1),
    }
    with fails("INTERNAL"):
        client.infer("p", {}, request_id="failed", parameters={"fail": 1})
    pieces = queue.Queue()
    pieces.put({})
    with contextlib.closing(
        client.stream("p", iter(pieces.get, None), request_id="left")
    ) as stream:
        next(stream)
    pieces.put(None)
    site.await_rest()
    for cause in ("sick", "raise"):
        (site.directory / cause).touch()
        site.await_replicas("a", 0)
        assert [site.workers["a", 0].get(path)[0] for path in ("/readyz", "/healthz")] == [503, 200]
        (site.directory / cause).unlink()
        site.await_replicas("a", 2)
    assert site.workers["a", 0].stop() == 0
    hooks = sorted(line for line in site.notes().splitlines() if not line.startswith("call"))
    assert hooks == ["cancel failed", "cancel left", "closed", "end ok", "end ok"]


def test_methods_that_only_have_a_hooks_name_are_left_alone(site):
    assert len(site.serve(stage("a", "graph_handlers:OtherMethods")).infer("p", {})) == 0
    assert site.workers["a", 0].stop() == 0


def test_batched_lets_a_cancelled_caller_go_and_survives_errors():
    batches = []
    release = threading.Event()

    @tensorferry.batched(max=3, wait=0.01)
    def double(items):
        batches.append(items)
        release.wait(PATIENT)
        if "stop" in items:
            raise StopIteration
        return [] if "short" in items else [item * 2 for item in items]

    async def main():
        calls = [asyncio.ensure_future(double(item)) for item in range(6)]
        while not batches:
            await asyncio.sleep(0.001)
        calls[1].cancel()
        calls[4].cancel()
        release.set()
        assert [await calls[i] for i in (0, 2, 3, 5)] == [0, 4, 6, 10]
        for item, error in {"stop": RuntimeError, "short": TypeError}.items():
            with pytest.raises(error):
                await double(item)

    for _ in range(2):
        batches.clear()
        release.clear()
        asyncio.run(main())
        assert batches == [[0, 1, 2], [3, 5], ["stop"], ["short"]]


def test_a_handler_can_be_called_with_no_worker():
    class Sum:
        def __init__(self, scale):
            self.scale = scale

        def __call__(self, message, request):
            assert threading.current_thread() is threading.main_thread()
            request.state["sum"] = request.state.get("sum", 0) + message["x"].numpy().item()
            request.emit({"log": "seen"}, to="logger")

        def end(self, request):
            out = request.empty(1, "int64")
            out.numpy()[0] = request.state["sum"] * self.scale + request.parameters["add"]
            yield {"sum": out}, b"meta"

    inputs = [number(1), number(2)]
    assert len(testing.call(Sum, inputs, options={"scale": 1}, parameters={"add": 0})) == 3
    [total] = testing.call(Sum(10), inputs, parameters={"add": 5}, to="$client")
    assert (total["sum"].numpy().item(), total.meta) == (35, b"meta")

    async def stream(message):
        for _ in range(2):
            yield message

    assert [one["x"].numpy().item() for one in testing.call(stream, number(4))] == [4, 4]
    assert len(testing.call(lambda messages: [{}] * len(messages), inputs, batch=True)) == 2
    with pytest.raises(KeyError, match="bad"):
        testing.call(lambda messages: [KeyError("bad")], inputs, batch=True)


@pytest.mark.parametrize("handler", BATCHED)
def test_a_cancel_during_a_batch_spares_the_others(site, handler):
    client = site.serve(stage("a", handler, batch={"max": 2, "wait": "50s"}))
    streams = [client.stream("p", number(4), parameters={"hold": 1, "emit": 1}) for _ in range(2)]
    eventually(lambda: "batch" in site.notes())
    streams[0].close()
    eventually(lambda: site.workers["a", 0].metric("stage_requests_total", status="CANCELLED") == 1)
    (site.directory / "go").touch()
    assert [list(message) for message in streams[1]] == [["early"], ["y", "size"]]
    site.await_rest()


@pytest.mark.parametrize("handler", ["Hooks", "AsyncHooks"])
def test_the_cancel_hook_runs_for_what_a_drain_cuts_short(site, handler):
    client = site.serve(stage("a", f"graph_handlers:{handler}", drain_timeout="100ms"))
    pieces = queue.Queue()
    stream = client.stream("p", itertools.chain([{}], iter(pieces.get, None)), request_id="r")
    next(stream)
    assert site.workers["a", 0].stop() == 0
    assert site.notes().splitlines() == ["call r", "cancel r", "closed"]
    with fails("UNAVAILABLE"):
        next(stream)
    pieces.put(None)


TWO = {"batch": {"max": 2}}


@pytest.mark.parametrize(
    ("handler", "keys"),
    [
        ("reuses_an_array", {"concurrency": 4}),
        ("reuses_rows", TWO),
        ("reuses_rows_when_batched", {"concurrency": 8}),
        ("reuses_in_a_list", {}),
    ],
)
def test_no_request_gets_anothers_values_from_an_array_that_is_reused(site, pool, handler, keys):
    client = site.serve(stage("a", f"graph_handlers:{handler}", **keys))

    def values(value):
        return {v for one in client.stream("p", number(value)) for v in np.unique(one["y"].numpy())}

    assert list(pool.map(values, range(40))) == [{value} for value in range(40)]


@pytest.mark.parametrize(
    ("handler", "keys"), [("refuses", TWO), ("refuses_async", TWO), ("refuses_when_batched", {})]
)
def test_a_failed_batch_lets_go_of_its_inputs_without_the_collector(site, handler, keys):
    client = site.serve(stage("a", f"graph_handlers:{handler}", **keys))
    for raises in (0, 1):
        with fails("INTERNAL", "bad"):
            client.infer("p", {"x": np.full(MIB // 8, raises)})
        site.await_rest()


def test_an_async_batch_ends_with_its_last_request(site):
    client = site.serve(stage("a", "graph_handlers:hangs", batch={"max": 2, "wait": "50s"}))
    streams = [client.stream("p", {}) for _ in range(2)]
    eventually(lambda: "hanging" in site.notes())
    streams[0].close()
    eventually(lambda: site.workers["a", 0].metric("stage_requests_total", status="CANCELLED") == 1)
    assert "ended" not in site.notes()
    streams[1].close()
    eventually(lambda: "ended" in site.notes())
    site.await_rest()
