"""Prefill and decode for a causal language model, which decodes greedily."""

import inspect
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import transformers

import tensorferry


class Stage:
    def __init__(self, model: str, device: str) -> None:
        transformers.logging.disable_progress_bar()
        self.device = device
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(model)
        self.model = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
        self.model.to(device).requires_grad_(False)
        # Versions of transformers differ in what they call the KV cache.
        arguments = inspect.signature(self.model.forward).parameters
        self.cache_name = "cache" if "cache" in arguments else "past_key_values"


class Prefill(Stage):
    def __call__(self, message: tensorferry.Message, request: tensorferry.Request) -> object:
        prompt = message["prompt"].strings()[0].decode(errors="replace")
        ids = self.tokenizer(prompt)["input_ids"]
        most = request.parameters.get("max_tokens", 16)
        room = self.model.config.max_position_embeddings
        if not ids or not isinstance(most, int) or not 0 < most <= room - len(ids):
            raise tensorferry.InvalidArgument(
                f"it takes a prompt and max_tokens from 1, together of at most {room} tokens"
            )
        tokens = torch.tensor([ids], device=self.device)
        output = self.model(tokens, use_cache=True, logits_to_keep=1)
        cache = [(layer.keys, layer.values) for layer in output[self.cache_name].layers]
        first = int(output.logits[0, -1].argmax())
        return tensorferry.pack({"cache": cache, "first": first, "length": len(ids), "most": most})


class Decode(Stage):
    def __call__(self, message: tensorferry.Message) -> Iterator[dict[str, Any]]:
        with message:
            state = tensorferry.unpack(message, device=self.device)
        cache = transformers.DynamicCache(config=self.model.config)
        for layer, (keys, values) in enumerate(state.pop("cache")):
            cache.update(keys, values, layer)

        ends = np.atleast_1d(self.model.generation_config.eos_token_id)
        tokens = [state["first"]]
        sent = 0
        while True:
            text = self.tokenizer.decode(tokens, skip_special_tokens=True)
            if tokens[-1] in ends or len(tokens) == state["most"]:
                break
            # A character can take several tokens.
            whole = text.rstrip("\N{REPLACEMENT CHARACTER}")
            yield {"text": [whole[sent:]]}
            sent = len(whole)
            step = torch.tensor([tokens[-1:]], device=self.device)
            tokens.append(int(self.model(step, **{self.cache_name: cache}).logits[0, -1].argmax()))
        yield {
            "text": [text[sent:]],
            "finish_reason": ["stop" if tokens[-1] in ends else "length"],
            "usage": np.array([state["length"], len(tokens)]),
        }
