"""Runs a layer on slices of wider tensors, whose other channels must stay as they were."""

import dataclasses

import numpy as np

import convplan

BEFORE, AFTER, NEIGHBOUR = 16, 5, 7


def sliced(desc, tag):
    """`desc` with its activations as slices. One whose channels end inside a block is the last of its tensor."""
    layouts = {}
    for name in ("input", "output"):
        channels = getattr(desc, f"{name}_shape")[1]
        within = BEFORE + channels + AFTER * (channels % 16 == 0 or not tag.endswith("c"))
        layouts[f"{name}_layout"] = convplan.Layout(tag, getattr(desc, f"{name}_halo"), within=within)
    return dataclasses.replace(desc, **layouts)


def run(layer, pass_name, data, _=None):
    """The logical contents of all roles after the pass."""
    tensors, wholes = {}, {}
    for role, values in data.items():
        layout = layer.layout(role)
        tensors[role] = layer.tensor(role, values)
        if layout.within:
            wholes[role] = tensors[role]._whole
            wholes[role].copy_from(np.full(wholes[role].shape, NEIGHBOUR))
            tensors[role] = wholes[role].channels(BEFORE, BEFORE + values.shape[1])
            tensors[role].copy_from(values)
    layer.bind(**tensors)
    layer.execute(pass_name)
    for role, whole in wholes.items():
        others = np.delete(whole.numpy(), slice(BEFORE, BEFORE + data[role].shape[1]), 1)
        assert (others == NEIGHBOUR).all(), f"the neighbours of {role} in {layer}, {layer.plan}"
        if layer.device == "cpu":
            assert convplan.convert(whole, whole.layout).data.tobytes() == whole.data.tobytes(), f"gaps of {role}"
    return {role: tensor.numpy() for role, tensor in tensors.items()}
