"""The examples with real models give what those models give in one process."""

import json
import os
import queue
import runpy
import sys
import time
import types
import wave

import numpy as np
import torch
import transformers
import yaml

from helpers import PATIENT, ROOT, run
from tensorferry.client import Client

EXAMPLES = ROOT / "docs/examples"


def start(site, example):
    site.file = EXAMPLES / example / "pipeline.yaml"
    return site.start(
        "up", env=os.environ | {"OMP_NUM_THREADS": "1", "PYTHONDONTWRITEBYTECODE": "1"}
    )


def connect(up):
    up.expect("every pipeline is ready")
    return Client(up.expect(r"gRPC is at (\S+)")[1])


def test_the_batched_language_model_gives_the_greedy_tokens(site, pool):
    stages = yaml.safe_load((EXAMPLES / "llm/pipeline.yaml").read_text())["pipelines"]["llm"][
        "stages"
    ]
    name = stages[0]["options"]["model"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    asked = {
        "A ferry is": 24,
        "The three longest rivers of Europe are the Volga, the": 8,
        "def add(a, b):": 16,
        "Once upon a time, on an island far from any harbour, there lived": 20,
    }

    def alone(prompt):
        encoded = tokenizer(prompt, return_tensors="pt")
        tokens = model.generate(**encoded, max_new_tokens=asked[prompt], do_sample=False)
        return tokenizer.decode(
            tokens[0, encoded["input_ids"].shape[1] :], skip_special_tokens=True
        )

    def served(prompt):
        stream = client.stream(
            "llm", {"prompt": [prompt]}, parameters={"max_tokens": asked[prompt]}
        )
        return b"".join(message["text"].strings()[0] for message in stream).decode()

    up = start(site, "llm")
    expected = [alone(prompt) for prompt in asked]
    with connect(up) as client:
        assert list(pool.map(served, [*asked] * 2)) == expected * 2


def test_the_graph_gives_the_same_text_while_its_input_streams(site):
    omni = types.SimpleNamespace(**runpy.run_path(str(EXAMPLES / "omni/omni.py")))
    ears, think = omni.Ears("openai/whisper-tiny"), omni.Think("openai/whisper-tiny")
    eyes = omni.Eyes("microsoft/resnet-50")
    up = start(site, "omni")

    time = np.arange(3 * omni.RATE) / omni.RATE
    samples = [
        (np.sin(2 * np.pi * pitch * time) * 9000).astype("<i2") for pitch in (440, 60 + 300 * time)
    ]
    pieces = [one.astype(np.float32) / 2**15 for one in samples]
    image = np.zeros((90, 120, 3), np.uint8)
    image[:, ::10] = 255
    [seen] = eyes.classify([torch.from_numpy(image)])
    expected = [think.transcribe(ears.encode(piece), seen) for piece in pieces]
    unprompted = think.transcribe(ears.encode(pieces[0]), "")
    assert len({*expected, unprompted}) > 1

    with connect(up) as client:
        messages = queue.Queue()
        messages.put({"image": image})
        stream = client.stream("omni", iter(messages.get, None))
        for piece, text in zip(pieces, expected, strict=True):
            messages.put({"audio": piece})
            assert next(stream)["text"].strings()[0].decode() == text
        messages.put(None)
        assert list(stream) == []

    with wave.open(str(site.directory / "speech.wav"), "wb") as recording:
        recording.setparams((1, 2, omni.RATE, 0, "NONE", ""))
        recording.writeframes(samples[0].tobytes())
    environment = os.environ | {"GATEWAY": up.expect(r"gRPC is at (\S+)")[1]}
    script = EXAMPLES / "omni/transcribe.py"
    assert (
        run(sys.executable, script, site.directory / "speech.wav", env=environment).stdout
        == unprompted.strip() + "\n"
    )


def test_each_response_is_that_of_one_published_version(site, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    up = start(site, "weights")
    rollout = site.spawn(sys.executable, EXAMPLES / "weights/rollout.py")
    trainer = site.spawn(sys.executable, EXAMPLES / "weights/trainer.py", "--steps=5")
    answers = set()
    with connect(up) as client:
        while not any(version == 5 for version, _ in answers):
            assert (trainer.popen.poll(), rollout.popen.poll()) == (None, None)
            reply = client.infer("score", {"ask": np.ones(1)})
            answers.add((reply["version"].numpy().item(), reply["score"].numpy().item()))
            time.sleep(0.2)
        trainer.stop()
        assert client.infer("score", {"ask": np.ones(1)})["version"].numpy().item() == 5
    assert (rollout.popen.wait(PATIENT), up.stop()) == (0, 0)
    lines = [json.loads(line) for line in trainer.log.splitlines() if line.startswith("{")]
    published = {(line["version"], line["score"]) for line in lines}
    assert len({score for _, score in published}) == 6
    assert len(answers) >= 3
    assert answers <= published
