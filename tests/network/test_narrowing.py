"""`precision="medium"` stores in bfloat16 only what is about to be rounded to it anyway."""

import pytest
from graphs import conv, each

import convplan
from convplan import ConvDescriptor, Graph, NormDescriptor
from convplan.codegen.targets.cpu import typical_cpu
from convplan.network.scheduling.schedule import schedule


def written_types(graph, isa="avx512", precision="medium"):
    nodes = schedule(graph, typical_cpu(isa), 2, "auto", precision).forward_nodes
    return [node.output.element.name for node in nodes]


def two_residual_blocks(**keywords):
    graph = Graph()
    x = graph.input("x", (1, 32, 8, 8), **keywords)
    for _ in range(2):
        inner = each(graph, conv(graph, x, 16)[0], "relu")
        x = each(graph, conv(graph, inner, 32)[0], "add", x)
    graph.output("y", x)
    return graph


@pytest.mark.parametrize("isa", ["avx512", "amx", "neon"])
def test_a_residual_sum_stays_wide(isa):
    assert written_types(two_residual_blocks(), isa) == ["bfloat16", "float32", "bfloat16", "float32"]


def test_nothing_changes_without_the_precision_or_the_instructions_or_in_training():
    assert set(written_types(two_residual_blocks(), precision="high")) == {"float32"}
    assert set(written_types(two_residual_blocks(), isa="avx2")) == {"float32"}
    assert set(written_types(two_residual_blocks(gradient=True))) == {"float32"}


@pytest.mark.parametrize("is_read_elsewhere, wanted", [(False, "bfloat16"), (True, "float32")])
def test_concatenated_values_share_a_type(is_read_elsewhere, wanted):
    graph = Graph()
    x = graph.input("x", (1, 16, 8, 8))
    first, second = conv(graph, x, 16)[0], conv(graph, x, 32)[0]
    graph.output("y", conv(graph, graph.concat([first, second]), 16)[0])
    if is_read_elsewhere:
        graph.output("z", second)
    assert written_types(graph) == [wanted] * 3 + ["float32"]


def test_a_layer_with_a_precision_of_its_own_keeps_its_input():
    graph, desc = Graph(), ConvDescriptor((1, 16, 8, 8), (16, 16, 1, 1))
    x, w = graph.input("x", desc.input_shape), graph.input("w", desc.filter_shape)
    graph.output("y", graph.add(desc, input=graph.add(desc, input=x, filter=w), filter=w, precision="highest"))
    assert written_types(graph) == ["float32"] * 2


def test_a_norm_may_write_bfloat16_but_never_reads_it():
    graph = Graph()
    x, vector = graph.input("x", (1, 16, 8, 8)), graph.input("v", (16,))
    norm = graph.add(NormDescriptor(x.shape, kind="layer"), input=conv(graph, x, 16)[0], scale=vector, bias=vector)
    graph.output("y", conv(graph, norm, 16)[0])
    assert written_types(graph) == ["float32", "bfloat16", "float32"]


@pytest.mark.parametrize("isa, solver", [("amx", "amx"), ("neon", "bfloat16"), ("avx2", "word")])
@pytest.mark.parametrize("pass_name", ["fwd", "bwd", "upd"])
def test_each_target_takes_its_fastest_products(isa, solver, pass_name):
    desc = ConvDescriptor.parse("mb8ic256ih28oc256kh1")
    plan = convplan.make_plan(desc, passes=pass_name, target=isa, precision="medium")
    assert plan.knobs(pass_name)["solver"].startswith(solver)
