import sys

import numpy as np
import pytest
import ray

import tensorferry
from helpers import ROOT, eventually

sys.path.insert(0, str(ROOT / "docs/examples"))


def test_the_example(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    import ray_actors

    ray.cloudpickle.register_pickle_by_value(ray_actors)
    try:
        ray_actors.main()
        producer, consumer = (ray_actors.Worker.remote({"send_timeout": "2s"}) for _ in range(2))
        latents = np.random.default_rng(1).random(9000)
        for index in range(1000):
            ticket = producer.produce.remote(str(index), 8000 + index)
            if index % 3:
                assert ray.get(consumer.consume.remote(ticket)) == latents[: 8000 + index].sum()
            else:
                ray.get(producer.abort.remote(str(index)))
        with pytest.raises(tensorferry.Expired):
            ray.get(consumer.consume.remote(ticket))
        eventually(lambda: ray.get(producer.stats.remote())["arena_live_slots"] == 0)

        ticket = ray.get(producer.produce.remote("before", 9000))
        instance = ray.get(producer.stats.remote())["sent_bytes_total"]
        ray.kill(producer, no_restart=False)
        eventually(lambda: ray.get(producer.stats.remote())["sent_bytes_total"] < instance)
        with pytest.raises(tensorferry.PeerLost):
            ray.get(consumer.consume.remote(ticket))
        assert (
            ray.get(consumer.consume.remote(producer.produce.remote("after", 9000)))
            == latents.sum()
        )
    finally:
        ray.shutdown()
