"""The Open Inference Protocol over HTTP, with Triton's client and by hand."""

import http.client
import json
import signal
import socket
import ssl
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from helpers import PATIENT, eventually
from services import certificate, stage

INFER = "/v2/models/p/infer"
ONE = {"inputs": [{"name": "x", "datatype": "INT32", "shape": [1], "data": [7]}]}
HOLD = stage("a", "handlers:hold", options={"name": "a"}, concurrency=4)


def serve(site, *stages, gateway=None, **keys):
    gateway = {"http_listen": "127.0.0.1:0"} | (gateway or {})
    site.serve(*stages or [stage("a")], gateway=gateway, **keys)
    return site.gateway.expect(r"HTTP is at (\S+)")[1]


def ask(address, path, body=None, headers=None, context=None):
    """The status, and the JSON of the response."""
    if context:
        connection = http.client.HTTPSConnection(address, timeout=PATIENT, context=context)
    else:
        connection = http.client.HTTPConnection(address, timeout=PATIENT)
    try:
        body = json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, body, headers or {})
        response = connection.getresponse()
        return response.status, json.loads(response.read())
    finally:
        connection.close()


def refusal(*arguments, **keys):
    status, body = ask(*arguments, **keys)
    return f"{status} {body['error']}"


def begin(address, body, length=None):
    """A socket that has sent a request, which may be cut short."""
    host, port = address.split(":")
    connection = socket.create_connection((host, int(port)), PATIENT)
    head = f"POST {INFER} HTTP/1.1\r\nHost: h\r\nContent-Length: {length or len(body)}\r\n\r\n"
    connection.sendall((head + body).encode())
    return connection


def held(name):
    return json.dumps(ONE | {"id": name, "parameters": {"at": "a"}})


def extremes():
    arrays = {
        "bool": np.array([True, False]),
        "empty": np.zeros((0, 3), np.int8),
        "scalar": np.array(1.5),
    }
    for name in ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"):
        arrays[name] = np.array([[np.iinfo(name).min], [np.iinfo(name).max]], name)
    for name in ("float32", "float64"):
        limits = np.finfo(name)
        arrays[name] = np.array([limits.min, limits.smallest_subnormal, -0.0, 1 / 3, 1e20], name)
    arrays["large"] = np.random.default_rng(1).random(300_000, np.float32)
    return arrays


@pytest.mark.parametrize("binary_in", [False, True])
@pytest.mark.parametrize("binary_out", [False, True])
def test_every_datatype_arrives_exactly(site, binary_in, binary_out):
    arrays = extremes() | {"text": np.array([['é"\n'.encode(), b""]], object)}
    if binary_in and binary_out:
        arrays |= {"half": np.array([1.5], np.float16), "bytes": np.array([b"\xff\0"], object)}
    inputs = [
        triton.InferInput(name, a.shape, np_to_triton_dtype(a.dtype)).set_data_from_numpy(
            a, binary_in
        )
        for name, a in arrays.items()
    ]
    outputs = [triton.InferRequestedOutput(name, binary_out) for name in arrays]
    with triton.InferenceServerClient(serve(site)) as client:
        result = client.infer("p", inputs, outputs=outputs, request_id="r1")
    assert result.get_response()["id"] == "r1"
    for name, sent in arrays.items():
        got = result.as_numpy(name)
        assert got.shape == sent.shape, name
        if sent.dtype == object:
            assert [t if binary_out else t.encode() for t in got.flat] == list(sent.flat)
        else:
            assert (got.dtype, got.tobytes()) == (sent.dtype, sent.tobytes()), name
    site.await_rest()


def test_what_json_cannot_hold(site):
    with triton.InferenceServerClient(serve(site)) as client:

        def as_json(array):
            one = triton.InferInput("x", array.shape, np_to_triton_dtype(array.dtype))
            outputs = [triton.InferRequestedOutput("x", False)]
            return client.infer("p", [one.set_data_from_numpy(array)], outputs=outputs).as_numpy(
                "x"
            )

        odd = np.array([np.nan, np.inf, -np.inf], np.float32)
        assert np.array_equal(as_json(odd), odd, equal_nan=True)
        for array in (np.ones(1, np.float16), np.array([b"\xff"], object)):
            with pytest.raises(InferenceServerException, match="Ask for it with binary_data"):
                as_json(array)


def test_a_bad_request_names_its_fault(site):
    address = serve(site)

    def with_input(**keys):
        return {"inputs": [ONE["inputs"][0] | keys]}

    nested = with_input(shape=[2, 2], data=[[1, 2], [3, 4]]) | {"outputs": None}
    assert ask(address, INFER, nested)[1]["outputs"][0]["data"] == [1, 2, 3, 4]
    assert ask(address, INFER, b"\xef\xbb\xbf" + json.dumps(ONE).encode() + b"\r\n")[0] == 200
    assert ask(address, INFER, iter([json.dumps(ONE).encode()]))[0] == 200  # In chunks.
    for body, why in [
        ("", "not valid JSON"),
        (b'{"id": "\xff"}', "not valid JSON"),
        ("[" * 100_000 + "]" * 100_000, "must be a JSON object"),
        ({}, '"inputs" is missing'),
        ({"inputs": [3]}, '"name" is missing'),
        (ONE | {"id": 3}, '"id" must be a JSON string'),
        (ONE | {"parameters": {"k": []}}, "must be a string, a number or a bool"),
        (with_input(data=[2**31]), "'2147483648' is no INT32"),
        (with_input(data=[1.5]), "'1.5' is no INT32"),
        (with_input(datatype="UINT64", data=[2**64]), "is no UINT64"),
        (with_input(datatype="FP32", data=[1e39]), "is no FP32"),
        (with_input(datatype="FP16"), "goes as binary data"),
        (with_input(datatype="int"), "no datatype of the protocol"),
        (with_input(data=[1, 2]), "has 4 bytes, and 8 came"),
        (with_input(shape=[2, 2], data=[[1], [2, 3, 4]]), "nested otherwise than its shape"),
        (with_input(shape=[2], datatype="BYTES", data=["a"]), "'x'"),
        (with_input(data=None, parameters={"binary_data_size": 4}), "0 bytes are left"),
        (
            with_input(data=None, parameters={"shared_memory_region": "r"}),
            "no shared_memory_region",
        ),
        (
            ONE | {"outputs": [{"name": "x", "parameters": {"classification": 1}}]},
            "no classification",
        ),
    ]:
        answer = refusal(address, INFER, body)
        assert answer.startswith("400") and why in answer, answer  # noqa: PT018

    text = json.dumps(ONE)
    for length, why in [
        (len(text), "belong to no input"),
        (999, "the body has"),
        ("-1", "the body has"),
    ]:
        assert why in refusal(
            address, INFER, text + "..", {"Inference-Header-Content-Length": length}
        )
    assert refusal(address, INFER, ONE, {"Content-Encoding": "gzip"}).startswith("415")
    assert refusal(address, "/v2/models/q/infer", ONE).startswith("404 Request for unknown model")
    assert refusal(address, "/v2/models/p/versions/2/infer", ONE).startswith("404")
    assert refusal(address, "/v2/models/p/generate", ONE).startswith("501")
    assert refusal(address, "/").startswith("404")
    assert refusal(address, INFER).startswith("405")
    site.await_rest()


def test_headers_and_parameters_reach_the_handler(site):
    address = serve(site, stage("a", "handlers:describe"))
    headers = {"traceparent": f"00-{'a' * 32}-{'b' * 16}-01", "x-request-id": "r7"}
    parameters = {"n": -1, "t": 0.5, "s": "é"}
    body = ONE | {"parameters": parameters | {"binary_data_output": False}}
    facts = json.loads(ask(address, INFER, body, headers)[1]["outputs"][0]["data"][0])
    assert (facts["id"], facts["traceparent"]) == ("r7", headers["traceparent"])
    assert facts["parameters"] == parameters


def test_a_body_past_the_limit_is_refused_unread(site):
    address = serve(site, gateway={"max_message": "2MiB"})
    with begin(address, "", length=1 << 40) as connection:
        assert connection.recv(100).startswith(b"HTTP/1.1 413")
    for body in (bytes(3 << 20), iter([bytes(1 << 20)] * 3)):
        assert refusal(address, INFER, body).startswith(
            "413 the request's body is over gateway.max_message (2 MiB)"
        )
    with pytest.raises(ConnectionError):
        ask(address, INFER, iter(lambda: bytes(1 << 20), None))
    assert ask(address, INFER, ONE)[0] == 200
    site.await_rest()


def test_both_ports_share_the_limits(site):
    limits = {"max_requests": 1, "max_bytes": "16MiB", "max_message": "2MiB"}
    address = serve(site, HOLD, gateway=limits)
    assert "max_bytes" in refusal(address, INFER, ONE | {"junk": [[]] * 300_000})
    site.await_rest()
    stream = site.client.stream("p", {"x": np.ones(1)}, parameters={"at": "a"})
    eventually(lambda: "holding" in site.notes())
    answer = refusal(address, INFER, ONE)
    assert answer.startswith("429")
    assert "max_requests" in answer
    stream.close()
    site.await_rest()
    assert refusal(address, INFER, ONE | {"parameters": {"at": "a", "timeout": 1000}}).startswith(
        "504"
    )


def test_a_client_that_goes_or_stalls_frees_its_request(site):
    address = serve(site, HOLD, stage("b", "handlers:grow"), gateway={"stall_timeout": "2s"})
    with begin(address, held("gone")):
        eventually(lambda: "holding gone" in site.notes())
    eventually(lambda: "cancelled gone" in site.notes())
    large = json.dumps(ONE | {"parameters": {"size": 64 << 20, "binary_data_output": True}})
    with begin(address, "{", length=100), begin(address, large) as reader:
        assert reader.recv(12) == b"HTTP/1.1 200"
        assert ask(address, INFER, ONE | {"parameters": {"size": 1}})[0] == 200
        site.await_rest()


def test_clients_that_close_in_mid_upload_keep_nothing(site):
    address = serve(site, gateway={"max_requests": 8})
    files = Path(f"/proc/{site.gateway.popen.pid}/fd")
    assert ask(address, INFER, ONE)[0] == 200
    before = len(list(files.iterdir()))
    for _ in range(32):
        begin(address, "{", length=100).close()
    eventually(lambda: len(list(files.iterdir())) <= before + 2)
    site.await_rest()


def test_slow_uploads_neither_block_others_nor_fail(site):
    limits = {"max_requests": 2, "max_bytes": "16MiB", "max_message": "8MiB"}
    address = serve(site, gateway=limits, settings={"peer_timeout": "2s"})
    with begin(address, "{", length=100):
        assert ask(address, INFER, ONE)[0] == 200
    site.await_rest()
    text = json.dumps(ONE)
    with (
        begin(address, text, len(text) + 40 * 65536) as steady,
        begin(address, "{", length=100) as stalled,
    ):
        eventually(lambda: site.gateway.metric("gateway_requests_in_flight") == 2)
        for _ in range(40):
            steady.sendall(b" " * 65536)
            ask(address, INFER, ONE)  # While it is refused, the room is wanted.
            time.sleep(0.1)
        assert steady.recv(12) == b"HTTP/1.1 200"
        stalled.sendall(b" " * 99)
        assert stalled.recv(12) == b"HTTP/1.1 504"


def test_a_bad_request_ends_its_sequence(site):
    address = serve(site)
    bad = {"inputs": [ONE["inputs"][0] | {"data": [1.5]}]}
    for body, start, status in [
        (ONE, True, 200),
        (ONE, False, 200),
        (bad, False, 400),
        (ONE, False, 400),
    ]:
        marks = {"sequence_id": 5, "sequence_start": start}
        assert ask(address, INFER, body | {"parameters": marks})[0] == status


def test_many_clients_each_get_their_own(site):
    address = serve(site)

    def call(seed):
        values = np.random.default_rng(seed).integers(0, 255, seed * 1000, np.uint8)
        one = triton.InferInput("x", values.shape, "UINT8").set_data_from_numpy(
            values, seed % 2 == 0
        )
        with triton.InferenceServerClient(address) as client:
            return all(
                np.array_equal(client.infer("p", [one]).as_numpy("x"), values) for _ in range(3)
            )

    with ThreadPoolExecutor(16) as pool:
        assert all(pool.map(call, range(64)))
    site.await_rest()


@pytest.mark.parametrize("finishes", [True, False])
def test_a_drain_waits_for_its_requests(site, finishes):
    address = serve(site, HOLD, gateway={"drain_timeout": "60s" if finishes else "200ms"})
    with begin(address, held("r")) as connection:
        eventually(lambda: "holding r" in site.notes())
        site.gateway.popen.send_signal(signal.SIGTERM)
        site.gateway.expect("draining")
        if finishes:
            (site.directory / "go").touch()
        assert connection.recv(100).startswith(b"HTTP/1.1 200" if finishes else b"HTTP/1.1 503")
    assert site.gateway.popen.wait(PATIENT) == 0


def test_mutual_tls_and_token(site):
    for name in ("server", "mine", "stranger"):
        certificate(site.directory, name)
    (site.directory / "token").write_text("s3cret\n")
    files = {"tls_cert": "server.pem", "tls_key": "server.key", "tls_client_ca": "mine.pem"}
    address = serve(site, gateway=files | {"token_file": "token"})

    def tls(name):
        context = ssl.create_default_context(cafile=site.directory / "server.pem")
        if name:
            context.load_cert_chain(site.directory / f"{name}.pem", site.directory / f"{name}.key")
        return context

    token = {"Authorization": "Bearer s3cret"}
    assert ask(address, INFER, ONE, token, tls("mine"))[1]["outputs"][0]["data"] == [7]
    assert ask(address, "/v2/health/ready", context=tls("mine")) == (200, {"ready": True})
    for path, body in [
        (INFER, ONE),
        ("/v2", None),
        ("/v2/models/p/config", None),
        ("/v2/repository/index", ""),
    ]:
        assert refusal(address, path, body, context=tls("mine")).startswith("401")
    for context in (tls("stranger"), tls(None), None):
        with pytest.raises((OSError, http.client.HTTPException)):
            ask(address, INFER, ONE, token, context)


def test_it_is_closed_by_default(site):
    address = serve(site)
    for listen, why in [
        ("0.0.0.0:0", "HTTP at '0.0.0.0:0' would be open"),
        ("8000", "http_listen: expected"),
        (address, "is taken"),
    ]:
        assert why in site.refusal("gateway", f"--http-listen={listen}", "--name=second")
    site.define(stage("a"))
    site.start_gateway("--name=third")
    assert "HTTP" not in site.gateway.log
