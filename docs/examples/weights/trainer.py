"""Learns from rollout workers' trajectories, and publishes its weights after each step."""

import argparse
import json
import math
import signal
from typing import Any

import policy
import torch

import tensorferry


def publish(endpoint: tensorferry.Endpoint, model: Any, version: int) -> None:
    meta = str(version).encode()
    for key, tensors in (("weights", model.state_dict()), ("version", {})):
        endpoint.put(tensors, key=key, meta=meta, readers=None, ttl=math.inf, replace=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20)
    steps = parser.parse_args().steps
    model, prompt = policy.load()
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    with tensorferry.Endpoint("trainer") as endpoint:
        for version in range(steps + 1):
            with torch.no_grad():
                score = policy.log_likelihood(model, prompt).item()
            print(json.dumps({"version": version, "score": score}), flush=True)
            publish(endpoint, model, version)
            if version == steps:
                break
            with endpoint.recv() as message:
                trajectory = tensorferry.unpack(message)["steps"]
                endpoint.send(message.sender, {}, blocking=False)
            tokens = torch.cat([prompt[0], torch.stack([step["token"] for step in trajectory])])
            advantage = 0.1 + sum(float(step["reward"]) for step in trajectory) / len(trajectory)
            optimizer.zero_grad()
            (-advantage * policy.log_likelihood(model, tokens[None])).backward()
            optimizer.step()
        signal.pause()  # The last version lives as long as this process.


if __name__ == "__main__":
    main()
