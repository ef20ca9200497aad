"""Files that were written for or by release 0.1.0 still give the same values.

tests/compatibility has the files, and the tests of settings and of a pipeline file's keys.
"""

import json
import shutil

import ml_dtypes  # noqa: F401  It gives NumPy the names bfloat16 and float8.
import numpy as np
import pytest
import yaml

import tensorferry
from helpers import PATIENT, ROOT, need_program, run
from services import PROGRAM

OLD = ROOT / "tests/compatibility/0.1.0"
RECEIVED = [OLD / f"received/00000{number}.safetensors" for number in range(1, 6)]


def test_a_handlers_options(site):
    shutil.copy(OLD / "options.yaml", site.file)
    site.start_worker("a")
    site.start_gateway()
    site.await_replicas("a", 1)
    facts = json.loads(site.client.infer("p", {})["facts"].strings().item())
    sampling = {"top_k": 40, "stop": ["</s>"]}
    expected = {"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "layers": 30, "offset": -2}
    expected |= {"temperature": 0.7, "epsilon": 1e-5, "greedy": True, "stream": False}
    expected |= {"adapter": None, "quoted": ["no", "007", "1.5", ""], "empty": [[], {}]}
    expected |= {"prompt": "Günaydın.\nTwo lines.\n", "sampling": sampling, "again": sampling}  # noqa: RUF001
    # As text, since 1 == 1.0 == True.
    assert json.dumps(facts["options"], sort_keys=True) == json.dumps(expected, sort_keys=True)


def test_keys(tmp_path):
    def endpoint(name, allowed):
        curve = {"key": OLD / f"keys/{name}.key", "allow": OLD / "keys" / allowed}
        config = {"run_dir": tmp_path / name, "curve": curve}
        return tensorferry.Endpoint(name, listen="tcp://127.0.0.1:0", config=config)

    with endpoint("prefill", "decode.pub") as prefill, endpoint("decode", "allowed") as decode:
        public = (OLD / "keys/decode.pub").read_text().split()[1]
        assert decode.address.endswith(f"?key={public}")
        prefill.send(decode.address, {"x": np.arange(3)})
        assert decode.recv(timeout=PATIENT)["x"].numpy().tolist() == [0, 1, 2]


def test_what_recv_wrote_gives_the_original_messages(receiver):
    run(*PROGRAM, "send", "receiver", *RECEIVED)
    plain, stand_ins, names, no_tensors, packed = (receiver.recv(timeout=PATIENT) for _ in RECEIVED)

    dtypes = ["bool", *(f"{sign}int{bits}" for bits in (8, 16, 32, 64) for sign in ("u", ""))]
    dtypes += ["float16", "float32", "float64", "complex64"]
    dtypes += ["bfloat16", "float8_e4m3fn", "float8_e5m2"]
    expected = {name: np.arange(6).reshape(2, 3).astype(name) for name in dtypes}
    expected |= {"scalar": np.array(7), "empty": np.zeros((0, 4), np.float32)}
    assert (list(plain), plain.meta) == (list(expected), b'{"format":"pt"}')
    for name, array in expected.items():
        np.testing.assert_array_equal(plain[name].numpy(), array, strict=True)

    assert (list(stand_ins), stand_ins.meta) == (["wide", "text"], b'{ "spaced": "out" }')
    np.testing.assert_array_equal(stand_ins["wide"].numpy(), [1 + 2j, 3 - 4j], strict=True)
    assert stand_ins["text"].strings().tolist() == [[b"a", "çay".encode()], [b"", b"\xff"]]

    values = {name: names[name].numpy().tolist() for name in names}
    assert (values, names.meta) == ({"__metadata__": [1], "caf\udce9": [2]}, "plain téxt".encode())
    assert (len(no_tensors), no_tensors.meta) == (0, b"\x00\xff\x80")

    value = tensorferry.unpack(packed)
    value["kv"][0] = value["kv"][0].tolist()
    assert value == {"step": 3, "kv": [[0.0, 1.0], (None, "x", b"y", 1.5)]}


def test_recv_still_writes_and_prints_the_same(site):
    command = ["recv", "decode", "--out=received", "--count=5", "--metrics-listen=none"]
    receiver = site.spawn(
        "sh", "-c", 'exec "$@" >recv.txt', "sh", *PROGRAM, *command, cwd=site.directory
    )
    run(*PROGRAM, "send", "decode", *RECEIVED, "--name=prefill")
    assert receiver.popen.wait(PATIENT) == 0, receiver.log
    for old in (*RECEIVED, OLD / "recv.txt"):
        assert (site.directory / old.relative_to(OLD)).read_bytes() == old.read_bytes()


def render(values, *flags, chart=ROOT / "deploy/helm/tensorferry"):
    """The chart's objects, by kind and name."""
    flags = ["--namespace=serving", "--values", OLD / values, *flags]
    text = run(need_program("helm"), "template", "ferry", chart, *flags).stdout
    objects = filter(None, yaml.safe_load_all(text))
    return {(one["kind"], one["metadata"]["name"].removeprefix("ferry-")): one for one in objects}


def pipeline_file(objects):
    return yaml.safe_load(objects["ConfigMap", "pipelines"]["data"]["pipelines.yaml"])


def assert_has(actual, expected, path=""):
    """A later chart may add keys to a mapping, and items to a list."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert key in actual, f"{path}.{key} is missing"
            assert_has(actual[key], value, f"{path}.{key}")
    elif isinstance(expected, list) and all(isinstance(item, dict) for item in expected):
        for index, item in enumerate(expected):
            if "name" in item:
                (match,) = (one for one in actual if one.get("name") == item["name"])
                assert_has(match, item, f"{path}[{item['name']}]")
            else:
                assert item in actual, f"{path}[{index}] is missing"
    else:
        assert actual == expected, path


PODS = """
DaemonSet front:
  metadata: {annotations: {owner: front}}
  spec:
    terminationGracePeriodSeconds: 55
    imagePullSecrets: [{name: pull}]
    nodeSelector: {pool: front}
    affinity: {nodeAffinity: {}}
    tolerations: [{key: front, operator: Exists}]
    runtimeClassName: crun
    volumes:
      - {name: shm, hostPath: {path: /dev/shm}}
      - {name: spill, emptyDir: {sizeLimit: 7168Mi}}
      - {name: keys, secret: {secretName: curve}}
      - {name: models, emptyDir: {}}
    containers:
      - name: encode
        image: registry.invalid/encode:2
        imagePullPolicy: Always
        env: [{name: STAGE, value: encode}]
        volumeMounts: [{name: models, mountPath: /models}]
        resources:
          requests: {cpu: 1500m, memory: 7168Mi, ephemeral-storage: 5120Mi}
          limits: {memory: 7168Mi, amd.com/gpu: 2}
DaemonSet back:
  metadata: {annotations: {owner: any}}
  spec:
    nodeSelector: {pool: any}
    affinity: {podAntiAffinity: {}}
    tolerations: [{key: any, operator: Exists}]
    runtimeClassName: nvidia
    volumes:
      - {name: shm, emptyDir: {medium: Memory, sizeLimit: 1536Mi}}
      - {name: spill, emptyDir: {sizeLimit: 5120Mi}}
      - {name: cache, emptyDir: {}}
    containers:
      - name: decode
        image: registry.invalid/decode:3
        env: [{name: STAGE, value: any}]
        volumeMounts: [{name: cache, mountPath: /cache}]
        resources:
          requests: {cpu: "2", ephemeral-storage: 3072Mi}
          limits: {memory: 6272Mi, nvidia.com/mig-1g.10gb: 4}
Deployment gateway:
  metadata: {annotations: {owner: edge}}
  spec:
    nodeSelector: {pool: edge}
    affinity: {podAffinity: {}}
    tolerations: [{key: edge, operator: Exists}]
    volumes:
      - {name: shm, hostPath: {path: /mnt/shm}}
      - {name: tls, secret: {secretName: tls}}
      - {name: token, secret: {secretName: token}}
    containers:
      - name: gateway
        image: registry.invalid/stages:1
        resources: {requests: {cpu: "3"}, limits: {memory: 4096Mi}}
"""
OTHERS = """
Deployment gateway: {spec: {replicas: 3}}
Service gateway: {spec: {type: NodePort, ports: [{name: grpc, port: 443}]}}
NetworkPolicy ingress:
  spec:
    ingress:
      - {from: [{podSelector: {matchLabels: {app: web}}}], ports: [{port: 8001}]}
      - {from: [{podSelector: {matchLabels: {app: prometheus}}}], ports: [{port: 9464}]}
PodMonitor metrics: {metadata: {labels: {release: pods}}}
PrometheusRule alerts: {metadata: {labels: {release: rules}}}
ConfigMap dashboards: {metadata: {labels: {grafana_dashboard: "2"}}}
"""


def test_every_helm_value():
    objects = render("values.yaml")
    for name, pod in yaml.safe_load(PODS).items():
        assert_has(objects[tuple(name.split())]["spec"]["template"], pod, name)
    for name, other in yaml.safe_load(OTHERS).items():
        assert_has(objects[tuple(name.split())], other, name)
    assert_has(pipeline_file(objects), yaml.safe_load((OLD / "chart-pipelines.yaml").read_text()))
    with pytest.raises(AssertionError, match="nodeMemory is 1024Mi"):
        render("values.yaml", "--set=poolDefaults.nodeMemory=1Gi")


def test_a_copy_of_the_charts_own_values():
    objects = render("default-values.yaml", "--set=keys.insecure=true,gateway.insecure=true")
    stages = [{"name": name, "handler": "echo"} for name in ("prefill", "decode")]
    insecure = {"settings": {"insecure": True}, "gateway": {"insecure": True}}
    assert_has(pipeline_file(objects), {"pipelines": {"echo": {"stages": stages}}, **insecure})
    (container,) = objects["DaemonSet", "decode"]["spec"]["template"]["spec"]["containers"]
    assert container["resources"]["limits"] == {"memory": "13568Mi", "nvidia.com/gpu": 1}


def test_an_upgrade_that_reuses_the_old_values(tmp_path):
    """`--reuse-values` puts the old chart's defaults in place of the new ones."""
    chart = shutil.copytree(ROOT / "deploy/helm/tensorferry", tmp_path / "chart")
    shutil.copy(OLD / "default-values.yaml", chart / "values.yaml")
    reused, fresh = render("values.yaml", chart=chart), render("values.yaml")
    assert reused.keys() == fresh.keys()
    for key in [("DaemonSet", "front"), ("DaemonSet", "back"), ("Service", "gateway")]:
        assert reused[key] == fresh[key]
    gateways = [one["Deployment", "gateway"]["spec"]["template"]["spec"] for one in (reused, fresh)]
    assert gateways[0] == gateways[1]
