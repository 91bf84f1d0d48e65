"""Adds convplan's modules to the tables of `torch.ao.quantization`, which looks modules up by their exact class."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from convplan.layouts.errors import UnsupportedError
from convplan.torch import private
from convplan.torch.eager.conversion import convert, revert
from convplan.torch.eager.modules import REPLACEMENTS


def register() -> None:
    """Add entries for our classes, and change no other. If the tables are missing, make quantisation raise instead."""
    try:
        fusers, *tables = private.quantisation_tables()
    except UnsupportedError:
        for ours in REPLACEMENTS.values():  # `prepare` reads this attribute, and would else skip the module in silence
            ours.qconfig = property(lambda module: private.quantisation_tables())  # type: ignore[attr-defined]
        return
    for (first, *others), fuse in list(fusers.items()):
        if first in REPLACEMENTS:
            fusers[REPLACEMENTS[first], *others] = _fusing_ours(fuse)
    for table in tables:
        table |= {ours: _FromOurs(table[theirs]) for theirs, ours in REPLACEMENTS.items() if theirs in table}


def _fusing_ours(fuse: Callable[..., Any]) -> Callable[..., Any]:
    def fuse_ours(is_qat: bool, conv: Any, *others: Any) -> Any:
        options = {"algorithm": conv.algorithm, "precision": conv.precision, "reproducible": conv.reproducible}
        try:
            fused = fuse(is_qat, revert(conv), *others)
        finally:
            convert(conv, **options)
        if is_qat:  # the next step checks the class of the convolution inside, and replaces it anyway
            return revert(fused)
        return convert(fused, **options)

    return fuse_ours


class _FromOurs:
    """Takes the place of a quantised class in a table, and gives it the PyTorch module that it insists on."""

    def __init__(self, quantised: Any) -> None:
        self._quantised = quantised

    def from_float(self, module: Any, use_precomputed_fake_quant: bool = False) -> Any:
        return self._quantised.from_float(revert(module), use_precomputed_fake_quant=use_precomputed_fake_quant)
