"""Pipelines across network namespaces that share no run_dir."""

import json
import re
import shutil
import sys

from helpers import ROOT, eventually, run
from services import stage

CALL = """
import sys, numpy as np
from tensorferry.client import Client
with Client(sys.argv[1]) as client:
    for _ in range(6):
        message = client.infer("p", {"x": np.ones(100_000)})
        print(message["pid"].numpy(), message["path"].strings().item().decode())
"""


def served_by(site, prefix):
    lines = run(*prefix, sys.executable, "-c", CALL, site.address).stdout.splitlines()
    return {(int(pid), path) for pid, path in map(str.split, lines)}


def test_a_dns_name_is_watched_and_the_same_node_comes_first(site):
    nodes = site.nodes(3)
    hosts = site.directory / "hosts"
    hosts.write_text("10.9.0.2 pool.test\n")
    conf = site.directory / "host.conf"
    conf.write_text("multi on\n")
    pool = stage("a", "handlers:whoami", replicas=["dns://pool.test:7000"])
    site.define(pool, settings={"insecure": True})
    pids = [site.start("worker", prefix=node).popen.pid for node in nodes]
    mount = ["unshare", "-m", "sh", "-c", 'mount --bind "$0" /etc/hosts && exec "$@"', hosts]
    site.start_gateway(prefix=[*nodes[0], *mount, "env", f"RESOLV_HOST_CONF={conf}"])
    site.await_replicas("a", 1)
    assert served_by(site, nodes[0]) == {(pids[1], "inline")}
    for host, count, expected in [
        (3, 2, {(pids[1], "inline"), (pids[2], "inline")}),
        (1, 3, {(pids[0], "shm")}),
    ]:
        with hosts.open("a") as file:
            file.write(f"10.9.0.{host} pool.test\n")
        site.await_replicas("a", count)
        assert served_by(site, nodes[0]) == expected
    hosts.write_text("10.9.0.3 pool.test\n")
    eventually(lambda: served_by(site, nodes[0]) == {(pids[2], "inline")})


def test_curl_streams_the_unsplit_models_text(site):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    example = ROOT / "docs/examples/llm"
    text = (example / "pipeline.yaml").read_text()
    name = re.search(r"model: (\S+)", text)[1]
    prompt = "A ferry takes 40 cars and crosses 9 times a day. The ferry"
    tokenizer = AutoTokenizer.from_pretrained(name)
    encoded = tokenizer(prompt, return_tensors="pt")
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokens = model.generate(**encoded, max_new_tokens=20, do_sample=False)
    expected = tokenizer.decode(
        tokens[0, encoded["input_ids"].shape[1] :], skip_special_tokens=True
    )
    assert len(set(expected.split())) > 5

    front, *nodes = site.nodes(3)
    shutil.copy(example / "stages.py", site.directory)
    for host, handler in enumerate(["stages:Prefill", "stages:Decode"], 2):
        text = text.replace(handler, f"{handler}\n        replicas: [tcp://10.9.0.{host}:7000]")
    site.write(text + "settings: {insecure: true}\n")
    offline = ["env", "HF_HUB_OFFLINE=1", "OMP_NUM_THREADS=1"]
    site.start_worker("prefill", prefix=nodes[0] + offline)
    decode = site.start_worker("decode", prefix=nodes[1] + offline)
    site.start_gateway(prefix=front)
    uvicorn = [
        "env",
        f"GATEWAY={site.address}",
        sys.executable,
        "-B",
        "-m",
        "uvicorn",
        "server:app",
    ]
    site.spawn(*uvicorn, prefix=front, cwd=example).expect("Uvicorn running")
    decode.expect("is ready")
    site.gateway.expect("every pipeline is ready")

    def curl(**body):
        url = "http://127.0.0.1:8000/v1/completions"
        return run(*front, "curl", "-sN", "--noproxy", "*", url, "--json", json.dumps(body)).stdout

    *events, last = re.findall(r"data: (.*)", curl(prompt=prompt, max_tokens=20, stream=True))
    assert last == "[DONE]"
    assert len(events) > 10
    assert "".join(json.loads(event)["choices"][0]["text"] for event in events) == expected
    assert json.loads(curl(prompt=prompt, max_tokens=20))["choices"][0]["text"] == expected
    assert json.loads(curl(prompt="", stream=True))["error"]["type"] == "INVALID_ARGUMENT"
    assert decode.metric("received_bytes_total", path="inline") > 1_000_000
    assert decode.metric("received_bytes_total", path="shm") == 0
    site.await_rest()
