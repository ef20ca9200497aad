"""Ray places and restarts the workers and passes their tickets. The bytes go through Tensorferry.

pip install ray
python ray_actors.py
"""

import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import ray

import tensorferry


@ray.remote(max_restarts=-1, max_task_retries=-1)
class Worker:
    def __init__(self, config: dict[str, Any] | None = None) -> None:
        # Across nodes, `config` gives `listen` and the keys.
        self.endpoint = tensorferry.Endpoint(config=config)
        self.latents = np.random.default_rng(1).random(8 << 20)

    def produce(self, request_id: str, count: int) -> bytes:
        return self.endpoint.put({"latents": self.latents[:count]}, request_id)

    def consume(self, ticket: bytes) -> float:
        """Raises PeerLost if the producer has died since, and Expired after an abort."""
        with self.endpoint.get(ticket) as message:
            return float(message["latents"].numpy().sum())

    def abort(self, request_id: str) -> None:
        self.endpoint.cancel(request_id)

    def stats(self) -> dict[str, float]:
        return self.endpoint.stats()

    # The same through Ray's object store, to compare.

    def produce_plainly(self, count: int) -> Any:
        return self.latents[:count]

    def consume_plainly(self, latents: Any) -> float:
        return float(latents.sum())


def median_ms(call: Callable[[], Any]) -> float:
    times = []
    for _ in range(20):
        start = time.perf_counter()
        ray.get(call())
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e3


def main() -> None:
    ray.init(include_dashboard=False)
    producer, consumer = (Worker.remote() for _ in range(2))  # type: ignore[attr-defined]
    count = 8 << 20
    ours = median_ms(lambda: consumer.consume.remote(producer.produce.remote("r", count)))
    plain = median_ms(
        lambda: consumer.consume_plainly.remote(producer.produce_plainly.remote(count))
    )
    print(f"64 MiB takes {ours:.1f} ms by ticket, and {plain:.1f} ms through the object store")


if __name__ == "__main__":
    main()
