"""Where training through the back end meets autograd's edges, it gives eager PyTorch's gradients, None included."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from poisoning import poisoned_arena  # noqa: F401
from random_models import KINKS, Reversal, with_infinite_slope
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch_fixtures import fresh_torch  # noqa: F401

from convplan.torch import explain

pytestmark = pytest.mark.usefixtures("poisoned_arena")


class Model(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.norm = function, nn.BatchNorm2d(4)
        self.a, self.b, self.c = (nn.Conv2d(4, 4, 3, padding=1) for _ in range(3))
        nn.init.zeros_(self.a.bias)  # so that a black border stays on the kinks at zero

    def forward(self, x):
        return self.function(self, x)


def letterboxed():
    return F.pad(torch.randn(2, 4, 3, 6), (0, 0, 0, 3))


def from_first(run, model, x):
    run(x)[0].sin().sum().backward()


def assert_as_eager(function, use=from_first, dtype=torch.float32, **keywords):
    """Returns the explanation. `use` may return more to compare."""
    found = []
    for is_compiled in (False, True):
        torch.manual_seed(0)
        model, x = Model(function).to(dtype), letterboxed().to(dtype).requires_grad_()
        run = torch.compile(model, backend="convplan", fullgraph=True, **keywords) if is_compiled else model
        more = use(run, model, x)
        found.append([more, x.grad, *(each.grad for each in model.parameters()), *model.buffers()])
    assert_close(*found, rtol=1e-4, atol=1e-4)
    return explain(run, x)


def heads(m, x):
    trunk = m.norm(m.a(x)).relu()
    return m.b(trunk), m.c(trunk)


def test_every_kink():
    functions = [*KINKS, F.hardsigmoid, lambda x: F.max_pool2d(x, 3, 1, 1)]
    w = torch.ones(1, 1, 1, 1, requires_grad=True)

    def all_of_them(x):
        return torch.cat([function(F.conv2d(x, w)) for function in functions], 1)

    whole = torch.arange(-7.0, 8)
    x = torch.stack([whole, whole, whole.nextafter(whole * 0)])[None, None].requires_grad_()
    seed = torch.randn(1, len(functions), *x.shape[2:])
    runs = torch.compile(all_of_them, backend="convplan"), all_of_them
    assert_close(*(torch.autograd.grad(run(x), x, seed) for run in runs))


def test_relu6_over_a_black_border():
    assert "1 network and 0 calls" in assert_as_eager(lambda m, x: [m.b(F.relu6(m.a(x)))])


def test_a_detached_branch_is_not_differentiated():
    def function(m, x):
        y = m.a(x)
        return [m.b(y) - m.c(x).detach() + with_infinite_slope(y).detach()]

    assert_as_eager(function)


@torch.compiler.allow_in_graph
def round_unseen(y):
    with torch.no_grad():
        y.round_()


@pytest.mark.parametrize(
    "write", [lambda y: y.detach().round_(), lambda y: y[:, :2].detach().view(2, -1).mul_(3), round_unseen]
)
def test_a_write_that_autograd_does_not_see(write):
    def function(m, x):
        write(y := m.a(x))
        return m.b(y), m.c(y)

    assert "writes through `detach`" in assert_as_eager(function)


def test_a_write_beside_a_detached_alias_is_planned():
    def function(m, x):
        y = m.a(x)
        scale = y.detach().mean()
        return [m.b(y.relu_()) * scale]

    assert "network" in assert_as_eager(function)


@pytest.mark.parametrize("dynamic", [False, True])
def test_autograd_never_visits_an_unused_head(dynamic):
    def function(m, x):
        first, second = heads(m, x)
        return first, with_infinite_slope(second)

    def use(run, model, x):
        model.c.weight.register_hook(lambda gradient: pytest.fail("it was visited"))
        from_first(run, model, x)

    assert "graph 1: 1 network" in assert_as_eager(function, use, dynamic=dynamic)


def test_each_head_may_take_its_step_before_the_next_goes_back():
    def use(run, model, x):
        first, second = run(x)
        of_head = torch.autograd.grad(second.sum(), model.c.weight, retain_graph=True)
        first.sin().sum().backward(retain_graph=True)
        torch.optim.SGD(model.b.parameters(), 1).step()
        second.sin().sum().backward()
        with pytest.raises(RuntimeError, match="a second time"):
            second.sum().backward()
        return of_head

    assert_as_eager(heads, use)


def test_results_without_a_common_trunk_go_back_one_by_one():
    def use(run, model, x):
        for each in run(x):
            each.sin().sum().backward()

    assert_as_eager(lambda m, x: (m.a(x).relu(), m.a(x * 2).tanh()), use)


@pytest.mark.parametrize("function", [heads, lambda m, x: heads(m, Reversal.apply(x))], ids=["planned", "unplanned"])
def test_backward_frees_what_was_saved_while_the_results_live(function):
    saved = []

    def pack(tensor):
        saved.append(weakref.ref(copy := tensor.detach().clone()))
        return copy

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda copy: copy):
        results = torch.compile(Model(function), backend="convplan")(letterboxed().requires_grad_())
    results[0].sum().backward()
    gc.collect()
    assert len(saved) > 2 >= sum(each() is not None for each in saved)  # eager PyTorch keeps the other head's


def test_a_result_that_later_layers_read_has_their_gradient():
    def use(run, model, x):
        features, scores = run(x)
        features.retain_grad()
        features.register_hook(lambda gradient: gradient * 2)
        scores.sin().sum().backward()
        return features.grad

    assert_as_eager(lambda m, x: (y := m.a(x).relu(), m.b(y)), use)


def test_results_and_inputs_may_be_overwritten_where_eager_pytorch_allows_it():
    def function(m, x):
        y = F.conv2d(F.pad(x, (1, 1, 1, 1)), m.a.weight)
        return torch.cat([x.tanh(), y.relu()], 1)

    def use(run, model, x):
        given = x * 1
        given += run(given).mul_(2)[:, 2:6]
        given.sin().sum().backward()

    assert "1 network and 0 calls" in assert_as_eager(function, use)


def test_an_input_may_be_overwritten_if_only_dropped_results_saved_it():
    def function(m, x):
        F.conv2d(x, m.a.weight).relu().sin()
        return F.conv2d(F.pad(x, (1, 1, 1, 1)), m.a.weight)

    def use(run, model, x):
        y = run(given := x * 1)
        given.mul_(2)
        y.sin().sum().backward()

    assert "1 network and 0 calls" in assert_as_eager(function, use)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_around_a_compiled_block(reentrant):
    def use(run, model, x):
        for size in (6, 3):  # the second makes PyTorch trace again, before the first is recomputed
            x = checkpoint(run, x[..., :size, :size].contiguous(), use_reentrant=reentrant)
        x.sin().sum().backward()

    assert_as_eager(lambda m, x: m.b(m.norm(m.a(x)).relu()), use)


def test_a_checkpoint_inside_draws_one_mask_and_may_update_statistics():
    def function(m, x):
        y = checkpoint(lambda x: F.dropout(m.norm(m.a(x))), x, use_reentrant=False)
        return m.b(y), m.c(y)

    assert "checkpoints" in assert_as_eager(function)


def test_saved_bytes_that_a_hook_spoils_are_refused():
    with torch.autograd.graph.saved_tensors_hooks(torch.zeros_like, lambda zeros: zeros):
        results = torch.compile(Model(heads), backend="convplan")(letterboxed())
    with pytest.raises(RuntimeError, match="changed by a hook"):
        results[0].sum().backward()


class Stop(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 1)
    backward = staticmethod(lambda ctx, gradient: None)


class Exponential(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        y, ctx.slope = x.exp(), x.sigmoid()
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0] * ctx.slope


def with_functions(m, x):
    return [Exponential.apply(m.a(x)) + Stop.apply(m.b(x))]


def test_autograd_functions():
    assert_as_eager(with_functions)


def test_double_backward_through_an_autograd_function_raises():
    x = letterboxed().requires_grad_()
    (y,) = torch.compile(Model(with_functions), backend="convplan")(x)
    (gradient,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="no double backward"):
        gradient.square().sum().backward()


def test_casts_from_float64():
    def function(m, x):
        return [m.b(m.a(x).float().tanh().double()).float()]

    assert_as_eager(function, dtype=torch.float64)


@pytest.mark.parametrize("is_enabled", [False, True])
def test_a_graph_may_switch_gradients_itself(is_enabled):
    def function(m, x):
        with torch.set_grad_enabled(is_enabled):
            return heads(m, x)

    def use(run, model, x):
        with torch.set_grad_enabled(not is_enabled):
            first, _ = run(x)
        if first.requires_grad:
            first.sum().backward()
        return first.requires_grad

    assert_as_eager(function, use)
