"""Every private name of PyTorch's that convplan uses, so that a new PyTorch needs checking in one place.

The exceptions are the members of `torch.nn`'s convolution modules, which `modules.py` overrides and reads.
The compiler's modules take seconds to import, so they are imported where they are needed.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.ao.quantization import fuser_method_mappings
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

ConvNd = torch.nn.modules.conv._ConvNd
QuantisedConvNd = torch.ao.nn.quantized.modules.conv._ConvNd
BATCH_NORM_IN_EVALUATION = torch.ops.aten._native_batch_norm_legit_no_training.default
INTERNAL_OPERATORS = {  # those that `translation.py` knows, by their names there
    "adaptive_avg_pool2d": torch.ops.aten._adaptive_avg_pool2d.default,
    "adaptive_avg_pool3d": torch.ops.aten._adaptive_avg_pool3d.default,
    "log_softmax": torch.ops.aten._log_softmax.default,
    "prelu": torch.ops.aten._prelu_kernel.default,
    "softmax": torch.ops.aten._softmax.default,
    "to_copy": torch.ops.aten._to_copy.default,
    "unsafe_view": torch.ops.aten._unsafe_view.default,
}
BATCH_NORM_WITHOUT_RUNNING_STATISTICS = torch.ops.aten._native_batch_norm_legit.no_stats
PLAIN_OR_FAKE_TENSORS = (torch.Tensor, torch.nn.Parameter, torch._subclasses.FakeTensor)
leaves = torch.utils._pytree.tree_leaves
PAD = torch._C._nn.pad  # `F.pad`, as Dynamo records it
COPIES_AND_CASTS = (torch.ops.aten._to_copy.default, torch.ops.aten.clone.default)
FUSER_METHODS: dict[tuple[type, ...], Any] = fuser_method_mappings._DEFAULT_OP_LIST_TO_FUSER_METHOD
_TRACING = threading.RLock()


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


def likeness_test(tensors: Sequence[Any]) -> Callable[..., bool]:
    """Tells in one native call whether others differ from `tensors` only in their addresses and values."""
    sizes, strides = [list(each.shape) for each in tensors], [list(each.stride()) for each in tensors]
    guards = torch._C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides)
    return guards.check  # type: ignore[no-any-return]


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
    compile_forward: Callable[[Any], Callable[..., Any]],
) -> Any:
    """Trace Dynamo's `module`, which records no gradients, to ATen operators."""
    from torch._dynamo.backends.common import aot_autograd
    from torch._functorch.aot_autograd import make_boxed_func

    backend = aot_autograd(
        fw_compiler=lambda traced, inputs: make_boxed_func(compile_forward(traced)),
        bw_compiler=lambda traced, inputs: make_boxed_func(traced.forward),  # for an input that is only passed on
        keep_inference_input_mutations=True,
        decompositions=decompositions,
    )
    with _keeping_upsampling():
        return backend(module, example_inputs)


def trace_convolutions_with(result_of: Callable[..., Any], backend: Callable[..., Any]) -> None:
    """While Dynamo traces for `backend`, ask `result_of` for a convolution's result first. It may return None."""
    from torch._dynamo.symbolic_convert import tls
    from torch._subclasses.fake_impls import op_implementations_dict as rules

    theirs = rules[torch.ops.aten.convolution.default]

    def rule(mode: Any, operator: Any, *arguments: Any, **keywords: Any) -> Any:
        compiler = getattr(getattr(getattr(tls, "current_tx", None), "output", None), "compiler_fn", None)
        while inner := getattr(compiler, "_torchdynamo_orig_backend", getattr(compiler, "compiler_fn", None)):
            compiler = inner
        if compiler is backend and not keywords:
            with mode:
                if (result := result_of(*arguments)) is not None:
                    return result
        return theirs(mode, operator, *arguments, **keywords)

    rules[torch.ops.aten.convolution.default] = rule


def trace(function: Any, inputs: Sequence[Any], decompositions: Mapping[Any, Callable[..., Any]]) -> Any:
    """A graph of ATen operators for these sizes."""
    from torch.fx.experimental.proxy_tensor import make_fx

    with faking(inputs) as fakes:
        return make_fx(function, decompositions)(*fakes)


def traced_inputs(module: Any) -> list[Any]:
    """Of Dynamo's `module`, with their symbolic sizes."""
    return [node.meta["example_value"] for node in module.graph.find_nodes(op="placeholder")]


def expression_of(size: Any) -> Any:
    """That of a `SymInt`, in SymPy."""
    return size.node.expr


def equations_about(traced: Sequence[Any]) -> list[Any]:
    """The equations between sizes that the graph of these traced values is valid for."""
    modes = [each.fake_mode for each in traced if isinstance(each, torch._subclasses.FakeTensor)]
    guards = modes[0].shape_env.guards if modes and modes[0].shape_env else []
    return [guard.expr for guard in guards if guard.expr.is_Equality]


def lacks_derivatives(function: Any, inputs: Sequence[Any]) -> bool:
    """Whether a backward pass through `function` would meet an operator that has none."""
    with faking(inputs) as fakes:
        waiting = [getattr(each, "grad_fn", None) for each in leaves(function(*fakes))]
    seen = set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
    return any("NotImplemented" in node.name() for node in seen)


def over_batched_gradients(function: Callable[..., Sequence[Any]], gradients: Sequence[Any]) -> Sequence[Any]:
    """`function(*gradients)`. Under `is_grads_batched` they hide an axis, and it is called for each place on it."""
    batched = [each for each in gradients if torch._C._functorch.is_legacy_batchedtensor(each)]
    if not batched:
        return function(*gradients)
    torch._C._vmapmode_increment_nesting()
    level = torch._C._vmapmode_decrement_nesting()
    count = len(torch._remove_batch_dim(batched[0], level, 1, 0))
    plain = [torch._remove_batch_dim(each, level, count, 0) for each in gradients]
    results = [function(*(each[place] for each in plain)) for place in range(count)]
    return [torch._add_batch_dim(torch.stack(parts), 0, level) for parts in zip(*results, strict=True)]


def saved_for_backward(tensor: Any) -> Any:
    """As `ctx.save_for_backward` does, with hooks and versions, but apart from any node. It has `unpack()`."""
    return torch._C._autograd._make_saved_tensor(tensor, is_output=False)


def backward_pass_number() -> int:
    return int(torch._C._current_graph_task_id())


def keep_during_backward_pass(value: Any) -> None:
    """The pass that is running owns its callbacks, and drops them however it ends."""
    torch.autograd.Variable._execution_engine.queue_callback(lambda: value)


def retains_graph() -> bool:
    """Whether the backward pass that is running does."""
    return bool(torch._C._autograd._get_current_graph_task_keep_graph())


def memory_of(value: Any) -> int | None:
    """A number that the views of a tensor have in common, even if it is fake."""
    is_strided = isinstance(value, torch.Tensor) and value.layout == torch.strided
    return int(value.untyped_storage()._cdata) if is_strided else None


def base_of(tensor: Any) -> Any:
    """What it is a view of, as far as autograd knows, or else itself."""
    return tensor if tensor._base is None else tensor._base


def is_zero_tensor(tensor: Any) -> bool:
    """Autograd has zeros without memory."""
    return bool(tensor._is_zerotensor())


class _SymbolicShapeRules(TorchDispatchMode):  # type: ignore[misc]
    """Some operators, such as padding, take symbolic sizes only through Python's dispatcher.

    Turned on as late as this, it has no chance to spell out the operators that the trace should keep whole.
    """

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._dispatch.python.enable_python_dispatcher():
            return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def faking(inputs: Sequence[Any]) -> Iterator[list[Any]]:
    """Tensors like `inputs` that have no memory, apart from any compilation that is under way."""
    # The caller's hooks must not see them: a checkpoint counts the tensors that are saved.
    with _keeping_upsampling(), torch.autograd.graph.saved_tensors_hooks(lambda tensor: None, lambda packed: None):
        if mode := next((each.fake_mode for each in inputs if isinstance(each, torch._subclasses.FakeTensor)), None):
            # The mode is Dynamo's own, so that it guards whatever the trace assumes about sizes.
            with mode, _SymbolicShapeRules():
                yield list(inputs)
            return
        mode = torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True)
        fakes = [mode.from_tensor(each) if isinstance(each, torch.Tensor) else each for each in inputs]
        with torch._guards.tracing(None), mode:
            yield fakes


@contextlib.contextmanager
def _keeping_upsampling() -> Iterator[None]:
    """The tracer would spell it out as gathers, which are many times slower than PyTorch's own kernels."""
    kinds = ["linear1d", "bilinear2d", "trilinear3d", "bicubic2d", "nearest1d", "nearest2d", "nearest3d"]
    names = [f"upsample_{kind}" for kind in kinds] + [f"_upsample_nearest_exact{rank}d" for rank in (1, 2, 3)]
    operators = [getattr(getattr(torch.ops.aten, name), overload) for name in names for overload in ("default", "vec")]
    keys = torch._C.DispatchKey.CompositeImplicitAutograd, torch._C.DispatchKey.Autograd
    with _TRACING:
        before = {each: dict(each.py_kernels) for each in operators}
        try:
            for each, key in itertools.product(operators, keys):
                each.py_kernels.pop(key, None)
                if each._overloadname == "vec":
                    each.py_kernels[key] = functools.partial(_upsampled, each.overloadpacket.default)
                each._dispatch_cache.clear()
            yield
        finally:
            for each, kernels in before.items():
                each.py_kernels.clear()
                each.py_kernels.update(kernels)
                each._dispatch_cache.clear()


def interpolate_symbolically(*arguments: Any, **keywords: Any) -> Any:
    """Only Python's dispatcher reaches `_upsampled`. It would spell out other operators, so it is on for this alone."""
    with torch._dispatch.python.enable_python_dispatcher():
        return torch.nn.functional.interpolate(*arguments, **keywords)


def _upsampled(operator: Any, x: Any, size: Any, *arguments: Any) -> Any:
    """What a `vec` overload does. PyTorch's own would fix symbolic sizes, and so trace again for each."""
    from torch._decomp.decompositions import upsample_compute_output_size

    *align_corners, factors = arguments
    size = upsample_compute_output_size(x.size(), size, factors)
    return operator(x, size, *align_corners, *(factors or [None] * len(size)))


def records_gradients(module: Any) -> bool:
    """Whether autograd follows any of the calls in Dynamo's graph."""
    is_enabled = torch.is_grad_enabled()
    for node in module.graph.nodes:
        if node.target is torch._C._set_grad_enabled:
            is_enabled = node.args[0]
        results = leaves(node.meta.get("example_value")) if node.op.startswith("call") else []
        if is_enabled and any(getattr(each, "requires_grad", False) for each in results):
            return True
    return False


def checkpoint_operator() -> Any:
    """`torch.utils.checkpoint.checkpoint`, as Dynamo records it."""
    from torch._higher_order_ops.wrap import tag_activation_checkpoint

    return tag_activation_checkpoint


def checkpoint_keywords(body: Any) -> dict[str, Any]:
    """Those that Dynamo keeps with the graph inside a checkpoint."""
    return {"context_fn": body.meta["_checkpoint_context_fn"]} if "_checkpoint_context_fn" in body.meta else {}


def is_written_buffer(operand: Any) -> bool:
    """Whether an operand in Dynamo's graph has no gradient, and the graph changes it in place."""
    value = getattr(operand, "meta", {}).get("example_value")
    return isinstance(value, torch.Tensor) and not value.requires_grad and value._version > 0


def autograd_function_operator() -> Any:
    """`torch.autograd.Function.apply`, as Dynamo records it."""
    from torch._functorch.autograd_function import autograd_function_apply

    return autograd_function_apply


class FunctionPlaces(NamedTuple):
    """What such a function told its `ctx`."""

    dirty: Sequence[int]  # among its outputs
    not_differentiable: Sequence[int]
    saved: Sequence[int]  # among the values that its backward pass reads. The others are attributes

    @classmethod
    def of(cls, keywords: Mapping[str, Any]) -> FunctionPlaces:
        return cls(
            keywords.get("dirty_idx", ()), keywords["non_differentiable_idx"], keywords["saved_for_backward_idx"]
        )


def needs_autograd_to_trace(module: Any) -> bool:
    """Whether Dynamo's graph says more about gradients than ATen's operators do, as hooks and `no_grad` blocks do."""
    calls = [torch._C._set_grad_enabled, torch._C._autograd._get_data_attr, torch.Tensor.set_]
    calls += ["register_hook", "requires_grad_", "retain_grad", "detach_", "set_"]
    packages = ("torch._functorch", "torch._C._functorch", "torch.autograd")
    return any(
        isinstance(node.target, torch._ops.HigherOrderOperator)
        or node.target in calls
        or (node.target is getattr and node.args[1] == "data")
        or (getattr(node.target, "__module__", None) or "").startswith(packages)
        for node in module.graph.nodes
    )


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


def is_view(target: Any) -> bool:
    return is_aten_operator(target) and bool(target.is_view)


def writes_in_place(target: Any) -> bool:
    return isinstance(target, torch._ops.OpOverload) and bool(target._schema.is_mutable)


def written_by(target: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """The tensors that this call of an operator changes."""
    declared = target._schema.arguments
    given = {**dict(zip((each.name for each in declared), args, strict=False)), **kwargs}
    written = leaves([given.get(each.name) for each in declared if each.alias_info and each.alias_info.is_write])
    return [each for each in written if each is not None]
