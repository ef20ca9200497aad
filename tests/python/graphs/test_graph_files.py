"""The keys of graphs in a pipeline file, `tensorferry graph`, and the chart."""

import json
import subprocess

import pytest
import yaml

from helpers import ROOT, need_program, run
from services import PROGRAM

FILE = """\
pipelines:
  omni:
    reply: [think, speak]
    stages:
      - {name: ears, handler: echo, from: $client, when: [audio]}
      - {name: eyes, handler: echo, from: $client, when: [image, 'a"b'], batch: {max: 16}}
      - {name: think, handler: echo, from: [$client, ears, eyes], join: true}
      - {name: speak, handler: echo, env: {CUDA_VISIBLE_DEVICES: "{replica}"}}
"""
MERMAID = """\
flowchart LR
  subgraph p0 ["omni"]
    p0in([client])
    p0s0["ears"]
    p0s1["eyes<br>batch 16"]
    p0s2["think<br>join"]
    p0s3["speak"]
    p0out([client])
    p0in -->|"audio"| p0s0
    p0in -->|"image, a#34;b"| p0s1
    p0in --> p0s2
    p0s0 --> p0s2
    p0s1 --> p0s2
    p0s2 --> p0s3
    p0s2 --> p0out
    p0s3 --> p0out
  end
"""


def graph(directory, text, *flags):
    path = directory / "p.yaml"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return subprocess.run(
        [*PROGRAM, "graph", path, *flags], capture_output=True, text=True, check=False
    )


@pytest.mark.parametrize(
    "saved",
    [
        FILE,
        FILE.replace("\n", "\r\n").encode("utf-8-sig"),
        FILE.encode("utf-16"),
        FILE.replace("  ", "\N{NO-BREAK SPACE} "),
        FILE.replace("[audio]", "audio").replace("from: $client", 'from: ["$client"]'),
        yaml.safe_dump(yaml.safe_load(FILE)),
        json.dumps(yaml.safe_load(FILE)),
    ],
    ids=range(7),
)
def test_however_it_is_saved_the_graph_is_the_same(tmp_path, saved):
    assert graph(tmp_path, saved).stdout == MERMAID


@pytest.mark.parametrize(
    ("right", "wrong", "line", "why"),
    [
        ("from: $client, when: [audio]", "from: speak", 5, "'ears' and 'speak' feed each other"),
        ("from: $client, when: [audio]", "from: ears", 5, "its own source, which is a cycle"),
        ("from: $client, when: [audio]", "from: eyes", 5, "so list it first"),
        ("[$client, ears, eyes]", "[client, ears]", 7, "The client is $client"),
        ("[$client, ears, eyes]", "[ears, eye]", 7, "'eye' is no stage of this pipeline"),
        ("[$client, ears, eyes]", '"ears, eyes"', 7, "For a list, write [ears, eyes]"),
        ("[$client, ears, eyes]", "[ears, ears]", 7, "listed twice"),
        ("[$client, ears, eyes]", "[]", 7, "nothing reaches 'think'"),
        ("    reply:", "    inputs: {sound: float32}\n    reply:", 6, "nothing reaches 'ears'"),
        ("[audio]", "[]", 5, "expected the names of tensors"),
        ("[think, speak]", "[think, talk]", 3, "'talk' is no stage"),
        ("[think, speak]", "[]", 3, "expected the stages"),
        ("join: true", "join: all", 7, "join"),
        ("{max: 16}", "16", 6, "expected {max: COUNT}"),
        ("max: 16", "max: 16, wait: soon", 6, "wait"),
        ('"{replica}"', "{replica}", 8, "in quotes"),
        ("CUDA_VISIBLE_DEVICES", "TENSORFERRY_TTL", 8, "`settings`"),
    ],
)
def test_a_mistake_is_named_with_its_line(tmp_path, right, wrong, line, why):
    done = graph(tmp_path, FILE.replace(right, wrong))
    assert (done.returncode, done.stdout) == (78, "")
    assert f"line {line}: " in done.stderr
    assert why in done.stderr


def test_another_pipeline_places_shared_stages_in_its_own_way(tmp_path):
    text = FILE + "  short:\n    stages: [ears, {name: think, from: $client, when: x}]\n"
    shown = graph(tmp_path, text, "--pipeline=short").stdout
    assert 'p1in -->|"x"| p1s1' in shown
    assert "join" not in shown
    assert graph(tmp_path, text, "--pipeline=long").returncode == 64


def test_the_chart_takes_the_same_keys(tmp_path):
    pipeline = yaml.safe_load(FILE)["pipelines"]["omni"]
    placing = ("name", "from", "when", "join")
    stages = [
        {key: one[key] for key in ("name", "batch") if key in one} for one in pipeline["stages"]
    ]
    placed = [{key: one[key] for key in placing if key in one} for one in pipeline["stages"]]
    stages[0]["callTimeout"] = "30s"
    again = {"name": "again", "stages": ["ears", {"name": "think", "when": "x"}]}

    def render(reply):
        pipelines = [{"name": "omni", "reply": reply, "stages": placed}, again]
        values = {
            "image": "i:1",
            "pools": [{"name": "all", "stages": stages}],
            "pipelines": pipelines,
        }
        (tmp_path / "values.json").write_text(json.dumps(values))
        chart = ROOT / "deploy/helm/tensorferry"
        return run(
            need_program("helm"), "template", "r", chart, "-f", tmp_path / "values.json"
        ).stdout

    objects = [one for one in yaml.safe_load_all(render(pipeline["reply"])) if one]
    [text] = [
        one["data"]["pipelines.yaml"] for one in objects if "pipelines.yaml" in one.get("data", {})
    ]
    assert graph(tmp_path, text, "--pipeline=omni").stdout == MERMAID
    assert 'p1s0 -->|"x"| p1s1' in graph(tmp_path, text).stdout
    assert 'call_timeout: "30s"' in text
    with pytest.raises(AssertionError, match="its reply talk is none of its stages"):
        render("talk")
