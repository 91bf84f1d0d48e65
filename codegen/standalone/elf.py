"""Joins 64-bit little-endian ELF objects into one, as `ld -r` would. Relocations keep their types, for any ISA."""

from __future__ import annotations

import struct
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

_HEADER, _SECTION = struct.Struct("<16sHHIQQQIHHHHHH"), struct.Struct("<IIQQQQIIQQ")
_SYMBOL, _RELOCATION = struct.Struct("<IBBHQQ"), struct.Struct("<QIIq")
_PROGBITS, _SYMTAB, _STRTAB, _RELA = 1, 2, 3, 4
_WRITE, _ALLOC, _EXECUTE, _INFO_LINK = 1, 2, 4, 0x40
_GLOBAL, _OF_A_SECTION = 0x10, 3  # in the high and low halves of a symbol's `info`
_ALIGNMENT = 64
_OUTPUTS = {_ALLOC | _EXECUTE: ".text", _ALLOC: ".rodata", _ALLOC | _WRITE: ".data.rel.ro"}  # by their flags


class _Section(NamedTuple):
    name: int
    kind: int
    flags: int
    address: int = 0
    offset: int = 0
    size: int = 0
    link: int = 0
    info: int = 0
    alignment: int = 1
    entry_size: int = 0


@dataclass(eq=False)
class _Symbol:
    name: str
    info: int = _GLOBAL
    section: int = 0  # none, until some object defines it
    value: int = 0
    size: int = 0


@dataclass
class _Output:
    number: int
    data: bytearray = field(default_factory=bytearray)
    relocations: list[tuple[int, int, _Symbol, int]] = field(default_factory=list)  # place, type, symbol and addend


def joined(objects: Mapping[str, bytes], exported: Collection[str]) -> bytes:
    """Each object's key goes before the names that it defines. Only the `exported` names are seen from outside."""
    linker = _Linker()
    for prefix, data in objects.items():
        linker.add(prefix, data)
    return linker.written(next(iter(objects.values())), exported)


class _Linker:
    def __init__(self) -> None:
        self._outputs = {flags: _Output(number) for number, flags in enumerate(_OUTPUTS, 1)}
        self._locals: list[_Symbol] = []
        self._globals: dict[str, _Symbol] = {}

    def add(self, prefix: str, data: bytes) -> None:
        *_, start, _, _, _, _, _, count, _ = _HEADER.unpack_from(data)
        sections = [_Section(*_SECTION.unpack_from(data, start + number * _SECTION.size)) for number in range(count)]
        contents = [data[each.offset : each.offset + each.size] for each in sections]
        places = {}
        for number, section in enumerate(sections):
            if section.flags & _ALLOC:
                assert section.kind == _PROGBITS and section.alignment <= _ALIGNMENT
                output = self._outputs[section.flags & (_WRITE | _ALLOC | _EXECUTE)]
                output.data += bytes(-len(output.data) % _ALIGNMENT)
                places[number] = output, len(output.data)
                output.data += contents[number]
        (table,) = (number for number, section in enumerate(sections) if section.kind == _SYMTAB)
        symbols = list(self._symbols(prefix, contents[table], contents[sections[table].link], places))
        for section, entries in zip(sections, contents, strict=True):
            if section.kind == _RELA and section.info in places:
                output, offset = places[section.info]
                for place, kind, symbol, addend in _RELOCATION.iter_unpack(entries):
                    output.relocations.append((offset + place, kind, symbols[symbol], addend))

    def _symbols(
        self, prefix: str, table: bytes, names: bytes, places: Mapping[int, tuple[_Output, int]]
    ) -> Iterator[_Symbol]:
        for start, info, _, section, value, size in _SYMBOL.iter_unpack(table):
            name, is_defined = names[start : names.index(0, start)].decode(), section in places
            if info >= _GLOBAL:
                name = prefix + name if is_defined else name
                symbol = self._globals.setdefault(name, _Symbol(name))
            else:
                symbol = _Symbol(name)
                self._locals += [symbol] * is_defined
            if is_defined:  # a section's own symbol becomes a plain one, since that section no longer starts there
                output, offset = places[section]
                symbol.info = 0 if info == _OF_A_SECTION else info % _GLOBAL
                symbol.section, symbol.value, symbol.size = output.number, offset + value, size
            yield symbol

    def written(self, example: bytes, exported: Collection[str]) -> bytes:
        """The object file. Its header is like that of the `example`."""
        seen = [each for each in self._globals.values() if not each.section or each.name in exported]
        hidden = [_Symbol("", 0), *self._locals, *(each for each in self._globals.values() if each not in seen)]
        numbers = {symbol: number for number, symbol in enumerate([*hidden, *seen])}
        names, file = bytearray(1), bytearray(_HEADER.size)
        sections = [_Section(0, 0, 0, alignment=0)]

        def named(name: str) -> int:
            names.extend(name.encode() + b"\0")
            return len(names) - len(name.encode()) - 1

        def add(name: int, kind: int, flags: int, data: bytes | bytearray, **fields: int) -> None:
            file.extend(bytes(-len(file) % _ALIGNMENT))
            sections.append(_Section(name, kind, flags, 0, len(file), len(data), **fields))
            file.extend(data)

        table = b"".join(
            _SYMBOL.pack(named(each.name), each.info | _GLOBAL * (each in seen), 0, each.section, each.value, each.size)
            for each in numbers
        )
        for flags, output in self._outputs.items():
            add(named(_OUTPUTS[flags]), _PROGBITS, flags, output.data, alignment=_ALIGNMENT)
        of_symbols, of_names = len(sections), len(sections) + len(self._outputs) + 2
        add(named(".symtab"), _SYMTAB, 0, table, link=of_names, info=len(hidden), alignment=8, entry_size=_SYMBOL.size)
        for flags, output in self._outputs.items():
            rows = [
                _RELOCATION.pack(place, kind, numbers[symbol], more) for place, kind, symbol, more in output.relocations
            ]
            links = {"link": of_symbols, "info": output.number, "alignment": 8, "entry_size": _RELOCATION.size}
            add(named(f".rela{_OUTPUTS[flags]}"), _RELA, _INFO_LINK, b"".join(rows), **links)
        add(named(".note.GNU-stack"), _PROGBITS, 0, b"")  # without it, a linker makes the stack executable
        add(named(".strtab"), _STRTAB, 0, names)
        file.extend(bytes(-len(file) % _ALIGNMENT))
        header = list(_HEADER.unpack_from(example))
        header[6], header[12], header[13] = len(file), len(sections), of_names
        file[: _HEADER.size] = _HEADER.pack(*header)
        return bytes(file) + b"".join(_SECTION.pack(*each) for each in sections)
