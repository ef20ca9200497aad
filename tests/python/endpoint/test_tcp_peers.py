"""Peers on other nodes: the address that they give, their forks, and the memory of their chunks."""

import os
import platform
import re

import pytest

from helpers import PATIENT, run
from scripts import Script
from tensorferry import Endpoint

OWNER = """
    import socket
    socket.sethostname("unknown-elsewhere")
    with tensorferry.Endpoint("owner", listen=sys.argv[1], config={"insecure": True}) as owner:
        print(owner.put({"x": b"the bytes"}).hex())
        input()
"""

READER = """
    try:
        message = tensorferry.Endpoint().get(bytes.fromhex(input()), timeout=float(sys.argv[1]))
        print(message["x"].numpy().tobytes().decode())
    except tensorferry.Error as error:
        print(error)
"""


def get_across(nodes, listen, timeout, *settings):
    prefix = [*nodes[0], *settings, "unshare", "-u"]
    with (
        Script(OWNER, listen, prefix=prefix) as owner,
        Script(READER, timeout, prefix=nodes[1]) as reader,
    ):
        reader.tell(owner.read())
        return reader.read()


@pytest.mark.parametrize("listen", ["tcp://0.0.0.0:0", "tcp://[::]:0"])
def test_a_node_with_one_address_is_reached_without_its_name(site, listen):
    assert get_across(site.nodes(2), listen, 10) == "the bytes"


def test_a_name_that_does_not_resolve_is_given_as_the_cause(site):
    nodes = site.nodes(2)
    run(*nodes[0], "ip", "addr", "add", "10.8.0.1/24", "dev", "eth")
    error = get_across(nodes, "tcp://0.0.0.0:0", 0.5)
    assert re.search("'unknown-elsewhere' .* not resolve.*`advertise`", error), error


def test_an_address_that_does_not_answer_is_given_as_the_cause(site):
    wrong = "TENSORFERRY_ADVERTISE=tcp://10.9.0.77"
    error = get_across(site.nodes(2), "tcp://0.0.0.0:0", 0.2, wrong)
    assert re.search(r"tcp://10\.9\.0\.77:.*`advertise`", error), error


@pytest.fixture
def other_node(node):
    return {"env": os.environ | {"TENSORFERRY_RUN_DIR": f"{node}/other"}}


FORKS = """
    import socket
    def sockets():
        paths = [f"/proc/self/fd/{number}" for number in os.listdir("/proc/self/fd")]
        links = {os.readlink(path) for path in paths if os.path.exists(path)}
        with open("/proc/self/net/tcp") as table:
            return links & {f"socket:[{row.split()[9]}]" for row in table}

    listener = socket.create_server(("127.0.0.1", 0))
    connection = socket.create_connection(listener.getsockname())
    own = sockets()
    endpoint = tensorferry.Endpoint("peer", listen=sys.argv[1])
    print(endpoint.address)
    print(endpoint.recv().key)
    endpoint.send(sys.argv[2], {}).wait()
    if os.fork() == 0:
        print(sockets() == own)
    sys.stdin.read()
    os._exit(0)
"""


def test_a_peer_that_restarts_is_reached_though_its_child_lives(other_node):
    # With so long a timeout, only the end of the connection can show the death.
    with Endpoint(listen="tcp://127.0.0.1:0", config={"peer_timeout": "1h"}) as sender:
        other_node["env"]["TENSORFERRY_PEER_TIMEOUT"] = "1h"
        with Script(FORKS, "tcp://127.0.0.1:0", sender.address, **other_node) as first:
            address = first.read()
            sender.send(address, {}, key="before").wait(PATIENT)
            assert first.read() == "before"
            child_has_only_the_programs_sockets = first.read()
            first.kill()
            first.wait()
            with Script(FORKS, address, sender.address, **other_node) as second:
                second.read()
                sender.send(address, {}, key="after").wait(PATIENT)
                assert second.read() == "after"
            assert child_has_only_the_programs_sockets == "True"


RECEIVES = """
    import ctypes, resource
    endpoint = tensorferry.Endpoint(listen="tcp://127.0.0.1:0", config={"arena.max": "64MiB"})
    print(endpoint.address)
    def receive(count):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        for _ in range(count):
            with endpoint.recv() as message:
                sender = message.sender
            endpoint.send(sender, {})
        return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before
    receive(6)
    print(receive(20))

    # A block that is a mapping of its own has this bit in the size that precedes it.
    libc = ctypes.CDLL(None)
    libc.malloc.restype = ctypes.c_size_t
    blocks = [libc.malloc(6 << 20) for _ in range(4)]
    print(all(ctypes.c_size_t.from_address(block - 8).value & 2 for block in blocks))
    input()
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it reads glibc's heap")
def test_chunks_reuse_memory_and_the_programs_large_blocks_are_still_mapped(other_node):
    payload = bytes(16 << 20)
    with Endpoint() as sender, Script(RECEIVES, **other_node) as receiver:
        address = receiver.read()
        for _ in range(26):
            sender.send(address, {"x": payload})
            sender.recv(timeout=PATIENT)
        pages = 20 * len(payload) // os.sysconf("SC_PAGESIZE")
        assert int(receiver.read()) < pages / 10
        assert receiver.read() == "True"
