"""Every private name of PyTorch's that convplan uses, so that a new PyTorch needs checking in one place.

The exceptions are the members of `torch.nn`'s convolution modules, which `modules.py` overrides and reads.
The compiler's modules take seconds to import, so they are imported where they are needed.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.ao.quantization import fuser_method_mappings
from torch.autograd import forward_ad

ConvNd = torch.nn.modules.conv._ConvNd
QuantisedConvNd = torch.ao.nn.quantized.modules.conv._ConvNd
BATCH_NORM_IN_EVALUATION = torch.ops.aten._native_batch_norm_legit_no_training.default
PAD = torch._C._nn.pad  # `F.pad`, as Dynamo records it
COPIES_AND_CASTS = (torch.ops.aten._to_copy.default, torch.ops.aten.clone.default)
FUSER_METHODS: dict[tuple[type, ...], Any] = fuser_method_mappings._DEFAULT_OP_LIST_TO_FUSER_METHOD


def is_transforming() -> bool:
    """Whether the call is under `torch.func` or forward-mode AD."""
    return bool(torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0)


def is_observed(*tensors: Any) -> bool:
    """Whether autograd, autocast, a mode or the profiler would act on an operator that takes `tensors`."""
    return bool(
        (torch.is_grad_enabled() and torch._C._any_requires_grad(*tensors))
        or torch._C._is_any_autocast_enabled()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._len_torch_function_stack()
        or torch._C._autograd._profiler_enabled()
    )


def backend_switches() -> tuple[bool, ...]:
    """The settings that `conv_backend` depends on, besides the number of threads."""
    return torch._C._get_mkldnn_enabled(), torch._C._get_nnpack_enabled(), torch._C._get_cudnn_enabled()


def conv_backend(x: Any, w: Any, *arguments: Any) -> str:
    """The name of the kernel that `aten.convolution` would choose. `arguments` are those after its bias."""
    backend = torch._C._select_conv_backend(x, w, None, *arguments)
    if int(backend) == int(torch._C._ConvBackend.Mkldnn) + 1:
        return "MkldnnTranspose"  # it has no name in Python
    return str(backend.name)


def is_freezing() -> bool:
    import torch._inductor.config

    return bool(torch._inductor.config.freezing)


def compile_ahead_of_time(
    module: Any,
    example_inputs: Sequence[Any],
    decompositions: Mapping[Any, Callable[..., Any]],
    edit_training: Callable[[Any], None],
    compile_inference: Callable[[Any], Callable[..., Any]],
) -> Any:
    """Trace Dynamo's `module` to ATen operators. `edit_training` may change the joint graph of forward and backward."""
    from torch._dynamo.backends.common import aot_autograd
    from torch._functorch.aot_autograd import make_boxed_func
    from torch._functorch.partitioners import default_partition

    def partition(joint: Any, *arguments: Any, **keywords: Any) -> Any:
        edit_training(joint.graph)
        return default_partition(joint, *arguments, **keywords)

    backend = aot_autograd(
        fw_compiler=lambda traced, inputs: make_boxed_func(traced.forward),
        inference_compiler=lambda traced, inputs: make_boxed_func(compile_inference(traced)),
        partition_fn=partition,
        keep_inference_input_mutations=True,
        decompositions=decompositions,
    )
    return backend(module, example_inputs)


def parameter_and_buffer_places(module: Any, example_inputs: Sequence[Any]) -> set[int]:
    """Which of the inputs of Dynamo's `module` are parameters or buffers."""
    places = set()
    for place, (node, value) in enumerate(zip(module.graph.find_nodes(op="placeholder"), example_inputs, strict=True)):
        source = getattr(node, "_dynamo_source", None)
        holder = getattr(source, "base", None)  # a buffer is an item of its module's `_buffers`
        if isinstance(value, torch.nn.Parameter) or getattr(holder, "member", None) == "_buffers":
            places.add(place)
    return places


def is_parameter_or_buffer(placeholder: Any, places: set[int]) -> bool:
    """For an input of a graph of ATen operators, given the `places` among the inputs of Dynamo's."""
    from torch._functorch._aot_autograd.descriptors import BufferAOTInput, ParamAOTInput, PlainAOTInput

    origin = placeholder.meta.get("desc")
    if isinstance(origin, PlainAOTInput):
        return origin.idx in places
    return isinstance(origin, ParamAOTInput | BufferAOTInput)


def is_aten_operator(target: Any) -> bool:
    return isinstance(target, torch._ops.OpOverload) and target.namespace == "aten"


def writes_in_place(target: Any) -> bool:
    return isinstance(target, torch._ops.OpOverload) and bool(target._schema.is_mutable)
