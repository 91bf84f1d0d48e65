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


def test_integers_that_do_not_fit_are_refused(cupy):
    x, w = cupy.asarray(np.full((1, 1, 1), 3, "uint8")), cupy.asarray(np.full((1, 1, 1), 2, "int8"))
    for given in (list, lambda values: cupy.asarray(np.array(values))):
        assert convplan.conv(x, w, given([-(2**31)]), input_zero_point=given([1])).get().item() == 4 - 2**31
        with pytest.raises(convplan.BindError, match=f"bias holds {2**32 + 1}"):
            convplan.conv(x, w, given([2**32 + 1]), input_zero_point=given([1]))
        with pytest.raises(convplan.BindError, match="input_zero_point holds 256"):
            convplan.conv(x, w, given([0]), input_zero_point=given([256]))


def test_integers_are_waited_for_only_if_they_are_on_the_card_and_may_not_fit(machine):
    import cupy

    x, w, bias, zero = (
        cupy.asarray(np.ones(shape, dtype))
        for shape, dtype in (((1, 1, 1), "uint8"), ((1, 1, 1), "int8"), (1, "int32"), (1, "uint8"))
    )
    convplan.conv(x, w, bias, input_zero_point=zero)
    convplan.conv(x, w, [5], input_zero_point=3)
    with cupy.cuda.Stream() as stream:
        stream.begin_capture()
        convplan.conv(x, w, bias, input_zero_point=bias)
        with pytest.raises(convplan.BindError, match="bias has type int64, and while a CUDA graph is captured"):
            convplan.conv(x, w, cupy.asarray(np.ones(1, "int64")))
    assert "wait" not in [call for call, *_ in machine.log]
