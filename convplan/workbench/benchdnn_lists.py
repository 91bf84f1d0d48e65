"""Reads a benchdnn list, following its options and includes, to find the layers that benchdnn would run."""

from __future__ import annotations

import dataclasses
import os
import re
from collections.abc import Iterator
from pathlib import Path

from convplan.layouts.checks import one_of
from convplan.layouts.errors import DescriptorError, shown
from convplan.problem.conv_descriptor import ConvDescriptor
from convplan.problem.passes import PASSES
from convplan.workbench import benchdnn_match, onednn_types, text_files
from convplan.workbench.benchdnn_words import Word, is_option, options_and_problems
from convplan.workbench.named_layer import NamedLayer, Remarks, count, errors_at
from convplan.workbench.onednn_types import DIRECTIONS, Types, Typing, typing_of
from convplan.workbench.problems import SAY_WHICH, Problem, describe, split_problem

_MAX_DEPTH, _MAX_INCLUDES = 16, 20_000
_FOLLOWED = ("batch", "mb", "dt", "cfg", "dir", "match", "attr-post-ops")
# Options that choose oneDNN's implementation, layouts, fused steps or reports. None changes the convolution.
_PASSED_OVER = re.compile(
    r"alg|(skip-)?impl|global-.*|[swd]tag|strides|bia[-_]dt|attr(-.*)?|merge|mode(-.*)?|engine(-.*)?|ctx-.*|allow-.*"
    r"|check-ref-impl|cpu-isa-hints|fast-ref(-gpu)?|perf-template|max-ms-per-prb|fix-times-per-prb|repeats-per-prb"
    r"|canonical|cold-cache|mem-check|memory-kind|num-streams|stream-kind|execution-mode|summary|verbose"
)
_FLOAT32 = (Types("f32", "f32", "f32"),)


@dataclasses.dataclass
class _ListOptions:
    """The options that `--reset` resets. Each holds until it is changed, across the start and end of included files."""

    batches: tuple[int | None, ...] = (None,)
    types: tuple[Types, ...] = _FLOAT32
    passes: tuple[str, ...] = ()
    pattern: re.Pattern[str] | None = None
    fuses_depthwise: bool = False


@dataclasses.dataclass
class _File:
    path: Path
    transposed: bool | None  # as told by the name or folder of this file, or of the files that include it


def read_list(path: Path, lines: list[str], transposed: bool | None, remarks: Remarks) -> Iterator[NamedLayer]:
    return _ListReader(transposed, remarks).read(path, list(options_and_problems(lines)))


class _ListReader:
    def __init__(self, transposed: bool | None, remarks: Remarks) -> None:
        self.transposed, self.remarks = transposed, remarks
        self.settings = _ListOptions()
        self.open_files: list[_File] = []
        self.includes = self.included_bytes = 0
        # Lists include the same shapes again and again.
        self.words: dict[Path, list[Word]] = {}
        self.descriptors: dict[tuple[object, ...], ConvDescriptor] = {}
        self.typings: dict[Typing, tuple[str, ...]] = _typings(self.settings)

    def read(self, path: Path, words: list[Word]) -> Iterator[NamedLayer]:
        outer = self.open_files[-1].transposed if self.open_files else None
        own = _transposed_by_place(path)
        self.open_files.append(_File(path, outer if outer or own is None else own))
        for line, text in words:
            with errors_at(f"line {line}"):
                if not is_option(text):
                    yield from self._layers(split_problem(text), line)
                elif text.lower().startswith("--batch="):
                    yield from self._include(text.partition("=")[2].strip("\"'"))
                else:
                    self._set(text, line)
        self.open_files.pop()

    def _include(self, name: str) -> Iterator[NamedLayer]:
        folders = [file.path.parent for file in reversed(self.open_files)]
        path = next((folder / name for folder in (*folders, Path()) if os.path.isfile(folder / name)), None)
        if path is None:
            raise DescriptorError(f"--batch names {shown(name)}, which is no file; put it in {folders[0].absolute()}")
        if any(path.samefile(file.path) for file in self.open_files):
            raise DescriptorError(f"--batch={name} includes a file within itself; remove it")
        self.includes += 1
        self.included_bytes += path.stat().st_size
        if len(self.open_files) >= _MAX_DEPTH:
            raise DescriptorError(f"includes go more than {_MAX_DEPTH} files deep; include {name} from further up")
        if self.includes > _MAX_INCLUDES or self.included_bytes > text_files.MAX_BYTES:
            limits = f"{_MAX_INCLUDES} files or {text_files.MAX_BYTES >> 20} MiB"
            raise DescriptorError(f"the includes come to more than {limits}; split the list")
        with errors_at(name):
            if path not in self.words:
                self.words[path] = _included_words(path)
            yield from self.read(path, self.words[path])

    def _set(self, option: str, line: int) -> None:
        name, equals, value = option[2:].partition("=")
        name, value = name.lower(), value.strip("\"'")
        values = list(dict.fromkeys(filter(None, value.lower().split(","))))  # no value means the default
        if name in _FOLLOWED and not equals:
            raise DescriptorError(f"--{name} has no value; write --{name}= and the value, without a space")
        if name in ("conv", "deconv"):
            self.transposed = name == "deconv"
        elif name == "reset":
            self.settings = _ListOptions()
        elif name == "mb":
            batches = tuple(None if each == "0" else count(each, "--mb") for each in values)
            self.settings.batches = batches or (None,)
        elif name in ("dt", "cfg"):
            parse = onednn_types.from_dt if name == "dt" else onednn_types.from_cfg
            self.settings.types = tuple(map(parse, values)) or _FLOAT32
        elif name == "dir":
            passes = {DIRECTIONS[one_of(each, "--dir", DIRECTIONS)] for each in values}
            self.settings.passes = tuple(each for each in PASSES if each in passes)
        elif name == "match":
            self.settings.pattern = benchdnn_match.pattern_of(value) if value else None
        elif name == "attr-post-ops":
            self.settings.fuses_depthwise = bool(re.search(r"\bdw[:_]", value.lower()))
        elif not _PASSED_OVER.fullmatch(name):
            self.remarks.add("these options are not known, and are ignored", self._place(shown(option), line))
        if name in ("reset", "dt", "cfg", "dir"):
            self.typings = _typings(self.settings)

    def _layers(self, problem: Problem, line: int) -> Iterator[NamedLayer]:
        transposed = self.open_files[-1].transposed if self.transposed is None else self.transposed
        if transposed is None and "deconv" in problem.name.lower():
            raise DescriptorError(f"{shown(problem.name)} is named like a transposed layer. {SAY_WHICH}")
        place = self._place(problem.name, line)
        if pattern := self.settings.pattern:
            name = "" if problem.name == problem.shape else problem.name
            desc = self._descriptor(problem.shape, transposed, None, Typing(()))
            if not pattern.search(benchdnn_match.spelling(desc, name)):
                self.remarks.add(f"these do not fit the list's --match of {shown(pattern.pattern)}", place)
                return
        if self.settings.fuses_depthwise:
            self.remarks.add("these are read without the depthwise convolution of their --attr-post-ops", place)
        for typing in self.typings:
            if typing.remark:
                self.remarks.add(typing.remark, place)
        for batch in self.settings.batches:
            for typing, passes in self.typings.items():
                if typing.keywords:
                    desc = self._descriptor(problem.shape, transposed, batch, typing)
                    yield NamedLayer(problem.name, desc, problem.repeats, passes)

    def _descriptor(self, shape: str, transposed: bool | None, batch: int | None, typing: Typing) -> ConvDescriptor:
        key = shape, transposed, batch, typing.keywords
        if key not in self.descriptors:
            self.descriptors[key] = describe(shape, transposed, batch, **dict(typing.keywords))
        return self.descriptors[key]

    def _place(self, what: str, line: int) -> str:
        return f"{what} ({self.open_files[-1].path.name}, line {line})"


def _included_words(path: Path) -> list[Word]:
    lines = text_files.read_lines(path)
    text_files.refuse_long_lines(lines)
    words = list(options_and_problems(lines))
    if not words and not all(line.strip()[:1] in ("", "#") for line in lines):
        raise DescriptorError("it has text but no option or problem; --batch takes a benchdnn list")
    return words


def _typings(settings: _ListOptions) -> dict[Typing, tuple[str, ...]]:
    """Passes that agree on their types share a layer. Without `--dir` every pass takes the forward pass's."""
    if not settings.passes:
        return {typing_of(types, "fwd"): PASSES for types in settings.types}
    found: dict[Typing, set[str]] = {}
    for types in settings.types:
        for name in settings.passes:
            found.setdefault(typing_of(types, name), set()).add(name)
    return {typing: tuple(sorted(names, key=PASSES.index)) for typing, names in found.items()}


def _transposed_by_place(path: Path) -> bool | None:
    """Whether a list has transposed layers. benchdnn is told by an option, so only the list's path can show it."""
    name = path.name.lower()
    if "deconv" in name:
        return None if re.search(r"(?<![a-z])conv", name) else True
    if re.match(r"(test|harness|perf|set)_conv(?![a-z])", name):
        return False
    for folder in (Path(os.path.abspath(path)).parent, path.resolve().parent):
        if folder.name.lower() in ("conv", "deconv"):
            return folder.name.lower() == "deconv"
    return None
