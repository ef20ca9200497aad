"""Signals, exit, fork and imports: each in an interpreter of its own."""

import json
import sys

import numpy as np
import pytest

import tensorferry
from helpers import MIB, PATIENT, run, run_script


def test_ctrl_c_ends_every_wait_and_leaves_the_endpoint_working(tmp_path):
    run_script(
        tmp_path,
        """
        import os, signal, threading, tensorferry
        signal.signal(signal.SIGINT, signal.default_int_handler)
        config = {"arena.max": "4MiB", "on_full": "wait", "send_timeout": "1h"}
        ep = tensorferry.Endpoint("ep", config=config)
        block = {"x": bytes(3 << 20)}
        ticket = ep.put(block)
        stuck = ep.send("nobody", {}, blocking=False)

        def interrupt(call):
            threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGINT]).start()
            try:
                call()
            except KeyboardInterrupt:
                return
            raise AssertionError("it was not interrupted")

        interrupt(ep.recv)
        interrupt(lambda: ep.send("absent", {}))
        interrupt(lambda: ep.send("ep", block))
        interrupt(lambda: ep.put(block))
        interrupt(lambda: ep.empty(3 << 20, "uint8"))
        interrupt(lambda: ep.get("ep", key="never"))
        interrupt(stuck.wait)
        interrupt(stuck.wait_staged)
        interrupt(ep.flush)
        ep.drop(ticket)
        ep.send("ep", block, key="only")
        assert ep.recv().key == "only" and ep.try_recv() is None
        interrupt(ep.close)
        tensorferry.Endpoint("ep").close()
        """,
        timeout=PATIENT,
    )


@pytest.mark.parametrize("beside_another_waiter", [False, True])
def test_a_message_just_after_ctrl_c_is_not_lost(tmp_path, beside_another_waiter):
    run_script(
        tmp_path,
        f"""
        import signal, threading, time, tensorferry
        signal.signal(signal.SIGINT, signal.default_int_handler)
        ep = tensorferry.Endpoint("ep")
        if {beside_another_waiter}:
            threading.Thread(target=ep.recv, args=["never"], daemon=True).start()

        def strike():
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            time.sleep(0.01)
            ep.send("ep", dict())

        for _ in range(5):
            try:
                threading.Timer(0.11, strike).start()
                ep.recv()
            except KeyboardInterrupt:
                ep.recv(timeout=10)
        """,
    )


def test_a_signal_handler_may_close_the_endpoint(tmp_path):
    run_script(
        tmp_path,
        """
        import signal, tensorferry
        for wait in (lambda: ep.recv(), lambda: ep.empty(3 << 20, "uint8")):
            ep = tensorferry.Endpoint(config={"arena.max": "4MiB", "on_full": "wait"})
            held = ep.empty(3 << 20, "uint8")
            signal.signal(signal.SIGALRM, lambda *_: ep.close())
            signal.setitimer(signal.ITIMER_REAL, 0.1)
            try:
                wait()
            except tensorferry.Closed:
                continue
            raise AssertionError("it was not closed")
        """,
        timeout=PATIENT,
    )


def test_exit_is_clean_with_everything_alive_and_delivers_what_was_sent(tmp_path, receiver):
    code = """
        import threading, numpy as np, tensorferry
        ep = tensorferry.Endpoint()
        ep.send(ep.name, {"x": np.arange(1 << 20)})
        tensor = ep.recv()["x"]
        alive = [tensor.numpy(), np.from_dlpack(tensor), tensor.__dlpack__(), ep.empty(9, "int8")]
        alive += [alive, tensorferry.pin(np.ones(9)), tensorferry.Endpoint()]

        def spin():
            while True:
                ep.try_recv(timeout=0.0001)

        def copy():
            while True:
                tensor.numpy(copy=True)

        for target in (ep.recv, spin, copy):
            threading.Thread(target=target, daemon=True).start()
        ep.send("receiver", {"x": np.arange(1 << 20)}, blocking=False).add_done_callback(id)
        """
    for _ in range(10):
        assert run_script(tmp_path, code).stderr == ""
        np.testing.assert_array_equal(receiver.try_recv()["x"], np.arange(MIB))


def test_a_failure_at_exit_is_logged(tmp_path):
    code = """
        import tensorferry
        ep = tensorferry.Endpoint()
        ep.send("nobody", {}, blocking=False, timeout=0.1)
        """
    assert "'nobody'" in run_script(tmp_path, code).stderr


def test_a_forked_child_makes_its_own_endpoint_and_flushes_at_its_end(tmp_path):
    run_script(
        tmp_path,
        """
        import multiprocessing, numpy as np, tensorferry
        parent = tensorferry.Endpoint("parent")

        def child():
            global own
            try:
                parent.try_recv()
            except tensorferry.Closed:
                own = tensorferry.Endpoint()
                own.send("parent", {"x": np.arange(1 << 22)}, blocking=False)

        process = multiprocessing.get_context("fork").Process(target=child)
        process.start()
        process.join()
        assert (parent.try_recv()["x"].numpy() == np.arange(1 << 22)).all()
        """,
    )


@pytest.mark.parametrize("first", [True, False])
def test_it_imports_beside_the_libraries_that_it_shares(tmp_path, first):
    imports = ["tensorferry", "torch, grpc, zmq, google.protobuf.descriptor_pb2"]
    run_script(
        tmp_path,
        f"""
        import {", ".join(imports if first else reversed(imports))}
        with tensorferry.Endpoint() as ep, zmq.Context() as context, context.socket(zmq.PAIR):
            ep.send(ep.name, {{"x": torch.arange(3)}})
            assert ep.recv()["x"].torch().tolist() == [0, 1, 2]
        """,
    )


def test_it_needs_only_numpy(tmp_path):
    run_script(
        tmp_path,
        """
        import sys
        sys.modules.update(torch=None, ml_dtypes=None)
        import tensorferry
        with tensorferry.Endpoint() as ep:
            tensors, meta = tensorferry.pack({"a": b"1"})
            assert tensorferry.unpack(ep.get(ep.put(tensors, meta=meta))) == {"a": b"1"}
            try:
                ep.empty(1, "bfloat16").numpy()
            except tensorferry.InvalidArgument as error:
                assert "ml_dtypes" in str(error)
            else:
                raise AssertionError("NumPy has no bfloat16 of its own")
        """,
    )
    assert "grpc" not in run("ldd", tensorferry._core.__file__).stdout


def test_the_command_and_the_benchmark_run():
    assert tensorferry.__version__ in run(sys.executable, "-m", "tensorferry", "--version").stdout
    options = ["--json", "--rounds", "1", "--megabytes", "2"]
    report = json.loads(run(sys.executable, "-m", "tensorferry.bench", *options).stdout)
    assert set(report["overhead"]) == {"numpy", "torch"}
    assert report["pipes"]["multiprocessing.Pipe"]["speed"] == 1
    assert set(report["waiters"]) == {"threads", "tasks"}
