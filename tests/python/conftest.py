import concurrent.futures
import contextlib
import os
import tempfile

import pytest

import tensorferry
from services import Site


@pytest.fixture(autouse=True)
def node(monkeypatch):
    """Gives each test, and its children, a node of their own."""
    for name in [name for name in os.environ if name.startswith("TENSORFERRY_")]:
        monkeypatch.delenv(name)
    with (
        tempfile.TemporaryDirectory(dir="/dev/shm") as shm,
        tempfile.TemporaryDirectory(dir="/var/tmp") as spill,
    ):
        monkeypatch.setenv("TENSORFERRY_SHM_DIR", shm)
        monkeypatch.setenv("TENSORFERRY_SPILL_DIR", spill)
        yield shm


@pytest.fixture
def receiver():
    with tensorferry.Endpoint("receiver") as endpoint:
        yield endpoint


@pytest.fixture
def sender(receiver):
    with tensorferry.Endpoint("sender") as endpoint:
        yield endpoint


@pytest.fixture
def carry(sender, receiver):
    def carry(value, **options):
        sender.send("receiver", {"x": value}, **options)
        return receiver.recv(timeout=60)["x"]

    return carry


@pytest.fixture
def pool():
    made = concurrent.futures.ThreadPoolExecutor(64)
    yield made
    made.shutdown(wait=False)


@pytest.fixture
def site(tmp_path, node):
    with contextlib.closing(Site(tmp_path)) as made:
        yield made
