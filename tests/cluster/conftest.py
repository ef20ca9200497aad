import contextlib
import functools
import json

import pytest
from cluster import HOST, Cluster
from release import Release
from traffic import Client, compile_messages

from chart import named, render
from monitoring import RULES, ask


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    with contextlib.closing(Cluster(tmp_path_factory.mktemp("cluster"))) as made:
        print(f"\nThe cluster's logs are in {made.directory}")
        made.start()
        yield made


@pytest.fixture(scope="session")
def release(cluster):
    made = Release(cluster)
    made.install()
    return made


@pytest.fixture(scope="session")
def connect(cluster, release):
    """Makes a client."""
    certificate = (cluster.directory / "gateway.pem").read_bytes()
    messages = compile_messages(cluster.directory)
    return functools.partial(Client, release.address(), certificate, messages)


def scrape_job(endpoint):
    """What the Prometheus Operator makes of an endpoint of a PodMonitor."""
    meta = "__meta_kubernetes"
    port = f"{meta}_pod_container_port_name"
    rules = [
        {"action": "keep", "source_labels": [port], "regex": endpoint["port"]},
        {"source_labels": [f"{meta}_namespace"], "target_label": "namespace"},
    ]
    rules += [
        {"source_labels": one["sourceLabels"], "target_label": one["targetLabel"]}
        for one in endpoint["relabelings"]
    ]
    return {
        "job_name": endpoint["port"],
        "honor_labels": endpoint["honorLabels"],
        "kubernetes_sd_configs": [{"role": "pod", "kubeconfig_file": "kubeconfig"}],
        "relabel_configs": rules,
    }


@pytest.fixture(scope="session")
def query(cluster, release):
    """Asks a Prometheus that finds and scrapes the pods."""
    objects = render(release.values | {"podMonitor": {"enabled": True}})
    endpoints = named(objects, "PodMonitor", "metrics")["spec"]["podMetricsEndpoints"]
    config = {
        "global": {"scrape_interval": "15s", "evaluation_interval": "15s"},
        "scrape_configs": [scrape_job(one) for one in endpoints],
        "rule_files": [str(RULES)],
    }
    (cluster.directory / "prometheus.yml").write_text(json.dumps(config))
    address = f"{HOST}:9090"
    cluster.spawn("prometheus", "prometheus", f"--web.listen-address={address}")
    cluster.until(lambda: cluster.run("curl", "--fail", f"{address}/-/ready"))
    return functools.partial(ask, address)
