"""Requests whose input is many messages, through our clients and Triton's stream."""

import asyncio
import itertools
import queue

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

import tensorferry
from helpers import MIB, PATIENT, eventually
from services import fails, stage
from tensorferry.client import AsyncClient
from triton_client import connect, inputs, open_stream

MORE = {"tensorferry_more_input": True}


def test_outputs_come_while_inputs_are_still_being_sent(site):
    client = site.serve(stage("a"), stage("b"))
    pieces = queue.Queue()
    stream = client.stream("p", iter(pieces.get, None))
    for index, size in enumerate([0, 3, MIB, 1, 3 * MIB // 8]):
        pieces.put(({"x": np.full(size, index)}, b"%d" % index))
        message = next(stream)
        assert (message.stage, message.meta) == ("b", b"%d" % index)
        np.testing.assert_array_equal(message["x"].numpy(), np.full(size, index))
    pieces.put(None)
    assert list(stream) == []
    assert list(client.stream("p", [])) == []
    site.await_rest()


def test_one_array_can_be_reused_and_a_list_is_copied_at_the_call(site):
    client = site.serve(stage("a"))
    array = np.zeros(MIB // 2)

    def refilled():
        for index in range(5):
            array[:] = index
            yield {"x": array}

    assert [set(m["x"].numpy()) for m in client.stream("p", refilled())] == [{i} for i in range(5)]
    stream = client.stream("p", [{"x": array}] * 3)
    array[:] = 9
    assert [set(m["x"].numpy()) for m in stream] == [{4}] * 3


def test_asyncio(site):
    site.serve(stage("a"))

    async def main():
        answered = asyncio.Queue()

        async def pieces(fail):
            for index in range(5):
                yield {"x": np.array(index)}
                await answered.get()
            if fail:
                raise KeyError("the microphone")

        async def read(stream):
            return [answered.put_nowait(None) or m["x"].numpy().item() async for m in stream]

        async with AsyncClient(site.address) as client:
            assert await read(client.stream("p", pieces(False))) == list(range(5))
            with pytest.raises(KeyError, match="microphone"):
                await read(client.stream("p", pieces(True)))
            assert await read(client.stream("p", ({"x": np.array(i)} for i in range(3)))) == [
                0,
                1,
                2,
            ]

    asyncio.run(main())
    site.await_rest()


def test_an_input_that_breaks_off_is_never_taken_for_a_whole_one(site):
    signature = {"x": "int64", "once": "int64"}
    client = site.serve(stage("a", "graph_handlers:Count"), inputs=signature)
    one = {"x": np.array(1)}

    def broken():
        yield one
        raise KeyError("the microphone")

    assert client.infer("p", [one, {"once": np.array(1)}, one])["count"].numpy() == 3
    with pytest.raises(KeyError, match="microphone"):
        client.infer("p", broken())
    with pytest.raises(tensorferry.InvalidArgument, match="a mapping of tensors"):
        client.infer("p", iter([one, 7]))
    with fails("INVALID_ARGUMENT", "'once' is missing"):
        client.infer("p", [one, one])
    with fails("INVALID_ARGUMENT", "float64"):
        client.infer("p", [one, {"x": np.ones(1)}])
    site.await_rest()
    site.workers["a", 0].await_metric("stage_requests_total", 1, status="OK")


def test_a_slow_stage_holds_an_endless_input_back_within_the_limits(site):
    limits = {"max_bytes": "16MiB", "max_message": "2MiB"}
    client = site.serve(stage("a", "handlers:work"), gateway=limits)
    made = itertools.count()
    pieces = ({"x": np.full(MIB // 8, index)} for index in made)
    stream = client.stream("p", pieces, parameters={"until": "go"})
    eventually(lambda: site.workers["a", 0].metric("stage_queued_messages") >= 4)
    assert max(site.workers["a", 0].metric("stage_queued_messages") for _ in range(50)) <= 6
    (site.directory / "go").touch()
    assert [next(stream)["x"].numpy()[0] for _ in range(100)] == list(range(100))
    stream.close()
    site.await_rest()


def test_tritons_stream(site):
    client = connect(site, stage("a"), stage("b", "graph_handlers:Count"), reply=["a", "b"])
    answer = open_stream(client)

    def send(name, value, more=True):
        data = [] if value is None else inputs(x=np.full(value, value))
        client.async_stream_infer("p", data, request_id=name, parameters=MORE if more else {})

    def next_output():
        result = answer()
        response = result.get_response()
        name = response.outputs[0].name
        return (
            response.id,
            response.parameters["tensorferry_stage"].string_param,
            result.as_numpy(name)[-1],
        )

    for name, value in [("r", 1), ("s", 2), ("r", MIB)]:
        send(name, value)
        assert next_output() == (name, "a", value)
    send("r", None, more=False)
    assert next_output() == ("r", "b", 2)
    send("s", 4, more=False)
    assert {next_output(), next_output()} == {("s", "a", 4), ("s", "b", 2)}

    # The rest of a request that has failed is not a new request.
    client.async_stream_infer("q", [], request_id="t", parameters=MORE)
    assert "NOT_FOUND" in answer().message()
    send("t", 5)
    send("t", 6, more=False)
    send("u", 7)
    assert next_output() == ("u", "a", 7)
    client.stop_stream()
    assert "the stream has closed" in answer().message()
    with pytest.raises(InferenceServerException, match="needs ModelStreamInfer"):
        client.infer("p", [], parameters=MORE, client_timeout=PATIENT)
    site.await_rest()


def test_two_open_inputs_of_one_sequence_do_not_block_their_stream(site):
    client = connect(site, stage("a", "graph_handlers:Count"))
    answer = open_stream(client)
    keys = {"sequence_id": 7, "sequence_start": True}
    for name in "rs":
        client.async_stream_infer("p", [], request_id=name, parameters=MORE, **keys)
    assert "still awaits more input" in answer().message()
    client.async_stream_infer("p", inputs(x=np.ones(1)), request_id="r")
    assert answer().as_numpy("count") == 1
    client.stop_stream()
