"""benchdnn's `--match` option, which searches benchdnn's own spelling of a problem and not the list's."""

from __future__ import annotations

import re

from convplan.layouts.errors import DescriptorError, shown
from convplan.problem.conv_descriptor import ConvDescriptor

_MOST_STARS = 3  # the time of a search grows exponentially with their number


def pattern_of(text: str) -> re.Pattern[str]:
    """Compile a pattern. It must mean the same in Python as in the POSIX basic expressions that benchdnn uses."""
    core = text.removeprefix(".*").removesuffix(".*")
    if not re.search(r"[\\+?(){}|]|\[\[", core) and core.count("*") <= _MOST_STARS:
        try:
            return re.compile(core)
        except re.error:
            pass
    raise DescriptorError(f"--match has {shown(text)}; use only letters, digits, . [] ^ $ and up to {_MOST_STARS} *")


def spelling(desc: ConvDescriptor, name: str) -> str:
    """The layer as benchdnn prints it: without defaults, and with only the first axis of a square or a cube."""
    fields = {
        "i": desc.input_shape[2:],
        "o": desc.output_shape[2:],
        "k": desc.filter_shape[2:],
        "s": desc.stride,
        "p": tuple(low for low, _ in desc.padding),
        "d": tuple(dilation - 1 for dilation in desc.dilation),
    }
    axes = "dhw"[-len(desc.stride) :]
    if all(len(set(values)) == 1 for values in fields.values()):
        axes = axes[0]

    def spatial(kind: str) -> str:
        return "".join(f"{kind}{axis}{value}" for axis, value in zip(axes, fields[kind], strict=False))

    batch, inputs = desc.input_shape[:2]
    parts = [
        f"g{desc.groups}" if desc.groups > 1 else "",
        f"mb{batch}" if batch != 2 else "",
        f"ic{inputs}{spatial('i')}oc{desc.output_shape[1]}{spatial('o')}{spatial('k')}",
        spatial("s") if max(desc.stride) > 1 else "",
        spatial("p"),
        spatial("d") if max(desc.dilation) > 1 else "",
        f'n"{name}"' if name else "",
    ]
    return "".join(parts)
