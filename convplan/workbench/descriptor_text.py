"""Reads a descriptor as Python spells it, such as `PoolDescriptor((8, 64, 56, 56), 3, stride=2)`. Nothing is run."""

from __future__ import annotations

import ast
import inspect
import math
import re
from typing import Any

from convplan.layouts.errors import DescriptorError, shown
from convplan.layouts.layout import Layout
from convplan.problem.descriptor import Descriptor
from convplan.problem.kinds import OPERATIONS

_LONGEST = 4096
_WORDS = {"true": True, "false": False, "none": None, "inf": math.inf}


def _short(name: str) -> str:
    return name.lower().removesuffix("descriptor")


_KINDS: dict[str, type] = {_short(kind.__name__): kind for kind in OPERATIONS}


def is_descriptor(text: str) -> bool:
    return bool(re.match(r"\s*(convplan\.)?[A-Za-z]+\s*\(", text))


def read_descriptor(text: str) -> Descriptor:
    """Names may have any letter case, and leave out `Descriptor`."""
    if len(text) > _LONGEST:
        raise DescriptorError(f"{shown(text)} is too long; a descriptor has at most {_LONGEST} characters")
    try:
        call = ast.parse(text.strip().replace("convplan.", ""), mode="eval").body
        found: Descriptor = _called(call, _KINDS)
    except DescriptorError:
        raise
    except (SyntaxError, TypeError, ValueError, MemoryError, RecursionError) as error:
        cause = error.msg if isinstance(error, SyntaxError) else str(error)[:200]
        raise DescriptorError(
            f"{shown(text)} cannot be read: {cause}; write it like Pool((8, 64, 56, 56), 3, kind='max')"
        ) from None
    return found


def _called(call: ast.expr, kinds: dict[str, type]) -> Any:
    if not (isinstance(call, ast.Call) and isinstance(call.func, ast.Name) and _short(call.func.id) in kinds):
        raise ValueError(f"it must be one call of {', '.join(kind.__name__ for kind in kinds.values())}")
    kind = kinds[_short(call.func.id)]
    arguments = [_value(each) for each in call.args]
    keywords = {str(each.arg).lower(): _value(each.value) for each in call.keywords}
    if len(keywords) < len(call.keywords):
        raise ValueError("a keyword is repeated")
    inspect.signature(kind).bind(*arguments, **keywords)  # for its message, which names the argument
    return kind(*arguments, **keywords)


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
        case ast.Call():
            return _called(node, {"layout": Layout})
    raise ValueError(f"{ast.unparse(node)} is not a number, a string or a list")
