"""How services, and the children of handlers, take signals and end."""

import os
import signal
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import tensorferry
from helpers import PATIENT, eventually, need_namespaces
from services import PROGRAM, stage
from tensorferry.client import Client

ONE = {"x": np.ones(1)}


def write_module(site, code):
    prelude = "import multiprocessing, os, signal, sys, threading, time\nimport numpy as np\n"
    (site.directory / "mine.py").write_text(prelude + textwrap.dedent(code))


def default_hangup():
    """The tests themselves may run under nohup."""
    signal.signal(signal.SIGHUP, signal.SIG_DFL)


def hold_a_request(site, pool, client):
    call = pool.submit(client.infer, "p", ONE, parameters={"at": "a"})
    eventually((site.directory / "notes").exists)
    return call


HOLDER = stage("a", "handlers:hold", options={"name": "a"})


@pytest.fixture
def pool(site):
    with ThreadPoolExecutor() as made:
        yield made
        (site.directory / "go").touch()


@pytest.mark.parametrize("concurrency", [1, 2])
def test_a_handlers_children_have_the_default_signal_handlers(site, concurrency):
    write_module(
        site,
        """
        fork = multiprocessing.get_context("fork")

        def has_defaults(_):
            handlers = signal.getsignal(signal.SIGTERM), signal.getsignal(signal.SIGINT)
            return handlers == (signal.SIG_DFL, signal.default_int_handler)

        def f(message):
            ends = []
            for _ in range(5):
                child = fork.Process(target=time.sleep, args=[600])
                child.start()
                child.terminate()
                child.join(10)
                ends.append(child.exitcode)
                child.kill()
                assert ends[-1] is not None, "it survived SIGTERM"
            with fork.Pool(2) as pool:
                defaults = pool.map(has_defaults, range(4))
            if (pid := os.fork()) == 0:
                sys.exit(3)
            ends.append(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
            return {"ends": np.array(ends), "defaults": np.array(defaults)}
        """,
    )
    client = site.serve(stage("a", "mine:f", concurrency=concurrency))
    message = client.infer("p", ONE, timeout=PATIENT)
    assert message["ends"].numpy().tolist() == [-signal.SIGTERM] * 5 + [3]
    assert message["defaults"].numpy().all()
    assert "draining" not in site.workers["a", 0].log
    assert site.workers["a", 0].stop() == 0


def test_a_handler_may_use_signals_itself(site):
    write_module(
        site,
        """
        signal.signal(signal.SIGHUP, lambda *_: print("reloaded", flush=True))

        def f(message):
            signal.signal(signal.SIGTERM, signal.signal(signal.SIGTERM, signal.SIG_IGN))
            return message
        """,
    )
    client = site.serve(stage("a", "mine:f"))
    worker = site.workers["a", 0]
    worker.popen.send_signal(signal.SIGHUP)
    worker.expect("reloaded")
    assert "x" in client.infer("p", ONE)
    assert worker.stop() == 0


@pytest.mark.parametrize(("handler", "status"), [("Slow", 143), ("whoami", 0)])
def test_a_worker_that_is_pid_1_stops(site, handler, status):
    need_namespaces()
    site.define(stage("a", f"mine:{handler}"))
    write_module(site, "from handlers import *\nprint('loading', flush=True)")
    command = [*PROGRAM, "worker", site.file, "--metrics-listen=none"]
    outer = site.spawn("unshare", "--pid", "--fork", "--kill-child", *command)
    outer.expect("loading" if status else "is ready")
    pid = outer.popen.pid
    os.kill(int(Path(f"/proc/{pid}/task/{pid}/children").read_text()), signal.SIGTERM)
    assert outer.popen.wait(PATIENT) == status


@pytest.mark.parametrize("status", [0, 78])
def test_a_thread_of_the_handler_does_not_keep_the_worker(site, status):
    write_module(
        site,
        """
        threading.Thread(target=time.sleep, args=[600]).start()
        print("buffered")

        def f(message):
            return message
        """,
    )
    site.define(stage("a", "mine:absent" if status else "mine:f", drain_timeout="200ms"))
    worker = site.start_worker("a")
    if status == 0:
        worker.expect("is ready")
        worker.popen.terminate()
    assert worker.popen.wait(PATIENT) == status
    assert "buffered" in worker.log


def test_up_drains_at_sighup(site, pool):
    site.define(HOLDER)
    up = site.start("up", preexec_fn=default_hangup)
    up.expect("every pipeline is ready")
    with Client(up.expect(r"gRPC is at (\S+)")[1]) as client:
        call = hold_a_request(site, pool, client)
        up.popen.send_signal(signal.SIGHUP)
        up.expect("draining")
        (site.directory / "go").touch()
        assert call.result()["x"].numpy() == 1
    assert up.popen.wait(PATIENT) == 0


def test_a_worker_drains_at_sighup(site, pool):
    site.define(HOLDER)
    worker = site.start_worker("a", preexec_fn=default_hangup)
    site.start_gateway()
    site.await_replicas("a", 1)
    call = hold_a_request(site, pool, site.client)
    worker.popen.send_signal(signal.SIGHUP)
    worker.expect("draining")
    (site.directory / "go").touch()
    assert call.result()["x"].numpy() == 1
    assert worker.popen.wait(PATIENT) == 0


@pytest.mark.parametrize("nohup", [False, True])
def test_recv_writes_what_it_has_at_sighup_unless_that_is_ignored(site, nohup):
    out = site.directory / "out"
    command = [*PROGRAM, "recv", "sink", "--out", out, "--metrics-listen=none"]
    recv = site.spawn(*["nohup"] * nohup, *command, preexec_fn=default_hangup)
    recv.expect("listening at")
    with tensorferry.Endpoint("source") as source:
        for _ in range(20):
            source.send("sink", ONE)
        source.flush()
        recv.popen.send_signal(signal.SIGHUP)
        if nohup:
            recv.expect("000020")
            source.send("sink", ONE).wait()
            recv.popen.terminate()
        assert recv.popen.wait(PATIENT) == 0
    assert len(list(out.iterdir())) == 20 + nohup
