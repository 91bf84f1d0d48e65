"""Keeps what is slow to make, such as machine code, on disk for later processes.

An entry is a file named after its key: a checksum, then the bytes. It is renamed into place, so racing processes need
no lock. Whatever is wrong with an entry or with the folder, the bytes are simply made again.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import hashlib
import json
import os
import stat
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple

from convplan import layouts
from convplan.codegen.ir.index import Index, index
from convplan.codegen.ir.sizes import Size
from convplan.layouts.errors import DescriptorError, shown

_DEFAULT_MEGABYTES = 256
# Each subfolder keeps to its own share of the limit, so a write lists only a part of the cache.
_SHARDS = "0123456789abcdef"
_DISK_BLOCK = 4096
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_DRAFT_DIGITS = 12
_REPLACE_TRIES, _REPLACE_PAUSE_SECONDS = 40, 0.05
_held: ContextVar[dict[str, bytes] | None] = ContextVar("held", default=None)
_warned: set[Path] = set()


class Entry(NamedTuple):
    """The arguments of `cached`."""

    key: Sequence[object]
    make: Callable[[], bytes]


def source_digest(*places: Path) -> str:
    """A digest of the files in these places. Take it on import, or an upgrade could pass old code off as new."""
    total = hashlib.sha256()
    for place in places:
        for path in sorted(_source_files(place)):
            with contextlib.suppress(OSError), open(path, "rb") as file:
                total.update(os.path.basename(path).encode() + file.read())
    return total.hexdigest()


def _source_files(place: Path) -> Iterator[str]:
    if place.is_file():
        yield str(place)
    for folder, _, names in os.walk(place):
        if os.path.basename(folder) != "__pycache__":
            yield from (os.path.join(folder, name) for name in names)


# All the source between a program and machine code. What makes a program is for the caller's key to cover.
_EMITTERS = source_digest(Path(__file__).parents[1], Path(layouts.__file__).parent).encode()


def folder() -> Path:
    """The home of compiled kernels and saved tuning."""
    if chosen := os.environ.get("CONVPLAN_CACHE_DIR"):
        return with_home(chosen)
    import platformdirs

    return platformdirs.user_cache_path("convplan")


def with_home(name: str | os.PathLike[str]) -> Path:
    """Expand `~` and `~user`, but not a name such as "~old.json", for which Windows would make up a home."""
    first = "".join(Path(name).parts[:1])
    is_home = first == "~" or os.path.isdir(os.path.expanduser(first))
    return Path(os.path.expanduser(name) if is_home else name)


def limit() -> int:
    """The most bytes that compiled kernels may take."""
    text = os.environ.get("CONVPLAN_CACHE_MB", "").strip() or str(_DEFAULT_MEGABYTES)
    if not text.isdecimal() or len(text) > 12:
        raise DescriptorError(f"CONVPLAN_CACHE_MB is {shown(text)}; use a whole number of megabytes, or 0 for no cache")
    return int(text) << 20


def cached(key: Sequence[object], make: Callable[[], bytes]) -> bytes:
    """The bytes stored under `key`. On a cache miss, `make` produces them.

    The source of the emitters is always part of the key. The caller's key must cover everything else that shapes the
    result, the compiler's version included.
    """
    name = digest(key)
    data = stored(name)
    if data is None:
        data = make()
        keep(name, data)
    if (held := _held.get()) is not None:
        held[name] = data
    return data


def keep(name: str, data: bytes) -> None:
    """Write the entry whose key has this digest, if there is room for it. It replaces any that is there."""
    with contextlib.suppress(OSError):
        _write(_path(name), data, _room())


def stored(name: str) -> bytes | None:
    """The entry whose key has this digest, if there is one."""
    if (held := _held.get()) and name in held:
        return held[name]
    room = _room()
    return _read(_path(name), room) if room else None


@contextlib.contextmanager
def in_memory() -> Iterator[dict[str, bytes]]:
    """Inside this context, the thread also keeps entries in a dict by their digests, and looks there first."""
    held: dict[str, bytes] = {}
    token = _held.set(held)
    try:
        yield held
    finally:
        _held.reset(token)


def digest(key: Sequence[object]) -> str:
    """A key's name, the same in every process. A key is made of JSON values, sets, indices and dataclasses."""
    return hashlib.sha256(_EMITTERS + json.dumps(key, default=plain, sort_keys=True).encode()).hexdigest()


def usage() -> tuple[int, int]:
    """The number of entries in the cache, and their bytes."""
    sizes: list[int] = []
    for shard in _SHARDS:
        sizes += [size for _, size, _ in _entries(folder() / "kernels" / shard)]
    return len(sizes), sum(sizes)


def clear() -> None:
    for shard in _SHARDS:
        _trim(folder() / "kernels" / shard, 0)


def make_folder(path: Path) -> None:
    """Unlike `Path.mkdir`, this keeps the parents that it makes private too."""
    missing = [part for part in (path, *path.parents) if not part.exists()]
    for part in reversed(missing):
        part.mkdir(0o700, exist_ok=True)


def write_whole(path: Path, *chunks: bytes | memoryview, mode: int = 0o600, durable: bool = False) -> None:
    """Readers see the old file or the new one, never a part. If `durable`, that holds after a power cut too.

    Drafts that killed writers left of this file are removed. So of two writers at once, the earlier may get an OSError.
    """
    for other in path.parent.glob(f"*.{'[0-9a-f]' * _DRAFT_DIGITS}.tmp"):  # one pattern, so it is compiled once
        if Path(other.stem).stem == path.name:
            _remove(other)
    draft = path.with_name(f"{path.name}.{os.urandom(_DRAFT_DIGITS // 2).hex()}.tmp")
    try:
        with open(draft, "xb", opener=functools.partial(os.open, mode=mode)) as file:
            file.writelines(chunks)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        _replace(draft, path, tries=_REPLACE_TRIES if durable else 1)
    finally:
        _remove(draft)


def plain(value: Any) -> Any:
    """The JSON form of a value that `json` cannot write by itself."""
    if isinstance(value, Index | Size):
        value = index(value)
        return [value.constant, *((weight, *term.key) for term, weight in value.terms.items())]
    if isinstance(value, set | frozenset):
        return sorted(value)
    return [type(value).__name__, *(getattr(value, field.name) for field in dataclasses.fields(value))]


def _room() -> int:
    """The most bytes that one shard may hold."""
    return limit() // len(_SHARDS)


def _path(name: str) -> Path:
    return folder() / "kernels" / name[0] / name


def _checksum(path: Path, data: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + data).digest()


def _replace(draft: Path, path: Path, tries: int) -> None:
    """Rename the draft into place. Windows refuses while a reader has the old file open, so this retries."""
    for _ in range(tries - 1):
        try:
            draft.replace(path)
            return
        except PermissionError:
            time.sleep(_REPLACE_PAUSE_SECONDS)
    draft.replace(path)


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):  # it is gone already, or on Windows another process has it open
        path.unlink()


def _open_without_waiting(path: str, flags: int) -> int:
    """A named pipe in an entry's place would wait for a writer. Windows has neither such pipes nor the flag."""
    return os.open(path, flags | getattr(os, "O_NONBLOCK", 0))


def _is_private(status: os.stat_result) -> bool:
    """Whether only this user can have written the file. An entry is code that will be run."""
    if not hasattr(os, "geteuid"):
        return True  # Windows has no owner or mode bits to read here; the folder's access list guards its files
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _read(path: Path, room: int) -> bytes | None:
    try:
        with open(path, "rb", opener=_open_without_waiting) as file:
            status = os.fstat(file.fileno())
            if not stat.S_ISREG(status.st_mode):
                return None
            if not _is_private(status):
                _warn_once(folder(), "another user owns or may write its files, which hold code that would be run")
                return None
            checksum = file.read(_CHECKSUM_BYTES)
            data = file.read(min(status.st_size, room))
    except PermissionError:
        if hasattr(os, "geteuid"):  # Windows also raises this while another process replaces the file
            _warn_once(folder(), "this user may not read it")
        return None
    except OSError:
        return None
    if checksum != _checksum(path, data):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # the least recently used go first
    return data


def _warn_once(place: Path, reason: str) -> None:
    if place not in _warned:
        _warned.add(place)
        warnings.warn(
            f"convplan ignores the kernel cache in {place}, so it compiles again: {reason}. "
            "Fill the cache as the user who runs the program, or set CONVPLAN_CACHE_DIR to a folder of that user's",
            stacklevel=1,
        )


def _write(path: Path, data: bytes, room: int) -> None:
    if _on_disk(_CHECKSUM_BYTES + len(data)) <= room:
        make_folder(path.parent)
        write_whole(path, _checksum(path, data) + data)
        _trim(path.parent, room)


def _trim(shard: Path, room: int) -> None:
    for _, size, path in sorted(_entries(shard), reverse=True):
        room -= size
        if room < 0:
            _remove(Path(path))


def _entries(shard: Path) -> Iterator[tuple[int, int, str]]:
    """The time of last use, the bytes and the path of each file, drafts that a crash left behind included."""
    with contextlib.suppress(OSError), os.scandir(shard) as listing:
        for entry in listing:
            with contextlib.suppress(OSError):  # another process has just removed it
                status = entry.stat(follow_symlinks=False)
                yield status.st_mtime_ns, _on_disk(status.st_size), entry.path


def _on_disk(size: int) -> int:
    return max(size + -size % _DISK_BLOCK, _DISK_BLOCK)
