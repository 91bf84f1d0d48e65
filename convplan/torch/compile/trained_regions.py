"""A region with gradients: runs fwd, keeps what bwd needs, and runs that for the outputs that are used."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from convplan.codegen.ir.index import round_up
from convplan.memory.arrays import Array, allocate
from convplan.network.building.graph import SAVED
from convplan.network.running.compiled import CompiledNetwork
from convplan.torch import private
from convplan.torch.compile.history import with_history
from convplan.torch.compile.regions import AtenRegion, BoundRegion, TensorForm, form_of
from convplan.torch.compile.workspaces import SharedWorkspace

_regions: weakref.WeakValueDictionary[int, TrainedRegion] = weakref.WeakValueDictionary()  # all, by their ids
_signatures: weakref.WeakKeyDictionary[CompiledNetwork, int] = weakref.WeakKeyDictionary()
_signed_on_card: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()  # by storage. To read one would wait
_SIGNATURE_BYTES = 8


def release_spare_memory() -> None:
    for reference in _regions.valuerefs():  # a list, which another thread cannot change
        if region := reference():
            region._spare.clear()


class TrainedRegion(BoundRegion):
    def __init__(self, region: AtenRegion, workspace: SharedWorkspace, constants: Mapping[Any, Any]) -> None:
        super().__init__(region, workspace, constants)
        self._spare: dict[str, Array] = {}  # one at most, for all sizes. A dict's `pop` is safe between threads
        _regions[id(self)] = self

    def __call__(self, *given: Any) -> Any:
        region, trained = self.region, tuple([tensor.requires_grad for tensor in given])
        if not any(trained):
            return super().__call__(*given)
        with torch.no_grad():
            inputs = self.fitted(given)
            network = self.network(trained)
            saved = self._new_saved(network)
            outputs = self.forward(network, inputs, **{SAVED: saved})
        # Detached, the outputs that are kept do not come to hold their own history.
        tensors = [*inputs, *(each.detach() for each in outputs), saved]
        by_name = zip([*region.input_names, *region.output_names, SAVED], tensors, strict=True)
        needed = {name: tensor for name, tensor in by_name if "bwd" in network.roles[name].read_by}
        needed |= _copies({name: tensor for name, tensor in needed.items() if name in region.overwritable})
        kept = {name: (form_of(tensor), private.saved_for_backward(tensor)) for name, tensor in needed.items()}
        named = dict(zip(region.input_names, given, strict=True)), dict(zip(region.output_names, outputs, strict=True))
        return with_history(*named, network.image.reach, functools.partial(self._gradients, network, kept))

    def _gradients(
        self, whole: CompiledNetwork, kept: Mapping[str, tuple[TensorForm, Any]], of_outputs: Mapping[str, Any]
    ) -> dict[str, Any]:
        """Run bwd from the gradients of some outputs, and return those of the inputs that they depend on."""
        region, network = self.region, whole.bwd_from(frozenset(of_outputs))
        output_forms = dict(zip(region.output_names, region.output_forms, strict=True))
        forms = {name: form for name, form in region.gradient_forms.items() if f"grad_{name}" in network.roles}

        def run(*given: Any) -> list[Any]:
            seeds = {
                f"grad_{name}": output_forms[name].fitted(each) for name, each in zip(of_outputs, given, strict=True)
            }
            results = {f"grad_{name}": form.at(self.sizes).empty() for name, form in forms.items()}
            self.workspace.run(network, "bwd", {**fitted, **seeds, **results})
            return list(results.values())

        with torch.no_grad():
            # A hook may have moved what was saved. What only other outputs need may have changed, and is not looked at.
            fitted = {name: form.fitted(each.unpack()) for name, (form, each) in kept.items() if name in network.roles}
            _check_saved(fitted[SAVED], whole)
            return dict(zip(forms, private.over_batched_gradients(run, list(of_outputs.values())), strict=True))

    def _new_saved(self, network: CompiledNetwork) -> Any:
        """Allocate the tensor for what fwd saves, which ends with the network's signature.

        It holds bytes, which a hook that compresses floats leaves alone.
        """
        role, device = network.roles[SAVED], self.region.device
        size = round_up(role.shape[0] * role.element.size, _SIGNATURE_BYTES) + _SIGNATURE_BYTES
        if device.type == "cpu":
            saved = self._spare_bytes(size)
        else:
            saved = torch.empty(size, dtype=torch.uint8, device=device)
            _signed_on_card[saved.untyped_storage()] = _signature(network)
        saved[-_SIGNATURE_BYTES:].view(torch.int64).fill_(_signature(network))
        return saved

    def _spare_bytes(self, size: int) -> Any:
        """A tensor on the host whose memory is reused once it dies, as fresh pages are slow to touch."""
        memory = self._spare.pop("latest", None)
        if memory is None or memory.size < size:
            memory = allocate((size,), np.dtype("uint8"), zeroed=False)
        lent = memory[:size]
        weakref.finalize(lent, self._spare.update, latest=memory).atexit = False
        return torch.from_numpy(lent)


def _copies(tensors: Mapping[str, Any]) -> dict[str, Any]:
    """Made in one call. On a GPU, each batch norm's bias would otherwise cost a launch."""
    copies = {name: torch.empty_like(tensor) for name, tensor in tensors.items()}
    if copies:
        private.copy_each(list(copies.values()), [tensor.detach() for tensor in tensors.values()])
    return copies


def _signature(network: CompiledNetwork) -> int:
    """A number that differs between networks which lay out what they save in different ways."""
    if network not in _signatures:
        sizes = network.passes["fwd"].sizes
        _signatures[network] = hash(tuple((sizes.of(offset), tag) for offset, tag in network.image.saved_layout))
    return _signatures[network]


def _check_saved(saved: Any, network: CompiledNetwork) -> None:
    """Refuse data that another network saved. A checkpoint calls the model again, perhaps after a new trace."""
    signature = _signed_on_card.get(saved.untyped_storage())
    if signature is None:
        signature = saved[-_SIGNATURE_BYTES:].clone().view(torch.int64).item()  # a hook's tensor may be unaligned
    if signature != _signature(network):
        raise RuntimeError(
            "what the convplan back end saved for backward has been changed by a hook, or recomputed by another "
            "graph; compile a checkpointed block with dynamic=True or dynamic=False, and have hooks keep uint8 intact"
        )
