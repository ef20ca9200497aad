"""Copies between a GPU and the arena, beside torch's own copies from and to pinned memory."""

import statistics
import time

import torch

import tensorferry

MIB = 1 << 20
ROUNDS = 21
LAYERS, PAGE = 32, 64 << 10


def compare(title, size, ways):
    """Runs the ways in turn. Each may return what undoes it, which is not timed."""
    times = {name: [] for name in ways}
    for _ in range(ROUNDS + 2):
        for name, way in ways.items():
            torch.cuda.synchronize()
            start = time.perf_counter()
            undo = way()
            times[name].append(time.perf_counter() - start)
            if undo:
                undo()
    medians = {name: statistics.median(all_[2:]) for name, all_ in times.items()}
    print(f"{title}, {size // MIB} MiB")
    for name, median in medians.items():
        speed = f"{size / median / 1e9:6.1f} GB/s {medians['torch, pinned'] / median:5.2f} x"
        print(f"  {name:<28}{median * 1e3:8.3f} ms {speed}")


def paged(cache):
    """The cache's layers, each with all of its pages in no order."""
    layers = cache.view(LAYERS, -1, PAGE)
    pages = torch.randperm(layers.shape[1], generator=torch.Generator().manual_seed(1)).numpy()
    return {str(index): tensorferry.Pages(layer, pages) for index, layer in enumerate(layers)}


def measure(prefill, decode, size):
    source = torch.randint(256, [size], dtype=torch.uint8, device="cuda")
    target = torch.zeros_like(source)
    pinned, pageable = source.cpu().pin_memory(), source.cpu()

    def torch_copy(to, origin):
        to.copy_(origin, non_blocking=True)
        torch.cuda.synchronize()

    def put(tensors):
        ticket = prefill.put(tensors)
        return lambda: prefill.drop(ticket)

    def check():
        assert torch.equal(target, source)
        target.zero_()

    def load(call):
        return lambda: (call(), check)[1]

    source_pages, target_pages = paged(source), paged(target)
    ways = {
        "torch, pinned": lambda: torch_copy(pinned, source),
        "torch, pageable": lambda: torch_copy(pageable, source),
        "put": lambda: put({"x": source}),
        "put, 32 layers of pages": lambda: put(source_pages),
    }
    compare("device to host", size, ways)

    dense, layers = (prefill.put(one, readers=None) for one in ({"x": source}, source_pages))
    tensor = decode.get(dense)["x"]
    ways = {
        "torch, pinned": load(lambda: torch_copy(target, pinned)),
        "torch, pageable": load(lambda: torch_copy(target, pageable)),
        "copy_to": load(lambda: tensor.copy_to(target).wait()),
        "get(into=)": load(lambda: decode.get(dense, into={"x": target})),
        "get, 32 layers of pages": load(lambda: decode.get(layers, into=target_pages)),
    }
    compare("host to device", size, ways)
    for ticket in (dense, layers):
        prefill.drop(ticket)


def main():
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}. Medians of {ROUNDS}.")
    with tensorferry.Endpoint() as prefill, tensorferry.Endpoint() as decode:
        for size in (16 * MIB, 64 * MIB, 512 * MIB):
            measure(prefill, decode, size)


if __name__ == "__main__":
    main()
