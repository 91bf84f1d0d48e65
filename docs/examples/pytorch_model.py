"""One line moves a PyTorch model onto convplan, for training or for inference."""

import torch
from torch import nn

import convplan.torch

model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 3, 1))
model = model.to(memory_format=torch.channels_last).eval()
x = torch.randn(2, 3, 16, 16).to(memory_format=torch.channels_last)
wanted = model(x)

with torch.no_grad():
    torch.testing.assert_close(torch.compile(model, backend="convplan")(x), wanted, rtol=1e-4, atol=1e-4)

model = convplan.torch.convert(model)
torch.testing.assert_close(model(x), wanted, rtol=1e-4, atol=1e-4)
model(x).square().mean().backward()
print(model)
