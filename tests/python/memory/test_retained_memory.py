"""A view that outlives its sender or its endpoint keeps its own pages, and no others."""

import contextlib
import signal
from pathlib import Path

import pytest

import tensorferry
from helpers import MIB, PATIENT, eventually, lacking, run
from remote import Remote
from services import PROGRAM

KEPT = 8 * MIB
SETTINGS = {"arena": {"segment": "4MiB"}}  # No segment is made ahead that could hold KEPT.


@pytest.fixture
def allocated(node):
    """The bytes of the large segments that this process has mapped."""

    def total():
        sizes = {}
        for name in Path("/proc/self/map_files").iterdir():
            with contextlib.suppress(FileNotFoundError):
                if str(name.readlink()).startswith(node + "/#"):
                    info = name.stat()
                    sizes[info.st_ino] = info.st_blocks * 512 if info.st_size >= 8 * KEPT else 0
        return sum(sizes.values())

    try:
        next(Path("/proc/self/map_files").iterdir()).stat()
    except PermissionError:
        lacking("this user cannot inspect its mapped files")
    return total


def send_from_a_large_segment(sender, *receivers):
    """Receiver i gets KEPT bytes of i + 1, from a segment that is otherwise free."""
    sender.run(f"endpoint.empty({8 * KEPT}, 'uint8')")
    sender.run(f"ballast = [endpoint.empty({KEPT}, 'uint8')]")
    for value, name in enumerate(receivers, 1):
        sender.run(f"endpoint.send({name!r}, {{'x': np.full({KEPT}, {value}, np.uint8)}})")


@pytest.mark.parametrize("end", ["exit", "kill", "close"])
def test_free_pages_go_back_and_the_rest_is_reported(receiver, allocated, end):
    with Remote("sender", SETTINGS) as sender:
        send_from_a_large_segment(sender, "receiver", "receiver")
        first, second = (receiver.recv(timeout=PATIENT)["x"].numpy() for _ in range(2))
        assert allocated() == 8 * KEPT
        if end == "close":
            sender.run("endpoint.close(); ballast.clear()")
        else:
            getattr(sender, end)()
        eventually(lambda: allocated() == receiver.stats().get("retained_bytes") == 2 * KEPT)
        assert (first == 1).all()
        del first
        eventually(lambda: allocated() == receiver.stats()["retained_bytes"] == KEPT)
        assert (second == 2).all()
        del second
        eventually(lambda: allocated() == receiver.stats()["retained_bytes"] == 0)


def test_top_and_doctor_show_what_is_retained(receiver):
    with Remote("sender", SETTINGS) as sender:
        send_from_a_large_segment(sender, "receiver")
        held = receiver.recv(timeout=PATIENT)
    eventually(lambda: receiver.stats()["retained_bytes"] == held.nbytes)
    header, row = run(*PROGRAM, "top", "--once").stdout.splitlines()[2:4]
    assert row[: header.index("RETAINED") + len("RETAINED")].endswith("8 MiB")
    assert "8 MiB kept by views" in run(*PROGRAM, "doctor").stdout


@pytest.mark.parametrize("stopped", ["before the send", "after the receive"])
def test_a_stopped_readers_pages_are_kept(receiver, allocated, stopped):
    with Remote("sender", SETTINGS) as sender, Remote("other") as other:
        sender.run("endpoint.send('other', {}).wait()")
        other.run(f"endpoint.recv(timeout={PATIENT})")
        receive = f"x = endpoint.recv(timeout={PATIENT})['x'].numpy()"
        if stopped == "before the send":
            other.popen.send_signal(signal.SIGSTOP)
        send_from_a_large_segment(sender, "other", "receiver")
        ours = receiver.recv(timeout=PATIENT)["x"].numpy()
        if stopped == "after the receive":
            other.run(receive)
            other.popen.send_signal(signal.SIGSTOP)
        sender.kill()
        eventually(lambda: receiver.stats()["retained_bytes"] == KEPT)
        other.popen.send_signal(signal.SIGCONT)
        if stopped == "before the send":
            other.run(receive)
        eventually(lambda: allocated() == 2 * KEPT)
        assert other.value("bool((x == 1).all())")
        other.kill()
        eventually(lambda: allocated() == KEPT)
        assert (ours == 2).all()


def test_a_closed_receiver_frees_nothing_until_its_sender_has_gone(receiver, allocated):
    with Remote("sender", SETTINGS) as sender:
        send_from_a_large_segment(sender, "receiver")
        sender.run("ballast[0].numpy()[:] = 7")
        ours = receiver.recv(timeout=PATIENT)["x"].numpy()
        receiver.close()
        with tensorferry.Endpoint() as observer:
            eventually(lambda: observer.stats()["retained_bytes"] == KEPT)
        assert allocated() == 8 * KEPT
        assert sender.value("bool((ballast[0].numpy() == 7).all())")
    eventually(lambda: allocated() == KEPT)
    assert (ours == 1).all()


def test_a_buffer_keeps_only_its_own_pages_of_a_closed_endpoint(allocated):
    with tensorferry.Endpoint(config=SETTINGS) as endpoint:
        endpoint.empty(8 * KEPT, "uint8")
        ours = endpoint.empty(KEPT, "uint8").numpy()
        ours[:] = 1
    eventually(lambda: allocated() == KEPT)
    assert (ours == 1).all()


def test_the_free_pages_of_a_sender_that_has_exited_go_back(receiver, allocated):
    with Remote("sender", SETTINGS) as sender:
        send_from_a_large_segment(sender, "receiver")
        held = receiver.recv(timeout=PATIENT)["x"].numpy()
        sender.exit()
    eventually(lambda: allocated() == KEPT)
    assert (held == 1).all()
