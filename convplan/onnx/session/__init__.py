"""Runs a model that has been arranged. Nothing here imports the onnx package."""
