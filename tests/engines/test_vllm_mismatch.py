"""Decode loads a cache only from a prefill that would have computed the same one.

It uses vLLM's own configuration and scheduler. Random values stand for the model's work.
"""

import contextlib
import json
import logging

import pytest
import torch
import vllm
from safetensors.torch import save_file
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.engine.arg_utils import EngineArgs
from vllm.lora.request import LoRARequest
from vllm.v1.core.kv_cache_utils import get_kv_cache_configs, resolve_kv_cache_block_sizes
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.core.single_type_kv_cache_manager import register_all_kvcache_specs
from vllm.v1.kv_cache_interface import FullAttentionSpec
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

from helpers import MIB, eventually

MODEL = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "vocab_size": 500,
    "max_position_embeddings": 1024,
}
PROMPT = list(range(100, 200))
BLOCK = 32


class Instance:
    """A scheduler, and the connector of its first worker."""

    def __init__(self, role, parallel=(), version=None, lora=None, weight=0.0, **arguments):
        weights = {"layers.0": torch.zeros(MIB), "layers.1": torch.full([MIB // 50], weight)}
        save_file(weights, "model/model.safetensors")
        self.lora = lora and LoRARequest("adapter", 1, lora)
        config = EngineArgs(
            model="model",
            skip_tokenizer_init=True,
            enforce_eager=True,
            enable_prefix_caching=False,
            kv_transfer_config=vllm.config.KVTransferConfig(
                kv_role=role,
                kv_connector="TensorferryConnector",
                kv_connector_module_path="tensorferry.integrations.vllm",
            ),
            **{"dtype": "float32", "block_size": BLOCK} | json.loads(json.dumps(arguments)),
        ).create_engine_config()
        # vLLM would not start with these on one CPU.
        vars(config.parallel_config).update(parallel)
        config.cache_config.kv_cache_layout = "LBHNC"
        register_all_kvcache_specs(config)

        names = ["layers.0", "layers.1"]
        if config.speculative_config and config.speculative_config.uses_draft_kv_cache():
            names.append("layers.2")
        spec = FullAttentionSpec(
            block_size=BLOCK, num_kv_heads=1, head_size=64, dtype=torch.float32
        )
        (cache,) = get_kv_cache_configs(config, [dict.fromkeys(names, spec)], [4 << 20])
        config.cache_config.num_gpu_blocks = cache.num_blocks
        self.layers = {name: torch.randn(cache.num_blocks, 1, BLOCK, 128) for name in names}
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(vllm, "__version__", version or vllm.__version__)
            sizes = resolve_kv_cache_block_sizes(cache, config)
            self.scheduler = Scheduler(config, cache, StructuredOutputManager(config), *sizes)
            self.worker = KVConnectorFactory.create_connector(config, KVConnectorRole.WORKER, cache)
            self.worker.register_kv_caches(self.layers)

    def serve(self, parameters):
        """Runs a request to its end. `self.read` is the cache that its one token was made from."""
        sampling = vllm.SamplingParams(max_tokens=1, extra_args={"kv_transfer_params": parameters})
        self.scheduler.add_request(Request("r", PROMPT, sampling, None, lora_request=self.lora))
        self.outputs, self.read = [], None
        eventually(self.step)
        return self.outputs[-1]

    def step(self):
        step = self.scheduler.schedule()
        running = list(step.num_scheduled_tokens)
        if running:
            (blocks,) = self.scheduler.kv_cache_manager.get_block_ids("r")
            self.read = {name: layer[blocks[:2]] for name, layer in self.layers.items()}
        self.worker.bind_connector_metadata(step.kv_connector_metadata)
        self.worker.start_load_kv(None)
        self.worker.wait_for_save()
        transfers = KVConnectorOutput(
            finished_recving=self.worker.get_finished(step.finished_req_ids)[1],
            invalid_block_ids=self.worker.get_block_ids_with_load_errors(),
        )
        output = ModelRunnerOutput(
            running, dict.fromkeys(running, 0), [[7]] * len(running), kv_connector_output=transfers
        )
        for batch in self.scheduler.update_from_output(step, output).values():
            self.outputs += batch.outputs
        return any(one.finished for one in self.outputs)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    directory = tmp_path_factory.mktemp("models")
    for name in ("model", "draft", "other-draft"):
        (directory / name).mkdir()
        (directory / name / "config.json").write_text(json.dumps(MODEL))
    return directory


@pytest.fixture
def hand_over(models, monkeypatch, tmp_path, caplog):
    monkeypatch.chdir(models)
    monkeypatch.setenv("TENSORFERRY_RUN_DIR", str(tmp_path / "run"))
    monkeypatch.setattr(logging.getLogger("vllm.tensorferry"), "handlers", [caplog.handler])
    with contextlib.ExitStack() as stack:

        def hand_over(first, second):
            prefill, decode = Instance("kv_producer", **first), Instance("kv_consumer", **second)
            for instance in (prefill, decode):
                stack.callback(instance.worker.shutdown)
            offer = prefill.serve({"do_remote_decode": True}).kv_transfer_params
            return prefill, decode, decode.serve(offer).finish_reason.name

        yield hand_over


def rope(**parameters):
    return {"hf_overrides": {"rope_parameters": {"rope_theta": 1e4} | parameters}}


def draft(name, tokens=2):
    options = {"method": "eagle", "model": name, "num_speculative_tokens": tokens}
    return {"speculative_config": options}


def interleave(size):
    return {"parallel": {"decode_context_parallel_size": 2, "cp_kv_cache_interleave_size": size}}


def long_rope(length):
    factors = {"short_factor": [1.0] * 32, "long_factor": [4.0] * 32}
    longer = rope(rope_type="longrope", original_max_position_embeddings=256, **factors)
    return longer | {"max_model_len": length}


NGRAM = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_max": 2}
DIFFERENT = {
    "RoPE's base": ({}, rope(rope_type="default", rope_theta=5e5), "hf_overrides"),
    "RoPE's scaling": ({}, rope(rope_type="linear", factor=2.0), "hf_overrides"),
    "another override": ({"hf_overrides": {"rms_norm_eps": 0.1}}, {}, "hf_overrides"),
    "LongRoPE's factors": (long_rope(256), long_rope(512), "max_model_len"),
    "version": ({"version": "0.29.0"}, {}, "vLLM's version"),
    "draft": (draft("draft"), draft("other-draft"), "the draft model"),
    "interleave size": (interleave(1), interleave(16), "interleave size"),
    "dtype": ({}, {"dtype": "bfloat16"}, "the model"),
    "dummy weights": ({"load_format": "dummy"}, {}, "the weights"),
    "weights at one path": ({}, {"weight": 1.0}, "the weights"),
    "adapter": ({"lora": "/v1"}, {"lora": "/v2"}, "LoRA"),
}
EQUIVALENT = {
    "overrides": (rope(rope_type="linear", factor=2.0),) * 2,
    "limits": ({"max_model_len": 256, "max_num_seqs": 2}, {"max_model_len": 512, "seed": 5}),
    "LongRoPE's factors": (long_rope(512), long_rope(1024)),
    "interleave size": (interleave(16), interleave(16)),
    "draft": (draft("draft", 1), draft("draft", 3)),
    "a draft in prefill alone": (draft("draft"), {}),
    "n-grams in decode alone": ({}, {"speculative_config": NGRAM}),
}


@pytest.mark.parametrize("case", DIFFERENT)
def test_a_cache_from_other_settings_fails_the_request(hand_over, caplog, case):
    first, second, cause = DIFFERENT[case]
    _, decode, outcome = hand_over(first, second)
    assert outcome == "ERROR"
    assert decode.read is None
    (line,) = {line for line in caplog.messages if "cannot load" in line}
    assert cause in line


@pytest.mark.parametrize("case", EQUIVALENT)
def test_a_cache_from_equivalent_settings_is_loaded(hand_over, case):
    prefill, decode, outcome = hand_over(*EQUIVALENT[case])
    assert outcome == "LENGTH"
    assert all(torch.equal(blocks, prefill.read[name]) for name, blocks in decode.read.items())
