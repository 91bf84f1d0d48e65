"""A ResNet bottleneck for inference: folded batch norm, residual and ReLU fused, in blocked layouts throughout."""

import numpy as np

import convplan

rng = np.random.default_rng(0)
x = rng.standard_normal((2, 256, 14, 14), np.float32)

layers, parameters, shape = [], [], x.shape
for channels, kernel, post_ops in [(64, 1, ["relu"]), (64, 3, ["relu"]), (256, 1, ["add", "relu"])]:
    w = rng.standard_normal((channels, shape[1], kernel, kernel), np.float32) / (kernel * shape[1] ** 0.5)
    gamma, beta, mean, variance = rng.uniform(0.5, 1.5, (4, channels))
    scale = gamma / np.sqrt(variance + 1e-5)  # batch norm is a scale and a bias
    bias = beta - mean * scale

    desc = convplan.ConvDescriptor(shape, w.shape, padding="same", scaled=True, bias=True, post_ops=post_ops)
    layer = convplan.create_layer(desc, constant_filter=True)
    layer.bind(filter=layer.tensor("filter", w), scale=layer.tensor("scale", scale), bias=layer.tensor("bias", bias))
    layers.append(layer)
    parameters.append((w, scale, bias))
    shape = desc.output_shape

# One layer's output is the next one's input, with no conversion. They run in turn, so they can share their scratch.
scratch = np.empty(max(layer.scratch_size() for layer in layers), np.uint8)
first = activation = layers[0].tensor("input", x)
for layer in layers:
    layer.bind(input=activation, output=(activation := layer.tensor("output")), scratch=scratch)
layers[-1].bind(residual=first)

for layer in layers:
    layer.execute("fwd")

want = x
for i, (w, scale, bias) in enumerate(parameters):
    padded = np.pad(want, [(0, 0), (0, 0), *[(w.shape[2] // 2,) * 2] * 2])
    windows = np.lib.stride_tricks.sliding_window_view(padded, w.shape[2:], (2, 3))
    sums = np.einsum("nchwrs,kcrs->nkhw", windows, w, optimize=True)
    want = np.maximum(sums * scale[:, None, None] + bias[:, None, None] + (x if i == 2 else 0), 0)
error = np.abs(activation.numpy() - want).max()
print(f"{activation}: within {error:.1e} of NumPy")
assert error < 1e-3
