"""Runs a whole model, as networks with ONNX Runtime between them."""
