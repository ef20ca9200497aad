import contextlib
import json
import re
import subprocess
import sys

import pytest
import yaml
from containers import IMAGE, PODMAN, finished

from helpers import ROOT, eventually, run
from services import PROGRAM, Site, certificate

CHART = ROOT / "deploy/helm/tensorferry"
EVERYTHING = {
    "pools": [
        {"name": "front", "stages": [{"name": "encode", "gpus": 0}, {"name": "prefill"}]},
        {
            "name": "back",
            "stages": [{"name": "decode", "handler": "delay", "options": {"time": "1ms"}}],
        },
    ],
    "stageDefaults": {"arena": "64Mi", "spill": "256Mi", "processMemory": "128Mi"},
    "pipelines": [
        {"name": "echo", "stages": ["encode", "prefill", "decode"], "inputs": {"x": "uint8"}},
        {"name": "text", "stages": ["prefill", "decode"]},
    ],
    "gateway": {"mutualTls": True, "tokenSecretName": "token"},
}


def helm(values):
    command = ["helm", "template", "ferry", CHART, "--namespace=serving", "--values=-"]
    return subprocess.run(
        command, input=json.dumps(values), capture_output=True, text=True, check=False
    )


def render(values):
    done = helm(values)
    assert done.returncode == 0, done.stderr
    return [one for one in yaml.safe_load_all(done.stdout) if one]


def pods(objects):
    return {
        one["metadata"]["name"]: one["spec"]["template"]
        for one in objects
        if one["kind"] in ("DaemonSet", "Deployment")
    }


def named(objects, kind, name):
    return next(o for o in objects if (o["kind"], o["metadata"]["name"]) == (kind, f"ferry-{name}"))


def test_lint():
    run("helm", "lint", "--strict", CHART)


def test_sizes_derive_from_one_another():
    spec = pods(render(EVERYTHING))["ferry-front"]["spec"]
    volumes = {one["name"]: one.get("emptyDir") for one in spec["volumes"]}
    assert volumes["shm"] == {"medium": "Memory", "sizeLimit": "128Mi"}
    assert volumes["spill"] == {"sizeLimit": "1536Mi"}
    limits = [one["resources"]["limits"] for one in spec["containers"]]
    assert limits == [{"memory": "598Mi"}, {"memory": "598Mi", "nvidia.com/gpu": 1}]


@pytest.mark.parametrize(
    ("values", "why"),
    [
        (
            {"poolDefaults": {"shmSize": "100Mi"}},
            "encode's arena 64Mi + prefill's arena 64Mi = 128Mi",
        ),
        ({"poolDefaults": {"spillSize": "1Mi"}}, "spillSize is 1Mi, but must be at least"),
        ({"poolDefaults": {"nodeMemory": "1Gi"}}, "prefill's memoryLimit 598Mi = 1196Mi"),
        (
            {"stageDefaults": {"memoryLimit": "8Gi"}},
            "arena 4096Mi + heap 256Mi + processMemory 8192Mi + reserve 1024Mi = 13568Mi",
        ),
        ({"gateway": {"maxBytes": "11Gi"}}, "arena 2048Mi + spill 8192Mi = 10240Mi"),
        ({"gateway": {"memoryLimit": "4Gi"}}, "(maxBytes + 2 x maxMessage) 4352Mi"),
        ({"pipelines": [{"name": "p", "stages": ["encode"]}]}, "prefill is in no pipeline"),
        ({"pools": EVERYTHING["pools"][:1]}, "decode, which is in no pool"),
        ({"stageDefaults": {"arena": "4GB"}}, "arena"),
        ({"stageDefaults": {"gpu": 1}}, "gpu"),
        ({"settings": {"arena.max": "1GiB"}}, "arena.max"),
    ],
)
def test_values_that_cannot_work_fail_at_template_time(values, why):
    done = helm(EVERYTHING | values)
    assert done.returncode != 0
    assert why in done.stderr


def test_monitoring_objects_carry_the_rules_and_dashboards():
    objects = render(EVERYTHING | {k: {"enabled": True} for k in ("podMonitor", "prometheusRule")})
    rules = yaml.safe_load((ROOT / "deploy/prometheus/rules.yaml").read_text())
    assert named(objects, "PrometheusRule", "alerts")["spec"] == rules
    boards = {path.name: path.read_text() for path in (ROOT / "dashboards").glob("*.json")}
    assert named(objects, "ConfigMap", "dashboards")["data"] == boards
    scraped = {
        e["port"] for e in named(objects, "PodMonitor", "metrics")["spec"]["podMetricsEndpoints"]
    }
    containers = [c for pod in pods(objects).values() for c in pod["spec"]["containers"]]
    assert scraped == {c["ports"][1]["name"] for c in containers}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """The prefix of commands that talk to an API server, in a network of its own."""
    directory = tmp_path_factory.mktemp("cluster")
    with contextlib.closing(Site(directory)) as site:
        (node,) = site.nodes(1)
        certificate(directory, "accounts")
        (directory / "tokens").write_text("secret,admin,1,system:masters\n")
        site.spawn("etcd", f"--data-dir={directory}/etcd", prefix=node)
        flags = """--etcd-servers=http://127.0.0.1:2379 --cert-dir=certs --token-auth-file=tokens
            --service-account-key-file=accounts.pem --service-account-signing-key-file=accounts.key
            --service-account-issuer=test --service-cluster-ip-range=10.10.0.0/24
            --advertise-address=127.0.0.1 --endpoint-reconciler-type=none"""
        site.spawn("kube-apiserver", *flags.split(), prefix=node, cwd=directory)
        server = {"server": "https://127.0.0.1:6443", "insecure-skip-tls-verify": True}
        config = {
            "clusters": [{"name": "c", "cluster": server}],
            "users": [{"name": "u", "user": {"token": "secret"}}],
            "contexts": [
                {"name": "x", "context": {"cluster": "c", "user": "u", "namespace": "serving"}}
            ],
            "current-context": "x",
        }
        (directory / "config").write_text(json.dumps(config))
        prefix = [*node, f"KUBECONFIG={directory}/config", f"HOME={directory}"]
        ready = [*prefix, "kubectl", "get", "--raw=/readyz"]
        eventually(lambda: subprocess.run(ready, capture_output=True, check=False).returncode == 0)
        for command in (
            "create namespace serving",
            "label namespace serving pod-security.kubernetes.io/enforce=restricted",
            "create serviceaccount default",
        ):
            run(*prefix, "kubectl", *command.split())
        yield prefix


def create_pod(cluster, name, template):
    pod = {"apiVersion": "v1", "kind": "Pod", **template}
    pod["metadata"]["name"] = name
    command = [*cluster, "kubectl", "create", "--validate=strict", "--dry-run=server", "-f-"]
    return subprocess.run(
        command, input=json.dumps(pod), capture_output=True, text=True, check=False
    )


HARDWARE = {"poolDefaults": {"sharedGpus": 2}, "stageDefaults": {"rdma": 1}}


@pytest.mark.parametrize(
    "values", [{}, EVERYTHING, HARDWARE], ids=["default", "everything", "hardware"]
)
def test_an_api_server_admits_it_under_restricted(cluster, values):
    objects = render(values)
    apply = ["kubectl", "apply", "--validate=strict", "--warnings-as-errors", "--dry-run=server"]
    run(*cluster, *apply, "-f-", input=yaml.dump_all(objects))
    run(*cluster, "helm", "upgrade", "--install", "real", CHART, "-f-", input=json.dumps(values))
    assert len(pods(objects)) == 3
    for name, template in pods(objects).items():
        done = create_pod(cluster, name, template)
        assert done.returncode == 0, done.stderr


def test_host_path_is_what_restricted_refuses(cluster):
    template = pods(render({"poolDefaults": {"hostPath": "/dev/shm"}}))["ferry-decode"]
    assert "restricted volume types" in create_pod(cluster, "shared", template).stderr


CALL = """
import sys, grpc, numpy as np, pathlib
from tensorferry.client import Client
cert, key = (pathlib.Path(sys.argv[1], name).read_bytes() for name in ("tls.crt", "tls.key"))
data = np.random.default_rng(1).integers(0, 255, 1 << 20, dtype=np.uint8)
with Client("127.0.0.1:8001", grpc.ssl_channel_credentials(cert, key, cert), "t") as client:
    assert np.array_equal(client.infer("echo", {"x": data})["x"].numpy(), data)
"""


def make_files(host, objects):
    """The directory of each Secret and ConfigMap."""
    keys, tls, token, pipelines = map(host.volume, ["keys", "tls", "token", "pipelines"])
    run(*PROGRAM, "keygen", "cluster", cwd=keys)
    (keys / "cluster.key").chmod(0o644)
    key, cert = certificate(host.directory, "server")
    for name, data in {"tls.key": key, "tls.crt": cert, "ca.crt": cert}.items():
        (tls / name).write_bytes(data)
    (token / "token").write_text("t")
    for name, text in named(objects, "ConfigMap", "pipelines")["data"].items():
        (pipelines / name).write_text(text)
    return {
        "tensorferry-keys": keys,
        "tensorferry-tls": tls,
        "token": token,
        "ferry-pipelines": pipelines,
    }


def start_pod(host, name, spec, node, files, flags):
    """What a kubelet would do, but for GPUs."""
    paths = {}
    for volume in spec["volumes"]:
        if empty := volume.get("emptyDir"):
            size = empty["sizeLimit"].removesuffix("i") if "medium" in empty else None
            paths[volume["name"]] = host.volume(f"{name}/{volume['name']}", size)
        else:
            source = volume.get("secret", {}).get("secretName") or volume["configMap"]["name"]
            paths[volume["name"]] = files[source]
    for container in spec["containers"]:
        own = [f"-v={paths[m['name']]}:{m['mountPath']}" for m in container["volumeMounts"]]
        own += [f"--memory={container['resources']['limits']['memory'].removesuffix('i')}"]
        own += [
            f"--user={spec['securityContext']['runAsUser']}",
            f"--entrypoint={container['command'][0]}",
        ]
        defined = "|".join(variable["name"] for variable in container["env"])
        arguments = [re.sub(rf"\$\(({defined})\)", name, word) for word in container["args"]]
        yield container, host.container(*arguments, flags=own + flags, node=node, image=IMAGE)


@pytest.mark.parametrize("values", [{}, EVERYTHING], ids=["default", "everything"])
def test_the_rendered_pods_serve(host, values):
    objects = render(values)
    files = make_files(host, objects)
    nodes = dict(zip(pods(objects), host.nodes(3), strict=True))
    services = {one["metadata"]["name"] for one in objects if one["kind"] == "Service"}
    assert services == set(nodes)
    hosts = [f"--add-host={name}.serving.svc:10.9.0.{n}" for n, name in enumerate(nodes, 1)]
    running = [
        (nodes[name], *pair)
        for name, pod in pods(objects).items()
        for pair in start_pod(host, name, pod["spec"], nodes[name], files, hosts)
    ]
    processes = {container["name"]: process for _, container, process in running}
    processes["gateway"].expect("every pipeline is ready")
    run(*nodes["ferry-gateway"], sys.executable, "-c", CALL, files["tensorferry-tls"])
    for node, container, _ in running:
        for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
            run(
                *node, "curl", "-sf", "127.0.0.1:{port}{path}".format(**container[probe]["httpGet"])
            )

    def received(stage):
        inside = [*PODMAN, "exec", processes[stage].name]
        view = json.loads(run(*inside, "tensorferry", "top", "--json", "--interval=10ms").stdout)
        stats = next(e["stats"] for e in view["endpoints"] if e["name"].startswith(f"{stage}@"))
        return {path for path in ("shm", "inline") if stats[f"received_bytes_total.{path}"]}

    assert received("decode") == {"inline"}
    assert received("prefill") == {"shm" if values else "inline"}
    run(*PODMAN, "stop", "--time=40", *(process.name for process in processes.values()))
    for process in processes.values():
        finished(process)
