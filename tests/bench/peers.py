"""Times Tensorferry beside other libraries. `./dev bench peers` runs it, with only loopback."""

import argparse
import contextlib
import functools
import json
import multiprocessing
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import decode_step
import numpy as np
import torch
from libraries import LIBRARIES

SHAPES = {"32 x 64 KiB": (32, 64 << 10), "4 x 2 MiB": (4, 2 << 20), "1 x 64 MiB": (1, 64 << 20)}
WARM_UP = 3
PATIENCE = 120
SPINNERS = {}


@functools.cache
def sources():
    generator = np.random.default_rng(1)
    return [
        [torch.from_numpy(generator.integers(0, 256, size, np.uint8)) for _ in range(count)]
        for count, size in SHAPES.values()
    ]


def words(tensor):
    return np.asarray(tensor).view(np.uint64)


def advance(tensors):
    """So that an earlier message's bytes do not verify."""
    for tensor in tensors:
        words(tensor)[[0, -1]] += 1


def consume(receive, shape, own):
    cpu = time.process_time()
    received = receive()
    handed = time.monotonic()
    for tensor in received:
        np.bitwise_xor.reduce(words(tensor))
    result = handed, time.monotonic(), time.process_time() - cpu
    advance(own[shape])
    for got, expected in zip(received, own[shape], strict=True):
        assert np.array_equal(words(got), words(expected)), "the bytes differ"
    return result


def follow(library):
    while True:
        shape = library.link.recv()
        library.link.send("ready")
        result = consume(functools.partial(library.receive, shape), shape, library.sources)
        library.release()
        library.link.send(result)


def lead(library, orders):
    orders.send(None)
    while True:
        shape = orders.recv()
        advance(library.sources[shape])
        alone = getattr(library, "send_and_consume", None)
        if not alone:
            library.swap(shape)
        cpu, start = time.process_time(), time.monotonic()
        handed, consumed, their_cpu = (
            alone(shape) if alone else library.send(shape) or library.link.recv()
        )
        cpu = time.process_time() - cpu + their_cpu
        library.release()
        orders.send((handed - start, consumed - start, cpu))


def play(kind, leads, link, orders):
    os.setsid()
    os.dup2(2, 1)
    try:
        library = kind(leads, link, sources())
        lead(library, orders) if leads else follow(library)
    except Exception as error:
        orders.send(f"{type(error).__name__}: {error}")


def start(kind, stack):
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    for leads, link in zip((True, False), context.Pipe(), strict=True):
        process = context.Process(target=play, args=(kind, leads, link, theirs))
        process.start()
        stack.callback(os.killpg, process.pid, signal.SIGKILL)
        if kind.spins_when_idle:
            SPINNERS.setdefault(kind, []).append(process.pid)
    return ours


def take_turn(kind, orders, shape):
    """Those that would take a core from the others run only in their own turn."""
    for spinner, pids in SPINNERS.items():
        for pid in pids:
            os.killpg(pid, signal.SIGCONT if spinner is kind else signal.SIGSTOP)
    orders.send(shape)
    return answer(orders)


def answer(orders):
    return orders.recv() if orders.poll(PATIENCE) else "it gave no answer"


def summary(samples):
    handed, consumed, cpu = (
        sorted(1e6 * v for v in column) for column in zip(*samples, strict=True)
    )
    rank = -(-99 * len(handed) // 100) - 1
    return {
        "median_us": statistics.median(handed),
        "p99_us": handed[rank],
        "consumed_median_us": statistics.median(consumed),
        "consumed_p99_us": consumed[rank],
        "cpu_us": statistics.median(cpu),
    }


def compare_libraries(rounds):
    torch.set_num_threads(1)
    sources()
    samples = {(shape, name): [] for shape in SHAPES for name in LIBRARIES}
    with contextlib.ExitStack() as stack:
        tempfile.tempdir = stack.enter_context(tempfile.TemporaryDirectory())
        os.environ |= {"TMPDIR": tempfile.tempdir, "HOME": tempfile.tempdir}
        pairs = {name: start(kind, stack) for name, kind in LIBRARIES.items()}
        skipped = {name: why for name, orders in pairs.items() if (why := answer(orders))}
        for index, shape in enumerate(SHAPES):
            for _ in range(WARM_UP + rounds):
                for name in random.sample(list(pairs), len(pairs)):
                    if name not in skipped:
                        result = take_turn(LIBRARIES[name], pairs[name], index)
                        samples[shape, name].append(result)
                        if isinstance(result, str):
                            skipped[name] = result
    figures = {
        shape: {n: summary(samples[shape, n][WARM_UP:]) for n in LIBRARIES if n not in skipped}
        for shape in SHAPES
    }
    for by_name in figures.values():
        for one in by_name.values():
            one["ratio"] = one["median_us"] / by_name["tensorferry"]["median_us"]
    return {"workloads": figures, "skipped": skipped}


def iperf3():
    server = ["iperf3", "--server", "--one-off", "--forceflush", "--bind=127.0.0.1"]
    with subprocess.Popen(server, stdout=subprocess.PIPE) as running:
        running.stdout.readline()
        client = subprocess.check_output(["iperf3", "--client=127.0.0.1", "--time=3", "--json"])
    return json.loads(client)["end"]["sum_received"]["bits_per_second"] / 8e9


def show(title, workloads):
    print(f"\n{title:<40}{'P50 us':>11}{'P99':>11}{'RATIO':>8}{'CONSUMED':>11}{'CPU':>11}")
    for workload, by_name in workloads.items():
        for name, one in by_name.items():
            if "skipped" not in one:
                consumed = f"{one['consumed_median_us']:.0f}" if "consumed_median_us" in one else ""
                print(
                    f"{workload:<17}{name:<23}{one['median_us']:>11.2f}{one['p99_us']:>11.2f}"
                    f"{one['ratio']:>8.2f}{consumed:>11}{one['cpu_us']:>11.1f}"
                )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program")
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    parser.add_argument("--chart", type=Path, help="draw the figures from Python into this file")
    options = parser.parse_args()
    command = [options.program, "bench", "--json", f"--rounds={options.rounds}"]
    report = {"native": json.loads(subprocess.check_output(command)), "iperf3_gb_s": iperf3()}
    show("FROM C++", {w["name"]: w["contenders"] for w in report["native"]["workloads"]})
    print(f"\niperf3 over loopback: {report['iperf3_gb_s']:.2f} GB/s", flush=True)
    report["decode_step"] = decode_step.compare(options.rounds)
    decode_step.show(report["decode_step"])
    report["python"] = compare_libraries(options.rounds)
    show("FROM PYTHON", report["python"]["workloads"])
    for name, why in report["python"]["skipped"].items():
        print(f"{name} did not run: {why}")
    if options.json:
        options.json.write_text(json.dumps(report, indent=2))
    if options.chart:
        import chart  # Not before the players are forked.

        chart.draw(report["python"]["workloads"], options.chart)
    sys.stdout.flush()


if __name__ == "__main__":
    main()
