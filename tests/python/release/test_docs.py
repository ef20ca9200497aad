"""The manual's Python runs, and its example gives the unsplit model's tokens."""

import functools
import json
import sys

import pytest

from helpers import ROOT, run, run_script, snippets


@pytest.mark.parametrize("page", ["README.md", "docs/python.md", "docs/weights.md"])
def test_snippets_run(tmp_path, page):
    blocks = snippets(page)
    assert blocks
    run_script(tmp_path, "\n".join(blocks))


@functools.cache
def unsplit_tokens(name, prompt, count):
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    ids = torch.tensor([prompt])
    output = model.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False
    )
    return output[0, len(prompt) :].tolist()


@pytest.mark.parametrize(("path", "taken"), [("shm", "shm"), ("spill", "file"), ("tcp", "inline")])
def test_the_split_model_gives_the_unsplit_tokens(path, taken):
    prompt = "A ferry takes 40 cars and crosses 9 times a day. " * 3 + "Describe a ferry."
    example = ROOT / "docs/examples/prefill_decode.py"
    done = run(sys.executable, example, prompt, "--json", "--tokens", "20", "--path", path)
    report = json.loads(done.stdout)
    assert report["transfer"]["path"] == taken
    assert report["decode"].startswith("tcp://" if path == "tcp" else "local://")
    assert len(set(report["tokens"])) > 5
    assert report["tokens"] == unsplit_tokens(report["model"], tuple(report["prompt"]), 20)


def test_the_service_snippets_run(site):
    site.file = ROOT / "docs/examples/echo.yaml"
    up = site.start("up")
    up.expect("every pipeline is ready")
    code = "\n".join(snippets("docs/gateway.md"))
    code = code.replace("127.0.0.1:8001", up.expect(r"gRPC is at (\S+)")[1])
    expected = ["[0 1 2 3] [b'hello']", "[1. 1.]", "third [0 1]", "third [2 3]", "[0 1 2 3]"]
    assert run_script(site.directory, code).stdout.splitlines() == expected
