import json
import sys

import numpy as np
import pytest
import yaml
from containers import IMAGE, PODMAN, PYTHON_IMAGE, finished

from helpers import MIB, ROOT, run
from services import stage

ECHO = """
import sys, numpy as np
from tensorferry.client import Client
data = np.random.default_rng(1).integers(0, 255, int(sys.argv[2]), dtype=np.uint8)
with Client(sys.argv[1]) as client:
    assert np.array_equal(client.infer(sys.argv[3], {"x": data})["x"].numpy(), data)
"""


def test_it_serves_with_dockers_64_mb(host):
    (node,) = host.nodes(1)
    up = host.container(
        flags=["--shm-size=64m", "-v", f"{host.volume('spill')}:/var/tmp"], node=node
    )
    up.expect("every pipeline is ready")
    for size in (MIB, 200 * MIB):
        run(*node, sys.executable, "-c", ECHO, "127.0.0.1:8001", str(size), "echo")
    inside = [*PODMAN, "exec", up.name]
    assert run(*inside, "id", "-u").stdout == "10001\n"
    view = json.loads(run(*inside, "tensorferry", "top", "--json").stdout)
    assert len(view["endpoints"]) == 4
    assert all(one["stats"]["spills_total"] > 0 for one in view["endpoints"])
    run(*PODMAN, "stop", up.name)
    finished(up)


@pytest.mark.parametrize(
    ("flags", "fix"),
    [(["--shm-size=64m"], "--shm-size=1024m"), (["--shm-size=2g", "--memory=512m"], "--memory")],
)
def test_an_oversized_arena_exits_78(host, flags, fix):
    arguments = ["up", "/usr/share/tensorferry/echo.yaml", "--arena-max=1GiB"]
    assert fix in finished(host.container(*arguments, flags=flags, node=host.nodes(1)[0]), 78)
    assert fix in finished(host.container("doctor", "--arena-max=1GiB", flags=flags), 78)


def test_cuda_is_compiled_in_and_the_driver_is_not(host):
    assert "there is no CUDA driver" in finished(host.container("doctor"))


@pytest.mark.parametrize("image", [IMAGE, PYTHON_IMAGE])
def test_it_finds_a_driver_where_gke_mounts_it(host, image):
    """An empty library is taken for a very old driver."""
    libraries = host.volume("lib64")
    run("g++", "-shared", "-xc++", "/dev/null", "-o", libraries / "libcuda.so.1")
    flags = ["-v", f"{libraries}:/usr/local/nvidia/lib64:ro"]
    assert "the CUDA driver is older" in finished(
        host.container("doctor", flags=flags, image=image)
    )


@pytest.mark.parametrize("path", ["shm", "inline"])
def test_containers_use_shm_only_if_they_share_a_tmpfs(host, path):
    nodes = host.nodes(2)
    work = host.volume("work")
    np.save(work / "x.npy", np.arange(MIB))
    flags = ["-v", f"{work}:/work"]
    flags += ["-v", f"{host.volume('shm', '256m')}:/dev/shm"] if path == "shm" else []
    address = "tcp://10.9.0.1:7000"
    receive = f"recv a --out /work --count 1 --insecure --listen {address}"
    receiver = host.container(*receive.split(), flags=flags, node=nodes[0])
    finished(host.container("send", address, "/work/x.npy", flags=flags, node=nodes[1]))
    assert f"by {path}" in finished(receiver)
    assert (work / "000001.safetensors").read_bytes().endswith(np.arange(MIB).tobytes())


def test_the_python_image_runs_a_users_stage(host):
    (node,) = host.nodes(1)
    host.define(stage("a", "handlers:whoami"))
    host.directory.chmod(0o755)
    flags = ["-v", f"{host.directory}:/app:ro"]
    up = host.container("up", "/app/pipelines.yaml", flags=flags, node=node, image=PYTHON_IMAGE)
    up.expect("every pipeline is ready")
    run(*PODMAN, "exec", up.name, "python", "-c", ECHO, "127.0.0.1:8001", str(MIB), "p")


def test_the_compose_files_services_work_together(host):
    """There is no Docker engine here, so this starts what Compose says that it would."""
    directory = ROOT / "deploy/compose"
    model = yaml.safe_load(run("docker-compose", "config", cwd=directory).stdout)
    size = model["volumes"]["shm"]["driver_opts"]["o"].removeprefix("size=")
    volumes = {"shm": host.volume("shm", size), "spill": host.volume("spill")}
    ours = {name: one for name, one in model["services"].items() if one["image"] == "tensorferry"}
    nodes = dict(zip(ours, host.nodes(len(ours)), strict=True))
    started = {}
    for name, service in ours.items():
        mounts = [
            f"-v={volumes.get(v['source'], v['source'])}:{v['target']}" for v in service["volumes"]
        ]
        started[name] = host.container(
            *service["command"], flags=mounts, node=nodes[name], image=IMAGE
        )
    started["gateway"].expect("every pipeline is ready")
    address = f"10.9.0.{list(ours).index('gateway') + 1}"
    run(*nodes["decode"], sys.executable, "-c", ECHO, f"{address}:8001", str(MIB), "echo")

    scrape = yaml.safe_load((directory / "prometheus.yaml").read_text())["scrape_configs"][0]
    assert set(scrape["static_configs"][0]["targets"]) == {f"{name}:9464" for name in ours}
    metrics = run(*nodes["decode"], "curl", "-sf", f"{address}:9464/metrics").stdout
    assert f'path="shm"}} {MIB}' in metrics
    run("promtool", "check", "config", "--syntax-only", directory / "prometheus.yaml")
    for service in model["services"].values():
        assert all((ROOT / v["source"]).exists() for v in service["volumes"] if v["type"] == "bind")
