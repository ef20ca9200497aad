"""KServe's client and Triton's perf_analyzer, as they come. `./dev test clients` runs this."""

import asyncio
import contextlib
import csv
import os
from pathlib import Path

import kserve
import numpy as np
import pytest

from helpers import run
from services import Site

CLIENTS = Path(os.environ["CLIENTS"])
FILE = """
    pipelines:
      p:
        inputs: {x: {dtype: float32, shape: [-1, 4]}, t: {dtype: BYTES, shape: [1]}}
        outputs: {x: {dtype: float32, shape: [-1, 4]}, t: {dtype: BYTES, shape: [1]}}
        stages: [{name: a, handler: echo}]
      tokens:
        decoupled: true
        inputs: {x: {dtype: float32, shape: [4]}}
        outputs: {x: {dtype: float32, shape: [4]}}
        stages: [{name: b, handler: "handlers:thrice"}]
"""


@pytest.fixture(scope="module")
def ports(tmp_path_factory):
    with (
        contextlib.closing(Site(tmp_path_factory.mktemp("site"))) as site,
        pytest.MonkeyPatch.context() as patch,
    ):
        for name in ("no_proxy", "NO_PROXY"):
            patch.setenv(name, "127.0.0.1")
        site.write(FILE)
        up = site.start("up", "--http-listen=127.0.0.1:0", "--group=clients")
        up.expect("every pipeline is ready")
        yield {name.lower(): up.expect(rf"{name} is at (\S+)")[1] for name in ("gRPC", "HTTP")}


VALUES = np.arange(8, dtype=np.float32).reshape(2, 4) / 3


def request(is_binary):
    inputs = [kserve.InferInput("x", [2, 4], "FP32"), kserve.InferInput("t", [1], "BYTES")]
    inputs[0].set_data_from_numpy(VALUES, is_binary)
    inputs[1].set_data_from_numpy(np.array(["é".encode()], object), is_binary)
    return kserve.InferRequest("p", inputs, request_id="r1", parameters={"k": 1})


def check(response):
    assert response.id == "r1"
    assert np.array_equal(response.get_output_by_name("x").as_numpy(), VALUES)
    assert response.get_output_by_name("t").as_numpy().tolist() in (["é"], ["é".encode()])


@pytest.mark.parametrize("is_binary", [False, True])
def test_kserve_over_http(ports, is_binary):
    async def call():
        client, url = (
            kserve.InferenceRESTClient(kserve.RESTConfig(protocol="v2")),
            f"http://{ports['http']}",
        )
        assert await client.is_server_live(url)
        assert await client.is_server_ready(url)
        assert await client.is_model_ready(url, "p")
        check(await client.infer(url, request(is_binary), "p"))
        await client.close()

    asyncio.run(call())


def test_kserve_over_grpc(ports):
    async def call():
        async with kserve.InferenceGRPCClient(ports["grpc"]) as client:
            assert await client.is_server_live()
            assert await client.is_server_ready()
            assert await client.is_model_ready("p")
            check(await client.infer(request(True)))

    asyncio.run(call())


@pytest.mark.parametrize(
    ("protocol", "flags"),
    [
        ("grpc", "-m p --shape x:2,4"),
        ("grpc", "-m p --shape x:2,4 --async"),
        ("grpc", "-m p --shape x:2,4 --async --streaming"),
        ("grpc", "-m tokens --async --streaming"),
        ("http", "-m p --shape x:2,4"),
        ("http", "-m p --shape x:2,4 --async"),
        # As JSON, it sends only the first row of a tensor.
        ("http", "-m p --shape x:1,4 --input-tensor-format json --output-tensor-format json"),
    ],
)
def test_perf_analyzer(ports, tmp_path, protocol, flags):
    glibc = next(CLIENTS.glob("glibc/*/sysroot/lib64"))
    program = next(path for path in CLIENTS.glob("perf/*/bin/perf_analyzer"))
    libraries = (
        f"{glibc}:{CLIENTS}/glibc/lib:{CLIENTS}/perf/perf_analyzer.libs:/usr/lib/x86_64-linux-gnu"
    )
    loader = [glibc / "ld-linux-x86-64.so.2", "--library-path", libraries]
    briefly = ["--concurrency-range=4", "--measurement-interval=500", "--stability-percentage=999"]
    report = tmp_path / "report.csv"
    done = run(
        *loader,
        program,
        "-i",
        protocol,
        "-u",
        ports[protocol],
        *flags.split(),
        *briefly,
        "-f",
        report,
    )
    [row] = csv.DictReader(report.read_text().splitlines())
    assert float(row["Inferences/Second"]) > 0, done.stdout
    assert float(row["Server Compute Infer"]) > 0, done.stdout
