"""Renders the Helm chart."""

import copy
import json
import subprocess

import yaml

from helpers import ROOT, need_program

CHART = ROOT / "deploy/helm/tensorferry"
EVERYTHING = {
    "pools": [
        {"name": "front", "stages": [{"name": "encode", "gpus": 0}, {"name": "prefill"}]},
        {
            "name": "back",
            "stages": [{"name": "decode", "handler": "delay", "options": {"time": "1ms"}}],
        },
    ],
    "stageDefaults": {"arena": "64Mi", "spill": "256Mi", "processMemory": "128Mi"},
    "pipelines": [
        {"name": "echo", "stages": ["encode", "prefill", "decode"], "inputs": {"x": "uint8"}},
        {"name": "text", "stages": ["prefill", "decode"]},
    ],
    "gateway": {"mutualTls": True, "tokenSecretName": "token"},
}


def helm(values):
    command = [
        need_program("helm"),
        "template",
        "ferry",
        CHART,
        "--namespace=serving",
        "--values=-",
    ]
    return subprocess.run(
        command, input=json.dumps(values), capture_output=True, text=True, check=False
    )


def render(values):
    done = helm(values)
    assert done.returncode == 0, done.stderr
    return [one for one in yaml.safe_load_all(done.stdout) if one]


def pods(objects):
    return {
        one["metadata"]["name"]: one["spec"]["template"]
        for one in objects
        if one["kind"] in ("DaemonSet", "Deployment")
    }


def named(objects, kind, name):
    return next(o for o in objects if (o["kind"], o["metadata"]["name"]) == (kind, f"ferry-{name}"))


def pipeline_file(objects):
    return yaml.safe_load(named(objects, "ConfigMap", "pipelines")["data"]["pipelines.yaml"])


def changed(values, changes):
    """A copy with some values replaced, each by a path such as `pools.0.replicas`."""
    values = copy.deepcopy(values)
    for path, value in changes.items():
        *parents, last = (int(key) if key.isdigit() else key for key in path.split("."))
        place = values
        for key in parents:
            place = place[key] if isinstance(key, int) else place.setdefault(key, {})
        place[last] = value
    return values
