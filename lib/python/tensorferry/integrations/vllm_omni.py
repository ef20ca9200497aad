"""A connector for vLLM-Omni, which finds it by entry point."""

from __future__ import annotations

import collections
import itertools
import logging
import os
import threading
import time
from typing import Any

import torch
from vllm_omni.distributed.omni_connectors.connectors.base import OmniConnectorBase
from vllm_omni.distributed.omni_connectors.factory import OmniConnectorFactory
from vllm_omni.distributed.omni_connectors.utils import serialization

import tensorferry
from tensorferry import _dtypes

NAME = "TensorferryConnector"
_PLACE = "__tensorferry__"
_logger = logging.getLogger("tensorferry")

# By key, and oldest first: when each expires, its owner and its ticket.
_Payloads = collections.OrderedDict[str, tuple[float, tensorferry.Endpoint, bytes]]

# One process builds several connectors, and they share its endpoints.
_lock = threading.Lock()
_endpoints: dict[tuple[int, str, str | None], tensorferry.Endpoint] = {}


class _Encoder(serialization.OmniMsgpackEncoder):
    """The engine's own, but tensors and arrays stay out of the bytes."""

    def __init__(self) -> None:
        super().__init__()
        self._tensors: dict[str, Any] = {}

    def split(self, data: Any) -> dict[str, Any]:
        try:
            return {"rest": memoryview(self.encode(data)), **self._tensors}
        finally:
            self._tensors.clear()  # This object is in a cycle, and would keep them alive.

    def _set_aside(self, value: Any, kind: str) -> dict[str, Any]:
        name = str(len(self._tensors))
        self._tensors[name] = value
        return {_PLACE: [name, kind]}

    def _encode_tensor(self, tensor: Any) -> dict[str, Any]:
        return self._set_aside(tensor, "torch")

    def _encode_ndarray(self, array: Any) -> Any:
        is_numeric = array.dtype.name in _dtypes.BY_NAME
        return self._set_aside(array, "numpy") if is_numeric else super()._encode_ndarray(array)


class _Decoder(serialization.OmniMsgpackDecoder):
    def __init__(self, message: tensorferry.Message) -> None:
        super().__init__()
        self._message = message

    def _post_process(self, value: Any) -> Any:
        if not isinstance(value, dict) or _PLACE not in value:
            return super()._post_process(value)
        name, kind = value[_PLACE]
        return self._message[name].torch() if kind == "torch" else self._message[name].numpy()


def _as_kv_cache(data: Any) -> dict[str, Any] | None:
    """The engine joins a KV cache into one run of bytes. Its other payloads are structures."""
    if isinstance(data, bytes):
        return {"bytes": memoryview(data)}
    is_packed = isinstance(data, torch.Tensor) and data.dtype == torch.uint8 and data.ndim == 1
    return {"packed": data} if is_packed else None


def _decode(message: tensorferry.Message) -> Any:
    if "bytes" in message:
        return message["bytes"].raw().tobytes()
    if "packed" not in message:
        return _Decoder(message).decode(message["rest"].raw().data)
    packed = message["packed"].torch()
    # With these two the engine reads it in place, and does not first copy it to bytes.
    packed.tensor, packed.release = packed.detach(), lambda: None
    return packed


class TensorferryConnector(OmniConnectorBase):
    """A payload is a ticket for one reader. Each process that puts for a stage has a number."""

    supports_raw_data = True

    def __init__(self, config: dict[str, Any]) -> None:
        self.config = config
        self.stage_id = config.get("stage_id", -1)
        self._settings = {"group": "vllm-omni", **config.get("settings", {})}
        self._addresses = {str(stage): at for stage, at in config.get("addresses", {}).items()}
        self._senders = int(config.get("senders", 1))
        self._ttl = float(config.get("ttl", 300))
        # A stage whose KV cache has expired goes on without it and reports no error, so a cache
        # must outlast any queue.
        self._kv_ttl = float(config.get("kv_ttl", 86400))
        self._put: dict[float, _Payloads] = {
            ttl: collections.OrderedDict() for ttl in (self._ttl, self._kv_ttl)
        }
        self._counts: collections.Counter[str] = collections.Counter()

    def _owner(self, stage: str, place: int) -> str:
        if stage not in self._addresses:
            return f"stage-{stage}-{place}"
        host, _, port = self._addresses[stage].rpartition(":")
        return f"{host}:{int(port) + place}"

    def _start(self, stage: str | None) -> tensorferry.Endpoint:
        if stage is None:
            return tensorferry.Endpoint(config=self._settings)
        for place in itertools.count():
            listen = self._owner(stage, place) if stage in self._addresses else None
            try:
                return tensorferry.Endpoint(
                    f"stage-{stage}-{place}", listen=listen, config=self._settings
                )
            except tensorferry.ConfigError as error:
                if place + 1 >= self._senders:
                    hint = "If several processes put for this stage, raise `senders`"
                    raise tensorferry.ConfigError(f"{error}. {hint}") from None
        raise AssertionError

    def _endpoint(self, stage: str | None) -> tensorferry.Endpoint:
        """The one that puts for a stage, or with None the one that gets."""
        key = (os.getpid(), self._settings["group"], stage)
        with _lock:
            if key not in _endpoints:
                _endpoints[key] = self._start(stage)
            return _endpoints[key]

    def put(
        self, from_stage: str, to_stage: str, put_key: str, data: Any
    ) -> tuple[bool, int, dict[str, Any] | None]:
        cache = _as_kv_cache(data)
        ttl = self._kv_ttl if cache else self._ttl
        try:
            tensors = cache or _Encoder().split(data)
            endpoint = self._endpoint(str(from_stage))
            self.cleanup(put_key)
            ticket = endpoint.put(tensors, key=put_key, ttl=ttl)
        except (tensorferry.Error, TypeError) as error:
            _logger.error("cannot put %r: %s", put_key, error)
            self._counts["errors"] += 1
            return False, 0, None
        with _lock:
            payloads = self._put[ttl]
            payloads[put_key] = (time.monotonic() + ttl, endpoint, ticket)
            while payloads and next(iter(payloads.values()))[0] < time.monotonic():
                payloads.popitem(last=False)
        size = sum(tensor.nbytes for tensor in tensors.values())
        self._counts.update(puts=1, bytes_transferred=size)
        return True, size, {"ticket": ticket.hex(), "size": size}

    def get(
        self, from_stage: str, to_stage: str, get_key: str, metadata: dict[str, Any] | None = None
    ) -> tuple[Any, int] | None:
        return self._get(str(from_stage), get_key, metadata, None)

    def get_with_deadline(
        self,
        from_stage: str,
        to_stage: str,
        get_key: str,
        metadata: dict[str, Any] | None = None,
        *,
        deadline: float,
    ) -> tuple[Any, int] | None:
        left = deadline - time.monotonic()
        return self._get(str(from_stage), get_key, metadata, left) if left > 0 else None

    def _find(self, stage: str, key: str, timeout: float | None) -> tensorferry.Message | None:
        failure = None
        for place in range(self._senders):
            try:
                if message := self._endpoint(None).try_get(
                    self._owner(stage, place), key, timeout=timeout
                ):
                    return message
            except tensorferry.Error as error:
                failure = error  # Another sender may have put the same key since.
        if failure is not None:
            raise failure
        return None

    def _get(
        self, stage: str, key: str, metadata: Any, timeout: float | None
    ) -> tuple[Any, int] | None:
        about = (metadata or {}).get(key, metadata) or {}
        endpoint = self._endpoint(None)
        try:
            message = (
                endpoint.get(bytes.fromhex(about["ticket"]), timeout=timeout)
                if "ticket" in about
                else self._find(stage, key, timeout)
            )
        except tensorferry.Error as error:
            _logger.error("cannot get %r: %s", key, error)
            self._counts["errors"] += 1
            return None
        if message is None:
            return None
        self._counts["gets"] += 1
        return _decode(message), message.nbytes

    def cleanup(self, request_id: str) -> None:
        """Drops exactly this key. A request's other chunks may yet be read."""
        with _lock:
            entries = [payloads.pop(request_id, None) for payloads in self._put.values()]
        for _, endpoint, ticket in filter(None, entries):
            endpoint.drop(ticket)

    def health(self) -> dict[str, Any]:
        with _lock:
            own = [endpoint for key, endpoint in _endpoints.items() if key[0] == os.getpid()]
        slots = sum(endpoint.stats()["arena_live_slots"] for endpoint in own)
        return {"status": "healthy", "arena_live_slots": slots, **self._counts}

    def close(self) -> None:
        # Without the lock, since the garbage collector can call this while it is held.
        for payloads in getattr(self, "_put", {}).values():
            while payloads:
                _, (_, endpoint, ticket) = payloads.popitem()
                endpoint.drop(ticket)


def register() -> None:
    if NAME not in OmniConnectorFactory.list_registered_connectors():
        OmniConnectorFactory.register_connector(NAME, TensorferryConnector)
