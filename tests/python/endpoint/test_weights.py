"""A trainer that publishes versions of its weights, and readers that come and go."""

import asyncio
import contextlib
import itertools
import math
import threading

import numpy as np
import pytest
import torch

import tensorferry
from helpers import PATIENT, eventually
from scripts import Script
from services import stage

READER = """
    import numpy as np
    endpoint = tensorferry.Endpoint(sys.argv[2], config={"run_dir": sys.argv[3]})
    weights = {name: np.zeros(1 << 20, np.int32) for name in "ab"}
    last = 0
    while True:
        version = int(endpoint.get(sys.argv[1], key="latest", into=weights, timeout=60).meta)
        assert version >= last and all((one == version).all() for one in weights.values())
        if version > last:
            print(last := version)
"""


def test_readers_that_are_killed_and_restarted_read_only_whole_versions(node):
    config = {"run_dir": f"{node}/near", "arena.segment": "16MiB"}
    with contextlib.ExitStack() as stack:
        trainer = stack.enter_context(
            tensorferry.Endpoint(listen="tcp://127.0.0.1:0", config=config)
        )
        stop, most_slots = threading.Event(), [0]

        def publish():
            weights = {name: np.zeros(1 << 20, np.int32) for name in "ab"}
            for version in itertools.count(1):
                for one in weights.values():
                    one[:] = version
                trainer.put(
                    weights,
                    key="latest",
                    meta=b"%d" % version,
                    readers=None,
                    ttl=math.inf,
                    replace=True,
                )
                most_slots[0] = max(most_slots[0], trainer.stats()["arena_live_slots"])
                if stop.wait(0.005):
                    return

        def start(place):
            return stack.enter_context(Script(READER, trainer.address, place, f"{node}/{place}"))

        thread = threading.Thread(target=publish)
        thread.start()
        stack.callback(lambda: (stop.set(), thread.join()))
        readers = {place: start(place) for place in ("near", "far")}
        for place in ["near", "far"] * 3:
            for reader in readers.values():
                assert all(int(reader.read()) for _ in range(5))
            assert readers[place].poll() is None
            readers[place].kill()
            readers[place].wait()
            readers[place] = start(place)
        stop.set()
        thread.join()
        # The latest, one that each reader is reading or has just let go, and those of dead readers.
        assert most_slots[0] <= 8
        eventually(lambda: trainer.stats()["arena_live_slots"] == 1)


def model(seed):
    torch.manual_seed(seed)
    layers = torch.nn.Sequential(
        torch.nn.Embedding(500, 64), torch.nn.BatchNorm1d(64), torch.nn.Linear(64, 500)
    )
    layers[2].weight = layers[0].weight
    return layers


def test_a_state_dict_lands_in_a_live_model(sender, receiver):
    ours, theirs = model(1), model(2)
    ticket = sender.put(ours.state_dict(), readers=None)
    once = sum(one.nbytes for one in (*ours.parameters(), *ours.buffers()))
    assert receiver.get(ticket).nbytes == once

    place = theirs[0].weight.data_ptr()
    receiver.get(ticket, into=theirs.state_dict())
    torch.testing.assert_close(theirs.state_dict(), ours.state_dict(), rtol=0, atol=0)
    assert theirs[0].weight.data_ptr() == theirs[2].weight.data_ptr() == place


def test_packed_weights_arrive_tied_even_as_copies(sender, receiver):
    tensors, meta = tensorferry.pack(model(1).state_dict())
    got = tensorferry.unpack(receiver.get(sender.put(tensors, meta=meta, readers=None)))
    assert got["0.weight"].data_ptr() == got["2.weight"].data_ptr()


def test_views_that_only_start_together_are_not_tied(sender, receiver):
    square = np.arange(16).reshape(4, 4)
    views = {
        "whole": square,
        "turned": square.T,
        "again": square.T,
        "row": square[0],
        "none": square[:0],
        "whole again": square,
    }
    sender.send("receiver", views)
    message = receiver.recv(timeout=PATIENT)
    assert all(np.array_equal(message[name].numpy(), view) for name, view in views.items())
    assert message.nbytes == 2 * square.nbytes + square[0].nbytes


def test_tied_outputs_return_all_of_their_credit(site):
    client = site.serve(stage("a", "handlers:twins"), stage("b"))
    replies = list(client.stream("p", {"x": np.arange(1 << 17)}, timeout=PATIENT))
    assert len(replies) == 40
    assert all(
        np.array_equal(reply[name].numpy(), np.arange(1 << 17))
        for reply in replies
        for name in "xy"
    )


@pytest.mark.parametrize("readers", ["r0", []])
def test_readers_must_be_a_list_of_some_names(sender, readers):
    with pytest.raises(tensorferry.InvalidArgument, match="readers"):
        sender.put({}, readers=readers)


@pytest.mark.parametrize("is_replaced", [False, True])
def test_a_get_that_was_cancelled_never_hides_a_newer_version(sender, receiver, is_replaced):
    def publish(version):
        sender.put({"x": np.full(1 << 16, version)}, key="k", readers=["receiver"], replace=True)

    async def cancel_once_answered():
        get = asyncio.create_task(receiver.get_async("sender", key="k"))
        await asyncio.sleep(0)
        publish(1)
        eventually(lambda: sender.stats()["tickets"] == 0)
        get.cancel()
        await asyncio.wait([get])

    receiver.get(sender.put({}))
    asyncio.run(cancel_once_answered())
    if is_replaced:
        publish(2)
    assert receiver.get("sender", key="k")["x"].numpy()[0] == 1 + is_replaced
    eventually(lambda: sender.stats()["arena_live_slots"] == 0)
