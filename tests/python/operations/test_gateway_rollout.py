"""Gateways behind a balancer, as a Service is one, are replaced while clients keep calling."""

import contextlib
import threading

import grpc
import numpy as np

from helpers import PATIENT, eventually
from relay import Relay
from services import stage
from tensorferry.client import Client


def test_no_call_fails_while_its_gateway_stops(site, pool):
    site.serve(stage("a"))
    stop, failures = threading.Event(), []

    def keep_calling(address):
        with Client(address, options={"grpc.use_local_subchannel_pool": 1}) as client:
            while not stop.is_set():
                try:
                    client.infer("p", {"x": np.arange(8)}, timeout=PATIENT)
                except grpc.RpcError as error:
                    failures.append(f"{error.code().name}: {error.details()}")

    def point_at_newest(balancer):
        host, port = site.address.split(":")
        balancer.target = (host, int(port))
        balancer.open.set()

    with contextlib.closing(Relay()) as balancer, contextlib.ExitStack() as ending:
        ending.callback(stop.set)
        point_at_newest(balancer)
        address = balancer.address.removeprefix("tcp://")
        clients = [pool.submit(keep_calling, address) for _ in range(8)]
        for generation in range(10):
            old = site.gateway
            eventually(lambda old=old: old.metric("gateway_requests_total", status="OK") > 50)
            site.start_gateway(f"--name=gateway-{generation}")
            point_at_newest(balancer)
            assert old.stop() == 0
    for client in clients:
        client.result()
    assert failures == []
