"""Runs the program's services for a test."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import textwrap
import urllib.error
import urllib.request
from pathlib import Path

import grpc
import pytest

from helpers import PATIENT, ROOT, eventually, need_namespaces, need_program, run
from tensorferry.client import Client

PROGRAM = [sys.executable, "-m", "tensorferry"]
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@contextlib.contextmanager
def fails(code, *parts):
    with pytest.raises(grpc.RpcError) as caught:
        yield
    assert caught.value.code().name == code, caught.value.details()
    for part in parts:
        assert part in caught.value.details()


def stage(name, handler="echo", sources=None, **keys):
    if sources is not None:
        keys["from"] = sources
    return {"name": name, "handler": handler, **keys}


def fetch(url):
    try:
        with _DIRECT.open(url) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, ""


def certificate(directory, name):
    key, cert = directory / f"{name}.key", directory / f"{name}.pem"
    request = f"req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN={name}"
    alternative = ["-addext", "subjectAltName=IP:127.0.0.1"]
    run(need_program("openssl"), *request.split(), *alternative, "-keyout", key, "-out", cert)
    return key.read_bytes(), cert.read_bytes()


class Process:
    def __init__(self, log, command, prefix=(), **options):
        self.path = log
        self.prefix = list(prefix)
        with log.open("wb") as out:
            self.popen = subprocess.Popen([*prefix, *command], stdout=out, stderr=out, **options)

    @property
    def log(self):
        return self.path.read_text()

    def expect(self, pattern):
        eventually(lambda: self.popen.poll() is not None or re.search(pattern, self.log))
        found = re.search(pattern, self.log)
        assert found, self.log
        return found

    def get(self, path):
        url = self.expect(r"metrics at (\S+)/metrics")[1] + path
        if self.prefix:
            return 200, run(*self.prefix, "curl", "-sf", "--noproxy", "*", url).stdout
        return fetch(url)

    def metric(self, name, **labels):
        lines = re.findall(rf"^tensorferry_{name}{{(.*)}} (\S+)$", self.get("/metrics")[1], re.M)
        wanted = [f'{key}="{value}"' for key, value in labels.items()]
        assert lines or labels, name
        return sum(float(value) for have, value in lines if all(w in have for w in wanted))

    def await_metric(self, name, value, **labels):
        """A service may count a request just after its client has the answer."""
        with contextlib.suppress(AssertionError):
            eventually(lambda: self.metric(name, **labels) == value)
        assert self.metric(name, **labels) == value

    def status(self, field):
        """A number from /proc/PID/status. Sizes are in KiB."""
        text = Path(f"/proc/{self.popen.pid}/status").read_text()
        return int(re.search(rf"^{field}:\s*(\d+)", text, re.M)[1])

    def stop(self, number=signal.SIGTERM):
        self.popen.send_signal(number)
        return self.popen.wait(PATIENT)


class Site:
    """A pipeline file beside the tests' handlers, and the processes started from it."""

    def __init__(self, directory):
        self.directory = directory
        self.file = directory / "pipelines.yaml"
        self.processes = []
        self.services = []
        self.workers = {}
        self._stack = contextlib.ExitStack()
        for name in ("handlers.py", "graph_handlers.py"):
            shutil.copy(ROOT / "tests/python/support" / name, directory)

    def define(self, *stages, gateway=None, settings=None, **pipeline):
        """One pipeline, which is named p."""
        self.stages = stages
        whole = {"gateway": gateway, "settings": settings}
        self.write(json.dumps(whole | {"pipelines": {"p": {"stages": stages, **pipeline}}}))

    def write(self, text):
        self.file.write_text(textwrap.dedent(text))

    def spawn(self, *command, **options):
        log = self.directory / f"{len(self.processes)}.log"
        self.processes.append(Process(log, command, **options))
        return self.processes[-1]

    def start(self, command, *flags, **options):
        ports = ["--metrics-listen=127.0.0.1:0"]
        ports += [] if command == "worker" else ["--grpc-listen=127.0.0.1:0"]
        self.services.append(self.spawn(*PROGRAM, command, self.file, *ports, *flags, **options))
        return self.services[-1]

    def refusal(self, command, *flags, status=78):
        process = self.start(command, *flags)
        assert process.popen.wait(PATIENT) == status, process.log
        return process.log

    def start_worker(self, name, replica=0, *flags, **options):
        worker = self.start("worker", "--stage", name, "--replica", str(replica), *flags, **options)
        self.workers[name, replica] = worker
        return worker

    def start_gateway(self, *flags, **options):
        self.gateway = self.start("gateway", *flags, **options)
        self.address = self.gateway.expect(r"gRPC is at (\S+)")[1]
        self.client = self._stack.enter_context(Client(self.address))

    def serve(self, *stages, **keys):
        """Defines a pipeline and starts it all. Returns a client."""
        self.define(*stages, **keys)
        counts = {one["name"]: one.get("replicas", 1) for one in stages}
        for name, count in counts.items():
            for replica in range(count):
                self.start_worker(name, replica)
        self.start_gateway()
        for name, count in counts.items():
            self.await_replicas(name, count)
        return self.client

    def serve_apart(self, *stages, **keys):
        """As `serve`, but each replica is a node of its own, which the others reach by TCP."""
        # Each has an address of its own in 127/8, so one free port does for all.
        port = 20_000 + os.getpid() % 10_000
        for index, one in enumerate(stages):
            one["replicas"] = [
                f"tcp://127.9.{index}.{n + 1}:{port}" for n in range(one.get("replicas", 1))
            ]
        self.define(*stages, **keys)
        self.start_gateway()
        for one in stages:
            for replica in range(len(one["replicas"])):
                self.start_apart(one["name"], replica)
            self.await_replicas(one["name"], len(one["replicas"]))
        return self.client

    def start_apart(self, name, replica):
        run_dir = f"{os.environ['TENSORFERRY_SHM_DIR']}/{name}{replica}"
        return self.start_worker(name, replica, f"--run-dir={run_dir}")

    def sluggish_client(self):
        """One whose gRPC does not read far ahead, so that it stalls soon after its caller does."""
        options = {"grpc.http2.bdp_probe": 0, "grpc.use_local_subchannel_pool": 1}
        return self._stack.enter_context(Client(self.address, options=options))

    def notes(self):
        path = self.directory / "notes"
        return path.read_text() if path.exists() else ""

    def await_replicas(self, name, count):
        eventually(lambda: self.gateway.metric("gateway_ready_replicas", stage=name) == count)

    def await_rest(self):
        """Until no live service holds anything of any request."""
        for service in self.services:
            if service.popen.poll() is None:
                own = "gateway_requests_in_flight" if service is self.gateway else None
                for name in ("arena_live_slots", "spill_bytes", "inbox_bytes"):
                    eventually(lambda s=service, n=name: s.metric(n) == 0)
                eventually(lambda s=service, n=own or "stage_active_requests": s.metric(n) == 0)
        self.gateway.await_metric("gateway_bytes_in_flight", 0)

    def nodes(self, count):
        """Command prefixes for nodes 10.9.0.1 and up: each a network namespace and a run_dir."""
        need_namespaces()
        pids = []
        for _ in range(count):
            holder = self.spawn("unshare", "-n", "sh", "-c", "echo in; exec sleep 900")
            holder.expect("in")
            pids.append(holder.popen.pid)
        inside = [["nsenter", f"--net=/proc/{pid}/ns/net"] for pid in pids]
        run(*inside[0], "ip", "link", "add", "eth", "type", "bridge")
        for index, pid in enumerate(pids[1:]):
            veth = f"link add v{index} master eth up type veth peer name eth netns {pid}"
            run(*inside[0], "ip", *veth.split())
        for index, prefix in enumerate(inside):
            script = f"link set lo up\naddr add 10.9.0.{index + 1}/24 dev eth\nlink set eth up\n"
            run(*prefix, "ip", "-batch", "-", input=script)
        shm = os.environ.get("TENSORFERRY_SHM_DIR", self.directory)
        return [[*p, "env", f"TENSORFERRY_RUN_DIR={shm}/node{i}"] for i, p in enumerate(inside)]

    def close(self):
        self._stack.close()
        for process in self.processes:
            process.stop(signal.SIGKILL)
            print(f"--- {process.popen.args}\n{process.log[-4000:]}")
