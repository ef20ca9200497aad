"""A KV connector for vLLM, for prefill and decode in separate instances.

Prefill gathers a prompt's blocks into its arena in the step that completes them. What decode reads
is thus a copy that no other request can overwrite, however late it comes.
"""

from __future__ import annotations

import hashlib
import json
import logging
import uuid
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import torch
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorMetadata,
    KVConnectorRole,
)
from vllm.v1.core.kv_cache_utils import resolve_kv_cache_block_sizes
from vllm.v1.kv_cache_interface import group_kernel_blocks

import tensorferry
from tensorferry.integrations._vllm_fingerprint import fingerprint, media_fingerprint

_logger = logging.getLogger("vllm.tensorferry")


@dataclass
class _Transfer:
    key: str
    digest: str = ""
    blocks: list[int] = field(default_factory=list)
    owners: list[str] = field(default_factory=list)  # By rank.
    first_block: int = 0


@dataclass
class _Step(KVConnectorMetadata):
    saves: list[_Transfer] = field(default_factory=list)
    loads: dict[str, _Transfer] = field(default_factory=dict)  # By request.
    unwanted: list[_Transfer] = field(default_factory=list)


class TensorferryConnector(KVConnectorBase_V1):
    """vLLM makes one in its scheduler, and one in each worker."""

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        transfer = vllm_config.kv_transfer_config
        extra = transfer.kv_connector_extra_config
        settings = extra.get("settings", {})
        self._media_settings = media_fingerprint(vllm_config)
        # With context parallelism, the scheduler's blocks are larger than the setting.
        self._block_size: int = resolve_kv_cache_block_sizes(kv_cache_config, vllm_config)[0]
        self._block_count: int = kv_cache_config.num_blocks
        parallel = vllm_config.parallel_config
        speculates = vllm_config.speculative_config is not None
        if transfer.is_kv_producer and speculates and parallel.pipeline_parallel_size > 1:
            raise tensorferry.ConfigError(
                "prefill cannot have both pipeline parallelism and speculative decoding, "
                "since vLLM may then ask only the last stage to save its cache"
            )
        ranks = parallel.world_size
        names = [f"vllm-{transfer.engine_id}-{rank}" for rank in range(ranks)]
        self._owners = names
        if address := transfer.is_kv_producer and extra.get("address"):
            host, _, port = address.rpartition(":")
            first = int(port) + parallel.data_parallel_index * ranks
            self._owners = [f"{host}:{first + rank}" for rank in range(ranks)]

        self._step = _Step()
        self._prefilling: dict[str, Any] = {}
        self._saved: dict[str, _Transfer] = {}
        if role != KVConnectorRole.WORKER:
            return
        self._rank: int = parallel.rank % ranks
        listen = self._owners[self._rank] if address else None
        self._endpoint = tensorferry.Endpoint(names[self._rank], listen=listen, config=settings)
        # Many, since a load from a prefill that has died waits for send_timeout.
        self._readers = ThreadPoolExecutor(64, "tensorferry-load")
        self._loading: dict[str, tuple[_Transfer, Future[None]]] = {}
        self._failed_blocks: set[int] = set()

    # In the scheduler.

    def bind_kv_cache_manager(self, kv_cache_manager: Any) -> None:
        self._manager = kv_cache_manager

    @staticmethod
    def _tokens_of(request: Any) -> list[int] | None:
        """None for a prompt with embeddings, which decode computes for itself."""
        return request.prompt_token_ids if request.prompt_embeds is None else None

    def _digest(self, request: Any) -> str:
        """Of all in a request that its cache depends on."""
        lora = request.lora_request and (request.lora_request.name, request.lora_request.path)
        media = [(one.identifier, self._media_settings) for one in request.mm_features or []]
        return hashlib.sha256(repr((lora, media, self._tokens_of(request))).encode()).hexdigest()

    def _blocks_of(self, request: Any) -> list[int]:
        """Decode computes the last token itself, to have its logits."""
        count = -(-(request.num_prompt_tokens - 1) // self._block_size)
        return list(self._manager.get_block_ids(request.request_id)[0][:count])

    @staticmethod
    def _offered(request: Any) -> _Transfer | None:
        match request.kv_transfer_params:
            case {"do_remote_prefill": True, "key": str(key), "owners": list(owners)}:
                return _Transfer(key, owners=[str(owner) for owner in owners])
        return None

    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int
    ) -> tuple[int, bool]:
        count = request.num_prompt_tokens - 1 - num_computed_tokens
        return (count, True) if count > 0 and self._offered(request) else (0, False)

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        parameters = request.kv_transfer_params or {}
        wanted = parameters.get("do_remote_decode") and self._tokens_of(request)
        if wanted and request.num_prompt_tokens > 1 and request.request_id not in self._saved:
            self._prefilling[request.request_id] = request
        if (load := self._offered(request)) is None:
            return
        parameters["do_remote_prefill"] = False
        if num_external_tokens == 0:
            self._step.unwanted.append(load)
            return
        own = self._blocks_of(request)
        cached = (request.num_prompt_tokens - 1 - num_external_tokens) // self._block_size
        # What has left a sliding window is one block, which all requests share.
        slid_out = own.count(self._manager.block_pool.null_block.block_id)
        load.first_block = max(cached, slid_out)
        load.blocks = own[load.first_block :]
        load.digest = self._digest(request)
        self._step.loads[request.request_id] = load

    def build_connector_meta(self, scheduler_output: Any) -> _Step:
        for name, request in list(self._prefilling.items()):
            scheduled = scheduler_output.num_scheduled_tokens.get(name, 0)
            if scheduled and request.num_computed_tokens + scheduled >= request.num_prompt_tokens:
                save = _Transfer(
                    uuid.uuid4().hex, self._digest(request), self._blocks_of(request), self._owners
                )
                self._step.saves.append(save)
                self._saved[name] = save
                del self._prefilling[name]
        step, self._step = self._step, _Step()
        return step

    def request_finished(
        self, request: Any, block_ids: list[int]
    ) -> tuple[bool, dict[str, Any] | None]:
        self._prefilling.pop(request.request_id, None)
        if never_loaded := self._offered(request):
            self._step.unwanted.append(never_loaded)
        save = self._saved.pop(request.request_id, None)
        if save is None:
            return False, None
        if request.status.name not in ("FINISHED_STOPPED", "FINISHED_LENGTH_CAPPED"):
            self._step.unwanted.append(save)
            return False, None
        return False, {"do_remote_prefill": True, "key": save.key, "owners": save.owners}

    # In a worker.

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        self._fingerprint = fingerprint(self._vllm_config) | {"the block size": self._block_size}
        self._layers = {
            name: group_kernel_blocks(cache, self._block_count) for name, cache in kv_caches.items()
        }

    def _pages(self, transfer: _Transfer) -> dict[str, tensorferry.Pages]:
        return {name: tensorferry.Pages(one, transfer.blocks) for name, one in self._layers.items()}

    def _description(self, transfer: _Transfer) -> dict[str, object]:
        """All that a cache depends on. Decode loads it only if its own description agrees."""
        return self._fingerprint | {"the prompt, its media or its LoRA adapter": transfer.digest}

    def start_load_kv(self, forward_context: Any, **_: Any) -> None:
        step = self._get_connector_metadata()
        stream = torch.cuda.current_stream() if torch.cuda.is_initialized() else None
        for name, load in step.loads.items():
            self._loading[name] = (load, self._readers.submit(self._load, load, stream))
        for transfer in step.unwanted:
            self._readers.submit(self._discard, transfer)

    def _load(self, load: _Transfer, stream: object) -> None:
        if len(load.owners) != len(self._owners):
            raise tensorferry.ConfigError("prefill and decode have different numbers of workers")
        rows = dict.fromkeys(self._layers, slice(load.first_block, None))
        with self._endpoint.get(load.owners[self._rank], rows, load.key) as message:
            saved, own = json.loads(message.meta), self._description(load)
            if differences := [name for name in own if saved.get(name) != own[name]]:
                raise tensorferry.InvalidArgument(
                    f"prefill and decode differ in {'; '.join(differences)}"
                )
            message.copy_to(self._pages(load), stream).wait()

    def _discard(self, transfer: _Transfer) -> None:
        """A ticket ends with its one read, even of no rows."""
        nothing = {next(iter(self._layers)): slice(0, 0)}
        self._endpoint.get(transfer.owners[self._rank], nothing, transfer.key)

    def wait_for_layer_load(self, layer_name: str) -> None:
        """A request is not scheduled until its load has ended."""

    def save_kv_layer(self, layer_name: str, kv_layer: Any, attn_metadata: Any, **_: Any) -> None:
        """All layers are gathered at once, after the step."""

    def wait_for_save(self) -> None:
        for save in self._get_connector_metadata().saves:
            meta = json.dumps(self._description(save)).encode()
            try:
                self._endpoint.put(self._pages(save), key=save.key, meta=meta)
            except tensorferry.Error as error:
                _logger.error("cannot save a KV cache, so its load will fail: %s", error)

    def get_finished(self, finished_req_ids: set[str]) -> tuple[None, set[str]]:
        ended = {name for name, (_, future) in self._loading.items() if future.done()}
        for name in ended:
            load, future = self._loading.pop(name)
            if error := future.exception():
                _logger.error("cannot load the KV cache of %r: %s", name, error)
                self._failed_blocks.update(load.blocks)
        return None, ended

    def get_block_ids_with_load_errors(self) -> set[int]:
        failed, self._failed_blocks = self._failed_blocks, set()
        return failed

    def shutdown(self) -> None:
        if self.role == KVConnectorRole.WORKER:
            self._endpoint.close()
            self._readers.shutdown(cancel_futures=True)
