"""Installs into new virtual environments. `./dev test-install` runs it."""

import os
import sys

import pytest

from helpers import ROOT, run, snippets


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_a_new_environment_runs_the_readme_and_the_demo(tmp_path, source, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.chdir(tmp_path)
    what = os.environ["WHEEL"] if source == "wheel" else f"git+{ROOT.as_uri()}"
    programs = tmp_path / "venv/bin"
    run(sys.executable, "-m", "venv", "venv")
    run(programs / "pip", "install", what, timeout=1800)

    (tmp_path / "readme.py").write_text("\n".join(snippets("README.md")))
    run(programs / "python", "readme.py")
    assert "verified" in run(programs / "tensorferry", "demo").stdout
    (package,) = tmp_path.glob("venv/lib/*/site-packages/tensorferry")
    assert {"py.typed", "_core.pyi"} <= {path.name for path in package.iterdir()}
    code = "import tensorferry; print(tensorferry.pin(bytes(9), device=9999).reason)"
    assert "without the CUDA Toolkit" not in run(programs / "python", "-c", code).stdout
    if source == "git":
        return

    for binary in (*package.glob("_core*.so"), package / "bin/tensorferry"):
        lines = run("ldd", binary).stdout.splitlines()
        outside = [line.split()[0] for line in lines if "=>" in line and str(tmp_path) not in line]
        base = {"libc", "libm", "libpthread", "libstdc++", "libgcc_s", "libz", "libresolv"}
        assert {name.split(".so")[0] for name in outside} <= base
    # The wheel has its own copies of libzmq and protobuf.
    others = "torch, grpc, zmq, google.protobuf.descriptor_pb2"
    for imports in (f"tensorferry, {others}", f"{others}, tensorferry"):
        use = "zmq.Context(); e = tensorferry.Endpoint(); e.send(e.name, {}); e.recv()"
        code = f"import {imports}; {use}"
        run(sys.executable, "-c", code, env=os.environ | {"PYTHONPATH": str(package.parent)})
