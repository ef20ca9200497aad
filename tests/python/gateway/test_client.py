"""When the client reads its inputs and starts a request, and how it connects."""

import asyncio
import socket

import numpy as np
import pytest

from helpers import MIB, PATIENT, eventually
from services import fails, stage
from tensorferry.client import AsyncClient, Client

ONE = {"x": np.ones(1)}


def refilled(call):
    """The results of three calls with one array, which holds 0, 1 and 2 in turn, and then 9."""
    array, results = np.empty(3 * MIB, np.uint8), []
    for value in range(3):
        array[:] = value
        results.append(call("p", {"x": array}))
    array[:] = 9
    return results


def values(messages):
    return [set(message["x"].numpy().tobytes()) for message in messages]


def test_inputs_have_the_values_that_they_had_at_the_call(site):
    client = site.serve(stage("a", concurrency=3))
    assert values(next(stream) for stream in refilled(client.stream)) == [{0}, {1}, {2}]


def test_so_they_do_under_asyncio(site):
    site.serve(stage("a", concurrency=3))

    async def main():
        async with AsyncClient(site.address) as client:
            streamed = [message for stream in refilled(client.stream) async for message in stream]
            return streamed, await asyncio.gather(*refilled(client.infer))

    assert [values(messages) for messages in asyncio.run(main())] == [[{0}, {1}, {2}]] * 2


def test_a_stream_that_is_never_read_starts_and_can_end(site):
    client = site.serve(stage("a", "handlers:hold", options={"name": "a"}, concurrency=4))
    notes = site.directory / "notes"

    def noted(line):
        eventually(lambda: notes.exists() and line in notes.read_text())

    def hold(client, name, **options):
        return client.stream("p", ONE, request_id=name, parameters={"at": "a"}, **options)

    streams = {name: hold(client, name) for name in ("closed", "dropped")}
    noted("holding closed")
    noted("holding dropped")
    streams["closed"].close()
    noted("cancelled closed")
    streams.clear()
    noted("cancelled dropped")

    # Its time runs from the call, so it is too late to let the handler answer.
    late = hold(client, "late", timeout=2)
    noted("cancelled late")

    async def main():
        async with AsyncClient(site.address) as other:
            stream = hold(other, "async")
            await asyncio.to_thread(noted, "holding async")
            await stream.aclose()
            await asyncio.to_thread(noted, "cancelled async")

    asyncio.run(main())
    (site.directory / "go").touch()
    with fails("DEADLINE_EXCEEDED"):
        next(late)


def test_channel_options_reach_grpc(site):
    site.serve(stage("a"))
    limit = {"grpc.max_receive_message_length": 1000}
    for options in (limit, list(limit.items())):
        with Client(site.address, options=options) as client:
            assert client.infer("p", ONE)["x"].numpy() == 1
            with fails("RESOURCE_EXHAUSTED"):
                client.infer("p", {"x": np.ones(1000)})


@pytest.fixture
def proxy(monkeypatch):
    """A proxy in the environment, which never answers."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(PATIENT)
        for name in ("grpc_proxy", "https_proxy", "http_proxy"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{listener.getsockname()[1]}")
        for name in ("no_grpc_proxy", "no_proxy"):
            monkeypatch.delenv(name, raising=False)
        yield listener


def test_only_a_gateway_on_another_machine_is_reached_through_the_proxy(site, proxy):
    site.serve(stage("a"))
    port = site.address.rpartition(":")[2]
    for host in ("127.0.0.1", "localhost", "dns:///localhost", "ipv4:127.0.0.1"):
        with Client(f"{host}:{port}") as client:
            assert client.infer("p", ONE, timeout=PATIENT)["x"].numpy() == 1

    with Client("localhost.invalid:8001") as client:
        stream = client.stream("p", ONE)
        with proxy.accept()[0] as connection:
            assert connection.recv(100).startswith(b"CONNECT localhost.invalid:8001 ")
        stream.close()
