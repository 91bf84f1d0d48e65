"""Whole ONNX models, and layers from their convolutions."""

import importlib.util

if importlib.util.find_spec("onnx") is None:
    raise ModuleNotFoundError("convplan.onnx needs the onnx package: pip install 'convplan[onnx]'", name="onnx")

from convplan.onnx.layers.model import convolutions
from convplan.onnx.layers.node import layer_from_node, run_node
from convplan.onnx.session.session import Session

__all__ = ["Session", "convolutions", "layer_from_node", "run_node"]
