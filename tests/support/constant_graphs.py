"""Random ONNX graphs of constants, in any opset. ONNX Runtime says which nodes are valid, and what they give."""

import numpy as np
import onnx
from onnx_models import on_onnx_runtime

FLOATS = ("float32", "float32", "float64", "float16")
INTEGERS = ("int64", "int32", "int8", "uint8")
NUMBERS = FLOATS + INTEGERS
ALL = (*NUMBERS, "bool")
WILD = (np.inf, -np.inf, 1e12, -1e12, -0.0, 300.0, np.nan)


def model_of(opset, nodes, constants, outputs):
    graph = onnx.helper.make_graph(
        nodes,
        "constants",
        [],
        [onnx.ValueInfoProto(name=name) for name in outputs],
        [onnx.numpy_helper.from_array(array, name) for name, array in constants.items()],
    )
    return onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", opset)], ir_version=10)


class ConstantGraph:
    def __init__(self, seed, opset):
        self.random, self.opset = np.random.default_rng(seed), opset
        self.nodes, self.constants, self.results = [], {}, {}

    def proto(self):
        return model_of(self.opset, self.nodes, self.constants, self.results)

    def add(self, kind):
        """Whether ONNX Runtime took the node. Each argument is an input or an attribute, as its version wants."""
        if not onnx.defs.has(kind, self.opset):
            return False
        schema = onnx.defs.get_schema(kind, self.opset)
        operands, arguments = DRAWS[kind](self)
        count = arguments.pop("outputs", 1)
        attributes = {name: value for name, value in arguments.items() if name in schema.attributes}
        if kind == "Split" and "split" in arguments:
            attributes.pop("num_outputs", None)
        arguments.setdefault("constant_value", arguments.get("value"))
        operands += [arguments.get(each.name) for each in schema.inputs[len(operands) :]]
        while operands[-1] is None:
            operands.pop()
        read = {}
        inputs = ["" if each is None else self._name_of(each, read) for each in operands]
        outputs = [f"{kind}{len(self.nodes)}_{number}" for number in range(count)]
        try:
            attributes = {name: _plain(value) for name, value in attributes.items() if value is not None}
            node = onnx.helper.make_node(kind, inputs, outputs, **attributes)
            values = on_onnx_runtime(model_of(self.opset, [node], read, outputs), {}, optimised=False)
        except Exception:
            return False
        self.nodes.append(node)
        self.constants |= {name: array for name, array in read.items() if name not in self.results}
        self.results |= zip(outputs, values, strict=True)
        return True

    def _name_of(self, operand, read):
        earlier = [name for name, array in self.results.items() if array is operand]
        name = earlier[0] if earlier else f"constant{len(self.nodes)}_{len(read)}"
        read[name] = np.asarray(operand, np.int64) if isinstance(operand, list) else np.asarray(operand)
        return name

    # What arguments are drawn with

    def one(self, *options):
        return options[self.random.integers(len(options))]

    def between(self, low, high, shape=None):
        found = self.random.integers(low, np.add(high, 1), shape)
        return int(found) if shape is None else np.asarray(found)

    def fresh(self, shape, dtype, wild=False):
        """Quarters, so that ties are common and sums are exact."""
        if "float" not in str(dtype):
            return np.asarray(self.between(-5 * (str(dtype)[0] == "i"), 1 if dtype == "bool" else 9, shape), dtype)
        numbers = self.between(-14, 14, shape) / 4
        numbers = np.where(self.random.random(shape) < 0.2 * wild, self.random.choice(WILD, shape), numbers)
        with np.errstate(over="ignore"):
            return np.asarray(numbers, dtype)

    def tensor(self, dtypes=ALL, rank=0, wild=False):
        """Of at least this rank. It is often an earlier result, if that is exact."""
        earlier = [each for each in self.results.values() if each.dtype.name in dtypes and each.ndim >= rank]
        with np.errstate(all="ignore"):
            earlier = [each for each in earlier if 0 < each.size < 99 and _is_tame(each.astype(float))]
        if earlier and self.one(True, False):
            return self.one(*earlier)
        return self.fresh(self.between(1, 4, self.between(rank, 3)), self.one(*dtypes), wild)

    def beside(self, x, dtype=None, wild=False):
        shape = [self.one(size, 1) if size > 1 else self.one(1, 2) for size in x.shape][self.between(0, x.ndim) :]
        return self.fresh(shape, dtype or x.dtype, wild)

    def axes(self, rank, least=1):
        """In any order, and counted from either end."""
        chosen = self.random.permutation(rank)[: self.between(least, rank)].tolist()
        return [axis - rank * self.one(0, int(self.opset >= 11)) for axis in chosen]

    def axis(self, x):
        return self.axes(x.ndim)[0]

    def flags(self, *names):
        return {name: self.one(None, 0, 1) for name in names}


def _plain(value):
    return value.item() if isinstance(value, np.generic | np.ndarray) else value


def _is_tame(numbers):
    return (abs(numbers) < 20).all() and not (numbers * 4 % 1).any()


def _unary(dtypes):
    return lambda g: ([g.tensor(dtypes, wild=True)], {})


def _binary(dtypes, wild=True):
    return lambda g: ([x := g.tensor(dtypes, wild=wild), g.beside(x, wild=wild)], {})


def _variadic(g):
    x = g.tensor(NUMBERS, wild=True)
    return [x, *(g.beside(x, wild=True) for _ in range(g.between(0, 2)))], {}


def _division(g):
    divisor = g.beside(x := g.tensor(NUMBERS))
    return [x, np.where(divisor == 0, np.ones_like(divisor), divisor)], g.flags("fmod")


def _power(g):
    x = g.tensor(("float32", "float64", "int32", "int64"))
    exponent = g.beside(x, g.one(x.dtype, "float32", "int64"))
    return [x.copy() if x.dtype.kind == "f" else x % 5 + 1, exponent], {}


def _reduction(g, dtypes=(*FLOATS, "int32", "int64", "bool"), most=None):
    x = g.tensor(dtypes, rank=1)
    x = x if most is None or x.size <= most else x.ravel()[:most]
    return [x], {"axes": g.one(None, g.axes(x.ndim, least=0)), **g.flags("keepdims", "noop_with_empty_axes")}


def _place(g):
    return [x := g.tensor(NUMBERS, rank=1)], {"axis": g.axis(x), **g.flags("keepdims", "select_last_index")}


def _cast(g):
    x, dtype = g.tensor(), np.dtype(g.one(*ALL))
    x = abs(x) if x.dtype.kind == "f" and dtype.kind == "u" else x  # which is otherwise undefined
    return [x], {"to": onnx.helper.np_dtype_to_tensor_dtype(dtype), "target_type": np.zeros(1, dtype)}


def _clip(g):
    x = g.tensor(NUMBERS, wild=True)
    return [x], {name: g.one(None, g.fresh((), x.dtype)) for name in ("min", "max")}


def _concat(g):
    axis = g.axis(x := g.tensor(rank=1))
    return [x, x.take(np.zeros(g.between(0, 2), int), axis), x], {"axis": axis}


def _filled(g):
    value = onnx.numpy_helper.from_array(g.fresh(1, g.one(*ALL)))
    return [g.between(0, 3, g.between(0, 3))], {"value": g.one(None, value)}


def _gather(g):
    axis = g.axis(x := g.tensor(rank=1))
    return [x, g.between(-x.shape[axis], x.shape[axis] - 1, g.between(0, 3, g.between(0, 2)))], {"axis": axis}


def _elements(g):
    axis = g.axis(x := g.tensor(NUMBERS, rank=1))
    return [x, g.between(-x.shape[axis], x.shape[axis] - 1, g.between(1, x.shape, x.ndim))], {"axis": axis}


def _scatter_elements(g):
    (x, indices), arguments = _elements(g)
    reduction = g.one("none", "add", "mul", "max", "min") if g.opset >= 16 else "none"
    indices = indices.take([0], arguments["axis"]) if reduction == "none" else indices  # so that none repeats
    return [x, indices, g.fresh(indices.shape, x.dtype)], {"reduction": reduction, **arguments}


def _gather_slices(g):
    x = g.tensor(rank=1)
    batch = g.between(0, x.ndim - 1) * (g.opset >= 12)
    sizes = np.array(x.shape[batch : g.between(batch + 1, x.ndim)])
    shape = (*x.shape[:batch], *g.between(1, 3, g.between(0, 2)), len(sizes))
    return [x, g.between(-sizes, sizes - 1, shape)], {"batch_dims": batch}


def _scatter_slices(g):
    x = g.tensor(NUMBERS, rank=1)
    reduction = g.one("none", "add", "mul", "max", "min") if g.opset >= 16 else "none"
    sizes = np.array(x.shape[: g.between(1, x.ndim)])
    indices = g.between(-sizes, sizes - 1, (1 if reduction == "none" else 3, len(sizes)))
    return [x, indices, g.fresh((len(indices), *x.shape[len(sizes) :]), x.dtype)], {"reduction": reduction}


def _pad(g):
    x = g.tensor(NUMBERS, rank=1)
    axes = g.one(None, g.axes(x.ndim)) if g.opset >= 18 else None
    sizes = np.take(x.shape, axes or range(x.ndim))
    pads = g.between(-((sizes - 1) // 2), 2, (2, len(sizes))).ravel().tolist()
    mode = g.one("constant", "edge", "reflect", "wrap" if g.opset >= 19 else None)
    return [x], {"pads": pads, "axes": axes, "mode": mode, "value": g.one(None, g.fresh((), x.dtype))}


def _quantise(g):
    x = g.tensor(("float32", "float16"), rank=1, wild=True)
    axis, block = g.axis(x), g.one(0, 2) * (g.opset >= 21)
    shape = g.one((), (x.shape[axis],)) if g.opset >= 13 else ()
    shape = x.take(range(0, x.shape[axis], block), axis).shape if block else shape
    scale = np.asarray(g.random.choice([0.5, 3] if x.dtype == "float16" else [0.5, 0.1, 0.01, 3], shape), x.dtype)
    zero_point = g.one(None, g.fresh(shape, g.one("int8", "uint8", "int16", "uint16")))
    return [x, scale, zero_point], {"axis": axis, "block_size": block}


def _range(g):
    dtype = g.one("float32", "float64", "int32", "int64")
    return [g.fresh((), dtype), g.fresh((), dtype), np.asarray(g.one(-2.5, -1, 1, 1.25, 3), dtype)], {}


def _reshape(g):
    x = g.tensor(rank=1)
    return [x, g.one([-1], [0, -1], [1, -1, x.shape[-1]], list(x.shape[::-1]))], {}


def _slice(g):
    axes = g.axes((x := g.tensor(rank=1)).ndim)
    starts, ends = ([g.one(g.between(-6, 6), g.between(-2, 2), -(2**63), 99) for _ in axes] for _ in range(2))
    steps = g.one(None, [g.one(-2, -1, 1, 2) for _ in axes])
    return [x], {"starts": starts, "ends": ends, "axes": g.one(None, axes), "steps": steps}


def _split(g):
    axis, count = g.axis(x := g.tensor(rank=1)), g.between(1, 3)
    lengths = np.diff([0, *sorted(g.between(0, x.shape[axis], count - 1)), x.shape[axis]]).tolist()
    return [x], {"axis": axis, "outputs": count, "num_outputs": count, **g.one({}, {"split": lengths})}


def _squeeze(g):
    x = g.tensor(rank=1)
    return [x], {"axes": g.one(None, [axis for axis in g.axes(x.ndim) if x.shape[axis] == 1])}


def _unsqueeze(g):
    x, count = g.tensor(), g.between(1, 3)
    return [x], {"axes": g.axes(x.ndim + count, least=count)[:count]}


def _where(g):
    x = g.tensor(wild=True)
    return [g.beside(x, "bool"), x, g.beside(x)], {}


DRAWS = {
    **dict.fromkeys(("Ceil", "Exp", "Floor", "Log", "Round", "Sigmoid", "Sqrt", "Tanh"), _unary(FLOATS)),
    **dict.fromkeys(("Sin", "Cos"), lambda g: ([g.tensor(FLOATS)], {})),
    **dict.fromkeys(("Abs", "Identity", "Neg", "Relu"), _unary(NUMBERS)),
    **dict.fromkeys(("Add", "Sub", "Mul", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"), _binary(ALL)),
    **dict.fromkeys(("And", "Or", "Xor"), _binary(("bool",))),
    **dict.fromkeys(("Max", "Min", "Sum"), _variadic),
    **dict.fromkeys(("Div", "Mod"), _division),
    **dict.fromkeys(("ReduceL2", "ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum"), _reduction),
    **dict.fromkeys(("ArgMax", "ArgMin"), _place),
    **dict.fromkeys(("Cast", "CastLike"), _cast),
    "Clip": _clip,
    "Concat": _concat,
    "ConstantOfShape": _filled,
    "CumSum": lambda g: ([x := g.tensor(NUMBERS, rank=1), np.int64(g.axis(x))], g.flags("exclusive", "reverse")),
    "Expand": lambda g: ([x := g.tensor(), list(g.beside(x).shape)], {}),
    "Flatten": lambda g: ([x := g.tensor(rank=1)], {"axis": g.one(None, x.ndim, g.axis(x))}),
    "Gather": _gather,
    "GatherElements": _elements,
    "GatherND": _gather_slices,
    "NonZero": lambda g: ([g.tensor(rank=1, wild=True)], {}),
    "Not": _unary(("bool",)),
    "Pad": _pad,
    "Pow": _power,
    "QuantizeLinear": _quantise,
    "Range": _range,
    "Reciprocal": lambda g: ([g.tensor(FLOATS, wild=True).copy()], {}),  # an earlier zero may have either sign
    "ReduceProd": lambda g: _reduction(g, ("float32", "int64"), most=12),  # which cannot overflow
    "Reshape": _reshape,
    "ScatterElements": _scatter_elements,
    "ScatterND": _scatter_slices,
    "Shape": lambda g: ([g.tensor()], {name: g.one(None, g.between(-4, 4)) for name in ("start", "end")}),
    "Sign": lambda g: ([g.tensor(NUMBERS)], {}),
    "Size": _unary(ALL),
    "Slice": _slice,
    "Split": _split,
    "Squeeze": _squeeze,
    "Tile": lambda g: ([x := g.tensor(rank=1), g.between(0, 2, x.ndim)], {}),
    "Transpose": lambda g: ([x := g.tensor(rank=1)], {"perm": g.one(None, g.random.permutation(x.ndim).tolist())}),
    "Unsqueeze": _unsqueeze,
    "Where": _where,
}
