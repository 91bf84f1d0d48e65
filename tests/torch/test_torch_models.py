"""Whole models. The pretrained ones are downloaded from Hugging Face on first use."""

import copy
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from torch import nn
from torch.testing import assert_close
from torch_fixtures import fresh_torch  # noqa: F401

from convplan.torch import convert, unconverted


def test_pretrained_resnet_50():
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50").eval()
    model, x = (
        model.to(memory_format=torch.channels_last),
        torch.randn(1, 3, 224, 224).to(memory_format=torch.channels_last),
    )
    with torch.no_grad():
        wanted = model(x).logits
        assert_close(torch.compile(model, backend="convplan", fullgraph=True)(x).logits, wanted, rtol=0, atol=1e-3)
        assert_close(convert(model)(x).logits, wanted, rtol=0, atol=1e-3)
    assert not unconverted(model)


def test_pretrained_resnet_50_predicts_the_same_at_high_precision():
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50").eval()
    x = nn.functional.interpolate(torch.randn(4, 3, 14, 14), scale_factor=8, mode="bicubic")
    with torch.no_grad():
        wanted = model(x).logits
        found = convert(model, precision="high")(x).logits
    assert torch.equal(found.topk(3).indices, wanted.topk(3).indices)
    assert (found - wanted).norm() < 1e-3 * wanted.norm()


def whisper_features(x):
    """From PyTorch, the back end and `convert`, and the encoder."""
    encoder = transformers.WhisperModel.from_pretrained("openai/whisper-tiny").encoder.eval().requires_grad_(False)
    models = encoder, torch.compile(encoder, backend="convplan"), convert(copy.deepcopy(encoder))
    assert not unconverted(models[2])
    return [model(x).last_hidden_state for model in models], encoder


def test_pretrained_whisper_encoder():
    (wanted, *found), _ = whisper_features(torch.randn(1, 80, 3000))
    assert_close(found, [wanted] * 2, rtol=0, atol=1e-3)


def test_whisper_on_audio_is_as_accurate_as_pytorch():
    # Here attention magnifies rounding so much that PyTorch's own float32 features are off by about 1e-3.
    chirp = torch.sin(torch.linspace(0, 400, 5 * 16000) ** 2).numpy()
    x = transformers.WhisperFeatureExtractor()(chirp, sampling_rate=16000, return_tensors="pt").input_features
    results, encoder = whisper_features(x)
    exact = encoder.double()(x.double()).last_hidden_state
    theirs, *found = [(result - exact).norm() for result in results]
    assert max(found) < 2 * theirs


def autoencoder():
    return nn.Sequential(
        nn.Conv2d(1, 16, 3, stride=2, padding=1),
        nn.GroupNorm(2, 16),
        nn.SiLU(),
        nn.Conv2d(16, 16, 3, padding=1, groups=16),
        nn.Tanh(),
        nn.ConvTranspose2d(16, 1, 4, stride=2, padding=1),
    )


@pytest.mark.parametrize("way", [convert, torch.compile(backend="convplan")], ids=["convert", "compile"])
def test_training_follows_pytorchs_loss_curve(way):
    def curve(model):
        optimiser, losses = torch.optim.SGD(model.parameters(), 0.04, momentum=0.8), []
        for x in batches:
            optimiser.zero_grad()
            loss = nn.functional.mse_loss(model(x), x)
            loss.backward()
            optimiser.step()
            losses.append(loss.item())
        return losses

    model, batches = autoencoder(), torch.randn(60, 4, 1, 12, 12)
    found, wanted = curve(way(copy.deepcopy(model))), curve(model)
    assert found == pytest.approx(wanted, rel=1e-4) and found[-1] < found[0] / 2


def test_two_gloo_processes_give_the_gradients_of_one(tmp_path):
    model, x = autoencoder(), torch.randn(6, 1, 12, 12)
    model.insert(3, nn.Sequential(nn.Conv2d(16, 2048, 3, padding=1), nn.Conv2d(2048, 16, 3, padding=1)))  # two buckets
    torch.save(({"convert": convert(copy.deepcopy(model)), "compile": model}, x), tmp_path / "work")
    environment = os.environ | {
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }
    script = Path(__file__).parents[1] / "support/ddp_rank.py"
    ranks = [subprocess.Popen([sys.executable, script, tmp_path, str(rank)], env=environment) for rank in (0, 1)]
    try:
        assert [rank.wait(240) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    wanted = torch.autograd.grad(nn.functional.mse_loss(model(x), x), list(model.parameters()))
    for name in ("convert0", "convert1", "compile0", "compile1"):
        assert_close(torch.load(tmp_path / name), wanted)
