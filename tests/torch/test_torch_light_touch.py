"""What importing and using convplan does to PyTorch, and what a PyTorch without some private name costs."""

import pickle
import subprocess
import sys
import textwrap

import pytest
import torch
from manual import ROOT

import convplan.torch as ours
from convplan import UnsupportedError
from convplan.torch import private

START = """
import pickle, sys, warnings
import torch
from torch import nn

def tables():
    found = {}
    for module_name, module in list(sys.modules.items()):
        for name, value in list(vars(module).items()) if module_name.startswith(TABLES_IN) else ():
            if isinstance(value, dict) and not name.startswith("__"):
                found[f"{module_name}.{name}"] = dict(value)
    for name in dir(torch.ops.aten):
        for overload in getattr(torch.ops.aten, name).overloads() if "upsample" in name else ():
            found[f"{name}.{overload}"] = dict(getattr(getattr(torch.ops.aten, name), overload).py_kernels)
    return found

def changed(before):
    return {name for name, table in tables().items() if table != before.get(name, table)}

TABLES_IN = ("torch.ao.", "torch._decomp", "torch._subclasses.fake_impls", "torch._meta_registrations")
x = torch.randn(2, 4, 6, 6)
"""


def run(script, *arguments):
    done = subprocess.run([sys.executable, "-c", START + textwrap.dedent(script), *arguments], capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout.decode()


def test_importing_changes_no_table_and_a_loaded_module_adds_only_our_classes():
    run(
        """
        before, modules = tables(), set(sys.modules)
        with warnings.catch_warnings(action="error"):
            import convplan.torch
            convplan.torch.conv2d(x, torch.ones(4, 4, 1, 1))
            assert not changed(before), changed(before)
            new = ("torch.ao", "torch._dynamo", "torch._inductor", "convplan.torch.compile.translation")
            assert not [name for name in set(sys.modules) - modules if name.startswith(new)]
            module = pickle.loads(bytes.fromhex(sys.argv[1]))
        for name in changed(before):
            assert before[name].items() <= tables()[name].items()
            assert all("convplan" in str(key) for key in tables()[name].keys() - before[name].keys())
        fused = torch.ao.quantization.fuse_modules(nn.Sequential(module, nn.ReLU()), ["0", "1"])
        assert type(fused[0][0]) is convplan.torch.Conv2d
        """,
        pickle.dumps(ours.Conv2d(4, 4, 1)).hex(),
    )


def test_compiling_leaves_only_the_wrapper_of_one_rule():
    run(
        """
        model = nn.Sequential(nn.Conv2d(4, 4, 1), nn.Upsample(scale_factor=2))
        torch.compile(model, backend="aot_eager", dynamic=True)(x)
        before = tables()
        for has_gradients in (False, True):
            with torch.set_grad_enabled(has_gradients):
                torch.compile(model, backend="convplan", dynamic=True)(x)
        assert changed(before) == {"torch._subclasses.fake_impls.op_implementations_dict"}, changed(before)
        rules = torch._subclasses.fake_impls.op_implementations_dict.items()
        assert [str(key) for key, rule in rules if "convplan" in str(rule.__module__)] == ["aten.convolution.default"]
        """
    )


def test_a_missing_name_costs_only_its_feature():
    """PyTorch needs most of these names itself, so its compiler is loaded before they are deleted."""
    printed = run(
        """
        torch.compile(nn.ReLU(), backend="aot_eager")(x)
        from torch._subclasses import fake_impls
        select = torch._C._select_conv_backend
        del torch.ao.quantization.fuser_method_mappings._DEFAULT_OP_LIST_TO_FUSER_METHOD
        del torch._C._autograd._make_saved_tensor, torch._C._select_conv_backend, torch.nn.modules.conv._ConvNd
        del torch.ao.nn.quantized.modules.conv._ConvNd
        guards, rules = torch._C._dynamo.guards.TensorGuards, fake_impls.op_implementations_dict
        del torch._C._dynamo.guards.TensorGuards, fake_impls.op_implementations_dict
        warnings.showwarning = lambda message, *where: print("warning:", message)

        import convplan.torch
        import convplan.torch.compile.backend
        fake_impls.op_implementations_dict = rules
        plain = nn.Conv2d(4, 4, 1)
        module = convplan.torch.convert(pickle.loads(pickle.dumps(plain)))
        with torch.no_grad():
            for _ in range(2):
                torch.testing.assert_close(module(x), plain(x))
        module(x).sum().backward()

        def fails(call):
            try:
                call()
            except convplan.UnsupportedError as error:
                print("error:", error)

        fails(lambda: torch.ao.quantization.prepare(nn.Sequential(module)))
        fails(lambda: module(x.contiguous(memory_format=torch.channels_last)))
        torch._C._select_conv_backend, torch._C._dynamo.guards.TensorGuards = select, guards
        fast = torch.compile(plain, backend="convplan")
        with torch.no_grad():
            torch.testing.assert_close(fast(x), plain(x))
        fails(lambda: fast(x))
        """
    )
    for start, name in [
        ("warning: tracing a model once for all sizes", "op_implementations_dict"),
        ("warning: the fast path for a module's repeated calls", "TensorGuards"),
        ("error: quantising convplan's modules", "_DEFAULT_OP_LIST_TO_FUSER_METHOD"),
        ("error: a convolution on channels-last tensors", "_select_conv_backend"),
        ("error: training through the compile back end", "_make_saved_tensor"),
    ]:
        (line,) = [line for line in printed.splitlines() if line.startswith(start)]
        assert name in line and line.endswith(private.TESTED_VERSIONS)


def test_a_name_that_every_eager_call_needs_is_named(monkeypatch):
    monkeypatch.delattr(torch._C, "_are_functorch_transforms_active")
    with pytest.raises(UnsupportedError, match=r"eager mode needs _are_functorch_transforms_active.*2\.13"):
        ours.conv1d(torch.ones(1, 1, 1), torch.ones(1, 1, 1))


def test_the_manual_states_the_tested_versions():
    assert f"PyTorch {private.TESTED_VERSIONS}" in (ROOT / "docs/pytorch.md").read_text("utf-8")
