"""Writes and parses a descriptor in Python's syntax, such as `PoolDescriptor((8, 64, 56, 56), 3)`. No code is run."""

from __future__ import annotations

import ast
import inspect
import math
import operator
import re
from collections.abc import Collection, Mapping
from typing import Any

from convplan.codegen.ir.sizes import Size, larger, ranges_in, smaller, varies
from convplan.layouts.errors import DescriptorError, shown
from convplan.layouts.layout import Layout

_LONGEST = 16384
_WORDS = {"true": True, "false": False, "none": None, "inf": math.inf}
# The operations of a formula over sizes.
_ARITHMETIC: dict[type, Any] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}
_EXTREMES = {"min": smaller, "max": larger}


def _short(name: str) -> str:
    return name.lower().removesuffix("descriptor")


def is_descriptor(text: str) -> bool:
    return bool(re.match(r"\s*(convplan\.)?[A-Za-z]+\s*\(", text))


def with_ranges(text: str, desc: object) -> str:
    """The text of `desc` with each `Size` spelt out, since its name alone does not give its range."""
    sizes = {}
    for name, least, most, typical, step in ranges_in(desc):
        multiples = f", multiple_of={step}" if step > 1 else ""
        sizes[name] = f"Size({name!r}, {least}, {most}, typical={typical}{multiples})"
    # The pattern matches a word that is not a string, a keyword or a call.
    return re.sub(r"(?<!['\w])\w+(?![\w'=(])", lambda word: sizes.get(word[0], word[0]), text) if sizes else text


def parsed(text: str, kinds: Collection[type], defaults: Mapping[str, Any], overrides: Mapping[str, Any]) -> Any:
    """The descriptor, of one of `kinds`, that `text` spells. Names may have any case, and leave out `Descriptor`."""
    if len(text) > _LONGEST:
        raise DescriptorError(f"{shown(text)} is too long; a descriptor has at most {_LONGEST} characters")
    try:
        call = ast.parse(text.strip().replace("convplan.", ""), mode="eval").body
        return _called(call, kinds, defaults, overrides)
    except DescriptorError:
        raise
    except (SyntaxError, TypeError, ValueError, MemoryError, RecursionError) as error:
        cause = error.msg if isinstance(error, SyntaxError) else str(error)[:200]
        raise DescriptorError(
            f"{shown(text)} cannot be read: {cause}; write it like "
            "Conv((8, 64, Size('length', 16, 400)), (32, 64, 3), padding='same')"
        ) from None


def _called(call: ast.expr, kinds: Collection[type], defaults: Mapping[str, Any], overrides: Mapping[str, Any]) -> Any:
    by_name = {_short(kind.__name__): kind for kind in kinds}
    if not (isinstance(call, ast.Call) and isinstance(call.func, ast.Name) and _short(call.func.id) in by_name):
        raise ValueError(f"it must be one call of {', '.join(kind.__name__ for kind in kinds)}")
    kind = by_name[_short(call.func.id)]
    arguments = [_value(each) for each in call.args]
    keywords = {str(each.arg).lower(): _value(each.value) for each in call.keywords}
    if len(keywords) < len(call.keywords):
        raise ValueError("a keyword is repeated")
    given = inspect.signature(kind).bind(*arguments, **keywords).arguments
    return kind(**{**defaults, **given, **overrides})


def _value(node: ast.expr) -> Any:
    match node:
        case ast.Constant(value):
            return value
        case ast.Tuple(items) | ast.List(items):
            return tuple(_value(item) for item in items)
        case ast.UnaryOp(ast.USub(), operand):
            return -_value(operand)
        case ast.Name(word):  # a shell may have taken a string's quotes
            return _WORDS.get(word.lower(), word)
        case ast.BinOp(left, operation, right) if type(operation) in _ARITHMETIC:
            if operands := _of_a_formula(left, right):
                return _ARITHMETIC[type(operation)](*operands)
        case ast.Call(ast.Name("min" | "max" as name), [left, right], []):
            if operands := _of_a_formula(left, right):
                return _EXTREMES[name](*operands)
        case ast.Call():
            return _called(node, (Layout, Size), {}, {})
    raise ValueError(f"{ast.unparse(node)} is not a number, a string or a list")


def _of_a_formula(*nodes: ast.expr) -> list[Any]:
    """The operands, if they are whole numbers and at least one `Size`."""
    values = [_value(node) for node in nodes]
    return values if varies(*values) and all(isinstance(value, int | Size) for value in values) else []
