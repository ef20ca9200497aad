"""An image of the built program, which deploy/Dockerfile would compile again."""

import hashlib
import io
import json
import re
import tarfile

from helpers import ROOT, run

IMAGE = "localhost/tensorferry:test"
PROGRAM = ROOT / "build/release/bin/tensorferry"


def write_image(path, busybox):
    """In the format of `docker save`. It sleeps by default, and so is every pod's sandbox too."""
    files = {name: name for name in re.findall(r"\s(/\S+)", run("ldd", PROGRAM).stdout)}
    files |= {"/bin/tensorferry": PROGRAM, "/bin/sleep": busybox}
    layer = io.BytesIO()
    with tarfile.open(fileobj=layer, mode="w", dereference=True) as archive:
        for name, source in files.items():
            archive.add(source, name)
    digest = hashlib.sha256(layer.getvalue()).hexdigest()
    config = {
        "os": "linux",
        "architecture": "amd64",
        "config": {"Cmd": ["/bin/sleep", "365d"], "User": "10001"},
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{digest}"]},
    }
    manifest = [{"RepoTags": [IMAGE], "Config": "config", "Layers": ["layer"]}]
    members = {
        "layer": layer.getvalue(),
        "config": json.dumps(config).encode(),
        "manifest.json": json.dumps(manifest).encode(),
    }
    with tarfile.open(path, "w") as archive:
        for name, data in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
