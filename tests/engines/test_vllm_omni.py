"""Connectors from the engine's own factory and YAML, with the producer in another process."""

import multiprocessing
import os
import statistics
import subprocess
import sys
import time
import weakref

import numpy as np
import pytest
import tomllib
import torch
from PIL import Image

from helpers import MIB, PATIENT, ROOT, eventually

YAML = """
connectors:
  ferry: {name: %s, extra: %s}
stages:
  - stage_id: 0
  - stage_id: 1
    input_connectors: {from_stage_0: ferry}
"""


def connect(path):
    from vllm_omni.distributed.omni_connectors.utils import initialization
    from vllm_omni.plugins import load_omni_general_plugins

    load_omni_general_plugins()
    return initialization.initialize_connectors_from_config(path)[1]["0", "1"]


def serve(link, run_dir):
    connectors = {}
    while True:
        path, name, *arguments = link.recv()
        os.environ["TENSORFERRY_RUN_DIR"] = f"{run_dir}/{'far' if 'tcp' in path.name else 'near'}"
        if path not in connectors:
            connectors[path] = connect(path)
        link.send(getattr(connectors[path], name)(*arguments))


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    directory = tmp_path_factory.mktemp("omni")
    # What installing the package would write.
    groups = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
    info = directory / "tensorferry_transport-0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: tensorferry-transport\nVersion: 0\n")
    lines = [
        f"[{group}]\n{k} = {v}\n" for group, points in groups.items() for k, v in points.items()
    ]
    (info / "entry_points.txt").write_text("".join(lines))
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(directory)
        patch.setenv("TENSORFERRY_RUN_DIR", f"{directory}/near")
        here, there = multiprocessing.Pipe()
        process = multiprocessing.get_context("spawn").Process(
            target=serve, args=(there, directory)
        )
        process.start()

        def start(label, extra="", name="TensorferryConnector"):
            path = directory / f"{label}.yaml"
            path.write_text(YAML % (name, f"{{settings: {{group: {label}}}, {extra}}}"))

            def call(*message):
                here.send((path, *message))
                assert here.poll(5 * PATIENT)
                return here.recv()

            return call, connect(path)

        yield start
        process.kill()


WAYS = {"shm": "senders: 2", "tcp": "addresses: {0: 'tcp://127.0.0.1:7100'}"}


@pytest.mark.parametrize("way", WAYS)
def test_whole_payloads_and_keyed_chunks(pair, way):
    from vllm.outputs import CompletionOutput

    producer, consumer = pair(way, WAYS[way])
    assert consumer.get("0", "1", "r_0_0") is None
    payload = {
        "hidden": {"states": [torch.randn(300, 64).bfloat16().t(), torch.tensor(True)]},
        "audio": np.arange(9.0),
        "words": np.array(["a", "bc"]),
        "image": Image.new("RGB", (4, 3), "teal"),
        "output": CompletionOutput(0, "text", [1, 2], None, None),
    }
    ok, size, metadata = producer("put", "0", "1", "whole", payload)
    got, received = consumer.get("0", "1", "whole", metadata)
    assert (ok, size) == (True, received)
    assert all(map(torch.equal, got["hidden"]["states"], payload["hidden"]["states"]))
    assert all(np.array_equal(got[name], payload[name]) for name in ("audio", "words", "image"))
    assert (got["output"].text, got["output"].token_ids) == ("text", [1, 2])
    assert consumer.get("0", "1", "whole", metadata) is None

    for chunk in range(3):
        assert consumer.get("0", "1", f"r_0_{chunk}") is None
        producer("put", "0", "1", f"r_0_{chunk}", {"codes": torch.full([9000], chunk)})
    producer("cleanup", "r")
    for chunk in range(3):
        assert (consumer.get("0", "1", f"r_0_{chunk}")[0]["codes"] == chunk).all()
        assert consumer.get("0", "1", f"r_0_{chunk}") is None
    assert producer("put", "0", "1", "bad", object()) == (False, 0, None)


def test_a_key_moves_to_another_sender_and_its_source_is_let_go(pair):
    producer, consumer = pair("moves", "senders: 2")
    producer("put", "0", "1", "key", 1)
    eventually(lambda: consumer.get("0", "1", "key"))
    source = np.full(9, 2)
    alive = weakref.ref(source)
    assert consumer.put("0", "1", "key", source)[0]  # It is the second sender now.
    del source
    assert alive() is None
    eventually(lambda: consumer.get("0", "1", "key"))


def test_a_kv_cache_outlasts_a_queue_that_is_longer_than_ttl(pair):
    from vllm_omni.distributed.omni_connectors import kv_transfer_manager as kv

    _, connector = pair("queue", "ttl: 0.2")

    def manager(**role):
        settings = {"type": "TensorferryConnector", **connector.config}
        return kv.OmniKVTransferManager(kv.OmniKVCacheConfig(settings, "0", "1", **role))

    sender = manager(stage_id=0, need_send_cache=True)
    receiver = manager(stage_id=1, need_recv_cache=True, recv_timeout=5)
    cache = torch.randn(2, 4, 16, 8, 64)  # Keys and values, in four blocks of 16 tokens.
    finished = {"r": {"block_ids": [2], "seq_len": 16}}
    sender.handle_finished_requests_kv_transfer(finished, [cache], 16, "float32")
    before = connector.health()["arena_live_slots"]
    assert connector.put("0", "1", "later", {"x": torch.ones(MIB)})[0]
    eventually(lambda: connector.health()["arena_live_slots"] <= before)

    data, _ = receiver.receive_kv_cache_for_request("r")
    assert data is not None
    assert torch.equal(data["layer_blocks"]["key_cache"][0], cache[0, 2])


def test_a_packed_kv_cache_is_read_in_place(pair):
    from vllm_omni.distributed.omni_connectors import kv_transfer_manager as kv

    _, connector = pair("packed")
    assert connector.supports_raw_data
    settings = {"type": "TensorferryConnector", **connector.config}
    sender, receiver = (
        kv.OmniKVTransferManager(kv.OmniKVCacheConfig(settings, "0", "1", **role))
        for role in (
            {"stage_id": 0, "need_send_cache": True},
            {"stage_id": 1, "need_recv_cache": True},
        )
    )
    # The engine packs a cache into a tensor only on a GPU.
    sender._serialize_transfer_payload = lambda data: torch.frombuffer(
        bytearray(data.to_bytes()), dtype=torch.uint8
    )
    cache = torch.randn(2, 4, 16, 8, 64)
    sender.handle_finished_requests_kv_transfer(
        {"r": {"block_ids": [2], "seq_len": 16}}, [cache], 16, "float32"
    )
    data, _ = receiver.receive_kv_cache_for_request("r")
    assert torch.equal(data["layer_blocks"]["value_cache"][0], cache[1, 2])
    metadata = connector.put("0", "1", "plain", torch.ones(9, dtype=torch.uint8))[2]
    packed, _ = connector.get("0", "1", "plain", metadata)
    assert packed.tensor.data_ptr() == packed.data_ptr()


@pytest.mark.parametrize("is_omni", [True, False])
def test_a_process_that_loads_only_vllms_plugins_finds_it(pair, is_omni):
    """Such as the one that runs a stage's scheduler, when the stage has several ranks."""
    script = f"""
import importlib.metadata, sys
sys.path[:] = {sys.path}
if {is_omni}:
    from vllm_omni.distributed.omni_connectors.factory import OmniConnectorFactory as factory
importlib.metadata.entry_points(group="vllm.general_plugins")["tensorferry"].load()()
if {is_omni}:
    assert "TensorferryConnector" in factory.list_registered_connectors()
else:
    assert "vllm_omni" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_thousand_requests_with_aborts_leave_nothing(pair):
    producer, consumer = pair("aborts", "ttl: 3")
    producer("put", "0", "1", "first", 1)
    eventually(lambda: consumer.get("0", "1", "first"))
    for index in range(1000):
        key = f"{index}_0_0"
        producer("put", "0", "1", key, {"x": np.full(4096, index)})
        if index % 3:
            assert (consumer.get("0", "1", key)[0]["x"] == index).all()
        elif index % 2:  # The other aborted ones are left to their TTL, as the engine leaves them.
            producer("cleanup", key)
            assert consumer.get("0", "1", key) is None
    eventually(lambda: producer("health")["arena_live_slots"] == 0)
    assert consumer.health()["arena_live_slots"] == 0


def test_both_transports_give_the_same(pair):
    """With -s, this prints their times."""
    pairs = {"tensorferry": pair("timed"), "stock": pair("stock", name="SharedMemoryConnector")}
    value = torch.randn(16 * MIB).share_memory_()
    times = {name: [] for name in pairs}
    for index in range(12):
        for name, (producer, consumer) in pairs.items():
            key = f"timed{os.getpid()}_{index}"
            start = time.perf_counter()
            got, _ = consumer.get("0", "1", key, producer("put", "0", "1", key, value)[2])
            times[name].append(time.perf_counter() - start)
            assert torch.equal(got, value)
    print({name: f"{statistics.median(all_) * 1e3:.1f} ms" for name, all_ in times.items()})
