"""`top` and `doctor`."""

import contextlib
import json
import os
import pty
import signal
import subprocess

import numpy as np
import pytest

import tensorferry
from helpers import MIB, PATIENT, ROOT, eventually, need_namespaces, run, with_tmpfs
from relay import Relay
from services import PROGRAM, stage


def top(*flags):
    return run(*PROGRAM, "top", "--interval=10ms", *flags).stdout


def endpoints(*flags):
    return {one["name"]: one for one in json.loads(top("--json", *flags))["endpoints"]}


def test_top_shows_who_holds_what():
    with (
        tensorferry.Endpoint("owner", config={"arena.max": "4MiB"}) as owner,
        tensorferry.Endpoint("hoarder\x1b[2J") as hoarder,
        tensorferry.Endpoint("far", config={"paths": ["inline"]}) as far,
    ):
        data = {"x": np.ones(MIB, np.uint8)}
        held = []
        for request, to in [("old\n", hoarder), ("pulled", far)]:
            owner.send(to.name, data, request_id=request).wait()
            held.append(to.recv())
        owner.put(data, request_id="waiting")
        owner.send(hoarder.name, {"x": np.ones(5 * MIB, np.uint8)}, request_id="spilt").wait()

        seen = endpoints()
        slots = {
            name: [
                (s["request_id"], s["kind"], s["tier"], s["holders"]) for s in one["oldest_slots"]
            ]
            for name, one in seen.items()
        }
        assert slots == {
            "owner": [
                ("old\n", "sent", "arena", [hoarder.name]),
                ("waiting", "ticket", "arena", ["owner"]),
                ("spilt", "sent", "spill", [hoarder.name]),
            ],
            "far": [("pulled", "received", "arena", ["far"])],
            hoarder.name: [],
        }
        assert seen["owner"]["pid"] == os.getpid()
        assert seen["owner"]["segments"][0]["used_percent"] == [100] * 32 + [0] * 32
        assert {peer["path"] for peer in seen["owner"]["peers"]} == {"shm", "inline"}
        assert {peer["channel"] for peer in seen["owner"]["peers"]} == {"shm", "chunked"}
        text = top()
        assert "#" * 32 + "." * 32 in text
        assert r"'old\x0a'" in text
        assert "\x1b" not in text
        hoarder.discard("spilt")
    assert endpoints() == {}


def test_top_gives_rates_and_passes_over_the_stopped_and_the_dead(site, sender, receiver):
    site.serve(stage("a"), stage("b"))
    site.workers["a", 0].popen.send_signal(signal.SIGSTOP)
    site.workers["b", 0].stop(signal.SIGKILL)
    viewer = site.spawn(*PROGRAM, "top", "--json", "--interval=700ms")
    while viewer.popen.poll() is None:
        sender.send("receiver", {"x": np.ones(MIB, np.uint8)})
        receiver.recv()
    view = json.loads(viewer.log)
    assert view["not_answering"] == 1
    rates = {one["name"]: one["rates"]["sent_bytes_total.shm"] > 0 for one in view["endpoints"]}
    assert rates == {"gateway": False, "receiver": False, "sender": True}


def test_top_redraws_on_a_terminal_until_interrupted(receiver):
    ours, theirs = pty.openpty()
    with subprocess.Popen([*PROGRAM, "top", "--interval=10ms"], stdout=theirs) as viewer:
        shown = bytearray()
        eventually(lambda: shown.extend(os.read(ours, 9999)) or shown.count(b"receiver") > 2)
        viewer.send_signal(signal.SIGINT)
        assert viewer.wait(PATIENT) == 0
    assert b"\x1b[H" in shown
    os.close(ours)
    os.close(theirs)


def doctor(*flags, prefix=(), **options):
    command = [*prefix, *PROGRAM, "doctor", "--json", *flags]
    done = subprocess.run(command, capture_output=True, check=False, timeout=PATIENT, **options)
    report = json.loads(done.stdout)
    assert done.returncode == (0 if report["would_start"] else 78)
    assert all(bool(one["fix"]) == (one["status"] != "ok") for one in report["findings"])
    return {
        one["check"]: f"{one['status']}: {one['detail']}: {one['fix']}"
        for one in report["findings"]
    }


def test_doctor_on_a_small_shm(node):
    small = with_tmpfs(node, "64m")
    found = doctor(prefix=small)
    checks = "shm_dir cgroup memlock compaction spill_dir gpu gpu_channel rdma payload_port"
    checks += " handlers pin_budgets"
    assert list(found) == [*checks.split(), "start"]
    assert found["shm_dir"].startswith("warning")
    assert found["start"].startswith("ok")
    found = doctor("--arena-max=1GiB", prefix=small)
    for check in ("shm_dir", "start"):
        assert found[check].startswith("error")
        assert "--shm-size=1024m" in found[check]
    assert "fix:" in run(*small, *PROGRAM, "doctor").stdout


def test_doctor_counts_live_claims_and_budgets(tmp_path):
    need_namespaces()
    (tmp_path / "meminfo").write_text("MemTotal: 65536 kB\nMemAvailable: 65536 kB\n")
    script = 'mount --bind "$0" /proc/meminfo && exec "$@"'
    small = ["unshare", "-m", "sh", "-c", script, tmp_path / "meminfo"]
    with tensorferry.Endpoint(config={"arena.max": "48MiB"}):
        found = doctor(prefix=small)
    assert "48 MiB claimed" in found["shm_dir"]
    assert found["pin_budgets"].startswith("warning")
    with tensorferry.Endpoint(config={"arena.max": "48MiB", "pin.max": "1MiB"}):
        assert doctor("--pin-max=1MiB", prefix=small)["pin_budgets"].startswith("ok")


def test_doctor_passes_beside_the_readmes_example(site):
    example = ROOT / "docs/examples/echo.yaml"
    site.write(example.read_text())
    site.start("up", "--pin-max=1TiB").expect("gRPC is at")
    eventually(lambda: len(endpoints()) == 4)
    for found in (doctor(), doctor("--config", example)):
        assert found["pin_budgets"].startswith("ok")
        assert found["start"].startswith("ok")


@pytest.mark.parametrize("pod", ["worker", "gateway"])
def test_doctor_passes_in_a_pod_that_runs_one_process_of_the_file(site, node, pod):
    """As in the chart, a pod has its own ports, and only the memory and the secrets it needs."""

    def settings(size):
        return {"arena.max": size, "metrics.listen": "0.0.0.0:9464"}

    gateway = {"grpc_listen": "0.0.0.0:8001", "insecure": True, "settings": settings("40MiB")}
    if pod == "worker":
        gateway["token_file"] = "/run/secrets/of-the-gateway"
    site.define(
        stage("a", replicas=["dns://a.test:7000"], settings=settings("40MiB")),
        stage("b", replicas=["dns://b.test:7000"], settings=settings("1GiB")),
        gateway=gateway,
        settings={"insecure": True, "group": "release"},
    )
    flags = ["--stage=a", "--name=a@node"] if pod == "worker" else ["--name=release-gateway-x7"]
    prefix = [*site.nodes(1)[0], *with_tmpfs(node, "64m")]
    process = site.spawn(*PROGRAM, pod, site.file, *flags, prefix=prefix)
    process.expect("is ready" if pod == "worker" else "gRPC is at")

    inside = ["nsenter", f"--target={process.popen.pid}", "--mount", "--net"]
    inside += ["env", f"TENSORFERRY_RUN_DIR={node}/node0"]
    found = doctor("--config", site.file, prefix=inside)
    assert "1 already run here, 0 would start now, and 2 belong on other nodes" in found["start"]
    assert all(found[check].startswith("ok") for check in ("shm_dir", "cgroup", "pin_budgets"))
    assert doctor(prefix=inside)["start"].startswith("ok")


def test_doctor_knows_the_payload_port(node):
    listen = "--listen=tcp://127.0.0.1:0"
    assert doctor()["payload_port"].startswith("ok")
    assert "set tcp.listen" in doctor(listen)["payload_port"]
    assert doctor(listen, "--tcp-listen=tcp://127.0.0.1:7100")["payload_port"].startswith("ok")

    # The relay passes on ZeroMQ's port alone.
    far = {"listen": "tcp://127.0.0.2:0", "run_dir": f"{node}/far"}
    with (
        tensorferry.Endpoint("far", config=far) as receiver,
        tensorferry.Endpoint("near") as sender,
        contextlib.closing(Relay()) as relay,
    ):
        relay.target = ("127.0.0.2", int(receiver.address.rpartition(":")[2]))
        relay.open.set()
        sender.send(relay.address, {"x": np.zeros(1 << 20)}).wait()
        found = doctor()["payload_port"]
    assert found.startswith("warning: 'near' and 'far' use ZeroMQ's slower chunks")


def test_doctor_on_limits_and_directories(node, tmp_path):
    without = ["setpriv", "--bounding-set=-ipc_lock"] if os.geteuid() == 0 else []
    found = doctor(f"--spill-dir={node}", prefix=["prlimit", "--memlock=65536", *without])
    assert "warning: 64 KiB may be locked" in found["memlock"]
    assert "in memory" in found["spill_dir"]
    found = doctor(f"--spill-dir={tmp_path}/none", f"--shm-dir={tmp_path}/none")
    assert all(found[check].startswith("error") for check in ("spill_dir", "shm_dir", "start"))


@pytest.mark.parametrize(("value", "status"), [("0", "ok"), ("1", "warning")])
def test_doctor_reads_the_compaction_sysctls(value, status):
    files = "compact_unevictable_allowed > compaction_proactiveness"
    fill = f'cd /proc/sys/vm; echo $0 | tee {files}; exec "$@"'
    found = doctor(prefix=[*with_tmpfs("/proc/sys/vm", "1m"), "sh", "-c", fill, value])
    assert found["compaction"].startswith(status)


def test_doctor_finds_a_driver():
    stand_in = os.environ["BUILD_DIR"] + "/stand-in"
    if not os.path.exists(stand_in):
        pytest.skip("this build has no CUDA")
    options = {"env": os.environ | {"LD_LIBRARY_PATH": stand_in}}
    assert doctor(**options)["gpu"].startswith("ok: the CUDA driver shows")
    assert doctor("--cuda-device=63", **options)["gpu"].startswith("warning")


def test_doctor_says_whether_a_file_would_start(site, node):
    def verdict():
        return doctor("--config", site.file, prefix=with_tmpfs(node, "64m"))["start"]

    site.write("arena:\n  mx: 1GiB")
    assert "line 2" in verdict()
    site.write("listen: tcp://0.0.0.0:0")
    assert "insecure" in verdict()
    claim = {"arena.max": "40MiB"}
    site.define(stage("a", settings=claim))
    assert verdict().startswith("ok")
    site.define(stage("a", settings=claim, replicas=2))
    assert "replica a-1 would not start" in verdict()
    site.define(stage("a"), gateway={"grpc_listen": "0.0.0.0:1"})
    assert "without TLS" in verdict()
