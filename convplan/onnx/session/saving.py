"""A session's part of a saved file.

The model's sections are the ONNX file, the list of its stretches of external data in JSON, and those stretches. The
code's are the outline and the arrangements, as the disk cache holds them.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from convplan.codegen.targets.cpu import host_target
from convplan.execution.encoding import decoded, encoded
from convplan.execution.saved_file import Build, Saved, write_saved
from convplan.onnx.reading.source import ModelSource, Stretch
from convplan.onnx.session.image import Outline, SessionSettings
from convplan.onnx.session.running import RunSettings
from convplan.onnx.session.store import SOURCE


class SessionCode(NamedTuple):
    outline: Outline
    arrangements: Sequence[bytes]

    @classmethod
    def in_file(cls, saved: Saved) -> SessionCode:
        return cls(decoded(saved.code[0]), list(map(bytes, saved.code[1:])))


class SessionModel(NamedTuple):
    """All that a session is opened from."""

    source: ModelSource
    settings: SessionSettings
    how: RunSettings
    is_steady: bool = False  # whether equal calls must give equal bits
    has_default_threads: bool = False

    @classmethod
    def in_file(cls, saved: Saved, threads: int, has_runtime: bool) -> SessionModel:
        data, listed, *stretches = saved.model
        source, options = ModelSource(b""), saved.options
        source.data = data  # without a copy
        for stretch, part in zip(json.loads(bytes(listed)), stretches, strict=True):
            source.external.stretches[Stretch(*stretch)] = bytes(part)
        sizes = options["sizes"] and {key: (least, most) for key, (least, most) in options["sizes"].items()}
        can_hand_back = options["fallback"] and has_runtime
        settings = SessionSettings(threads, options["algorithm"], can_hand_back, sizes, precision=options["precision"])
        settings = settings._replace(reproducible=options.get("reproducible", False))
        how = RunSettings(threads, options["flush_subnormals"], options["arena"], options["spinning"])
        return cls(source, settings, how, options["deterministic"], options["threads"] is None)

    def save(self, path: Any, code: SessionCode) -> None:
        settings, stretches = self.settings, self.source.external.stretches
        options = {
            "threads": None if self.has_default_threads else settings.threads,
            "algorithm": settings.algorithm,
            "precision": settings.precision,
            "reproducible": settings.reproducible,
            "fallback": settings.can_hand_back,
            "sizes": settings.sizes,
            "flush_subnormals": self.how.flushes,
            "arena": self.how.has_arena,
            "spinning": self.how.spins,
            "deterministic": self.is_steady,
        }
        build = Build.of(SOURCE, settings.target or host_target(), bool(settings.target), settings.threads)
        model = [self.source.data, json.dumps(list(stretches)).encode(), *stretches.values()]
        write_saved(path, "session", options, build, model, [encoded(code.outline), *code.arrangements])
