"""How the pickles of earlier releases open: what has changed in each kind's state, and the names that they used."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

State = dict[str, Any]


def _with_defaults(**defaults: Any) -> Callable[[State], State]:
    return lambda state: {**defaults, **state}


def _gpu_fields(state: State) -> State:
    """The first release gave a GPU a CPU's fields, with the shared memory as `l1`."""
    state = {"shared_memory": state.get("l1"), **state}
    return {name: state[name] for name in ("isa", "multiprocessors", "shared_memory", "l2", "registers")}


def _with_updates(state: State) -> State:
    """A norm used to write the very variables that it read as running statistics. Now each gets a next value."""
    nodes, updates = state["_builder"].nodes, {}
    for number, node in enumerate(nodes):
        new = {role: dataclasses.replace(each) for role, each in node.writes.items() if node.reads.get(role) is each}
        updates.update({node.reads[role]: each for role, each in new.items()})
        nodes[number] = dataclasses.replace(node, writes={**node.writes, **new})
    return {"_initial": {}, "_updates": updates, **state}


# For each kind, the step from each old version to the next. Version 0 is a pickle that names the class itself.
MIGRATIONS: dict[str, dict[int, Callable[[State], State]]] = {
    "ConvDescriptor": {0: _with_defaults(relu_mask=False, tensor_scales=(), residual_dtype=None)},
    "Decision": {1: _with_defaults(precision="highest"), 2: _with_defaults(reproducible=False, cut_from=None)},
    "Graph": {1: _with_updates},
    "Graph builder": {1: lambda state: {"split_from": {}, **state}},
    "Graph node": {1: _with_defaults(precision=None)},
    "Layout": {0: _with_defaults(within=None)},
    "describe_target CPU": {1: _with_defaults(total_l3_bytes_per_cycle=512, total_memory_bytes_per_cycle=64)},
    "describe_target GPU": {0: _gpu_fields},
}

_OPERATIONS = ("Concat", "Pad", "Permute", "Reshape", "Slice", "Widen")

# For each module that version 0 names and that has gone, the kind that each of its names stood for.
OLD_NAMES: dict[str, dict[str, str]] = {
    "codegen.cpu.target": {"CpuTarget": "describe_target CPU"},
    "codegen.cuda.target": {"GpuTarget": "describe_target GPU"},
    "codegen.sizes": {"SizeRange": "Size range", "_unpickled": "Size"},
    "codegen.target": {"Target": "describe_target CPU"},
    "descriptor": {"ConvDescriptor": "ConvDescriptor"},
    "network.builder": {"Builder": "Graph builder"},
    "network.graph": {"Graph": "Graph", "Port": "Graph port", "Value": "Value"},
    "network.nodes": {name: f"Graph {name.lower()}" for name in ("Node", "Variable", *_OPERATIONS)},
    "network.renaming": {"Renamed": "Graph renamed"},
    "onnx.ports": {"NodeArg": "onnx.Session port"},
    "plan": {"Plan": "Plan"},
    "planning.decide": {"Candidate": "Candidate", "_unpickled": "Decision"},
    "tensor": {"Tensor": "Tensor", "new_tensor": "Tensor"},
    "torch.subclasses": {"blank_module": "torch.convert subclass"},
}

# Where such a name was a function, the state that its arguments stand for.
OLD_CALLS: dict[str, Callable[..., State]] = {
    "codegen.sizes._unpickled": lambda version, formula: {"formula": formula},
    "planning.decide._unpickled": lambda desc, name, options: {"descriptor": desc, "pass_name": name, **options},
    "tensor.new_tensor": lambda shape, element, layout, gpu, on_host, _: {**on_host._state(), "device": gpu.name},
    "torch.subclasses.blank_module": lambda subclass: {"subclass": subclass},
}
