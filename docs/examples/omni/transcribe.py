"""Streams a recording to the pipeline, and prints its text while it is still sending.

pip install '.[client]' pillow torch transformers    # In the checkout.
cd docs/examples/omni
tensorferry up pipeline.yaml &
python transcribe.py speech.wav photo.jpg

The recording is a 16-bit mono WAV at 16 kHz. The picture is optional, but without one the text
comes only after the last piece, since until then one might still follow. GATEWAY gives the
gateway's address, if it is not 127.0.0.1:8001.
"""

import os
import sys
import wave
from collections.abc import Iterator
from typing import Any

import numpy as np

from tensorferry.client import Client

RATE = 16_000
PIECE_SECONDS = 10


def messages(speech: str, picture: str | None = None) -> Iterator[dict[str, Any]]:
    with wave.open(speech) as recording:
        if recording.getparams()[:3] != (1, 2, RATE):
            raise ValueError(f"{speech} is not 16-bit mono at 16 kHz")
        if picture:
            from PIL import Image  # type: ignore[import-not-found,unused-ignore]

            yield {"image": np.asarray(Image.open(picture).convert("RGB"))}
        while frames := recording.readframes(PIECE_SECONDS * RATE):
            yield {"audio": np.frombuffer(frames, "<i2").astype(np.float32) / 2**15}


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    with Client(os.environ.get("GATEWAY", "127.0.0.1:8001")) as client:
        for output in client.stream("omni", messages(*sys.argv[1:])):
            print(output["text"].strings()[0].decode().strip(), flush=True)
