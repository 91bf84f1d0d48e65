"""The names of the passes, and of the ways to compute them."""

# The forward pass, the gradient of its input, and the gradients of its weights.
PASSES = ("fwd", "bwd", "upd")
# What `execute` takes, and the passes that each name stands for.
PARTS = {"fwd": ("fwd",), "bwd": ("bwd",), "upd": ("upd",), "bwdupd": ("bwd", "upd")}

# What `algorithm` takes. With the first two, any solver may compute a pass.
ALGORITHMS = ("auto", "local", "direct", "winograd")
# What `precision` takes. A lower one only permits: any solver for a higher one may compute the pass too.
PRECISIONS = ("highest", "high", "medium")

STANDARD_THREADS = 8  # under `reproducible=True`, sums are cut into parts as for this many
