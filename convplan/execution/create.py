"""`create_layer`: plans a descriptor, compiles the plan and returns a `Layer`."""

from __future__ import annotations

from collections.abc import Collection

from convplan.execution.compiled_layer import compile_layer
from convplan.execution.layer import Layer
from convplan.planning.decisions import Heuristic
from convplan.planning.plan import Plan
from convplan.problem.descriptor import Descriptor


def create_layer(
    desc: Descriptor,
    *,
    passes: str | Collection[str] | None = None,
    device: str = "cpu",
    threads: int | None = None,
    isa: str | None = None,
    algorithm: str = "auto",
    constant_filter: bool = False,
    flush_subnormals: bool = False,
    plan: Plan | str | None = None,
    heuristic: Heuristic | None = None,
    input_density: float | None = None,
    precision: str = "highest",
    reproducible: bool = False,
) -> Layer:
    """Plan the passes of `desc` and compile them."""
    compiled = compile_layer(
        desc,
        passes=passes,
        device=device,
        threads=threads,
        isa=isa,
        algorithm=algorithm,
        constant_filter=constant_filter,
        flush_subnormals=flush_subnormals,
        plan=plan,
        heuristic=heuristic,
        input_density=input_density,
        precision=precision,
        reproducible=reproducible,
    )
    return Layer(compiled)
