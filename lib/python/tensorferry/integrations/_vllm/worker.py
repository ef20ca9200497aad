"""What saving and loading share in one of vLLM's workers: its cache, its endpoint and its card."""

from __future__ import annotations

import json
from dataclasses import asdict
from typing import Any

from vllm.utils.network_utils import get_ip
from vllm.v1.kv_cache_interface import group_kernel_blocks

import tensorferry
from tensorferry import _core, _settings
from tensorferry.integrations._vllm import layout
from tensorferry.integrations._vllm.fingerprint import fingerprint

_FOR_GOOD = 100 * 365 * 86400


class Worker:
    def __init__(
        self, config: Any, kv_cache_config: Any, block_size: int, caches: dict[str, Any]
    ) -> None:
        parallel = config.parallel_config
        self.ranks: int = parallel.world_size
        self.rank: int = parallel.rank % self.ranks
        self.tensor_parallel_size: int = parallel.tensor_parallel_size
        self.fingerprint = fingerprint(config) | {"the block size": block_size}
        # A layer that reads another's cache has no spec.
        specs = layout.layer_specs(kv_cache_config)
        self.caches = {
            name: group_kernel_blocks(caches[name], kv_cache_config.num_blocks) for name in specs
        }
        self.layers = {name: layout.describe(self.caches[name], specs[name]) for name in specs}
        self._gpu: int | None = next(
            (one.device.index for one in self.caches.values() if one.is_cuda), None
        )
        self.endpoint = self._open(config)
        card = {
            "fingerprint": self.fingerprint,
            "tensor_parallel_size": self.tensor_parallel_size,
            "layers": {name: asdict(layer) for name, layer in self.layers.items()},
        }
        self.card = self.endpoint.put(
            {}, meta=json.dumps(card).encode(), readers=None, ttl=_FOR_GOOD
        ).hex()

    def mark(self) -> tensorferry.StreamMark | None:
        """The work that the model has queued so far. Call it on the model's thread."""
        return None if self._gpu is None else tensorferry.mark_stream(self._gpu)

    def _open(self, config: Any) -> tensorferry.Endpoint:
        """Each rank has its own GPU, and the next port after each that the settings name."""
        transfer = config.kv_transfer_config
        place = config.parallel_config.data_parallel_index * self.ranks + self.rank
        file, settings = _settings.split(transfer.kv_connector_extra_config.get("settings"))
        if address := transfer.is_kv_producer and transfer.kv_connector_extra_config.get("address"):
            settings["listen"] = (
                address.replace("{host}", _own_host()) if "{host}" in address else address
            )
        for key in ("listen", "advertise", "tcp.listen", "metrics.listen"):
            host, _, port = _core.read_setting(file, settings, key).rpartition(":")
            if port.isdecimal() and int(port):
                settings[key] = f"{host}:{int(port) + place}"
        if self._gpu is not None:
            settings["cuda.device"] = str(self._gpu)
        return tensorferry.Endpoint._with(file, settings, f"vllm-{transfer.engine_id}-{self.rank}")


def _own_host() -> str:
    host: str = get_ip()
    return f"[{host}]" if ":" in host else host
