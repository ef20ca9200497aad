"""Samples from the latest weights, and sends the trainer each trajectory, until it has gone."""

import contextlib

import numpy as np
import policy
import torch

import tensorferry


def main() -> None:
    model, prompt = policy.load()
    torch.seed()
    endpoint = tensorferry.Endpoint()
    follower = policy.Follower(endpoint, model)
    with contextlib.suppress(tensorferry.PeerLost), contextlib.closing(follower):
        trainer = endpoint.get("trainer", key="version", timeout=600).sender
        while True:
            follower.swap()
            sampled = model.generate(
                prompt,
                attention_mask=torch.ones_like(prompt),
                max_new_tokens=4,
                min_new_tokens=4,
                do_sample=True,
            )
            # Common words have low ids, so this teaches it to speak plainly.
            steps = [
                {"token": token, "reward": np.float32(-token.item() / model.config.vocab_size)}
                for token in sampled[0, prompt.shape[1] :]
            ]
            tensors, meta = tensorferry.pack({"version": follower.version, "steps": steps})
            endpoint.send(trainer, tensors, meta=meta).wait()
            endpoint.recv(sender=trainer)  # Its leave to go on.


if __name__ == "__main__":
    main()
