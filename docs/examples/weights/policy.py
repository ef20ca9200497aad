"""The model, and how a worker follows the trainer's versions of it."""

import threading
import time
from typing import Any

import torch
import transformers

import tensorferry

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "The ferry leaves"


def load() -> tuple[Any, torch.Tensor]:
    """The model, and the prompt's tokens."""
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    return model, torch.tensor([transformers.AutoTokenizer.from_pretrained(MODEL).encode(PROMPT)])


def log_likelihood(model: Any, tokens: torch.Tensor) -> torch.Tensor:
    """Of each row."""
    logits = model(tokens[:, :-1]).logits.log_softmax(-1)
    return logits.gather(-1, tokens[:, 1:, None]).sum((1, 2))


class Follower:
    """Fetches each new version on a thread, and leaves the model alone until it is told to swap."""

    def __init__(self, endpoint: tensorferry.Endpoint, model: Any) -> None:
        self.version = 0  # The one that it was loaded with.
        self._model = model
        self._lock = threading.Lock()
        self._fetched: tensorferry.Message | None = None
        self._endpoint = endpoint
        self._thread = threading.Thread(target=self._follow, args=[endpoint], daemon=True)
        self._thread.start()

    def close(self) -> None:
        try:
            self._endpoint.close()
        finally:
            self._thread.join()

    def swap(self) -> None:
        """Call it while nothing runs the model. The message is whole, so this cannot half fail."""
        with self._lock:
            message, self._fetched = self._fetched, None
        if message is not None:
            with message:
                message.copy_to(self._model.state_dict())
                self.version = int(message.meta)

    def _follow(self, endpoint: tensorferry.Endpoint) -> None:
        seen = b"0"
        while True:
            try:
                if endpoint.get("trainer", key="version").meta != seen:
                    message = endpoint.get("trainer", key="weights")
                    seen = message.meta
                    with self._lock:
                        self._fetched = message
                    del message
            except tensorferry.Closed:
                return
            except (tensorferry.Expired, tensorferry.PeerLost, tensorferry.Timeout):
                pass  # There is no version to be had now, and the last one goes on serving.
            time.sleep(0.05)
