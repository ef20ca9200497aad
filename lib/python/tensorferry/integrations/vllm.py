"""A KV connector for vLLM, for prefill and decode in separate instances.

Prefill copies a prompt's blocks to its arena, layer by layer, while the model runs. What decode
reads is thus a copy that no other request can overwrite, however late it comes.
"""

from __future__ import annotations

from typing import Any

import torch
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorRole,
    KVConnectorTransferResults,
)
from vllm.distributed.parallel_state import get_pcp_group
from vllm.v1.core.kv_cache_utils import resolve_kv_cache_block_sizes

from tensorferry.integrations._vllm import layout
from tensorferry.integrations._vllm.loader import Loader
from tensorferry.integrations._vllm.messages import Cards, Step
from tensorferry.integrations._vllm.saver import Saver
from tensorferry.integrations._vllm.scheduler import Planner
from tensorferry.integrations._vllm.worker import Worker


class TensorferryConnector(KVConnectorBase_V1):
    """vLLM makes one in its scheduler, and one in each worker."""

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        layout.refuse_unsupported(vllm_config, kv_cache_config)
        # With context parallelism, the scheduler's blocks are larger than the setting.
        self._block_size: int = resolve_kv_cache_block_sizes(kv_cache_config, vllm_config)[0]
        # With these a step runs a layer several times, so its first run need not complete it.
        self._saves_by_layer = not (
            vllm_config.speculative_config or vllm_config.parallel_config.use_ubatching
        )
        if role == KVConnectorRole.SCHEDULER:
            frees_blocks_early = layout.frees_blocks_early(kv_cache_config)
            self._planner = Planner(vllm_config, self._block_size, frees_blocks_early)

    # In the scheduler.

    def bind_kv_cache_manager(self, kv_cache_manager: Any) -> None:
        self._planner.manager = kv_cache_manager

    def set_xfer_handshake_metadata_pp_aware(self, metadata: dict[Any, Cards]) -> None:
        tickets = {rank: one for cards in metadata.values() for rank, one in cards.tickets.items()}
        self._planner.cards = [tickets[rank] for rank in range(len(tickets))]

    def on_new_request(self, request: Any) -> None:
        self._planner.add(request)

    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int
    ) -> tuple[int, bool]:
        count = self._planner.tokens_to_load(request, num_computed_tokens)
        return count, count > 0

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        self._planner.on_allocated(request, num_external_tokens)

    def build_connector_meta(self, scheduler_output: Any) -> Step:
        return self._planner.next_step(scheduler_output)

    def update_connector_output(self, connector_output: Any) -> None:
        self._planner.on_loaded(connector_output.finished_recving or set())

    def request_finished(
        self, request: Any, block_ids: list[int]
    ) -> tuple[bool, dict[str, Any] | None]:
        return self._planner.finish(request)

    def has_pending_push_work(self) -> bool:
        return self._planner.needs_a_step()

    # In a worker.

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        self._worker = Worker(self._vllm_config, self._kv_cache_config, self._block_size, kv_caches)
        self._saver = Saver(self._worker)
        self._loader = Loader(self._worker)

    def get_handshake_metadata(self) -> Cards:
        tickets: list[Any] = [(self._worker.rank, self._worker.card)]
        # Of the ranks that differ only in their prefill context, vLLM may pass on one's answer.
        if (size := self._vllm_config.parallel_config.prefill_context_parallel_size) > 1:
            own, tickets = tickets[0], [None] * size
            torch.distributed.all_gather_object(tickets, own, get_pcp_group().cpu_group)
        return Cards(dict(tickets))

    def handle_preemptions(self, kv_connector_metadata: Step) -> None:
        self._saver.before_step(kv_connector_metadata)

    def bind_connector_metadata(self, connector_metadata: Step) -> None:
        super().bind_connector_metadata(connector_metadata)
        self._saver.begin_step(connector_metadata)

    def start_load_kv(self, forward_context: Any, **_: Any) -> None:
        self._loader.start(self._get_connector_metadata())

    def wait_for_layer_load(self, layer_name: str) -> None:
        """A request is not scheduled until its load has ended."""

    def save_kv_layer(self, layer_name: str, kv_layer: Any, attn_metadata: Any, **_: Any) -> None:
        if self._saves_by_layer:
            self._saver.on_computed(layer_name)

    def wait_for_save(self) -> None:
        """It waits for nothing, since a request keeps its blocks until they have been saved."""
        self._saver.end_step()

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        loaded = self._loader.take_ended(finished_req_ids)
        failed = {name for name, succeeded in loaded.items() if not succeeded}
        saved = self._saver.take_finished(finished_req_ids)
        return KVConnectorTransferResults(saved, set(loaded), failed)

    def shutdown(self) -> None:
        if hasattr(self, "_worker"):
            try:
                self._worker.endpoint.close()
            finally:
                self._saver.close()
                self._loader.close()
