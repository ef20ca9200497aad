"""Times what Python adds to a message, what other waiters add, and Pipe beside the standard one."""

import argparse
import asyncio
import contextlib
import importlib
import importlib.util
import json
import multiprocessing
import os
import statistics
import threading
import time
from collections.abc import Awaitable, Callable
from typing import Any

import numpy as np

import tensorferry
from tensorferry import _core

_TURNS_A_ROUND = 4
_MESSAGES_A_TURN = 256
_MANY_TENSORS = 257
_WAITERS = 1000
_WAITER_TURNS_A_ROUND = 3
_WAITER_MESSAGES_A_TURN = 5


def _numpy_views(message: tensorferry.Message, names: list[str]) -> object:
    return [message[name].numpy() for name in names]


def _torch_views(message: tensorferry.Message, names: list[str]) -> object:
    return [message[name].torch() for name in names]


def _added_us(
    tensors: dict[str, Any],
    views: Callable[[tensorferry.Message, list[str]], object],
    rounds: int,
    at_once: int,
) -> tuple[float, float]:
    """The median time of a message in C++, and the median of what Python adds to that.

    `at_once` messages are sent, and then received.
    """
    names = list(tensors)
    turns = _MESSAGES_A_TURN // at_once
    with tensorferry.Endpoint() as sender, tensorferry.Endpoint() as receiver:
        to = receiver.name

        def in_python() -> float:
            start = time.perf_counter()
            for _ in range(turns):
                for _ in range(at_once):
                    sender.send(to, tensors, request_id="r")
                for _ in range(at_once):
                    with receiver.recv() as message:
                        views(message, names)
            return time.perf_counter() - start

        def in_cpp() -> float:
            start = time.perf_counter()
            _core.exchange_messages(sender._core, receiver._core, tensors, turns, at_once)
            return time.perf_counter() - start

        pairs = [(in_cpp(), in_python()) for _ in range((rounds + 1) * _TURNS_A_ROUND)][
            _TURNS_A_ROUND:
        ]
    scale = 1e6 / _MESSAGES_A_TURN
    return (
        statistics.median(cpp for cpp, _ in pairs) * scale,
        statistics.median(python - cpp for cpp, python in pairs) * scale,
    )


def measure_overhead(rounds: int) -> dict[str, dict[str, float]]:
    libraries: dict[str, tuple[Any, Any]] = {"numpy": (np, _numpy_views)}
    if importlib.util.find_spec("torch"):
        libraries["torch"] = (importlib.import_module("torch"), _torch_views)
    figures = {}
    for name, (library, views) in libraries.items():
        many = {f"t{i}": library.ones((4, 8)) for i in range(_MANY_TENSORS)}
        cpp, one_added = _added_us({"t0": many["t0"]}, views, rounds, 1)
        _, in_step = _added_us({"t0": many["t0"]}, views, rounds, _MESSAGES_A_TURN)
        _, many_added = _added_us(many, views, rounds // 4 + 1, 1)
        figures[name] = {
            "cpp_message_us": cpp,
            "added_message_us": one_added,
            "added_in_step_us": in_step,
            "added_tensor_us": (many_added - one_added) / (_MANY_TENSORS - 1),
        }
    return figures


async def _take_turns(
    message: Callable[[tensorferry.Endpoint, tensorferry.Endpoint], Awaitable[None]],
    pairs: list[tuple[tensorferry.Endpoint, tensorferry.Endpoint]],
    rounds: int,
) -> dict[str, float]:
    """Times `message` on a pair of endpoints without waiters, then on one with them.

    The pairs share a core, the GIL and the loop, so waiters could slow the pair that has none, and
    make the ratio too low. A pause lets those that a turn woke go back to sleep. Those that wake on
    a timer can still fall in either's turn, which the median leaves out only while that is rare.
    """
    times: list[list[float]] = [[], []]
    for _ in range((rounds + 1) * _WAITER_TURNS_A_ROUND):
        for pair, samples in zip(pairs, times, strict=True):
            await asyncio.sleep(0.02)
            await message(*pair)  # The first after a pause is slow.
            start = time.perf_counter()
            for _ in range(_WAITER_MESSAGES_A_TURN):
                await message(*pair)
            samples.append((time.perf_counter() - start) * 1e6 / _WAITER_MESSAGES_A_TURN)
    none, many = (statistics.median(samples[_WAITER_TURNS_A_ROUND:]) for samples in times)
    return {"none_us": none, "waiting_us": many, "ratio": many / none}


async def _among_waiters(in_threads: bool, rounds: int) -> dict[str, float]:
    tensors = {"t0": np.ones((4, 8))}

    async def blocking(sender: tensorferry.Endpoint, receiver: tensorferry.Endpoint) -> None:
        sender.send(receiver.name, tensors, request_id="r")
        receiver.recv(request_id="r").release()

    async def on_the_loop(sender: tensorferry.Endpoint, receiver: tensorferry.Endpoint) -> None:
        # It waits first. One that found its message at once would never let the other tasks run.
        receive = asyncio.create_task(receiver.recv_async(request_id="r"))
        await asyncio.sleep(0)
        sender.send(receiver.name, tensors, request_id="r")
        (await receive).release()

    def wait(request_id: str) -> None:
        with contextlib.suppress(tensorferry.Closed):
            crowded.recv(request_id=request_id)

    async def wait_async(request_id: str) -> None:
        with contextlib.suppress(tensorferry.Closed):
            await crowded.recv_async(request_id=request_id)

    others = [f"other{i}" for i in range(_WAITERS)]
    threads = [threading.Thread(target=wait, args=(other,)) for other in others if in_threads]
    with contextlib.ExitStack() as stack:
        a, b, c, crowded = (stack.enter_context(tensorferry.Endpoint()) for _ in range(4))
        tasks = [asyncio.create_task(wait_async(other)) for other in others if not in_threads]
        for thread in threads:
            thread.start()
        message = blocking if in_threads else on_the_loop
        figures = await _take_turns(message, [(a, b), (c, crowded)], rounds)
    for thread in threads:
        thread.join()
    await asyncio.gather(*tasks)
    return figures


def measure_waiters(rounds: int) -> dict[str, dict[str, float]]:
    """The cost of a message while many threads, or tasks, wait for other requests."""
    return {
        "threads": asyncio.run(_among_waiters(True, rounds)),
        "tasks": asyncio.run(_among_waiters(False, rounds)),
    }


def _serve(connection: Any, size: int) -> None:
    result = np.arange(size // 8)
    connection.send(None)
    while (serial := connection.recv()) is not None:
        result[0] = serial
        connection.send({"values": result})


def measure_pipes(size: int, rounds: int) -> dict[str, dict[str, float]]:
    context = multiprocessing.get_context("spawn")
    ways: dict[str, tuple[Any, dict[str, bool]]] = {
        "multiprocessing.Pipe": (multiprocessing.Pipe(), {}),
        "Pipe": (tensorferry.Pipe(), {}),
        "Pipe, views": (tensorferry.Pipe(), {"views": True}),
    }
    children = []
    for (ours, theirs), _ in ways.values():
        children.append(context.Process(target=_serve, args=(theirs, size), daemon=True))
        children[-1].start()
        theirs.close()
        ours.recv()
    expected = np.arange(size // 8)
    times: dict[str, list[float]] = {name: [] for name in ways}
    for serial in range(rounds + 1):
        expected[0] = serial
        for name, ((ours, _), options) in ways.items():
            start = time.perf_counter()
            ours.send(serial)
            result = ours.recv(**options)
            times[name].append(time.perf_counter() - start)
            if not np.array_equal(result["values"], expected):
                raise tensorferry.Corrupt(f"{name} gave other values")
            del result
    for ((ours, _), _), child in zip(ways.values(), children, strict=True):
        ours.send(None)
        child.join()
    first, *later = times["multiprocessing.Pipe"]
    return {
        name: {
            "first_ms": samples[0] * 1e3,
            "first_speed": first / samples[0],
            "median_ms": statistics.median(samples[1:]) * 1e3,
            "speed": statistics.median(later) / statistics.median(samples[1:]),
        }
        for name, samples in times.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tensorferry.bench", description=__doc__)
    parser.add_argument("--rounds", type=int, default=15, help="after the warm-up (default: 15)")
    parser.add_argument("--megabytes", type=int, default=256, help="of a result (default: 256)")
    parser.add_argument("--json", action="store_true", help="print JSON instead of tables")
    options = parser.parse_args()
    if min(options.rounds, options.megabytes) < 1:
        parser.error("--rounds and --megabytes take whole numbers from 1 up")
    # On one core the difference is work done. On several it is mostly how soon threads wake.
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(cores)])
    overhead = measure_overhead(options.rounds)
    waiters = measure_waiters(options.rounds)
    os.sched_setaffinity(0, cores)
    pipes = measure_pipes(options.megabytes * 10**6, options.rounds)
    if options.json:
        print(json.dumps({"overhead": overhead, "waiters": waiters, "pipes": pipes}, indent=2))
        return
    print(f"{'':8}{'A MESSAGE IN C++':>18}{'PYTHON ADDS':>14}", end="")
    print(f"{f'{_MESSAGES_A_TURN} AT ONCE':>14}{'EACH MORE TENSOR':>19}")
    for name, row in overhead.items():
        print(
            f"{name:8}{row['cpp_message_us']:15.1f} us{row['added_message_us']:11.1f} us"
            f"{row['added_in_step_us']:11.1f} us{row['added_tensor_us']:16.2f} us"
        )
    print(f"\n{'A MESSAGE':12}{'NO WAITERS':>14}{f'{_WAITERS:,} WAITERS':>16}{'RATIO':>11}")
    for name, row in waiters.items():
        print(
            f"{name:12}{row['none_us']:11.1f} us{row['waiting_us']:13.1f} us{row['ratio']:9.2f} x"
        )
    title = f"A RESULT OF {options.megabytes} MB"
    print(f"\n{title:22}{'FIRST':>10}{'SPEED':>9}{'LATER':>11}{'SPEED':>9}")
    for name, row in pipes.items():
        print(
            f"{name:22}{row['first_ms']:7.0f} ms{row['first_speed']:7.1f} x"
            f"{row['median_ms']:8.0f} ms{row['speed']:7.1f} x"
        )


if __name__ == "__main__":
    main()
