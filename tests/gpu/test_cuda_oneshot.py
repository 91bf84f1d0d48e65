import numpy as np
import pytest
import torch
from harness import small_integers
from oneshot_calls import call, empty_caches  # noqa: F401
from reference import WRITES, expected

import convplan
from convplan.oneshot import cache


@pytest.mark.parametrize("pass_name", ["fwd", "upd"])
def test_cupy_arrays_of_changing_lengths_and_any_strides(cupy, pass_name):
    for length in (4, 13, 14):
        desc = convplan.ConvDescriptor((1, 2, length), (3, 2, 2), bias=pass_name == "fwd")
        data = small_integers(desc, pass_name)
        found = call(desc, pass_name, {role: cupy.asarray(np.repeat(a, 2, -1))[..., ::2] for role, a in data.items()})
        assert isinstance(found, cupy.ndarray)
        np.testing.assert_array_equal(found.get(), expected(desc, pass_name, data)[WRITES[pass_name]])
    assert cache.layers_slot.cache_info().currsize == 2


def test_a_call_runs_on_its_arrays_card_and_stream_and_does_not_wait(machine, monkeypatch):
    import cupy

    with cupy.cuda.Device(1):
        x, w = cupy.asarray(np.ones((1, 2, 4), "float32")), cupy.asarray(np.ones((3, 2, 2), "float32"))
    convplan.conv(x, w, [1, 2, 3])
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda card: 77, raising=False)
    machine.log.clear()
    y = convplan.conv(x, w, [1, 2, 3])
    assert set(machine.log) == {("alloc", 1, 0), ("copy", 1, 0), ("launch", 1, 0)}
    assert y.get().tolist() == [[[5] * 3, [6] * 3, [7] * 3]]
    with pytest.raises(convplan.BindError, match="x is on cuda:1, w is on cuda:0"):
        convplan.conv(x, cupy.asarray(w.get()))
