"""The README's examples run as typed in the shells that companies give their people."""

import os
import re
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest

from helpers import ROOT, need_namespaces, need_program, run, snippets

NOBODY = 54321  # As in a pod with runAsUser, this has no entry in /etc/passwd.

# What each shell does before the example. Port 9 has no proxy, so whatever asks one fails.
HABITS = {
    "no_home": "unset HOME USER LOGNAME XDG_RUNTIME_DIR",
    "few_descriptors": "ulimit -n 128",
    "no_locking": "ulimit -l 0 -c 0",
    "small_stack": "ulimit -s 1024",
    "open_umask": "umask 000",
    "strict_umask": "umask 277",
    "missing_locale": "export LC_ALL=xx_XX.ISO-8859-9 TZ=Nowhere/Else",
    "turkish": 'export LOCPATH="$LOCALES" LC_ALL=tr_TR.ISO-8859-9',
    "proxy": "export {http,https,grpc,all}_proxy=http://127.0.0.1:9; unset no_proxy NO_PROXY",
    "missing_tmpdir": "export TMPDIR=/nonexistent",
    "closed_input": "exec <&-",
    "ignored_signals": "trap '' HUP PIPE CHLD",
    "kubernetes": "export TENSORFERRY_PORT=tcp://10.0.0.1:80 TENSORFERRY_SERVICE_HOST=10.0.0.1",
    "dockers_shm": "",
    "read_only_var_tmp": "",
}
MOUNTS = {
    "dockers_shm": "mount -t tmpfs -o size=64m,noexec,mode=1777 tmpfs /dev/shm",
    "read_only_var_tmp": "mount -t tmpfs -o ro tmpfs /var/tmp",
}
SHELLS = {
    "all_strict": [name for name in HABITS if name not in ("open_umask", "missing_locale")],
    "all_lax": ["no_home", "open_umask", "missing_locale", "proxy"],
}


def readme_lines(start):
    """The README's shell block that starts so."""
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "README.md").read_text(), re.S)
    return next(block for block in blocks if block.startswith(start))


@pytest.fixture(scope="module")
def locales(tmp_path_factory):
    """Turkish has a decimal comma and a dotless i."""
    directory = tmp_path_factory.mktemp("locales")
    localedef = need_program("localedef")
    run(localedef, "-i", "tr_TR", "-f", "ISO-8859-9", directory / "tr_TR.ISO-8859-9")
    return directory


@pytest.fixture(params=SHELLS)
def shell(request, site, locales, monkeypatch):
    """Starts lines of bash in a checkout, without privileges, on a machine of their own."""
    need_namespaces()
    for name in ("TENSORFERRY_SHM_DIR", "TENSORFERRY_SPILL_DIR"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("LOCALES", str(locales))
    checkout = site.directory / "my çheckout"
    (checkout / "build").mkdir(parents=True)
    (checkout / "build/release").symlink_to(Path(os.environ["BUILD_DIR"]))
    (checkout / "docs").symlink_to(ROOT / "docs")
    habits = SHELLS[request.param]
    machine = ["ip link set lo up", "mount -t tmpfs tmpfs /dev/shm"]
    machine += [MOUNTS[name] for name in habits if name in MOUNTS]
    become = f"unshare --user --map-user={NOBODY} --map-group={NOBODY}"

    def start(lines):
        typed = "\n".join([*(HABITS[name] for name in habits), "set -e", "PATH=$PWD/build/release/bin:$PATH", lines])
        script = " && ".join([*machine, f"exec {become} bash -c {shlex.quote(typed)}"])
        namespaces = ["unshare", "--mount", "--net", "--pid", "--fork", "--kill-child"]
        return site.spawn(*namespaces, "--mount-proc", "sh", "-c", script, cwd=checkout)

    start.checkout = checkout
    return start


def finish(process):
    assert process.popen.wait(300) == 0, process.log
    return process.log


def test_the_demo(shell):
    log = finish(shell("tensorferry demo"))
    assert all(path in log for path in ("shm", "file", "inline"))


def test_the_service(shell):
    need_program("curl")
    up, call = readme_lines("tensorferry up").split("\n", 1)
    wait = "until grep -q 'every pipeline is ready' \"$LOG\"; do sleep 0.05; kill -0 $!; done"
    log = finish(shell(f"LOG=$(readlink /proc/$$/fd/1)\n{up}\n{wait}\n{call}kill $!\nwait $!"))
    assert '"data":[1,2]' in log


def test_python(shell):
    (shell.checkout / "example.py").write_text(snippets("README.md")[0])
    assert "shm (512, 1024)" in finish(shell(f"{sys.executable} example.py"))


def test_cxx(shell):
    assert "2097152 bytes from prefill by shm" in finish(shell("build/release/bin/quickstart"))


def test_send_and_recv(shell):
    from safetensors.numpy import save_file

    model = shell.checkout / "model.safetensors"
    save_file({"ağırlık": np.linspace(0, 1.5, 1 << 20)}, model)  # noqa: RUF001
    finish(shell(readme_lines("tensorferry recv") + "wait $!"))
    assert (shell.checkout / "received/000001.safetensors").read_bytes() == model.read_bytes()
