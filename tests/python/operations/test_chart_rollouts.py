"""How the chart's pods are scaled and replaced, and which of them a change restarts."""

import pytest

from chart import EVERYTHING, changed, named, pods, render


@pytest.mark.parametrize(
    ("pool", "kind", "replicas", "surge", "unavailable", "host"),
    [
        ({}, "DaemonSet", None, 0, 1, "NODE_NAME"),
        ({"maxUnavailable": 3}, "DaemonSet", None, 0, 3, "NODE_NAME"),
        ({"maxUnavailable": 0}, "DaemonSet", None, 1, 0, "POD_NAME"),
        ({"replicas": 0}, "Deployment", 0, 1, 1, "POD_NAME"),
        ({"replicas": 1}, "Deployment", 1, 1, 0, "POD_NAME"),
        ({"replicas": 8}, "Deployment", 8, 1, 1, "POD_NAME"),
        ({"replicas": 8, "maxUnavailable": 0}, "Deployment", 8, 1, 0, "POD_NAME"),
        ({"replicas": "auto"}, "Deployment", None, 1, 0, "POD_NAME"),
        ({"replicas": "auto", "maxUnavailable": 2}, "Deployment", None, 1, 2, "POD_NAME"),
    ],
    ids=str,
)
def test_a_pools_workload(pool, kind, replicas, surge, unavailable, host):
    objects = render({"poolDefaults": pool})
    spec = named(objects, kind, "decode")["spec"]
    assert spec.get("replicas") == replicas
    strategy = spec["strategy" if kind == "Deployment" else "updateStrategy"]
    assert strategy["rollingUpdate"] == {"maxSurge": surge, "maxUnavailable": unavailable}
    assert f"--name=decode@$({host})" in spec["template"]["spec"]["containers"][0]["args"]


def test_each_deployment_has_a_disruption_budget():
    objects = render(changed(EVERYTHING, {"poolDefaults.replicas": 2, "pools.0.replicas": ""}))

    def selectors(kind):
        return {o["metadata"]["name"]: o["spec"]["selector"] for o in objects if o["kind"] == kind}

    assert selectors("PodDisruptionBudget") == selectors("Deployment")
    assert set(selectors("Deployment")) == {"ferry-back", "ferry-gateway"}


def test_gateways_can_be_left_to_an_autoscaler():
    objects = render({"gateway": {"replicas": "auto"}})
    assert "replicas" not in named(objects, "Deployment", "gateway")["spec"]


@pytest.mark.parametrize(("values", "delay"), [({}, 40), ({"dnsCacheSeconds": 0}, 10)])
def test_a_worker_is_not_ready_while_dns_may_hide_it(values, delay):
    containers = [c for pod in pods(render(values)).values() for c in pod["spec"]["containers"]]
    delays = {one["name"]: one["readinessProbe"].get("initialDelaySeconds") for one in containers}
    assert delays == {"prefill": delay, "decode": delay, "gateway": None}


def test_a_gateway_that_lingers_still_has_its_time_to_drain():
    spec = pods(render({"gateway": {"lingerSeconds": 60}}))["ferry-gateway"]["spec"]
    assert spec["containers"][0]["lifecycle"]["preStop"]["exec"]["command"] == ["sleep", "60"]
    assert spec["terminationGracePeriodSeconds"] == 60 + 25 + 10


BEFORE = changed(EVERYTHING, {"pools.1.replicas": 2, "pools.1.stages.0.callTimeout": "1m"})
DECODE = "pools.1.stages.0"


@pytest.mark.parametrize(
    ("changes", "restarted"),
    [
        ({"gateway.maxRequests": 7}, "gateway"),
        ({"gateway.httpPort": 80}, "gateway"),
        ({"gateway.settings": {"ttl": "1m"}}, "gateway"),
        ({"gateway.image": "other:1"}, "gateway"),
        ({"pipelines.0.inputs.x": "int8"}, "gateway"),
        ({"pipelines.0.stages.2": {"name": "decode", "when": "x"}}, "gateway"),
        ({"pipelines": EVERYTHING["pipelines"][::-1]}, "gateway"),
        # It is the callTimeout of stages that have none.
        ({"gateway.requestTimeout": "1h"}, "gateway front"),
        ({f"{DECODE}.settings": {"ttl": "1m"}}, "back"),
        ({f"{DECODE}.callTimeout": "2m"}, "back"),
        ({f"{DECODE}.image": "other:1"}, "back"),
        ({"pools.0.stages.1.arena": "1Gi"}, "front"),
        ({f"{DECODE}.options.time": "2ms"}, "back gateway"),
        ({f"{DECODE}.concurrency": 2}, "back gateway"),
        ({"pools.0.stages.0.handler": "m:f"}, "front gateway"),
        ({"pools.0.stages.1.batch": {"max": 2}}, "front gateway"),
        ({"settings": {"ttl": "1m"}}, "front back gateway"),
        ({"drainSeconds": 1}, "front back gateway"),
        ({"pools.1.replicas": 3, "gateway.replicas": 3, "gateway.port": 443}, ""),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_a_change_restarts_only_the_pods_that_use_it(changes, restarted):
    before, after = pods(render(BEFORE)), pods(render(changed(BEFORE, changes)))
    different = {name.removeprefix("ferry-") for name in before if before[name] != after[name]}
    assert different == set(restarted.split())
