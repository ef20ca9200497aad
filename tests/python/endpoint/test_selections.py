"""Gets of part of a ticket, and into the caller's memory."""

import asyncio
import threading

import numpy as np
import pytest
import torch

import tensorferry
from helpers import MIB, slots_return
from tensorferry import InvalidArgument, Pages

VALUES = np.arange(6 * 7 * 8 * 9, dtype=np.int16).reshape(6, 7, 8, 9)


def test_any_slices_give_what_numpy_gives(sender, receiver):
    ticket, random = sender.put({"x": VALUES}, readers=None), np.random.default_rng(1)
    for _ in range(200):
        bounds = [sorted(random.integers(extent + 1, size=2)) for extent in VALUES.shape]
        slices = tuple(slice(*pair) for pair in bounds[: random.integers(5)])
        np.testing.assert_array_equal(receiver.get(ticket, {"x": slices})["x"], VALUES[slices])


@pytest.mark.parametrize("wrong", [np.s_[:, 1], np.s_[..., 1:], np.s_[:, ::2], np.s_[:, -1:], [1]])
def test_other_indices_are_refused_by_name(sender, receiver, wrong):
    with pytest.raises(InvalidArgument, match="'x'"):
        receiver.get(sender.put({"x": VALUES}), {"x": wrong})


def test_targets_are_filled_and_the_rest_is_returned(sender, receiver):
    sender.put({"x": VALUES, "w": torch.ones(3), "rest": np.arange(3)}, key="k", meta=b"m")
    cache, weight = np.zeros((9, 7, 2, 9), np.int16), torch.nn.Parameter(torch.zeros(3))
    select = {"x": np.s_[4:, :, 2:4], "w": None, "rest": None}
    message = receiver.get("sender", select, "k", into={"x": Pages(cache, [8, 1]), "w": weight})
    np.testing.assert_array_equal(cache[[8, 1]], VALUES[4:, :, 2:4])
    assert not cache[2:8].any()
    assert weight.sum() == 3
    assert (list(message), message.meta) == (["rest"], b"m")


def test_a_ticket_outlives_a_target_that_does_not_fit(sender, receiver):
    ticket, target = sender.put({"x": VALUES}), np.zeros_like(VALUES)
    for wrong in ({"x": target[1:]}, {"y": target}, {"x": np.broadcast_to(target, target.shape)}):
        with pytest.raises(InvalidArgument):
            receiver.get(ticket, into=wrong)
    asyncio.run(receiver.get_async(ticket, into={"x": target}))
    np.testing.assert_array_equal(target, VALUES)
    slots_return(sender)


def test_try_get_writes_nothing_until_the_put(sender, receiver):
    target = np.zeros_like(VALUES)
    receiver.get(sender.put({}))
    assert receiver.try_get("sender", "k", into={"x": target}) is None
    sender.put({"x": VALUES}, key="k")
    assert receiver.try_get("sender", "k", into={"x": target})
    np.testing.assert_array_equal(target, VALUES)


def test_a_cancelled_get_has_stopped_writing_and_can_be_tried_again(sender, receiver):
    values, target = np.ones(8 * MIB, np.uint8), np.zeros(8 * MIB, np.uint8)
    ticket, started, opened = sender.put({"x": values}), threading.Event(), threading.Event()

    async def cancel_while_it_lands():
        loop = asyncio.get_running_loop()
        run = loop.run_in_executor
        loop.run_in_executor = lambda pool, land, *arguments: run(
            pool, lambda: (started.set(), opened.wait(), land(*arguments))[2]
        )
        get = asyncio.create_task(receiver.get_async(ticket, into={"x": target}))
        await run(None, started.wait)
        get.cancel()
        assert not (await asyncio.wait([get], timeout=0.1))[0]
        opened.set()
        with pytest.raises(asyncio.CancelledError):
            await get

    asyncio.run(cancel_while_it_lands())
    target[:] = 0
    receiver.get(ticket, into={"x": target})
    assert target.all()


def test_pages_keep_the_indices_that_they_were_given(carry):
    indices = np.array([3, 1])
    pages = tensorferry.Pages(VALUES, indices)
    indices[:] = 0
    np.testing.assert_array_equal(carry(pages), VALUES[[3, 1]])


def test_an_interrupt_while_a_get_lands_waits_for_it_and_loses_nothing(sender, receiver):
    values, target = np.ones(64 * MIB, np.uint8), np.zeros(64 * MIB, np.uint8)
    ticket = sender.put({"x": values})

    async def interrupt_once_it_lands():
        loop = asyncio.get_running_loop()
        run = loop.run_in_executor

        def start_and_interrupt(*arguments):
            run(*arguments)
            while not target[0]:
                pass
            raise KeyboardInterrupt

        loop.run_in_executor = start_and_interrupt
        with pytest.raises(KeyboardInterrupt):
            await receiver.get_async(ticket, into={"x": target})
        assert target.all()

    asyncio.run(interrupt_once_it_lands())
    assert receiver.get(ticket)["x"].numpy().all()


def test_a_target_that_does_not_fit_takes_no_readers_place(sender, receiver):
    ticket = sender.put({"x": VALUES}, key="k")
    with pytest.raises(tensorferry.InvalidArgument, match="its target is"):
        receiver.get("sender", key="k", into={"x": np.zeros(1)})
    sender.drop(ticket)
    sender.put({"x": VALUES + 1}, key="k")
    np.testing.assert_array_equal(receiver.get("sender", key="k")["x"].numpy(), VALUES + 1)


def test_an_arena_that_is_full_of_tickets_still_serves_their_slices(receiver):
    values = np.arange(MIB, dtype=np.int32).reshape(-1, 8, 128)
    with tensorferry.Endpoint(config={"on_full": "wait", "arena.max": "4MiB"}) as owner:
        message = receiver.get(owner.put({"x": values}), {"x": np.s_[:, 2:4]})
        np.testing.assert_array_equal(message["x"].numpy(), values[:, 2:4])
