"""Waits that must end, interrupts that must lose nothing, and what an exit tells the peers."""

import asyncio
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

import tensorferry
from helpers import MIB, PATIENT, eventually, run_script, slots_return


@pytest.fixture
def victim():
    """A process named "victim" that has sent one message of request "r" to "receiver"."""
    code = (
        "import sys, tensorferry; ep = tensorferry.Endpoint('victim');"
        "ep.send('receiver', {}, 'r').wait(); sys.stdin.read()"
    )
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE) as process:
        yield process
        process.kill()


@pytest.mark.parametrize("by", ["sender", "request"])
def test_every_waiting_task_hears_of_a_senders_death(receiver, victim, by):
    receiver.recv(timeout=PATIENT)

    async def main():
        filters = [
            {"sender": "victim", "request_id": str(i)}
            if by == "sender"
            else {"request_id": "r", "key": str(i)}
            for i in range(4)
        ]
        tasks = [asyncio.create_task(receiver.recv_async(**f, timeout=20)) for f in filters]
        await asyncio.sleep(0)
        victim.kill()
        return await asyncio.gather(*tasks, return_exceptions=True)

    assert [type(error) for error in asyncio.run(main())] == [tensorferry.PeerLost] * 4


def test_each_receiver_has_an_outcome(sender, receiver, victim):
    receiver.recv(timeout=PATIENT)
    assert sender.send(["victim", "receiver"], {}).outcomes() == [None, None]
    victim.kill()
    eventually(lambda: len(sender.peers()) == 1)
    lost, fine = sender.send(["victim", "receiver"], {}, key="second", timeout=10).outcomes()
    assert isinstance(lost, tensorferry.PeerLost)
    assert fine is None
    assert receiver.recv(key="second", timeout=0).key == "second"
    receiver.recv(timeout=0)


def test_waiting_gets_take_no_threads(sender, receiver):
    async def main():
        before = threading.active_count()
        gets = [asyncio.create_task(receiver.get_async("sender", key=str(i))) for i in range(1000)]
        await asyncio.sleep(0)
        threads = threading.active_count() - before
        for i in range(1000):
            sender.put({"x": np.int64(i)}, key=str(i))
        return threads, [int(message["x"].numpy()) for message in await asyncio.gather(*gets)]

    assert asyncio.run(main()) == (0, list(range(1000)))


def test_a_get_that_is_cancelled_with_its_answer_in_hand_can_be_made_again(sender, receiver):
    async def main():
        task = asyncio.create_task(receiver.get_async("sender", key="k"))
        await asyncio.sleep(0)
        sender.put({"x": np.arange(MIB)}, key="k")
        eventually(lambda: sender.stats()["tickets"] == 0)  # The loop does not run meanwhile.
        task.cancel()
        await asyncio.wait([task])
        assert task.cancelled()

    receiver.send("sender", {}).wait()
    sender.recv()
    asyncio.run(main())
    np.testing.assert_array_equal(receiver.get("sender", key="k")["x"], np.arange(MIB))
    slots_return(sender)


def test_the_meta_of_tickets_and_of_waiting_sends_is_bounded():
    meta = bytes(16 * MIB)
    with tensorferry.Endpoint(config={"heap.max": "70MiB"}) as endpoint:
        tickets = [endpoint.put({}, meta=meta) for _ in range(4)]
        with pytest.raises(tensorferry.Exhausted, match=r"heap\.max"):
            endpoint.put({}, meta=meta, timeout=0.01)
        assert 64 * MIB <= endpoint.stats()["ticket_descriptor_bytes"] < 65 * MIB
        for ticket in tickets:
            endpoint.drop(ticket)
        assert endpoint.stats()["ticket_descriptor_bytes"] == 0

        for _ in range(5):
            endpoint.send("absent", {}, "r", meta=meta, blocking=False)
        with pytest.raises(tensorferry.Timeout, match=r"heap\.max"):
            endpoint.send("absent", {}, "r", meta=meta, blocking=False, timeout=0.01)
        endpoint.cancel("r")


CTRL_C = """
    import signal, numpy as np, tensorferry
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    big = np.ones(1 << 30, np.uint8)
    config = {"checksum": True, "arena.max": "3GiB"}
    a, b = tensorferry.Endpoint("a", config=config), tensorferry.Endpoint("b", config=config)
    a.send("b", {"x": big}).wait()  # From here on the arena has room, so no call waits.

    def interrupt(call):
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.003)
            call()
            signal.pause()
        except KeyboardInterrupt:
            pass
    """


@pytest.mark.parametrize("source", ["big", "big[::2]"])
@pytest.mark.parametrize("call", ["a.send('b', x)", "a.put(x)"])
def test_ctrl_c_in_a_long_copy_undoes_the_call(tmp_path, call, source):
    code = f"""
    b.recv()
    while a.stats()["arena_live_slots"]:
        pass
    x = dict(x={source})
    interrupt(lambda: {call})
    a.send("b", dict(), key="next")
    assert b.recv().key == "next"
    assert a.stats()["tickets"] == a.stats()["arena_live_slots"] == 0
    """
    run_script(tmp_path, CTRL_C + code)


def test_ctrl_c_in_a_checksum_leaves_the_message_for_the_next_call(tmp_path):
    code = """
    a.send("b", dict(), key="next").wait()
    interrupt(b.recv)
    assert b.recv()["x"].shape == big.shape and b.recv().key == "next"
    ticket = a.put({"x": big})
    interrupt(lambda: b.get(ticket))
    assert b.get(ticket)["x"].shape == big.shape
    """
    run_script(tmp_path, CTRL_C + code)


@pytest.mark.parametrize("start", ["main()", "child.start(); child.join()"])
def test_a_program_that_ends_without_closing_reports_what_it_left_unread(tmp_path, sender, start):
    code = f"""
        import multiprocessing, threading, tensorferry

        def main():
            ep = tensorferry.Endpoint("leaver")
            threading.Thread(target=ep.recv, args=["never"], daemon=True).start()
            ep.recv(key="last")

        child = multiprocessing.get_context("fork").Process(target=main)
        {start}
        """
    unread, read = (sender.send("leaver", {}, key=k, blocking=False) for k in ("unread", "last"))
    assert run_script(tmp_path, code).stderr == ""
    eventually(lambda: not sender.peers())
    read.wait()
    with pytest.raises(tensorferry.PeerLost, match=r"without reading .*'unread'"):
        unread.wait()


@pytest.mark.parametrize("call", ["a.send('b', x)", "a.put(x)"])
def test_ctrl_c_does_not_wait_for_the_copy(tmp_path, call):
    """Each page of a new mapping faults when it is first read, so faults count what was copied."""
    code = f"""
    import mmap, resource, time

    def pages_read(call):
        while a.stats()["arena_live_slots"]:
            time.sleep(0.01)
        source = mmap.mmap(-1, big.nbytes, mmap.MAP_PRIVATE)
        source.madvise(mmap.MADV_NOHUGEPAGE)
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        call(dict(x=source))
        return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

    b.recv()
    whole = pages_read(lambda x: a.send("b", x))
    b.recv()
    interrupted = pages_read(lambda x: interrupt(lambda: {call}))
    assert interrupted < whole / 2, (interrupted, whole)
    """
    run_script(tmp_path, CTRL_C + code)


def test_waiting_gets_are_idle(sender, receiver):
    """A busy machine takes longer to start the gets, so this waits for one idle interval."""

    async def processor_seconds_while_asleep():
        start = time.process_time()
        await asyncio.sleep(2)
        return time.process_time() - start

    async def main():
        gets = [
            asyncio.create_task(receiver.get_async("sender", key=str(i), timeout=2 * PATIENT))
            for i in range(1000)
        ]
        await asyncio.sleep(0)
        deadline = time.monotonic() + PATIENT
        while (used := await processor_seconds_while_asleep()) >= 0.05:
            assert time.monotonic() < deadline, used
        for i in range(1000):
            sender.put({}, key=str(i))
        await asyncio.gather(*gets)

    asyncio.run(main())
