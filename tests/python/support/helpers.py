import os
import shutil
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
PATIENT = 60
MIB = 1 << 20


def eventually(condition):
    deadline = time.monotonic() + PATIENT
    while not condition():
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.005)


def slots_return(endpoint):
    eventually(lambda: endpoint.stats()["arena_live_slots"] == 0)


def run(*command, timeout=300, **options):
    """Returns the output of a program, which must succeed."""
    done = subprocess.run(
        command, capture_output=True, text=True, timeout=timeout, check=False, **options
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def run_script(directory, code, *arguments, prefix=(), **options):
    path = directory / "script.py"
    path.write_text(textwrap.dedent(code))
    return run(*prefix, sys.executable, path, *arguments, cwd=directory, **options)


def lacking(what):
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(what)


def need_program(name):
    return shutil.which(name) or lacking(f"{name} is not installed")


def need_namespaces():
    if subprocess.run(["unshare", "-mn", "true"], capture_output=True, check=False).returncode:
        lacking("this user cannot make namespaces")


def with_tmpfs(directory, size):
    """A command's prefix that mounts a tmpfs at `directory`, for that command alone."""
    need_namespaces()
    script = f'mount -t tmpfs -o size={size} tmpfs "$0" && exec "$@"'
    return ["unshare", "-m", "sh", "-c", script, directory]


def snippets(page):
    """The Python blocks of a Markdown page."""
    blocks = (ROOT / page).read_text().split("```")[1::2]
    return [block.removeprefix("python\n") for block in blocks if block.startswith("python\n")]
