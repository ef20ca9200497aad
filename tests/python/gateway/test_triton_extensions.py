"""A model's config, its statistics and the repository's index, over gRPC and HTTP."""

import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http
from tritonclient.utils import InferenceServerException

from helpers import eventually
from services import stage


@pytest.mark.parametrize("protocol", ["gRPC", "HTTP"])
def test_what_stock_clients_ask(site, protocol):
    inputs = {
        "x": {"dtype": "int32", "shape": [-1]},
        "t": {"dtype": "BYTES", "shape": [1], "optional": True},
    }
    outputs = {"x": {"dtype": "int32", "shape": [-1]}}
    site.serve(
        stage("a"),
        gateway={"http_listen": "127.0.0.1:0"},
        inputs=inputs,
        outputs=outputs,
        decoupled=True,
    )
    triton = tritonclient.grpc if protocol == "gRPC" else tritonclient.http
    client = triton.InferenceServerClient(site.gateway.expect(rf"{protocol} is at (\S+)")[1])

    def ask(method, *arguments, within=None):
        if protocol == "HTTP":
            return getattr(client, method)(*arguments)
        answer = getattr(client, method)(*arguments, as_json=True)
        return answer[within] if within else answer

    assert (client.is_server_live(), client.is_server_ready()) == (True, True)
    assert (client.is_model_ready("p", "1"), client.is_model_ready("q")) == (True, False)
    assert "statistics" in ask("get_server_metadata")["extensions"]
    assert ask("get_model_metadata", "p")["inputs"][1]["datatype"] == "BYTES"
    config = ask("get_model_config", "p", within="config")
    assert config["model_transaction_policy"] == {"decoupled": True}
    described = [
        (one["data_type"], int(one["dims"][0]), one.get("optional", False))
        for one in config["input"]
    ]
    assert described == [("TYPE_INT32", -1, False), ("TYPE_STRING", 1, True)]

    x = triton.InferInput("x", [2], "INT32").set_data_from_numpy(np.arange(2, dtype=np.int32))
    for _ in range(3):
        client.infer("p", [x])
    with pytest.raises(InferenceServerException, match="is missing"):
        client.infer("p", [])
    site.await_rest()
    for name in ("", "p"):
        [model] = ask("get_inference_statistics", name)["model_stats"]
        totals = model["inference_stats"]
        assert [
            int(n)
            for n in (model["inference_count"], totals["success"]["count"], totals["fail"]["count"])
        ] == [3, 3, 1]
        parts = ("compute_input", "queue", "compute_infer", "compute_output")
        assert sum(int(totals[part].get("ns", 0)) for part in parts) == int(totals["success"]["ns"])

    def state():
        [model] = ask("get_model_repository_index", within="models")
        return model["name"], model["state"]

    assert state() == ("p", "READY")
    site.workers["a", 0].stop()
    eventually(lambda: state() == ("p", "UNAVAILABLE"))
    assert (client.is_server_ready(), client.is_model_ready("p")) == (False, False)

    with pytest.raises(InferenceServerException, match="no pipeline 'q'"):
        client.get_model_config("q")
    for refused in (
        lambda: client.load_model("p"),
        client.get_system_shared_memory_status,
        client.get_cuda_shared_memory_status,
        client.get_trace_settings,
        client.get_log_settings,
    ):
        with pytest.raises(InferenceServerException, match="does not offer") as caught:
            refused()
        assert caught.value.status() in ("StatusCode.UNIMPLEMENTED", "501")
    client.close()
