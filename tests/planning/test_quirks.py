"""What a processor's name adds to its target, and what plans do about it."""

import dataclasses

import llvmlite.binding as llvm
import pytest
from harness import check_exact

import convplan
from convplan import ConvDescriptor
from convplan.codegen.targets import system
from convplan.codegen.targets.cpu import host_target

LARGE = ConvDescriptor.parse("mb16ic512ih56oc256kh1")


def named(monkeypatch, name, target):
    monkeypatch.setattr(llvm, "get_host_cpu_name", lambda: name)
    return dataclasses.replace(target, **system.quirks())


def forward_knobs(target):
    return convplan.make_plan(LARGE, passes="fwd", target=target, threads=2).knobs("fwd")


def panel_bytes(knobs):
    return knobs["chunk"] * 16 * knobs["tile_width"] * 64


def test_an_unknown_name_changes_nothing(monkeypatch):
    plain = convplan.describe_target("avx512")
    assert named(monkeypatch, "generic", plain) == plain


@pytest.mark.parametrize("name", ["skylake-avx512", "cascadelake"])
def test_skylake_keeps_its_panel_in_l1_and_streams_nothing(monkeypatch, name):
    plain = convplan.describe_target("avx512", l1=32 << 10, l2=1 << 20, l3=32 << 20)
    usual, special = forward_knobs(plain), forward_knobs(named(monkeypatch, name, plain))
    assert usual["bypass_cache"] and not special["bypass_cache"]
    assert panel_bytes(special) <= plain.l1 / 2 < panel_bytes(usual)


def test_skylake_skips_zeros_only_in_sparser_data(monkeypatch):
    plain = convplan.describe_target("avx512")
    skylake, desc = named(monkeypatch, "skylake-avx512", plain), ConvDescriptor.parse("mb16ic256ih56oc64kh1")

    def skips(target, density):
        plan = convplan.make_plan(desc, passes="fwd", target=target, threads=2, input_density=density)
        return plan.knobs("fwd")["solver"] == "sparse_gather"

    assert skips(plain, 0.4) and not skips(skylake, 0.4) and skips(skylake, 0.1)


@pytest.mark.parametrize("name", ["skylake-avx512", "znver4"])
@pytest.mark.parametrize("pass_name", ["fwd", "bwd", "upd"])
def test_plans_for_any_name_are_right_here(monkeypatch, name, pass_name):
    desc = ConvDescriptor.parse("mb2ic200ih14oc136kh1", bias=True)
    target = named(monkeypatch, name, host_target())
    check_exact(desc, pass_name, plan=convplan.make_plan(desc, passes=pass_name, target=target, threads=2), threads=2)
