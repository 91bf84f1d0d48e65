"""Runs layers on a GPU, real or emulated, and compares them with the reference."""

import os

import numpy as np
from harness import assert_exact, logical, pass_planner, small_integers

import convplan
from convplan.codegen.cuda.gpu import load_cupy, open_gpu

EXAMPLES = int(os.environ.get("CONVPLAN_TEST_GPU_EXAMPLES", 10))  # of each property test


def shifted(layer, role, tensor):
    """A copy of `tensor` that is aligned only to its elements."""
    data = tensor.data.get()
    padded = np.concatenate([data.ravel()[:1], data.ravel()])
    return layer.wrap(role, load_cupy().asarray(padded)[1:].reshape(data.shape))


def run(layer, pass_name, data, aligned=True):
    """The logical contents of all roles after a pass. Their halos and unused lanes must stay zero."""
    tensors = {role: layer.tensor(role, values) for role, values in data.items()}
    tensors = tensors if aligned else {role: shifted(layer, role, tensor) for role, tensor in tensors.items()}
    layer.bind(**tensors, scratch=load_cupy().asarray(np.full(layer.scratch_size(), 255, np.uint8)))
    layer.execute(pass_name)
    on_host = {role: convplan.Tensor(t.data.get().view(t.dtype), t.layout, t.shape) for role, t in tensors.items()}
    return logical(on_host, f"{layer}, {layer.plan}")


def check_exact(desc, pass_name, seed=0, aligned=True, **options):
    data = small_integers(desc, pass_name, seed)
    for name, dtype in (("input_zero_point", desc.dtype), ("filter_zero_point", desc.filter_dtype)):
        if name in data:  # from all over the type's range
            data[name] = (data[name] * 41).astype(dtype).astype("int32")
    with convplan.create_layer(desc, passes=pass_name, device="cuda", **options) as layer:
        assert_exact(desc, pass_name, data, run(layer, pass_name, data, aligned), layer.plan)


def some_plan(desc, pass_name, rng):
    """A valid plan that the heuristics would hardly choose: any candidate, with some knobs moved at random."""
    planner = pass_planner(desc, pass_name, open_gpu().target, 1, "auto", False)
    choices = planner.choices()
    solver = rng.choice(sorted({choice.solver.name for choice in choices}))
    knobs = rng.choice([choice.as_mapping() for choice in choices if choice.solver.name == solver])
    for name in rng.choice([name for name in knobs if name != "solver"], 10):
        old = knobs[name]
        new = "fma" if name == "atom" else int(rng.choice([2 * old, old // 2, old + 1, 1]))
        try:
            planner.checked(knobs | {str(name): new})
        except convplan.DescriptorError:
            continue
        knobs[name] = new
    return convplan.Plan({pass_name: knobs})


def tiled(pass_name, atom, tile, **knobs):
    """A plan of `implicit_gemm`. `tile` is its rows, columns and depth."""
    shape = dict(zip(("tile_rows", "tile_columns", "tile_depth"), tile, strict=True))
    others = {"warp_rows": 1, "warp_columns": 1, "stages": 2, "split": 1} | knobs
    return convplan.Plan({pass_name: {"solver": "implicit_gemm", "atom": atom, **shape, **others}})
