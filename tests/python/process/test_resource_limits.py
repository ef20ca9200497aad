"""A process that is short of descriptors or threads gets errors, and ZeroMQ never aborts it."""

import contextlib
import os
import queue
import resource
import signal

import pytest

from helpers import PATIENT, lacking
from scripts import Script
from tensorferry import Endpoint, Timeout

PEERS = 100

RECEIVER = f"""
    import resource
    resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
    with tensorferry.Endpoint("receiver") as endpoint:
        print("ready")
        print(len({{endpoint.recv(timeout={PATIENT}).key for _ in range({PEERS})}}))
        input()
"""


@pytest.fixture
def many_descriptors():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    if limits[1] < 4096:
        lacking("this user cannot open 4096 descriptors")
    resource.setrlimit(resource.RLIMIT_NOFILE, (limits[1], limits[1]))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.usefixtures("many_descriptors")
@pytest.mark.parametrize("receiver_is", ["stopped", "absent"])
def test_more_peers_than_descriptors_take_turns(receiver_is):
    with contextlib.ExitStack() as stack:
        peers = [stack.enter_context(Endpoint()) for _ in range(PEERS)]
        if receiver_is == "stopped":
            receiver = stack.enter_context(Script(RECEIVER))
            assert receiver.read() == "ready"
            receiver.send_signal(signal.SIGSTOP)
        done = queue.Queue()
        for peer in peers:
            sent = peer.send("receiver", {}, key=peer.name, blocking=False, timeout=PATIENT)
            sent.add_done_callback(lambda sent, peer=peer: done.put((peer, sent.exception())))
        with pytest.raises(Timeout):
            peers[-1].get("receiver", key="none", timeout=0.2)

        if receiver_is == "stopped":
            receiver.send_signal(signal.SIGCONT)
        else:
            receiver = stack.enter_context(Script(RECEIVER))
            assert receiver.read() == "ready"
        for _ in peers:
            peer, failure = done.get(timeout=PATIENT)
            assert failure is None
            peer.close()
        assert receiver.read() == str(PEERS)


TRY_EACH_LIMIT = """
    import resource
    def try_each(kind, limits):
        for limit in limits:
            if (child := os.fork()) == 0:
                resource.setrlimit(getattr(resource, kind), (limit, limit))
                try:
                    tensorferry.Endpoint(listen="tcp://127.0.0.1:0")
                    print("opened", end=" ")
                except Exception as error:
                    print(type(error).__name__, end=" ")
                os._exit(0)
            if status := os.waitpid(child, 0)[1]:
                print(f"status-{status}", end=" ")
        print()
"""


def outcomes(code):
    with Script(TRY_EACH_LIMIT + code) as script:
        return set(script.read().split())


def test_an_endpoint_opens_or_is_exhausted_with_any_number_of_descriptors():
    code = """
    taken = len(os.listdir("/proc/self/fd")) - 1
    try_each("RLIMIT_NOFILE", range(taken, taken + 40))
    """
    assert outcomes(code) == {"Exhausted", "opened"}


def test_an_endpoint_opens_or_is_exhausted_with_any_number_of_threads():
    if os.geteuid() != 0:
        lacking("this user cannot become one who has no other processes")
    code = """
    user = 1_000_000 + os.getpid()
    for directory in ("SHM", "SPILL"):
        os.chown(os.environ[f"TENSORFERRY_{directory}_DIR"], user, user)
    os.setuid(user)
    try_each("RLIMIT_NPROC", range(2, 14))
    """
    assert outcomes(code) == {"Exhausted", "opened"}
