"""The test that needs a real GPU skips on a machine that has only the device file."""

import sys
from pathlib import Path

from helpers import run, with_tmpfs


def test_a_device_file_without_a_gpu_is_a_reason_to_skip():
    devices = "mknod /dev/null c 1 3 && mknod /dev/urandom c 1 9"
    script = f'{devices} && mkdir /dev/shm && touch /dev/nvidiactl && exec "$@"'
    test = [
        sys.executable,
        "-m",
        "pytest",
        Path(__file__).with_name("test_gpu.py"),
        "-k",
        "real_gpu",
    ]
    done = run(*with_tmpfs("/dev", "16m"), "sh", "-c", script, "sh", *test)
    assert "torch cannot use a GPU: " in done.stdout
    assert "1 skipped" in done.stdout
