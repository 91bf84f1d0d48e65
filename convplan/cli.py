"""The `convplan` command."""

from __future__ import annotations

import argparse
import io
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from convplan.bench.command import BENCHMARKS, bench
from convplan.bench.peers import PEERS
from convplan.codegen.targets.cpu import ISAS
from convplan.layouts.errors import ConvPlanError
from convplan.planning.explore import TARGET_NAMES
from convplan.problem.passes import ALGORITHMS, PASSES, PRECISIONS
from convplan.shipping.command import compile_model
from convplan.workbench import experimenting, inspecting
from convplan.workbench.baselines import BASELINES
from convplan.workbench.suites import SUITES

_ABOUT_THREADS = "default: every core that the process may use"
_SOURCES = (
    "layers are a benchdnn string such as mb8ic64ih56oc64kh3ph1, a descriptor such as\n"
    "'Pool((8, 64, 56, 56), 2)', a file (a benchdnn list, an ONEDNN_VERBOSE log, a CSV table\n"
    "or an ONNX model), or one of these suites:\n"
) + "\n".join(f"  {name:12}{suite.about}, batch {suite.batch}" for name, suite in SUITES.items())
_BENCHMARKS = "instead of layers, name benchmarks of one of these kinds:\n" + "\n".join(
    f"  {name + 'NAME' if name.endswith(':') else name:22}{benchmark.about}" for name, benchmark in BENCHMARKS.items()
)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command. The exit status is 1 for a wrong result, 2 for bad input and 130 after Ctrl-C."""
    options = _parser().parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a layer's name may not fit the locale
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: print(f"convplan: warning: {message}", file=sys.stderr)
        try:
            return int(options.run(options))
        except (ConvPlanError, MemoryError) as error:
            print(f"convplan: {error}", file=sys.stderr)
            return 2
        except KeyboardInterrupt:
            return 130
        except BrokenPipeError:  # as under `| head`; the flush at exit would raise it again
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 141


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="convplan", description="Planned, JIT-compiled convolution layers.")
    parser.set_defaults(style="table")
    commands = parser.add_subparsers(required=True, metavar="command")
    _command(commands, "info", "describe this machine and this install", inspecting.info)

    explain = _layer_command(commands, "explain", "show the plans of layers, and why", inspecting.explain)
    explain.add_argument("--candidates", type=int, default=0, metavar="N", help="also list the N next best plans")
    explain.add_argument("--verbose", action="store_true", help="also say why each other solver does not apply")
    described = explain.add_argument_group("plan for another machine")
    described.add_argument("--target", choices=TARGET_NAMES, metavar="NAME", help=", ".join(TARGET_NAMES))
    for level in ("l1", "l2", "l3"):
        described.add_argument(f"--{level}", metavar="SIZE", help=f"{level.upper()} cache size, such as 48K or 2M")
    described.add_argument("--registers", metavar="N", help="number of vector registers")
    described.add_argument("--multiprocessors", metavar="N", help="number of multiprocessors, for a GPU")

    timing = _layer_command(commands, "bench", "time and check layers or models, beside other libraries", bench)
    timing.epilog = f"{_SOURCES}\n\n{_BENCHMARKS}"
    timing.set_defaults(default_of=timing.get_default)
    peers = timing.add_mutually_exclusive_group().add_argument
    peers("--against", action="append", default=[], choices=PEERS, help="a library to time too; may be repeated")
    peers("--alone", action="store_true", help="without timing any other library")
    timing.add_argument("--rounds", type=int, metavar="N", help="turns for each library; default: 5, or more")
    timing.add_argument("--plot", metavar="FOLDER", help="write speed.png and roofline.png, or scaling.png, there")
    assumed = timing.add_argument_group("what a projection for several --threads assumes").add_argument
    assumed("--barrier", type=float, default=2, metavar="US", help="microseconds for each; default: %(default)s")
    assumed("--bandwidth", type=float, metavar="GB/S", help="of all cores together, or inf; default: a server's")
    for command in (explain, timing):
        command.add_argument("--untuned", action="store_true", help="ignore saved tuning")

    tune = _layer_command(commands, "tune", "find and save the fastest plans, and rate heuristics", experimenting.tune)
    tune.add_argument(
        "--budget", type=float, default=3, metavar="SECONDS", help="time for each pass; default: %(default)s"
    )
    tune.add_argument("--no-save", action="store_true", help="leave the saved tuning as it is")
    tune.add_argument("--plot", metavar="FOLDER", help="write regret.png and estimates.png there")
    tune.add_argument("--resume", metavar="FILE", help="record each result there, and skip recorded passes")

    calibrate = _command(commands, "calibrate", "fit the cost model to this machine", experimenting.calibrate)
    calibrate.add_argument(
        "--budget", type=float, default=170, metavar="SECONDS", help="total time; default: %(default)s"
    )
    calibrate.add_argument("--threads", type=int, metavar="N", help=_ABOUT_THREADS)
    calibrate.add_argument("--isa", help="default: the best of this machine")
    calibrate.add_argument("--no-save", action="store_true", help="only show how well the numbers fit")
    for command in (tune, calibrate):
        command.add_argument("--trials", metavar="FILE", help="write every timed plan there, as .csv or .jsonl")

    _compile_command(commands)

    run = inspecting.manage_cache
    cache = _command(commands, "cache", "show compiled kernels and saved tuning, or manage them", run)
    actions = cache.add_subparsers(dest="action", metavar="action")
    _command(actions, "list", "list the saved tuning", run)
    _command(actions, "export", "merge the saved tuning into a file", run).add_argument("file")
    _command(actions, "import", "merge files into the saved tuning", run).add_argument("files", nargs="+")
    clear = _command(actions, "clear", "remove the compiled kernels", run)
    clear.add_argument("--tuning", action="store_true", help="also remove the saved tuning")
    clear.add_argument("--calibration", action="store_true", help="also remove the numbers that calibrate saved")
    return parser


def thread_counts(text: str) -> int | list[int]:
    counts = [int(word) for word in text.replace(",", " ").split()]
    return counts[0] if len(counts) == 1 else counts


def _compile_command(commands: Any) -> None:
    about = "compile an ONNX model into one saved file, or an object for C programs"
    command = commands.add_parser("compile", help=about, description=about)
    command.set_defaults(run=compile_model)
    add, result = command.add_argument, command.add_mutually_exclusive_group().add_argument
    add("model", help="an .onnx file")
    result("--output", "-o", metavar="FILE", help="the file for convplan.load; default: the model's name with .cvp")
    result("--c", metavar="FOLDER", help="write NAME.h, NAME.o and NAME.weights there instead")
    add("--name", default="net", help="what the names in C begin with; default: %(default)s")
    add("--size", action="append", default=[], metavar="AXIS=LEAST:MOST", help="an open axis's range, or its one size")
    add("--stream", metavar="AXIS", help="compile a stream, which takes this open axis in chunks")
    add("--chunk", type=int, metavar="N", help="the length of chunk that the stream's plans suit best")
    add("--target", choices=ISAS, help="another instruction set than this machine's")
    add(
        "--features",
        metavar="A,B",
        help="the target's optional extensions, or none; default: those that the model uses",
    )
    add("--threads", type=int, metavar="N", help=_ABOUT_THREADS)
    _add_arithmetic(add)
    add("--no-fallback", action="store_true", help="leave no node to ONNX Runtime, as --c never does")


def _add_arithmetic(add: Callable[..., Any]) -> None:
    add("--algorithm", default="auto", choices=ALGORITHMS)
    add("--precision", default="highest", choices=PRECISIONS, help="how exact float32 products must be")
    add("--reproducible", action="store_true", help="the same bits for any threads and batch")


def _command(commands: Any, name: str, about: str, run: Callable[[argparse.Namespace], int]) -> argparse.ArgumentParser:
    command: argparse.ArgumentParser = commands.add_parser(name, help=about, description=about)
    command.formatter_class = argparse.RawDescriptionHelpFormatter
    command.set_defaults(run=run)
    styles = command.add_mutually_exclusive_group()
    for style in ("json", "csv"):
        action: dict[str, Any] = {"action": "store_const", "const": style, "default": argparse.SUPPRESS}
        styles.add_argument(f"--{style}", dest="style", help=f"write {style.upper()} to standard output", **action)
    return command


def _layer_command(
    commands: Any, name: str, about: str, run: Callable[[argparse.Namespace], int]
) -> argparse.ArgumentParser:
    command = _command(commands, name, about, run)
    command.epilog = _SOURCES
    if name == "bench":
        command.add_argument("layers", nargs="*", default=["resnet50"], help="see below; default: resnet50")
    else:
        command.add_argument("layers", nargs="+", help="see below")
    add = command.add_argument_group("which layers").add_argument
    add("--match", default="", metavar="TEXT", help="only layers with this in their name")
    add("--passes", default=",".join(PASSES), help="default: %(default)s")
    add("--inference", action="store_true", help="fwd alone, with a constant filter")
    add("--batch", type=int, metavar="N", help="override the layers' batch size")
    add("--dtype", help="override the layers' type, which is float32 unless they give one")
    add("--layout", choices=("auto", "channels_first", "channels_last"))
    add("--size", action="append", default=[], metavar="AXIS=N", help="size of a model's open axis, or of a Size")
    add("--transposed", action="store_true", default=None, help="read ambiguous layers as transposed")
    add = command.add_argument_group("how to plan them").add_argument
    add("--device", default="cpu", help="cpu, cuda or cuda:N; default: %(default)s")
    if name == "bench":
        about_threads = "default: every usable core. Several, such as 1,8,16,64, show how the speed grows with them"
        add("--threads", type=thread_counts, metavar="N[,N...]", help=about_threads)
    else:
        add("--threads", type=int, metavar="N", help=_ABOUT_THREADS)
    add("--isa", help="default: the best of this machine")
    _add_arithmetic(add)
    add("--input-density", type=float, metavar="SHARE", help="share of non-zero inputs, for plans and test data")
    add("--heuristic", action="append", default=[], metavar="FILE:FUNCTION", help=f"or one of {', '.join(BASELINES)}")
    add("--set", action="append", default=[], metavar="KNOB=VALUE", help="change a knob of the heuristics' choice")
    return command
