"""The `convplan` command."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

from convplan.bench.layers import Measurement, has_pytorch, measure
from convplan.bench.suites import SUITES, Entry, Suite
from convplan.codegen.cpu.pool import default_threads
from convplan.codegen.target import host_target
from convplan.descriptor import PASSES, ConvDescriptor, some_of
from convplan.layouts.errors import ConvPlanError, DescriptorError
from convplan.planner import ALGORITHMS


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        return int(not all([_bench(name, options) for name in options.suites]))
    except (ConvPlanError, MemoryError) as error:
        print(f"convplan: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="convplan", description="Planned, JIT-compiled convolution layers.")
    bench = parser.add_subparsers(required=True, metavar="command").add_parser(
        "bench",
        help="time and check the layers of a network",
        description="Time and check convolution layers, beside PyTorch if it is installed.",
        epilog="suites:\n" + "\n".join(f"  {name:12}{s.about}, batch {s.batch}" for name, s in SUITES.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    bench.add_argument(
        "suites", nargs="*", default=["resnet50"], metavar="suite", help="or a layer, like mb8ic64ih56oc64kh3ph1"
    )
    bench.add_argument("--batch", type=int, help="instead of the suite's own")
    bench.add_argument("--match", default="", help="only layers with this in their name")
    bench.add_argument("--passes", default=",".join(PASSES), help="default: %(default)s")
    bench.add_argument("--inference", action="store_true", help="fwd alone, with a constant filter")
    bench.add_argument("--dtype", default="float32", help="default: %(default)s")
    bench.add_argument("--layout", default="auto", choices=("auto", "channels_first", "channels_last"))
    bench.add_argument("--algorithm", default="auto", choices=ALGORITHMS)
    bench.add_argument("--threads", type=int, help="default: every core that the process may use")
    bench.add_argument("--isa", help="default: the best of this machine")
    bench.add_argument("--alone", action="store_true", help="without PyTorch")
    return parser


def _bench(name: str, options: argparse.Namespace) -> bool:
    """Print a suite's table, and return whether every result was right."""
    layers, threads = _layers(name, options), default_threads() if options.threads is None else options.threads
    passes = ("fwd",) if options.inference else some_of(options.passes.split(","), "--passes", PASSES)
    # Training takes no gradient of the image.
    work = [
        (e, desc, p)
        for p in passes
        for e, desc in layers
        if p != "bwd" or desc.input_shape[1] > 3 or name not in SUITES
    ]
    if not work:
        raise DescriptorError(f"--match {options.match!r} and --passes leave no layer of {name} to run")
    about, batch = SUITES[name].about if name in SUITES else name, layers[0][1].input_shape[0]
    print(f"{about}, batch {batch}, {options.dtype}, {threads} threads on {host_target(options.isa)}")
    print(f"{'':8}{'layer':24}{'pass':5}{'ms':>9}{'GFLOP/s':>9}{'PyTorch':>9}{'ratio':>7}  {'share of roof':15}solver")
    settings = {
        "threads": threads,
        "isa": options.isa,
        "algorithm": options.algorithm,
        "constant_filter": options.inference,
    }
    done: list[tuple[int, int, Measurement]] = []
    for number, (entry, desc, pass_name) in enumerate(work, 1):
        result = measure(desc, pass_name, has_pytorch() and not options.alone, **settings)
        done.append((entry.repeats, desc.flops, result))
        label = entry.name + f" x{entry.repeats}" * (entry.repeats > 1)
        roof = f"{result.roof_seconds / result.seconds:4.0%} {result.roof}"
        progress, speeds = f"{number}/{len(work)}", _speeds([(1, desc.flops, result)])
        verdict = "" if result.is_right else "  WRONG"
        print(f"{progress:8}{label[:23]:24}{pass_name:5}{speeds}  {roof:15}{result.solver}{verdict}", flush=True)
    wrong = sum(not result.is_right for *_, result in done)
    print(f"{'':8}{'total':29}{_speeds(done)}  {f'{wrong} WRONG' if wrong else 'all checked'}\n")
    return not wrong


def _layers(name: str, options: argparse.Namespace) -> list[tuple[Entry, ConvDescriptor]]:
    if name not in SUITES and "ic" not in name:
        raise DescriptorError(
            f"{name!r} is neither a suite ({', '.join(SUITES)}) nor a layer like mb8ic64ih56oc64kh3ph1"
        )
    if options.batch is not None and options.batch < 1:
        raise DescriptorError(f"--batch {options.batch} leaves nothing to time; use 1 or more")
    suite = SUITES.get(name) or Suite(
        name, ConvDescriptor.parse(name).input_shape[0] or 1, lambda: iter([Entry("layer", name)])
    )
    keywords = dict.fromkeys(("input_layout", "output_layout", "filter_layout"), options.layout) | {
        "dtype": options.dtype
    }
    keywords |= {"output_dtype": "float32"} if options.dtype.startswith("float8") else {}
    found = []
    for entry in suite.entries():
        shape = (
            options.batch or suite.batch,
            *ConvDescriptor.parse(entry.geometry, transposed=entry.transposed).input_shape[1:],
        )
        if options.match in entry.name:
            found.append(
                (
                    entry,
                    ConvDescriptor.parse(entry.geometry, transposed=entry.transposed, input_shape=shape, **keywords),
                )
            )
    return found


def _speeds(rows: Sequence[tuple[int, int, Measurement]]) -> str:
    flops, seconds = sum(n * flops for n, flops, _ in rows), sum(n * result.seconds for n, _, result in rows)
    text = f"{seconds * 1e3:9.3f}{flops / seconds / 1e9:9.1f}"
    if any(result.pytorch_seconds is None for *_, result in rows):
        return f"{text}{'-':>9}{'-':>7}"
    theirs = sum(n * (result.pytorch_seconds or 0) for n, _, result in rows)
    return f"{text}{flops / theirs / 1e9:9.1f}{theirs / seconds:7.2f}"
