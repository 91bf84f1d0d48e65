"""Keeps a model's outline and arrangements in the disk cache, under the digest of the model's bytes."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Sequence
from pathlib import Path

from convplan.codegen.compiling import cache
from convplan.codegen.cpu.jit import COMPILER
from convplan.codegen.targets.cpu import host_target
from convplan.execution.encoding import decoded, encoded
from convplan.onnx.reading.source import ModelSource
from convplan.onnx.session.image import Outline, SessionSettings
from convplan.planning import tuning_file

_PACKAGES = ("execution", "frontend", "memory", "network", "onnx", "planning", "problem", "solvers")
SOURCE = cache.digest([cache.source_digest(*(Path(__file__).parents[2] / name for name in _PACKAGES))])
_PART_BYTES = 1 << 20  # an arrangement is stored in parts, since one entry may take only a sixteenth of the cache

Parts = list[str]  # the digests of the entries that hold one arrangement


class ModelStore:
    def __init__(self, source: ModelSource, settings: SessionSettings, read: Callable[[], Outline]) -> None:
        """`read` makes the outline, if the cache lacks it."""
        self._source = source
        key = SOURCE, hashlib.sha256(source.data).hexdigest(), settings.can_hand_back, settings.fed_initializers
        self.outline = self._outline(cache.digest(("outline", *key)), read)
        machine = COMPILER, host_target(), tuning_file.fingerprint(), tuning_file.calibration_fingerprint()
        self._index = cache.digest(("arrangements", *key, source.external.digest(), *machine, settings))

    def arrangements(self) -> list[tuple[Parts, bytes]]:
        """The encoded arrangements that the latest session kept, less any that the cache has dropped since."""
        found = []
        for names in json.loads(cache.stored(self._index) or b"[]"):
            parts = [part for name in names if (part := cache.stored(name)) is not None]
            if len(parts) == len(names):
                found.append((names, b"".join(parts)))
        return found

    def write(self, arrangement: bytes) -> Parts:
        if len(arrangement) > cache.limit() // 2:
            return []
        whole, names = hashlib.sha256(arrangement).hexdigest(), []
        for start in range(0, len(arrangement), _PART_BYTES):
            names.append(cache.digest(("part", whole, start)))
            cache.keep(names[-1], arrangement[start : start + _PART_BYTES])
        return names

    def keep_only(self, arrangements: Sequence[Parts]) -> None:
        cache.keep(self._index, json.dumps([each for each in arrangements if each]).encode())

    def _outline(self, name: str, read: Callable[[], Outline]) -> Outline:
        external = self._source.external
        if data := cache.stored(name):
            stretches, digest, outline = decoded(data)
            for stretch in stretches:
                external.read(stretch)
            if external.digest() == digest:
                return outline  # type: ignore[no-any-return]
        outline = read()
        cache.keep(name, encoded((list(external.stretches), external.digest(), outline)))
        return outline
