"""Keeps what is slow to make, such as machine code, on disk for later processes.

An entry is a file named after its key: a checksum, then the bytes. It is renamed into place, so racing processes need
no lock. Whatever is wrong with an entry or with the folder, the bytes are simply made again.
"""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import json
import os
import stat
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import platformdirs

from convplan.codegen.index import Index
from convplan.layouts.errors import DescriptorError, shown

_DEFAULT_MEGABYTES = 256
# Each subfolder keeps to its own share of the limit, so a write lists only a part of the cache.
_SHARDS = "0123456789abcdef"
_DISK_BLOCK = 4096
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def _library_digest() -> bytes:
    total, root = hashlib.sha256(), os.path.dirname(os.path.dirname(__file__))
    for path, subfolders, names in os.walk(root, followlinks=True):
        subfolders[:] = sorted(set(subfolders) - {"__pycache__"})
        for name in sorted(names):
            with contextlib.suppress(OSError), open(os.path.join(path, name), "rb") as file:
                total.update(name.encode() + file.read())
    return total.digest()


# Taken on import, so that an upgrade under a running process cannot pass its old code off as new.
_LIBRARY = _library_digest()


def folder() -> Path:
    """The home of compiled kernels and saved tuning."""
    return Path(os.path.expanduser(os.environ.get("CONVPLAN_CACHE_DIR") or platformdirs.user_cache_dir("convplan")))


def limit() -> int:
    """The most bytes that compiled kernels may take."""
    text = os.environ.get("CONVPLAN_CACHE_MB", "").strip() or str(_DEFAULT_MEGABYTES)
    if not text.isdecimal() or len(text) > 12:
        raise DescriptorError(f"CONVPLAN_CACHE_MB is {shown(text)}; use a whole number of megabytes, or 0 for no cache")
    return int(text) << 20


def cached(key: Sequence[object], make: Callable[[], bytes]) -> bytes:
    """What `make` returns, or returned before under an equal key and the same source of this library.

    The key holds everything else that shapes the result, the compiler's version included.
    """
    room = limit() // len(_SHARDS)
    if not room:
        return make()
    name = digest(key)
    path = folder() / "kernels" / name[0] / name
    data = _read(path, room)
    if data is None:
        data = make()
        with contextlib.suppress(OSError):
            _write(path, data, room)
    return data


def digest(key: Sequence[object]) -> str:
    """The same in every process. A key is made of JSON values, sets, indices and dataclasses, such as programs."""
    return hashlib.sha256(_LIBRARY + json.dumps(key, default=plain, sort_keys=True).encode()).hexdigest()


def usage() -> tuple[int, int]:
    """(entries, bytes)"""
    sizes = [size for shard in _SHARDS for _, size, _ in _entries(folder() / "kernels" / shard)]
    return len(sizes), sum(sizes)


def clear() -> None:
    for shard in _SHARDS:
        _trim(folder() / "kernels" / shard, 0)


def make_folder(path: Path) -> None:
    """Unlike `Path.mkdir`, this keeps the parents that it makes private too."""
    for part in reversed([part for part in (path, *path.parents) if not part.exists()]):
        part.mkdir(0o700, exist_ok=True)


def write_whole(path: Path, data: bytes, *, mode: int = 0o600, durable: bool = False) -> None:
    """Readers see the old file or the new one, never a part. If `durable`, that holds after a power cut too."""
    draft = path.with_name(f"{path.name}.{os.urandom(6).hex()}.tmp")
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.write(data)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def plain(value: Any) -> Any:
    """What stands in JSON for a value that it lacks."""
    if isinstance(value, Index):
        return [value.constant, *((weight, *term.key) for term, weight in value.terms.items())]
    if isinstance(value, set | frozenset):
        return sorted(value)
    return [type(value).__name__, *(getattr(value, field.name) for field in dataclasses.fields(value))]


def _checksum(path: Path, data: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + data).digest()


def _read(path: Path, room: int) -> bytes | None:
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            status = os.fstat(file.fileno())
            # This is code that will be run, so nobody else may have been able to write it.
            if status.st_uid != os.geteuid() or status.st_mode & 0o022 or not stat.S_ISREG(status.st_mode):
                return None
            checksum, data = file.read(_CHECKSUM_BYTES), file.read(min(status.st_size, room))
    except OSError:
        return None
    if checksum != _checksum(path, data):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # the least recently used go first
    return data


def _write(path: Path, data: bytes, room: int) -> None:
    if _on_disk(_CHECKSUM_BYTES + len(data)) <= room:
        make_folder(path.parent)
        write_whole(path, _checksum(path, data) + data)
        _trim(path.parent, room)


def _trim(shard: Path, room: int) -> None:
    for _, size, path in sorted(_entries(shard), reverse=True):
        room -= size
        if room < 0:
            Path(path).unlink(missing_ok=True)


def _entries(shard: Path) -> Iterator[tuple[int, int, str]]:
    """(time of last use, bytes, path), also of drafts that a crash left behind."""
    with contextlib.suppress(OSError), os.scandir(shard) as listing:
        for entry in listing:
            with contextlib.suppress(OSError):  # another process has just removed it
                status = entry.stat(follow_symlinks=False)
                yield status.st_mtime_ns, _on_disk(status.st_size), entry.path


def _on_disk(size: int) -> int:
    return max(size + -size % _DISK_BLOCK, _DISK_BLOCK)
