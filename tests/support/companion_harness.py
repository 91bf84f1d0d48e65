"""Runs the layers beside a convolution on poisoned memory, and compares them with their reference."""

import harness
import ml_dtypes
import numpy as np
from companion_reference import expected
from hypothesis import strategies as st

import convplan
from convplan.codegen.ir.sizes import Sizes
from convplan.codegen.targets.cpu import host_target
from convplan.layouts.layout import ACTIVATION, axis_letters
from convplan.problem.kinds import operation_of
from convplan.problem.passes import PARTS


def operands(desc, seed=0):
    """Contents for every role that the caller fills."""
    rng, data, operation = np.random.default_rng(seed), {}, operation_of(desc)
    roles = operation.roles(host_target())
    for name, role in roles.items():
        if (role.written_by and not name.startswith("running")) or not set(role.read_by) & set(operation.passes):
            continue
        if name.endswith("_scale"):
            values = 2.0 ** rng.integers(-2, 2, role.shape)
        elif not role.element.is_float:
            limits = np.iinfo(roles[name.removesuffix("_zero_point")].element.dtype)
            values = rng.integers(limits.min, limits.max + 1, role.shape)
        else:
            values = rng.uniform(0.5, 2, role.shape) if name == "running_variance" else rng.normal(0.5, 1, role.shape)
        data[name] = values.astype(role.element.dtype)
    if "batch_stats" in data:
        x = data["input"].astype("d")
        data["batch_stats"] = np.stack([(x**power).sum(tuple(range(2, x.ndim))) for power in (1, 2)])
    return data


def results(layer, data, apart=False, run=harness.run):
    """All roles after fwd and the way back. `apart` runs upd and then bwd, instead of both as one."""
    roles = operation_of(Sizes(layer.sizes).fixed(layer.descriptor)).roles(host_target())
    names = [name for name in ("fwd", "upd", "bwd") if name in layer.passes]
    if "upd" in names and not apart:
        names = ["fwd", "bwdupd"]
    data = dict(data)
    for number, name in enumerate(names):
        used = {role: spec for role, spec in roles.items() if any(map(spec.is_used_by, PARTS[name]))}
        poison = {role: np.full(spec.shape, np.nan if spec.element.is_float else 77) for role, spec in used.items()}
        given = {role: data.get(role, poison[role]) for role in used}
        layer.release()
        after = run(layer, name, given, number % 2 == 0)
        for role, spec in used.items():
            if not set(spec.written_by) & set(PARTS[name]):
                assert after[role].tobytes() == data[role].tobytes(), f"{name} changed {role}"
        data |= after
    return data


def check(desc, seed=0, data=None, apart=False, run=harness.run, **options):
    data = operands(desc, seed) | (data or {})
    with convplan.create_layer(desc, **options) as layer:
        got = results(layer, data, apart, run)
        assert_close(desc, got, expected(desc, data), f"{desc} with {layer.plan}")


def assert_close(desc, got, wanted, context=""):
    for role in wanted.keys() & got.keys():
        ours, want = got[role].astype("d"), np.broadcast_to(wanted[role], got[role].shape).astype("d")
        if got[role].dtype.kind in "iu":  # a value that is half way may round either way, but few are
            assert np.abs(ours - want).max(initial=0) <= _may_round(desc), f"{role} of {context}"
            continue
        largest = max(np.abs(want[np.isfinite(want)]).max(initial=0), 1)
        rounding = float(ml_dtypes.finfo(got[role].dtype).eps)
        # The reference takes slopes from differences, which leaves it nine digits.
        computing = 1e-5 if desc.dtype != "float64" else 1e-8 if getattr(desc, "post_ops", ()) else 1e-13
        if isinstance(desc, convplan.SoftmaxDescriptor) and role == "grad_input":  # from the rounded output
            computing += 4 * rounding
        absolute = computing * largest + float(ml_dtypes.finfo(got[role].dtype).smallest_subnormal)
        np.testing.assert_allclose(ours, want, rounding, absolute, err_msg=f"{role} of {context}")


def _may_round(desc):
    is_exact = getattr(desc, "kind", "") in ("max", "nearest") or getattr(desc, "post_ops", None) in ((), (("add",),))
    return not is_exact


def some_plan(desc, rng, target=None, threads=3):
    """A valid plan that the heuristics would hardly choose."""
    knobs = {}
    for name in operation_of(desc).passes:
        planner = harness.pass_planner(desc, name, target or host_target(), threads, "auto", False)
        choices = planner.choices()
        chosen = choices[rng.integers(len(choices))].as_mapping() | {"threads": threads}
        if chosen["solver"] == "plain_matrices":
            del chosen["threads"]
        changes = {"item_vectors": int(rng.choice([1, 3, 20, 10**4])), "streams": bool(rng.integers(2))}
        changes |= {name: int(rng.choice([1, 2, 7, 33])) for name in ("rows", "terms", "keys", "tile_height")}
        for knob, value in (changes | {"parts": int(rng.choice([1, 2, 7]))}).items():
            try:
                chosen = planner.checked(chosen | {knob: value}).as_mapping()
            except convplan.DescriptorError:
                continue
        knobs[name] = chosen
    return convplan.Plan(knobs)


_POST_OPS = [
    ["relu"],
    ["add", "relu"],
    ["silu"],
    ["mul", "gelu"],
    ["tanh", "sub", "mul"],
    ["add", "keep", ("times", 0.5), "tanh", "times_kept", ("plus", 1), "plus_kept", ("divided_by", 3)],
    [("clamp", -1, 1), "add"],
    [],
]
_FLOATS = ["float32", "float32", "float32", "float64", "bfloat16", "float16"]


@st.composite
def _layouts(draw, rank):
    letters = axis_letters(ACTIVATION, rank)
    shuffled = "".join(draw(st.permutations(letters)))
    tags = ["auto", "auto", "channels_first", "channels_last", letters + "8c", letters + "24c", shuffled]
    first = draw(st.sampled_from(tags))
    halos = st.sampled_from([0, 0, 0, 1])
    second = draw(st.sampled_from([first, first, draw(st.sampled_from(tags))]))
    return {"input_layout": first, "output_layout": second, "input_halo": draw(halos), "output_halo": draw(halos)}


@st.composite
def descriptors(draw, kind):
    def choose(*options):
        return draw(st.sampled_from(options))

    def each_axis(least, most):
        return [draw(st.integers(least, most)) for _ in sizes]

    rank = 1 if kind == "attention" else draw(st.integers(kind in ("pool", "resize"), 3))
    sizes = [draw(st.integers(1, (150, 20, 7)[rank - 1])) for _ in range(rank)]
    shape = (choose(2, 1, 3, 0, 5), choose(20, 1, 3, 16, 36, 80), *sizes)
    keywords = draw(_layouts(rank)) | {"dtype": choose(*_FLOATS)}
    if keywords["dtype"] != "float64":
        keywords["output_dtype"] = choose(None, None, "float32", "bfloat16")
    try:
        if kind == "pool":
            kernel = choose(each_axis(1, 4), each_axis(1, 4), [max(size - 2, 1) for size in sizes])
            padding = [(draw(st.integers(0, k // 2)), draw(st.integers(0, k // 2))) for k in kernel]
            keywords |= {"stride": each_axis(1, 3), "dilation": choose(1, 1, each_axis(1, 3)), "padding": padding}
            keywords["backward"] = choose(True, True, False)
            keywords |= {"ceil_mode": choose(False, True), "count_padding": choose(False, True)}
            return convplan.PoolDescriptor(shape, kernel, kind=choose("max", "average", "sum"), **keywords)
        if kind == "resize":
            outputs = [choose(2 * size, draw(st.integers(1, (24 // rank**2) * size + 3)), size) for size in sizes]
            how = choose({}, {"kind": "linear"}, {"kind": "linear", "align_corners": True})
            return convplan.ResizeDescriptor(shape, outputs, **how, **keywords)
        if kind == "product":
            rows, terms, columns = (choose(1, 5, 16, 37, 70, 300) for _ in range(3))
            stacks = [[choose(size, size, 1) for size in (2, 3, 2)[:rank]] for _ in range(2)]
            keywords["other_layout"] = choose("auto", "channels_last")
            return convplan.ProductDescriptor((*stacks[0], rows, terms), (*stacks[1], terms, columns), **keywords)
        if kind == "attention":
            batch, (heads, key_heads), keys = choose(1, 2), choose((1, 1), (3, 3), (4, 2)), choose(1, 9, 50, 129, 300)
            size, value_size = (choose(16, 1, 15, 40, 64) for _ in range(2))
            shapes = (batch, heads * size, *sizes), *((batch, key_heads * each, keys) for each in (size, value_size))
            keywords |= {name: choose("auto", "NCW", "NWC") for name in ("key_layout", "value_layout")}
            keywords["mask_shape"] = choose(None, [choose(each, 1) for each in (batch, heads, *sizes, keys)])
            keywords["mask_replaces"] = bool(keywords["mask_shape"]) and choose(False, True)
            return convplan.AttentionDescriptor(*shapes, heads=heads, causal=choose(False, True), **keywords)
        if kind == "softmax":
            return convplan.SoftmaxDescriptor(shape, log=choose(False, True), **keywords)
        post_ops = choose(*_POST_OPS)
        if kind == "elementwise":
            if "add" in post_ops or "mul" in post_ops:
                keywords["residual_shape"] = [choose(size, 1) for size in shape]
                keywords["residual_layout"] = choose(None, convplan.Layout(axis_letters(ACTIVATION, rank) + "8c", 1))
            return convplan.ElementwiseDescriptor(shape, post_ops, **keywords)
        if kind == "group":
            keywords["groups"] = choose(*(g for g in (2, 1, 4, 5, shape[1]) if shape[1] % g == 0))
        if kind == "batch":
            keywords |= choose({}, {"momentum": 0.25}, {"statistics": "running"}, {"statistics": "batch_stats"})
        elif kind in ("group", "instance"):
            keywords |= choose({}, {}, {"statistics": "batch_stats"})
        # A large epsilon keeps groups of two or three values well conditioned.
        return convplan.NormDescriptor(shape, kind=kind, post_ops=post_ops, epsilon=0.05, **keywords)
    except convplan.DescriptorError as error:
        assert "no output" in str(error) or "single value" in str(error)
        return draw(st.nothing())


KINDS = [
    "pool",
    "resize",
    "softmax",
    "elementwise",
    "batch",
    "group",
    "instance",
    "layer",
    "rms",
    "product",
    "attention",
]
