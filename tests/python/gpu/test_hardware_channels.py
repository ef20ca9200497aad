"""The channels `gpu` and `rdma` from Python, in `doctor` and in the chart."""

import json
import os

import numpy as np
import pytest
import yaml

import tensorferry
from helpers import PATIENT, ROOT, need_program, run
from services import PROGRAM, stage
from stand_in import STAND_IN, DeviceArray, Driver

VALUES = np.arange(1 << 18, dtype=np.int32).reshape(64, 8, 512)
needs_stand_in = pytest.mark.skipif(not STAND_IN.exists(), reason="built without CUDA")


@needs_stand_in
def test_a_tensor_goes_from_gpu_to_gpu(node):
    driver = Driver()
    config = {"cuda.arena": "16MiB"}
    with (
        tensorferry.Endpoint("a", config=config) as a,
        tensorferry.Endpoint("b", config=config) as b,
    ):
        a.send("b", {"x": DeviceArray(driver, VALUES)})
        with b.recv(timeout=PATIENT) as message:
            assert message.path == "gpu"
            target = DeviceArray(driver, np.zeros_like(VALUES))
            message["x"].copy_to(target).wait(PATIENT)
            assert np.array_equal(target.read(), VALUES)
            assert np.array_equal(message["x"][3:5].numpy(), VALUES[3:5])
            assert np.array_equal(message["x"].torch().numpy(), VALUES)

        ticket = a.put({"x": DeviceArray(driver, VALUES)})
        heads = DeviceArray(driver, np.zeros_like(VALUES[:, 2:4]))
        b.get(ticket, {"x": np.s_[:, 2:4]}, into={"x": heads})
        assert np.array_equal(heads.read(), VALUES[:, 2:4])


@needs_stand_in
def test_a_stages_output_stays_on_the_gpu(site, monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", str(STAND_IN.parent))
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests/python/support"), prepend=":")
    client = site.serve(
        stage("a", "handlers:to_gpu"),
        stage("b", "handlers:whoami"),
        settings={"cuda.arena": "16MiB"},
    )
    for shift in range(3):
        reply = client.infer("p", {"x": VALUES + shift})
        assert [reply[name].strings().item() for name in ("path", "note")] == [
            b"gpu",
            b"from a GPU",
        ]
        assert np.array_equal(reply["x"].numpy(), VALUES + shift)
    site.await_rest()


def test_heads_land_in_pages_by_rdma(node):
    config = {"paths": ["shm", "inline", "rdma"], "rdma.provider": "tcp"}
    far = config | {"run_dir": f"{node}/far"}
    with (
        tensorferry.Endpoint(listen="tcp://127.0.0.1:0", config=far) as owner,
        tensorferry.Endpoint(config=config) as reader,
    ):
        ticket = owner.put({"kv": tensorferry.Pages(VALUES, range(63, 31, -1))})
        cache = np.zeros((40, 2, 512), np.int32)
        into = {"kv": tensorferry.Pages(cache, range(8, 40))}
        assert reader.get(ticket, {"kv": np.s_[:, 2:4]}, into=into).path == "rdma"
        assert np.array_equal(cache[8:], VALUES[:31:-1, 2:4])
        assert not cache[:8].any()
        assert reader.stats()["channel_received_bytes_total"] < VALUES.nbytes / 7


def finding(check, *flags, **variables):
    report = json.loads(
        run(*PROGRAM, "doctor", "--json", *flags, env=os.environ | variables).stdout
    )
    return next(
        f"{one['status']}: {one['detail']}" for one in report["findings"] if one["check"] == check
    )


def test_doctor_says_why_rdma_would_not_be_used(node):
    on = ["--paths=shm,inline,rdma", "--rdma-provider=tcp"]
    assert finding("rdma").startswith("ok: off, since `paths` does not name rdma")
    assert finding("rdma", *on).endswith(" lo; the lock limit is enough")
    assert "no device 'mlx9' (rdma.devices)" in finding("rdma", *on, "--rdma-devices=mlx9")
    assert "no segment is registered" in finding("rdma", *on, "--pin-max=0")


@needs_stand_in
def test_doctor_says_which_gpus_reach_each_other(node):
    def gpus(**variables):
        driver = str(STAND_IN.parent)
        return finding("gpu_channel", "--cuda-arena=1GiB", LD_LIBRARY_PATH=driver, **variables)

    assert gpus().endswith("GPU 0 reads 0, 1; GPU 1 reads 0, 1")
    apart = gpus(STAND_IN_NO_PEERS="1")
    assert apart.startswith("warning")
    assert "GPU 0 reads 0; GPU 1 reads 1" in apart


def test_the_chart_asks_for_rdma_and_shared_gpus():
    stages = [{"name": "prefill", "rdma": 2}, {"name": "decode", "gpus": 0}]
    values = {"pools": [{"name": "p", "sharedGpus": 4, "stages": stages}]}
    values["settings"] = {"paths": "shm, inline"}
    command = [need_program("helm"), "template", "r", ROOT / "deploy/helm/tensorferry", "-f-"]
    objects = list(filter(None, yaml.safe_load_all(run(*command, input=json.dumps(values)).stdout)))
    by_kind = {one["kind"]: one for one in objects}

    claim, pod = by_kind["ResourceClaimTemplate"], by_kind["DaemonSet"]["spec"]["template"]["spec"]
    assert claim["spec"]["spec"]["devices"]["requests"][0]["exactly"]["count"] == 4
    assert pod["resourceClaims"][0]["resourceClaimTemplateName"] == claim["metadata"]["name"]
    prefill, decode = (one["resources"] for one in pod["containers"])
    assert prefill["claims"] == [{"name": pod["resourceClaims"][0]["name"]}]
    assert prefill["limits"] == {"memory": "13568Mi", "rdma/hca": 2}
    assert "claims" not in decode

    [text] = [o["data"]["pipelines.yaml"] for o in objects if "pipelines.yaml" in o.get("data", {})]
    stages = yaml.safe_load(text)["pipelines"]["echo"]["stages"]
    assert [one["settings"].get("paths") for one in stages] == [["shm", "inline", "rdma"], None]
