"""Prefill and decode for a causal language model, which decodes greedily, in batches."""

import dataclasses
import inspect
from collections.abc import AsyncIterator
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


@dataclasses.dataclass
class Sequence:
    cache: torch.Tensor  # [layer, keys or values, head, token, channel]
    tokens: list[int]  # Those generated. The cache has all but the last.


class Decode(Stage):
    async def __call__(self, message: tensorferry.Message) -> AsyncIterator[dict[str, Any]]:
        with message:
            state = tensorferry.unpack(message, device=self.device)
        cache = torch.stack([torch.cat(pair) for pair in state.pop("cache")])
        sequence = Sequence(cache, [state["first"]])
        del cache

        ends = np.atleast_1d(self.model.generation_config.eos_token_id)
        tokens = sequence.tokens
        sent = 0
        while True:
            text = self.tokenizer.decode(tokens, skip_special_tokens=True)
            if tokens[-1] in ends or len(tokens) == state["most"]:
                break
            # A character can take several tokens.
            whole = text.rstrip("\N{REPLACEMENT CHARACTER}")
            yield {"text": [whole[sent:]]}
            sent = len(whole)
            tokens.append(await self.step(sequence))
        yield {
            "text": [text[sent:]],
            "finish_reason": ["stop" if tokens[-1] in ends else "length"],
            "usage": np.array([state["length"], len(tokens)]),
        }

    @tensorferry.batched(max=16, wait=0.002)
    def step(self, sequences: list[Sequence]) -> list[int]:
        """The next token of each. Requests join and leave the batch between any two steps."""
        lengths = [one.cache.shape[3] for one in sequences]
        longest = max(lengths)
        # Shorter caches are padded on the left, and the mask hides that.
        padded = [
            torch.nn.functional.pad(one.cache, (0, 0, longest - length, 0))
            for one, length in zip(sequences, lengths, strict=True)
        ]
        cache = transformers.DynamicCache(config=self.model.config)
        for layer, (keys, values) in enumerate(torch.stack(padded, dim=2)):
            cache.update(keys, values, layer)
        positions = torch.tensor(lengths, device=self.device)[:, None]
        output = self.model(
            torch.tensor([one.tokens[-1:] for one in sequences], device=self.device),
            attention_mask=torch.arange(longest + 1, device=self.device) >= longest - positions,
            position_ids=positions,
            **{self.cache_name: cache},
        )
        grown = torch.stack([torch.stack([one.keys, one.values]) for one in cache.layers])
        for index, (one, length) in enumerate(zip(sequences, lengths, strict=True)):
            one.cache = grown[:, :, index, :, longest - length :].clone()
        next_tokens: list[int] = output.logits[:, -1].argmax(-1).tolist()
        return next_tokens
