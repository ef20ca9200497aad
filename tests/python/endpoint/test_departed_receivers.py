"""What a sender and its other receivers see when one receiver exits, dies or restarts."""

import contextlib
import signal
import socket
import threading

import pytest

import tensorferry
from helpers import PATIENT, eventually
from relay import Relay
from remote import Remote
from services import PROGRAM


def test_recv_tells_the_sender_of_messages_past_the_count(site):
    out = site.directory / "out"
    recv = site.spawn(*PROGRAM, "recv", "sink", "--out", out, "--count=1", "--metrics-listen=none")
    recv.expect("listening at")
    with tensorferry.Endpoint("source") as source:
        with pytest.raises(tensorferry.Timeout):
            source.get("sink", key="none", timeout=0.2)
        eventually(source.peers)
        recv.popen.send_signal(signal.SIGSTOP)
        read, *unread = (source.send("sink", {}, key=key) for key in "012")
        recv.popen.send_signal(signal.SIGCONT)
        assert recv.popen.wait(PATIENT) == 0
        eventually(lambda: not source.peers())
        read.wait()
        for delivery in unread:
            with pytest.raises(tensorferry.PeerLost):
                delivery.wait()


def test_a_restarted_receiver_that_reached_us_before_we_redialled_is_not_skipped(node, receiver):
    """Without the relay our own dial nearly always wins the race, and hides the fault."""
    with (
        contextlib.closing(Relay()) as relay,
        tensorferry.Endpoint("s", listen="tcp://127.0.0.1:0", config={"peer_timeout": "3s"}) as s,
    ):
        with socket.create_server(("127.0.0.1", 0)) as free:
            relay.target = free.getsockname()
        settings = {
            "run_dir": f"{node}/other",
            "listen": f"tcp://127.0.0.1:{relay.target[1]}",
            "advertise": relay.address,
        }
        both = ["receiver", relay.address]
        with Remote("b", settings) as b:
            b.run("pass")
            relay.open.set()
            s.send(both, {}, key="before").wait(PATIENT)
            relay.open.clear()
        eventually(lambda: s.stats()["peer_up"] == 1)
        with Remote("b", settings) as b:
            b.run(f"endpoint.send({s.address!r}, {{}}).wait()")
            threading.Timer(0.5, relay.open.set).start()
            s.send(both, {}, key="after").wait(PATIENT)
            assert b.value(f"endpoint.recv(timeout={PATIENT}).key") == "after"


@pytest.mark.parametrize("end", ["kill", "exit"])
def test_a_neighbour_that_has_gone_does_not_keep_the_message_from_the_rest(sender, receiver, end):
    with Remote("b") as b:
        sender.send(["receiver", "b"], {}, key="before").wait(PATIENT)
        b.run("endpoint.recv()")
        getattr(b, end)()
    eventually(lambda: len(sender.peers()) == 1)
    delivery = sender.send(["receiver", "b"], {}, key="after", timeout=5)
    with pytest.raises(tensorferry.PeerLost):
        delivery.wait(PATIENT)
    assert [receiver.recv(timeout=PATIENT).key for _ in range(2)] == ["before", "after"]
