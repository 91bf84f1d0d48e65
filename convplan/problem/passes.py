"""The names of the passes."""

# The forward pass, the gradient of its input, and the gradients of its weights.
PASSES = ("fwd", "bwd", "upd")
# What `execute` takes, and the passes that each name stands for.
PARTS = {"fwd": ("fwd",), "bwd": ("bwd",), "upd": ("upd",), "bwdupd": ("bwd", "upd")}
