"""A forked child reads the views that it inherits, as they were at the fork."""

import multiprocessing

import numpy as np
import pytest
import torch

import tensorferry
from helpers import MIB, PATIENT, slots_return

FORK = multiprocessing.get_context("fork")
SIZES = [100, 20_001, 2 * MIB + 300]


def pattern(size, seed):
    return np.random.default_rng(seed).integers(0, 256, size, np.uint8)


class Child:
    """Forks now, and calls `body` when told."""

    def __init__(self, body):
        self._go = FORK.Event()
        self._process = FORK.Process(target=lambda: self._go.wait(PATIENT) and body(), daemon=True)
        self._process.start()

    def succeeds(self):
        self._go.set()
        self._process.join(PATIENT)
        return self._process.exitcode == 0


def expect(views, wanted):
    for view, values in zip(views, wanted, strict=True):
        assert np.array_equal(view, values)


@pytest.mark.parametrize("path", ["shm", "file", "inline"])
def test_a_child_keeps_its_bytes_when_the_slots_are_reused(receiver, path):
    with tensorferry.Endpoint(config={"paths": [path]}) as sender:

        def fetch(seed):
            tickets = [
                sender.put({"x": pattern(size, seed)}, readers=readers)
                for size in SIZES
                for readers in (1, 2)
            ]
            tensors = [receiver.get(ticket, timeout=PATIENT)["x"] for ticket in tickets]
            for ticket in tickets:
                sender.drop(ticket)
            return tensors + [tensor.numpy() for tensor in tensors]

        held = fetch(1)
        child = Child(lambda: expect(held, [pattern(len(one), 1) for one in held]))
        held.clear()
        slots_return(sender)
        slots_return(receiver)
        held += fetch(2)
        assert child.succeeds()
        assert receiver.stats()["fork_copy_bytes"] == 0


@pytest.mark.parametrize("size", SIZES)
def test_writes_after_a_fork_stay_on_their_side(sender, carry, size):
    views = [carry(pattern(size, 1)).numpy(), sender.empty(size, "uint8").numpy()]

    def check_and_write(seed):
        expect(views, [pattern(size, seed)] * 2)
        for view in views:
            view[:] = 0

    children = []
    for seed in (1, 2, 3):
        for view in views:
            view[:] = pattern(size, seed)
        children.append(Child(lambda seed=seed: check_and_write(seed)))
    assert all(child.succeeds() for child in children)
    expect(views, [pattern(size, 3)] * 2)


def test_a_data_loaders_workers_share_one_copy(receiver, carry):
    rows = torch.arange(MIB, dtype=torch.int32).view(16, -1)
    dataset = torch.utils.data.TensorDataset(carry(rows).torch())
    loader = torch.utils.data.DataLoader(dataset, 4, num_workers=2, multiprocessing_context=FORK)
    assert torch.equal(torch.cat([batch for (batch,) in loader]), rows)
    assert receiver.stats()["fork_copy_bytes"] == 4 * MIB


def test_only_the_selected_rows_of_a_ticket_are_copied(sender, receiver):
    whole = pattern(8 * MIB, 1).reshape(8, MIB)
    ticket = sender.put({"k": whole, "v": whole})
    message = receiver.get(ticket, select={"k": slice(1, 2), "v": slice(7, 8)})
    assert Child(lambda: expect([message["k"], message["v"]], [whole[1:2], whole[7:]])).succeeds()
    assert receiver.stats()["fork_copy_bytes"] == 2 * MIB
