"""Reads the options that `onnxruntime.InferenceSession` takes, and refuses those that a session cannot honour."""

from __future__ import annotations

import contextlib
import sys
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

from convplan.layouts.checks import is_sequence, whole_number
from convplan.layouts.errors import BindError, ConvPlanError, DescriptorError, UnsupportedError, shown
from convplan.onnx.session.fallback import PROVIDER, RuntimeSession
from convplan.onnx.session.image import RuntimeModel

_REFUSED_ATTRIBUTES = {
    "enable_profiling": "use convplan.workbench.profile",
    "optimized_model_filepath": "convplan keeps what it compiles in its own cache",
}
# These change results, or where the weights come from, whenever they are set to anything but their default.
_REFUSED_ENTRIES = {
    "mlas.enable_gemm_fastmath_arm64_bfloat16": "0",
    "optimization.enable_cast_chain_elimination": "0",
    "optimization.enable_gelu_approximation": "0",
    "session.enable_quant_qdq_cleanup": "0",
    "session.load_model_format": "ONNX",
    "session.model_external_initializers_file_folder_path": "",
}
CANARY_NUMBER = 77.0  # what each initializer of the canary holds


class GivenOptions(NamedTuple):
    threads: int | None = None
    flushes: bool = False
    has_arena: bool = True
    spins: bool = True
    is_steady: bool = False


def read_session_options(options: Any) -> GivenOptions:
    """The other options steer only ONNX Runtime's speed and logging, and are passed over."""
    if options is None:
        return GivenOptions()
    if not _is_of_onnx_runtime(options, "SessionOptions"):
        raise DescriptorError(f"sess_options is a {type(options).__name__}; pass an onnxruntime.SessionOptions")
    for name, instead in _REFUSED_ATTRIBUTES.items():
        if getattr(options, name):
            raise UnsupportedError(f"a Session cannot honour sess_options.{name}; leave it unset: {instead}")
    for key, default in _REFUSED_ENTRIES.items():
        if _entry(options, key, default) != default:
            raise UnsupportedError(f"a Session cannot honour the entry {key} of sess_options; leave it out")
    return GivenOptions(
        threads=whole_number(options.intra_op_num_threads, "intra_op_num_threads", 0) or None,
        flushes=_entry(options, "session.set_denormal_as_zero", "0") == "1",
        has_arena=options.enable_cpu_mem_arena,
        spins=_entry(options, "session.intra_op.allow_spinning", "1") == "1",
        is_steady=options.use_deterministic_compute,
    )


def check_providers(providers: Any, provider_options: Any) -> None:
    """Like ONNX Runtime without a provider's library, warn and go on with the CPU."""
    if providers is None:
        providers = [PROVIDER]
    names = (
        [each[0] if is_sequence(each) and each else each for each in providers] if is_sequence(providers) else [None]
    )
    if not all(isinstance(name, str) for name in names):
        raise DescriptorError(f"providers={shown(providers)} must be a list of names, or of (name, options) pairs")
    if provider_options and not (
        is_sequence(provider_options) and all(isinstance(each, Mapping) for each in provider_options)
    ):
        raise DescriptorError(
            f"provider_options={shown(provider_options)} must be a list with a dict for each provider"
        )
    if others := [str(name) for name in names if name != PROVIDER]:
        warnings.warn(f"a Session has only {PROVIDER}, so it does not use {', '.join(others)}", stacklevel=3)


def check_run_options(options: Any) -> None:
    if not _is_of_onnx_runtime(options, "RunOptions"):
        raise BindError(f"run_options is a {type(options).__name__}; pass an onnxruntime.RunOptions, or None")


class Canary:
    """Options can replace a model's weights, and Python cannot read that back. So a small model tries them out.

    It has an initializer of one element for each of the real model's, and returns them all.
    """

    def __init__(self, model: bytes, sess_options: Any) -> None:
        try:
            self._session = RuntimeSession(RuntimeModel(model, {}), sess_options)
        except ConvPlanError:
            pass
        else:
            if self._is_untouched(None):
                return
        raise UnsupportedError(
            "a Session cannot honour add_initializer or add_external_initializers in sess_options; "
            "put those weights in the model"
        )

    def check(self, run_options: Any) -> None:
        # Another thread may set `terminate` during the trial, which then fails for that reason.
        if not run_options.terminate and not self._is_untouched(run_options) and not run_options.terminate:
            raise UnsupportedError(
                "a Session cannot honour add_active_adapter in run_options; feed its weights instead"
            )

    def _is_untouched(self, run_options: Any) -> bool:
        with contextlib.suppress(ConvPlanError):
            results = self._session.run(None, {}, run_options)
            return all(each.shape == () and each == CANARY_NUMBER for each in results)
        return False


def _is_of_onnx_runtime(value: Any, kind: str) -> bool:
    return isinstance(value, getattr(sys.modules.get("onnxruntime"), kind, ()))


def _entry(options: Any, key: str, default: str) -> str:
    try:
        return str(options.get_session_config_entry(key))
    except RuntimeError:
        return default
