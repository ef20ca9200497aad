"""vLLM's own configuration and scheduler, with its workers' connectors and no model."""

import copy
import json

import pytest
import torch
import vllm
from safetensors.torch import save_file
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.utils import KVOutputAggregator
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


def write_models(directory):
    for name in ("model", "draft", "other-draft"):
        (directory / name).mkdir()
        (directory / name / "config.json").write_text(json.dumps(MODEL))
    return directory


class Instance:
    """Random values stand for the model's work. It must be made in the directory of the models."""

    def __init__(
        self,
        role,
        parallel=(),
        version=None,
        lora=None,
        weight=0.0,
        ranks=1,
        heads=1,
        layers=2,
        blocks=128,
        spec=None,
        extra=None,
        **arguments,
    ):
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
                kv_connector_extra_config=extra or {},
            ),
            **{"dtype": "float32", "block_size": BLOCK} | json.loads(json.dumps(arguments)),
        ).create_engine_config()
        # vLLM would not start with these on one CPU.
        vars(config.parallel_config).update(parallel, tensor_parallel_size=ranks, world_size=ranks)
        config.cache_config.kv_cache_layout = "LBHNC"
        register_all_kvcache_specs(config)

        has_draft = config.speculative_config and config.speculative_config.uses_draft_kv_cache()
        names = [f"layers.{index}" for index in range(layers + bool(has_draft))]
        own_heads = max(1, heads // ranks)
        spec = spec or FullAttentionSpec(
            block_size=BLOCK, num_kv_heads=own_heads, head_size=64, dtype=torch.float32
        )
        room = blocks * len(names) * spec.page_size_bytes
        (cache,) = get_kv_cache_configs(config, [dict.fromkeys(names, spec)], [room])
        config.cache_config.num_gpu_blocks = cache.num_blocks
        whole = {name: torch.randn(cache.num_blocks, heads, BLOCK, 128) for name in names}
        self.caches = [
            {
                name: one.narrow(1, rank * heads // ranks, own_heads).clone()
                for name, one in whole.items()
            }
            for rank in range(ranks)
        ]
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(vllm, "__version__", version or vllm.__version__)
            sizes = resolve_kv_cache_block_sizes(cache, config)
            self.scheduler = Scheduler(config, cache, StructuredOutputManager(config), *sizes)
            self.workers = []
            for rank, layers in enumerate(self.caches):
                own = copy.copy(config)
                own.parallel_config = copy.copy(config.parallel_config)
                own.parallel_config.rank = rank
                self.workers.append(
                    KVConnectorFactory.create_connector(own, KVConnectorRole.WORKER, cache)
                )
                self.workers[-1].register_kv_caches(layers)
        self.scheduler.connector.set_xfer_handshake_metadata_pp_aware(
            {(0, rank): one.get_handshake_metadata() for rank, one in enumerate(self.workers)}
        )
        self._aggregator = KVOutputAggregator(ranks)
        self.outputs = {}  # The last of each request.
        self.read = {}  # By request: each rank's first two blocks, as its first token saw them.

    def close(self):
        for worker in self.workers:
            worker.shutdown()

    def add(self, name, parameters, prompt=PROMPT, tokens=1):
        sampling = vllm.SamplingParams(
            max_tokens=tokens, extra_args={"kv_transfer_params": parameters}
        )
        self.scheduler.add_request(Request(name, prompt, sampling, None, lora_request=self.lora))

    def serve(self, parameters, name="r", **request):
        """Runs a request to its end."""
        self.add(name, parameters, **request)
        return self.finish(name)

    def finish(self, name):
        eventually(lambda: self.step() or (name in self.outputs and self.outputs[name].finished))
        return self.outputs[name]

    def rest(self):
        eventually(lambda: not self.scheduler.has_requests() or self.step())

    def used_blocks(self):
        pool = self.scheduler.kv_cache_manager.block_pool
        return pool.num_gpu_blocks - 1 - pool.get_num_free_blocks()

    def step(self, after_layer=lambda name: None):
        step = self.scheduler.schedule()
        running = list(step.num_scheduled_tokens)
        for name in running:
            blocks = self.scheduler.kv_cache_manager.get_block_ids(name)[0][:2]
            seen = [torch.stack([one[blocks] for one in cache.values()]) for cache in self.caches]
            self.read.setdefault(name, seen)
        outputs = []
        for worker, cache in zip(self.workers, self.caches, strict=True):
            worker.handle_preemptions(step.kv_connector_metadata)
            worker.bind_connector_metadata(step.kv_connector_metadata)
            for layer in cache if running else ():
                worker.save_kv_layer(layer, cache[layer], None)
                after_layer(layer)
            worker.start_load_kv(None)
            worker.wait_for_save()
            transfers = KVConnectorOutput(
                **vars(worker.get_transfer_results(step.finished_req_ids))
            )
            places = {name: index for index, name in enumerate(running)}
            tokens = [[7] for _ in running]
            outputs.append(
                ModelRunnerOutput(running, places, tokens, kv_connector_output=transfers)
            )
        output = self._aggregator.aggregate(outputs)
        for batch in self.scheduler.update_from_output(step, output).values():
            self.outputs |= {one.request_id: one for one in batch.outputs}
