"""Training steps in bfloat16 with float32 master weights: a layer learns to imitate another filter."""

import numpy as np

import convplan

rng = np.random.default_rng(0)
desc = convplan.ConvDescriptor(
    (8, 16, 12, 12), (32, 16, 3, 3), padding=1, dtype="bfloat16", grad_filter_dtype="float32"
)
layer = convplan.create_layer(desc)
tensors = {
    role: layer.tensor(role) for role in ("input", "filter", "output", "grad_output", "grad_input", "grad_filter")
}
layer.bind(**tensors)

tensors["input"].copy_from(rng.standard_normal(desc.input_shape))
tensors["filter"].copy_from(rng.standard_normal(desc.filter_shape) / 12)
layer.execute("fwd")
goal = tensors["output"].data.astype(np.float32)

# The master weights have the gradient's layout and type, so the update needs no conversion.
master, losses = layer.tensor("grad_filter"), []
for _ in range(30):
    tensors["filter"].copy_from(master)  # rounds to bfloat16
    layer.execute("fwd")
    difference = tensors["output"].data.astype(np.float32) - goal
    tensors["grad_output"].data[...] = difference
    layer.execute("bwdupd")  # grad_input would go on to the layer before
    master.data[...] -= 0.5 / (8 * 12 * 12) * tensors["grad_filter"].data
    losses.append(np.mean(difference**2))

print(f"loss {losses[0]:.3f} -> {losses[-1]:.1e}")
assert losses[-1] < losses[0] / 1000
