"""Times that were not measured, from those that were: at another world size, or of another collective.

A law is fitted to the benchmarks, but a prediction is not read off it. It starts from the nearest benchmark, and the
law only says how much each part of that time grows. So whatever is peculiar to the cluster carries over.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from statistics import median
from typing import NamedTuple

import numpy as np

from ddpsim.data.checks import MAX_RANKS, MAX_SECONDS, check_count
from ddpsim.data.curve import Curve, Floats
from ddpsim.data.overheads import Contention
from ddpsim.data.topology import (
    NCCL_BASE_S,
    Algorithm,
    Law,
    Placement,
    hops,
    nccl_half_ring,
    nvls_traffic,
    ring_traffic,
)

_NETWORK_HOP_RATIO = 5.0
"""A hop between nodes over a hop inside one: 5 µs over about 1 µs in NCCL's own model."""
_GOOD_FIT = 1.1
"""A law other than the ring is believed only if it explains a benchmark's bandwidth within this factor."""
_NVLS_BUS_BYTES_PER_S = 400e9
"""No ring on H100s reaches this bus bandwidth, so the switch did the adding."""
_TWO_NODE_NVLS_GAIN = 1.35
"""Two nodes with NVLS run as fast as one, which hides the network. H100s on ten nodes took this much longer a byte."""
_USUAL_CROWDING, _MOST_CROWDING = 0.08, 0.2
"""The bandwidth that each doubling of the nodes costs, as more routes collide and the slowest one sets the pace."""

# Rules of thumb for the relative error; docs/accuracy.md sets them beside real errors.
ERROR_PER_DOUBLING = 0.08
_ERROR_PER_DOUBLING_OF_FEW_NODES = 0.15
_ERROR_OF_UNMEASURED_LINK = 1.0

_NO_TIME_S = 1e-12
_LINE_SIZES_BYTES = (0, *(2**power for power in range(10, 31)))
_BUCKET_SIZES_BYTES = np.exp2(np.arange(20, 29, dtype=np.float64))


@dataclass(frozen=True, kw_only=True)
class MeasuredCurve:
    """What was measured at one world size."""

    world_size: int
    ranks_per_node: int | None = None
    all_reduce: Curve
    reduce_scatter: Curve | None = None
    all_gather: Curve | None = None

    def __post_init__(self) -> None:
        check_count("world_size", self.world_size, low=1, high=MAX_RANKS)
        if self.ranks_per_node is not None:
            check_count("ranks_per_node", self.ranks_per_node, low=1, high=MAX_RANKS)


class Benchmark(NamedTuple):
    """An all-reduce curve on two ranks or more, and how they were placed."""

    at: Placement
    curve: Curve


class Prediction(NamedTuple):
    all_reduce: Curve
    uncertainty: float = 0.0
    notes: tuple[str, ...] = ()


def predict(benchmarks: Sequence[Benchmark], backend: str | None, at: Placement, *, placed: bool) -> Prediction:
    """The all-reduce at `at`. The benchmarks stand fewest ranks first, and are `placed` if their nodes are known."""
    nearest, most_nodes = anchors(benchmarks, at), max(each.at.nodes for each in benchmarks)
    notes, error = [], 0.0
    error_per_doubling = max(ERROR_PER_DOUBLING, _misfit_per_doubling(benchmarks, backend))
    if most_nodes <= 2 and at.nodes > most_nodes:
        error_per_doubling = max(error_per_doubling, _ERROR_PER_DOUBLING_OF_FEW_NODES)
        notes.append(
            "One or two nodes say little about many: switches, congestion and the choice of algorithm only show on "
            "more. Measure four nodes or more if you can."
        )
    if not placed:
        notes.append(
            "The input does not say how many ranks share a node, so one kind of link is assumed to join them all. "
            "If it was measured on one or two nodes, it says little about many."
        )
    elif at.nodes > 1 and most_nodes == 1:
        error = _ERROR_OF_UNMEASURED_LINK
        notes.append(
            "Only one node was measured. The network between nodes is assumed to be as fast as the links inside one, "
            "so these times are a best case and can be many times too short. Add a run on several nodes, or describe "
            "the links by hand."
        )
    elif at.nodes == 1 and nearest[0].at.nodes > 1:
        error = _ERROR_OF_UNMEASURED_LINK
        notes.append(
            "No run inside one node was measured. Its links are assumed to be as slow as the network, so these times "
            "are a worst case. Add a run on one node."
        )
    error += error_per_doubling * min(doublings(each.at.world_size, at.world_size) for each in nearest)
    notes.insert(
        0,
        f"All-reduce times at {at.world_size} ranks are extrapolated from "
        f"{' and '.join(str(each.at.world_size) for each in nearest)} ranks; expect an error of about {error:.0%}.",
    )
    curve = _sampled(lambda sizes: _times_s(benchmarks, backend, at, sizes), *(each.curve for each in nearest))
    return Prediction(curve, error, tuple(notes))


def anchors(benchmarks: Sequence[Benchmark], at: Placement) -> list[Benchmark]:
    """Those that a prediction starts from: the nearest on each side, among those that use the same links."""
    if exact := [each for each in benchmarks if each.at.world_size == at.world_size]:
        return exact
    alike = [each for each in benchmarks if (each.at.nodes > 1) == (at.nodes > 1)] or benchmarks
    smaller = [each for each in alike if each.at.world_size < at.world_size]
    larger = [each for each in alike if each.at.world_size > at.world_size]
    return smaller[-1:] + larger[:1]


def half_of(benchmark: Benchmark, backend: str | None) -> Curve:
    """A reduce-scatter or an all-gather, from the all-reduce. On a ring each is one half of it.

    Under NCCL only the bytes halve. Published logs show the time beside them to be the all-reduce's, and many ranks
    wait longer still, since these two have no tree.
    """
    at, curve = benchmark
    if backend != "nccl" or not curve:
        return curve.scaled(latency=0.5, bandwidth=2)
    link_s_per_byte = _link_s_per_byte(benchmark, backend)
    saved_s_per_byte = curve.slope - link_s_per_byte * ring_traffic(at.world_size) / 2
    ring = nccl_half_ring(at, link_s_per_byte)
    return _sampled(lambda sizes: np.maximum(curve.over(sizes) - sizes * saved_s_per_byte, ring.over(sizes)), curve)


def in_step(curve: Curve, before: Curve, after: Curve) -> Curve:
    """A cost that goes with another, grown at each size as that one has."""
    if not curve or not after:
        return Curve()

    def grown_s(sizes: Floats) -> Floats:
        before_s = before.over(sizes)
        growth: Floats = np.divide(after.over(sizes), before_s, out=np.ones_like(sizes), where=before_s > _NO_TIME_S)
        return curve.over(sizes) * growth

    return _sampled(grown_s, curve, before)


def on_scaled_links(times: Curve, contention: Contention, *, bandwidth: float, latency: float) -> Contention:
    """The contention of a collective with these times, in a what-if.

    It cannot take more compute than the time for which it now holds the link, or a faster link would slow the step.
    """
    scaled_times, hidden = (each.scaled(bandwidth=bandwidth, latency=latency) for each in (times, contention.hidden))
    if bandwidth <= 1 or not contention.compute_lost:
        return replace(contention, hidden=hidden)

    def link_s(idle: Curve, overlapped: Curve, sizes: Floats) -> Floats:
        idle_s = np.maximum(idle.over(sizes), _NO_TIME_S)
        return np.maximum(idle_s - overlapped.over(sizes), idle_s / contention.lanes)

    def lost_s(sizes: Floats) -> Floats:
        before_s, after_s = link_s(times, contention.hidden, sizes), link_s(scaled_times, hidden, sizes)
        old_s = contention.compute_lost.over(sizes)
        return np.minimum(old_s, np.maximum(after_s, old_s * after_s / before_s))

    return replace(contention, hidden=hidden, compute_lost=_sampled(lost_s, times, contention.compute_lost))


def doublings(count: int, other: int) -> float:
    return abs(math.log2(other / count))


def _times_s(benchmarks: Sequence[Benchmark], backend: str | None, at: Placement, sizes_bytes: Floats) -> Floats:
    nearest = anchors(benchmarks, at)
    carried_s = [_carried_s(benchmarks, backend, anchor, at, sizes_bytes) for anchor in nearest]
    weights = [1 / doublings(anchor.at.world_size, at.world_size) for anchor in nearest]
    times_s: Floats = np.average(carried_s, axis=0, weights=weights)
    return times_s


def _carried_s(
    benchmarks: Sequence[Benchmark], backend: str | None, anchor: Benchmark, at: Placement, sizes_bytes: Floats
) -> Floats:
    """The law's part of each time moves by the law. The rest goes with the bytes sent, and with the tree's depth."""
    law = _fit(benchmarks, backend, anchor)
    before, after, times_s = law.curve(anchor.at), law.curve(at), anchor.curve.over(sizes_bytes)
    explained_s = np.minimum(before.over(sizes_bytes), times_s)
    share = explained_s / np.maximum(before.over(sizes_bytes), np.finfo(float).tiny)
    rest_s = (times_s - explained_s) * ring_traffic(at.world_size) / ring_traffic(anchor.at.world_size)
    after_s = after.over(sizes_bytes)
    if backend == "nccl" and min(at.nodes, anchor.at.nodes) > 1:
        # The rest is the time that a pipeline takes to fill. With the best chunks that goes as the root of its depth.
        rest_s *= math.sqrt(after.floor_s / before.floor_s) if before.floor_s > _NO_TIME_S else 1.0
        rate = _crowding(benchmarks, law)
        crowding = (1 + rate * doublings(2, at.nodes)) / (1 + rate * doublings(2, anchor.at.nodes))
        after_s = after.floor_s + (after_s - after.floor_s) * crowding
    moved_s: Floats = share * after_s + rest_s
    return moved_s


def _crowding(benchmarks: Sequence[Benchmark], law: Law) -> float:
    """What the two largest benchmarks show, and at least the usual. Those that keep to the law exactly show none."""
    across = [each for each in benchmarks if each.at.nodes > 1]
    if len(across) < 2 or across[-2].at.nodes >= across[-1].at.nodes or not across[-2].curve.slope:
        return _USUAL_CROWDING
    if all(
        np.allclose(law.curve(at).over(_BUCKET_SIZES_BYTES), curve.over(_BUCKET_SIZES_BYTES), rtol=0.05, atol=0)
        for at, curve in across
    ):
        return 0.0
    fewer, more = (each.curve.slope / ring_traffic(each.at.world_size) for each in across[-2:])
    seen = (more / fewer - 1) / doublings(across[-2].at.nodes, across[-1].at.nodes)
    return min(max(seen, _USUAL_CROWDING), _MOST_CROWDING)


def _misfit_per_doubling(benchmarks: Sequence[Benchmark], backend: str | None) -> float:
    """How far the prediction misses the largest benchmark when it is made from the others."""
    *others, (at, curve) = benchmarks
    if not others or (others[-1].at.nodes > 1) != (at.nodes > 1) or curve.floor_s < _NO_TIME_S:
        return 0.0
    errors = _times_s(others, backend, at, _BUCKET_SIZES_BYTES) / curve.over(_BUCKET_SIZES_BYTES) - 1
    return float(np.abs(errors).mean()) / max(doublings(others[-1].at.world_size, at.world_size), 1)


def _fit(benchmarks: Sequence[Benchmark], backend: str | None, anchor: Benchmark) -> Law:
    """The links that explain the benchmarks, and above all `anchor`. One that none shows is as fast as the other."""
    algorithm: Algorithm = "ring" if backend == "gloo" else "auto"
    inside = [each for each in benchmarks if each.at.nodes == 1]
    across = [each for each in benchmarks if each.at.nodes > 1]
    base_s = min(NCCL_BASE_S, *(_latency_s(curve) / 2 for _, curve in benchmarks)) if backend == "nccl" else 0.0
    intra, nvls = None, any(_uses_nvls(each, backend) for each in inside)
    if inside:
        node = anchor if anchor.at.nodes == 1 else inside[-1]
        hop_s = (_latency_s(node.curve) - base_s) / hops("ring", node.at)[0]
        intra = Curve(latency_s=hop_s, seconds_per_byte=_link_s_per_byte(node, backend))
        if not across:
            return Law(algorithm, intra, intra, base_s, nvls)

    network = anchor if anchor.at.nodes > 1 else across[0]
    inter_s_per_byte = _link_s_per_byte(network, backend)
    intra_hop_s, inter_hop_s = _hop_latencies_s(across, algorithm, intra, base_s)
    law = Law(
        algorithm,
        Curve(latency_s=intra_hop_s, seconds_per_byte=inter_s_per_byte if intra is None else intra.seconds_per_byte),
        Curve(latency_s=inter_hop_s, seconds_per_byte=inter_s_per_byte),
        base_s,
        nvls,
    )
    return law if intra is None or backend == "gloo" else _beyond_the_ring(law, across, network)


def _beyond_the_ring(law: Law, across: Sequence[Benchmark], network: Benchmark) -> Law:
    """The hierarchical algorithm or the two-node tree, where the bandwidths show one of them at work."""

    def with_network(seconds_per_byte: float, algorithm: Algorithm = "auto") -> Law:
        inter_node = replace(law.inter_node, seconds_per_byte=seconds_per_byte)
        return replace(law, algorithm=algorithm, inter_node=inter_node, two_node_tree=algorithm == "auto")

    def explains(candidate: Law, benchmark: Benchmark) -> bool:
        slopes = candidate.curve(benchmark.at).slope, benchmark.curve.slope
        return max(slopes) < _GOOD_FIT * min(slopes)

    first, last = across[0], across[-1]
    is_ring = all(explains(law, each) for each in across)
    if is_ring and not law.nvls:
        return law
    in_phases = network.curve.slope - ring_traffic(network.at.per_node) * law.intra_node.seconds_per_byte
    if in_phases > 0 and len(across) > 1:
        hierarchical = with_network(in_phases / ring_traffic(network.at.nodes), "hierarchical")
        if all(explains(hierarchical, each) for each in across) and not is_ring:
            return hierarchical
    if last.at.nodes == 2:
        tree = with_network(last.curve.slope * _TWO_NODE_NVLS_GAIN / ring_traffic(2 * last.at.world_size))
        return tree if law.nvls and explains(tree, last) else law
    beyond_two = network if network.at.nodes > 2 else next(each for each in across if each.at.nodes > 2)
    tree = with_network(beyond_two.curve.slope / ring_traffic(beyond_two.at.world_size))
    return tree if (explains(tree, first) if first.at.nodes == 2 else law.nvls) else law


def _hop_latencies_s(
    across: Sequence[Benchmark], algorithm: Algorithm, intra: Curve | None, base_s: float
) -> tuple[float, float]:
    observed = [(*hops(algorithm, at), _latency_s(curve) - base_s) for at, curve in across]
    split_s = median(total_s / (inside + _NETWORK_HOP_RATIO * between) for inside, between, total_s in observed)
    intra_hop_s = split_s if intra is None else intra.latency_s
    network = [(between, total_s - inside * intra_hop_s) for inside, between, total_s in observed]
    # Differences between benchmarks are free of the cost of launching, which a single one's latency includes.
    growth_s = [(b_s - a_s) / (b - a) for (a, a_s), (b, b_s) in pairwise(network) if b > a]
    if growth_s and median(growth_s) > 0:
        return intra_hop_s, median(growth_s)
    return intra_hop_s, max(median(total_s / between for between, total_s in network), _NETWORK_HOP_RATIO * split_s)


def _latency_s(curve: Curve) -> float:
    """The time of an empty message, also where only large ones were measured."""
    if not curve.points:
        return curve.latency_s
    smallest_bytes, smallest_s = curve.points[0]
    return max(0.0, min(curve.floor_s, smallest_s - smallest_bytes * curve.slope))


def _uses_nvls(benchmark: Benchmark, backend: str | None) -> bool:
    at, curve = benchmark
    if backend != "nccl" or at.nodes > 1 or nvls_traffic(at.world_size) >= ring_traffic(at.world_size):
        return False
    return 0 < curve.slope * _NVLS_BUS_BYTES_PER_S < ring_traffic(at.world_size)


def _link_s_per_byte(benchmark: Benchmark, backend: str | None) -> float:
    """Of the slowest link, as a ring would find it."""
    traffic = nvls_traffic if _uses_nvls(benchmark, backend) else ring_traffic
    return benchmark.curve.slope / traffic(benchmark.at.world_size)


def _sampled(times_s: Callable[[Floats], Floats], *curves: Curve) -> Curve:
    """The function at the sizes of these curves, and at the powers of two where one of them is a straight line."""
    measured = {size for curve in curves for size, _ in curve.points}
    spans_all = all(len(curve.points) > 1 for curve in curves)
    sizes = sorted(measured if spans_all else measured.union(_LINE_SIZES_BYTES))
    sampled_s = times_s(np.array(sizes, dtype=np.float64)).clip(max=MAX_SECONDS)
    return Curve(points=tuple(zip(sizes, sampled_s.tolist(), strict=True)))
