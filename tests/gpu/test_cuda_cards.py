"""Cards of every compute capability, also those that are newer than NVRTC."""

import re
from types import SimpleNamespace

import pytest
from gpu_harness import check_exact
from harness import pass_planner

import convplan
from convplan import ConvDescriptor, UnsupportedError
from convplan.codegen.cuda import nvrtc
from convplan.codegen.cuda.emit import emit_program
from convplan.codegen.cuda.gpu import open_gpu
from convplan.codegen.targets.gpu import typical_gpu

DESC = ConvDescriptor((1, 16, 8), (16, 16, 1), dtype="bfloat16", scaled=True, bias=True)


def source_for(isa):
    planner = pass_planner(DESC, "fwd", typical_gpu(isa), 1, "auto", False)
    return emit_program(planner.lower(planner.best()), planner.target, 1, aligned=True)


def know_only(monkeypatch, capabilities):
    older = SimpleNamespace(**vars(nvrtc._library()) | {"getSupportedArchs": lambda: capabilities})
    monkeypatch.setattr(nvrtc, "_library", lambda: older)


@pytest.mark.parametrize("capability", [87, 100, 103, 110, 120, 121])
def test_nvrtc_compiles_for_the_card(capability):
    source = source_for(f"sm_{capability}")
    compiled = nvrtc.compile_source(source.text, source.isa)
    is_known = capability in nvrtc._library().getSupportedArchs()  # CUDA 12 lacks some
    assert compiled.cubin.startswith(b"\x7fELF") == (f".target sm_{capability}" in compiled.ptx) == is_known
    assert "mma.sync" in compiled.ptx


@pytest.mark.parametrize(("isa", "virtual"), [("sm_87", 86), ("sm_130", 90)])
def test_a_card_that_nvrtc_does_not_know_gets_ptx(monkeypatch, isa, virtual):
    know_only(monkeypatch, (75, 80, 86, 89, 90))
    code = nvrtc.cubin(source_for(isa).text, isa)
    assert f".target sm_{virtual}\n".encode() in code and code.index(b"\0") == len(code) - 1
    # The driver is given no options, and may fuse a multiplication that does not name its rounding.
    assert b"mul.rn.f32" in code and not re.search(rb"\b(mul|add|sub)(\.ftz)?\.f(32|64)", code)


@pytest.mark.parametrize(("isa", "known"), [("sm_90a", (80, 86)), ("sm_80", (70, 75))])
def test_ptx_does_not_stand_in_for_instructions_that_it_lacks(monkeypatch, isa, known):
    know_only(monkeypatch, known)
    with pytest.raises(UnsupportedError, match=f"does not know {isa}; run pip install"):
        nvrtc.cubin("", isa)


def test_the_driver_compiles_ptx(card, monkeypatch):
    know_only(monkeypatch, (80,))
    check_exact(DESC, "fwd")


@pytest.mark.parametrize("capability", [87, 88, 100, 103, 110, 120, 121, 130])
def test_any_card_gets_plans_that_fit_it(machine, capability):
    machine.card["major"], machine.card["minor"] = divmod(capability, 10)
    assert open_gpu().target.isa == f"sm_{capability}"
    check_exact(DESC, "fwd", reproducible=True, isa=f"sm_{capability}")


@pytest.mark.parametrize(("isa", "shared_memory"), [("sm_100", 227 << 10), ("sm_120", 99 << 10)])
def test_blackwell_can_be_described(isa, shared_memory):
    target = convplan.describe_target(isa)
    assert (target.isa, target.shared_memory) == (isa, shared_memory)
    assert convplan.make_plan(DESC, target=target).knobs("fwd")["atom"] == "mma bfloat16"
