"""Reads benchdnn's lists of problems, and the logs that ONEDNN_VERBOSE makes."""

from __future__ import annotations

import dataclasses
import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence

from convplan.descriptor import PASSES, ConvDescriptor
from convplan.layouts.checks import one_of
from convplan.layouts.errors import DescriptorError, shown
from convplan.workbench.named_layer import NamedLayer, at_line, count, type_keywords

_LOG_MARK = re.compile(r"dnnl?_verbose,")
_CHANNELS = re.compile(r"(?<![a-z])[io]c\s*\d", re.IGNORECASE)
_DIRECTIONS = {
    **dict.fromkeys(("fwd_b", "fwd_d", "fwd_i", "forward_training", "forward_inference"), "fwd"),
    **dict.fromkeys(("bwd_d", "backward_data"), "bwd"),
    **dict.fromkeys(("bwd_w", "bwd_wb", "backward_weights"), "upd"),
}


def is_log(text: str) -> bool:
    return bool(_LOG_MARK.search(text.lower()))


def is_problem(text: str) -> bool:
    return bool(_CHANNELS.search(text))


def read_problem(text: str, transposed: bool | None, dtype: str = "float32", batch: int | None = None) -> NamedLayer:
    """One problem, such as `mb8ic64ih56oc64kh3ph1n"res2*3"`. `transposed` is None if nothing says."""
    shape, *label = re.split("[nN]", text, maxsplit=1)
    shape, name = "".join(shape.lower().split()), "".join(label).strip().strip("\"'\u201c\u201d")
    name, repeats = name.rsplit("*", 1) if re.search(r"\*\s*\d+$", name) else (name, "1")
    if re.search(r'\dn"[^"]*"\s*\S', text):
        raise DescriptorError(f"{shown(text)} goes on after its name; give each problem a line, and a remark a #")
    desc = ConvDescriptor.parse(shape, transposed=bool(transposed), **type_keywords(dtype))
    sizes = zip(desc.input_shape[2:], desc.output_shape[2:], desc.stride, desc.padding, strict=True)
    if transposed is None and any(output > size and s > 1 and high > low + s for size, output, s, (low, high) in sizes):
        raise DescriptorError(
            f"{shape} has a stride, yet its output is larger than its input. If it is transposed, say so with "
            "--transposed, or in a list with a line --deconv; if not, with a line --conv"
        )
    desc = dataclasses.replace(desc, input_shape=(batch or desc.input_shape[0], *desc.input_shape[1:]))
    return NamedLayer(name.strip() or shape, desc, count(repeats.strip(), "the number after *"))


def read_list(lines: Sequence[str], transposed: bool | None) -> Iterator[NamedLayer]:
    """Options hold until they are changed, as in benchdnn. Those that shape no layer are passed over."""
    options: dict[str, list[str]] = {}
    has_begun = False
    for number, line in enumerate(lines, 1):
        text = re.sub(r'("[^"]*")|(?:#|//).*', lambda match: match[1] or "", line).strip(" \t\xa0,;")
        with at_line(number):
            while text.startswith("--"):
                option, text = [*text.split(maxsplit=1), ""][:2]
                name, _, values = option[2:].lower().partition("=")
                if name == "batch":
                    raise DescriptorError(f"{option:.200} names another file; give convplan that file itself")
                transposed = name == "deconv" if name in ("conv", "deconv") else transposed
                options = {} if name == "reset" else options | {name: values.split(",")}
            has_begun |= is_problem(text)  # what comes before is a title
            if not text or not has_begun:
                continue
            passes = {_DIRECTIONS[one_of(each, "--dir", _DIRECTIONS)] for each in options.get("dir", _DIRECTIONS)}
            for batch, types in itertools.product(options.get("mb", ["0"]), options.get("dt", ["f32"])):
                images = None if batch == "0" else count(batch, "--mb")
                layer = read_problem(text, transposed, types.split(":")[0], images)
                yield layer._replace(passes=tuple(name for name in PASSES if name in passes))


def read_log(lines: Sequence[str]) -> Iterator[NamedLayer]:
    """Each convolution that ran, and how often; or if the log has no runs, each that was created."""
    found: dict[str, Counter[tuple[str, ...]]] = {"exec": Counter(), "create": Counter()}
    first_lines: dict[tuple[str, ...], int] = {}
    for number, line in enumerate(map(str.lower, lines), 1):
        if "convolution" not in line or not _LOG_MARK.search(line) or line.lstrip().startswith("#"):
            continue
        # The fields' places have changed between versions, so they are found by their contents.
        fields = [field.strip() for field in line.split(",")]
        event = next(filter(re.compile(r"exec(:external)?|create(:\w*cache\w*)?").fullmatch, fields), None)
        kind = next((field for field in fields if field in ("convolution", "deconvolution")), None)
        if not event or not kind:
            continue
        direction, dtype = next(filter(_DIRECTIONS.get, fields), None), re.search(r"src[_:](f8_e\dm\d|[a-z]+\d+)", line)
        if not direction or not fields[-1] or not is_problem(fields[-2]):
            if number == len(lines):  # the program was stopped as it wrote
                break
            raise DescriptorError(f"line {number}: this convolution's record is incomplete; remove the line")
        key: tuple[str, ...] = (kind, _DIRECTIONS[direction], dtype[1] if dtype else "f32", fields[-2])
        found[event.partition(":")[0]][key] += 1
        first_lines.setdefault(key, number)
    names: dict[tuple[str, ...], str] = {}
    for key, runs in (found["exec"] or dict.fromkeys(found["create"], 1)).items():
        kind, pass_name, type_name, problem = key
        with at_line(first_lines[key]):
            desc = read_problem(problem, kind == "deconvolution", type_name).descriptor
        name = names.setdefault((kind, type_name, problem), f"{kind.removesuffix('olution')} {len(names) + 1}")
        yield NamedLayer(name, desc, runs, (pass_name,))
