"""Live endpoints make their files again when run_dir is deleted."""

import json
import logging
import os
import shutil
import time
from pathlib import Path

import pytest

from helpers import MIB, PATIENT, eventually, run
from scripts import Script
from services import PROGRAM
from tensorferry import ConfigError, Endpoint


@pytest.fixture
def run_dir(node):
    return Path(node) / f"tensorferry-{os.geteuid()}"


def files(directory):
    return set(os.listdir(directory)) if directory.exists() else set()


def path_between(sender, receiver):
    sender.send(receiver.name, {"x": bytes(MIB)}, timeout=10)
    with receiver.recv(timeout=PATIENT) as message:
        return message.path


def empty(directory):
    for file in directory.iterdir():
        file.unlink()


def remove_sockets(directory):
    for file in directory.iterdir():
        if file.is_socket():
            file.unlink()


@pytest.mark.parametrize("delete", [shutil.rmtree, empty, remove_sockets])
def test_every_file_comes_back_with_one_warning(run_dir, delete, caplog):
    claim = {"arena.max": "8MiB"}
    with Endpoint("old", config=claim) as old, Endpoint("friend", config=claim) as friend:
        assert path_between(friend, old) == "shm"
        before = files(run_dir)
        delete(run_dir)
        eventually(lambda: files(run_dir) == before)

        assert path_between(friend, old) == path_between(old, friend) == "shm"
        with Endpoint("new") as new:
            assert path_between(new, old) == path_between(friend, new) == "shm"
        shown = json.loads(run(*PROGRAM, "top", "--json", "--interval=10ms").stdout)["endpoints"]
        assert {one["name"] for one in shown} == {"old", "friend"}
    eventually(lambda: len(caplog.records) >= 2)
    assert [record.levelno for record in caplog.records] == [logging.WARNING] * 2
    assert caplog.text.count("have been restored") == 2
    assert not files(run_dir)


def test_the_name_cannot_be_taken_meanwhile(run_dir):
    with Script("with tensorferry.Endpoint('old'): print('ready'); input()") as old:
        old.read()
        shutil.rmtree(run_dir)
        with pytest.raises(ConfigError, match="is taken"):
            Endpoint("old")


def test_a_peer_that_is_dialled_meanwhile_is_on_the_same_node(run_dir):
    with Endpoint("old") as old:
        shutil.rmtree(run_dir)
        with Endpoint("new") as new:
            assert path_between(old, new) == path_between(new, old) == "shm"


def test_a_stream_goes_on_whole(run_dir, sender, receiver):
    path_between(sender, receiver)
    shutil.rmtree(run_dir)
    count = 0
    while sum(name.endswith(".gate") for name in files(run_dir)) < 2 or count % 100:
        assert count < 100_000, "the files never came back"
        sender.send("receiver", {}, key=str(count))
        assert receiver.recv(timeout=PATIENT).key == str(count)
        count += 1


def test_a_deleted_run_dir_is_back_within_two_seconds(run_dir):
    """A busy machine can delay any one round, so one of ten must be in time.

    Each round starts just after the files were made, and so waits for a whole interval.
    """

    def seconds_until_back():
        shutil.rmtree(run_dir)
        start = time.monotonic()
        eventually(lambda: files(run_dir) == before)
        return time.monotonic() - start

    with Endpoint("old"):
        before = files(run_dir)
        assert any(seconds_until_back() < 2 for _ in range(10))
