"""The chart, installed in the cluster's default namespace."""

import json

from cluster import PATIENCE, certificate
from image import IMAGE, PROGRAM

from chart import CHART, changed

COMPONENT = "app.kubernetes.io/component"
SMALL = {"cpu": "50m", "arena": "32Mi", "spill": "128Mi", "heap": "16Mi", "processMemory": "96Mi"}
VALUES = {
    "image": IMAGE,
    "imagePullPolicy": "Never",
    "stageDefaults": SMALL | {"gpus": 0},
    "pools": [
        {"name": "front", "maxUnavailable": 0, "stages": [{"name": "encode"}, {"name": "prefill"}]},
        {
            "name": "back",
            "replicas": 2,
            "stages": [{"name": "decode", "gpus": 1, "handler": "delay"}],
        },
    ],
    "pipelines": [{"name": "echo", "stages": ["encode", "prefill", "decode"]}],
    "gateway": SMALL | {"replicas": 1, "maxBytes": "64Mi", "maxMessage": "4Mi"},
}
# Under emulation, kube-proxy is slow to drop a pod, and a pod that starts holds the others up.
PATIENT = {"gateway.lingerSeconds": 20, "settings.peer_timeout": "60s", "drainSeconds": 60}


class Release:
    def __init__(self, cluster):
        self.cluster = cluster
        self.values = VALUES

    def install(self):
        kubectl = self.cluster.kubectl
        kubectl("label namespace default pod-security.kubernetes.io/enforce=restricted")
        self.cluster.run(PROGRAM, "keygen", "workers")
        keys = "--from-file=cluster.key=workers.key --from-file=cluster.pub=workers.pub"
        kubectl(f"create secret generic tensorferry-keys {keys}")
        certificate(self.cluster.directory, "gateway", "DNS:ferry-gateway")
        kubectl("create secret tls tensorferry-tls --cert=gateway.pem --key=gateway.key")
        exits = '--output=jsonpath={.status.containerStatuses[*].state.terminated.exitCode}{" "}'
        self.cluster.spawn("exits", "kubectl", "get", "pods", "--watch", exits)
        self.give_node_gpus(2)
        self.upgrade(PATIENT)

    def give_node_gpus(self, count):
        """They exist only in the scheduler's and the kubelet's accounts."""
        patch = json.dumps({"status": {"capacity": {"nvidia.com/gpu": str(count)}}})
        self.cluster.kubectl("patch node node --subresource=status --patch", patch)

    def upgrade(self, changes):
        """Returns once it has settled, with the components that have lost pods."""
        before = self.pods()
        self.values = changed(self.values, changes)
        command = ["helm", "upgrade", "--install", "ferry", CHART, "--values=-"]
        self.cluster.run(*command, input=json.dumps(self.values))
        after = self.settle()
        return {component for name, component in before.items() if name not in after}

    def settle(self):
        status = f"rollout status deployments,daemonsets --timeout={PATIENCE}s"
        self.cluster.kubectl(status, timeout=None)
        self.cluster.until(self._check_pods)
        return self.pods()

    def _check_pods(self):
        for pod in self.cluster.get("pods")["items"]:
            # The scheduler can learn of a new GPU before the kubelet. That pod has been replaced.
            if pod["status"].get("reason") == "OutOfnvidia.com/gpu":
                self.cluster.kubectl("delete pod --ignore-not-found", pod["metadata"]["name"])
            assert "deletionTimestamp" not in pod["metadata"]
            statuses = pod["status"].get("containerStatuses", [])
            assert statuses, pod["status"]
            assert all(one["ready"] for one in statuses), statuses

    def pods(self, component=None):
        """Each one's component, by its name."""
        selector = f"{COMPONENT}={component}" if component else COMPONENT
        items = self.cluster.get(f"pods --selector={selector}")["items"]
        return {pod["metadata"]["name"]: pod["metadata"]["labels"][COMPONENT] for pod in items}

    def exit_codes(self):
        """Those of every container that has ended."""
        return set((self.cluster.directory / "exits.log").read_text().split())

    def gateway_metrics(self):
        (pod,) = self.cluster.get(f"pods --selector={COMPONENT}=gateway")["items"]
        return self.cluster.run("curl", "--fail", pod["status"]["podIP"] + ":9464/metrics")

    def address(self):
        return self.cluster.get("service/ferry-gateway")["spec"]["clusterIP"] + ":8001"
