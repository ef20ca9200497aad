"""The connector in vLLM's scheduler: which blocks each step saves, loads and lets go."""

from __future__ import annotations

import collections
import hashlib
import uuid
from typing import Any

from tensorferry.integrations._vllm.fingerprint import media_fingerprint
from tensorferry.integrations._vllm.messages import Load, Offer, Save, Step


class Planner:
    def __init__(self, config: Any, block_size: int, frees_blocks_early: bool) -> None:
        self.cards: list[str] = []
        self.manager: Any = None
        self._block_size = block_size
        self._frees_blocks_early = frees_blocks_early
        self._media_settings = media_fingerprint(config)
        self._step = Step()
        # These are all by request.
        self._prefilling: dict[str, Any] = {}
        self._saved: dict[str, Offer] = {}
        self._offered: dict[str, Offer] = {}
        self._loading: dict[str, Offer] = {}
        # By key. With `n` above 1, several requests have the same offer.
        self._users: collections.Counter[str] = collections.Counter()

    def add(self, request: Any) -> None:
        if offer := Offer.of(request.kv_transfer_params):
            self._offered[request.request_id] = offer
            self._users[offer.key] += 1

    def tokens_to_load(self, request: Any, computed: int) -> int:
        """Decode computes the last token itself, to have its logits."""
        count: int = request.num_prompt_tokens - 1 - computed
        return max(count, 0) if request.request_id in self._offered else 0

    def on_allocated(self, request: Any, tokens_to_load: int) -> None:
        name = request.request_id
        wanted = (request.kv_transfer_params or {}).get("do_remote_decode") and _tokens_of(request)
        if wanted and request.num_prompt_tokens > 1 and name not in self._saved:
            self._prefilling[name] = request
        offer = self._offered.pop(name, None)
        if offer is None or tokens_to_load == 0:
            self._let_go(offer)
            return
        own = self._blocks_of(request)
        cached = (request.num_prompt_tokens - 1 - tokens_to_load) // self._block_size
        # What has left a sliding window is one block, which all requests share.
        first = max(cached, own.count(self.manager.block_pool.null_block.block_id))
        self._step.loads[name] = Load(offer, self._digest(request), first, own[first:])
        self._loading[name] = offer

    def next_step(self, scheduled: Any) -> Step:
        losing = self._saved if self._frees_blocks_early else scheduled.preempted_req_ids or ()
        self._step.losing_blocks += [name for name in losing if name in self._saved]
        for name, request in list(self._prefilling.items()):
            tokens = scheduled.num_scheduled_tokens.get(name, 0)
            if tokens and request.num_computed_tokens + tokens >= request.num_prompt_tokens:
                offer = Offer(uuid.uuid4().hex, self._digest(request), self.cards)
                self._step.saves[name] = Save(offer.key, self._blocks_of(request))
                self._saved[name] = offer
                del self._prefilling[name]
        step, self._step = self._step, Step()
        return step

    def on_loaded(self, names: set[str]) -> None:
        """Every rank has ended these requests' loads."""
        for name in names:
            self._let_go(self._loading.pop(name, None))

    def finish(self, request: Any) -> tuple[bool, dict[str, Any] | None]:
        """Whether its blocks must stay until the workers have saved them, and what decode needs."""
        name = request.request_id
        self._prefilling.pop(name, None)
        self._let_go(self._offered.pop(name, None))
        offer = self._saved.pop(name, None)
        if offer is None:
            return False, None
        if self._frees_blocks_early or request.num_preemptions:
            self._step.losing_blocks.append(name)
        if request.status.name in ("FINISHED_STOPPED", "FINISHED_LENGTH_CAPPED"):
            return True, offer.parameters()
        self._step.aborted_saves.append(offer.key)
        return True, None

    def needs_a_step(self) -> bool:
        return bool(self._step.finished_offers)

    def _let_go(self, offer: Offer | None) -> None:
        if offer is None:
            return
        self._users[offer.key] -= 1
        if not self._users[offer.key]:
            del self._users[offer.key]
            self._step.finished_offers.append(offer)

    def _digest(self, request: Any) -> str:
        """Of all in a request that its cache depends on."""
        lora = request.lora_request and (request.lora_request.name, request.lora_request.path)
        media = [(one.identifier, self._media_settings) for one in request.mm_features or []]
        return hashlib.sha256(repr((lora, media, _tokens_of(request))).encode()).hexdigest()

    def _blocks_of(self, request: Any) -> list[int]:
        count = -(-(request.num_prompt_tokens - 1) // self._block_size)
        return list(self.manager.get_block_ids(request.request_id)[0][:count])


def _tokens_of(request: Any) -> list[int] | None:
    """None for a prompt with embeddings, which decode computes for itself."""
    return request.prompt_token_ids if request.prompt_embeds is None else None
