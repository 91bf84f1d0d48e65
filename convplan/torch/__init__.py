"""PyTorch's convolutions on convplan: functions, modules and `convert`."""

import importlib.util

if importlib.util.find_spec("torch") is None:
    raise ModuleNotFoundError("convplan.torch needs PyTorch: pip install 'convplan[torch]'", name="torch")

from convplan.torch.eager.conversion import convert, revert, unconverted
from convplan.torch.eager.functional import conv1d, conv2d, conv3d, conv_transpose1d, conv_transpose2d, conv_transpose3d
from convplan.torch.eager.modules import Conv1d, Conv2d, Conv3d, ConvTranspose1d, ConvTranspose2d, ConvTranspose3d
from convplan.torch.explanation import explain

__all__ = [
    "Conv1d",
    "Conv2d",
    "Conv3d",
    "ConvTranspose1d",
    "ConvTranspose2d",
    "ConvTranspose3d",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "convert",
    "explain",
    "revert",
    "unconverted",
]
