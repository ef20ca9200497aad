"""What the connector does in each of vLLM's steps, with any ranks, aborts and preemptions."""

import itertools
import re
import socket
import threading

import pytest
import torch
from vllm.v1.kv_cache_interface import MambaSpec
from vllm.v1.request import RequestStatus
from vllm_instance import BLOCK, PROMPT

import tensorferry
from helpers import PATIENT, eventually
from services import fetch

PREFILL = {"do_remote_decode": True}


def stat(instance, name):
    return sum(worker._worker.endpoint.stats()[name] for worker in instance.workers)


@pytest.fixture
def gate(monkeypatch):
    """Holds up a method of every endpoint, for calls that have a key, until the event is set."""
    opened = threading.Event()

    def hold(name):
        method = getattr(tensorferry.Endpoint, name)

        def held(*arguments, **options):
            assert len(arguments) < 4 or opened.wait(PATIENT)
            return method(*arguments, **options)

        monkeypatch.setattr(tensorferry.Endpoint, name, held)
        return opened

    yield hold
    opened.set()


@pytest.mark.parametrize(
    ("heads", "first", "second"),
    [
        (8, 1, 4),
        (8, 4, 1),
        (8, 2, 2),
        (2, 8, 1),
        (2, 1, 8),
        (2, 4, 8),
        (1, 2, 4),
        (6, 2, 3),
        (6, 3, 2),
    ],
)
def test_each_rank_gets_its_own_heads_and_no_others(instance, heads, first, second):
    prefill = instance("kv_producer", ranks=first, heads=heads)
    decode = instance("kv_consumer", ranks=second, heads=heads)
    assert decode.serve(prefill.serve(PREFILL).kv_transfer_params).finish_reason.name == "LENGTH"
    whole = torch.cat(prefill.read["r"][:: max(1, first // heads)], dim=2)
    own = max(1, heads // second)
    for rank, loaded in enumerate(decode.read["r"]):
        assert torch.equal(loaded, whole.narrow(2, rank * heads // second, own))
    assert stat(decode, "received_bytes_total") == 2 * sum(one.nbytes for one in decode.read["r"])
    eventually(lambda: stat(prefill, "arena_live_slots") == 0)


def test_early_layers_are_saved_while_later_ones_are_computed(instance):
    prefill = instance("kv_producer", heads=64, layers=8, blocks=40)
    prefill.add("r", PREFILL, PROMPT * 3)

    def after_layer(name):
        if name == "layers.3":
            eventually(lambda: stat(prefill, "arena_live_slots") == 2)

    prefill.step(after_layer)
    assert prefill.outputs["r"].finished
    eventually(lambda: stat(prefill, "arena_live_slots") == 4)


def test_a_slow_save_holds_its_blocks_and_no_step(instance, gate):
    prefill, decode = instance("kv_producer"), instance("kv_consumer")
    opened = gate("put")
    offer = prefill.serve(PREFILL).kv_transfer_params
    assert prefill.serve(None, "other", tokens=5).finished
    assert prefill.used_blocks() == 4
    opened.set()
    prefill.rest()
    assert prefill.used_blocks() == 0
    decode.serve(offer)
    assert torch.equal(decode.read["r"][0], prefill.read["r"][0])


def test_a_step_that_preempts_a_request_waits_for_its_save(instance, gate):
    prefill = instance("kv_producer", blocks=9, max_model_len=200)
    opened = gate("put")
    prefill.add("first", None, tokens=60)
    prefill.add("r", PREFILL, tokens=60)
    stepper = threading.Thread(target=prefill.finish, args=["first"])
    stepper.start()
    eventually(lambda: prefill.scheduler.requests["r"].num_preemptions)
    stepper.join(0.5)
    assert stepper.is_alive()
    opened.set()
    stepper.join()
    assert prefill.finish("r").kv_transfer_params


def test_an_aborted_load_keeps_its_blocks_until_nothing_writes_them(instance, gate):
    prefill, decode = instance("kv_producer"), instance("kv_consumer", ranks=2)
    offer = prefill.serve(PREFILL).kv_transfer_params
    opened = gate("get")
    decode.add("r", offer)
    decode.step()
    eventually(lambda: stat(decode, "channel_peers") == 2)
    assert decode.serve(None, "other", tokens=5).finished
    decode.scheduler.finish_requests("r", RequestStatus.FINISHED_ABORTED)
    for _ in range(5):
        decode.step()
    assert decode.used_blocks() == 4
    opened.set()
    decode.rest()
    assert decode.used_blocks() == 0
    eventually(lambda: stat(prefill, "arena_live_slots") == 0)


def test_requests_that_share_an_offer_all_load_it(instance):
    prefill, decode = instance("kv_producer"), instance("kv_consumer", max_num_seqs=1)
    offer = prefill.serve(PREFILL).kv_transfer_params
    for name in "abc":
        decode.add(name, offer, tokens=3)
    for name in "abc":
        assert decode.finish(name).finish_reason.name == "LENGTH"
        assert torch.equal(decode.read[name][0], prefill.read["r"][0])
    eventually(lambda: stat(prefill, "arena_live_slots") == 0)


def test_a_save_that_finds_no_room_fails_its_own_request_at_once(instance):
    small = {"arena.max": "256KiB", "spill.max": 0, "heap.max": 0}
    prefill = instance("kv_producer", extra={"settings": small})
    decode = instance("kv_consumer", extra={"settings": {"send_timeout": "1h"}})
    long = PROMPT * 5
    decode.add("long", prefill.serve(PREFILL, "long", prompt=long).kv_transfer_params, long)
    decode.add("short", prefill.serve(PREFILL).kv_transfer_params)
    assert decode.finish("long").finish_reason.name == "ERROR"
    assert decode.finish("short").finish_reason.name == "LENGTH"


@pytest.mark.parametrize("cards", [[], ["zz"], ["00ff"], [7]])
def test_parameters_that_a_proxy_has_spoilt_fail_only_their_request(instance, cards):
    prefill, decode = instance("kv_producer"), instance("kv_consumer")
    offer = prefill.serve(PREFILL).kv_transfer_params
    assert decode.serve(offer | {"cards": cards}, "bad").finish_reason.name == "ERROR"
    assert decode.serve(None).finish_reason.name == "LENGTH"


def test_each_rank_has_ports_of_its_own(instance, monkeypatch):
    monkeypatch.setenv("TENSORFERRY_METRICS_LISTEN", "127.0.0.1:9300")
    monkeypatch.setenv("VLLM_HOST_IP", "127.0.0.1")
    settings = {"tcp": {"listen": "tcp://127.0.0.1:9500"}}
    instance("kv_producer", ranks=2, extra={"address": "tcp://{host}:9400", "settings": settings})
    for rank, port in itertools.product(range(2), (9400, 9500)):
        assert re.search(
            rf'endpoint="vllm-.*-{rank}"', fetch(f"http://127.0.0.1:{9300 + rank}/metrics")[1]
        )
        socket.create_connection(("127.0.0.1", port + rank)).close()


def test_a_model_with_other_state_is_refused_at_start_by_name(instance):
    state = MambaSpec(block_size=BLOCK, shapes=((4, 4),), dtypes=(torch.float32,))
    with pytest.raises(tensorferry.ConfigError, match=r"cannot serve model: .*MambaSpec"):
        instance("kv_producer", spec=state)
