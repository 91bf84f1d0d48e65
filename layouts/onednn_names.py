"""oneDNN's names for layouts, such as `nChw16c`, `OIhw16i16o` and `acdb`, as spellings of our tags."""

from __future__ import annotations

import re

from convplan.layouts.errors import DescriptorError, shown

_NAME = r"(?P<axes>[A-Za-z]{2,7})(?P<blocks>(?:[1-9][0-9]{0,5}[a-z]){0,4})"
_SPATIAL = "dhw"


def respelt(name: str, activation: str, weights: str, is_filter: bool = False, transposed: bool = False) -> str:
    """Our tag for `name`, if it is one of oneDNN's, and otherwise `name`.

    `activation` and `weights` are our axis letters at the name's rank. A name like `acdb` fits either, so it is
    read as a filter's only if `is_filter`, or if it blocks its first axis.
    """
    match = re.fullmatch(_NAME, name)
    if not match:
        return name
    axes = match["axes"].lower()
    spatial = _SPATIAL[max(len(_SPATIAL) + 2 - len(axes), 0) :]
    if set(axes) >= set("goi"):
        raise DescriptorError(
            f"layout {shown(name)} has an axis for the groups, which are part of a filter's first axis here; "
            "leave the g out: oihw for goihw, or Oihw16o for a depthwise Goihw16g"
        )
    lettered = "abcdefg"[: len(axes)]
    # A transposed layer's filter has its input channels first.
    spellings = {
        "nc" + spatial: activation,
        ("io" if transposed else "oi") + spatial: weights,
        lettered: weights if is_filter or "a" in match["blocks"] else activation,
    }
    for theirs, ours in spellings.items():
        if sorted(axes) == sorted(theirs) and len(theirs) == len(ours):
            letters = str.maketrans(theirs, ours.lower())
            return axes.translate(letters).upper() + match["blocks"].translate(letters)
    return name
