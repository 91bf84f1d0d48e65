"""Nearest Resize picks exactly what the specification says, on fixed and open axes."""

import itertools
import math
from fractions import Fraction

import numpy as np
import pytest
from onnx_models import Model, normal, on_onnx_runtime, steps, summary

from convplan.onnx import Session

HALF = Fraction(1, 2)
PLACINGS = {
    "asymmetric": lambda q, old, new: Fraction(q * old, new),
    "align_corners": lambda q, old, new: Fraction(q * (old - 1), max(new - 1, 1)),
    "half_pixel": lambda q, old, new: (q + HALF) * old / new - HALF,
    "half_pixel_symmetric": lambda q, old, new: (q + HALF) * old / new - HALF,
    "pytorch_half_pixel": lambda q, old, new: (q + HALF) * old / new - HALF if new > 1 else 0,
    "tf_half_pixel_for_nn": lambda q, old, new: (q + HALF) * old / new,
}
ROUNDINGS = {
    "floor": math.floor,
    "ceil": math.ceil,
    "round_prefer_floor": lambda place: math.ceil(place - HALF),
    "round_prefer_ceil": lambda place: math.floor(place + HALF),
}


def test_every_mode_is_exact_in_one_network_for_all_sizes():
    cases = list(itertools.product(PLACINGS, ROUNDINGS))
    m = Model(x=(1, 1, "old"), like=(1, 1, "new"))
    results = [
        m.Resize("x", "", "", m.Shape("like"), coordinate_transformation_mode=placing, nearest_mode=rounding)
        for placing, rounding in cases
    ]
    session = Session(m.proto(*results), threads=1, fallback=False)
    for number, (old, new) in enumerate([(28, 164), (4, 164), (26, 22), (141, 47), (14, 46), (61, 121), (9, 1)]):
        found = session.run(None, {"x": np.arange(old, dtype="f")[None, None], "like": np.ones((1, 1, new), "f")})
        for (placing, rounding), y in zip(cases, found, strict=True):
            wanted = [ROUNDINGS[rounding](PLACINGS[placing](q, old, new)) for q in range(new)]
            assert np.array_equal(y.ravel(), np.clip(wanted, 0, old - 1)), (placing, rounding, old, new)
        assert summary(session)[1] == 1 + (number == 6)


@pytest.mark.parametrize("shape", [(1, 2, 5, 30), (1, 2, "height", "width")])
@pytest.mark.parametrize("how", [{}, {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}])
def test_whole_factors_repeat_each_element(shape, how):
    m, x = Model(x=shape), normal(1, 2, 5, 30)
    (y,) = Session(m.proto(m.Resize("x", "", [1.0, 1, 3, 41], **how)), fallback=False).run(None, {"x": x})
    assert np.array_equal(y, x.repeat(3, 2).repeat(41, 3))


def test_doubling_still_joins_a_convolution():
    m = Model(x=(1, 16, 8, 8))
    (step,) = [
        each
        for each in steps(Session(m.proto(m.conv(m.Resize("x", "", [1.0, 1, 2, 2]), 16, 16))))
        if "copy" not in each
    ]
    assert "transposed" in step


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_outputs_beyond_a_crop_do_not_depend_on_the_input(mode):
    m, x = Model(x=(1, 1, 4, 5)), normal(1, 1, 4, 5)
    x[..., 0, 0] = np.nan
    how = {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 7.0, "mode": mode}
    proto = m.proto(m.Resize("x", [0, 0, -0.4, -0.7, 1, 1, 1.3, 0.9], "", [1, 1, 7, 6], **how))
    (y,) = Session(proto, fallback=False).run(None, {"x": x})
    np.testing.assert_allclose(y, on_onnx_runtime(proto, {"x": x})[0], atol=1e-5)


def test_a_scale_of_a_third_finds_the_middle_of_each_three():
    m, x = Model(x=(1, 1, 9)), normal(1, 1, 9)
    proto = m.proto(m.Resize("x", "", [1, 1, 1 / 3], nearest_mode="floor"))
    assert np.array_equal(Session(proto, fallback=False).run(None, {"x": x})[0], x[..., 1::3])
