"""Nothing that happened earlier changes what a layer computes."""

import dataclasses
import gc
import mmap

import numpy as np
import pytest
import torch
from effort import either
from harness import small_integers
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

import convplan
from convplan import BindError, ConvDescriptor
from convplan.codegen.compiling import cache

DESC = ConvDescriptor((2, 20, 9, 9), (18, 20, 3, 3), padding=1, bias=True, accumulate=("upd",), stats=("max",))
DATA = {name: small_integers(DESC, name) for name in ("fwd", "bwd", "upd")}
SHAPES = {role: values.shape for data in DATA.values() for role, values in data.items()}
ROLES, SEEDS = st.sampled_from(sorted(SHAPES)), st.integers(0, 99)


class Life(RuleBasedStateMachine):
    """After any history, a pass does what it does on a fresh layer with the same plan and contents."""

    @initialize(constant=st.booleans(), algorithm=st.sampled_from(["direct", "winograd"]))
    def create(self, constant, algorithm):
        self.options = {"constant_filter": constant, "algorithm": algorithm, "threads": 2}
        self.layer, self.bound, self.is_stale = convplan.create_layer(DESC, **self.options), {}, False
        self.bind(sorted(SHAPES), 0)

    @rule(roles=st.lists(ROLES, max_size=9), seed=SEEDS)
    def bind(self, roles, seed):
        rng = np.random.default_rng(seed)
        tensors = {role: self.layer.tensor(role, rng.standard_normal(SHAPES[role])) for role in roles}
        self.layer.bind(**tensors)
        self.bound |= tensors
        self.is_stale &= "filter" not in roles

    @rule(role=ROLES)
    def fail_to_bind(self, role):
        with pytest.raises(BindError):
            self.layer.bind(**{role: self.layer.tensor(role)}, scratch="none")

    @rule(role=ROLES, seed=SEEDS)
    def mutate(self, role, seed):
        if role in self.bound:
            self.bound[role].copy_from(np.random.default_rng(seed).standard_normal(SHAPES[role]))
            self.is_stale |= role == "filter" and self.options["constant_filter"]

    @rule(offset=SEEDS)
    def bind_dirty_scratch(self, offset):
        self.layer.bind(scratch=np.full(self.layer.scratch_size() + offset, 255, "B")[offset:])

    @rule(role=st.one_of(ROLES, st.just("scratch")))
    def release(self, role):
        self.layer.release(role)
        self.bound.pop(role, None)

    @rule(tunes=st.booleans())
    def close_and_replace(self, tunes):
        if tunes:
            convplan.tune(DESC, budget=0.05, **self.options)
            self.execute("fwd")
        self.layer.close()
        with pytest.raises(BindError, match="closed"):
            self.layer.execute("fwd")
        self.layer, self.is_stale = convplan.create_layer(DESC, **self.options), False
        self.layer.bind(**self.bound)

    @rule(name=st.sampled_from(["fwd", "bwd", "upd", "bwdupd"]))
    def execute(self, name):
        if not all(role in self.bound for part, data in DATA.items() if part in name for role in data):
            with pytest.raises(BindError, match="needs"):
                self.layer.execute(name)
            return self.bind(sorted(set(SHAPES) - set(self.bound)), 1)
        if self.is_stale:  # a constant filter is bound again after it changes
            self.layer.bind(filter=self.bound["filter"])
        fresh = convplan.create_layer(DESC, plan=self.layer.plan, **self.options)
        fresh.bind(**{role: fresh.tensor(role, tensor) for role, tensor in self.bound.items()})
        for layer in (self.layer, fresh):
            layer.execute(name)
        for role, tensor in self.bound.items():
            assert tensor.data.tobytes() == fresh.bound(role).data.tobytes(), role


def test_any_history(monkeypatch):
    monkeypatch.delenv("CONVPLAN_CACHE_MB", raising=False)
    run_state_machine_as_test(Life, settings=settings(max_examples=either(6, 60), stateful_step_count=30))


BASE = {"input_shape": (2, 4, 8), "filter_shape": (4, 4, 3), "dtype": "int8", "transposed": True, "post_ops": ["add"]}
CHANGES = {
    **{"input_shape": (3, 4, 8), "filter_shape": (4, 4, 2), "stride": 2, "dilation": 2, "padding": 1, "groups": 2},
    **{"padding_mode": "reflect", "transposed": False, "output_padding": 1, "dtype": "uint8", "filter_dtype": "uint8"},
    **dict.fromkeys(
        ("output_dtype", "grad_input_dtype", "grad_filter_dtype", "bias_dtype", "residual_dtype"), "float32"
    ),
    **dict.fromkeys(("input_layout", "output_layout", "filter_layout"), "channels_last"),
    **dict.fromkeys(("input_halo", "output_halo"), 1),
    **dict.fromkeys(("bias", "scaled", "accumulate", "tf32", "relu_mask"), True),
    **{"zero_points": ["input"], "post_ops": ["relu"], "stats": ["max"], "tensor_scales": ["output"]},
}


@pytest.mark.parametrize("name", [field.name for field in dataclasses.fields(ConvDescriptor)])
def test_every_descriptor_field_changes_the_keys(name):
    base = ConvDescriptor(**BASE | {"transposed": name != "padding_mode"})
    changed = dataclasses.replace(base, **{name: CHANGES[name]})
    assert [field for field in CHANGES if getattr(base, field) != getattr(changed, field)] == [name]
    assert base != changed and cache.digest([base]) != cache.digest([changed])


def test_equal_descriptors_compute_alike():
    """0.0 and -0.0 are equal as keys, so they must be equal as parameters."""
    plus, minus = (ConvDescriptor((1, 1, 1), (1, 1, 1), post_ops=[("clamp", low, 1)]) for low in (0.0, -0.0))
    assert plus == minus and repr(plus) == repr(minus)


def _owners():
    array, mapping, tensor = np.ones(1 << 20, "f"), mmap.mmap(-1, 4 << 20), torch.ones(1 << 20)
    np.frombuffer(mapping, "f")[:] = 1
    buffer = bytearray(array.tobytes())
    return {
        "resize": (array, array, lambda owner: owner.resize(5, refcheck=False)),
        "clear": (buffer, np.frombuffer(buffer, "f"), bytearray.clear),
        "close": (mapping, np.frombuffer(mapping, "f"), mmap.mmap.close),
        "resize_": (tensor, tensor, lambda owner: owner.resize_(1 << 22)),
        "free storage": (tensor, tensor, lambda owner: owner.untyped_storage().resize_(0)),
        "set_": (tensor, tensor, lambda owner: owner.set_()),
        "share_memory_": (tensor, tensor, torch.Tensor.share_memory_),
        "drop": (array, array, id),
    }


@pytest.mark.parametrize("wraps", [False, True])
@pytest.mark.parametrize("action", _owners())
def test_an_owner_cannot_take_bound_memory_away(action, wraps):
    """It is refused, or the memory stays, or the layer notices."""
    layer = convplan.create_layer(ConvDescriptor((1, 1, 1 << 20), (1, 1, 1), input_layout="NCW"), passes="fwd")
    owner, array, act = _owners()[action]
    given = layer.wrap("input", array.reshape(1, 1, -1)) if wraps else array.reshape(1, 1, -1)
    layer.bind(input=given, filter=layer.tensor("filter", [[[2]]]), output=layer.tensor("output"))
    layer.execute("fwd")
    del array, given
    try:
        act(owner)
    except (ValueError, BufferError, RuntimeError):
        assert action not in ("set_", "share_memory_", "drop")
    del owner
    gc.collect()
    if action == "share_memory_":
        for use in [lambda: layer.execute("fwd"), *[layer.bound("input").numpy] * wraps]:
            with pytest.raises(BindError, match="has moved"):
                use()
    else:
        layer.bind(output=layer.tensor("output"))
        layer.execute("fwd")
        assert (layer.bound("output").numpy() == 2).all()


def test_a_constant_filter_that_pytorch_has_moved_is_not_read():
    torch = pytest.importorskip("torch")
    types = {"dtype": "int8", "zero_points": ["filter"], "filter_layout": "channels_first"}
    desc = convplan.ConvDescriptor((1, 2048, 3, 3), (2048, 2048, 3, 3), **types)  # so large that freeing unmaps it
    layer = convplan.create_layer(desc, constant_filter=True)
    w, y = torch.full(desc.filter_shape, 3, dtype=torch.int8), layer.tensor("output")
    layer.bind(filter=w, input=layer.tensor("input", np.ones(desc.input_shape)), output=y)
    w.share_memory_()
    layer.bind(filter_zero_point=np.ones(2048, np.int32))
    with pytest.raises(convplan.BindError, match="moved the memory of filter"):
        layer.execute("fwd")
    layer.bind(filter=w)
    layer.execute("fwd")
    assert (y.numpy() == 2 * 2048 * 9).all()
