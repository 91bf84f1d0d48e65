"""Converts a user's subclass of a PyTorch convolution, and tells from its code whether it would reach ours."""

from __future__ import annotations

import contextlib
import dis
import functools
import inspect
import itertools
import types
from collections.abc import Iterator
from typing import Any

from convplan.layouts.stored import reduced, stored
from convplan.torch.eager import functional
from convplan.torch.eager.modules import REPLACEMENTS

_CONVOLUTIONS = ("convolution", *functional.NAMES)


@functools.cache
def on_convplan(subclass: type) -> type:
    """Make a class of the same name, whose `super()` calls arrive at convplan's module before PyTorch's."""

    def reduce(module: Any, protocol: int) -> Any:
        # The new class cannot be imported, so a pickle names the user's, and `_BlankModule` extends it again.
        make, arguments, *state = super(made, module).__reduce_ex__(max(protocol, 2))
        if arguments == (made,):
            make, arguments = reduced("torch.convert subclass", {"subclass": subclass})
        return make, arguments, *state

    members = {"__module__": __name__, "__reduce_ex__": reduce, "_converted_from": subclass, "_may_pad_before": True}
    bases = subclass, REPLACEMENTS[pytorch_base(subclass)]
    made: Any = types.new_class(subclass.__name__, bases, exec_body=lambda namespace: namespace.update(members))
    return made  # type: ignore[no-any-return]


@stored("torch.convert subclass")
class _BlankModule:
    @staticmethod
    def _from_state(subclass: type) -> Any:
        return object.__new__(on_convplan(subclass))


def converted_from(kind: type) -> type | None:
    """The user's class, if `on_convplan` made `kind`."""
    return vars(kind).get("_converted_from")


def pytorch_base(kind: type) -> Any:
    """The convolution of `torch.nn` that `kind` derives from, or None."""
    return next((base for base in kind.__mro__ if base in REPLACEMENTS), None)


def reaches_pytorch(subclass: type) -> bool:
    """Whether the code of its `forward` leads to the method that convplan's module replaces."""
    return _replaced_method(subclass) in _reachable(subclass)


def own_convolution(subclass: type) -> str | None:
    """The name of a convolution function that the code of its `forward` calls by itself, if there is one."""
    for function in _reachable(subclass):
        if not _is_pytorchs(function):
            for holder, name in _names(function.__code__):
                if name in _CONVOLUTIONS and holder != "self":
                    return name
    return None


def _replaced_method(subclass: type) -> Any:
    base = pytorch_base(subclass)
    return base.forward if "Transpose" in base.__name__ else base._conv_forward


def _reachable(subclass: type) -> list[Any]:
    """The Python functions that `forward` can lead to, going by the names in their code."""
    found: list[Any] = []
    waiting = [(inspect.getattr_static(subclass, "forward"), None)]
    while waiting:
        function, owner = waiting.pop()
        if inspect.isfunction(function) and function not in found:
            found.append(function)
            owner = _owner(subclass, function) or owner
            waiting += [(callee, owner) for callee in _callees(subclass, function, owner)]
    return found


def _callees(subclass: Any, function: Any, owner: Any) -> Iterator[Any]:
    """Yield what `function` may call. `owner` is the class whose method it is, or was reached from."""
    bases = {base.__name__: base for base in subclass.__mro__}
    for holder, name in _names(function.__code__):
        if holder is None and not _is_pytorchs(function):
            yield function.__globals__.get(name)
        elif holder == "super" and owner:
            yield getattr(super(owner, subclass), name, None)
        elif holder == "self":
            yield getattr(subclass, name, None)
        elif holder in bases:
            method = getattr(bases[holder], name, None)
            # A call such as `nn.Conv2d._conv_forward(self, ...)` goes past convplan's module.
            if method is not _replaced_method(subclass):
                yield method
    for cell in function.__closure__ or ():  # such as the function that a decorator wraps
        with contextlib.suppress(ValueError):  # the variable has no value
            yield cell.cell_contents


def _owner(subclass: type, function: Any) -> Any:
    for base in subclass.__mro__:
        if any(member is function for member in vars(base).values()):
            return base
    return None


def _names(code: types.CodeType) -> Iterator[tuple[str | None, str]]:
    """Yield (holder, name) for each global and attribute that `code` or its inner functions use, as in `holder.name`.

    A global has None. The first argument counts as "self", and in code that uses `super`, a call's result as "super".
    """
    instructions = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    for before, instruction in itertools.pairwise(instructions):
        if instruction.opname == "LOAD_GLOBAL":
            yield None, instruction.argval
        elif instruction.opname == "LOAD_SUPER_ATTR":
            yield "super", instruction.argval
        elif instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            if before.opname == "CALL" and "super" in code.co_names:
                yield "super", instruction.argval
            elif before.argval in code.co_varnames[:1]:
                yield "self", instruction.argval
            else:
                yield str(before.argval), instruction.argval
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)


def _is_pytorchs(function: Any) -> bool:
    return str(function.__globals__.get("__name__")).partition(".")[0] == "torch"
