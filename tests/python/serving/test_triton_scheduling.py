"""Triton's sequences, priority and timeout."""

import signal

import numpy as np
import pytest
from tritonclient.grpc import service_pb2
from tritonclient.utils import InferenceServerException

from helpers import eventually
from services import fails, stage
from triton_client import connect, inputs, open_stream

TOTAL = stage("a", "handlers:total", replicas=2, concurrency=4)


def step(call, sequence, number, start=False, end=False, **parameters):
    keys = {"sequence_id": sequence, "sequence_start": start, "sequence_end": end}
    data = inputs(x=np.array([number]))
    return call("p", data, request_id=str(sequence), parameters=parameters, **keys)


def test_sequences_keep_their_order_their_replicas_and_their_state(site):
    client = connect(site, TOTAL, stage("b", replicas=2))
    answer = open_stream(client)
    sequences = [7, "7 ", 2**63 - 1]
    for number in range(20):
        for sequence in sequences:
            seconds = 0.02 * (number % 3 == 0)
            step(
                client.async_stream_infer,
                sequence,
                number,
                number == 0,
                number == 19,
                seconds=seconds,
            )
    results = [answer() for _ in range(60)]
    for sequence in sequences:
        own = [one for one in results if one.get_response().id == str(sequence)]
        assert [one.as_numpy("seen").tolist() for one in own] == [
            [*range(n + 1)] for n in range(20)
        ]
        assert len({one.as_numpy("pid").item() for one in own}) == 1
    eventually(lambda: site.notes().count("freed") == 3)
    client.stop_stream()
    with pytest.raises(InferenceServerException, match=r"FAILED_PRECONDITION.*not open"):
        step(client.infer, 7, 0)
    site.await_rest()


def test_a_request_that_fails_ends_its_sequence_and_a_start_begins_afresh(site):
    client = connect(site, TOTAL)
    answer = open_stream(client)
    for number, keys in enumerate([{"start": True}, {"fail": True}, {}, {"start": True}, {}]):
        step(client.async_stream_infer, 1, number, **keys)
    assert answer().as_numpy("seen").tolist() == [0]
    assert "as asked" in answer().message()
    assert "not open" in answer().message()
    assert [answer().as_numpy("seen").tolist() for _ in range(2)] == [[3], [3, 4]]
    assert step(client.infer, 1, 5, start=True).as_numpy("seen").tolist() == [5]
    client.stop_stream()


def test_a_sequence_outlasts_a_drain_and_fails_with_its_replica(site):
    client = connect(site, TOTAL)
    by_pid = {one.popen.pid: one for one in site.workers.values()}
    home = by_pid[step(client.infer, 1, 0, start=True).as_numpy("pid").item()]
    home.popen.terminate()
    site.await_replicas("a", 1)
    assert step(client.infer, 1, 1, end=True).as_numpy("seen").tolist() == [0, 1]
    assert home.stop() == 0

    by_pid[step(client.infer, 2, 0, start=True).as_numpy("pid").item()].stop(signal.SIGKILL)
    site.await_replicas("a", 0)
    site.start_worker("a", 0)
    site.await_replicas("a", 1)
    with pytest.raises(InferenceServerException, match=r"UNAVAILABLE.*had the sequence"):
        step(client.infer, 2, 1)


def test_an_idle_sequence_ends(site):
    client = connect(site, TOTAL, gateway={"stall_timeout": "500ms"})
    step(client.infer, 1, 0, start=True)
    eventually(lambda: "freed 1" in site.notes())
    with pytest.raises(InferenceServerException, match="stall_timeout"):
        step(client.infer, 1, 1)


def test_priority_and_timeout(site):
    client = connect(site, stage("a", "handlers:work"))
    answer = open_stream(client)
    client.async_stream_infer("p", [], request_id="first", parameters={"until": "go"})
    eventually(lambda: "first" in site.notes())
    for name, priority in {"c": 0, "b": 5, "a": 1}.items():
        client.async_stream_infer("p", [], request_id=name, priority=priority)
    client.async_stream_infer("p", [], request_id="late", timeout=100_000)
    assert "DEADLINE_EXCEEDED" in answer().message()
    eventually(lambda: site.workers["a", 0].metric("stage_active_requests") == 4)
    (site.directory / "go").touch()
    assert {answer().get_response().id for _ in range(4)} == {"first", *"abc"}
    assert site.notes().split()[1::3] == ["first", *"abc"]
    client.stop_stream()


def test_what_is_not_honoured_is_refused(site):
    client = connect(site, stage("a"))
    for why, keys in {
        "honour the parameter 'triton_x'": {"parameters": {"triton_x": {"bool_param": True}}},
        "'priority' must be": {"parameters": {"priority": {"int64_param": -1}}},
        "'timeout' must be": {"parameters": {"timeout": {"string_param": "5"}}},
        "'sequence_id' must be": {"parameters": {"sequence_id": {"bool_param": True}}},
        "need a sequence_id": {"parameters": {"sequence_end": {"bool_param": True}}},
        "no classification extension": {"outputs": [{"parameters": {"classification": {}}}]},
    }.items():
        with fails("INVALID_ARGUMENT", why):
            client._client_stub.ModelInfer(service_pb2.ModelInferRequest(model_name="p", **keys))
