"""The parts of vLLM's configuration that decide what a KV cache holds and how it is laid out.

vLLM's own hashes do not serve: they also cover settings in which prefill and decode rightly
differ, such as `max_model_len`.
"""

from __future__ import annotations

import hashlib
import platform
from pathlib import Path
from typing import Any

import torch
import vllm
from vllm.config.utils import hash_factors, normalize_value
from vllm.distributed.kv_transfer.kv_connector.utils import get_current_attn_backends
from vllm.platforms import current_platform

_WEIGHT_SAMPLES = 512
_SAMPLE_BYTES = 4096


def fingerprint(config: Any) -> dict[str, str]:
    """A hash for each part, under the name that an error gives it. Call it in a worker."""
    model, cache, attention = config.model_config, config.cache_config, config.attention_config
    parts = {
        "vLLM's version": vllm.__version__,
        "the model": _identity(model),
        "the weights": config.load_config.load_format == "dummy" or _sample_weights(model),
        "the model's config or hf_overrides": [
            {**one.to_dict(), "transformers_version": None}
            for one in (model.hf_config, model.hf_text_config)
        ],
        "the RoPE factors that max_model_len selects": _uses_long_rope(model),
        "the cache's dtype": [
            cache.cache_dtype,
            cache.kv_cache_dtype_skip_layers,
            attention.indexer_kv_dtype,
        ],
        "the cache's layout": cache.kv_cache_layout,
        "the attention backend": [
            [backend.get_name() for backend in get_current_attn_backends(config)],
            attention.backend_per_kind,
            attention.use_non_causal,
        ],
        "the hardware": _hardware(),
        "parallelism or its interleave size": _parallelism(config.parallel_config),
    }
    # A decode with no draft model reads none of the draft's layers, and so does not compare this.
    if (speculation := config.speculative_config) and speculation.uses_draft_kv_cache():
        parts["the draft model"] = [
            _identity(speculation.draft_model_config),
            speculation.method,
            speculation.parallel_drafting,
            speculation.kv_cache_dtype or cache.cache_dtype,
        ]
    return {name: _hash(value) for name, value in parts.items()}


def media_fingerprint(config: Any) -> str:
    """A hash of the settings that matter only to prompts with images, video or audio."""
    media = config.model_config.multimodal_config
    names = ("mm_processor_kwargs", "media_io_kwargs", "video_pruning_rate", "video_pruning_method")
    return _hash(media and [getattr(media, name) for name in names])


def _hash(value: object) -> str:
    return str(hash_factors({"value": normalize_value(value)}))[:16]


def _identity(model: Any) -> list[object]:
    # vLLM has by now resolved the revision of a model on the Hub to a commit.
    names = [model.model, model.model_weights, model.revision, model.code_revision]
    code = [model.model_impl, model.model_class_overrides]
    return [*names, *code, model.dtype, model.quantization, model.quantization_config]


def _sample_weights(model: Any) -> str:
    """Tells apart the versions that one local path holds on different nodes or at different times.

    Reading all of the weights again could take minutes, so this reads 2 MiB, evenly spread.
    """
    directory = Path(model.model_weights or model.model)
    files = sorted(directory.glob("*.safetensors")) or sorted(directory.glob("*model*.bin"))
    digest = hashlib.sha256()
    for path in files:
        size, count = path.stat().st_size, max(2, _WEIGHT_SAMPLES // len(files))
        with path.open("rb", buffering=0) as file:
            for index in range(count):
                file.seek(size * index // count)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()


def _uses_long_rope(model: Any) -> bool:
    """LongRoPE has two sets of factors, and vLLM uses one of them for every position."""
    rope = getattr(model.hf_text_config, "rope_parameters", None) or {}
    by_layer_type = [value for value in rope.values() if isinstance(value, dict)]
    return any(
        one.get("rope_type") == "longrope"
        and model.max_model_len > one["original_max_position_embeddings"]
        for one in (rope, *by_layer_type)
    )


def _hardware() -> list[object]:
    """One backend may pack a block differently for each instruction set."""
    if current_platform.is_cpu():
        return [platform.machine(), torch.cpu._is_amx_tile_supported()]
    return [current_platform.device_name, current_platform.get_device_capability()]


def _parallelism(parallel: Any) -> list[int]:
    context = [parallel.prefill_context_parallel_size, parallel.decode_context_parallel_size]
    # Context parallelism deals tokens out to the ranks, so only without it can heads be regrouped.
    dealt = [parallel.tensor_parallel_size, parallel.cp_kv_cache_interleave_size]
    return [parallel.pipeline_parallel_size, *context, *(dealt if max(context) > 1 else [])]
