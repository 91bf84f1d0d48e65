"""Attention's corners, its scratch and its lower precision. The property tests of all companions cover the rest."""

import dataclasses

import numpy as np
import pytest
from companion_harness import check, descriptors, operands, results
from companion_reference import expected
from effort import examples
from hypothesis import assume, given
from hypothesis import strategies as st
from ranges import at_many_sizes, over_range

import convplan
from convplan import AttentionDescriptor, DescriptorError, ProductDescriptor
from convplan.codegen.targets.atoms import word_atom
from convplan.codegen.targets.cpu import host_target, host_targets

WORD_ISAS = [isa for isa in host_targets() if word_atom(host_target(isa))]
needs_words = pytest.mark.skipif(not WORD_ISAS, reason="this processor has no dot product of 16-bit integers")
ON_WORDS = {"precision": "high", "plan": convplan.Plan({"fwd": {"solver": "word_attention"}})}


@pytest.mark.parametrize("all_masked", ["zero", "nan"])
@pytest.mark.parametrize("hidden", [-np.inf, np.finfo("f").min])
def test_masks_that_hide_whole_chunks_and_whole_rows(all_masked, hidden):
    desc = AttentionDescriptor((1, 32, 20), (1, 32, 400), heads=2, mask_shape=(1, 1, 20, 400), all_masked=all_masked)
    mask = np.zeros(desc.mask_shape, "f")
    mask[..., 3, :300] = mask[..., 4, 100:] = mask[..., 5, :] = hidden
    check(desc, data={"mask": mask})


def test_a_mask_that_replaces_hides_scores_that_are_not_numbers():
    desc = AttentionDescriptor((1, 16, 20), (1, 16, 200), mask_shape=(1, 1, 20, 200), mask_replaces=True)
    mask, key = np.zeros(desc.mask_shape, "f"), np.ones(desc.key_shape, "f")
    mask[..., 150:] = mask[..., 5, :] = -1e4
    key[..., 170] = np.nan
    check(desc, data={"mask": mask, "key": key})


@pytest.mark.parametrize("nan_to_zero", [False, True])
def test_scores_that_are_huge_or_not_finite(nan_to_zero):
    desc = AttentionDescriptor((1, 32, 20), (1, 32, 300), heads=2, nan_to_zero=nan_to_zero)
    query, value = (operands(desc)[role] for role in ("input", "value"))
    value[0, 5, 200] = np.nan
    query[0, :, 2] *= 1e6
    query[0, 0, 3], query[0, 20, 4] = np.nan, np.inf
    check(desc, data={"input": query, "value": value})


@pytest.mark.parametrize("options", [{}, pytest.param(ON_WORDS, marks=needs_words)], ids=["floats", "words"])
def test_a_later_token_changes_no_bit_of_an_earlier_result(options):
    desc = AttentionDescriptor((1, 64, 300), heads=2, causal=True)
    data = operands(desc)
    changed = {role: np.concatenate([each[..., :170], 1e4 * each[..., 170:]], 2) for role, each in data.items()}
    with convplan.create_layer(desc, **options) as layer:
        first, second = (results(layer, each)["output"][..., :170] for each in (data, changed))
    assert first.tobytes() == second.tobytes()


@pytest.mark.parametrize("precision", ["highest", "high"])
def test_scratch_grows_only_with_the_length(precision):
    short, long = (
        convplan.create_layer(AttentionDescriptor((1, 256, length), heads=4), precision=precision).scratch_size()
        for length in (1024, 10240)
    )
    assert long <= 10 * short


@needs_words
@examples(7, times=35)
@given(descriptors("attention"), st.integers(0, 999))
def test_high_precision_is_within_its_tolerance(desc, seed):
    assume(desc.dtype == "float32")
    rng = np.random.default_rng(seed)
    desc = dataclasses.replace(desc, output_dtype="float32")
    with convplan.create_layer(over_range(desc, rng), isa=str(rng.choice(WORD_ISAS)), **ON_WORDS) as layer:
        for fixed in at_many_sizes(layer, rng, count=1):
            data = operands(fixed, seed)
            found, wanted = results(layer, data)["output"], expected(fixed, data)["output"]
            assert np.linalg.norm(found - wanted) < 1e-3 * np.linalg.norm(wanted)


@pytest.mark.parametrize(
    "make, message",
    [
        (lambda: AttentionDescriptor((1, 32, 4, 4)), "batch, channels, length"),
        (lambda: AttentionDescriptor((1, 32, 9), heads=5), "cannot be cut into heads=5"),
        (lambda: AttentionDescriptor((1, 32, 9), heads=64), "cannot be cut into heads=64"),
        (lambda: AttentionDescriptor((1, 32, 9), (1, 24, 9), heads=4), "must divide"),
        (lambda: AttentionDescriptor((1, 32, 9), (1, 32, 9), (1, 32, 8)), "one length"),
        (lambda: AttentionDescriptor((1, 32, 9), mask_shape=(9, 9)), "does not fit the scores"),
        (lambda: AttentionDescriptor((1, 32, 9), scale=np.inf), "finite"),
        (lambda: AttentionDescriptor((1, 5000, 9)), "more heads"),
        (lambda: convplan.create_layer(AttentionDescriptor((1, 32, 9)), passes="bwd"), "two products and a softmax"),
        (lambda: ProductDescriptor((2, 3, 4), (2, 5, 6)), "cannot be multiplied"),
        (lambda: ProductDescriptor((2, 3, 4), (3, 4, 6)), "cannot be multiplied"),
        (lambda: ProductDescriptor((2, 3, 4), (4, 6)), "cannot be multiplied"),
    ],
)
def test_a_refusal_names_its_cause(make, message):
    with pytest.raises(DescriptorError, match=message):
        make()
