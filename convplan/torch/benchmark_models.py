"""The models of `python -m convplan.torch.benchmark --suite`. ResNet-50 is pretrained; the rest have random weights."""

# mypy: allow-subclassing-any
from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import nn

_IMAGE = (3, 224, 224)


class Logits(nn.Module):
    def __init__(self, classifier: Any) -> None:
        super().__init__()
        self.classifier = classifier

    def forward(self, images: Any) -> Any:
        return self.classifier(images).logits


class Level(nn.Module):
    """One level of a U-Net, around all those below it."""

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


def pretrained(name: str) -> Any:
    return Logits(transformers.AutoModelForImageClassification.from_pretrained(name))


def _two_convolutions(inputs: int, width: int) -> Any:
    layers = []
    for channels in (inputs, width):
        layers += [nn.Conv2d(channels, width, 3, padding=1, bias=False), nn.BatchNorm2d(width), nn.ReLU()]
    return nn.Sequential(*layers)


def _classifier(family: str, **settings: Any) -> Any:
    config = getattr(transformers, f"{family}Config")(num_labels=1000, **settings)
    return _enlivened(Logits(transformers.AutoModelForImageClassification.from_config(config)))


def _enlivened(model: Any, example: tuple[int, ...] = (4, *_IMAGE)) -> Any:
    """With PyTorch's initial weights and with running statistics that fit them, or activations would fade to zero."""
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


# What makes each model, and the shape of one input.
SUITE: dict[str, tuple[Callable[[], Any], tuple[int, ...]]] = {
    "ResNet-50": (lambda: pretrained("microsoft/resnet-50"), _IMAGE),
    "MobileNetV2": (lambda: _classifier("MobileNetV2"), _IMAGE),
    "EfficientNet-B0": (_efficientnet, _IMAGE),
    "RegNetY-4GF": (lambda: _classifier("RegNet"), _IMAGE),
    "ConvNeXt-T": (lambda: _classifier("ConvNext"), _IMAGE),
    "U-Net": (lambda: _enlivened(nn.Sequential(Level(3, 32, 5), nn.Conv2d(32, 2, 1))), (3, 256, 256)),
    "HiFi-GAN": (_vocoder, (64, 80)),
}
