"""Runs layers on poisoned memory and compares them with the reference."""

import ctypes
import mmap
import sys

import numpy as np
from laying_out import contents, filled, laid_out
from reference import WRITES, expected

import convplan
from convplan.codegen.targets.cpu import host_target
from convplan.planning.planner import PassPlanner
from convplan.problem.companions.base import CompanionPass
from convplan.problem.conv_roles import roles
from convplan.problem.kinds import operation_of
from convplan.problem.operation import PlanOptions
from convplan.solvers.registry import SOLVERS


def fenced(size, at_end):
    """`size` bytes with an inaccessible page right after them, or right before."""
    pages = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, pages + 2 * mmap.PAGESIZE), np.uint8)
    for fence in (0, pages + mmap.PAGESIZE):
        page = ctypes.c_void_p(memory.ctypes.data + fence), ctypes.c_size_t(mmap.PAGESIZE)
        if sys.platform == "win32":
            assert ctypes.windll.kernel32.VirtualProtect(*page, 1, ctypes.byref(ctypes.c_uint32()))  # PAGE_NOACCESS
        else:
            assert ctypes.CDLL(None).mprotect(*page, 0) == 0
    start = mmap.PAGESIZE + (pages - size) * at_end
    return memory[start : start + size]


def small_integers(desc, pass_name, seed=0):
    """Contents for every role of a pass, on which sums are exact. What the pass must overwrite is poisoned."""
    rng, data, found = np.random.default_rng(seed), {}, roles(desc, host_target())
    for name, role in found.items():
        if pass_name not in role.read_by + role.written_by:
            continue
        dtype = role.element.dtype
        element = found[name.removesuffix("_zero_point")].element  # whose range it must lie in
        if name == "scale":
            values = 2.0 ** rng.integers(-6, 0, role.shape)
        elif name.endswith("_scale"):
            values = 2.0 ** rng.integers(-2, 3, role.shape)
        elif role.written_by and (pass_name not in desc.accumulate or "stats" in name):
            values = np.full(role.shape, np.nan if role.element.is_float else 77)
        elif element.size == 1 and not element.is_float and "int" in desc.output_dtype:
            values = rng.integers(np.iinfo(element.dtype).min, np.iinfo(element.dtype).max + 1, role.shape)
        else:
            values = rng.integers(-3 * element.signed, 4, role.shape)
        data[name] = values.astype(dtype)
    return data


def run(layer, pass_name, data, at_end=True):
    """The logical contents of all roles after a pass. Each lies against a fence, and its gaps must stay zero."""
    tensors = {}
    for role, values in data.items():
        physical = filled(layer.tensor(role), values).data
        memory = fenced(physical.nbytes, at_end).view(physical.dtype).reshape(physical.shape)
        memory[...] = physical
        tensors[role] = layer.wrap(role, memory)
    scratch = fenced(layer.scratch_size(), at_end)
    scratch[:] = 255  # NaN in every floating type
    layer.bind(**tensors, scratch=scratch)
    layer.execute(pass_name)
    return logical(tensors, f"{layer}, {layer.plan}")


def logical(tensors, context):
    """The contents of tensors whose gaps must be zero."""
    results = {role: contents(tensor) for role, tensor in tensors.items()}
    for role, tensor in tensors.items():
        clean = laid_out(results[role], tensor.layout).data
        assert clean.tobytes() == tensor.data.tobytes(), f"{role} has dirty halos or unused lanes: {context}"
    return results


def check_exact(desc, pass_name, seed=0, **options):
    data = small_integers(desc, pass_name, seed)
    with convplan.create_layer(desc, passes=pass_name, **options) as layer:
        assert_exact(desc, pass_name, data, run(layer, pass_name, data, at_end=seed % 2 == 0), layer.plan)


def assert_exact(desc, pass_name, data, got, plan):
    for role, want in (data | expected(desc, pass_name, data)).items():
        if role != "value":
            context = f"{role} after {pass_name} of {desc} with {plan}"
            np.testing.assert_array_equal(got[role].astype("d"), want.astype("d"), err_msg=context)


def relative_error(desc, pass_name, data=None, **options):
    """The L2 error of a pass on normally distributed data, or on `data`."""
    rng = np.random.default_rng(0)
    drawn = {role: rng.standard_normal(v.shape).astype(v.dtype) for role, v in small_integers(desc, pass_name).items()}
    data = drawn | (data or {})
    with convplan.create_layer(desc, passes=pass_name, **options) as layer:
        got = run(layer, pass_name, data)[WRITES[pass_name]].astype("d")
    want = expected(desc, pass_name, data)["value"]
    return np.linalg.norm(got - want) / max(np.linalg.norm(want), 1)


def pass_planner(desc, pass_name, target, *options):
    """`options` are the threads, the algorithm, whether the filter is constant and the input's density."""
    return PassPlanner(operation_of(desc), pass_name, PlanOptions(target, *options))


def solvers_on(target):
    """Those of convolutions."""
    return [solver for solver in SOLVERS if solver.runs_on(target) and solver.problem_type is not CompanionPass]


def offers(planner, solver):
    """The proposals of the solvers whose names begin with `solver`."""
    return [choice for choice in planner.choices() if choice.solver.name.startswith(solver)]


def some_plan(desc, pass_name, rng, threads=2, algorithm="direct", isa=None, solver=""):
    """A valid plan that the heuristics would hardly choose: any candidate, with some knobs moved at random."""
    planner = pass_planner(desc, pass_name, host_target(isa), threads, algorithm, False)
    return convplan.Plan({pass_name: some_knobs(planner, rng, solver)})


def some_knobs(planner, rng, solver=""):
    """`solver` is how the solver's name must begin."""
    choices = offers(planner, solver)
    assert choices, f"no {solver} solver takes {planner.pass_name} of {planner.operation.descriptor}"
    knobs = choices[rng.integers(len(choices))].as_mapping() | {"threads": planner.threads}
    words = ["in place", "per item", "shared", "narrow", "wide", "groups"]
    for name in rng.choice([name for name in knobs if name != "solver"], rng.choice([0, 3, 10, 10])):
        old = knobs[name]
        if isinstance(old, tuple):
            new = tuple(int(rng.integers(1, size + 2)) for size in old)
        elif isinstance(old, bool):
            new = not old
        elif isinstance(old, str):
            new = str(rng.choice(words))
        else:
            new = int(rng.choice([0, 1, 2, 3, 4, 16]))
        try:
            planner.checked(knobs | {str(name): new})
        except convplan.DescriptorError:
            continue
        knobs[name] = new
    return knobs
