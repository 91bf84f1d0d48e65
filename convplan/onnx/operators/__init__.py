"""ONNX's operators: each function reads a node's attributes and calls `convplan.frontend`.

Importing a module here adds its operators to `site.TRANSLATIONS`.
"""

from convplan.onnx.operators import elementwise, moves, norms, pools, products, quantised, resize

__all__ = ["elementwise", "moves", "norms", "pools", "products", "quantised", "resize"]
