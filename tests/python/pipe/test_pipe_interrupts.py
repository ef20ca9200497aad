"""Ctrl-C in a Pipe's calls is prompt, and loses nothing."""

import contextlib
import fcntl
import itertools
import multiprocessing
import multiprocessing.connection
import os
import signal
import struct
import sys
import termios
import threading

import numpy as np
import pytest

import tensorferry
from helpers import MIB, PATIENT, eventually, run_script

SIZES = {"in the stream": 100, "out of band": 200_000, "in the arena": MIB}


@contextlib.contextmanager
def interrupt_when(is_due):
    """Raises KeyboardInterrupt where a signal handler can: as a function starts or C returns."""

    def profile(frame, event, _):
        if event in ("call", "c_return") and is_ours(frame) and is_due():
            raise KeyboardInterrupt

    sys.setprofile(profile)
    try:
        yield
    finally:
        sys.setprofile(None)


def is_ours(frame):
    module = frame.f_globals.get("__name__", "")
    return module.startswith(("tensorferry._p", "tensorferry._frames", "multiprocessing.conn"))


def at_step(step):
    steps = itertools.count()
    return interrupt_when(lambda: next(steps) == step)


@contextlib.contextmanager
def in_child(work):
    """Gives the other end of the child's pipe."""
    ours, theirs = tensorferry.Pipe()
    child = multiprocessing.get_context("fork").Process(target=work, args=[theirs], daemon=True)
    child.start()
    theirs.close()
    try:
        yield ours
    finally:
        child.kill()
        child.join()
        ours.close()


def is_readable(connection):
    return bool(multiprocessing.connection.wait([connection], PATIENT))


@pytest.mark.parametrize("size", SIZES.values(), ids=SIZES)
@pytest.mark.parametrize("as_bytes", [False, True])
def test_a_receive_that_is_interrupted_at_any_step_loses_nothing(size, as_bytes):
    def count(connection):
        for number in itertools.count():
            array = np.full(size // 4, number, np.int32)
            (connection.send_bytes if as_bytes else connection.send)(array)

    with in_child(count) as ours:
        receive = ours.recv_bytes if as_bytes else ours.recv
        for step in itertools.count():
            try:
                with at_step(step):
                    got, was_interrupted = receive(), False
            except KeyboardInterrupt:
                assert ours.poll(PATIENT)
                got, was_interrupted = receive(), True
            assert bytes(got) == np.full(size // 4, step, np.int32).tobytes()
            if not was_interrupted:
                break
    assert step > 10


@pytest.mark.parametrize("size", SIZES.values(), ids=SIZES)
def test_a_send_that_is_interrupted_at_any_step_has_sent_nothing(size):
    def check(connection):
        while True:
            seen = []
            while (value := connection.recv()) is not None:
                seen.append(np.array_equal(value, np.arange(size // 8)))
            connection.send(seen)

    with in_child(check) as ours:
        for step in itertools.count():
            try:
                with at_step(step):
                    ours.send(np.arange(size // 8))
            except KeyboardInterrupt:
                ours.send(None)
                assert ours.recv() == []
            else:
                ours.send(None)
                assert ours.recv() == [True]
                break
    assert step > 10


def unread_bytes(connection):
    return struct.unpack("i", fcntl.ioctl(connection.fileno(), termios.FIONREAD, bytes(4)))[0]


@contextlib.contextmanager
def ctrl_c_once(condition):
    def strike():
        eventually(condition)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    previous = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):  # noqa: PT012
            threading.Thread(target=strike).start()
            yield
    finally:
        signal.signal(signal.SIGUSR1, previous)


@pytest.mark.parametrize("size", [400_000, MIB])
def test_a_send_that_is_interrupted_while_it_waits_has_sent_nothing(size):
    reader, writer = tensorferry.Pipe(duplex=False)
    with ctrl_c_once(lambda: unread_bytes(reader) > 0):
        writer.send(bytes(size))

    def send_and_close():
        with writer:
            writer.send("next")

    sending = threading.Thread(target=send_and_close)
    sending.start()
    if size == MIB:
        sending.join()  # What follows a withdrawn block arrives even once the sender has closed.
    with reader:
        assert reader.recv() == "next"
        with pytest.raises(EOFError):
            reader.recv()


def resident_bytes():
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) << 10 for line in status if line.startswith("RssAnon"))


@pytest.mark.parametrize("call", ["recv", "recv_bytes"])
def test_a_long_copy_ends_early_and_its_message_is_still_there(call):
    size = 128 * MIB

    def send(connection):
        getattr(connection, call.replace("recv", "send"))(np.ones(size, np.uint8))

    def is_copying():
        copied.append(resident_bytes() - before)
        return copied[-1] > size // 8

    cores = os.sched_getaffinity(0)
    with in_child(send) as ours:
        assert is_readable(ours)
        os.sched_setaffinity(0, [min(cores)])  # With no helper, this thread makes the whole copy.
        before, copied = resident_bytes(), []
        try:
            with pytest.raises(KeyboardInterrupt), interrupt_when(is_copying):
                getattr(ours, call)()
        finally:
            os.sched_setaffinity(0, cores)
        assert copied[-1] < size // 2
        assert is_readable(ours)
        got = np.frombuffer(getattr(ours, call)(), np.uint8)
    assert (len(got), got.all()) == (size, True)


def test_what_cannot_be_unpickled_does_not_block_what_follows():
    reader, writer = tensorferry.Pipe(duplex=False)
    writer.send_bytes(b"cno_such_module\nname\n.")
    writer.send("next")
    with pytest.raises(ModuleNotFoundError):
        reader.recv()
    assert reader.recv() == "next"


@pytest.mark.skipif(sys.version_info < (3, 11), reason="Python 3.10 raises as any call returns")
@pytest.mark.parametrize("size", SIZES.values(), ids=SIZES)
def test_exactly_the_sends_that_a_signal_did_not_interrupt_arrive(tmp_path, size):
    code = f"""
        import multiprocessing, random, signal, time, numpy as np, tensorferry
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        ours, theirs = tensorferry.Pipe()

        def collect():
            theirs.send([number for number, _ in iter(theirs.recv, None)])

        multiprocessing.get_context("fork").Process(target=collect, daemon=True).start()
        array = np.zeros({size}, np.uint8)
        ours.send((0, array))
        sent, delay, interrupted = [0], 0.001, 0
        for number in range(1, 500):
            has_returned = False
            try:
                signal.setitimer(signal.ITIMER_REAL, delay * random.uniform(0.5, 1.5))
                ours.send((number, array))
                has_returned = True
                signal.setitimer(signal.ITIMER_REAL, 0)
                time.sleep(0)  # A signal that is pending raises here at the latest.
            except KeyboardInterrupt:
                pass
            sent += [number] * has_returned
            interrupted += not has_returned
            delay *= 0.9 if has_returned else 1.1  # This keeps the signal near the end of the send.
        ours.send(None)
        assert ours.recv() == sent
        assert interrupted > 0
        """
    run_script(tmp_path, code)
