import contextlib
import shutil
import subprocess

import pytest
from containers import BASE, IMAGE, PODMAN, PYTHON_IMAGE, Host

from helpers import ROOT, run


def make_base(directory):
    """A plain Debian 12 that trusts what this machine does, so that no registry is needed."""
    packages = "--include=ca-certificates"
    run("debootstrap", "--variant=minbase", packages, "bookworm", directory, timeout=1200)
    shutil.rmtree(directory / "var/cache/apt/archives")
    shutil.copy("/etc/ssl/certs/ca-certificates.crt", directory / "etc/host-ca.crt")
    run("tar", "-cf", directory / "../base.tar", "-C", directory, ".")
    changes = ["PIP_CERT=/etc/host-ca.crt", "PATH=/usr/local/bin:/usr/sbin:/usr/bin"]
    run(*PODMAN, "import", *(f"--change=ENV {c}" for c in changes), directory / "../base.tar", BASE)


@pytest.fixture(scope="session")
def images(tmp_path_factory):
    if subprocess.run([*PODMAN, "image", "exists", BASE], check=False).returncode:
        make_base(tmp_path_factory.mktemp("base") / "root")
    build = [*PODMAN, "build", "--layers", "--network=host", f"--build-arg=BASE={BASE}"]
    for flags in (["-t", IMAGE], ["-t", PYTHON_IMAGE, "--target=python"]):
        run(*build, *flags, "-f", ROOT / "deploy/Dockerfile", ROOT, timeout=3000)


@pytest.fixture
def host(images, tmp_path):
    with contextlib.closing(Host(tmp_path)) as made:
        yield made
