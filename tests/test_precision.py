"""Every interface that takes `precision` passes it on, and none lowers it by itself."""

import numpy as np
import pytest
import torch
from onnx_models import Model, compiled_run

import convplan
import convplan.torch
from convplan import ConvDescriptor, DescriptorError, workbench
from convplan.cli import main
from convplan.codegen.targets.atoms import word_atom
from convplan.codegen.targets.cpu import host_target
from convplan.onnx import Session

pytestmark = pytest.mark.skipif(not word_atom(host_target()), reason="this processor has no dot product of int16")
RANDOM = np.random.default_rng(0)
X, W = RANDOM.standard_normal((4, 256, 28, 28), "f"), RANDOM.standard_normal((512, 256, 1, 1), "f")
DESC = ConvDescriptor(X.shape, W.shape)
EXACT = np.einsum("nchw,kc->nkhw", X.astype("d"), W[:, :, 0, 0].astype("d"), optimize=True)


def one_shot(**options):
    return convplan.conv(X, W, **options)


def network(**options):
    graph = convplan.Graph()
    graph.output("y", graph.add(DESC, input=graph.input("x", X.shape), filter=W))
    net = convplan.create_network(graph, **options)
    y = net.tensor("y")
    net.bind(x=net.tensor("x", X), y=y)
    net.execute("fwd")
    return y.numpy()


def session(**options):
    m = Model(x=X.shape)
    return compiled_run(Session(m.proto(m.Conv("x", W)), **options), {"x": X})[0]


def module():
    conv = torch.nn.Conv2d(256, 512, 1, bias=False).requires_grad_(False)
    conv.weight.copy_(torch.tensor(W))
    return torch.nn.Sequential(conv)


def converted(**options):
    return convplan.torch.convert(module(), **options)(torch.tensor(X)).numpy()


def compiled(**options):
    torch.compiler.reset()
    return torch.compile(module(), backend="convplan", options=options)(torch.tensor(X)).numpy()


each_interface = pytest.mark.parametrize("interface", [one_shot, network, session, converted, compiled])


def error(found):
    return np.linalg.norm(found - EXACT) / np.linalg.norm(EXACT)


@each_interface
def test_only_a_lower_precision_rounds_the_operands(interface):
    assert 1e-5 < error(interface(precision="high")) < 1e-3
    assert error(interface(precision="medium")) < 5e-3
    assert error(interface()) < 1e-6


@each_interface
def test_an_unknown_precision_is_named(interface):
    with pytest.raises((DescriptorError, torch._dynamo.exc.BackendCompilerFailed), match=r"precision.*highest"):
        interface(precision="low")


def test_explain_names_the_precision():
    assert "16-bit integers" in convplan.explain(DESC, precision="high")
    assert "16-bit integers" not in convplan.explain(DESC)


def test_plans_of_either_precision_can_be_timed_together():
    plans = [{"solver": "gather"}, {"solver": "word_gather"}]
    trials = workbench.measure(DESC, plans, "fwd", precision="high")
    assert [trial.error for trial in trials] == [None, None]


def test_bench_checks_against_the_precision(capsys):
    assert not main(["bench", "mb4ic256ih28oc512kh1", "--precision", "high", "--inference"])
    printed = capsys.readouterr().out
    assert "word_gather" in printed and "WRONG" not in printed


def test_training_converges_as_in_float32():
    def losses(precision):
        torch.manual_seed(0)
        layers = [torch.nn.Conv2d(128, 128, 3, padding=1), torch.nn.GELU(), torch.nn.Conv2d(128, 128, 1)]
        model = convplan.torch.convert(torch.nn.Sequential(*layers), precision=precision)
        x, optimiser = torch.randn(4, 128, 16, 16), torch.optim.Adam(model.parameters(), 3e-3)
        for _ in range(40):
            optimiser.zero_grad()
            loss = torch.nn.functional.mse_loss(model(x), x.roll(1, -1).tanh())
            loss.backward()
            optimiser.step()
            yield loss.item()

    high, full = list(losses("high")), list(losses("highest"))
    assert high != full and high[-1] < high[0] / 4
    np.testing.assert_allclose(high, full, rtol=1e-2)
