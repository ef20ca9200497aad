"""Handlers, the pipeline file, and `up`."""

import concurrent.futures
import json
import os
import re
import signal
from pathlib import Path

import numpy as np
import pytest

from helpers import MIB, ROOT, eventually
from services import fails, stage
from tensorferry.client import Client

ONE = {"x": np.ones(1)}
TRACE = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"


def test_a_handler_and_its_log_know_the_request(site):
    options = {"n": 3, "deep": {"list": [1.5, True, None, "7"]}}
    client = site.serve(stage("a"), stage("b", "handlers:describe", options=options))

    def facts(**keys):
        message = client.infer("p", {"x": np.ones(MIB)}, **keys)
        return json.loads(message["facts"].strings().item())

    told = facts(request_id="r\n1", traceparent=TRACE, parameters={"k": [1, "é"]}, timeout=50)
    assert 0 < told.pop("remaining") <= 51
    assert told == {
        "id": "r\n1",
        "traceparent": TRACE,
        "parameters": {"k": [1, "é"]},
        "options": options,
        "path": "shm",
    }
    assert f"request 'r\\x0a1' (traceparent {TRACE}): described" in site.workers["b", 0].log
    assert facts(traceparent="junk")["traceparent"] == ""
    assert facts()["id"] != facts()["id"]


def test_a_class_loads_once_and_keeps_state_in_order(site):
    gather = stage("b", "handlers:Gather", options={"scale": 2}, concurrency=3, replicas=2)
    client = site.serve(stage("a", "handlers:count", concurrency=16), gather)

    def call(n):
        return client.infer("p", ONE, parameters={"n": n}, request_id="same")

    with concurrent.futures.ThreadPoolExecutor(16) as pool:
        results = list(pool.map(call, range(20, 52)))
    for n, message in enumerate(results, 20):
        assert message["seen"].numpy().tolist() == list(range(0, 2 * n, 2))
        assert message.meta == b"the end"
    assert max(message["most"].numpy() for message in results) == 3
    assert all(site.workers["b", i].metric("stage_requests_total", status="OK") for i in (0, 1))
    notes = site.directory / "notes"
    assert notes.read_text().count("loaded") == 2
    eventually(lambda: notes.read_text().count("freed") == 32)


def test_a_handlers_fault_reaches_the_client(site):
    outputs = {"y": "float32"}
    client = site.serve(stage("a", "handlers:misbehave"), stage("b"), outputs=outputs)
    for how, code, why in [
        ("raise", "INTERNAL", "stage 'a' (a): ValueError: boom\\x0ax"),
        ("refuse", "INVALID_ARGUMENT", "not that"),
        ("exit", "INTERNAL", "SystemExit: 3"),
        ("nothing", "INTERNAL", "without the output 'y'"),
        ("number", "INTERNAL", "not a int"),
        ("object", "INTERNAL", "cannot emit: tensor 'y'"),
        ("swallow", "INTERNAL", "cannot emit"),
        ("dtype", "INTERNAL", "int8[2], and the pipeline declares float32"),
    ]:
        with fails(code, why):
            client.infer("p", ONE, parameters={"how": how})
    with fails("INTERNAL", "boom", "éé"):
        client.infer("p", ONE, parameters={"how": "raise", "length": 100_000})
    assert "y" in client.infer("p", ONE, parameters={"how": "well"})
    assert "handlers.py" in site.workers["a", 0].log
    site.await_rest()


def test_a_stage_in_cxx(site):
    program = os.environ["BUILD_DIR"] + "/bin/upper"
    client = site.serve(stage("a", program, options={"prefix": "> "}))
    stream = client.stream("p", {"text": ["ab", "c"]})
    assert [message["text"].strings()[0] for message in stream] == [b"> AB", b"> C"]
    with fails("INVALID_ARGUMENT", "stage 'a'", "no tensor 'text'"):
        client.infer("p", ONE)
    assert site.workers["a", 0].stop() == 0


def test_a_worker_is_ready_once_loaded(site):
    site.define(stage("a", "handlers:Slow"), settings={"peer_timeout": "1s"})
    worker = site.start_worker("a")
    site.start_gateway()
    assert (worker.get("/healthz")[0], worker.get("/readyz")[0]) in [(200, 503), (503, 503)]
    assert site.gateway.get("/readyz")[0] == 200
    with fails("UNAVAILABLE", "stage 'a' has no ready replica"):
        site.client.infer("p", ONE)
    (site.directory / "go").touch()
    site.await_replicas("a", 1)
    assert (worker.get("/healthz")[0], worker.get("/readyz")[0]) == (200, 200)


@pytest.mark.parametrize(
    ("keys", "why"),
    [
        ({"handler": "nowhere:f"}, "No module named 'nowhere'"),
        ({"handler": "handlers:nothing"}, "no attribute 'nothing'"),
        ({"handler": "handlers:HERE"}, "must be callable"),
        ({"handler": "handlers:Gather"}, "'scale'"),
        ({"handler": "./none"}, "cannot run"),
        ({"settings": {"arena.max": "900TiB"}}, "arena.max"),
    ],
)
def test_a_worker_that_cannot_start_says_why(site, keys, why):
    site.define(stage("a") | keys)
    assert why in site.refusal("worker")
    assert why in site.refusal("up")


def test_errors_in_the_file_give_the_line(site):
    start = "pipelines:\n  p:\n    stages:\n      - name: a\n        handler: delay\n"
    for rest, why in [
        ("        concurency: 2", "nearest is concurrency"),
        ("        concurrency: 0", "from 1 to"),
        ("        handler: echo", "already set on line 5"),
        ("        replicas: [x, x]", "already a replica"),
        ("        replicas: [tcp://host]", "port"),
        ("        options: {time: soon}", "time"),
        ("        settings: {arena.mx: 1}", "nearest is arena.max"),
        ("      - b", "no pipeline defines 'b'"),
        ("      - a", "twice"),
        ("      - {name: b, handler: ecko}", "expected echo, delay"),
        ("      - {name: a b, handler: echo}", "expected a name"),
        ("    inputs: {x: float33}", "one of"),
        ("  q: {stages: [a, {name: b, handler: echo}]}\n  r: {stages: [b, a]}", "deadlock"),
        ("version: 2", "version 1"),
        ("gateway: {max_bytes: lots}", "max_bytes"),
        ("\tgateway:", "tabs"),
    ]:
        site.write(start + rest)
        log = site.refusal("gateway")
        assert f"pipelines.yaml', line {5 + len(rest.splitlines())}: " in log
        assert why in log
    site.write(start + "        replicas: 2\n      - {name: b, handler: echo}")
    assert "a, b" in site.refusal("worker", status=64)
    assert "1 or a-1" in site.refusal("worker", "--stage=a", status=64)


def test_flags_beat_a_stages_settings_which_beat_the_files(site):
    own = stage("b", settings={"arena.max": "3MiB"}, replicas=2)
    site.define(stage("a", "handlers:whoami"), own, settings={"arena": {"max": "2MiB"}})
    workers = [site.start_worker("a"), site.start_worker("b")]
    workers.append(site.start_worker("b", 1, "--arena-max=4MiB"))
    for worker in workers:
        worker.expect("is ready")
    assert [worker.metric("arena_limit_bytes") / MIB for worker in workers] == [2, 3, 4]


def is_gone(pid):
    try:
        return "zombie" in Path(f"/proc/{pid}/status").read_text()
    except OSError:
        return True


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_up_runs_the_example_and_leaves_nothing(site, number):
    site.file = ROOT / "docs/examples/echo.yaml"
    up = site.start("up")
    up.expect("every pipeline is ready")
    with Client(up.expect(r"gateway \| gRPC is at (\S+)")[1]) as client:
        os.kill(int(up.expect(r"second  \| started, with pid (\d+)")[1]), signal.SIGKILL)
        up.expect("will be started again")
        assert client.infer("echo", {"mine": np.arange(3)})["mine"].numpy().tolist() == [0, 1, 2]
    pids = re.findall(r"with pid (\d+)", up.log)
    assert len(pids) == 5
    assert up.stop(number) == (0 if number == signal.SIGINT else -number)
    eventually(lambda: all(map(is_gone, pids)))


def test_up_runs_a_file_for_many_nodes_and_ends_grandchildren(site):
    remote = stage("a", "handlers:Parent", replicas=["dns://a.invalid:7000"])
    site.define(remote, settings={"listen": "tcp://0.0.0.0:7000"})
    up = site.start("up")
    up.expect("every pipeline is ready")
    assert up.stop() == 0
    eventually(lambda: is_gone((site.directory / "notes").read_text().strip()))
