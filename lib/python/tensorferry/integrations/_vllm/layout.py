"""How a worker's cache is laid out, and which of prefill's heads a worker of decode needs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from vllm.v1 import kv_cache_interface as specs

from tensorferry.errors import ConfigError

# Large enough that a ticket's cost is small beside its copy.
_PART_BYTES = 16 << 20
_WHOLE = (specs.FullAttentionSpec, specs.MLAAttentionSpec)
_WINDOWED = (specs.SlidingWindowSpec, specs.ChunkedLocalAttentionSpec)


@dataclass
class Layer:
    shape: list[int]  # Of one block. It ends with heads, tokens, and a token's keys and values.
    block_bytes: int
    has_plain_heads: bool  # Some backends put other things on that axis.

    @property
    def heads(self) -> int:
        return self.shape[-3]


@dataclass(frozen=True)
class Share:
    """The heads of one layer that one of prefill's ranks has for this worker."""

    rank: int
    theirs: tuple[int, int]
    ours: tuple[int, int]


def layer_specs(kv_cache_config: Any) -> dict[str, Any]:
    return {
        name: getattr(group.kv_cache_spec, "kv_cache_specs", {}).get(name, group.kv_cache_spec)
        for group in kv_cache_config.kv_cache_groups
        for name in group.layer_names
    }


def describe(cache: Any, spec: Any) -> Layer:
    return Layer(list(cache.shape[1:]), cache[0].nbytes, cache.shape[-3] == spec.num_kv_heads)


def frees_blocks_early(kv_cache_config: Any) -> bool:
    """Whether a request gives up the blocks that have left its window."""
    return any(isinstance(spec, _WINDOWED) for spec in layer_specs(kv_cache_config).values())


def refuse_unsupported(config: Any, kv_cache_config: Any) -> None:
    kinds = {type(spec) for spec in layer_specs(kv_cache_config).values()}
    pipelined = config.parallel_config.pipeline_parallel_size > 1
    device = config.device_config.device_type
    if others := sorted(kind.__name__ for kind in kinds - {*_WHOLE, *_WINDOWED}):
        why = f"it has layers that keep a {' or a '.join(others)}"
    elif (groups := len(kv_cache_config.kv_cache_groups)) != 1:
        why = f"its cache has {groups} groups of layers, and the connector takes one"
    elif config.kv_transfer_config.is_kv_producer and config.speculative_config and pipelined:
        why = "with both pipeline parallelism and speculative decoding, only the last stage saves"
    elif device not in ("cpu", "cuda") or (device == "cuda" and torch.version.hip):
        why = "its cache is neither on the host nor on a CUDA device"
    else:
        return
    raise ConfigError(f"TensorferryConnector cannot serve {config.model_config.model}: {why}")


def parts_of(layers: dict[str, Layer], blocks: int) -> list[list[str]]:
    """The layers of each ticket in which one rank saves that many blocks."""
    parts: list[list[str]] = []
    size = _PART_BYTES
    for name, layer in layers.items():
        if size >= _PART_BYTES:
            parts.append([])
            size = 0
        parts[-1].append(name)
        size += layer.block_bytes * blocks
    return parts


def shares_of(ours: Layer, theirs: Layer, rank: int, our_size: int, their_size: int) -> list[Share]:
    """Where the heads of tensor-parallel `rank` are, given the two tensor-parallel sizes.

    vLLM deals a layer's heads out in order, and repeats each if there are more ranks than heads.
    """
    if our_size == their_size:
        return [Share(rank, (0, theirs.heads), (0, ours.heads))]
    totals = {
        one.heads * size for one, size in ((ours, our_size), (theirs, their_size)) if one.heads > 1
    }
    if len(totals) > 1 or not (ours.has_plain_heads and theirs.has_plain_heads):
        raise ConfigError("this attention backend needs the same tensor-parallel size in both")
    if not totals:
        return [Share(rank * their_size // our_size, (0, 1), (0, 1))]
    (total,) = totals
    shares, first, done = [], rank * total // our_size, 0
    while done < ours.heads:
        start = (first + done) % theirs.heads
        count = min(ours.heads - done, theirs.heads - start)
        holder = (first + done) * their_size // total
        shares.append(Share(holder, (start, start + count), (done, done + count)))
        done += count
    return shares
