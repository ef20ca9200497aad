"""Publishes a real model's weights to four local readers, beside Ray's object store and gloo.

Each is timed from the trainer's call until every reader's model has them, and is then checked.
"""

import argparse
import multiprocessing
import os
import statistics
import tempfile
import time
import warnings

import torch
import torch.distributed as distributed
import transformers

import tensorferry

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
READERS = 4


def load():
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    return transformers.AutoModelForCausalLM.from_pretrained(MODEL).requires_grad_(False)


def digest(model):
    return sum(int(one.view(torch.int16).sum()) for one in model.parameters())


def broadcast(model):
    """The others get tied weights once too, since `parameters` names them once."""
    for work in [distributed.broadcast(one, 0, async_op=True) for one in model.parameters()]:
        work.wait()


def read(rank, rendezvous, orders):
    model, endpoint = load(), tensorferry.Endpoint()
    distributed.init_process_group("gloo", rendezvous, rank=rank, world_size=READERS + 1)
    ways = {
        "tensorferry": lambda: len(endpoint.get("trainer", key="latest", into=weights)),
        "gloo": lambda: broadcast(model),
        "digest": lambda: digest(model),
    }
    weights = model.state_dict()
    while way := orders.recv():
        orders.send(ways[way]())


class RayReader:
    def __init__(self):
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        self.model = load()

    def read(self, arrays):
        for parameter, array in zip(self.model.parameters(), arrays, strict=True):
            parameter.view(torch.int16).copy_(torch.from_numpy(array))

    def digest(self):
        return digest(self.model)


def main():
    import ray

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=11)
    rounds = parser.parse_args().rounds
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "TENSORFERRY_GROUP": "bench-weights"}
    model, trainer = load(), tensorferry.Endpoint("trainer")
    directory = tempfile.TemporaryDirectory()
    rendezvous, pipes = f"file://{directory.name}/rendezvous", []
    for rank in range(1, READERS + 1):
        ours, theirs = multiprocessing.Pipe()
        multiprocessing.get_context("spawn").Process(
            target=read, args=[rank, rendezvous, theirs]
        ).start()
        pipes.append(ours)
    distributed.init_process_group("gloo", rendezvous, rank=0, world_size=READERS + 1)
    ray.init(
        num_cpus=READERS, include_dashboard=False, object_store_memory=2 << 30, log_to_driver=False
    )
    actors = [ray.remote(RayReader).remote() for _ in range(READERS)]

    def order(way, meanwhile=lambda: None):
        for pipe in pipes:
            pipe.send(way)
        meanwhile()
        return [pipe.recv() for pipe in pipes]

    def by_tensorferry():
        trainer.put(model.state_dict(), key="latest", readers=None, replace=True)
        order("tensorferry")

    def by_ray():
        stored = ray.put([one.view(torch.int16).numpy() for one in model.parameters()])
        ray.get([actor.read.remote(stored) for actor in actors])

    ways = {
        "tensorferry": (by_tensorferry, lambda: order("digest")),
        "Ray's object store": (
            by_ray,
            lambda: ray.get([actor.digest.remote() for actor in actors]),
        ),
        "gloo's broadcast": (
            lambda: order("gloo", lambda: broadcast(model)),
            lambda: order("digest"),
        ),
    }
    times = {name: [] for name in ways}
    for _ in range(rounds + 3):
        for name, (publish, digests) in ways.items():
            for parameter in model.parameters():
                parameter.view(torch.int16).add_(1)
            start = time.perf_counter()
            publish()
            times[name].append(time.perf_counter() - start)
            assert digests() == [digest(model)] * READERS, name

    sizes = [
        sum(one.nbytes for one in all_)
        for all_ in (model.parameters(), model.state_dict().values())
    ]
    staged = trainer.stats()["arena_used_bytes"]
    print(
        "MB of parameters {:.1f}, of state_dict {:.1f}, staged {:.1f}".format(
            *(n / 1e6 for n in (*sizes, staged))
        )
    )
    medians = {name: statistics.median(all_[3:]) for name, all_ in times.items()}
    for name, median in medians.items():
        print(f"{name:<20}{median * 1e3:7.0f} ms {median / medians['tensorferry']:5.1f} x")
    for pipe in pipes:
        pipe.send(None)


if __name__ == "__main__":
    main()
