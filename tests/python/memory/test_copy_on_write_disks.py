"""A file system that cannot reserve blocks for overwriting never holds a segment."""

import subprocess

import pytest

from helpers import MIB, lacking, need_namespaces, need_program, run, run_script

# Run in a mount namespace. It takes the image, a directory for mounts, a target and a command.
MOUNT = 'mount -o loop "$0" "$1" && cd "$1" && {} && shift 2 && exec "$@"'
LAYERS = {
    "direct": 'mount --bind . "$2"',
    "overlay": 'mkdir l u w && mount -t overlay -o lowerdir=l,upperdir=u,workdir=w overlay "$2"',
}


@pytest.fixture(params=LAYERS)
def mounted(request, tmp_path):
    def prefix(kind, target):
        """A command's prefix that mounts a new file system of this kind at `target`."""
        need_namespaces()
        image, place = tmp_path / "image", tmp_path / "mount"
        place.mkdir()
        with image.open("wb") as file:
            file.truncate(128 * MIB)
        run(need_program(f"mkfs.{kind}"), "-q", image)
        probe = ["unshare", "-m", "mount", "-o", "loop", image, place]
        if subprocess.run(probe, capture_output=True, check=False).returncode:
            lacking(f"this user cannot mount {kind}")
        script = MOUNT.format(LAYERS[request.param])
        return ["unshare", "-m", "sh", "-c", script, image, place, target]

    return prefix


START = """
    import sys, tensorferry
    for key in ("spill_dir", "shm_dir"):
        try:
            tensorferry.Endpoint(config={key: sys.argv[1]}).close()
            print("started")
        except tensorferry.ConfigError as error:
            print(error)
"""


@pytest.mark.parametrize(("kind", "outcome"), [("btrfs", "copy-on-write"), ("ext4", "started")])
def test_a_chosen_directory_is_refused_at_start(tmp_path, mounted, kind, outcome):
    target = tmp_path / "target"
    target.mkdir()
    output = run_script(tmp_path, START, target, prefix=mounted(kind, target)).stdout
    assert output.count(outcome) == 2, output


def test_the_default_directory_is_left_out(tmp_path, mounted, monkeypatch):
    monkeypatch.delenv("TENSORFERRY_SPILL_DIR")
    code = """
        import numpy as np, tensorferry
        with tensorferry.Endpoint(config={"arena": {"max": "1MiB"}}) as endpoint:
            ticket = endpoint.put({"x": np.ones(1 << 21, np.uint8)})
            print(endpoint.stats()["spill_bytes"], endpoint.get(ticket)["x"].numpy().sum())
    """
    done = run_script(tmp_path, code, prefix=mounted("btrfs", "/var/tmp"))
    assert list(map(float, done.stdout.split())) == [0, 2 * MIB]
    assert "copy-on-write" in done.stderr
