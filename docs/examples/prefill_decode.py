"""A causal language model, with prefill in one process and decode in another.

    pip install torch transformers
    python prefill_decode.py "Why is the sky blue?"

This process sends the prompt's tokens to prefill, which sends the KV cache to decode, which
streams tokens back here.
"""

import argparse
import inspect
import json
import multiprocessing
import multiprocessing.process
import os
import sys
import time
from typing import Any

import numpy as np

import tensorferry

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"]

# What prefill changes, to show each path.
PATHS: dict[str, dict[str, Any]] = {
    "shm": {},
    "spill": {"arena.max": "1MiB"},
    "tcp": {"paths": ["inline"]},
}


def load_tokenizer(names: list[str]) -> tuple[str, Any]:
    from transformers import AutoTokenizer

    for name in names:
        try:
            return name, AutoTokenizer.from_pretrained(name)
        except (OSError, ValueError) as error:
            print(f"cannot load {name}: {str(error).splitlines()[0]}", file=sys.stderr)
    sys.exit(1)


def load_model(name: str, device: str) -> Any:
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    torch.set_grad_enabled(False)
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device)


def cache_name(model: Any) -> str:
    """What this version of transformers calls the KV cache."""
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


def start_stage(
    name: str, options: argparse.Namespace, config: dict[str, Any]
) -> tensorferry.Endpoint:
    listen = "tcp://127.0.0.1:0" if options.path == "tcp" else None
    return tensorferry.Endpoint(name, group=options.group, listen=listen, config=config)


def prefill(options: argparse.Namespace) -> None:
    model = load_model(options.model, options.device)
    with start_stage("prefill", options, PATHS[options.path]) as endpoint:
        # This takes all of that small arena, so that any cache spills.
        _ballast = endpoint.empty(1 << 20 if options.path == "spill" else 0, "uint8")
        endpoint.send("client", {}, key="prefill ready")
        with endpoint.recv(key="prompt") as request:
            output = model(
                request["tokens"].torch(options.device), use_cache=True, logits_to_keep=1
            )
        cache = [(layer.keys, layer.values) for layer in output[cache_name(model)].layers]
        first = int(output.logits[0, -1].argmax())
        tensors, meta = tensorferry.pack({"cache": cache, "token": first, "sent": time.monotonic()})
        endpoint.send(request.meta.decode(), tensors, request.request_id, key="cache", meta=meta)


def decode(options: argparse.Namespace) -> None:
    import torch
    from transformers import DynamicCache

    model = load_model(options.model, options.device)
    ends = np.atleast_1d(model.generation_config.eos_token_id)
    with start_stage("decode", options, {}) as endpoint:
        endpoint.send("client", {}, key="decode ready")
        with endpoint.recv(key="cache") as message:
            state = tensorferry.unpack(message, device=options.device)
            seconds = time.monotonic() - state["sent"]  # Both stages read one machine's clock.
            transfer = {"seconds": seconds, "bytes": message.nbytes, "path": message.path}
        cache = DynamicCache(config=model.config)
        for layer, (keys, values) in enumerate(state.pop("cache")):
            cache.update(keys, values, layer)

        token = state["token"]
        for count in range(1, options.tokens + 1):
            endpoint.send("client", {"token": np.array(token)}, message.request_id, key="token")
            if token in ends or count == options.tokens:
                break
            step = torch.tensor([[token]], device=options.device)
            token = int(model(step, **{cache_name(model): cache}).logits[0, -1].argmax())
        endpoint.send(
            "client", {}, message.request_id, key="end", meta=json.dumps(transfer).encode()
        )


def receive(
    client: tensorferry.Endpoint, stages: list[multiprocessing.process.BaseProcess]
) -> tensorferry.Message:
    while True:
        if message := client.try_recv(timeout=0.2):
            return message
        for stage in stages:
            if stage.exitcode:
                sys.exit(f"{stage.name} ended with status {stage.exitcode}")


def encode(tokenizer: Any, prompt: str) -> list[int]:
    if not tokenizer.chat_template:
        return list(tokenizer(prompt)["input_ids"])
    chat = [{"role": "user", "content": prompt}]
    return list(tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"])


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompt", nargs="?", default="In two sentences, why is the sky blue?")
    parser.add_argument(
        "--model", help=f"a name on the Hugging Face Hub, or a folder ({MODELS[0]})"
    )
    parser.add_argument("--tokens", type=int, default=48, help="the most to generate (48)")
    parser.add_argument("--path", choices=PATHS, default="shm", help="for the KV cache (shm)")
    parser.add_argument("--device", default="cpu", help="such as cuda:0 (cpu)")
    parser.add_argument("--json", action="store_true", help="print the tokens and figures as JSON")
    options = parser.parse_args()
    if options.tokens < 1 or not options.prompt:
        parser.error("it takes a prompt, and at least one token")
    options.group = f"prefill-decode-{os.getpid()}"
    return options


def main() -> None:
    options = parse_options()
    # The stages are forked from one server, so that torch is imported once for both.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "transformers.modeling_utils"])
    options.model, tokenizer = load_tokenizer([options.model] if options.model else MODELS)
    prompt = encode(tokenizer, options.prompt)
    stages: list[multiprocessing.process.BaseProcess] = [
        context.Process(target=stage, args=[options], name=stage.__name__, daemon=True)
        for stage in (prefill, decode)
    ]
    with tensorferry.Endpoint("client", group=options.group) as client:
        for stage in stages:
            stage.start()
        addresses = {(ready := receive(client, stages)).key: ready.sender.address for _ in stages}

        start = time.monotonic()
        route = addresses["decode ready"].encode()
        client.send("prefill", {"tokens": np.array([prompt])}, "r1", key="prompt", meta=route)
        tokens: list[int] = []
        shown = ""
        while (message := receive(client, stages)).key == "token":
            tokens.append(int(message["token"].numpy()))
            text = tokenizer.decode(tokens, skip_special_tokens=True).rstrip(
                "\N{REPLACEMENT CHARACTER}"
            )
            if not options.json:
                print(text[len(shown) :], end="", flush=True)
            shown = text
        seconds = time.monotonic() - start
        for stage in stages:
            stage.join()

    transfer = json.loads(message.meta)
    if options.json:
        report = {"model": options.model, "prompt": prompt, "tokens": tokens, "text": shown}
        print(
            json.dumps(
                report | {"seconds": seconds, "transfer": transfer, "decode": route.decode()}
            )
        )
        return
    print(
        f"\n\n{len(tokens)} tokens in {seconds:.2f} s. Moving the KV cache "
        f"({transfer['bytes'] / 2**20:.1f} MiB, by {transfer['path']}) took "
        f"{transfer['seconds'] * 1e3:.1f} ms, or {transfer['seconds'] / seconds:.2%} of that."
    )


if __name__ == "__main__":
    main()
