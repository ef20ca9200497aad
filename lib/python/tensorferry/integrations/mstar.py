"""M*'s tensors, carried by Tensorferry. Call `enable` at the top of the script that starts M*."""

from __future__ import annotations

import logging
import sys
import time
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from mstar.api_server.request_types import APIServerMessage, RequestFailed
from mstar.communication import tensors
from mstar.utils.ipc_format import ConductorMessage, ConductorMessageType, FailRequests

import tensorferry

# M* says when a tensor has ended, and keeps some for as long as a session lasts.
_FOR_GOOD = 365 * 86400
_FACTORY = "create_tensor_communication_manager"
_OUTPUT_READER = "api_server_preprocess_worker"
_logger = logging.getLogger("tensorferry")


class TensorferryManager(tensors.TensorCommunicationManager):
    """A registered tensor is a ticket for any number of readers, with its UUID as the key."""

    def __init__(
        self,
        my_entity_id: str,
        hostname: str,
        device: str,
        communicator: Any,
        enable_prof: bool = False,
        config: dict[str, Any] | str | None = None,
    ) -> None:
        self.endpoint = tensorferry.Endpoint(config=config)
        engine = tensors.LocalTransferEngine(hostname)
        super().__init__(
            my_entity_id, self.endpoint.address, device, communicator, engine, enable_prof
        )
        self._tickets: dict[tuple[str, str], bytes] = {}
        self._reads: dict[tuple[str, str], Future[None]] = {}
        self._failed_requests: set[str] = set()
        self._idle_streams: dict[Any, Any] = {}
        # Many, since a read from a worker that has died waits for send_timeout.
        self._readers = ThreadPoolExecutor(64, "tensorferry-read")

    def register_for_send(
        self, request_id: str, tensor_infos: list[Any], skip_cuda_sync: bool = False
    ) -> None:
        for info in tensor_infos:
            if (request_id, info.uuid) in self._tickets:
                continue
            start = time.perf_counter()
            tensor = self.tensor_store.get_tensor(request_id, info.uuid)
            stream = self._stream_for(tensor, skip_cuda_sync)
            self._tickets[request_id, info.uuid] = self.endpoint.put(
                {"t": tensor}, request_id, info.uuid, readers=None, ttl=_FOR_GOOD, stream=stream
            )
            self.tensor_store.set_metadata(request_id, info.uuid, mem_registered=True)
            if self.enable_prof:
                self._record_tx(request_id, info.uuid, tensor.nbytes, time.perf_counter() - start)

    def _stream_for(self, tensor: Any, is_written: bool) -> object:
        """A tensor that M* has waited for itself need not follow the next batch's work too."""
        if not tensor.is_cuda:
            return None
        if not is_written:
            return torch.cuda.default_stream(tensor.device)
        if tensor.device not in self._idle_streams:
            self._idle_streams[tensor.device] = torch.cuda.Stream(tensor.device)
        return self._idle_streams[tensor.device]

    def start_read_tensors(
        self, request_id: str, graph_edges: list[Any], graph_walk: str | None = None
    ) -> list[Future[None]]:
        futures = []
        for edge in (edge for edge in graph_edges if edge.tensor_info):
            targets, earlier = [], []
            for info in edge.tensor_info:
                if info.source_entity == self.my_entity_id:
                    self._slice_existing_tensor(
                        request_id, edge.name, edge.next_node, graph_walk, info
                    )
                elif not self.tensor_store.check_uuid_presence(request_id, info.uuid):
                    targets.append(
                        (info, torch.empty(info.dims, dtype=info.dtype, device=self.device))
                    )
                    self.tensor_store.put_tensor(request_id, info.uuid, targets[-1][1])
                    self.tensor_store.increment_ref(request_id, info.uuid)  # While in transit.
                elif read := self._reads.get((request_id, info.uuid)):
                    earlier.append(read)
                self.tensor_store.increment_ref(request_id, info.uuid)
            # Work that is already queued may still use the targets' memory for its last owners.
            on_gpu = targets and targets[0][1].is_cuda
            mark = tensorferry.mark_stream(targets[0][1].device.index) if on_gpu else None
            future = (
                self._readers.submit(self._read, targets, earlier, mark)
                if targets or earlier
                else None
            )
            self.pending.append(
                tensors.FutureAndPointers(future=future, graph_edges=[edge], request_id=request_id)
            )
            if future is not None:
                self._reads |= {(request_id, info.uuid): future for info, _ in targets}
                futures.append(future)
        return futures

    @torch.inference_mode()
    def _read(
        self, targets: list[tuple[Any, Any]], earlier: list[Future[None]], mark: object
    ) -> None:
        # Each reader gets a copy of its own, since M*'s nodes may write to their inputs.
        for info, target in targets:
            if target.numel() == 0:
                continue
            rows = None
            if target.ndim > 0:
                first, rest = divmod(info.offset, target[0].nbytes)
                if rest:
                    raise tensorferry.InvalidArgument(
                        f"tensor {info.uuid}: a shard must start at a row"
                    )
                rows = slice(first, first + len(target))
            owner = info.source_session_id
            self.endpoint.get(owner, {"t": rows}, info.uuid, into={"t": target}, stream=mark)
        for read in earlier:
            read.result()

    def get_ready_tensors(self, graph_walk: str | None = None) -> Any:
        """Gives each request's edges in order, up to the first that is unread or has failed.

        M* sends outputs to its client in the order that they are given here. It takes an exception
        as a failure of the batch in flight, which is made of other requests.
        """
        ready: list[Any] = []
        held: list[Any] = []
        blocked = set()
        for one in self.pending:
            if one.request_id not in blocked and one.future is not None:
                if not one.future.done():
                    blocked.add(one.request_id)
                elif error := one.future.exception():
                    blocked.add(one.request_id)
                    self._fail(one.request_id, error)
            (held if one.request_id in blocked else ready).append(one)
        self.pending: list[Any] = ready
        try:
            return super().get_ready_tensors(graph_walk)
        finally:
            self.pending += held

    def _fail(self, request_id: str, error: BaseException) -> None:
        """Has the conductor tear the request down, as M*'s workers do when their own work fails."""
        if request_id in self._failed_requests:
            return
        self._failed_requests.add(request_id)
        text = f"{self.my_entity_id} cannot read a tensor: {type(error).__name__}: {error}"
        _logger.error("request %s fails: %s", request_id, text)
        failure = FailRequests({request_id: text})
        self.communicator.send(
            "conductor", ConductorMessage(ConductorMessageType.FAIL_REQUESTS, failure)
        )
        # The conductor ignores the failure of a request whose last outputs are being read.
        if self.my_entity_id == _OUTPUT_READER:
            self.communicator.send(
                "api_server", APIServerMessage("request_failed", RequestFailed(request_id, text))
            )

    def cleanup_request(self, request_id: str, force: bool = False) -> None:
        super().cleanup_request(request_id, force)
        self._failed_requests.discard(request_id)

    def _cleanup_by_uuid(self, request_id: str, uuid: str) -> None:
        super()._cleanup_by_uuid(request_id, uuid)
        self._reads.pop((request_id, uuid), None)
        if ticket := self._tickets.pop((request_id, uuid), None):
            self.endpoint.drop(ticket)
        if self.tensor_store.check_uuid_presence(request_id, uuid):
            self.tensor_store.remove_tensor(request_id, uuid)


def enable(config: dict[str, Any] | str | None = None) -> None:
    """Has M* use Tensorferry in this process, with these settings, whatever its protocol is."""

    def create(
        protocol: object,
        my_entity_id: str,
        hostname: str,
        device: str,
        communicator: Any,
        **options: Any,
    ) -> TensorferryManager:
        profiles = options.get("enable_prof", False)
        return TensorferryManager(my_entity_id, hostname, device, communicator, profiles, config)

    # M* has no hook, and its modules import the factory by name.
    for name, module in list(sys.modules.items()):
        if name.startswith("mstar.") and hasattr(module, _FACTORY):
            setattr(module, _FACTORY, create)
