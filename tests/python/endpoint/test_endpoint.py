"""The calls of an endpoint, as Python sees them. The C++ suites test what lies behind them."""

import ast
import logging
import os
import queue
import select
import threading
import urllib.request
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pytest

import tensorferry
from helpers import MIB, PATIENT, eventually, slots_return
from tensorferry import Endpoint, InvalidArgument, Timeout

ROWS = np.arange(64 * 1024).reshape(64, 1024)


def test_a_message_is_a_mapping_with_an_envelope(sender, receiver):
    odd = "é\0\udcff"
    sender.send(receiver.address, {"b": ROWS, odd: b"1"}, request_id=odd, key="k", meta=b"\xff")
    assert select.select([receiver], [], [], PATIENT)[0]
    with receiver.recv(request_id=odd, key="k", sender="sender") as message:
        assert isinstance(message, Mapping)
        assert (
            list(message) == list(dict(message)) == [t.name for t in message.values()] == ["b", odd]
        )
        assert ("b" in message, 3 in message, message.get("c"), len(message)) == (
            True,
            False,
            None,
            2,
        )
        with pytest.raises(KeyError, match="absent"):
            message["absent"]
        receiver.send(message.sender, message)
    assert (message.request_id, message.key, message.meta) == (odd, "k", b"\xff")
    assert (message.sender.name, message.path) == ("sender", "shm")
    with pytest.raises(tensorferry.Closed, match="released"):
        message["b"]
    np.testing.assert_array_equal(sender.recv(timeout=PATIENT)["b"], ROWS)
    slots_return(sender)
    (status,) = receiver.peers()
    assert {status.peer: status.path} == {message.sender: "shm"}
    assert status.channel == "shm"
    assert receiver.stats()["channel_peers"] == 1


def test_a_message_with_no_tensors_is_true(sender, receiver):
    sender.send("receiver", {}).wait()
    assert receiver.try_recv()
    assert receiver.try_recv() is None


def test_settings_come_from_a_dict_or_a_file_and_beat_the_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORFERRY_ARENA_MAX", "8MiB")
    monkeypatch.setenv("TENSORFERRY_GROUP", "outer")
    path = tmp_path / "settings.yaml"
    path.write_text("arena:\n  max: 16MiB\n")
    nested = {"arena": {"max": 4 * MIB, "overcommit": True}, "paths": ["shm"], "ttl": 2.5}
    for config, size in ((None, 8), (path, 16), (str(path), 16), (nested, 4)):
        with Endpoint(config=config) as endpoint:
            assert endpoint.stats()["arena_limit_bytes"] == size * MIB
            assert endpoint.address.startswith("local://outer/")
    with Endpoint(
        "a", "inner", config={"group": "other", "metrics.listen": "127.0.0.1:0"}
    ) as endpoint:
        assert endpoint.address == "local://inner/a"
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://{endpoint.metrics_address}/metrics") as page:
            assert b"tensorferry_arena_used_bytes" in page.read()
        assert "tensorferry_arena_used_bytes" in endpoint.metrics_text()


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"arena": {"mux": 1}}, "arena.mux"),
        ({"arena.max": "1PiB"}, "arena.max"),
        ({"arena.max": "1GiB", "arena": {"max": "2GiB"}}, "twice"),
        ("absent.yaml", "absent.yaml"),
    ],
)
def test_wrong_settings_are_named(config, words):
    with pytest.raises(tensorferry.ConfigError, match=words):
        Endpoint(config=config)


def test_wrong_arguments_are_named(sender):
    for options, error, words in [
        ({"meta": "text"}, TypeError, "meta must be bytes, not str"),
        ({"request_id": 7}, TypeError, "request_id must be a str, not int"),
        ({"timeout": -1}, InvalidArgument, "timeout"),
        ({"timeout": float("nan")}, InvalidArgument, "timeout"),
        ({"ttl": "1s"}, TypeError, "ttl"),
        ({"tensors": ROWS}, TypeError, "mapping"),
        ({"tensors": {0: ROWS}}, TypeError, "name must be a str"),
        ({"to": None}, TypeError, "receiver"),
        ({"to": []}, InvalidArgument, "receivers"),
    ]:
        with pytest.raises(error, match=words):
            sender.send(**{"to": "receiver", "tensors": {}} | options)


def test_errors_have_their_classes(sender, receiver):
    with pytest.raises(TimeoutError, match="'r'"):
        receiver.recv(request_id="r", timeout=0)
    sender.send("receiver", {}, request_id="r", timeout=float("inf")).wait()
    assert receiver.discard("r") == 1
    sender.cancel("r")
    with pytest.raises(tensorferry.Cancelled):
        sender.send("receiver", {}, request_id="r")
    sender.send("receiver", {}, ttl=0.001).wait()
    eventually(lambda: sender.stats()["errors_total"] == 2)
    for call in (receiver.recv, sender.flush):
        with pytest.raises(tensorferry.Expired):
            call()
    sender.close()
    with pytest.raises(tensorferry.PeerLost):
        receiver.recv(sender="sender", timeout=PATIENT)
    with pytest.raises(tensorferry.Closed):
        sender.recv()


def test_leaving_with_raises_an_unseen_failure_unless_it_would_hide_another():
    def fail(then):
        with Endpoint() as endpoint:
            delivery = endpoint.send("nobody", {}, blocking=False, timeout=0.01)
            eventually(delivery.done)
            then()

    with pytest.raises(tensorferry.Expired, match="nobody"):
        fail(lambda: None)
    with pytest.raises(ZeroDivisionError):
        fail(lambda: 1 / 0)


def test_tickets(sender, receiver):
    ticket = sender.put({"k": ROWS, "v": ROWS}, request_id="r", meta=b"m", readers=None)
    message = receiver.get(ticket, select={"k": slice(2, 5)})
    assert (list(message), message.meta) == (["k"], b"m")
    np.testing.assert_array_equal(message["k"], ROWS[2:5])
    assert list(receiver.get(ticket, select=["v"])) == ["v"]
    for wrong in ({"k": 3}, {"k": slice(0, 4, 2)}, {"k": slice(-1, None)}, {}):
        with pytest.raises(InvalidArgument):
            receiver.get(ticket, select=wrong)
    receiver.renew(ticket, ttl=100)
    receiver.drop(ticket)
    with pytest.raises(tensorferry.Expired):
        receiver.get(ticket)
    sender.put({"k": ROWS}, key="named")
    np.testing.assert_array_equal(receiver.get("sender", key="named")["k"], ROWS)


def test_callbacks_are_given_the_delivery(sender, caplog):
    done = queue.Queue()
    good = sender.send("late", {"x": ROWS}, blocking=False)
    bad = sender.send("nobody", {}, blocking=False, timeout=0.2)
    good.add_done_callback(lambda _: 1 / 0)
    good.add_done_callback(done.put)
    with Endpoint("late") as late:
        assert done.get(timeout=PATIENT) is good
        late.recv()
    bad.add_done_callback(done.put)
    assert isinstance(done.get(timeout=PATIENT).exception(), Timeout)
    assert good.exception() is None
    eventually(lambda: "ZeroDivisionError" in caplog.text)
    good.add_done_callback(done.put)
    assert done.get_nowait() is good


def test_a_waiting_call_lets_other_threads_run(sender, receiver):
    got = []
    threads = [threading.Thread(target=lambda: got.append(receiver.recv().key)) for _ in range(4)]
    for thread in threads:
        thread.start()
    for key in "abcd":
        sender.send("receiver", {"x": ROWS}, key=key)
    for thread in threads:
        thread.join(PATIENT)
    assert sorted(got) == list("abcd")


def test_logs_go_to_logging(caplog, capfd):
    with Endpoint("100%s", config={"arena.max": "1MiB"}) as endpoint:
        endpoint.put({"x": bytes(2 * MIB)})
    eventually(lambda: "arena.max" in caplog.text)
    assert {(r.name, r.levelno) for r in caplog.records} == {("tensorferry", logging.WARNING)}
    assert capfd.readouterr().err == ""


def test_the_stub_names_what_the_module_has():
    def public(names):
        return {name for name in names if not name.startswith("_")}

    tree = ast.parse(Path(tensorferry.__file__).with_name("_core.pyi").read_text())
    stub = {node.name: node for node in tree.body if hasattr(node, "name")}
    assert public(stub) == public(dir(tensorferry._core))
    inherited = {
        "_View": {n.name for n in stub["_View"].body},
        "Mapping[str, Tensor]": dir(Mapping),
    }
    for name in public(stub):
        if isinstance(stub[name], ast.ClassDef):
            members = {node.name for node in stub[name].body if hasattr(node, "name")}
            members = members.union(*(inherited[ast.unparse(base)] for base in stub[name].bases))
            assert public(members) == public(dir(getattr(tensorferry._core, name))), name


@pytest.mark.parametrize("lanes", [("ring", "ring"), ("ring", "zeromq")])
def test_the_ring_lane_is_used_only_if_both_ask_for_it(lanes):
    with (
        tensorferry.Endpoint("a", config={"lane": lanes[0]}) as a,
        tensorferry.Endpoint("b", config={"lane": lanes[1]}) as b,
    ):
        meta = os.urandom(3 << 20)  # Many times the ring's size.
        for index in range(3):
            a.send("b", {"i": np.array(index)}, meta=meta)
        for index in range(3):
            message = b.recv(timeout=60)
            assert (message["i"].numpy(), message.meta) == (index, meta)
        with open("/proc/self/maps") as maps:
            assert maps.read().count("tensorferry-ring") == (4 if lanes[1] == "ring" else 0)
