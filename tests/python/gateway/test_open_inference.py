"""Other people's clients, unmodified."""

import json
import queue
import subprocess

import ml_dtypes
import numpy as np
import pytest
import tritonclient.grpc as triton
from tritonclient.utils import InferenceServerException

from helpers import MIB, PATIENT, ROOT, eventually, need_program, run
from services import stage
from triton_client import connect, inputs, open_stream

OPEN = "inference.GRPCInferenceService"


ONE = inputs(x=np.ones(1))


def grpcurl(site, *words, data=None, check=True):
    body = ["-d", json.dumps(data)] if data is not None else []
    command = [need_program("grpcurl"), "-plaintext", *body, site.address, *words]
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENT, check=False)
    assert (done.returncode == 0) == check, done.stderr
    return done.stdout if check else done.stderr


def test_triton_unary_and_stream_carry_every_datatype(site):
    client = connect(site, stage("a"), stage("b", "handlers:hold", options={"name": "b"}))
    numbers = np.random.default_rng(3).integers(0, 100, (2, 3))
    kinds = [*"?bhiqBHIQefd", ml_dtypes.bfloat16]
    arrays = {np.dtype(kind).name: numbers.astype(kind) for kind in kinds}
    arrays["bytes"] = np.array([[b"", b"\0\xff\0"], ["é".encode(), b"x" * 70_000]], dtype=object)
    arrays["no bytes"] = np.empty((0, 2), dtype=object)
    arrays["large"] = np.random.default_rng(4).integers(0, 255, 4 * MIB + 1, dtype=np.uint8)
    answer = open_stream(client)
    client.async_stream_infer("p", inputs(**arrays), request_id="r")
    for result in (answer(), client.infer("p", inputs(**arrays), request_id="r")):
        assert result.get_response().id == "r"
        for name, array in arrays.items():
            np.testing.assert_array_equal(result.as_numpy(name), array, strict=True)
    client.stop_stream()

    wanted = [triton.InferRequestedOutput(name) for name in ("int8", "bool")]
    response = client.infer("p", inputs(**arrays), outputs=wanted).get_response()
    assert [output.name for output in response.outputs] == ["int8", "bool"]
    with pytest.raises(InferenceServerException, match="without the requested output 'bool'"):
        client.infer("p", ONE, outputs=wanted)
    with pytest.raises(InferenceServerException, match="no classification"):
        client.infer("p", ONE, outputs=[triton.InferRequestedOutput("x", class_count=1)])
    site.await_rest()


def test_triton_metadata_and_readiness(site):
    signature = {"x": {"dtype": "float32", "shape": [-1, 2]}, "s": "strings"}
    client = connect(site, stage("a"), inputs=signature, outputs=signature)
    assert client.get_server_metadata().name == "tensorferry"
    described = client.get_model_metadata("p", "1").inputs
    # The protocol has no way to say that `s` may have any rank.
    assert [(t.name, t.datatype, list(t.shape)) for t in described] == [("x", "FP32", [-1, 2])]
    assert client.is_server_ready()
    assert client.is_model_ready("p")
    assert not client.is_model_ready("q")
    with pytest.raises(InferenceServerException, match="only version 1"):
        client.infer("p", ONE, model_version="2")
    site.workers["a", 0].stop()
    eventually(lambda: not client.is_model_ready("p"))
    assert client.is_server_live()
    assert not client.is_server_ready()


def test_triton_stream_has_many_responses_and_outlives_errors(site):
    client = connect(site, stage("a", "handlers:count"))
    answer = open_stream(client)
    client.async_stream_infer("q", ONE)
    assert "NOT_FOUND" in answer().message()
    client.async_stream_infer("p", ONE, parameters={"n": 0})
    assert "without any output" in answer().message()
    client.async_stream_infer("p", ONE, parameters={"n": 1, "fail": True})
    assert answer().as_numpy("i") == 0
    assert "after the last" in answer().message()
    client.async_stream_infer("p", ONE, parameters={"n": 20}, enable_empty_final_response=True)
    assert [answer().as_numpy("i") for _ in range(20)] == list(range(20))
    assert answer().get_response().parameters["triton_final_response"].bool_param
    with pytest.raises(InferenceServerException, match="Use ModelStreamInfer"):
        client.infer("p", ONE, parameters={"n": 2})
    # An idle stream does not hold up a drain.
    assert site.gateway.stop() == 0
    assert "in flight" not in site.gateway.log
    client.stop_stream()


def test_unary_is_whole_or_an_error(site):
    client = connect(site, stage("a", "handlers:misbehave"))
    merged = client.infer("p", ONE, parameters={"how": "parts"})
    assert (merged.as_numpy("a"), merged.as_numpy("b")) == (1, 2)
    for how, why in {"nothing": "without any output", "complex": "GatewayService/Infer"}.items():
        with pytest.raises(InferenceServerException, match=why):
            client.infer("p", ONE, parameters={"how": how})


def test_fault_23_the_unary_call_says_what_to_use(site):
    client = connect(site, stage("a", "handlers:grow"), gateway={"max_message": "4MiB"})
    says = r"RESOURCE_EXHAUSTED.*Use the streaming call tensorferry\.gateway"
    with pytest.raises(InferenceServerException, match=says):
        client.infer("p", inputs(x=np.zeros(4 * MIB + 1, np.uint8)))
    with pytest.raises(InferenceServerException, match=says):
        client.infer("p", ONE, parameters={"size": 2048 * MIB + 1})


def test_streams_are_limited_and_need_the_token(site):
    (site.directory / "token").write_text("t")
    limits = {"max_bytes": "16MiB", "max_message": "8MiB", "token_file": "token"}
    site.serve(stage("a"), gateway=limits, settings={"send_timeout": "500ms"})
    clients = [triton.InferenceServerClient(site.address) for _ in range(3)]
    answers = []
    for client, token in zip(clients, "xtt", strict=True):
        got = queue.Queue()
        headers = {"authorization": f"Bearer {token}"}
        client.start_stream(lambda result, error, got=got: got.put(error), headers=headers)
        if client is clients[1]:
            client.async_stream_infer("p", ONE)
        answers.append(got.get(timeout=PATIENT))
    assert "UNAUTHENTICATED" in answers[0].status()
    assert answers[1] is None
    assert "1 streams are open" in answers[2].message()
    for call in (lambda: clients[0].infer("p", ONE), lambda: clients[0].get_model_metadata("p")):
        with pytest.raises(InferenceServerException, match="UNAUTHENTICATED"):
            call()
    for client in clients:
        client.close()


def test_grpcurl(site):
    site.serve(stage("a"))
    assert {OPEN, "tensorferry.gateway.v1.GatewayService"} < set(grpcurl(site, "list").split())
    eventually(
        lambda: '"SERVING"' in grpcurl(site, "grpc.health.v1.Health/Check", data={"service": "p"})
    )

    def request(datatype, shape, **contents):
        tensor = {"name": "x", "datatype": datatype, "shape": shape, "contents": contents}
        return {"model_name": "p", "inputs": [tensor]}

    for data, raw in [
        (request("INT16", [2], int_contents=[1, -1]), "AQD//w=="),
        (request("BYTES", [1], bytes_contents=["aGk="]), "AgAAAGhp"),
    ]:
        response = json.loads(grpcurl(site, f"{OPEN}/ModelInfer", data=data))
        assert response["raw_output_contents"] == [raw]
    for data, why in [
        (request("INT8", [1], int_contents=[128]), "128 is no INT8"),
        (request("FP32", [2], fp32_contents=[1]), "has 8 bytes, and 4 came"),
        (request("FP16", [1], fp32_contents=[1]), "goes in raw_input_contents"),
        (request("BYTES", [2], bytes_contents=["aGk="]), "strings end"),
        (request("FLOAT", [1]), "no datatype"),
        (request("INT8", [1]) | {"raw_input_contents": ["AA==", "AA=="]}, "1 inputs and 2"),
    ]:
        assert why in grpcurl(site, f"{OPEN}/ModelInfer", data=data, check=False)

    tensor = {"name": "eA==", "dtype_code": 1, "dtype_bits": 8, "shape": [2]}
    data = {"pipeline": "p", "header": {"tensors": [tensor]}, "chunk": "aGk="}
    response = grpcurl(site, "tensorferry.gateway.v1.GatewayService/Infer", data=data)
    assert json.loads(response)["chunk"] == "aGk="


def test_buf_lint():
    run(need_program("buf"), "lint", cwd=ROOT / "proto")
