"""Builds small ONNX models, and compares a Session with ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime

from convplan.onnx import Session


class Model:
    """`m.Conv(x, weights, pads=[1] * 4)` adds a node. Arrays and lists become initializers."""

    def __init__(self, opset=20, **shapes):
        self.opset, self.nodes, self.constants, self.random = opset, [], [], np.random.default_rng(0)
        self.inputs = [onnx.helper.make_tensor_value_info(name, 1, shape) for name, shape in shapes.items()]

    def __getattr__(self, operator):
        def add(*inputs, outputs=1, **attributes):
            names = [f"{operator}{len(self.nodes)}_{number}" for number in range(outputs)]
            self.nodes.append(onnx.helper.make_node(operator, list(map(self.name_of, inputs)), names, **attributes))
            return names[0] if outputs == 1 else names

        return add

    def name_of(self, operand):
        if isinstance(operand, str):
            return operand
        array = np.asarray(operand)
        array = array.astype("f") if array.dtype == "d" else array
        self.constants.append(onnx.numpy_helper.from_array(array, f"constant{len(self.constants)}"))
        return self.constants[-1].name

    def conv(self, x, inputs, outputs, taps=3, **attributes):
        weights = self.random.normal(size=(outputs, inputs, taps, taps)) / (taps * inputs**0.5)
        return self.Conv(x, weights, self.random.normal(size=outputs), **{"pads": [taps // 2] * 4, **attributes})

    def proto(self, *outputs):
        results = [onnx.ValueInfoProto(name=name) for name in outputs]
        graph = onnx.helper.make_graph(self.nodes, "test", self.inputs, results, self.constants)
        opsets = [onnx.helper.make_opsetid("", self.opset), onnx.helper.make_opsetid("com.microsoft", 1)]
        return onnx.helper.make_model(graph, opset_imports=opsets, ir_version=10)


def normal(*shape):
    return np.random.default_rng(1).normal(size=shape).astype("f")


def on_onnx_runtime(proto, feeds, optimised=True):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    if not optimised:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(proto.SerializeToString(), options).run(None, feeds)


def compiled_run(session, feeds):
    """The results of a call once the session has compiled for it. ONNX Runtime may take the first call."""
    session.run(None, feeds)
    session.wait_until_compiled()
    return session.run(None, feeds)


def agree(proto, *shapes, **keywords):
    """Runs the model's input "x" at each shape. Returns the session."""
    session = Session(proto, threads=2, **keywords)
    for shape in shapes:
        feeds = {"x": normal(*shape)}
        for ours, theirs in zip(compiled_run(session, feeds), on_onnx_runtime(proto, feeds), strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-4, strict=True)
    return session


def summary(session):
    """Its pieces in words, and the number of networks that it has compiled."""
    text = session.explain()
    return text.partition("\n")[0], text.count("  fwd: ")


def steps(session):
    lines = [line.strip() for line in session.explain().splitlines()]
    return [
        line.partition(". ")[2].partition(" [")[0].partition(":")[0]
        for line in lines[1:]
        if line.partition(". ")[0].isdigit()
    ]
