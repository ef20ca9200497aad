"""M*'s own base class, edges and ZeroMQ communicator, with the producer in another process."""

import concurrent.futures
import contextlib
import multiprocessing
import statistics
import threading
import time

import pytest
import torch
from mstar.communication import tensors
from mstar.communication.communicator import CommProtocol, ZMQCommunicator
from mstar.graph.base import GraphEdge
from mstar.utils.ipc_format import ConductorMessageType

from helpers import MIB, PATIENT, eventually, run_script, snippets
from tensorferry.integrations import mstar

STOCK = tensors.create_tensor_communication_manager


def make_manager(name, other, directory, ours=True):
    mstar.enable()
    link = ZMQCommunicator(name, [other], ipc_socket_path_prefix=f"{directory}/{ours}")
    make = tensors.create_tensor_communication_manager if ours else STOCK
    return make(
        protocol=CommProtocol.SHM, my_entity_id=name, hostname="h", device="cpu", communicator=link
    )


class Producer:
    def __init__(self, directory, ours):
        self.manager = make_manager("worker_0", "worker_1", directory, ours)

    def store(self, request, values):
        return self.manager.store_and_return_tensor_info(request, {"x": values})["x"]

    def register(self, request, infos):
        self.manager.register_for_send(request, infos)

    def offer(self, request, values, readers=1, persist=False):
        infos = self.store(request, values)
        for _ in range(2):
            self.register(request, infos)
        for info in infos:  # As in M*, the readers are counted afterwards.
            self.manager.increment_ref(request, info.uuid, readers)
            self.manager.set_persist(request, info.uuid, persist)
        return infos

    def take_acks(self):
        for message in self.manager.communicator.get_all_new_messages():
            for uuid, count in message.body.successful_tensors.items():
                self.manager.dereference(message.body.request_id, uuid, count)
        return self.manager.endpoint.stats()["arena_live_slots"]

    def cleanup(self, request, force):
        self.manager.cleanup_request(request, force)


def serve(link, *arguments):
    producer = Producer(*arguments)
    with contextlib.suppress(EOFError):
        while True:
            name, *arguments = link.recv()
            link.send(getattr(producer, name)(*arguments))


@pytest.fixture
def pair(tmp_path):
    processes = []

    def start(ours=True, reader="worker_1"):
        here, there = multiprocessing.Pipe()
        context = multiprocessing.get_context("spawn")
        processes.append(context.Process(target=serve, args=(there, tmp_path, ours)))
        processes[-1].start()

        def call(*message):
            here.send(message)
            assert here.poll(PATIENT)
            return here.recv()

        return call, make_manager(reader, "worker_0", tmp_path, ours)

    yield start
    for process in processes:
        process.kill()


def read(consumer, request, *edges):
    woken = threading.Semaphore(0)
    futures = consumer.start_read_tensors(request, [GraphEdge("n", "x", infos) for infos in edges])
    for future in futures:
        future.add_done_callback(lambda _: woken.release())
    assert all(woken.acquire(timeout=PATIENT) for _ in futures)
    assert len(consumer.get_ready_tensors()[request]) == len(edges)
    return [consumer.get_tensor(request, info.uuid) for infos in edges for info in infos]


def test_tensors_and_shards_arrive_and_outlive_their_acks(pair):
    producer, consumer = pair()
    whole = torch.randn(8, 5000)
    values = [whole, whole.t(), whole.bfloat16(), torch.tensor(3), torch.empty(0, 4), whole > 0]
    got = read(consumer, "r", producer("offer", "r", values))
    eventually(lambda: producer("take_acks") == 0)
    (shard,) = producer("offer", "s", [whole * 2])
    shard.dims, shard.offset, shard.nbytes = [4, 5000], whole[:2].nbytes, whole[:4].nbytes
    assert torch.equal(read(consumer, "s", [shard])[0], whole[2:6] * 2)
    assert all(a.dtype == b.dtype and torch.equal(a, b) for a, b in zip(got, values, strict=True))


def test_a_tensor_lasts_until_its_last_reader_or_while_it_persists(pair):
    producer, consumer = pair()
    value = torch.randn(MIB)
    infos = producer("offer", "r", [value], 3)
    assert all(torch.equal(one, value) for one in read(consumer, "r", infos, infos))
    assert producer("take_acks") == 1
    consumer.ack_unread_tensors("r", [GraphEdge("n", "x", infos)])
    eventually(lambda: producer("take_acks") == 0)

    read(consumer, "kept", producer("offer", "kept", [value], 1, True))
    producer("cleanup", "kept", False)
    eventually(lambda: producer("take_acks") == 1)
    producer("cleanup", "kept", True)
    assert producer("take_acks") == 0


def start_read(consumer, request, infos):
    return consumer.start_read_tensors(request, [GraphEdge("n", "x", infos)])


def messages_of(listener):
    assert listener.poll_for_messages(PATIENT * 1000)
    return listener.get_all_new_messages()


@pytest.mark.parametrize("reader", ["worker_1", "api_server_preprocess_worker"])
@pytest.mark.parametrize("fault", ["Expired", "InvalidArgument"])
def test_a_failed_read_fails_its_own_request_alone(pair, tmp_path, reader, fault):
    producer, consumer = pair(reader=reader)
    conductor, api_server = (
        ZMQCommunicator(name, [], ipc_socket_path_prefix=f"{tmp_path}/True")
        for name in ("conductor", "api_server")
    )
    (broken,) = producer("offer", "bad", [torch.ones(9)])
    if fault == "Expired":
        producer("cleanup", "bad", True)
    else:
        broken.offset = 1
    reads = start_read(consumer, "before", producer("offer", "before", [torch.ones(2)]))
    reads += start_read(consumer, "bad", [broken])
    reads += start_read(consumer, "bad", producer("offer", "bad", [torch.ones(3)]))
    reads += start_read(consumer, "after", producer("offer", "after", [torch.ones(4)]))
    assert not concurrent.futures.wait(reads, PATIENT).not_done

    assert set(consumer.get_ready_tensors()) == {"before", "after"}
    assert consumer.get_ready_tensors() == {}
    (report,) = messages_of(conductor)
    assert report.message_type == ConductorMessageType.FAIL_REQUESTS
    assert list(report.body.errors) == ["bad"]
    assert fault in report.body.errors["bad"]
    if reader != "worker_1":
        (report,) = messages_of(api_server)
        assert (report.message_type, report.body.request_id) == ("request_failed", "bad")

    assert not consumer.has_inflight_reads("bad")
    consumer.force_cleanup_request("bad")
    eventually(lambda: producer("take_acks") == 0)
    assert read(consumer, "bad", producer("offer", "bad", [torch.ones(9)]))[0].sum() == 9


def test_slow_reads_hold_up_their_own_request_alone_and_keep_its_order(pair):
    producer, consumer = pair()
    late = producer("store", "r", [torch.full([2], value) for value in range(8)])
    last = producer("offer", "r", [torch.full([2], 8)])
    slow = [read for info in late for read in start_read(consumer, "r", [info])]
    quick = start_read(consumer, "r", last)
    quick += start_read(consumer, "other", producer("offer", "other", [torch.ones(2)]))
    assert not concurrent.futures.wait(quick, PATIENT).not_done
    assert set(consumer.get_ready_tensors()) == {"other"}

    producer("register", "r", late)
    assert not concurrent.futures.wait(slow, PATIENT).not_done
    edges = consumer.get_ready_tensors()["r"]
    assert [consumer.get_tensor("r", e.tensor_info[0].uuid)[0] for e in edges] == [*range(9)]


def test_the_manuals_launcher_reaches_spawned_workers(tmp_path):
    (launcher,) = snippets("docs/engines/mstar.md")
    probe = """
def probe():
    from mstar.api_server import data_worker
    from mstar.worker import worker
    for module in (data_worker, worker):
        made = module.create_tensor_communication_manager(None, "w", "h", "cpu", None)
        print(type(made).__name__)

if __name__ == "__main__":
    import multiprocessing
    child = multiprocessing.get_context("spawn").Process(target=probe)
    child.start()
    child.join()
"""
    script = launcher.replace("if __name__", probe + "if __name__")
    output = run_script(tmp_path, script, "--help").stdout
    assert output.count("TensorferryManager") == 2
    assert "usage: mstar" in output


def test_a_thousand_requests_with_aborts_leave_nothing(pair):
    producer, consumer = pair()
    for index in range(1000):
        request = str(index)
        infos = producer("offer", request, [torch.full([8192], index)])
        if index % 3:
            assert (read(consumer, request, infos)[0] == index).all()
        else:
            consumer.start_read_tensors(request, [GraphEdge("n", "x", infos)])
            producer("cleanup", request, True)
        consumer.force_cleanup_request(request)
    eventually(lambda: producer("take_acks") == 0)
    assert consumer.endpoint.stats()["arena_live_slots"] == 0


def test_both_transports_give_the_same(pair):
    """With -s, this prints their times."""
    pairs = {"tensorferry": pair(), "files": pair(ours=False)}
    values = [torch.randn(16 * MIB).share_memory_()]
    times = {name: [] for name in pairs}
    for _ in range(12):
        for name, (producer, consumer) in pairs.items():
            start = time.perf_counter()
            got = read(consumer, "r", producer("offer", "r", values))
            times[name].append(time.perf_counter() - start)
            assert torch.equal(got[0], values[0])
            producer("cleanup", "r", True)
            consumer.force_cleanup_request("r")
    print({name: f"{statistics.median(all_) * 1e3:.1f} ms" for name, all_ in times.items()})
