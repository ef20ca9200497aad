"""Workers that crash, cannot load, or have another file."""

import os
import re
import signal

import pytest

from helpers import PATIENT, eventually
from services import fails, stage
from tensorferry.client import Client


def start_up(site, *stages):
    site.define(*stages)
    up = site.start("up")
    up.expect("every pipeline is ready")
    return up, Client(up.expect(r"gRPC is at (\S+)")[1])


def kill(up, name):
    os.kill(int(re.findall(rf"{name} +\| started, with pid (\d+)", up.log)[-1]), signal.SIGKILL)


@pytest.mark.parametrize("broken", ["import no_such_module", "def wrok(message): pass", "def ("])
def test_a_replica_that_cannot_load_again_backs_off_and_the_rest_serve(site, broken):
    up, client = start_up(site, stage("a", "handlers:work", replicas=2))
    module = site.directory / "handlers.py"
    sound = module.read_text()
    module.write_text(broken)
    kill(up, "a-0")
    up.expect(r"a-0 +\| was killed by SIGKILL.* again in 1s \(restart 1\)")
    up.expect(r"a-0 +\| exited with \d+.* again in 2s \(restart 2\)")
    module.write_text(sound)
    with client:
        eventually(
            lambda: len({client.infer("p", {})["pid"].numpy().item() for _ in range(4)}) == 2
        )
    assert up.stop() == 0


def test_up_keeps_the_file_that_it_started_with(site):
    up, client = start_up(site, stage("a", "handlers:work"))
    site.write("pipelines: {p: {stagse: []}}")
    up.expect("has changed. Every process keeps the file as it was")
    kill(up, "a")
    up.expect("'a' of stage 'a' has gone")
    with client:
        assert "pid" in client.infer("p", {}, timeout=PATIENT)


def test_a_crash_shows_its_signal_and_its_stack_and_is_not_tried_again(site):
    up, client = start_up(site, stage("a", "handlers:work", replicas=2))
    with client, fails("UNAVAILABLE", "stage 'a'"):
        client.infer("p", {}, parameters={"crash": True})
    up.expect(r"was killed by SIGSEGV")
    up.expect(r"handlers.py\", line \d+ in work")
    assert site.notes().count("start") == 1


def test_restarts_are_counted_and_a_worker_with_another_file_is_reported(site):
    site.serve(stage("a", "handlers:work", replicas=2))
    assert site.gateway.metric("gateway_mismatched_replicas") == 0
    assert site.gateway.metric("resident_bytes") > 1 << 20
    site.workers["a", 1].stop()
    site.define(stage("a", "handlers:whoami", replicas=2))
    site.start_worker("a", 1)
    site.gateway.expect("the file of 'a-1' gives stage 'a' another handler")
    eventually(lambda: site.gateway.metric("gateway_mismatched_replicas") == 1)
    site.gateway.await_metric("gateway_replica_restarts_total", 1)
