"""Two encoders and a decoder. What a picture shows becomes the prompt for Whisper's decoder."""

from collections.abc import Iterator
from typing import Any

import torch
import transformers

import tensorferry

RATE = 16_000
LONGEST_TEXT = 100  # Tokens for each piece of audio.
START = "<|startoftranscript|><|en|><|transcribe|><|notimestamps|>"
# ImageNet's, for each colour.
MEAN = torch.tensor([0.485, 0.456, 0.406])[:, None, None]
DEVIATION = torch.tensor([0.229, 0.224, 0.225])[:, None, None]

transformers.logging.disable_progress_bar()


class Ears:
    def __init__(self, model: str) -> None:
        self.features = transformers.WhisperFeatureExtractor.from_pretrained(model)
        self.encoder = transformers.WhisperModel.from_pretrained(model).encoder
        self.encoder.requires_grad_(False)

    def encode(self, audio: Any) -> torch.Tensor:
        if not 0 < len(audio) <= 30 * RATE:
            raise tensorferry.InvalidArgument("each piece of audio has from one sample to 30 s")
        spectrum = self.features(audio, sampling_rate=RATE, return_tensors="pt").input_features
        return self.encoder(spectrum).last_hidden_state

    def __call__(self, message: tensorferry.Message) -> dict[str, Any]:
        return {"heard": self.encode(message["audio"].numpy())}


class Eyes:
    def __init__(self, model: str) -> None:
        self.model = transformers.AutoModelForImageClassification.from_pretrained(model)
        self.model.requires_grad_(False)

    def classify(self, images: list[torch.Tensor]) -> list[str]:
        def resized(image: torch.Tensor) -> torch.Tensor:
            planes = image.permute(2, 0, 1)[None] / 255
            return torch.nn.functional.interpolate(
                planes, (224, 224), mode="bilinear", antialias=True
            )

        logits = self.model((torch.cat([resized(one) for one in images]) - MEAN) / DEVIATION).logits
        return [self.model.config.id2label[best] for best in logits.argmax(-1).tolist()]

    def __call__(self, messages: list[tensorferry.Message]) -> list[object]:
        images = [message["image"].torch() for message in messages]
        usable = [image for image in images if image.numel() > 0]
        labels = iter(self.classify(usable) if usable else [])
        refusal = tensorferry.InvalidArgument("the image has no pixels")
        return [{"seen": [next(labels)]} if image.numel() > 0 else refusal for image in images]


class Think:
    def __init__(self, model: str) -> None:
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(model)
        self.model = transformers.WhisperForConditionalGeneration.from_pretrained(model)
        self.model.requires_grad_(False)

    def transcribe(self, heard: torch.Tensor, seen: str) -> str:
        prompt = f"<|startofprev|> {seen}{START}" if seen else START
        tokens = self.tokenizer.encode(prompt, add_special_tokens=False)
        start = len(tokens)
        while tokens[-1] != self.tokenizer.eos_token_id and len(tokens) < start + LONGEST_TEXT:
            output = self.model(encoder_outputs=(heard,), decoder_input_ids=torch.tensor([tokens]))
            tokens.append(int(output.logits[0, -1].argmax()))
        return str(self.tokenizer.decode(tokens[start:], skip_special_tokens=True))

    def __call__(
        self, message: tensorferry.Message, request: tensorferry.Request
    ) -> Iterator[dict[str, Any]]:
        # The first call has the first message of each encoder, and later ones have either.
        if "seen" in message:
            request.state["seen"] = message["seen"].strings()[0].decode()
        if "heard" in message:
            yield {
                "text": [self.transcribe(message["heard"].torch(), request.state.get("seen", ""))]
            }
