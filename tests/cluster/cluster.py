"""A Kubernetes cluster of one node.

The node is an emulated machine, since a kubelet changes its kernel's settings. Emulation is slow,
so the control plane and DNS run beside the tests, in the network namespace that run.sh has made.
"""

import base64
import json
import os
import secrets
import subprocess
import time

from image import IMAGE, write_image

from helpers import ROOT, run

TOOLS = ROOT / "build/tools"
HOST, NODE = "10.7.0.1", "10.7.0.2"
PODS, SERVICES = "10.7.1.0/24", "10.7.2.0/24"
PATIENCE = 900

# Answers are cached for 30 s, as kubeadm has it.
COREFILE = f"""
. {{
  bind {HOST}
  cache 30
  kubernetes cluster.local {{
    kubeconfig kubeconfig
    ttl 30
  }}
}}
"""
CONTAINERD = f"""
version = 2
[plugins."io.containerd.internal.v1.opt"]
path = "/var/opt"
[plugins."io.containerd.grpc.v1.cri"]
disable_apparmor = true
sandbox_image = "{IMAGE}"
[plugins."io.containerd.grpc.v1.cri".cni]
bin_dir = "{TOOLS}/containerd/usr/lib/cni"
conf_dir = "/run/share/cni"
"""
CNI = {
    "cniVersion": "0.4.0",
    "name": "pods",
    "type": "ptp",
    "ipam": {"type": "host-local", "subnet": PODS, "routes": [{"dst": "0.0.0.0/0"}]},
}
KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "authentication": {"x509": {"clientCAFile": "cluster.pem"}},
    "clusterDNS": [HOST],
    "clusterDomain": "cluster.local",
    "makeIPTablesUtilChains": False,
    "resolvConf": "",
    "runtimeRequestTimeout": "15m",
    "volumePluginDir": "/var/plugins",
}


def certificate(directory, name, subject):
    """Writes NAME.key and a self-signed NAME.pem."""
    request = "req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256"
    request += f" -subj /CN={name} -addext subjectAltName={subject}"
    run("openssl", *request.split(), "-keyout", f"{name}.key", "-out", f"{name}.pem", cwd=directory)


class Cluster:
    """Its configuration and logs are in `directory`."""

    def __init__(self, directory):
        self.directory = directory
        self._processes = {}
        self._environment = {
            "PATH": os.environ["PATH"],
            "HOME": str(directory),
            "TMPDIR": str(directory),
            "KUBECONFIG": str(directory / "kubeconfig"),
        }

    def run(self, *command, **options):
        return run(*command, cwd=self.directory, env=self._environment, **options).stdout

    def kubectl(self, line, *more, **options):
        return self.run("kubectl", *line.split(), *more, **options)

    def get(self, what):
        return json.loads(self.kubectl(f"get --output=json {what}"))

    def spawn(self, name, *command, **variables):
        with (self.directory / f"{name}.log").open("wb") as log:
            self._processes[name] = subprocess.Popen(
                command,
                stdout=log,
                stderr=log,
                cwd=self.directory,
                env=self._environment | variables,
            )

    def until(self, check):
        """Returns what `check` does, once none of its assertions fails."""
        deadline = time.monotonic() + PATIENCE
        while True:
            for name, process in self._processes.items():
                assert process.poll() is None, f"{name} has ended. See {self.directory}/{name}.log"
            try:
                return check()
            except AssertionError:
                if time.monotonic() > deadline:
                    raise
            time.sleep(2)

    def start(self):
        self._make_network()
        self._make_credentials()
        self._start_node()
        self._start_control_plane()
        self.until(lambda: self.kubectl("wait --for=condition=Ready node/node"))

    def close(self):
        for process in self._processes.values():
            process.kill()
            process.wait()

    def _make_network(self):
        links = self.run("ip", "link", "show", "up")
        assert not links, "this needs a network namespace of its own. Use `./dev test cluster`"
        commands = ["link set lo up", "tuntap add node mode tap", "link set node up"]
        commands += [f"address add {HOST}/24 dev node"]
        commands += [f"route add {network} via {NODE}" for network in (PODS, SERVICES)]
        self.run("ip", "-batch", "-", input="\n".join(commands))

    def _make_credentials(self):
        certificate(self.directory, "cluster", f"IP:{HOST}")
        authority = base64.b64encode((self.directory / "cluster.pem").read_bytes()).decode()
        server = {"server": f"https://{HOST}:6443", "certificate-authority-data": authority}
        token = secrets.token_hex()
        config = {
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        (self.directory / "kubeconfig").write_text(json.dumps(config))
        (self.directory / "tokens").write_text(f"{token},test,1,system:masters\n")

    def _start_node(self):
        write_image(self.directory / "image.tar", TOOLS / "guest/bin/busybox")
        (self.directory / "cni").mkdir()
        (self.directory / "cni/pods.conf").write_text(json.dumps(CNI))
        (self.directory / "containerd.toml").write_text(CONTAINERD)
        (self.directory / "kubelet.json").write_text(json.dumps(KUBELET))
        boot = ["env", f"--chdir={ROOT}", "tests/guest/boot.sh", TOOLS / "guest"]
        self.spawn(
            "guest",
            *[*boot, "tests/cluster/node.sh", TOOLS, f"{NODE}/24"],
            GUEST_CORES="1",
            GUEST_DISK="32G",
            GUEST_KERNEL="highres=off",  # Go's runtime would wake every 20 µs.
            GUEST_TAP="node",
            GUEST_SHARE=str(self.directory),
        )

    def _start_control_plane(self):
        def start(line):
            self.spawn(line.split()[0], *line.split())

        start("etcd --data-dir=etcd --unsafe-no-fsync")
        start(f"""kube-apiserver --etcd-servers=http://127.0.0.1:2379 --advertise-address={HOST}
            --tls-cert-file=cluster.pem --tls-private-key-file=cluster.key --token-auth-file=tokens
            --service-account-key-file=cluster.pem --service-account-signing-key-file=cluster.key
            --service-account-issuer=test --service-cluster-ip-range={SERVICES}
            --kubelet-client-certificate=cluster.pem --kubelet-client-key=cluster.key
            --kubelet-preferred-address-types=InternalIP --min-request-timeout=86400""")
        self.until(lambda: self.kubectl("get --raw=/readyz"))
        alone = "--kubeconfig=kubeconfig --leader-elect=false --secure-port=0"
        start(f"kube-scheduler {alone}")
        start(f"""kube-controller-manager {alone} --flex-volume-plugin-dir=plugins
            --node-monitor-grace-period=10m""")
        (self.directory / "Corefile").write_text(COREFILE)
        start("coredns")
