"""Hypothesis strategies for descriptors in which every axis differs."""

import math

from hypothesis import assume
from hypothesis import strategies as st

import convplan
from convplan.problem.conv_roles import allowed_passes

FLOATS = ["float32", "bfloat16", "float16", "float8_e4m3fn", "float8_e5m2"]


@st.composite
def geometries(
    draw,
    taps=(1, 2, 3, 5),
    strides=(1, 1, 2, 3),
    ranks=(1, 1, 2, 2, 2, 2, 3, 4, 5),
    channels=(1, 2, 3, 8, 15, 16, 17, 33, 48, 70),
    groups=(1, 1, 1, 2, 3, 19, 32),
    sizes=(1, 2, 5, 7, 14, 29),
):
    def pick(*options):
        return draw(st.sampled_from(options))

    rank, transposed, groups = pick(*ranks), pick(False, False, True), pick(*groups)
    c, k = (pick(1, 1, 2, 3, 4) if groups > 3 else pick(*channels) for _ in range(2))
    mode = "zeros" if transposed else pick("zeros", "zeros", "zeros", "reflect", "replicate", "circular")
    axes = []
    for _ in range(rank):
        size = pick(*sizes) if rank < 3 else pick(1, 2, 3, 6)
        kernel, stride, dilation = pick(*(taps if rank < 4 else taps[:2])), pick(*strides), pick(1, 1, 1, 2, 3)
        most = {"reflect": size - 1, "circular": size}.get(mode, 9)
        low, high, extra = (
            min(pick(0, 1, 1, 2, 4, -1), most),
            min(pick(0, 1, 1, 3, -2), most),
            pick(0, 0, 1, 3) * transposed,
        )
        reach = dilation * (kernel - 1) + 1
        short = low + high + 1 - (size - 1) * stride - reach - extra if transposed else reach - size - low - high
        axes.append((size + max(short, 0), kernel, stride, dilation, (low, high), extra))
    sizes, kernel, stride, dilation, padding, extra = zip(*axes, strict=True)
    keywords = {
        "input_shape": (pick(1, 2, 3, 5), groups * c, *sizes),
        "filter_shape": (*((groups * c, k) if transposed else (groups * k, c)), *kernel),
        "stride": stride,
        "dilation": dilation,
        "padding": padding,
        "padding_mode": mode,
        "groups": groups,
        "transposed": transposed,
        "output_padding": extra,
    }
    desc = convplan.ConvDescriptor(**keywords)
    assume(desc.flops < 2e7 and math.prod(desc.output_shape) * math.prod(kernel) < 2e6)
    return keywords


@st.composite
def layouts(draw, rank):
    space, taps = "UVDHW"[-rank:], "PQTRS"[-rank:]
    activations = ["auto", "auto", "channels_first", "channels_last", f"NC{space}8c", f"NC{space}3c", f"C{space}N32c"]
    filters = [
        "auto",
        "auto",
        "channels_first",
        "channels_last",
        f"{taps}CK",
        f"KC{taps}ck",
        f"KC{taps}4c8k2c",
        f"CK{taps}5k",
    ]
    halos = st.one_of(st.just(0), st.just(0), st.tuples(*[st.integers(0, 2)] * rank))
    return {
        "input_layout": draw(st.sampled_from(activations)),
        "output_layout": draw(st.sampled_from(activations)),
        "filter_layout": draw(st.sampled_from(filters)),
        "input_halo": draw(halos),
        "output_halo": draw(halos),
    }


@st.composite
def types(draw, dtypes):
    dtype = draw(st.sampled_from(dtypes))
    if dtype == "float64":
        return {"dtype": dtype}
    if dtype == "int16":
        return {"dtype": dtype, "output_dtype": draw(st.sampled_from(["int32", "float32"]))}
    filters = [dtype, *FLOATS] if dtype in FLOATS else ["int8", "uint8"]
    outputs = [dtype, *FLOATS] if dtype in FLOATS else ["int32", "int32", "float32", "int8", "uint8"]
    return {
        "dtype": dtype,
        "filter_dtype": draw(st.sampled_from(filters)),
        "output_dtype": draw(st.sampled_from(outputs)),
    }


@st.composite
def fusions(draw, keywords):
    """Forward-only epilogues whose results are exact on small integers."""
    points = (
        ["input", "filter"] + ["output"] * ("int" in keywords.get("output_dtype", ""))
        if "int" in keywords["dtype"]
        else []
    )
    ops = st.sampled_from(["relu", "add", "sub", "max", "abs", "neg", ("clamp", -5, 9), ("leaky_relu", 0.5)])
    return {
        "scaled": draw(st.booleans()),
        "zero_points": [name for name in points if draw(st.booleans())],
        "post_ops": draw(st.lists(ops, max_size=3)),
    }


@st.composite
def descriptors(
    draw, typed=False, fused=False, shapes=None, dtypes=(*FLOATS, "float64", "int8", "uint8", "uint8", "int16")
):
    keywords = draw(geometries() if shapes is None else shapes)
    keywords |= draw(layouts(len(keywords["stride"])))
    keywords |= {"bias": draw(st.booleans()), "accumulate": draw(st.sampled_from([False, False, True]))}
    keywords["relu_mask"] = draw(st.sampled_from([False, False, False, True]))
    if typed:
        keywords |= draw(types(dtypes)) | {"stats": draw(st.sampled_from([(), (), ("max",), ("batch", "max")]))}
    return convplan.ConvDescriptor(**keywords | (draw(fusions(keywords)) if fused else {}))


@st.composite
def cases(draw, **options):
    """(descriptor, pass, seed) in any type, some with epilogues and zero points."""
    desc = draw(descriptors(typed=True, fused=draw(st.sampled_from([False, False, True])), **options))
    return desc, draw(st.sampled_from(allowed_passes(desc))), draw(st.integers(0, 999))
