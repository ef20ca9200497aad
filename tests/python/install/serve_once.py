"""Run by an installed Python: sends a request through a Python stage of `tensorferry up`."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np

from tensorferry.client import Client

Path("stages.py").write_text("def double(message): return {'x': message['x'].numpy() * 2}")
Path("pipelines.yaml").write_text(
    "pipelines: {p: {stages: [{name: a, handler: echo}, {name: b, handler: 'stages:double'}]}}"
)
command = [Path(sys.executable).with_name("tensorferry"), "up", "pipelines.yaml"]
command += ["--grpc-listen=127.0.0.1:0", "--metrics-listen=127.0.0.1:0", "--run-dir=run"]
with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as up:
    try:
        log = ""
        while "every pipeline is ready" not in log:
            line = up.stdout.readline()
            assert line, log
            log += line
        with Client(re.search(r"gRPC is at (\S+)", log)[1]) as client:
            print(client.infer("p", {"x": np.arange(3)}, timeout=60)["x"].numpy())
    finally:
        up.terminate()
        rest = up.stdout.read()
assert up.returncode == 0, log + rest
