import array
import multiprocessing
import multiprocessing.connection
import os
import pickle
import signal
import threading

import numpy as np
import pytest

import tensorferry
from helpers import MIB, PATIENT, run_script, with_tmpfs


def start(method, target, *arguments, **options):
    ours, theirs = tensorferry.Pipe(**options)
    context = multiprocessing.get_context(method)
    child = context.Process(target=target, args=(theirs, *arguments), daemon=True)
    child.start()
    theirs.close()
    return ours, child


def echo(connection):
    while (value := connection.recv()) is not None:
        connection.send(value)


def send_and_exit(connection, value):
    connection.send(value)


def across(value, **options):
    """Between two threads."""
    reader, writer = tensorferry.Pipe(duplex=False)
    with reader, writer:
        thread = threading.Thread(target=writer.send, args=[value])
        thread.start()
        got = reader.recv(**options)
        thread.join()
    return got


@pytest.mark.parametrize("method", ["spawn", "fork", "forkserver"])
def test_results_of_every_size_cross_both_ways(method):
    across(np.ones(MIB))  # So that a fork inherits a process that has had an endpoint.
    ours, child = start(method, echo)
    for size in (0, 10, 5000, 60_000, 70_000, 5 * MIB):
        sent = {
            "c": np.arange(size),
            "f": np.ones((size, 2), order="F"),
            "b": bytes(size),
            "s": "é",
        }
        ours.send(sent)
        assert multiprocessing.connection.wait([ours], PATIENT) == [ours]
        got = ours.recv()
        np.testing.assert_equal(got, sent)
        assert got["c"].flags.writeable
        assert got["f"].flags.f_contiguous
    ours.send(None)
    with pytest.raises(EOFError):
        ours.recv()
    child.join()
    assert child.exitcode == 0


def test_an_awkward_array_is_equal_in_types_and_values():
    import awkward as ak

    rows = [
        {"name": "µ", "hits": [[1.5, None], []], "best": {"id": 1}},
        {"name": "", "hits": [], "best": None},
        None,
    ]
    sent = ak.Array(rows)[np.arange(60_000) % 3]
    ours, child = start("fork", send_and_exit, sent)
    got = ours.recv()
    child.join()
    assert len(pickle.dumps(sent)) > MIB, "it must be large enough to take the arena"
    assert got.type == sent.type
    assert got.to_list() == rows * 20_000


def test_torch_tensors_outlive_the_child(tmp_path):
    run_script(
        tmp_path,
        """
        import multiprocessing, torch, tensorferry
        torch.set_num_threads(1)
        sent = [torch.randn(1024, 1024).bfloat16().T, torch.tensor(2.0, requires_grad=True)]
        ours, theirs = tensorferry.Pipe()
        child = multiprocessing.get_context("fork").Process(target=theirs.send, args=[sent])
        child.start()
        got = ours.recv()
        child.join()
        assert all(map(torch.equal, got, sent)) and got[1].requires_grad and got[1].is_leaf
        shared = torch.zeros(4).share_memory_()
        theirs.send(shared)
        ours.recv().add_(1)
        assert shared.all()
        """,
    )


def test_results_belong_to_the_receiver_unless_it_asks_for_views():
    def is_in_a_segment(values):
        with open("/proc/self/maps") as maps:
            for line in maps:
                begin, end = (int(part, 16) for part in line.split()[0].split("-"))
                if begin <= values.ctypes.data < end:
                    return "/dev/shm" in line

    sent = np.arange(5 * MIB)
    owned, view = across(sent), across(sent, views=True)
    assert (is_in_a_segment(owned), is_in_a_segment(view)) == (False, True)
    view += 1
    np.testing.assert_array_equal(view, owned + 1)
    assert across(np.frombuffer(bytes(MIB))).flags.writeable
    assert across(np.arange(1000), views=True).flags.writeable


def test_the_calls_for_bytes():
    reader, writer = tensorferry.Pipe(duplex=False)
    assert (reader.readable, reader.writable, reader.poll()) == (True, False, False)
    for value in (1, np.ones(MIB)):
        with pytest.raises(OSError, match="read-only"):
            reader.send(value)
    writer.send_bytes(array.array("h", [1, 2, 3]), 2, 2)
    writer.send_bytes(b"")
    writer.send_bytes(pickle.dumps("object"))
    writer.send(np.arange(1000))
    assert [reader.recv_bytes(), reader.recv_bytes(), reader.recv()] == [b"\2\0", b"", "object"]
    np.testing.assert_array_equal(pickle.loads(reader.recv_bytes()), np.arange(1000))
    room = bytearray(4)
    writer.send_bytes(b"abc")
    assert (reader.recv_bytes_into(room, 1), room) == (3, b"\0abc")
    writer.send_bytes(b"abcde")
    with pytest.raises(multiprocessing.BufferTooShort):
        reader.recv_bytes_into(room)
    reader.close()
    for value in (1, np.ones(MIB)):
        with pytest.raises(BrokenPipeError):
            writer.send(value)


def test_a_sender_learns_that_its_reader_has_died():
    def die_unread(connection):
        connection.poll(None)
        os.kill(os.getpid(), signal.SIGKILL)

    ours, _ = start("fork", die_unread)
    with pytest.raises(BrokenPipeError):
        ours.send(np.ones(MIB))


def test_an_interrupted_send_has_sent_nothing():
    def interrupt(*_):
        raise KeyboardInterrupt

    def strike():
        reader.poll(PATIENT)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    reader, writer = tensorferry.Pipe(duplex=False)
    previous = signal.signal(signal.SIGUSR1, interrupt)
    threading.Thread(target=strike).start()
    with pytest.raises(KeyboardInterrupt):
        writer.send(np.zeros(MIB))
    signal.signal(signal.SIGUSR1, previous)
    threading.Thread(target=writer.send, args=[np.ones(MIB)]).start()
    assert reader.recv().all()


def test_an_interrupted_receive_loses_nothing():
    def interrupt(*_):
        raise KeyboardInterrupt

    ours, child = start("fork", send_and_exit, np.ones(MIB))
    assert ours.poll(PATIENT)
    os.kill(child.pid, signal.SIGSTOP)
    os.waitpid(child.pid, os.WUNTRACED)
    previous = signal.signal(signal.SIGALRM, interrupt)
    signal.setitimer(signal.ITIMER_REAL, 0.3)
    with pytest.raises(KeyboardInterrupt):
        ours.recv()
    signal.signal(signal.SIGALRM, previous)
    os.kill(child.pid, signal.SIGCONT)
    assert ours.poll()
    assert ours.recv().all()


def test_a_receive_interrupted_with_the_block_in_hand_gets_it_again(monkeypatch):
    fetch = tensorferry.Connection._fetch

    def fetch_and_raise(self, ticket):
        monkeypatch.setattr(tensorferry.Connection, "_fetch", fetch)
        fetch(self, ticket)
        raise KeyboardInterrupt

    ours, _ = start("fork", send_and_exit, np.ones(MIB))
    monkeypatch.setattr(tensorferry.Connection, "_fetch", fetch_and_raise)
    with pytest.raises(KeyboardInterrupt):
        ours.recv()
    assert ours.recv().all()


def test_300_megabytes_cross_a_small_shm_dir(tmp_path, node):
    code = """
        import multiprocessing, os, numpy as np, tensorferry
        disk = os.statvfs(os.environ["TENSORFERRY_SHM_DIR"])
        assert disk.f_blocks * disk.f_frsize == 64 << 20
        ours, theirs = tensorferry.Pipe()
        make = lambda: np.arange(300_000_000 // 8)
        multiprocessing.get_context("fork").Process(target=lambda: theirs.send(make())).start()
        assert np.array_equal(ours.recv(), make())
        """
    run_script(tmp_path, code, prefix=with_tmpfs(node, "64m"))


def test_a_child_killed_at_any_point_is_eof_and_leaves_nothing(tmp_path, node):
    code = """
        import multiprocessing, os, random, signal, threading, time, numpy as np, tensorferry

        def used():
            disk = os.statvfs(os.environ["TENSORFERRY_SHM_DIR"])
            return disk.f_blocks - disk.f_bfree

        def until(condition):
            while not condition():
                time.sleep(0.001)

        def stream(connection):
            if delay == "uncommitted":  # It dies once we have fetched the block.
                offer = connection._offer
                connection._offer = lambda *parts: offer(*parts) and os.kill(os.getpid(), 9)
            while True:
                connection.send(expected)

        expected = np.arange(4 << 20)
        for delay in [None, "stopped", "uncommitted", *np.linspace(0, 0.1, 12)]:
            ours, theirs = tensorferry.Pipe()
            child = multiprocessing.get_context("fork").Process(target=stream, args=[theirs])
            child.start()
            theirs.close()
            until(used)
            if delay is None:  # With its ticket sent.
                ours.poll(None)
                child.kill()
                child.join()
            elif delay == "stopped":  # While we ask for the block.
                ours.poll(None)
                os.kill(child.pid, signal.SIGSTOP)
                threading.Timer(0.3, child.kill).start()
            elif delay != "uncommitted":
                threading.Timer(delay, child.kill).start()
            try:
                while True:
                    assert np.array_equal(ours.recv(), expected)
            except EOFError:
                child.join()
            until(lambda: not used())
        """
    run_script(tmp_path, code, prefix=with_tmpfs(node, "256m"), timeout=PATIENT)


def test_a_pipe_sends_the_value_that_a_weight_had_at_the_send():
    import torch

    weight = torch.nn.Linear(2, 2).weight
    reader, writer = tensorferry.Pipe(duplex=False)
    with reader, writer:
        for number in range(3):
            weight.detach().fill_(number)
            writer.send(weight)
        assert [reader.recv()[0, 0].item() for _ in range(3)] == [0, 1, 2]
