"""`Session`: a whole model as convplan's networks, with ONNX Runtime between them for what convplan lacks."""

from __future__ import annotations

import copy
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

from convplan.codegen.runtime.cores import thread_count
from convplan.frontend.ranges import MOST_RANGES, with_latest
from convplan.layouts.checks import flag, is_sequence, one_of, whole_number
from convplan.layouts.errors import BindError, ConvPlanError, DescriptorError, UnsupportedError, shown
from convplan.layouts.memo import cached_property
from convplan.onnx.reading.source import ModelSource
from convplan.onnx.session import options
from convplan.onnx.session.dispatcher import Dispatcher
from convplan.onnx.session.fallback import PROVIDER, is_installed, runtime_options
from convplan.onnx.session.image import SessionSettings
from convplan.onnx.session.ports import ModelMetadata, NodeArg
from convplan.onnx.session.running import RunSettings, distinct_results
from convplan.onnx.session.saving import SessionCode, SessionModel
from convplan.problem.passes import ALGORITHMS, PRECISIONS

if TYPE_CHECKING:
    from convplan.streams.stream import Stream

_MOST_ASYNC_CALLS = 4  # that run at once. Each holds memory of its own


class Session:
    """Runs an ONNX model, and is called as `onnxruntime.InferenceSession` is."""

    def __init__(
        self,
        model: Any = None,
        sess_options: Any = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Mapping[Any, Any]] | None = None,
        *,
        threads: int | None = None,
        algorithm: str = "auto",
        precision: str = "highest",
        reproducible: bool = False,
        fallback: bool = True,
        sizes: Mapping[str, int | tuple[int, int]] | None = None,
        path_or_bytes: Any = None,
        disabled_optimizers: Any = None,
        enable_fallback: Any = True,
        read_config_from_model: Any = False,
    ) -> None:
        """`model` is a path, bytes or a ModelProto. Without `fallback`, nothing runs on ONNX Runtime.

        `sizes` gives open axes a number or an inclusive range. The model is then compiled now, and never later.
        """
        given = options.read_session_options(sess_options)
        options.check_providers(providers, provider_options)
        if read_config_from_model:
            raise UnsupportedError("convplan does not honour read_config_from_model; pass the options as sess_options")
        settings = SessionSettings(
            threads=thread_count(given.threads if threads is None else threads),
            algorithm=one_of(algorithm, "algorithm", ALGORITHMS),
            precision=one_of(precision, "precision", PRECISIONS),
            reproducible=flag(reproducible, "reproducible"),
            can_hand_back=flag(fallback, "fallback") and is_installed(),
            sizes=None if sizes is None else checked_sizes(sizes),
        )
        how = RunSettings(settings.threads, given.flushes, given.has_arena, given.spins)
        source = ModelSource(path_or_bytes if model is None else model)
        has_default_threads = threads is None and given.threads is None
        self._open(SessionModel(source, settings, how, given.is_steady, has_default_threads), None, sess_options)

    @classmethod
    def _of(cls, model: SessionModel, code: SessionCode | None) -> Session:
        session = cls.__new__(cls)
        session._open(model, code, None)
        return session

    def _open(self, model: SessionModel, code: SessionCode | None, sess_options: Any) -> None:
        self._model, self._sess_options = model, sess_options
        self._main = Dispatcher(model, code)
        self._outline = self._main.outline
        if sess_options is not None:
            options.Canary(self._outline.canary, sess_options)
        self._main.open()
        self._overridable = {each.described.name for each in self._outline.overridable}
        self._with_initializers: dict[frozenset[str], Dispatcher] = {}  # by the names of those that are fed
        self._streams: dict[str, Stream] = {}  # these are only copied
        self._executors: dict[int, ThreadPoolExecutor] = {}  # by process, since a forked child has no threads

    # Running

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: Any = None
    ) -> list[Any]:
        """Return new arrays for these outputs, or for all. Several threads may call this at once."""
        return self._checked_call(output_names, input_feed, run_options)()

    def run_with_ort_values(
        self, output_names: Sequence[str] | None, input_dict_ort_values: Mapping[str, Any], run_options: Any = None
    ) -> list[Any]:
        """As `run`, but the results are `OrtValue`s."""
        from convplan.onnx.session.io_binding import as_ort_value

        return list(map(as_ort_value, self.run(output_names, input_dict_ort_values, run_options)))

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: Any = None,
    ) -> None:
        """Run on another thread, and call `callback(results, user_data, error)` there. `error` is "" on success."""
        if not callable(callback):
            raise BindError(f"callback is a {type(callback).__name__}; pass a function of results, user_data and error")
        call = self._checked_call(output_names, input_feed, run_options)
        if os.getpid() not in self._executors:
            self._executors.setdefault(os.getpid(), ThreadPoolExecutor(_MOST_ASYNC_CALLS, "convplan"))
        self._executors[os.getpid()].submit(_answer, call, callback, user_data)

    def io_binding(self) -> Any:
        """An `IOBinding` for `run_with_iobinding`."""
        from convplan.onnx.session.io_binding import IOBinding

        return IOBinding([*self._main.inputs.ports, *self._overridable], self._outline.results)

    def run_with_iobinding(self, iobinding: Any, run_options: Any = None) -> None:
        from convplan.onnx.session.io_binding import IOBinding

        if not isinstance(iobinding, IOBinding):
            raise BindError(f"iobinding is a {type(iobinding).__name__}; pass what this session's io_binding returns")
        names, feeds = iobinding._request()
        iobinding._deliver(dict(zip(names, self.run(names, feeds, run_options), strict=True)))

    def stream(self, axis: str, *, chunk: int | None = None, sizes: Mapping[str, int] | None = None) -> Stream:
        """A new stream along an open axis, with plans for chunks of length `chunk`. `sizes` fixes other open axes."""
        from convplan.onnx.session.streaming import stream_of

        fixed = checked_sizes({} if sizes is None else sizes)
        key = repr((axis, chunk, fixed))
        if (first := self._streams.get(key)) is None:
            first = stream_of(self._model, axis, chunk, fixed)
            self._streams = with_latest(self._streams, key, first, MOST_RANGES)
        return first.copy()

    def wait_until_compiled(self, timeout: float | None = None) -> bool:
        """Wait for what earlier calls have set compiling in the background. Returns False if `timeout` ends first."""
        return all(each.wait(timeout) for each in (self._main, *self._with_initializers.values()))

    def save(self, path: Any) -> None:
        """Write the model and all that has been compiled for it to one file, which `convplan.load` opens."""
        self._main.wait()
        self._model.save(path, self._main.code)

    # Describing

    def get_inputs(self) -> list[NodeArg]:
        return copy.deepcopy([each.described for each in self._outline.inputs])

    def get_outputs(self) -> list[NodeArg]:
        return copy.deepcopy(list(self._outline.outputs))

    def get_overridable_initializers(self) -> list[NodeArg]:
        return copy.deepcopy([each.described for each in self._outline.overridable])

    def get_modelmeta(self) -> ModelMetadata:
        return copy.deepcopy(self._outline.metadata)

    def get_providers(self) -> list[str]:
        return [PROVIDER]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {PROVIDER: {}}

    def set_providers(self, providers: Sequence[Any] | None = None, provider_options: Any = None) -> None:
        options.check_providers(providers, provider_options)

    def get_session_options(self) -> Any:
        return self._sess_options or runtime_options(self._main.settings.threads)

    def disable_fallback(self) -> None:
        """In ONNX Runtime this is about falling back from another provider to the CPU, so here it changes nothing."""

    def enable_fallback(self) -> None:
        """Changes nothing, like `disable_fallback`."""

    def end_profiling(self) -> str:
        """The name of the profile's file. There is none, as in an `InferenceSession` that does not profile."""
        return ""

    def explain(self) -> str:
        """Say what runs where, and why. Before anything is compiled, the answer is for made-up inputs."""
        return self._explain_for(None)

    def _explain_for(self, feeds: Mapping[str, Any] | None) -> str:
        self.wait_until_compiled()
        texts = []
        for each in (self._main, *self._with_initializers.values()):
            if fed := sorted(each.settings.fed_initializers):
                texts.append(f"in calls that feed {', '.join(fed)}:")
            texts += [arrangement.explanation for arrangement in reversed(each.arrangements)]
            if not each.arrangements:
                texts.append(each.reader().sketch(feeds))
            if each.handed_back:
                texts.append(f"ONNX Runtime took the latest call that no network fitted: {each.handed_back}")
        return "\n".join(texts)

    def __reduce__(self) -> Any:
        raise UnsupportedError(
            "a Session holds machine code and cannot be copied; save it, or create another from its model"
        )

    def __repr__(self) -> str:
        return f"<Session from {list(self._main.inputs.ports)} to {list(self._outline.results)}>"

    # Checking

    @cached_property
    def _canary(self) -> options.Canary:
        return options.Canary(self._outline.canary, runtime_options(1))

    def _checked_call(self, output_names: Any, input_feed: Any, run_options: Any) -> Callable[[], list[Any]]:
        wanted = self._wanted(output_names)
        if not isinstance(input_feed, Mapping):
            raise BindError(f"input_feed is a {type(input_feed).__name__}; pass a dict from names to arrays")
        if run_options is not None:
            options.check_run_options(run_options)
            if self._overridable:
                self._canary.check(run_options)
        dispatcher = self._dispatcher_of(frozenset(self._overridable.intersection(input_feed)))
        feeds = dispatcher.inputs.checked(input_feed)
        return lambda: distinct_results(dispatcher.run(feeds, run_options), wanted)

    def _dispatcher_of(self, fed: frozenset[str]) -> Dispatcher:
        """A call that feeds initializers runs another model, in which those are inputs."""
        if not fed:
            return self._main
        if (found := self._with_initializers.get(fed)) is None:
            found = Dispatcher(self._model._replace(settings=self._model.settings._replace(fed_initializers=fed)))
            found.open()
            self._with_initializers = with_latest(self._with_initializers, fed, found, MOST_RANGES)
        return found

    def _wanted(self, names: Any) -> list[str]:
        results = self._outline.results
        if not isinstance(names, list | tuple | None):
            raise BindError(f"output_names={shown(names)} must be a list of names, or None for all the outputs")
        for name in names or ():
            if not isinstance(name, str) or name not in results:
                raise BindError(f"the model has no output {shown(name)}; its outputs are {shown(list(results))}")
        return [results[name] for name in names or [each.name for each in self._outline.outputs]]


def _answer(call: Callable[[], list[Any]], callback: Callable[..., object], user_data: Any) -> None:
    try:
        results, error = call(), ""
    except (ConvPlanError, MemoryError) as failure:
        results, error = [], str(failure) or "there is not enough memory"
    try:
        callback(results, user_data, error)
    except Exception:  # nobody reads the future, so report it as a thread would
        sys.excepthook(*sys.exc_info())


def checked_sizes(sizes: Any) -> dict[str, tuple[int, int]]:
    if not isinstance(sizes, Mapping) or not all(isinstance(key, str) for key in sizes):
        raise DescriptorError(f"sizes={shown(sizes)} must be a dict such as {{'width': (32, 3000), 'batch': 1}}")
    found = {}
    for key, size in sizes.items():
        ends, argument = size if is_sequence(size) and not isinstance(size, range) else (size, size), f"sizes[{key!r}]"
        if len(ends) != 2:
            raise DescriptorError(f"{argument}={shown(size)} must be a number, or the least and the most")
        least = whole_number(ends[0], argument, 1)
        found[key] = least, whole_number(ends[1], argument, least)
    return found
