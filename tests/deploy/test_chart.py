import contextlib
import json
import re
import subprocess
import sys

import pytest
import yaml
from containers import IMAGE, PODMAN, finished

from chart import CHART, EVERYTHING, changed, named, pods, render
from helpers import eventually, run
from services import PROGRAM, Site, certificate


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
SCALED = changed(
    EVERYTHING,
    {
        "pools.0.maxUnavailable": 0,
        "pools.1.replicas": 8,
        "gateway.httpPort": 80,
        "gateway.serviceType": "LoadBalancer",
        "gateway.externalTrafficPolicy": "Local",
        "networkPolicy.clients": [{"ipBlock": {"cidr": "192.0.2.0/24"}}],
    },
)


@pytest.mark.parametrize(
    "values",
    [{}, EVERYTHING, HARDWARE, SCALED],
    ids=["default", "everything", "hardware", "scaled"],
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


def test_an_upgrade_leaves_an_autoscalers_count_alone(cluster):
    values = {"poolDefaults": {"replicas": "auto"}, "gateway": {"replicas": "auto"}}
    upgrade = [*cluster, "helm", "upgrade", "--install", "auto", CHART, "-f-"]
    ours = ["deployments", "--selector=app.kubernetes.io/instance=auto"]
    run(*upgrade, input=json.dumps(values))
    run(*cluster, "kubectl", "scale", *ours, "--replicas=5")
    run(*upgrade, input=json.dumps(values | {"image": "next:1"}))
    counts = run(*cluster, "kubectl", "get", *ours, "--output=jsonpath={.items[*].spec.replicas}")
    assert counts.stdout == "5 5 5"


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
