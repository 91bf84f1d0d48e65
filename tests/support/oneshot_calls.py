"""One-shot calls from descriptors."""

import pytest

from convplan.oneshot import cache, conv, conv_grad_filter, conv_grad_input

GEOMETRY = ("stride", "dilation", "padding", "padding_mode", "groups", "transposed", "output_padding")


@pytest.fixture(autouse=True)
def empty_caches():
    for cached in (cache.layers_slot, cache.family_slot, cache.call_slot):
        cached.cache_clear()
    cache.PLANS.clear()


def call(desc, pass_name, data, **keywords):
    keywords = {name: getattr(desc, name) for name in GEOMETRY} | keywords
    if pass_name == "fwd":
        return conv(data["input"], data["filter"], data.get("bias"), **keywords)
    if pass_name == "bwd":
        return conv_grad_input(desc.input_shape, data["filter"], data["grad_output"], **keywords)
    return conv_grad_filter(data["input"], desc.filter_shape, data["grad_output"], **keywords)
