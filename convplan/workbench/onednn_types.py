"""Translates oneDNN's directions into passes, and its source, weights and destination types into keywords."""

from __future__ import annotations

import functools
import re
from typing import NamedTuple

from convplan.layouts.elements import ELEMENTS
from convplan.layouts.errors import DescriptorError, shown
from convplan.problem.conv_descriptor import ConvDescriptor
from convplan.workbench.named_layer import type_name

DIRECTIONS = {
    **dict.fromkeys(("fwd_b", "fwd_d", "fwd_i", "forward_training", "forward_inference"), "fwd"),
    **dict.fromkeys(("bwd_d", "backward_data"), "bwd"),
    **dict.fromkeys(("bwd_w", "bwd_wb", "backward_weights"), "upd"),
}
TYPE_PATTERN = r"f[48]_e\dm\d|(?:bf|[fsu])\d{1,2}"
_ONLY_IN_ONEDNN = ("f4_e2m1", "f4_e3m0", "e8m0", "s4", "u4")


class Types(NamedTuple):
    source: str
    weights: str
    destination: str

    def __str__(self) -> str:
        return ":".join(self)


class Typing(NamedTuple):
    """`ConvDescriptor`'s type keywords, empty if unsupported, and a remark if they differ from what was asked."""

    keywords: tuple[tuple[str, str], ...]
    remark: str = ""


def from_dt(value: str) -> Types:
    """Parse a value of --dt, such as `bf16` or `u8:s8:f32`."""
    return _checked(value.split(":"), f"--dt has {shown(value)}; write one type or three, as in f32 or u8:s8:f32")


def from_cfg(value: str) -> Types:
    """Parse a value of the older --cfg, such as `bf16`, `u8s8f32` or `u8s8f32s32_wino`. A fourth type is the sums'."""
    match = re.fullmatch(rf"((?:{TYPE_PATTERN}){{1,4}})(?:_wino|_full|_no_limits)?", value)
    names = re.findall(TYPE_PATTERN, match[1]) if match else []
    return _checked(names[:3], f"--cfg has {shown(value)}; write one type or three, as in f32 or u8s8f32")


def _checked(names: list[str], message: str) -> Types:
    if len(names) == 1:
        names = names * 3
    if len(names) != 3 or not all(type_name(name) in ELEMENTS or name in _ONLY_IN_ONEDNN for name in names):
        raise DescriptorError(message)
    return Types(*names)


@functools.lru_cache(maxsize=1024)
def typing_of(types: Types, pass_name: str) -> Typing:
    """The keywords for one pass. oneDNN gives a gradient's type in its tensor's place, so bwd reads the destination."""
    source, weights, destination = map(type_name, types)
    read, written = (destination, source) if pass_name == "bwd" else (source, destination)
    keywords = {"dtype": read, "filter_dtype": weights}
    if not _exists(keywords):
        return Typing((), f"convplan has no {pass_name} pass for {types}, so these are left out")
    changes = []
    if pass_name == "upd" and source != destination:
        changes.append(f"read a {source} gradient")
    if not _exists(keywords | {"output_dtype": written}):
        changes.append("write float32")
        written = "float32"
    keywords["output_dtype"] = written
    if pass_name == "upd" and weights != written:
        keywords["grad_filter_dtype"] = weights if _exists(keywords | {"grad_filter_dtype": weights}) else written
    remark = f"convplan has no {pass_name} pass for {types}, so these {' and '.join(changes)}" if changes else ""
    return Typing(tuple(keywords.items()), remark)


def _exists(keywords: dict[str, str]) -> bool:
    try:
        ConvDescriptor.parse("ic1oc1iw1kw1", **keywords)
    except DescriptorError:
        return False
    return True
