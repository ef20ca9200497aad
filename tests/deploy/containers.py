"""Runs the images under podman."""

import os

from helpers import run
from services import Site

STORE = os.path.join(os.path.dirname(__file__), "../../build/containers")
PODMAN = ["podman", "--runtime=runc", "--cgroup-manager=cgroupfs", "--events-backend=none"]
PODMAN += [f"--root={os.path.realpath(STORE)}"]
BASE, IMAGE, PYTHON_IMAGE = (f"tensorferry-test:{tag}" for tag in ("base", "runtime", "python"))
LOCKED_DOWN = ["--read-only", "--read-only-tmpfs=false", "--cap-drop=ALL", "--pull=never"]
LOCKED_DOWN += ["--security-opt=no-new-privileges", "--ulimit=nofile=4096", "--ulimit=nproc=4096"]


class Host(Site):
    def __init__(self, directory):
        super().__init__(directory)
        self._names = []

    def volume(self, name, size=None):
        """A directory that anyone can write: on a tmpfs of its own, if it has a size."""
        path = self.directory / name
        path.mkdir(parents=True)
        if size:
            run("mount", "-t", "tmpfs", "-o", f"size={size}", "tmpfs", path)
            self._stack.callback(run, "umount", "--lazy", path)
        path.chmod(0o777)
        return path

    def container(self, *arguments, flags=(), node=None, image=IMAGE):
        """`node` is one of Site.nodes. Without it, the container has no network."""
        name = f"tensorferry-test-{os.getpid()}-{len(self._names)}"
        self._names.append(name)
        network = node[1].replace("--net=", "ns:") if node else "none"
        command = ["run", f"--name={name}", f"--network={network}", *LOCKED_DOWN, *flags]
        process = self.spawn(*PODMAN, *command, image, *arguments)
        process.name = name
        return process

    def close(self):
        if self._names:
            run(*PODMAN, "rm", "--force", "--ignore", "--time=0", *self._names)
        super().close()


def finished(container, status=0):
    assert container.popen.wait(120) == status, container.log
    return container.log
