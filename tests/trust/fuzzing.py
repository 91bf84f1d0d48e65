"""Throws mutated input at everything that reads some. Each attempt returns, or raises one of our errors, quickly."""

import contextlib
import copy
import json
import random
import resource
import signal
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

import numpy as np

import convplan
from convplan import ConvDescriptor
from convplan.planning import tuning_file
from convplan.tuning import other_programs
from convplan.workbench import read_layers

ODD = [None, True, -1, 0, 1, 2, 3, 17, 255, 4097, 10**6, 2**31, 2**40, 2**63, 10**5000, -(2**63), 1.5, float("nan")]
ODD += [
    float("inf"),
    "",
    "x",
    "same",
    "auto",
    "NCHW",
    "\0",
    "\ud800",
    b"3",
    [],
    [[]],
    [1],
    (0, 2**35),
    [None, 1],
    {},
    {1: 2},
]
ODD += [
    np.int8(3),
    np.ones(2),
    np.ones((2, 2), int),
    np.array(2),
    np.float16,
    int,
    object(),
    range(2),
    range(10**12),
    2j,
]
DESC = ConvDescriptor((2, 20, 9, 9), (18, 20, 3, 3), padding=1)
FAILURES = {}


class TooSlow(BaseException):
    pass


def _too_slow(*_):
    raise TooSlow


@contextlib.contextmanager
def attempt(what, seconds=10):
    signal.setitimer(signal.ITIMER_PROF, seconds)  # processor time, so a busy machine does not count
    try:
        yield
    except (Exception, TooSlow) as error:
        if isinstance(error, convplan.ConvPlanError) and len(str(error)) < 2000:
            return
        place = traceback.extract_tb(error.__traceback__)[-1]
        FAILURES.setdefault((type(error).__name__, place.filename, place.name), (what, traceback.format_exc(-4)))
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def mutated_text(rng, text):
    for _ in range(rng.randint(1, 3)):
        start = rng.randrange(len(text) + 1)
        words = [
            "",
            "",
            "0",
            "-",
            "9" * 30,
            "9" * 5000,
            "1e999",
            ",",
            ";",
            '"',
            "\n",
            "\0",
            "[" * 5000,
            "c",
            "K",
            "٣",
            "²",
            text[:9],
        ]
        text = text[:start] + rng.choice(words) + text[start + rng.choice([0, 1, 1, 4, 20]) :]
    return text


def mutated_value(rng, value):
    """A JSON value with one part replaced, removed or repeated."""
    if not isinstance(value, dict | list) or not value or rng.random() < 0.1:
        return rng.choice([each for each in ODD[:33] if not isinstance(each, bytes) and each != 10**5000])
    value, key = value.copy(), rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if rng.random() < 0.1:
        del value[key]
    else:
        value[key] = mutated_value(rng, value[key])
    return value


def mutated_json(rng, text):
    return mutated_text(rng, text) if rng.random() < 0.3 else json.dumps(mutated_value(rng, json.loads(text)))


def descriptors(rng, count):
    for _ in range(count):
        keywords = {"input_shape": [2, 4, 9, 9], "filter_shape": [4, 4, 3, 3], "transposed": rng.random() < 0.3}
        for name in rng.sample(list(ConvDescriptor.__dataclass_fields__), rng.randint(1, 2)):
            if name.endswith("shape") and rng.random() < 0.8:
                keywords[name][rng.randrange(4)] = rng.choice(ODD)
            else:
                keywords[name] = rng.choice(ODD)
        with attempt(keywords):
            desc = ConvDescriptor(**keywords)
            assert desc == eval(repr(desc), {name: getattr(convplan, name) for name in convplan.__all__})
            convplan.make_plan(desc) if rng.random() < 0.1 else None
        with attempt(text := mutated_text(rng, "g2mb4ic6ih9iw8oc4oh5kh3sh2ph1dh0n'name'")):
            ConvDescriptor.parse(text)


def companions(rng, count):
    kinds = {
        convplan.PoolDescriptor: {"kernel": 2},
        convplan.NormDescriptor: {},
        convplan.ResizeDescriptor: {"output_size": 5},
        convplan.ElementwiseDescriptor: {"post_ops": ["add"]},
        convplan.SoftmaxDescriptor: {},
        convplan.ProductDescriptor: {"other_shape": [2, 1, 9, 5]},
        convplan.AttentionDescriptor: {"input_shape": [2, 4, 9]},
    }
    for _ in range(count):
        kind = rng.choice(list(kinds))
        keywords = {"input_shape": [2, 4, 9, 9], **copy.deepcopy(kinds[kind])}
        for name in rng.sample(list(kind.__dataclass_fields__), rng.randint(1, 2)):
            if name == "input_shape" and rng.random() < 0.8:
                keywords[name][rng.randrange(len(keywords[name]))] = rng.choice(ODD)
            else:
                keywords[name] = rng.choice(ODD)
        with attempt((kind, keywords)):
            desc = kind(**keywords)
            assert desc == eval(repr(desc), {name: getattr(convplan, name) for name in convplan.__all__})
            convplan.make_plan(desc)


def options(rng, count):
    names = [
        "passes",
        "device",
        "threads",
        "isa",
        "algorithm",
        "constant_filter",
        "flush_subnormals",
        "plan",
    ]
    layer = convplan.create_layer(DESC, passes="fwd")
    calls = [layer.layout, layer.tensor, layer.bound, layer.release, layer.execute, layer.scratch_size, layer.source]
    calls += [lambda v: layer.bind(input=v), lambda v: layer.bind(scratch=v), lambda v: layer.wrap("input", v)]
    calls += [lambda v: layer.tensor("input", v), lambda v: layer.execute("fwd", thread=v), layer.plan.knobs]
    calls += [convplan.Plan, convplan.Plan.from_json, convplan.create_layer, ConvDescriptor.parse, convplan.Layout]
    calls += [lambda v: convplan.convert(v, "NCW"), lambda v: convplan.convert(np.ones(3), "channels_last", v)]
    calls += [lambda v: convplan.Tensor(np.ones(3), "channels_first", v), lambda v: convplan.conv(v, v)]
    calls += [lambda v: convplan.conv(np.ones((1, 1, 3), "f"), np.ones((1, 1, 1), "f"), dilation=v)]
    floats, blocked = np.ones((1, 3, 2), "f"), layer.tensor("input")
    calls += [
        lambda v, name=name: convplan.convert(floats, "NWC", "int8", **{name: v}) for name in ("scale", "zero_point")
    ]
    calls += [lambda v: blocked.channels(v, 20), lambda v: blocked.channels(0, v), blocked.reshape, layer.entry_point]
    calls += [lambda v: convplan.Layout("NHWC", within=v)]
    calls += [lambda v, name=name: convplan.create_layer(DESC, **{"passes": "fwd", name: v}) for name in names]
    for number, value in rng.sample(
        [(n, v) for n in range(len(calls)) for v in ODD], min(count, len(calls) * len(ODD))
    ):
        with attempt((number, value)), contextlib.suppress(*[MemoryError] * isinstance(value, range)):
            calls[number](value)


def layouts(rng, count):
    values = np.arange(120, dtype="f").reshape(2, 5, 3, 4)
    for _ in range(count):
        tag = mutated_text(rng, rng.choice(["NCHW16c", "NHWC", "KCRS8c16k2c", "KCRSck", "channels_last"]))
        with attempt((tag, halo := rng.choice([0, 0, 0, 1, rng.choice(ODD)]))), contextlib.suppress(MemoryError):
            layout = convplan.Layout(tag, halo)
            layout.physical_shape(rng.choice([values.shape, rng.choice(ODD)]))
            assert (convplan.convert(values, layout).numpy() == values).all()


def plans(rng, count):
    texts = [plan.to_json() for name in ("fwd", "upd") for plan in convplan.candidates(DESC, name, passes=name)]
    for _ in range(count):
        with attempt(text := mutated_json(rng, rng.choice(texts))):
            plan = convplan.Plan.from_json(text)
            layer = convplan.create_layer(DESC, passes=plan.passes, plan=plan)
            layer.bind(
                **{role: layer.tensor(role) for role in ("input", "filter", "output", "grad_output", "grad_filter")}
            )
            layer.execute(plan.passes[0])


def saved_tuning(rng, count):
    other_programs._reading = lambda: None  # beside other tests, the tuner would warn
    convplan.tune(DESC, budget=0.5, passes="fwd", progress=False)
    path, text = tuning_file.path(), tuning_file.path().read_text()
    warnings.simplefilter("ignore", convplan.TuningWarning)
    for _ in range(count):
        path.write_text(damaged := mutated_json(rng, text), errors="surrogatepass")
        with attempt(damaged):
            try:
                convplan.create_layer(DESC, passes="fwd")
            except convplan.ConvPlanError as error:
                raise AssertionError("saved tuning may only warn") from error
            convplan.import_tuning(path)


def layer_files(rng, count):
    texts = [
        "name,mb,ic,oc,ih,kh,sh,ph\nstem,2,3,8,9,3,2,1\nnext,2,8,8,5,1,1,0\n",
        '# a list\n--dt=bf16 --mb=2\ng2ic6ih9oc4kh3sh2ph1n"first*2"\nic4iw9oc4kw3\n',
        '--cfg=u8s8f32,\\\n  f16 --dir=BWD_D --match=.*kw3.* ic4iw9oc4kw3pd0 ic2iw5oc2kw3n"b"\n--batch=a.txt\n',
        "name;problem\npool;Pool((2, 8, 9), 2, input_layout=Layout('NWC', 1))\nsum;Elementwise([2, 8], [add])\n",
        "ic;oc;length;kernel\n1,6E+01;4;1.02E+03;3\n",
        "onednn_verbose,v1,primitive,exec,cpu,convolution,jit:avx2,forward_training,src:f32::blocked:abcd::f0 "
        "wei:f32::blocked:abcd::f0 dst:f32::blocked:abcd::f0,,alg:convolution_direct,"
        "mb2_ic3oc8_ih9oh7kh3sh1dh0ph0,0.1\n",
    ]
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(count):
            path = Path(folder, rng.choice(["a.csv", "a.txt", "a.log", "a.onnx"]))
            text = mutated_text(rng, rng.choice(texts))
            path.write_bytes(text.encode(rng.choice(["utf-8", "utf-8", "utf-16", "latin-1"]), "replace"))
            with attempt((path.name, text)), warnings.catch_warnings(action="ignore"):
                read_layers(str(path))


def large_geometries(rng, count):
    """Whatever is below the limits compiles in bounded time and memory."""
    sizes = [1, 2, 3, 7, 64, 1000, 4097, 65536, 2**20, 10**9]
    for _ in range(count):
        rank = rng.choice([1, 1, 2, 2, 3, 5])

        def some(rank=rank):
            return [rng.choice(sizes) if rng.random() < 0.8 / rank else rng.choice([1, 2]) for _ in range(rank)]

        taps, stride, dilation, groups = (
            some(),
            some(),
            some() if rng.random() < 0.3 else [1] * rank,
            rng.choice([1, 1, 4096]),
        )
        c, k, transposed = *(rng.choice([1, 3, 64, 100_000]) for _ in range(2)), rng.random() < 0.3
        space = [
            n if transposed else (n - 1) * s + (t - 1) * d + 1
            for n, s, t, d in zip(some(), stride, taps, dilation, strict=True)
        ]
        keywords = {
            "input_shape": (rng.choice([1, 1, 5, 10**7]), groups * c, *space),
            "groups": groups,
            "transposed": transposed,
        }
        keywords |= {"filter_shape": (groups * c, k, *taps) if transposed else (groups * k, c, *taps), "stride": stride}
        keywords |= {
            "dilation": dilation,
            "padding": rng.choice([0, "same"]),
            "dtype": rng.choice(["float32", "uint8"]),
        }
        keywords |= {"padding_mode": "zeros" if transposed else rng.choice(["zeros", "zeros", "replicate"])}
        with attempt((keywords, name := rng.choice(["fwd", "bwd", "upd"]))), contextlib.suppress(_ArrayMemoryError):
            convplan.create_layer(ConvDescriptor(**keywords), passes=name)


def large_companions(rng, count):
    sizes = [1, 2, 3, 7, 64, 1000, 4097, 65536, 2**20, 10**9]
    for _ in range(count):
        rank = rng.choice([1, 1, 2, 2, 3, 5])

        def some(rank=rank):
            return [rng.choice(sizes) if rng.random() < 0.8 / rank else rng.choice([1, 2, 3]) for _ in range(rank)]

        shape = (rng.choice([1, 5, 10**7]), rng.choice([1, 3, 64, 100_000, 10**8]), *some())
        taps = [min(pair) for pair in zip(some(), shape[2:], strict=True)]
        pooling = {
            "kind": rng.choice(["max", "average", "sum"]),
            "stride": some(),
            "dilation": rng.choice([1, 1, some()]),
        }
        norm = rng.choice(["batch", "group", "instance", "layer", "rms"])
        kind, arguments, keywords = rng.choice(
            [
                (convplan.PoolDescriptor, [taps], pooling | {"padding": [size // 2 for size in taps]}),
                (convplan.NormDescriptor, [], {"kind": norm, "post_ops": rng.choice([[], ["add", "gelu"] * 16])}),
                (convplan.ResizeDescriptor, [some()], {"kind": rng.choice(["nearest", "linear"])}),
                (convplan.ElementwiseDescriptor, [["mul"]], {"residual_shape": [rng.choice([1, n]) for n in shape]}),
                (convplan.SoftmaxDescriptor, [], {}),
            ]
        )
        keywords |= {"input_layout": rng.choice(["auto", "channels_first", "channels_last"])}
        with attempt((kind, shape, arguments, keywords)), contextlib.suppress(_ArrayMemoryError):
            convplan.create_layer(kind(shape, *arguments, **keywords))


_ArrayMemoryError = np._core._exceptions._ArrayMemoryError  # scratch may be too large; our own tables may not


def fuzz(target, count, seed=0):
    resource.setrlimit(resource.RLIMIT_AS, (4 << 30, 4 << 30))
    signal.signal(signal.SIGPROF, _too_slow)
    globals()[target](random.Random(seed), count)
    sys.set_int_max_str_digits(0)
    print(*(f"{what!r:.400}\n{trace[:900]}" for what, trace in FAILURES.values()), sep="\n")
    assert not FAILURES
