"""Every private or deprecated name of PyTorch's that convplan uses, so that a new PyTorch needs checking in one place.

Each name is looked up when a feature first needs it. So a PyTorch that lacks a name loses only that feature, and the
compiler's modules, which take seconds to import, are not imported for eager mode.
The exceptions are the members of `torch.nn`'s convolution modules, which `eager/modules.py` overrides and reads.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import pkgutil
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch.autograd import forward_ad

from convplan.layouts.errors import UnsupportedError

F = TypeVar("F", bound=Callable[..., Any])

TESTED_VERSIONS = "2.13 and 2.14"
_TRACING = threading.RLock()


def _lacking(feature: str, name: str | None) -> UnsupportedError:
    return UnsupportedError(
        f"{feature} needs {name}, which PyTorch {torch.__version__} lacks; convplan is tested with {TESTED_VERSIONS}"
    )


def _names_for(feature: str) -> Callable[[str], Any]:
    """Return a function that finds a name under `torch`, such as "_C._nn.pad", or says that `feature` needs it."""

    @functools.cache
    def find(name: str) -> Any:
        try:
            return pkgutil.resolve_name(f"torch.{name}")
        except (ImportError, AttributeError):
            raise _lacking(feature, f"torch.{name}") from None

    return find


_eager = _names_for("a convolution in eager mode")
_shortcuts = _names_for("the fast path for a module's repeated calls")
_formats = _names_for("a convolution on channels-last tensors")
_quantisation = _names_for("quantising convplan's modules")
_back_end = _names_for("the compile back end")
_inference = _names_for("inference through the compile back end")
_training = _names_for("training through the compile back end")
_tracing_once = _names_for("tracing a model once for all sizes")


def _aten(name: str, overload: str = "default") -> Any:
    """Return an internal operator. If PyTorch lacks it, no graph calls it, and its name will do as a table's key."""
    return getattr(getattr(torch.ops.aten, f"_{name}", None), overload, name)


_INTERNAL = ("adaptive_avg_pool2d", "adaptive_avg_pool3d", "log_softmax", "softmax", "to_copy", "unsafe_view")
INTERNAL_OPERATORS = {"prelu": _aten("prelu_kernel"), **{name: _aten(name) for name in _INTERNAL}}
BATCH_NORM_IN_EVALUATION = _aten("native_batch_norm_legit_no_training")
BATCH_NORM_WITHOUT_RUNNING_STATISTICS = _aten("native_batch_norm_legit", "no_stats")
FLASH_ATTENTION = _aten("scaled_dot_product_flash_attention_for_cpu")
ADD_TO_EACH = _aten("foreach_add_", "Scalar")
COPIES_AND_CASTS = (_aten("to_copy"), torch.ops.aten.clone.default)

# These return what Dynamo records for `F.pad`, `torch.utils.checkpoint.checkpoint` and `autograd.Function.apply`.
pad_function = functools.partial(_back_end, "_C._nn.pad")
checkpoint_operator = functools.partial(_training, "_higher_order_ops.wrap.tag_activation_checkpoint")
autograd_function_operator = functools.partial(_training, "_functorch.autograd_function.autograd_function_apply")
fake_tensor_type = functools.partial(_back_end, "_subclasses.FakeTensor")


# Eager mode


def is_transforming() -> bool:
    """Whether the call is under `torch.func` or forward-mode AD. Dynamo traces this, and cannot follow `_eager`."""
    try:
        return bool(torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0)
    except AttributeError as error:
        raise _lacking("a convolution in eager mode", error.name) from None


def constant_for_dynamo(function: F) -> F:
    """Have Dynamo call `function` and not trace it. `torch.compiler.assume_constant_result` would import Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def is_observed(*tensors: Any) -> bool:
    """Whether autograd, autocast, a mode or the profiler would act on an operator that takes `tensors`."""
    return bool(
        (torch.is_grad_enabled() and _eager("_C._any_requires_grad")(*tensors))
        or _eager("_C._is_any_autocast_enabled")()
        or _eager("_C._len_torch_dispatch_stack")()
        or _eager("_C._len_torch_function_stack")()
        or _eager("_C._autograd._profiler_enabled")()
    )


def likeness_test(tensors: Sequence[Any]) -> Any:
    """Return a native function that tells whether other tensors differ from these only in addresses and values."""
    sizes, strides = [list(each.shape) for each in tensors], [list(each.stride()) for each in tensors]
    guards = _shortcuts("_C._dynamo.guards.TensorGuards")
    return guards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check


def backend_switches() -> tuple[bool, ...]:
    """The settings that `conv_backend` depends on, besides the number of threads."""
    return _eager("_C._get_mkldnn_enabled")(), _eager("_C._get_nnpack_enabled")(), _eager("_C._get_cudnn_enabled")()


def conv_backend(x: Any, w: Any, *arguments: Any) -> str:
    """The name of the kernel that `aten.convolution` would choose. `arguments` are those after its bias."""
    backend = _formats("_C._select_conv_backend")(x, w, None, *arguments)
    if int(backend) == int(_formats("_C._ConvBackend.Mkldnn")) + 1:
        return "MkldnnTranspose"  # it has no name in Python
    return str(backend.name)


def quantisation_tables() -> tuple[Any, Any, Any]:
    """The tables of `torch.ao.quantization` for fusing modules, static quantisation and quantisation-aware training."""
    with warnings.catch_warnings(action="ignore"):  # the package is deprecated, and the caller may never use it
        return (
            _quantisation("ao.quantization.fuser_method_mappings._DEFAULT_OP_LIST_TO_FUSER_METHOD"),
            _quantisation("ao.quantization.quantization_mappings.DEFAULT_STATIC_QUANT_MODULE_MAPPINGS"),
            _quantisation("ao.quantization.quantization_mappings.DEFAULT_QAT_MODULE_MAPPINGS"),
        )


# Tracing


def leaves(tree: Any) -> Any:
    """The values inside nested lists, tuples and dicts."""
    return _back_end("utils._pytree.tree_leaves")(tree)


def is_freezing() -> bool:
    return bool(getattr(_back_end("_inductor.config"), "freezing", False))


def compile_ahead_of_time(
    module: Any,
    example_inputs: Sequence[Any],
    decompositions: Mapping[Any, Callable[..., Any]],
    compile_forward: Callable[[Any], Callable[..., Any]],
) -> Any:
    """Trace Dynamo's `module`, which records no gradients, to ATen operators, and pass those to `compile_forward`."""
    boxed = _inference("_functorch.aot_autograd.make_boxed_func")
    backend = _inference("_dynamo.backends.common.aot_autograd")(
        fw_compiler=lambda traced, inputs: boxed(compile_forward(traced)),
        bw_compiler=lambda traced, inputs: boxed(traced.forward),  # for an input that is only passed on
        keep_inference_input_mutations=True,
        decompositions=decompositions,
    )
    with _keeping_upsampling():
        return backend(module, example_inputs)


def trace_convolutions_with(result_of: Callable[..., Any], backend: Callable[..., Any]) -> None:
    """While Dynamo traces for `backend`, ask `result_of` for a convolution's fake result first. It may return None.

    Dynamo traces before it calls a back end, and has no hook for that. So this wrapper of PyTorch's rule must stay in
    its table, and passes every other trace straight on.
    """
    tracer = _tracing_once("_dynamo.symbolic_convert.tls")
    rules = _tracing_once("_subclasses.fake_impls.op_implementations_dict")

    def rule(mode: Any, operator: Any, *arguments: Any, **keywords: Any) -> Any:
        compiler = getattr(getattr(getattr(tracer, "current_tx", None), "output", None), "compiler_fn", None)
        while inner := getattr(compiler, "_torchdynamo_orig_backend", getattr(compiler, "compiler_fn", None)):
            compiler = inner
        if compiler is backend and not keywords:
            with mode:
                if (result := result_of(*arguments)) is not None:
                    return result
        return theirs(mode, operator, *arguments, **keywords)

    if theirs := rules.get(torch.ops.aten.convolution.default):
        rules[torch.ops.aten.convolution.default] = rule


def intercepting(handler: Callable[[Any, Any, Any], Any]) -> Any:
    """Return a context in which each call of an operator goes to `handler(operator, args, kwargs)`."""

    class Interception(_training("utils._python_dispatch.TorchDispatchMode")):  # type: ignore[misc]
        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            return handler(func, args, kwargs or {})

    return Interception()


def in_python_dispatcher(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Some operators, such as padding and upsampling, take symbolic sizes only through Python's dispatcher.

    It is on for just this call, since it would decompose other operators that the trace should keep whole.
    """
    with _training("_dispatch.python.enable_python_dispatcher")():
        return function(*args, **kwargs)


@contextlib.contextmanager
def faking(inputs: Sequence[Any]) -> Iterator[list[Any]]:
    """Yield fake tensors (which have no memory) like `inputs`, without disturbing a compilation that is under way."""
    # The caller's hooks must not see them: a checkpoint counts the tensors that are saved.
    with _keeping_upsampling(), torch.autograd.graph.saved_tensors_hooks(lambda tensor: None, lambda packed: None):
        if mode := _fake_mode(inputs):
            # The mode is Dynamo's own, so that it guards whatever the trace assumes about sizes.
            with mode, intercepting(in_python_dispatcher):
                yield list(inputs)
            return
        mode = _training("_subclasses.FakeTensorMode")(allow_non_fake_inputs=True)
        fakes = [mode.from_tensor(each) if isinstance(each, torch.Tensor) else each for each in inputs]
        with _training("_guards.tracing")(None), mode:
            yield fakes


def _fake_mode(values: Sequence[Any]) -> Any:
    return next((each.fake_mode for each in values if isinstance(each, fake_tensor_type())), None)


def trace(function: Any, inputs: Sequence[Any], decompositions: Mapping[Any, Callable[..., Any]]) -> Any:
    """Trace `function` to a graph of ATen operators, for the sizes of `inputs`."""
    with faking(inputs) as fakes:
        return _training("fx.experimental.proxy_tensor.make_fx")(function, decompositions)(*fakes)


@contextlib.contextmanager
def _keeping_upsampling() -> Iterator[None]:
    """Stop the tracer from decomposing upsampling into gathers, which are many times slower than PyTorch's kernels."""
    kinds = ["linear1d", "bilinear2d", "trilinear3d", "bicubic2d", "nearest1d", "nearest2d", "nearest3d"]
    names = [f"upsample_{kind}" for kind in kinds] + [f"_upsample_nearest_exact{rank}d" for rank in (1, 2, 3)]
    packets = [getattr(torch.ops.aten, name) for name in names if hasattr(torch.ops.aten, name)]
    keys = _back_end("_C.DispatchKey.CompositeImplicitAutograd"), _back_end("_C.DispatchKey.Autograd")
    with _TRACING:
        before = {each: dict(each.py_kernels) for packet in packets for each in (packet.default, packet.vec)}
        try:
            for packet, key in itertools.product(packets, keys):
                packet.default.py_kernels.pop(key, None)
                packet.vec.py_kernels[key] = functools.partial(_upsampled, packet.default)
            for each in before:
                each._dispatch_cache.clear()
            yield
        finally:
            for each, kernels in before.items():
                each.py_kernels.clear()
                each.py_kernels.update(kernels)
                each._dispatch_cache.clear()


def _upsampled(operator: Any, x: Any, size: Any, *arguments: Any) -> Any:
    """Do what a `vec` overload does. PyTorch's own would fix symbolic sizes, and so trace again for each size."""
    *align_corners, factors = arguments
    size = _back_end("_decomp.decompositions.upsample_compute_output_size")(x.size(), size, factors)
    return operator(x, size, *align_corners, *(factors or [None] * len(size)))


# Reading graphs


def expression_of(size: Any) -> Any:
    """The SymPy expression of a `SymInt`."""
    return size.node.expr


def equations_about(traced: Sequence[Any]) -> list[Any]:
    """The equations between sizes that must hold for the graph of these traced values to be valid."""
    environment = getattr(_fake_mode(traced), "shape_env", None)
    return [guard.expr for guard in environment.guards if guard.expr.is_Equality] if environment else []


def records_gradients(module: Any) -> bool:
    """Whether autograd follows any of the calls in Dynamo's graph."""
    is_enabled = torch.is_grad_enabled()
    for node in module.graph.nodes:
        if node.target is _back_end("_C._set_grad_enabled"):
            is_enabled = node.args[0]
        results = leaves(node.meta.get("example_value")) if node.op.startswith("call") else []
        if is_enabled and any(getattr(each, "requires_grad", False) for each in results):
            return True
    return False


def needs_autograd_to_trace(module: Any) -> bool:
    """Whether Dynamo's graph says more about gradients than ATen's operators do, as hooks and `no_grad` blocks do."""
    calls = [_back_end("_C._set_grad_enabled"), _training("_C._autograd._get_data_attr"), torch.Tensor.set_]
    calls += ["register_hook", "requires_grad_", "retain_grad", "detach_", "set_"]
    packages = ("torch._functorch", "torch._C._functorch", "torch.autograd")
    return any(
        isinstance(node.target, _training("_ops.HigherOrderOperator"))
        or node.target in calls
        or (node.target is getattr and node.args[1] == "data")
        or (getattr(node.target, "__module__", None) or "").startswith(packages)
        for node in module.graph.nodes
    )


def checkpoint_keywords(body: Any) -> dict[str, Any]:
    """The keywords of `checkpoint` that Dynamo keeps with the graph inside it."""
    return {"context_fn": body.meta["_checkpoint_context_fn"]} if "_checkpoint_context_fn" in body.meta else {}


def is_written_buffer(operand: Any) -> bool:
    """Whether an operand in Dynamo's graph has no gradient, and the graph changes it in place."""
    value = getattr(operand, "meta", {}).get("example_value")
    return isinstance(value, torch.Tensor) and not value.requires_grad and value._version > 0


def function_places(keywords: Mapping[str, Any]) -> tuple[Sequence[int], Sequence[int], Sequence[int]]:
    """The positions that an autograd function gave to `mark_dirty`, `mark_non_differentiable` and `save_for_backward`.

    The first two are among its outputs. The last are among the values that its backward pass reads.
    """
    return keywords.get("dirty_idx", ()), keywords["non_differentiable_idx"], keywords["saved_for_backward_idx"]


def parameter_and_buffer_places(module: Any, example_inputs: Sequence[Any]) -> set[int]:
    """The positions of the parameters and buffers among the inputs of Dynamo's `module`."""
    places = set()
    for place, (node, value) in enumerate(zip(module.graph.find_nodes(op="placeholder"), example_inputs, strict=True)):
        source = getattr(node, "_dynamo_source", None)
        holder = getattr(source, "base", None)  # a buffer is an item of its module's `_buffers`
        if isinstance(value, torch.nn.Parameter) or getattr(holder, "member", None) == "_buffers":
            places.add(place)
    return places


def is_parameter_or_buffer(placeholder: Any, places: set[int]) -> bool:
    """Whether an ATen graph's input is a parameter or a buffer. `places` are their positions in Dynamo's graph."""
    kinds = ("Plain", "Param", "Buffer")
    plain, *weights = (_inference(f"_functorch._aot_autograd.descriptors.{kind}AOTInput") for kind in kinds)
    origin = placeholder.meta.get("desc")
    return origin.idx in places if isinstance(origin, plain) else isinstance(origin, tuple(weights))


def is_aten_operator(target: Any) -> bool:
    return isinstance(target, _back_end("_ops.OpOverload")) and target.namespace == "aten"


def is_view(target: Any) -> bool:
    return is_aten_operator(target) and bool(target.is_view)


def writes_in_place(target: Any) -> bool:
    return isinstance(target, _back_end("_ops.OpOverload")) and bool(target._schema.is_mutable)


def written_by(target: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """The tensors that this call of an operator changes."""
    declared = target._schema.arguments
    given = {**dict(zip((each.name for each in declared), args, strict=False)), **kwargs}
    written = leaves([given.get(each.name) for each in declared if each.alias_info and each.alias_info.is_write])
    return [each for each in written if each is not None]


# Tensors and autograd


def memory_of(value: Any) -> int | None:
    """A number that the views of a tensor have in common, even if it is fake."""
    is_strided = isinstance(value, torch.Tensor) and value.layout == torch.strided
    return int(value.untyped_storage()._cdata) if is_strided else None


def base_of(tensor: Any) -> Any:
    """The tensor that this is a view of, as far as autograd knows, or else itself."""
    return tensor if tensor._base is None else tensor._base


def is_zero_tensor(tensor: Any) -> bool:
    """Whether this is one of autograd's tensors of zeros, which have no memory."""
    return bool(_back_end("Tensor._is_zerotensor")(tensor))


def over_batched_gradients(function: Callable[..., Sequence[Any]], gradients: Sequence[Any]) -> Sequence[Any]:
    """Return `function(*gradients)`. Under `is_grads_batched` they hide a batch axis, so call it for each item."""
    batched = list(filter(_training("_C._functorch.is_legacy_batchedtensor"), gradients))
    if not batched:
        return function(*gradients)
    reveal, hide = _training("_remove_batch_dim"), _training("_add_batch_dim")
    _training("_C._vmapmode_increment_nesting")()
    level = _training("_C._vmapmode_decrement_nesting")()
    count = len(reveal(batched[0], level, 1, 0))
    plain = [reveal(each, level, count, 0) for each in gradients]
    results = [function(*(each[place] for each in plain)) for place in range(count)]
    return [hide(torch.stack(parts), 0, level) for parts in zip(*results, strict=True)]


def copy_each(destinations: Sequence[Any], sources: Sequence[Any]) -> None:
    _training("_foreach_copy_")(destinations, sources)


def without_autocast() -> Any:
    """A context that turns autocast off on all devices."""
    return _training("_C._DisableAutocast")()


def saved_for_backward(tensor: Any) -> Any:
    """Save a tensor as `ctx.save_for_backward` does, with hooks and versions but no node. `unpack()` gives it back."""
    return _training("_C._autograd._make_saved_tensor")(tensor, is_output=False)


def backward_pass_number() -> int:
    return int(_training("_C._current_graph_task_id")())


def keep_during_backward_pass(value: Any) -> None:
    """The running backward pass owns its callbacks, and drops them however it ends."""
    _training("autograd.Variable._execution_engine.queue_callback")(lambda: value)


def retains_graph() -> bool:
    """Whether the running backward pass has `retain_graph=True`."""
    return bool(_training("_C._autograd._get_current_graph_task_keep_graph")())
