"""Real instances of vLLM's server, on the CPU, on this node or on another."""

import contextlib
import http.client
import json
import os
import re
import signal
import socket
import sys
import time

from helpers import run
from services import PROGRAM, Site, fetch

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEAR, FAR = "10.9.0.1", "10.9.0.2"
# UCX looks for network interfaces there.
_OWN_SYSFS = ["unshare", "-m", "sh", "-c", 'mount -t sysfs sys /sys && exec "$@"', "sh"]
_ENVIRONMENT = {
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_PLUGINS": "",
    "VLLM_TARGET_DEVICE": "cpu",
}


class Server:
    def __init__(self, spawn, host, port):
        self._spawn, self.host, self.port = spawn, host, port
        self.process = spawn()

    def await_start(self):
        while "startup complete" not in self.process.log:
            assert self.process.popen.poll() is None, self.process.log[-9000:]
            time.sleep(0.5)

    def signal(self, number):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.popen.pid, number)

    def start_again(self):
        self.process = self._spawn()
        self.await_start()

    def complete(self, prompt, tokens, parameters=None, hang_up=False):
        body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "stream": hang_up}
        with contextlib.closing(
            http.client.HTTPConnection(self.host, self.port, timeout=300)
        ) as link:
            text = json.dumps(body | {"kv_transfer_params": parameters})
            link.request("POST", "/v1/completions", text, {"Content-Type": "application/json"})
            response = link.getresponse()
            return None if hang_up else json.load(response)

    def text(self, prompt, tokens, parameters=None):
        return self.complete(prompt, tokens, parameters)["choices"][0]["text"]

    def prefill(self, prompt):
        return self.complete(prompt, 1, {"do_remote_decode": True})["kv_transfer_params"]

    def metric(self, pattern, rank=0):
        port = self.port if pattern.startswith("vllm") else self.port + 10 + rank
        text = fetch(f"http://{self.host}:{port}/metrics")[1]
        return sum(float(value) for value in re.findall(rf"^{pattern}.* (\S+)$", text, re.M))


class Cluster:
    """This network namespace is the near node. The far one has its own, and its own run_dir."""

    def __init__(self, directory):
        assert [name for _, name in socket.if_nameindex()] == ["lo"], "use ./dev test engines"
        self._site, self._last_port = Site(directory), 8000
        holder = self._site.spawn("unshare", "-n", "sh", "-c", "echo in; exec sleep inf")
        holder.expect("in")
        self._far = ["nsenter", f"--net=/proc/{holder.popen.pid}/ns/net"]
        run(*f"ip link add eth type veth peer name eth netns {holder.popen.pid}".split())
        for prefix, host in (([], NEAR), (self._far, FAR)):
            script = f"link set lo up\naddr add {host}/24 dev eth\nlink set eth up\n"
            run(*prefix, "ip", "-batch", "-", input=script)
        run(*PROGRAM, "keygen", "cluster", cwd=directory)

    def close(self):
        run("ip", "link", "del", "eth")
        self._site.close()

    def _ours(self, host, port, apart):
        directory = self._site.directory
        settings = {"metrics.listen": f"{host}:{port + 10}", "ttl": "5s", "send_timeout": "5s"}
        extra = {"settings": settings | {"run_dir": f"{directory}/{host}"}}
        if apart:
            extra["address"] = f"tcp://{{host}}:{port + 20}"
            extra["settings"]["curve"] = {
                "key": f"{directory}/cluster.key",
                "allow": f"{directory}/cluster.pub",
            }
        return {
            "kv_connector": "TensorferryConnector",
            "kv_connector_module_path": "tensorferry.integrations.vllm",
            "kv_connector_extra_config": extra,
        }

    def _start(self, role, host, ranks, apart, nixl, policy, more):
        port = self._last_port = self._last_port + 100
        connector = (
            {"kv_connector": "NixlConnector", "kv_buffer_device": "cpu"}
            if nixl
            else self._ours(host, port, apart)
        )
        flags = f"""--model {MODEL} --host {host} --port {port} --dtype float32
            --tensor-parallel-size {ranks} --max-model-len 1024 --block-size 32 --max-num-seqs 32
            --max-num-batched-tokens 64 --enforce-eager --disable-uvicorn-access-log"""
        environment = _ENVIRONMENT | {"VLLM_HOST_IP": host, "VLLM_NIXL_SIDE_CHANNEL_HOST": host}
        environment |= {
            "VLLM_NIXL_SIDE_CHANNEL_PORT": str(port + 2),
            "UCX_TLS": "tcp,self" if apart else "all",
        }
        return Server(
            lambda: self._site.spawn(
                *f"{sys.executable} -m vllm.entrypoints.openai.api_server {flags}".split(),
                "--kv-transfer-config",
                json.dumps(connector | {"kv_role": role, "kv_load_failure_policy": policy}),
                *more,
                prefix=[*(self._far if host == FAR else []), *_OWN_SYSFS],
                env=os.environ | environment,
                start_new_session=True,
            ),
            host,
            port,
        )

    @contextlib.contextmanager
    def pair(self, *more, ranks=(1, 1), apart=False, nixl=False, policy="fail"):
        """A prefill, which is on the far node if they are apart, and a decode."""
        servers = [
            self._start("kv_producer", FAR if apart else NEAR, ranks[0], apart, nixl, policy, more),
            self._start("kv_consumer", NEAR, ranks[1], apart, nixl, policy, more),
        ]
        try:
            for server in servers:
                server.await_start()
            yield servers
        finally:
            for server in servers:
                server.signal(signal.SIGKILL)
