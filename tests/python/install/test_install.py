"""Installs the wheels that $WHEELS lists, and the last commit. `./dev test-install` runs it."""

import os
import re
import shutil
import sys
import zipfile
from pathlib import Path

import pytest

from helpers import ROOT, run, snippets

OLD_DEBIAN = ROOT / "build/bullseye"
PODMAN = ["podman", "--runtime=runc", "--cgroup-manager=cgroupfs", "--events-backend=none"]
PODMAN += [f"--root={ROOT}/build/containers", "run", "--rm", "--shm-size=2g"]
PODMAN += ["--ulimit=nofile=4096", "--ulimit=nproc=4096", "--timeout=280"]
WHEELS = {
    "3." + re.search(r"-cp3(\d+)-", path)[1]: path for path in os.environ["WHEELS"].splitlines()
}
ROUND_TRIP = "e = tensorferry.Endpoint(); e.send(e.name, {'x': b'x'}); e.recv(); e.close()"


@pytest.fixture(autouse=True)
def outside_the_checkout(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.chdir(tmp_path)
    Path("readme.py").write_text("\n".join(snippets("README.md")))
    shutil.copy(Path(__file__).with_name("serve_once.py"), ".")


@pytest.fixture(scope="session")
def old_debian():
    if not OLD_DEBIAN.exists():
        partial = OLD_DEBIAN.with_suffix(".partial")
        shutil.rmtree(partial, ignore_errors=True)
        run("debootstrap", "--variant=minbase", "bullseye", partial, timeout=1200)
        partial.rename(OLD_DEBIAN)
    return OLD_DEBIAN


@pytest.fixture(scope="session")
def unpacked(tmp_path_factory):
    """The wheel for this Python, as a directory for PYTHONPATH."""
    directory = tmp_path_factory.mktemp("unpacked")
    with zipfile.ZipFile(WHEELS["{}.{}".format(*sys.version_info)]) as wheel:
        wheel.extractall(directory)
    return directory


def try_as_a_newcomer(run_there):
    """`run_there` runs a command in the working directory, and finds programs in env/bin."""
    assert "shm (512, 1024)" in run_there("env/bin/python", "readme.py").stdout
    assert run_there("env/bin/python", "serve_once.py").stdout == "[0 2 4]\n"
    assert "verified" in run_there("env/bin/tensorferry", "demo").stdout
    code = "import tensorferry; print(tensorferry.pin(bytes(9), device=9999).reason)"
    assert "without the CUDA Toolkit" not in run_there("env/bin/python", "-c", code).stdout
    package = next(Path().glob("env/lib/*/site-packages/tensorferry"))
    assert {"py.typed", "_core.pyi"} <= {path.name for path in package.iterdir()}


@pytest.mark.parametrize("version", WHEELS)
def test_a_wheel_runs_on_an_older_glibc_with_no_compiler(old_debian, tmp_path, version):
    def inside(*command, flags=("--network=none",)):
        place = [f"--volume={tmp_path}:{tmp_path}", f"--workdir={tmp_path}"]
        return run(*PODMAN, *flags, *place, "--rootfs", f"{old_debian}:O", *command)

    assert inside("getconf", "GNU_LIBC_VERSION").stdout == "glibc 2.31\n"
    inside("sh", "-c", "! command -v cc && ! command -v c++")
    conda = ["micromamba", "create", "--yes", "--override-channels", "--channel=conda-forge"]
    run(*conda, f"--prefix={tmp_path}/env", f"python={version}", "pip")
    wheel = shutil.copy(WHEELS[version], tmp_path)
    online = ["--network=host", "--env=PIP_CERT=/etc/host-ca.crt"]
    online += ["--volume=/etc/ssl/certs/ca-certificates.crt:/etc/host-ca.crt:ro"]
    inside("env/bin/pip", "install", f"{wheel}[client]", flags=online)

    try_as_a_newcomer(inside)
    # This Python brings libraries of its own, which must not stand in for missing ones.
    module = next(Path().glob("env/lib/*/site-packages/tensorferry/_core*.so"))
    assert "not found" not in inside("ldd", module).stdout
    older = "from ctypes import *; CDLL('/usr/lib/x86_64-linux-gnu/libstdc++.so.6', RTLD_GLOBAL)"
    inside("env/bin/python", "-c", f"{older}; import tensorferry; {ROUND_TRIP}")


def test_an_install_from_git_runs_here():
    run(sys.executable, "-m", "venv", "env")
    run("env/bin/pip", "install", f"git+{ROOT.as_uri()}", "grpcio", "protobuf", timeout=3000)
    try_as_a_newcomer(run)


@pytest.mark.parametrize("order", ["tensorferry, {}", "{}, tensorferry"])
def test_the_wheel_shares_a_process_with_other_copies_of_its_libraries(unpacked, order):
    imports = order.format("torch, grpc, zmq, ssl, google.protobuf.descriptor_pb2")
    others = "zmq.Context().socket(zmq.PAIR); ssl.create_default_context(); str(torch.ones(2) + 1)"
    code = f"import {imports}; {ROUND_TRIP}; {others}"
    run(sys.executable, "-c", code, env=os.environ | {"PYTHONPATH": str(unpacked)})


def test_no_symbol_of_the_wheel_can_meet_another_library(unpacked):
    listing = run("nm", "--dynamic", "--defined-only", *unpacked.rglob("*.so*")).stdout
    names = set(re.findall(r"^\w+ [^A] ([^@\n]+)", listing, re.M))
    names -= {"_init", "_fini", "_end", "_edata", "__bss_start"}
    assert {name for name in names if not name.startswith("tensorferry_")} == {"PyInit__core"}


def test_no_library_looks_for_files_where_it_was_built(unpacked):
    libraries = list(unpacked.glob("*.libs/*"))
    assert libraries
    assert [path.name for path in libraries if bytes(ROOT) in path.read_bytes()] == []


def test_the_http_library_has_tls(unpacked):
    (library,) = unpacked.glob("*.libs/libmicrohttpd*")
    ask = f"ctypes.CDLL('{library}').tensorferry_MHD_is_feature_supported(2)"  # MHD_FEATURE_TLS
    assert run(sys.executable, "-c", f"import ctypes; print({ask})").stdout == "1\n"


def test_the_libraries_come_with_their_licenses(unpacked):
    (licenses,) = unpacked.glob("*.dist-info/licenses/vendored")
    for package in ("gnutls", "libgrpc", "libstdcxx", "nlohmann_json", "openssl", "zeromq"):
        assert any((licenses / package).iterdir())
