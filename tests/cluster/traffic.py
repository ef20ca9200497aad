"""Clients that call the gateways' Service all the time, and never try a request again."""

import concurrent.futures
import contextlib
import importlib
import random
import sys
import threading

import grpc

from helpers import ROOT, run

SERVICE = "/inference.GRPCInferenceService"
TIMEOUT = 300
PAUSE = 0.2  # It leaves the node's one core some time for the kubelet.


def compile_messages(directory):
    source = ROOT / "proto/inference"
    run("protoc", f"--proto_path={source}", f"--python_out={directory}", "inference.proto")
    sys.path.append(str(directory))
    return importlib.import_module("inference_pb2")


class Client:
    """One connection, which gRPC makes again when its gateway goes."""

    def __init__(self, address, certificate, messages):
        options = {
            "grpc.ssl_target_name_override": "ferry-gateway",
            "grpc.enable_http_proxy": 0,
            "grpc.use_local_subchannel_pool": 1,
        }
        credentials = grpc.ssl_channel_credentials(certificate)
        self._channel = grpc.secure_channel(address, credentials, list(options.items()))
        self._messages = messages

    def close(self):
        self._channel.close()

    def _request(self, data):
        x = {"name": "x", "datatype": "UINT8", "shape": [len(data)]}
        return self._messages.ModelInferRequest(
            model_name="echo", id="r", inputs=[x], raw_input_contents=[data]
        )

    def infer(self, size):
        data = random.randbytes(size)
        call = self._channel.unary_unary(f"{SERVICE}/ModelInfer")
        reply = call(self._request(data).SerializeToString(), timeout=TIMEOUT)
        assert self._messages.ModelInferResponse.FromString(reply).raw_output_contents == [data]

    def stream(self, size):
        """One request of two messages."""
        parts = [random.randbytes(size) for _ in range(2)]
        first, last = map(self._request, parts)
        first.parameters["tensorferry_more_input"].bool_param = True
        call = self._channel.stream_stream(f"{SERVICE}/ModelStreamInfer")
        replies = call((one.SerializeToString() for one in (first, last)), timeout=TIMEOUT)
        replies = map(self._messages.ModelStreamInferResponse.FromString, replies)
        outcomes = [r.error_message or r.infer_response.raw_output_contents[0] for r in replies]
        assert outcomes == parts, [one for one in outcomes if isinstance(one, str)]


@contextlib.contextmanager
def unbroken_traffic(connect):
    """No request may fail while the block runs. Small ones go inline, and large ones in bulk."""
    stop = threading.Event()
    failures = []

    def keep_calling(size):
        served = 0
        with contextlib.closing(connect()) as client:
            while not stop.is_set():
                try:
                    client.infer(size)
                    served += 1
                    stop.wait(PAUSE)
                except grpc.RpcError as error:
                    failures.append(f"{error.code().name}: {error.details()}")
                    stop.wait(1)
        return served

    with concurrent.futures.ThreadPoolExecutor() as threads:
        clients = [threads.submit(keep_calling, size) for size in (64, 64, 100_000)]
        try:
            yield
        finally:
            stop.set()
    served = [one.result() for one in clients]
    print(f"\n{sum(served)} requests were served, and {len(failures)} failed")
    assert not failures, failures
    assert all(served)
