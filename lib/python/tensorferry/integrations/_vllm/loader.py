"""Decode's side: each load runs on a thread of its own, and the model's stream waits for none."""

from __future__ import annotations

import collections
import contextlib
import functools
import json
import logging
import threading
from dataclasses import dataclass, field
from typing import Any

import numpy as np

import tensorferry
from tensorferry.integrations._vllm import layout
from tensorferry.integrations._vllm.messages import Load, Offer, Step
from tensorferry.integrations._vllm.worker import Worker

_logger = logging.getLogger("vllm.tensorferry")
_REMEMBERED_CARDS = 4096
# A prefill that cannot be told in this time frees the cache after its `ttl`.
_RELEASE_SECONDS = 5


@dataclass
class _Card:
    peer: tensorferry.Peer
    fingerprint: dict[str, object]
    tensor_parallel_size: int
    layers: dict[str, layout.Layer]


@dataclass
class _Loading:
    thread: threading.Thread = field(init=False)
    aborted: bool = False
    succeeded: bool = False


class Loader:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._loadings: dict[str, _Loading] = {}  # By request.
        self._card = functools.lru_cache(_REMEMBERED_CARDS)(self._fetch_card)

    def start(self, step: Step) -> None:
        # Earlier steps may still be using these blocks for their last owners.
        mark = self._worker.mark() if step.loads else None
        for name, load in step.loads.items():
            loading = self._loadings[name] = _Loading()
            loading.thread = _spawn(self._run, name, load, loading, mark)
        for offer in step.finished_offers if self._worker.rank == 0 else ():
            _spawn(self._release, offer)

    def take_ended(self, finished_requests: set[str]) -> dict[str, bool]:
        """The requests whose blocks are no longer written, and whether each has its cache."""
        for name in finished_requests & self._loadings.keys():
            self._loadings[name].aborted = True
        ended = [name for name, loading in self._loadings.items() if not loading.thread.is_alive()]
        return {name: self._loadings.pop(name).succeeded for name in ended}

    def close(self) -> None:
        for loading in self._loadings.values():
            loading.thread.join()

    def _fetch_card(self, ticket: str) -> _Card:
        message = self._worker.endpoint.get(bytes.fromhex(ticket))
        card = json.loads(message.meta)
        layers = {name: layout.Layer(**layer) for name, layer in card["layers"].items()}
        return _Card(message.sender, card["fingerprint"], card["tensor_parallel_size"], layers)

    def _run(
        self, name: str, load: Load, loading: _Loading, mark: tensorferry.StreamMark | None
    ) -> None:
        try:
            for peer, key, select, into in self._plan(load):
                if loading.aborted:
                    return
                self._worker.endpoint.get(peer, select, key, into=into, stream=mark)
            loading.succeeded = True
        except Exception as error:
            _logger.error("cannot load the KV cache of %r: %s", name, error)

    def _plan(self, load: Load) -> list[tuple[tensorferry.Peer, str, Any, Any]]:
        """The gets of a load, in the order in which prefill saves their layers."""
        worker, cards = self._worker, load.offer.cards
        stages = worker.ranks // worker.tensor_parallel_size
        stage, rank = divmod(worker.rank, worker.tensor_parallel_size)
        nearest = self._card(cards[worker.rank * len(cards) // worker.ranks])
        self._require_match(load, nearest)
        size = nearest.tensor_parallel_size
        if len(cards) != stages * size:
            raise tensorferry.InvalidArgument("its kv_transfer_params lack some of prefill's ranks")

        blocks = np.array(load.blocks, np.int64)
        gets = []
        for index, part in enumerate(
            layout.parts_of(nearest.layers, load.first_block + len(blocks))
        ):
            by_rank: dict[int, tuple[Any, Any]] = collections.defaultdict(lambda: ({}, {}))
            for name in filter(worker.layers.__contains__, part):
                cache = worker.caches[name]
                between = (slice(None),) * (cache.ndim - 4)
                for share in layout.shares_of(
                    worker.layers[name],
                    nearest.layers[name],
                    rank,
                    worker.tensor_parallel_size,
                    size,
                ):
                    select, into = by_rank[share.rank]
                    select[name] = (slice(load.first_block, None), *between, slice(*share.theirs))
                    into[name] = tensorferry.Pages(cache[..., slice(*share.ours), :, :], blocks)
            for holder, (select, into) in by_rank.items():
                card = self._card(cards[stage * size + holder])
                self._require_match(load, card)
                gets.append((card.peer, f"{load.offer.key}/{index}", select, into))
        return gets

    def _require_match(self, load: Load, card: _Card) -> None:
        own = self._worker.fingerprint
        differences = [name for name in own if card.fingerprint.get(name) != own[name]]
        if load.digest != load.offer.digest:
            differences.append("the prompt, its media or its LoRA adapter")
        if not self._worker.layers.keys() <= card.layers.keys():
            differences.append("the layers that a rank has")
        if differences:
            raise tensorferry.InvalidArgument(
                f"prefill and decode differ in {'; '.join(differences)}"
            )

    def _release(self, offer: Offer) -> None:
        """A cancel reaches the peers that its request has touched, so this first touches all."""
        endpoint = self._worker.endpoint
        with contextlib.suppress(tensorferry.Error, ValueError):
            peers = [self._card(ticket).peer for ticket in offer.cards]
            endpoint.send(peers, {}, offer.key, timeout=_RELEASE_SECONDS).outcomes(_RELEASE_SECONDS)
        with contextlib.suppress(tensorferry.Error):
            endpoint.cancel(offer.key)


def _spawn(function: Any, *arguments: object) -> threading.Thread:
    """No pool, since the loads from a prefill that hangs would fill it."""
    thread = threading.Thread(None, function, "tensorferry-load", arguments, daemon=True)
    thread.start()
    return thread
