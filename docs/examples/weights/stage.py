"""A pipeline stage that swaps its weights between requests."""

import numpy as np
import policy

import tensorferry


class Score:
    """With a `concurrency` of 1, no other call is running the model when this one swaps."""

    def __init__(self) -> None:
        self.model, self.prompt = policy.load()
        self.model.requires_grad_(False)
        self.follower = policy.Follower(tensorferry.Endpoint(), self.model)

    def close(self) -> None:
        self.follower.close()

    def __call__(self, message: tensorferry.Message) -> dict[str, object]:
        self.follower.swap()
        tokens = message["tokens"].torch() if "tokens" in message else self.prompt
        return {
            "score": policy.log_likelihood(self.model, tokens),
            "version": np.array([self.follower.version]),
        }
