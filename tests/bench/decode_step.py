"""Times a decode step: 8 KiB for each of 256 requests, and an answer of 128 B to each.

The follower answers a message as it gets it, and the step ends when the leader has every answer.
All libraries copy from a NumPy array, read only the stamp, and sleep when there is nothing to read.
"""

import argparse
import contextlib
import ctypes
import json
import multiprocessing
import os
import random
import statistics
import struct
import time
from multiprocessing.connection import wait

import numpy as np

REQUESTS, MESSAGE_BYTES, ANSWER_BYTES = 256, 8 << 10, 128
STAMP = struct.Struct("QQ")  # A payload starts with its request's number and the step's serial.
STEPS_A_TURN = 10
WARM_UP = 1
PATIENCE = 120


def swap(link, value=None):
    link.send(value)
    return link.recv()


class Tensorferry:
    def __init__(self, leads, link, **settings):
        import tensorferry

        self.endpoint = tensorferry.Endpoint(config=settings | {"log.level": "warning"})
        self.close = self.endpoint.close
        self.to = swap(link, self.endpoint.address)
        self.ids = [f"r{request}" for request in range(REQUESTS)]

    def send(self, request, payload):
        self.endpoint.send(self.to, {"x": payload}, request_id=self.ids[request])

    def receive(self):
        return STAMP.unpack_from(self.endpoint.recv()["x"].numpy())


class TensorferryRing(Tensorferry):
    def __init__(self, leads, link):
        super().__init__(leads, link, lane="ring")


class Pyzmq:
    """It copies, as pyzmq advises below 64 KiB. A step fits under the default high-water mark."""

    def __init__(self, leads, link):
        import zmq

        self.socket = zmq.Context().socket(zmq.PAIR)
        self.close = self.socket.close
        (self.socket.bind if leads else self.socket.connect)(f"ipc://@step-{os.getppid()}")

    def send(self, request, payload):
        self.socket.send(payload)

    def receive(self):
        return STAMP.unpack_from(self.socket.recv())


class Iceoryx2:
    """A service each way, which buffers a whole step. It does not poll: each send has an event."""

    def __init__(self, leads, link):
        import iceoryx2 as iox

        iox.set_log_level(iox.LogLevel.Error)
        self.node = iox.NodeBuilder.new().create(iox.ServiceType.Ipc)

        def services(size):
            name = iox.ServiceName.new(f"step-{os.getppid()}-{size}")

            class Payload(ctypes.Structure):
                _fields_ = (("bytes", ctypes.c_uint8 * size),)

            data = self.node.service_builder(name).publish_subscribe(Payload).max_subscribers(1)
            data = data.subscriber_max_buffer_size(REQUESTS).enable_safe_overflow(False)
            return data.open_or_create(), self.node.service_builder(name).event().open_or_create()

        if not leads:
            link.recv()
        data, event = services(MESSAGE_BYTES if leads else ANSWER_BYTES)
        self.publisher = data.publisher_builder().create()
        self.notifier = event.notifier_builder().create()
        data, event = services(ANSWER_BYTES if leads else MESSAGE_BYTES)
        self.subscriber = data.subscriber_builder().create()
        self.listener = event.listener_builder().create()
        if leads:
            link.send(None)
        self.source = None

    def send(self, request, payload):
        self.source = self.source or payload.ctypes.data  # Slow to ask for, and always the same.
        sample = self.publisher.loan_uninit()
        ctypes.memmove(sample.payload_ptr, self.source, len(payload))
        sample.assume_init().send()
        self.notifier.notify()

    def receive(self):
        while (sample := self.subscriber.receive()) is None:
            self.listener.blocking_wait()
        return STAMP.unpack(ctypes.string_at(sample.payload_ptr, STAMP.size))

    def close(self):
        vars(self).clear()


LIBRARIES = {
    "tensorferry": Tensorferry,
    "tensorferry, ring": TensorferryRing,
    "iceoryx2": Iceoryx2,
    "pyzmq": Pyzmq,
}


def lead(library, payload, serial):
    start = time.perf_counter()
    for request in range(REQUESTS):
        STAMP.pack_into(payload, 0, request, serial)
        library.send(request, payload)
    for request in range(REQUESTS):
        assert library.receive() == (request, serial), "the wrong answer"
    return time.perf_counter() - start


def follow(library, payload, serial):
    for request in range(REQUESTS):
        assert library.receive() == (request, serial), "the wrong message"
        STAMP.pack_into(payload, 0, request, serial)
        library.send(request, payload)


def play(kind, leads, link, orders, turns):
    payload = np.ones(MESSAGE_BYTES if leads else ANSWER_BYTES, np.uint8)
    with contextlib.closing(kind(leads, link)) as library:
        swap(link)
        for turn in range(turns):
            serials = range(turn * STEPS_A_TURN, (turn + 1) * STEPS_A_TURN)
            if leads:
                orders.recv()
                orders.send([lead(library, payload, serial) for serial in serials])
            else:
                for serial in serials:
                    follow(library, payload, serial)
        if leads:
            orders.recv()  # So that it closes in nobody's turn.
        swap(link)


def start(kind, turns, stack):
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    players = []
    for leads, link in zip((True, False), context.Pipe(), strict=True):
        players.append(context.Process(target=play, args=(kind, leads, link, theirs, turns)))
        players[-1].start()
        stack.callback(players[-1].kill)
    return ours, players


def compare(rounds):
    turns = WARM_UP + rounds
    samples = {name: [] for name in LIBRARIES}
    with contextlib.ExitStack() as stack:
        pairs = {name: start(kind, turns, stack) for name, kind in LIBRARIES.items()}
        for _ in range(turns):
            for name, (orders, players) in random.sample(list(pairs.items()), len(pairs)):
                orders.send(None)
                if orders not in wait([orders, *(one.sentinel for one in players)], PATIENCE):
                    raise SystemExit(f"{name} did not finish a decode step")
                samples[name] += orders.recv()
        for orders, players in pairs.values():
            orders.send(None)
            for player in players:
                player.join(PATIENCE)
    figures = {}
    for name, seconds in samples.items():
        times = sorted(1e6 * one for one in seconds[WARM_UP * STEPS_A_TURN :])
        rank = -(-99 * len(times) // 100) - 1
        figures[name] = {"median_us": statistics.median(times), "p99_us": times[rank]}
    for one in figures.values():
        one["ratio_to_pyzmq"] = one["median_us"] / figures["pyzmq"]["median_us"]
    return figures


def show(figures):
    print(f"\n{'FROM PYTHON':<40}{'P50 us':>11}{'P99':>11}{'RATIO TO PYZMQ':>16}")
    for name, one in figures.items():
        print(
            f"{'decode step':<17}{name:<23}{one['median_us']:>11.0f}{one['p99_us']:>11.0f}"
            f"{one['ratio_to_pyzmq']:>16.2f}"
        )
    print("Less is faster. None of them polls: iceoryx2 sleeps on an event.", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=20, help=f"turns of {STEPS_A_TURN} steps")
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds takes a whole number from 1 up")
    figures = compare(options.rounds)
    print(json.dumps(figures, indent=2)) if options.json else show(figures)


if __name__ == "__main__":
    main()
