"""Each library's best documented way to move tensors between two processes.

Both processes make one, with the same workloads. Only `send` and `receive` are timed, and a source
may be overwritten once the receiver has answered.
"""

import ctypes
import os
import pickle
import tempfile
from multiprocessing.reduction import ForkingPickler

import numpy as np
import torch


class Library:
    spins_when_idle = False

    def __init__(self, leads, link, sources):
        self.leads, self.link, self.sources = leads, link, sources
        self.start()

    def swap(self, value):
        self.link.send(value)
        return self.link.recv()

    def release(self):
        """On both sides, once the receiver has read the tensors."""


class Tensorferry(Library):
    def start(self, **settings):
        import tensorferry

        self.endpoint = tensorferry.Endpoint(config=settings | {"log.level": "warning"})
        self.to = self.swap(self.endpoint.address)

    def send(self, shape):
        self.endpoint.send(self.to, {str(i): t for i, t in enumerate(self.sources[shape])})

    def receive(self, shape):
        return [tensor.torch() for tensor in self.endpoint.recv().values()]


class TensorferryRing(Tensorferry):
    def start(self):
        super().start(lane="ring")


class TensorferryTcp(Tensorferry):
    def start(self):
        super().start(run_dir=tempfile.mkdtemp(), listen="tcp://127.0.0.1:0")


class TorchMultiprocessing(Library):
    """Pickling copies a tensor to shared memory. It is fresh each time, as a model's output is."""

    def start(self):
        import torch.multiprocessing  # noqa: F401

    def send(self, shape):
        fresh = [torch.from_numpy(tensor.numpy()) for tensor in self.sources[shape]]
        self.link.send_bytes(ForkingPickler.dumps(fresh))

    def receive(self, shape):
        return pickle.loads(self.link.recv_bytes())


class Pyzmq(Library):
    def start(self):
        import zmq

        self.socket = zmq.Context().socket(zmq.PAIR)
        (self.socket.bind if self.leads else self.socket.connect)("ipc://@pyzmq")

    def send(self, shape):
        self.socket.send_multipart([t.numpy() for t in self.sources[shape]], copy=False)

    def receive(self, shape):
        return [np.frombuffer(frame, np.uint8) for frame in self.socket.recv_multipart(copy=False)]


class Iceoryx2(Library):
    """One loaned sample for all the tensors, with an event to wake the receiver."""

    def start(self):
        import iceoryx2 as iox

        iox.set_log_level(iox.LogLevel.Error)
        self.node = iox.NodeBuilder.new().create(iox.ServiceType.Ipc)
        name = iox.ServiceName.new(f"bench-{os.getppid()}")
        if not self.leads:
            self.link.recv()
        data = self.node.service_builder(name).publish_subscribe(iox.Slice[ctypes.c_uint8])
        data = data.max_subscribers(1).subscriber_max_buffer_size(1).open_or_create()
        event = self.node.service_builder(name).event().open_or_create()
        if self.leads:
            self.port = data.publisher_builder().initial_max_slice_len(64 << 20).create()
            self.event = event.notifier_builder().create()
            self.link.send(None)
        else:
            self.port = data.subscriber_builder().create()
            self.event = event.listener_builder().create()
        self.swap(None)
        self.sample = None

    def view(self, sample, shape):
        sources = self.sources[shape]
        memory = (ctypes.c_uint8 * sum(map(len, sources))).from_address(sample.payload().as_ptr())
        return np.frombuffer(memory, np.uint8).reshape(len(sources), -1)

    def send(self, shape):
        sample = self.port.loan_slice_uninit(sum(map(len, self.sources[shape])))
        for row, tensor in zip(self.view(sample, shape), self.sources[shape], strict=True):
            row[:] = tensor.numpy()
        sample.assume_init().send()
        self.event.notify()

    def receive(self, shape):
        while (sample := self.port.receive()) is None:
            self.event.blocking_wait()
        self.sample = sample
        return list(self.view(sample, shape))

    def release(self):
        self.sample = None


class Nixl(Library):
    """The receiver reads, between buffers that are registered once."""

    spins_when_idle = True

    def start(self):
        from nixl_cu12._api import nixl_agent, nixl_agent_config

        self.agent = nixl_agent(str(os.getpid()), nixl_agent_config())
        own = self.sources if self.leads else [[t.clone() for t in ts] for ts in self.sources]
        self.agent.register_memory([tensor for tensors in own for tensor in tensors])
        lists = [self.agent.get_xfer_descs(tensors) for tensors in own]
        metadata, theirs = self.swap((self.agent.get_agent_metadata(), lists))
        if not self.leads:
            peer = self.agent.add_remote_agent(metadata)
            pairs = zip(lists, theirs, strict=True)
            self.reads = [self.agent.initialize_xfer("READ", a, b, peer) for a, b in pairs]
            self.targets = own

    def send(self, shape):
        self.link.send_bytes(b"")

    def receive(self, shape):
        self.link.recv_bytes()
        state = self.agent.transfer(self.reads[shape])
        while state == "PROC":
            state = self.agent.check_xfer_state(self.reads[shape])
        assert state == "DONE", state
        return self.targets[shape]


class NixlTcp(Nixl):
    def start(self):
        os.environ["UCX_TLS"] = "tcp"
        super().start()


class MooncakeTcp(Library):
    """The same, over its TCP transport."""

    def start(self):
        os.environ |= {
            "MC_TCP_ENABLE_CONNECTION_POOL": "1",
            "MC_TCP_SLICE_SIZE": str(1 << 20),
            "GLOG_minloglevel": "2",
        }
        from mooncake.engine import TransferEngine

        self.engine = TransferEngine()
        assert self.engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", "") == 0
        self.own = self.sources if self.leads else [[t.clone() for t in ts] for ts in self.sources]
        for tensor in (tensor for tensors in self.own for tensor in tensors):
            assert self.engine.register_memory(tensor.data_ptr(), len(tensor)) == 0
        self.places = [[tensor.data_ptr() for tensor in tensors] for tensors in self.own]
        self.peer, self.theirs = self.swap((f"127.0.0.1:{self.engine.get_rpc_port()}", self.places))

    def send(self, shape):
        self.link.send_bytes(b"")

    def receive(self, shape):
        self.link.recv_bytes()
        where = (self.peer, self.places[shape], self.theirs[shape])
        assert self.engine.batch_transfer_sync_read(*where, [len(t) for t in self.own[shape]]) == 0
        return self.own[shape]


class MstarFile(Library):
    arena = "0"

    def start(self):
        os.environ["MSTAR_SHM_ARENA"] = self.arena
        from mstar.communication import tensors
        from mstar.graph.base import GraphEdge

        self.edge = GraphEdge
        name = f"bench{os.getpid()}"
        make = tensors.create_tensor_communication_manager
        self.manager = make(tensors.CommProtocol.SHM, name, "localhost", "cpu", None)

    def send(self, shape):
        infos = self.manager.store_and_return_tensor_info("r", {"x": self.sources[shape]})["x"]
        self.manager.register_for_send("r", infos)
        self.link.send(infos)

    def receive(self, shape):
        infos = self.link.recv()
        self.manager.start_read_tensors("r", [self.edge("next", "x", infos)])
        return [self.manager.get_tensor("r", info.uuid) for info in infos]

    def release(self):
        self.manager.pending.clear()
        self.manager.force_cleanup_request("r")


class MstarArena(MstarFile):
    arena = "1"


class Ray(Library):
    """An actor is the receiver, so the second process has nothing to do."""

    def start(self):
        if not self.leads:
            return
        os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
        import ray

        class Receiver:
            def take(self, references, shape):
                import peers

                return peers.consume(lambda: ray.get(references[0]), shape, peers.sources())

        path = os.pathsep.join([os.path.dirname(__file__), os.environ["PYTHONPATH"]])
        os.environ["PYTHONPATH"] = path
        ray.init(
            num_cpus=1, include_dashboard=False, object_store_memory=1 << 30, log_to_driver=False
        )
        self.ray = ray
        self.actor = ray.remote(Receiver).remote()

    def send_and_consume(self, shape):
        reference = self.ray.put([tensor.numpy() for tensor in self.sources[shape]])
        return self.ray.get(self.actor.take.remote([reference], shape))


LIBRARIES = {
    "tensorferry": Tensorferry,
    "tensorferry, ring": TensorferryRing,
    "iceoryx2": Iceoryx2,
    "torch.multiprocessing": TorchMultiprocessing,
    "Ray": Ray,
    "NIXL": Nixl,
    "pyzmq": Pyzmq,
    "M* file": MstarFile,
    "M* arena": MstarArena,
    "tensorferry, TCP": TensorferryTcp,
    "NIXL, TCP": NixlTcp,
    "Mooncake, TCP": MooncakeTcp,
}
