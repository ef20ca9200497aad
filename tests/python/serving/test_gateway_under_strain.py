"""Floods of connections, pings, and requests that swell when they are parsed."""

import contextlib
import ctypes
import os
import socket
import stat

import grpc
import pytest

import tensorferry
from helpers import PATIENT, eventually
from services import fails, stage
from tensorferry import client as client_module
from tensorferry.client import Client

INFER = "/tensorferry.gateway.v1.GatewayService/Infer"
PIDFD_GETFD = 438
MODEL_INFER = "/inference.GRPCInferenceService/ModelInfer"


def test_it_outlives_more_connections_than_it_has_descriptors(site):
    site.define(stage("a"))
    site.start_worker("a")
    site.start_gateway(prefix=["prlimit", "--nofile=256"])
    site.await_replicas("a", 1)
    assert len(site.client.infer("p", {})) == 0
    host, port = site.address.split(":")
    with contextlib.ExitStack() as stack:
        for _ in range(400):
            stack.enter_context(socket.create_connection((host, int(port))))
        site.gateway.expect("turning connections away")
        assert len(site.client.infer("p", {})) == 0
        assert site.gateway.metric("gateway_ready_replicas") == 1
    eventually(lambda: len(os.listdir(f"/proc/{site.gateway.popen.pid}/fd")) < 100)
    assert len(site.sluggish_client().infer("p", {}, timeout=PATIENT)) == 0


def test_a_dead_listener_fails_healthz(site):
    site.serve(stage("a"))
    assert site.gateway.get("/healthz")[0] == 200
    pid, port = site.gateway.popen.pid, int(site.address.split(":")[1])
    process = os.pidfd_open(pid)
    for number in os.listdir(f"/proc/{pid}/fd"):
        copy = ctypes.CDLL(None).syscall(PIDFD_GETFD, process, int(number), 0)
        if copy < 0:
            continue
        if not stat.S_ISSOCK(os.fstat(copy).st_mode):
            os.close(copy)
            continue
        with socket.socket(fileno=copy) as one:
            listens = one.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
            if listens and one.getsockname() == ("127.0.0.1", port):
                one.shutdown(socket.SHUT_RDWR)
                break
    else:
        pytest.skip("this user cannot take a child's descriptors")
    os.close(process)
    eventually(lambda: site.gateway.get("/healthz")[0] == 503)


@pytest.mark.parametrize("floor", [None, "1m"])
def test_a_client_may_ping_as_often_as_min_ping_interval(site, floor):
    site.serve(
        stage("a", "delay", options={"time": "9s"}), gateway=floor and {"min_ping_interval": floor}
    )
    options = {"grpc.keepalive_time_ms": 1500, "grpc.http2.max_pings_without_data": 0}
    outcome = fails("UNAVAILABLE", "ping") if floor else contextlib.nullcontext()
    with Client(site.address, options=options) as client, outcome:
        assert len(client.infer("p", {})) == 0


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def field(number, value):
    return varint(number << 3 | 2) + varint(len(value)) + value


def test_health_knows_each_service_by_name(site):
    site.serve(stage("a"))
    with grpc.insecure_channel(site.address) as channel:
        check = channel.unary_unary("/grpc.health.v1.Health/Check")
        for method in (INFER, MODEL_INFER):
            assert check(field(1, method.split("/")[1].encode())) == b"\x08\x01"
        with fails("NOT_FOUND"):
            check(field(1, b"other"))


def strings(count):
    shape = field(3, varint(count))
    tensor = field(1, b"x") + field(2, b"BYTES") + shape + field(5, field(8, b"a") * count)
    return field(1, b"p") + field(5, tensor)


@pytest.mark.parametrize("max_bytes", [64, 16384])
def test_requests_that_swell_stay_within_the_bound_and_leave_nothing(site, max_bytes):
    many = 10**7
    site.serve(
        stage("a", "handlers:Hoard"),
        gateway={"max_bytes": f"{max_bytes}MiB", "max_message": "32MiB"},
    )
    before = site.gateway.status("RssAnon")
    with grpc.insecure_channel(site.address) as channel:
        unary, chunked = channel.unary_unary(MODEL_INFER), channel.stream_stream(INFER)
        with fails("INVALID_ARGUMENT", "too many inputs"):
            unary(field(1, b"p") + field(5, b"") * many)
        with fails("INVALID_ARGUMENT", "too many tensors"):
            list(chunked(iter([field(1, b"p") + field(4, field(1, b"") * many)])))
        assert unary(strings(many // 100))
        with (
            fails("RESOURCE_EXHAUSTED", "max_bytes")
            if max_bytes == 64
            else contextlib.nullcontext()
        ):
            assert unary(strings(many))
    assert site.gateway.status("VmHWM") < (max_bytes + 2 * 32 + 32) * 1024
    eventually(lambda: site.gateway.status("RssAnon") - before < 64 * 1024)


def test_deep_parameters_are_the_clients_fault(site):
    client = site.serve(stage("a", "handlers:describe"))
    request = client_module._message_class("InferRequest")

    def call(depth):
        text = '{"[\\"[": ' + "[" * (depth - 1) + "]" * (depth - 1) + "}"
        return list(client._infer(iter([request(pipeline="p", parameters=text)])))

    assert call(100)
    for depth in (101, 2000, 400_000):
        with fails("INVALID_ARGUMENT", "nested 100 deep"):
            call(depth)
    deep = []
    for _ in range(100_000):
        deep = [deep]
    with pytest.raises(tensorferry.InvalidArgument, match="nested 100 deep"):
        client.infer("p", {}, parameters={"x": deep})
