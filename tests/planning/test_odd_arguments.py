"""Arguments of an unexpected type are taken, or are refused with one of our own errors."""

import numpy as np
import pytest

import convplan


def test_features_may_be_an_array():
    names = ["avx512vnni", "avx512bf16"]
    as_array = convplan.describe_target("avx512", features=np.array(names))
    assert as_array == convplan.describe_target("avx512", features=names)


@pytest.mark.parametrize("features", [np.array(["a", "b"]), 0, ""])
def test_a_target_without_optional_features_says_so(features):
    with pytest.raises(convplan.DescriptorError, match="sm_80 has no optional ones"):
        convplan.describe_target("sm_80", features=features)


def test_a_numpy_type_is_refused_as_a_knob():
    with pytest.raises(convplan.DescriptorError, match="knob chunk is"):
        convplan.Plan({"fwd": {"chunk": np.int64}})


def test_knob_names_that_are_not_strings_are_refused():
    desc = convplan.ConvDescriptor((1, 4, 4), (4, 4, 1))
    with pytest.raises(convplan.DescriptorError, match="no solver here has all of the knobs"):
        convplan.make_plan(desc, target="avx2", passes="fwd", plan=convplan.Plan({"fwd": {1: 2, "1": "a"}}))
