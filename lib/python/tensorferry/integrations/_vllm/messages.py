"""What the scheduler tells its workers, and what prefill tells decode."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
)


@dataclass
class Cards(KVConnectorHandshakeMetadata):
    """The ticket of each worker's card, by rank. A card describes the worker's cache.

    A ticket names one run of one process, so it is never mistaken for that of a restarted prefill.
    """

    tickets: dict[int, str]


@dataclass
class Offer:
    """One prompt's cache in prefill, as it goes through the proxy in `kv_transfer_params`."""

    key: str
    digest: str
    cards: list[str]

    def parameters(self) -> dict[str, Any]:
        return {"do_remote_prefill": True, **vars(self)}

    @staticmethod
    def of(parameters: object) -> Offer | None:
        match parameters:
            case {
                "do_remote_prefill": True,
                "key": str(key),
                "digest": str(digest),
                "cards": list(cards),
            }:
                return Offer(key, digest, [str(card) for card in cards])
        return None


@dataclass
class Save:
    key: str
    blocks: list[int]


@dataclass
class Load:
    offer: Offer
    digest: str  # Decode's own.
    first_block: int  # Decode has the prompt's blocks before this one, or needs none of them.
    blocks: list[int]


@dataclass
class Step(KVConnectorMetadata):
    saves: dict[str, Save] = field(default_factory=dict)  # By request.
    loads: dict[str, Load] = field(default_factory=dict)
    losing_blocks: list[str] = field(default_factory=list)  # Their saves must end before the step.
    aborted_saves: list[str] = field(default_factory=list)  # Keys.
    finished_offers: list[Offer] = field(default_factory=list)
