"""What the chart renders. tests/deploy and tests/cluster run it."""

import pytest
import yaml

from chart import CHART, EVERYTHING, helm, named, pipeline_file, pods, render
from helpers import ROOT, need_program, run


def test_lint():
    run(need_program("helm"), "lint", "--strict", CHART)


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
        ({"poolDefaults": {"replicas": "many"}}, "replicas"),
        ({"poolDefaults": {"maxUnavailable": -1}}, "maxUnavailable"),
        ({"gateway": {"replicas": ""}}, "replicas"),
        ({"gateway": {"httpPort": 8001}}, "httpPort and port must differ"),
        ({"gateway": {"externalTrafficPolicy": "Local"}}, "needs the serviceType"),
        ({"gateway": {"serviceType": "LoadBalancer"}}, "admits nobody from outside"),
        ({"gateway": {"serviceType": "NodePort"}}, "admits nobody from outside"),
        (
            {
                "gateway": {"serviceType": "LoadBalancer"},
                "networkPolicy": {"clients": [{"namespaceSelector": {}}]},
            },
            "admits nobody from outside",
        ),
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


def client_rule(objects):
    rules = named(objects, "NetworkPolicy", "ingress")["spec"]["ingress"]
    (rule,) = (one for one in rules if {"port": 8001} in one["ports"])
    return rule


@pytest.mark.parametrize("kind", ["LoadBalancer", "NodePort"])
def test_a_service_for_the_outside_admits_the_callers_that_are_named(kind):
    gateway = {"serviceType": kind, "externalTrafficPolicy": "Local"}
    clients = [{"podSelector": {}}, {"ipBlock": {"cidr": "192.0.2.0/24"}}]
    objects = render({"gateway": gateway, "networkPolicy": {"clients": clients}})
    assert client_rule(objects)["from"] == clients
    service = named(objects, "Service", "gateway")["spec"]
    assert (service["type"], service["externalTrafficPolicy"]) == (kind, "Local")
    objects = render({"gateway": gateway, "networkPolicy": {"enabled": False}})
    assert "NetworkPolicy" not in {one["kind"] for one in objects}


@pytest.mark.parametrize(
    ("gateway", "routes"),
    [({}, {8001: 8001}), ({"httpPort": 80}, {8001: 8001, 80: 8000})],
    ids=["off", "on"],
)
def test_http_is_open_all_the_way_or_not_at_all(gateway, routes):
    objects = render({"gateway": gateway})
    (container,) = pods(objects)["ferry-gateway"]["spec"]["containers"]
    numbers = {port["name"]: port["containerPort"] for port in container["ports"]}
    ports = named(objects, "Service", "gateway")["spec"]["ports"]
    assert {port["port"]: numbers[port["targetPort"]] for port in ports} == routes
    assert [port["port"] for port in client_rule(objects)["ports"]] == list(routes.values())
    listening = [v for key, v in pipeline_file(objects)["gateway"].items() if "_listen" in key]
    assert listening == [f"0.0.0.0:{port}" for port in routes.values()]


def test_tracing_reaches_the_gateways_file():
    assert "tracing" not in pipeline_file(render({}))["gateway"]
    keys = pipeline_file(render({"gateway": {"tracing": True, "traceOneIn": 1_000_000}}))["gateway"]
    assert (keys["tracing"], keys["trace_one_in"]) == (True, 1_000_000)


def test_the_gateway_has_an_image_and_variables_of_its_own():
    variable = {"name": "OTEL_SERVICE_NAME", "value": "$(POD_NAME)"}
    objects = render({"image": "plain:1", "gateway": {"image": "python:1", "env": [variable]}})
    containers = [one for pod in pods(objects).values() for one in pod["spec"]["containers"]]
    assert {one["name"]: (one["image"], one["env"][-1] == variable) for one in containers} == {
        "gateway": ("python:1", True),
        "prefill": ("plain:1", False),
        "decode": ("plain:1", False),
    }
