"""Whole ONNX models, and layers from their convolutions."""

import importlib.util
from typing import TYPE_CHECKING

if importlib.util.find_spec("onnx") is None:
    raise ModuleNotFoundError("convplan.onnx needs the onnx package: pip install 'convplan[onnx]'", name="onnx")

from convplan.layouts.lazy import import_lazily
from convplan.onnx.session.session import Session

if TYPE_CHECKING:
    from convplan.onnx.layers.model import convolutions
    from convplan.onnx.layers.node import layer_from_node, run_node

__all__ = ["Session", "convolutions", "layer_from_node", "run_node"]

# The onnx package can take over a second to import, and a session that is in the cache does not need it.
import_lazily(globals(), {"layers.model": ["convolutions"], "layers.node": ["layer_from_node", "run_node"]})
