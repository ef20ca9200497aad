"""Nothing waits for whoever reads the log."""

import contextlib
import os
import pty
import socket
import subprocess

import pytest

from helpers import PATIENT
from scripts import Script
from services import PROGRAM
from tensorferry import Endpoint


def fill(descriptor):
    os.set_blocking(descriptor, False)
    with contextlib.suppress(BlockingIOError):
        while True:
            os.write(descriptor, b"\n")
    os.set_blocking(descriptor, True)


@pytest.fixture(params=["pipe", "socket", "terminal"])
def full(request):
    """The reading and the writing end of something that takes no more."""
    ends = {
        "pipe": os.pipe,
        "socket": lambda: [end.detach() for end in socket.socketpair()],
        "terminal": pty.openpty,
    }[request.param]()
    fill(ends[1])
    with open(ends[0], "rb", buffering=0) as reader, open(ends[1], "wb") as writer:
        yield reader, writer


def read_to_end(reader):
    text = b""
    with contextlib.suppress(OSError):  # This is how a terminal ends.
        while part := reader.read(65536):
            text += part
    return text.decode()


def test_the_program_receives_and_its_lines_come_out_before_it_exits(full, tmp_path):
    reader, writer = full
    command = [*PROGRAM, "recv", "sink", "--out", tmp_path, "--count=2"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=writer) as sink:
        try:
            writer.close()
            with Endpoint("source") as source:
                source.send("sink", {"x": b"1"}, timeout=PATIENT).wait(PATIENT)
                source.send("sink", {"x": b"2"})
                assert "'sink' reaches 'source'" in read_to_end(reader)
            assert sink.wait(PATIENT) == 0
        finally:
            sink.kill()


def test_callbacks_run_and_dropped_lines_are_counted_while_a_handler_is_blocked():
    code = f"""
        import logging, queue, threading
        released = threading.Event()
        class Blocked(logging.Handler):
            def emit(self, record):
                released.wait()
                if "reaches" in record.getMessage():
                    print("logged")
        logging.basicConfig(level=logging.INFO, handlers=[Blocked()])

        done = queue.Queue()
        def fail(delivery):
            done.put(None)
            raise ValueError

        sender = tensorferry.Endpoint("sender")
        sends = [sender.send("receiver", {{}}, blocking=False) for _ in range(4200)]
        for send in sends:
            send.add_done_callback(fail)
        receiver = tensorferry.Endpoint("receiver")
        try:
            for _ in sends:
                done.get(timeout={PATIENT})
            print(sender.stats()["dropped_log_lines_total"])
        finally:
            released.set()
    """
    with Script(code) as script:
        assert 100 <= float(script.read()) <= 110
        assert script.read() == "logged"
        assert script.wait(PATIENT) == 0
