import asyncio
import collections
import os
import random

import numpy as np
import pytest

import tensorferry
from helpers import MIB, PATIENT, eventually


def run(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, PATIENT))


def test_each_waiter_gets_its_own_request(sender, receiver):
    async def main():
        waiters = [asyncio.create_task(receiver.recv_async(str(i))) for i in range(100)]
        await asyncio.sleep(0)
        for i in reversed(range(100)):
            await sender.send("receiver", {"x": np.array(i)}, str(i), blocking=False)
        return [int(message["x"].numpy()) for message in await asyncio.gather(*waiters)]

    assert run(main()) == list(range(100))


def test_cancelling_a_receive_loses_nothing(sender, receiver):
    count = 1000
    chance = random.Random(1)

    async def main():
        keys, cancels = [], 0
        for serial in range(count):
            task = asyncio.create_task(receiver.recv_async())
            await asyncio.sleep(0)
            sender.send("receiver", {}, key=str(serial))
            for _ in range(chance.randrange(12)):
                await asyncio.sleep(0)
            task.cancel()
            try:
                keys.append((await task).key)
            except asyncio.CancelledError:
                cancels += 1
                keys.append((await receiver.recv_async()).key)
        return keys, cancels

    keys, cancels = run(main())
    assert keys == [str(serial) for serial in range(count)]
    assert cancels > 0


def test_a_receive_sleeps_while_only_other_messages_wait(sender, receiver, monkeypatch):
    sender.send("receiver", {}, "other").wait()
    looks = []
    wait = asyncio.Event.wait
    monkeypatch.setattr(asyncio.Event, "wait", lambda event: looks.append(1) or wait(event))
    with pytest.raises(tensorferry.Timeout, match=r"'wanted'.*300 ?ms.*'other'"):
        run(receiver.recv_async("wanted", timeout=0.3))
    assert 0 < len(looks) < 10


@pytest.mark.parametrize(
    ("event", "error"),
    [
        (lambda sender, _: sender.cancel("r"), tensorferry.Cancelled),
        (lambda _, receiver: receiver.cancel("r"), tensorferry.Cancelled),
        (lambda sender, _: sender.close(), tensorferry.PeerLost),
        (lambda _, receiver: receiver.close(), tensorferry.Closed),
    ],
)
def test_a_receive_is_woken_by_what_ends_it(sender, receiver, event, error):
    async def main():
        sender.send("receiver", {}, "r")
        peer = (await receiver.recv_async()).sender
        waiter = asyncio.create_task(receiver.recv_async("r", sender=peer))
        await asyncio.sleep(0)
        event(sender, receiver)
        await waiter

    with pytest.raises(error):
        run(main())


def test_receives_that_time_out_leave_no_descriptor(receiver):
    async def main():
        for _ in range(3):
            with pytest.raises(tensorferry.Timeout):
                await receiver.recv_async(timeout=0.001)

    run(main())
    before = len(os.listdir("/proc/self/fd"))
    for _ in range(20):
        run(main())
    assert len(os.listdir("/proc/self/fd")) <= before


def test_awaiting_a_delivery_raises_its_failure(sender):
    async def main():
        await sender.send("nobody", {}, blocking=False, timeout=0.05)

    with pytest.raises(tensorferry.Timeout, match="nobody"):
        run(main())


def test_a_failure_behind_a_cancelled_await_is_logged(sender, caplog):
    async def main():
        task = asyncio.ensure_future(sender.send("nobody", {}, blocking=False, timeout=1))
        await asyncio.sleep(0)
        task.cancel()

    run(main())
    eventually(lambda: "nobody has seen" in caplog.text)


def test_get_async(sender, receiver):
    async def main():
        abandoned = asyncio.create_task(receiver.get_async("sender", key="k", timeout=3600))
        await asyncio.sleep(0.1)
        abandoned.cancel()
        await asyncio.wait([abandoned])
        receiver.send("sender", {}).wait()
        sender.recv()

        early = asyncio.create_task(receiver.get_async("sender", key="k"))
        ticket = sender.put({"x": np.arange(MIB)}, key="k")
        np.testing.assert_array_equal((await early)["x"], np.arange(MIB))
        with pytest.raises(tensorferry.Expired):
            await receiver.get_async(ticket)

    run(main())


def test_a_task_is_woken_only_by_what_it_waits_for(sender, receiver, monkeypatch):
    pauses = collections.Counter()
    wait = asyncio.Event.wait

    async def counted(event):
        pauses[asyncio.current_task().get_name()] += 1
        return await wait(event)

    monkeypatch.setattr(asyncio.Event, "wait", counted)
    sender.send("receiver", {})
    receiver.recv()

    async def main():
        calls = {
            "request": receiver.recv_async("idle"),
            "key": receiver.recv_async(key="idle"),
            "get": receiver.get_async("sender", key="idle"),
        }
        idle = [asyncio.create_task(call, name=name) for name, call in calls.items()]
        for _ in range(200):
            busy = asyncio.create_task(receiver.recv_async("busy"), name="busy")
            await asyncio.sleep(0)
            sender.send("receiver", {}, "busy")
            await busy
        sender.send("receiver", {}, "idle")
        sender.send("receiver", {}, key="idle")
        sender.put({}, key="idle")
        await asyncio.gather(*idle)

    run(main())
    assert pauses.pop("busy") == 200
    assert len(pauses) == 3
    assert max(pauses.values()) < 10
