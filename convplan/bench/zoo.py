"""The models of `convplan bench torch:NAME` and `onnx:NAME`. ResNet-50 is pretrained; the rest have random weights."""

# mypy: allow-subclassing-any
from __future__ import annotations

import io
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
import transformers
from torch import nn

from convplan.layouts.errors import DescriptorError

_IMAGE = (3, 224, 224)


class Logits(nn.Module):
    def __init__(self, classifier: Any) -> None:
        super().__init__()
        self.classifier = classifier

    def forward(self, images: Any) -> Any:
        return self.classifier(images).logits


class Level(nn.Module):
    """One level of a U-Net, which contains all the levels below it."""

    def __init__(self, inputs: int, width: int, depth: int) -> None:
        super().__init__()
        self.before = _two_convolutions(inputs, width)
        self.below = None
        if depth > 1:
            rising = nn.ConvTranspose2d(2 * width, width, 2, stride=2)
            self.below = nn.Sequential(nn.MaxPool2d(2), Level(width, 2 * width, depth - 1), rising)
            self.after = _two_convolutions(2 * width, width)

    def forward(self, x: Any) -> Any:
        x = self.before(x)
        return x if self.below is None else self.after(torch.cat([x, self.below(x)], dim=1))


def _pretrained(name: str) -> Any:
    try:
        return Logits(transformers.AutoModelForImageClassification.from_pretrained(name))
    except (OSError, ValueError) as error:
        raise DescriptorError(f"{name} cannot be loaded ({error}); {_CHOICES}") from None


def _two_convolutions(inputs: int, width: int) -> Any:
    layers = []
    for channels in (inputs, width):
        layers += [nn.Conv2d(channels, width, 3, padding=1, bias=False), nn.BatchNorm2d(width), nn.ReLU()]
    return nn.Sequential(*layers)


def _classifier(family: str, **settings: Any) -> Any:
    config = getattr(transformers, f"{family}Config")(num_labels=1000, **settings)
    return _enlivened(Logits(transformers.AutoModelForImageClassification.from_config(config)))


def _enlivened(model: Any, example: tuple[int, ...] = (4, *_IMAGE)) -> Any:
    """Give the model PyTorch's initial weights, and running statistics to match, or activations would fade to zero."""
    for module in model.modules():
        if isinstance(module, nn.Conv1d | nn.Conv2d | nn.ConvTranspose1d | nn.BatchNorm2d):
            module.reset_parameters()
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
            nn.init.constant_(module.weight, 0.5)  # with 1, deep random networks magnify every rounding
    with torch.no_grad():
        model.train()(torch.randn(example))
    return model


def _vocoder() -> Any:
    config = transformers.SpeechT5HifiGanConfig(normalize_before=False)
    return _enlivened(transformers.SpeechT5HifiGan(config), (1, 4, 80))


def _efficientnet() -> Any:
    model = _classifier("EfficientNet", width_coefficient=1.0, depth_coefficient=1.0, image_size=224, hidden_dim=1280)
    model.classifier.efficientnet.pooler = nn.AdaptiveAvgPool2d(1)  # OpenVINO refuses its window, which is too wide
    return model


# The function that makes each model, and the shape of one input.
MODELS: dict[str, tuple[Callable[[], Any], tuple[int, ...]]] = {
    "resnet50": (lambda: _pretrained("microsoft/resnet-50"), _IMAGE),
    "mobilenetv2": (lambda: _classifier("MobileNetV2"), _IMAGE),
    "efficientnet-b0": (_efficientnet, _IMAGE),
    "regnety-4gf": (lambda: _classifier("RegNet"), _IMAGE),
    "convnext-t": (lambda: _classifier("ConvNext"), _IMAGE),
    "segformer-b0": (lambda: _classifier("Segformer"), (3, 512, 512)),
    "mobilevit-s": (lambda: _classifier("MobileViT"), (3, 256, 256)),
    "unet": (lambda: _enlivened(nn.Sequential(Level(3, 32, 5), nn.Conv2d(32, 2, 1))), (3, 256, 256)),
    "hifi-gan": (_vocoder, (64, 80)),
}
_CHOICES = f"use all, {', '.join(MODELS)}, or a Hugging Face image classifier as owner/name or ./folder"


def chosen(names: Sequence[str]) -> Sequence[str]:
    return list(MODELS) if "all" in names else names


def make(name: str) -> tuple[Any, tuple[int, ...]]:
    """A model in evaluation mode, and the shape of one input. Random weights are the same on every call."""
    torch.manual_seed(0)
    if name not in MODELS and "/" not in name:
        raise DescriptorError(f"there is no model {name!r}; {_CHOICES}")
    build, shape = MODELS.get(name, (lambda: _pretrained(name), _IMAGE))
    return build().eval(), shape


def exported(model: Any, example: Any) -> bytes:
    """The model as ONNX, with one input called x."""
    file = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model, (example,), file, input_names=["x"], dynamo=False, opset_version=20)
    return file.getvalue()
