"""A tensor from one process's GPU memory to another's, by the device arena and by the host's."""

import multiprocessing
import statistics
import time

import torch

import tensorferry

MIB = 1 << 20
ROUNDS = 41
ARENAS = {"shm": 0, "gpu": "1GiB"}
SIZES = (MIB, 64 * MIB, 512 * MIB)


def open_endpoints(role):
    settings = {"cuda.device": 0, "group": "bench-processes"}
    return {
        path: tensorferry.Endpoint(f"{role}-{path}", config=settings | {"cuda.arena": size})
        for path, size in ARENAS.items()
    }


def source_of(size):
    generator = torch.Generator("cuda").manual_seed(size)
    return torch.randint(256, [size], dtype=torch.uint8, device="cuda", generator=generator)


def receive():
    """Answers each message with the time at which its bytes were in place, and then checks them."""
    endpoints = open_endpoints("receiver")
    for size in SIZES:
        expected = source_of(size)
        target = torch.zeros_like(expected)
        for _ in range(ROUNDS + 2):
            for path, endpoint in endpoints.items():
                with endpoint.recv(timeout=60) as message:
                    message["x"].copy_to(target).wait()
                    done = time.monotonic()
                assert message.path == path
                assert torch.equal(target, expected)
                target.zero_()
                torch.cuda.synchronize()
                endpoint.send(message.sender, {}, meta=str(done).encode())


def main():
    receiver = multiprocessing.get_context("spawn").Process(target=receive, daemon=True)
    receiver.start()
    endpoints = open_endpoints("sender")
    print(f"From `send` until another process has it on the same GPU. Medians of {ROUNDS}.")
    for size in SIZES:
        source, times = source_of(size), {path: [] for path in ARENAS}
        for _ in range(ROUNDS + 2):
            for path, endpoint in endpoints.items():
                torch.cuda.synchronize()
                start = time.monotonic()
                endpoint.send(f"receiver-{path}", {"x": source}, timeout=60)
                times[path].append(float(endpoint.recv(timeout=60).meta) - start)
        host, gpu = (statistics.median(times[path][2:]) * 1e3 for path in ARENAS)
        arenas = f"host arena {host:.3f} ms, device arena {gpu:.3f} ms"
        print(f"  {size // MIB:4} MiB: {arenas}, {host / gpu:.1f} x")
    receiver.join()


if __name__ == "__main__":
    main()
