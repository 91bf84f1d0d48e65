import copy
import io
import multiprocessing
import pickle
import subprocess
import sys
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode
from torch_fixtures import fresh_torch  # noqa: F401

import convplan
import convplan.torch as ours
from convplan.codegen.runtime import pool
from convplan.execution.compiled_pass import CompiledPass


class Operators(TorchDispatchMode):
    """Records the names of the convolution operators that run."""

    def __enter__(self):
        self.names = set()
        super().__enter__()
        return self.names

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.names |= {str(operator)} if "conv" in str(operator) else set()
        return operator(*args, **kwargs or {})


def with_gradients(module, x, *arguments):
    x = x.detach().requires_grad_()
    y = module(x, *arguments)
    return y, *torch.autograd.grad(y.sin().sum(), [x, *module.parameters()])


LAYERS = [
    ("Conv1d", (2, 4, 11), {"kernel_size": 4, "padding": "same", "dilation": 3, "groups": 2}),
    ("Conv1d", (4, 11), {"kernel_size": 3, "padding": 2, "padding_mode": "circular", "stride": 2}),
    ("Conv2d", (2, 4, 7, 6), {"kernel_size": (3, 2), "padding": "same", "padding_mode": "reflect"}),
    ("Conv2d", (2, 4, 7, 6), {"kernel_size": 1, "stride": (2, 1), "padding": "valid", "bias": False}),
    ("Conv3d", (1, 4, 3, 4, 5), {"kernel_size": 2, "padding": (1, 0, 2), "padding_mode": "replicate"}),
    ("ConvTranspose1d", (4, 5), {"kernel_size": 3, "stride": 3, "padding": 1, "output_padding": 2}),
    ("ConvTranspose2d", (2, 4, 3, 4), {"kernel_size": 3, "stride": 2, "dilation": (1, 2), "groups": 2}),
    ("ConvTranspose3d", (1, 4, 2, 3, 2), {"kernel_size": 2, "stride": 2, "bias": False}),
]


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(("name", "shape", "keywords"), LAYERS, ids=str)
def test_modules_match_pytorchs(name, shape, keywords):
    theirs, module, x = getattr(nn, name)(4, 6, **keywords), getattr(ours, name)(4, 6, **keywords), torch.randn(shape)
    module.load_state_dict(theirs.state_dict())
    with Operators() as names:
        found = with_gradients(module, x)
    assert names == {f"convplan.{each}.default" for each in ("conv", "conv_grad_input", "conv_grad_weight")}
    assert_close(found, with_gradients(theirs, x), rtol=1e-4, atol=1e-4)
    assert found[0].is_contiguous()


@pytest.mark.parametrize(("input_last", "weight_last"), [(True, True), (True, False), (False, True)])
def test_memory_formats_follow_pytorchs(input_last, weight_last):
    theirs, x = nn.Conv2d(4, 6, 3), torch.randn(2, 4, 5, 5)
    theirs.to(memory_format=torch.channels_last if weight_last else torch.contiguous_format)
    x = x.to(memory_format=torch.channels_last) if input_last else x
    found, wanted = with_gradients(ours.convert(copy.deepcopy(theirs)), x), with_gradients(theirs, x)
    assert_close(found, wanted, check_stride=True)


def test_channels_last_tensors_are_used_in_place(monkeypatch):
    module, x = ours.Conv2d(4, 6, 3), torch.randn(2, 4, 5, 5).to(memory_format=torch.channels_last)
    module.to(memory_format=torch.channels_last)(x)
    seen, execute = {}, CompiledPass.run_at
    monkeypatch.setattr(CompiledPass, "run_at", lambda *a: (seen.update(a[1]), execute(*a)))
    y = module(x)
    assert [seen[role] for role in ("input", "filter", "output")] == [t.data_ptr() for t in (x, module.weight, y)]


def test_functions_and_output_size():
    x, w, b = torch.randn(2, 4, 5), torch.randn(4, 2, 3), torch.randn(4)
    assert_close(ours.conv1d(x, w, b, [2], 1, groups=2), F.conv1d(x, w, b, [2], 1, groups=2))
    assert_close(ours.conv_transpose1d(x, w, b, 2, 1, 1, 2, 3), F.conv_transpose1d(x, w, b, 2, 1, 1, 2, 3))
    theirs = nn.ConvTranspose1d(4, 2, 3, stride=3)
    assert_close(ours.convert(copy.deepcopy(theirs))(x, output_size=[17]), theirs(x, output_size=[17]))


GEOMETRIES = [
    ([2, 1], [1, 0, 1, 2], [1, 2], 2, False, [0, 0], "zeros"),
    ([1, 1], [1, 1, 0, 1], [1, 1], 2, False, [0, 0], "reflect"),
    ([2, 1], [1, 1, 0, 0], [1, 1], 2, True, [1, 0], "zeros"),
]


def operands(geometry):
    x = torch.randn(2, 4, 4, 3, dtype=torch.float64).to(memory_format=torch.channels_last)
    return [each.requires_grad_() for each in (x, torch.randn(4, 2, 2, 2).double(), torch.randn(4).double())]


@pytest.mark.parametrize("geometry", GEOMETRIES, ids=str)
def test_first_and_second_derivatives(geometry):
    def function(*tensors):
        return torch.ops.convplan.conv(*tensors, *geometry)

    assert torch.autograd.gradcheck(function, operands(geometry))
    assert torch.autograd.gradgradcheck(function, operands(geometry))


@pytest.mark.parametrize("geometry", GEOMETRIES[::2], ids=str)
def test_opcheck(geometry):
    x, w, bias = operands(geometry)
    dy = torch.ops.convplan.conv(x, w, bias, *geometry).detach().requires_grad_()
    for name, arguments in {
        "conv": (x, w, bias),
        "conv_grad_input": (dy, w, x.shape, True),
        "conv_grad_weight": (x, dy, w.shape, False),
    }.items():
        results = torch.library.opcheck(getattr(torch.ops.convplan, name), (*arguments, *geometry))
        assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(dtype):
    theirs, x = nn.Conv1d(4, 6, 3), torch.randn(2, 4, 9)
    with torch.autocast("cpu", dtype):
        found, wanted = with_gradients(ours.convert(copy.deepcopy(theirs)), x), with_gradients(theirs, x)
    assert [each.dtype for each in found] == [dtype, *[torch.float32] * 3]
    assert_close(found, wanted, rtol=0.03, atol=0.06)


def test_operations_are_counted_as_pytorchs():
    model, counts = nn.Sequential(nn.Conv1d(2, 4, 3, stride=2), nn.ConvTranspose1d(4, 3, 2, stride=2)), []
    for _ in range(2):
        with FlopCounterMode(display=False) as counter:
            model(torch.ones(2, 2, 9, requires_grad=True)).sum().backward()
        counts.append(counter.get_total_flops())
        ours.convert(model)
    assert counts[0] == counts[1] > 0


def test_changed_weights_are_always_noticed():
    module, x = ours.Conv1d(2, 2, 3).eval(), torch.randn(1, 2, 8)
    for change in (
        lambda: module.weight.mul_(2),
        lambda: module.weight.data[1, 1, 1].fill_(5),
        lambda: module.bias.numpy().fill(3),
        lambda: setattr(module.weight, "data", torch.randn(2, 2, 3)),
        lambda: module.load_state_dict(nn.Conv1d(2, 2, 3).state_dict()),
    ):
        with torch.no_grad():
            module(x)
            change()
            assert_close(module(x), F.conv1d(x, module.weight, module.bias))


def test_copies_and_pickles():
    module, x, file = ours.Conv1d(2, 2, 3), torch.randn(1, 2, 8), io.BytesIO()
    wanted = module(x)
    torch.save(module, file)
    saved = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for twin in (copy.deepcopy(module), pickle.loads(pickle.dumps(module)), saved):
        assert type(twin) is ours.Conv1d and torch.equal(twin(x), wanted)
    assert repr(module) == f"convplan.{nn.Conv1d(2, 2, 3)}"


@pytest.mark.parametrize(
    ("x_shape", "w_shape", "padding"),
    [((0, 4, 7, 6), (6, 4, 3, 3), 0), ((3, 0, 6, 6), (8, 0, 3, 3), 0), ((0, 3, 0, 4), (4, 3, 3, 3), 2)],
)
def test_empty_tensors(x_shape, w_shape, padding):
    x, w = torch.randn(x_shape, requires_grad=True), torch.randn(w_shape, requires_grad=True)
    found, wanted = ours.conv2d(x, w, padding=padding), F.conv2d(x, w, padding=padding)
    assert_close(found, wanted, check_stride=True)
    assert_close(torch.autograd.grad(found.sum(), [x, w]), torch.autograd.grad(wanted.sum(), [x, w]))


@pytest.mark.parametrize(
    ("mode", "edits"),
    [
        ("replicate", {"_reversed_padding_repeated_twice": (2, 0, 3, 0)}),
        ("replicate", {"_reversed_padding_repeated_twice": [2, -1, 0, 1]}),
        ("reflect", {"padding": (2, 2), "dilation": (2, 2)}),
        ("zeros", {"padding_mode": "constant", "_reversed_padding_repeated_twice": (2, 0)}),
        ("zeros", {"padding_mode": "circular", "padding": 3}),
        ("circular", {"padding_mode": "zeros", "padding": "same"}),
        ("zeros", {"stride": 2, "padding": [0, 2], "kernel_size": 5, "out_channels": 1}),
    ],
    ids=str,
)
def test_attributes_that_were_edited(mode, edits):
    theirs, x = nn.Conv2d(6, 4, 3, padding=1, padding_mode=mode), torch.randn(1, 6, 9, 8)
    module = ours.convert(copy.deepcopy(theirs))
    vars(theirs).update(edits)
    vars(module).update(edits)
    with Operators() as names:
        found = with_gradients(module, x)
    assert_close(found, with_gradients(theirs, x), rtol=1e-4, atol=1e-4, check_stride=True)
    assert all(name.startswith("convplan") for name in names)


def test_a_large_volume_has_pytorchs_format_on_either_side_of_its_choice_of_kernel():
    theirs = nn.Conv3d(3, 4, (3, 1, 1))
    for height in (8, 900):
        x = torch.randn(1, 8, height, 2, 3).permute(0, 4, 1, 2, 3)
        assert_close(ours.convert(copy.deepcopy(theirs))(x), theirs(x), check_stride=True)


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_graph_holds_pytorchs_operators(strict):
    model, x = ours.convert(nn.Sequential(nn.Conv1d(2, 2, 3), nn.ConvTranspose1d(2, 2, 3))), torch.randn(1, 2, 8)
    exported = torch.export.export(model, (x,), strict=strict)
    targets = [str(node.target) for node in exported.graph.nodes if node.op == "call_function"]
    assert targets == ["aten.conv1d.default", "aten.conv_transpose1d.default"]
    assert_close(exported.module()(x), model(x))


def test_modules_can_skip_their_initialisation():
    assert nn.utils.skip_init(ours.ConvTranspose1d, 2, 3, 1, algorithm="direct").algorithm == "direct"


def test_pytorch_keeps_the_calls_that_are_not_ours():
    module, x = ours.Conv1d(2, 3, 3), torch.randn(4, 2, 8)
    wanted = module(x)
    assert_close(torch.vmap(module)(x), wanted)
    with torch.autograd.forward_ad.dual_level():
        dual = module(torch.autograd.forward_ad.make_dual(x, x))
        assert_close(torch.autograd.forward_ad.unpack_dual(dual).tangent, wanted - module.bias[:, None])
    assert_close(torch.fx.symbolic_trace(module)(x), wanted)
    with pytest.raises(convplan.UnsupportedError, match="TorchScript"), warnings.catch_warnings(action="ignore"):
        torch.jit.script(nn.Sequential(module))
    assert module.to("meta")(x.to("meta")).shape == wanted.shape


X, W = torch.ones(1, 4, 5, 5), torch.ones(2, 4, 3, 3)


@pytest.mark.parametrize(
    ("name", "arguments", "keywords", "words"),
    [
        ("conv2d", (X[0, 0], W), {}, r"3D \(unbatched\) or 4D \(batched\)"),
        ("conv2d", (X[:, :3], W), {}, "expected input to have 4 channels, but got 3"),
        ("conv2d", (X, W.double()), {}, "weight type .torch.float64"),
        ("conv2d", (X, W, torch.ones(2).double()), {}, "bias type"),
        ("conv2d", (X, W, torch.ones(3)), {}, r"expected bias of size \[2\]"),
        ("conv2d", (X, W), {"dilation": 3}, "kernel size can't be greater"),
        ("conv2d", (X, W), {"stride": 0}, "stride must be at least 1"),
        ("conv2d", (X, W), {"stride": (1, 1, 1)}, "single integer or a list of 2"),
        ("conv2d", (X, W), {"padding": -1}, "padding must be at least 0"),
        ("conv2d", (X, W), {"padding": "full"}, "invalid padding string"),
        ("conv2d", (X, W), {"padding": "same", "stride": 2}, "strided"),
        ("conv2d", (X, W), {"groups": 0}, "groups=0"),
        ("conv_transpose2d", (X[:, :2], W), {"output_padding": 1}, "smaller than either stride or dilation"),
        ("conv_transpose2d", (X[:, :2], W), {"padding": 4}, "too small"),
    ],
)
def test_pytorchs_mistakes_are_ours_too(name, arguments, keywords, words):
    with pytest.raises(RuntimeError):
        getattr(F, name)(*arguments, **keywords)
    with pytest.raises(RuntimeError, match=words) as caught:
        getattr(ours, name)(*arguments, **keywords)
    assert isinstance(caught.value, convplan.ConvPlanError)


@pytest.mark.parametrize("extra", ["torch", "onnx"])
def test_a_missing_extra_says_what_to_install(extra):
    code = f"import sys; sys.modules[{extra!r}] = None; import convplan.{extra}"
    assert (
        f"pip install 'convplan[{extra}]'"
        in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    )


def large_enough_for_two():
    ones = np.ones((64, 64, 12, 12), "float32")  # PyTorch's own operators would hang in a forked child
    assert (ours.conv2d(torch.from_numpy(ones), torch.from_numpy(ones[..., :1, :1].copy())).numpy() == 64).all()


def test_kernels_run_on_pytorchs_threads(monkeypatch):
    torch.set_num_threads(2)
    large_enough_for_two()
    teams, run = [], pool._POOL.run_openmp
    monkeypatch.setattr(pool._POOL, "run_openmp", lambda *arguments: teams.append(run(*arguments)))
    large_enough_for_two()
    assert len(teams) == 1 and pool.GUEST.openmp is None


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_does_not_wait_for_its_parents_threads():
    torch.set_num_threads(2)
    large_enough_for_two()
    child = multiprocessing.get_context("fork").Process(target=large_enough_for_two, daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0
