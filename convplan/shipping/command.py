"""The `compile` command: an ONNX model in, and a saved file or the files for a C program out."""

from __future__ import annotations

import os
import sys
import time
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from convplan.codegen.runtime.cores import thread_count
from convplan.codegen.targets.cpu import host_target
from convplan.execution.sections import checked_path
from convplan.layouts.errors import DescriptorError, UnsupportedError, shown
from convplan.planning.explore import describe_target
from convplan.shipping.c_files import checked_name, require_linux, write_files

if TYPE_CHECKING:
    from convplan.native.program import NativeProgram
    from convplan.onnx.reading.source import ModelSource
    from convplan.onnx.session.image import Outline
    from convplan.onnx.session.saving import SessionModel


def compile_model(options: Namespace) -> int:
    try:
        from convplan.onnx.session.fallback import STREAMS_FIX, LackingNodes, is_installed
    except ModuleNotFoundError as error:
        raise UnsupportedError(str(error)) from None
    from convplan.onnx.reading.source import ModelSource
    from convplan.onnx.session.image import SessionSettings
    from convplan.onnx.session.reader import ModelReader
    from convplan.onnx.session.running import RunSettings
    from convplan.onnx.session.saving import SessionCode, SessionModel
    from convplan.onnx.session.session import checked_sizes
    from convplan.shipping.models import c_program

    _check_combination(options)
    is_for_c, progress = options.c is not None, _Progress()
    destination = _destination(options)
    name, threads = checked_name(options.name), thread_count(options.threads)
    sizes = checked_sizes(_sizes(options.size))
    can_hand_back = not (is_for_c or options.no_fallback or options.stream is not None) and is_installed()
    settings = SessionSettings(
        threads, options.algorithm, can_hand_back, sizes, precision=options.precision, reproducible=options.reproducible
    )

    progress.say(f"reading {options.model}")
    source = ModelSource(options.model)
    reader = ModelReader(source, settings)
    try:
        outline = reader.outline()
        _require_apart(destination, source)
        if not (is_for_c or sizes or all(each.can_be_made_up for each in outline.inputs)):
            progress.say(
                "its inputs are not all tensors of numbers with a known rank, so it will compile at its first call"
            )
            settings = settings._replace(sizes=None)
        reader.settings = settings = settings._replace(target=_target(options, outline))
        target = settings.target or host_target()
        if is_for_c:
            require_linux(target)
        progress.say(f"planning and compiling for {target.isa} and {threads} thread{'s' * (threads > 1)}")
        model = SessionModel(source, settings, RunSettings(threads), has_default_threads=options.threads is None)
        if options.stream is not None:
            return _report(_write_stream(model, options, destination, name), progress)
        waits_for_a_call = settings.sizes is None
        code = SessionCode(
            outline, [] if outline.is_all_handed_back or waits_for_a_call else reader.arrangements(None, ())
        )
    except LackingNodes as error:
        if options.stream is not None:
            raise error.with_fix(STREAMS_FIX) from None
        if is_for_c:
            raise error.with_fix("a C object cannot hand them to ONNX Runtime, so use --output") from None
        raise error.with_fix("install onnxruntime, without --no-fallback") from None

    progress.say(f"writing {destination}")
    if is_for_c:
        program = c_program(model, code)
        files = write_files(program, destination, name)
        _describe(program)
    else:
        model.save(destination, code)
        files = [destination]
    return _report(files, progress)


def _check_combination(options: Namespace) -> None:
    if options.features is not None and options.target is None:
        raise DescriptorError("--features goes with --target; give that too")
    if options.stream is None and options.chunk is not None:
        raise DescriptorError("--chunk goes with --stream; give that too")
    if options.stream is not None and options.target is not None and options.c is None:
        raise DescriptorError("a saved stream is compiled for this machine; leave --target out, or write it with --c")


def _write_stream(model: SessionModel, options: Namespace, destination: Path, name: str) -> list[Path]:
    from convplan.onnx.session.streaming import stream_of
    from convplan.shipping.handles import write_c

    stream = stream_of(model, options.stream, options.chunk, model.settings.sizes or {})
    if options.c is not None:
        return write_c(stream, destination, name, target=model.settings.target)
    stream.save(destination)
    return [destination]


def _report(files: Sequence[Path], progress: _Progress) -> int:
    progress.say("done")
    for file in files:
        print(f"wrote {file}, of {file.stat().st_size:,} bytes")
    return 0


class _Progress:
    def __init__(self) -> None:
        self._start = time.monotonic()

    def say(self, activity: str) -> None:
        print(f"convplan: [{time.monotonic() - self._start:5.1f} s] {activity}", file=sys.stderr, flush=True)


def _destination(options: Namespace) -> Path:
    """Checked now, since compiling takes a while."""
    if options.c is not None:
        return checked_path(options.c, "--c")
    file = checked_path(Path(options.model).stem + ".cvp" if options.output is None else options.output, "--output")
    if not os.path.isdir(os.path.dirname(os.path.realpath(file))) or os.path.isdir(file):
        raise DescriptorError(f"cannot write {file}; give --output a file in a folder that exists")
    return file


def _require_apart(destination: Path, source: ModelSource) -> None:
    assert source.file
    own = [source.file, *(source.file.parent / each.location for each in source.external.stretches)]
    if os.path.realpath(destination) in map(os.path.realpath, own):
        raise DescriptorError(f"{destination} is a part of the model itself; give --output another file")


def _sizes(texts: Sequence[str]) -> dict[str, tuple[int, int]]:
    found = {}
    for text in texts:
        key, _, numbers = (each.strip() for each in text.rpartition("="))
        ends = [each.strip() for each in numbers.split(":")]
        if not key or key in found or len(ends) > 2 or not all(each.isdecimal() and len(each) < 20 for each in ends):
            raise DescriptorError(f"--size {shown(text)}; give each axis once, as width=640 or width=32:3000")
        found[key] = int(ends[0]), int(ends[-1])
    return found


def _target(options: Namespace, outline: Outline) -> Any:
    """Only a model that can use dot-product extensions asks for them, so that more processors can run the others."""
    if options.target is None:
        return None
    if options.features is not None:
        features = [each.strip() for each in options.features.split(",")]
        return describe_target(options.target, features=[each for each in features if each not in ("", "none")])
    has_narrow_inputs = any(
        each.dtype is not None and each.dtype.name in ("bfloat16", "int8", "uint8") for each in outline.inputs
    )
    uses_dot_products = outline.has_bytes or has_narrow_inputs or options.precision != "highest"
    return describe_target(options.target, features=None if uses_dot_products else ())


def _describe(program: NativeProgram) -> None:
    for number, size in enumerate(program.sizes):
        multiples = f", in multiples of {size.multiple_of}" if size.multiple_of > 1 else ""
        print(f"sizes[{number}] is {size.name}, from {size.least} to {size.most}{multiples}")
