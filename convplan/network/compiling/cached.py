"""`compile_network`: finds a graph's image in the disk cache or else compiles it, and loads it."""

from __future__ import annotations

from typing import Any

from convplan.codegen.compiling import cache
from convplan.codegen.targets import Target
from convplan.execution.encoding import decoded, encoded
from convplan.layouts.checks import flag, one_of
from convplan.layouts.errors import DescriptorError
from convplan.memory.device import HOST, open_device
from convplan.network.building.graph import Graph
from convplan.network.compiling.request import Request, cache_key, constant_arrays
from convplan.network.running.compiled import Allocator, CompiledNetwork
from convplan.network.running.image import NetworkImage
from convplan.planning.decisions import Heuristic
from convplan.planning.explore import chosen_target
from convplan.planning.layer_planner import checked_threads
from convplan.problem.passes import ALGORITHMS, PRECISIONS


def compile_network(
    graph: Graph, *, heuristic: Heuristic | None = None, allocate_constants: Allocator | None = None, **keywords: Any
) -> CompiledNetwork:
    """The keywords, but for `allocate_constants`, are those of `create_network`."""
    checked_graph(graph)
    opened, whole = open_device(keywords.get("device", "cpu")), checked_request(**keywords)
    flushes = bool(keywords.get("flush_subnormals"))

    def load(request: Request) -> CompiledNetwork:
        # A GPU's kernels depend on how bound memory is aligned, so they are cached apart.
        image = (image_for_cpu if opened is HOST else _compiled)(graph, request, heuristic)
        return CompiledNetwork(image, constant_arrays(graph), opened, flushes, allocate_constants)

    network = load(whole)
    if "bwd" in network.passes:
        network.compile_bwd = lambda outputs: load(whole._replace(only_outputs=outputs))
    return network


def checked_graph(graph: Graph) -> Graph:
    if not isinstance(graph, Graph):
        raise DescriptorError(f"graph is a {type(graph).__name__}; pass a convplan.Graph")
    return graph


def checked_request(
    target: Target | str | None = None,
    /,
    *,
    device: str = "cpu",
    threads: int | None = None,
    isa: str | None = None,
    algorithm: str = "auto",
    flush_subnormals: bool = False,
    precision: str = "highest",
    reproducible: bool = False,
    **unknown: Any,
) -> Request:
    """The keywords of `create_network`, for this machine or for the one that `target` describes."""
    if unknown:
        raise DescriptorError(f"{', '.join(unknown)} is not a keyword here; leave it out")
    flag(flush_subnormals, "flush_subnormals")
    target = chosen_target(target, device, isa)
    method = one_of(algorithm, "algorithm", ALGORITHMS), one_of(precision, "precision", PRECISIONS)
    return Request(target, checked_threads(threads, target), *method, flag(reproducible, "reproducible"))


def _compiled(graph: Graph, request: Request, heuristic: Heuristic | None) -> NetworkImage:
    from convplan.network.compiling import compiler  # a warm start imports no fusion or scheduling

    with compiler.open_workshop(request.threads) as workshop:
        return compiler.network_images([graph], request, workshop, heuristic)[0]


def image_for_cpu(graph: Graph, request: Request, heuristic: Heuristic | None = None) -> NetworkImage:
    """The image, which shares no memory with the graph. No key can stand for a heuristic, so that is never cached."""

    def made() -> bytes:
        return encoded(_compiled(graph, request, heuristic))

    is_cached = heuristic is None and cache.limit() > 0
    image: NetworkImage = decoded(cache.cached(cache_key(graph, request), made) if is_cached else made())
    return image
