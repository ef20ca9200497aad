"""The gateway's own call, its limits and its security."""

import asyncio
import concurrent.futures
import queue
import zlib

import grpc
import ml_dtypes
import numpy as np
import pytest

import tensorferry
from helpers import MIB, eventually, need_program, run
from services import certificate, fails, stage
from tensorferry import client as client_module
from tensorferry.client import AsyncClient, Client

ONE = {"x": np.ones(1)}
HOLD = stage("a", "handlers:hold", options={"name": "a"}, concurrency=8)


def test_tensors_of_every_kind_come_back(site):
    client = site.serve(stage("a"), stage("b"), stage("c"))
    rng = np.random.default_rng(1)
    arrays = {
        "odd": rng.integers(0, 255, 3 * MIB + 1, dtype=np.uint8),
        "empty": np.zeros((0, 3), np.float32),
        "0-d": np.array(2.5),
        "strided": rng.random((300, 500))[::-2, ::3],
        "bf16": rng.random(7).astype(ml_dtypes.bfloat16),
        "fp8 é\n": rng.random(9).astype(ml_dtypes.float8_e4m3fn),
    }
    text = [["a", "é"], [b"\0\xff\0", ""]]
    message = client.infer("p", arrays | {"text": text}, meta=b"\0meta")
    assert list(message) == [*arrays, "text"]
    assert message.meta == b"\0meta"
    assert message["text"].strings().tolist() == [[b"a", "é".encode()], [b"\0\xff\0", b""]]
    for name, array in arrays.items():
        np.testing.assert_array_equal(message[name].numpy(), array, strict=True)
    assert len(client.infer("p", {})) == 0
    many = {str(index): np.array([index]) for index in range(5000)}
    assert [t.numpy()[0] for t in client.infer("p", many).values()] == list(range(5000))
    site.await_rest()
    site.gateway.await_metric("gateway_requests_total", 3, pipeline="p", status="OK")
    site.workers["b", 0].await_metric("stage_handler_seconds_count", 3, stage="b")
    for service in site.services:
        run(need_program("promtool"), "check", "metrics", input=service.get("/metrics")[1])


@pytest.mark.parametrize("size", [4 * MIB + 1, 2048 * MIB + 1])
def test_fault_23_any_size_goes_in_chunks(site, size):
    data = np.resize(np.random.default_rng(2).integers(0, 255, 1_000_003, dtype=np.uint8), size)
    back = site.serve(stage("a")).infer("p", {"x": data})["x"].numpy()
    assert (back.size, zlib.crc32(back)) == (size, zlib.crc32(data))


def test_asyncio(site):
    site.serve(stage("a", "handlers:count", concurrency=4))

    async def main():
        async with AsyncClient(site.address) as client:

            async def numbers(n):
                stream = client.stream("p", ONE, parameters={"n": n})
                return [int(message["i"].numpy()) async for message in stream]

            assert await asyncio.gather(*map(numbers, range(9))) == [[*range(n)] for n in range(9)]
            assert (await client.infer("p", ONE, parameters={"n": 1}))["i"].numpy() == 0
            with pytest.raises(tensorferry.InvalidArgument, match="several messages"):
                await client.infer("p", ONE, parameters={"n": 3})
            with fails("NOT_FOUND", "no pipeline 'q'"):
                await client.infer("q", ONE)

    asyncio.run(main())


def test_malformed_calls_are_refused(site):
    site.serve(stage("a"))
    request = client_module._message_class("InferRequest")

    def first(shape=(4,), chunk=b"", code=1, **keys):
        tensor = {"name": b"x", "dtype_code": code, "dtype_bits": 8, "shape": shape}
        header = {"tensors": [tensor]}
        return request(pipeline="p", header=header, chunk=chunk, **keys).SerializeToString()

    cases = {
        "no request": [],
        "not a valid protobuf": [b"\x2a\x05ab"],
        "only 3 have come": [first(chunk=b"abc")],
        "more have come": [first(chunk=b"abcd"), request(chunk=b"e").SerializeToString()],
        "one header": [first(), first()],
        "extent -1": [first([-1])],
        "overflows": [first([2**40, 2**40])],
        "DLPack": [first(code=256)],
        "JSON object": [first(parameters="[1]")],
        "at most 1024": [first(request_id="r" * 1025)],
        "strings end": [first(chunk=b"\1\0\0\0", code=128)],
    }
    with grpc.insecure_channel(site.address) as channel:
        call = channel.stream_stream("/tensorferry.gateway.v1.GatewayService/Infer")
        for why, frames in cases.items():
            with fails("INVALID_ARGUMENT", why):
                list(call(iter(frames)))
    site.await_rest()


def test_inputs_must_fit_the_signature(site):
    inputs = {"x": {"dtype": "FP32", "shape": [-1, 2]}, "s": {"dtype": "BYTES", "optional": True}}
    client = site.serve(stage("a"), inputs=inputs)
    good = {"x": np.ones((3, 2), np.float32)}
    assert len(client.infer("p", good)) == 1
    assert len(client.infer("p", good | {"s": "text"})) == 2
    for tensors, why in [
        ({}, "'x' is missing"),
        ({"x": np.ones((3, 2))}, "float64[3, 2], and the pipeline declares float32[-1, 2]"),
        ({"x": np.ones((3, 3), np.float32)}, "float32[3, 3]"),
        (good | {"z": np.ones(1)}, "'z' is not among"),
    ]:
        with fails("INVALID_ARGUMENT", why):
            client.infer("p", tensors)


def test_admission(site):
    limits = {"max_requests": 2, "max_bytes": "16MiB", "max_message": "2MiB"}
    client = site.serve(HOLD, gateway=limits)
    ten = {"x": np.ones(10 * MIB, np.uint8)}
    with fails("RESOURCE_EXHAUSTED", "takes 17 MiB", "max_bytes is 16 MiB"):
        client.infer("p", {"x": np.ones(17 * MIB, np.uint8)})
    with concurrent.futures.ThreadPoolExecutor() as pool:
        held = [pool.submit(client.infer, "p", ten, parameters={"at": "a"})]
        eventually(lambda: site.gateway.metric("gateway_bytes_in_flight") == 10 * MIB)
        with fails("RESOURCE_EXHAUSTED", "gateway.max_bytes"):
            client.infer("p", ten)
        held.append(pool.submit(client.infer, "p", ONE, parameters={"at": "a"}))
        eventually(lambda: site.gateway.metric("gateway_requests_in_flight") == 2)
        with fails("RESOURCE_EXHAUSTED", "gateway.max_requests"):
            client.infer("p", ONE)
        (site.directory / "go").touch()
        assert [len(one.result()) for one in held] == [1, 1]
    assert client.infer("p", ten).nbytes == 10 * MIB
    site.gateway.await_metric("gateway_requests_total", 3, status="RESOURCE_EXHAUSTED")


def test_a_silent_client_does_not_keep_others_out(site):
    client = site.serve(stage("a"), gateway={"max_bytes": "16MiB"}, settings={"peer_timeout": "1s"})
    never = queue.Queue()
    silent = client._infer(iter(never.get, None))
    eventually(lambda: site.gateway.metric("gateway_requests_in_flight") == 1)
    assert len(client.infer("p", ONE)) == 1
    assert silent.code().name == "DEADLINE_EXCEEDED"
    never.put(None)


def test_a_slow_client_holds_the_stages_back(site, monkeypatch):
    # Otherwise the client's own gRPC reads far ahead.
    monkeypatch.setattr(client_module, "_OPTIONS", [("grpc.http2.bdp_probe", 0)])
    client = site.serve(stage("a", "handlers:count"), stage("b"))
    stream = client.stream("p", ONE, parameters={"n": 400, "size": MIB})
    for read, message in enumerate(stream):
        assert message["i"].numpy() == read
        if read % 100 == 0:
            # Scrapes take far longer than a message does, so the stage has time to run ahead.
            made = max(site.workers["a", 0].metric("sent_bytes_total") for _ in range(30)) / MIB
            assert made < read + 60
    assert read == 399


def test_request_timeout_ends_a_client_that_stalls(site):
    client = site.serve(stage("a", "handlers:count"), gateway={"request_timeout": "1s"})
    stream = client.stream("p", ONE, parameters={"n": 10_000, "size": MIB})
    next(stream)
    site.await_rest()
    site.gateway.await_metric("gateway_requests_total", 1, status="DEADLINE_EXCEEDED")
    with pytest.raises(grpc.RpcError):
        list(stream)


def test_mutual_tls_and_token(site):
    _, server = certificate(site.directory, "server")
    mine, stranger = certificate(site.directory, "mine"), certificate(site.directory, "stranger")
    (site.directory / "token").write_text("s3cret\r\n")
    files = {"tls_cert": "server.pem", "tls_key": "server.key", "tls_client_ca": "mine.pem"}
    plain = site.serve(stage("a"), gateway=files | {"token_file": "token"})

    def call(identity, token):
        with Client(site.address, grpc.ssl_channel_credentials(server, *identity), token) as client:
            return client.infer("p", ONE)

    assert len(call(mine, "s3cret")) == 1
    for token in (None, "s3cre", "s3crets3cret", "S3cret"):
        with fails("UNAUTHENTICATED"):
            call(mine, token)
    for identity in ((), stranger):
        with fails("UNAVAILABLE"):
            call(identity, "s3cret")
    with fails("UNAVAILABLE"):
        plain.infer("p", ONE)
    assert "s3cret" not in site.gateway.log


def test_a_gateway_that_cannot_serve_says_why(site):
    (site.directory / "junk").write_text("two words")
    for gateway, flags, why in [
        ({}, ["--grpc-listen=0.0.0.0:0"], "without TLS"),
        ({}, ["--grpc-listen=8001"], "expected HOST:PORT"),
        ({}, ["--arena-max=900TiB"], "arena.max"),
        ({"tls_cert": "junk"}, [], "needs both"),
        ({"tls_cert": "junk", "tls_key": "none"}, [], "tls_key: cannot read"),
        ({"tls_cert": "junk", "tls_key": "junk"}, [], "not PEM"),
        ({"token_file": "junk"}, [], "one word"),
    ]:
        site.define(stage("a"), gateway=gateway)
        assert why in site.refusal("gateway", *flags)
    site.serve(stage("a"))
    assert "port is taken" in site.refusal("gateway", "--name=b", f"--grpc-listen={site.address}")
