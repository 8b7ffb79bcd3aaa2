"""The machines that a job runs on, as far as its collectives can tell.

A cluster holds what was measured. What was not is derived (`scaling.py`) or assumed (`assumptions.py`), and the
cluster says which.
"""

import os
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal

from ddpsim.data.assumptions import FITTED, Fitted, Overheads, expected_maximum, gloo_overheads, nccl_overheads
from ddpsim.data.checks import MAX_BYTES, MAX_RANKS, check_choice, check_count, check_factor, check_number
from ddpsim.data.curve import Curve
from ddpsim.data.display import Displayed
from ddpsim.data.model import GpuSpec
from ddpsim.data.overheads import COLLECTIVE_KINDS, CollectiveKind, Contention, DdpCosts, Reduction
from ddpsim.data.scaling import (
    ERROR_PER_DOUBLING,
    Benchmark,
    Prediction,
    anchors,
    doublings,
    half_of,
    in_step,
    on_scaled_links,
    predict,
)
from ddpsim.data.scaling import MeasuredCurve as MeasuredCurve
from ddpsim.data.topology import Algorithm, Link, Placement, Topology
from ddpsim.errors import InputError

Backend = Literal["gloo", "nccl"]

_DESCRIBED_UNCERTAINTY = 0.5
_MAX_UNCERTAINTY = 10.0


@dataclass(frozen=True, kw_only=True, repr=False)
class Cluster(Reduction, Displayed):
    """What communication costs at one world size.

    `calibrate` measures one, `Cluster.load` reads nccl-tests logs, and `Cluster.from_links` describes one by hand.
    `resized` predicts another number of ranks, and `scaled` another link.

    The fields that it inherits describe the backend's own collectives. With only `world_size` and `all_reduce`
    this is the alpha-beta model: one all-reduce at a time, free copies, and nothing that slows compute.

    Example:
        cluster = ddpsim.Cluster.preset("a100-infiniband").resized(32)
        print(cluster.all_reduce_s(25 * 2**20))
    """

    world_size: int
    name: str = "cluster"
    backend: Backend | None = None
    ranks_per_node: int | None = None
    device: str | None = None
    """The name of the GPUs, where the input gives it."""
    ddp_costs: DdpCosts = field(default_factory=DdpCosts)
    deterministic: Reduction | None = None
    """The costs of ddpsim's own collectives, which deterministic mode uses, where they were measured."""
    rank_skew: float = 0.0
    """How much longer the slowest rank computes than a typical one, as a share."""
    spread: float = 0.0
    """The relative noise of the all-reduce times; zero where it was not measured."""
    uncertainty: float = 0.0
    """The relative error to expect of all-reduce times that were predicted rather than measured."""
    measured: tuple[MeasuredCurve, ...] = ()
    """The curves that `resized` fits. Empty means that `all_reduce` is the only one."""
    topology: Topology | None = None
    """The links that `all_reduce` follows from, where the cluster was described and not measured."""
    resized_from: "Cluster | None" = None
    """The cluster before `resized`, so that a prediction never rests on another prediction."""
    assumed: tuple[str, ...] = ()
    """Names of the fields that hold defaults instead of measurements."""
    source: str = ""
    notes: tuple[str, ...] = ()
    """Caveats, which every plan on this cluster repeats."""

    def __post_init__(self) -> None:
        check_count("world_size", self.world_size, low=1, high=MAX_RANKS)
        check_choice("backend", self.backend, ("gloo", "nccl", None))
        if self.ranks_per_node is not None:
            check_count("ranks_per_node", self.ranks_per_node, low=1, high=MAX_RANKS)
        for name in ("rank_skew", "spread", "uncertainty"):
            check_number(name, getattr(self, name), high=100)
        if len({run.world_size for run in self.measured}) < len(self.measured):
            raise InputError("measured holds one world_size twice; keep one curve for each")

    def __repr__(self) -> str:
        return f"<Cluster {self.name!r}: {self.world_size} ranks>"

    def all_reduce_s(self, size_bytes: float) -> float:
        """The time of one all-reduce on the idle cluster. At a measured size it is the measurement."""
        check_number("size_bytes", size_bytes, high=MAX_BYTES * 2**10)
        return self.all_reduce.at(size_bytes)

    def collective_s(self, kind: CollectiveKind, size_bytes: float) -> float:
        """The time of one `"all_reduce"`, `"reduce_scatter"` or `"all_gather"` of a whole tensor of this size.

        A kind that was not measured is derived from the all-reduce. Gloo has no reduce-scatter of its own, so there
        the last two are ddpsim's, which the sharded step runs.
        """
        check_choice("kind", kind, COLLECTIVE_KINDS)
        check_number("size_bytes", size_bytes, high=MAX_BYTES * 2**10)
        return collective_times(self, kind, own=self.backend == "gloo" and kind != "all_reduce").at(size_bytes)

    def resized(self, world_size: int) -> "Cluster":
        """The same cluster with another number of ranks."""
        check_count("world_size", world_size, low=1, high=MAX_RANKS)
        if world_size == self.world_size:
            return self
        origin = self.resized_from or self
        return origin if world_size == origin.world_size else _assumed_anew(_resized(origin, int(world_size)), origin)

    def scaled(self, *, bandwidth: float = 1.0, latency: float = 1.0) -> "Cluster":
        """A what-if: the same cluster with its bandwidth and latency multiplied by these factors."""
        check_factor("bandwidth", bandwidth)
        check_factor("latency", latency)
        if bandwidth == latency == 1:
            return self

        def scale(curve: Curve) -> Curve:
            return curve.scaled(bandwidth=bandwidth, latency=latency)

        scale_contention = partial(on_scaled_links, bandwidth=bandwidth, latency=latency)

        def scale_run(run: MeasuredCurve) -> MeasuredCurve:
            curves = {kind: scale(curve) for kind in COLLECTIVE_KINDS if (curve := getattr(run, kind))}
            return replace(run, **curves)  # type: ignore[arg-type]

        scaled = replace(
            self.changed(scale, scale_contention),
            deterministic=self.deterministic and self.deterministic.changed(scale, scale_contention),
            measured=tuple(map(scale_run, self.measured)),
            topology=self.topology and self.topology.scaled(bandwidth=bandwidth, latency=latency),
            resized_from=self.resized_from and self.resized_from.scaled(bandwidth=bandwidth, latency=latency),
        )
        return _assumed_anew(scaled, self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write it as JSON, which `Cluster.load` and every command read."""
        from ddpsim.formats.native import save

        save(self, path)

    @staticmethod
    def load(
        *paths: str | os.PathLike[str], measured_world_size: int | None = None, backend: str | None = None
    ) -> "Cluster":
        """Read a cluster file, nccl-tests logs or a CSV curve. Several paths are one cluster at several sizes."""
        from ddpsim.formats.clusters import load_cluster

        return load_cluster(paths, measured_world_size=measured_world_size, backend=backend)

    @staticmethod
    def from_links(
        *,
        nodes: int,
        gpus_per_node: int = 1,
        intra_node_bytes_per_s: float | None = None,
        intra_node_latency_s: float = 0.0,
        inter_node_bytes_per_s: float | None = None,
        inter_node_latency_s: float = 0.0,
        algorithm: Algorithm = "auto",
        backend: Backend = "nccl",
    ) -> "Cluster":
        """A cluster described by hand.

        Bandwidths are in one direction: of one GPU inside a node, and of a whole node to the others. Latencies are
        of one hop. `"auto"` is the fastest of NCCL's algorithms at each size, or the ring under Gloo.

        Example:
            ddpsim.Cluster.from_links(nodes=4, inter_node_bytes_per_s=1.25e9, inter_node_latency_s=25e-6)
        """

        def link(name: str, bytes_per_s: float | None, latency_s: float) -> Link | None:
            try:
                return None if bytes_per_s is None else Link(bytes_per_s=bytes_per_s, latency_s=latency_s)
            except InputError as error:
                raise InputError(f"{name}_{error}") from None

        topology = Topology(
            nodes=nodes,
            gpus_per_node=gpus_per_node,
            intra_node=link("intra_node", intra_node_bytes_per_s, intra_node_latency_s),
            inter_node=link("inter_node", inter_node_bytes_per_s, inter_node_latency_s),
            algorithm=algorithm,
        )
        return described_cluster(topology, backend)

    @staticmethod
    def preset(name: str) -> "Cluster":
        """A bundled cluster; `ddpsim presets` lists them."""
        from ddpsim.formats.cluster_presets import cluster_preset

        return cluster_preset(name)


def described_cluster(topology: Topology, backend: Backend) -> Cluster:
    return with_assumed_overheads(
        Cluster(
            name=f"{topology.nodes} × {topology.gpus_per_node} GPUs",
            world_size=topology.world_size,
            ranks_per_node=topology.gpus_per_node,
            all_reduce=topology.all_reduce(backend, topology.world_size),
            backend=backend,
            topology=topology,
            uncertainty=_DESCRIBED_UNCERTAINTY,
            source="described by its links",
            notes=(
                "The cluster's links are described, not measured, and real all-reduces are slower, above all at a few "
                "MiB. An nccl-tests log or `ddpsim calibrate` gives better times.",
            ),
        )
    )


def measured_curves(cluster: Cluster) -> list[MeasuredCurve]:
    """Every curve of a cluster that was not resized, fewest ranks first."""
    own = MeasuredCurve(
        world_size=cluster.world_size,
        ranks_per_node=cluster.ranks_per_node,
        all_reduce=cluster.all_reduce,
        reduce_scatter=cluster.reduce_scatter,
        all_gather=cluster.all_gather,
    )
    others = (run for run in cluster.measured if run.world_size != cluster.world_size)
    return sorted([own, *others], key=lambda run: run.world_size)


def placement_of(cluster: Cluster, world_size: int | None = None) -> Placement:
    """Of the cluster's ranks, or of `world_size`. Where nothing says how they are placed, each is a node."""
    if world_size is None and cluster.ranks_per_node:
        return Placement(cluster.world_size, cluster.ranks_per_node)
    known = [run.ranks_per_node for run in measured_curves(cluster.resized_from or cluster) if run.ranks_per_node]
    return Placement(world_size or cluster.world_size, known[-1] if known else 1)


def benchmarks_of(cluster: Cluster) -> list[Benchmark]:
    """The measured all-reduces that show a link at work."""
    return [_benchmark(cluster, run) for run in measured_curves(cluster) if run.world_size > 1]


def collective_times(cluster: Cluster, kind: CollectiveKind, *, own: bool = False) -> Curve:
    """The idle times of the backend's collective, or of ddpsim's `own`: as measured, or else derived."""
    source = (cluster.deterministic if own else None) or cluster
    if (measured := source.times_of(kind)) is not None:
        return measured
    if source is not cluster:  # ddpsim's all-reduce is made of the two
        return source.all_reduce.scaled(latency=0.5, bandwidth=2)
    if cluster.backend == "gloo" and kind == "reduce_scatter" and not own:
        return cluster.all_reduce  # Gloo runs a whole all-reduce, and keeps a part of the result
    if cluster.world_size == 1:
        return cluster.all_reduce
    at, origin = placement_of(cluster), cluster.resized_from or cluster
    derived = half_of(Benchmark(at, cluster.all_reduce), cluster.backend)
    # Where this kind was measured at another world size, it differs from the derived one here as it did there.
    runs = {_benchmark(origin, run): getattr(run, kind) for run in measured_curves(origin) if run.world_size > 1}
    alike = [each for each, curve in runs.items() if curve and (each.at.nodes > 1) == (at.nodes > 1)]
    if not alike:
        return derived
    nearest = min(anchors(alike, at), key=lambda each: doublings(each.at.world_size, at.world_size))
    return in_step(derived, half_of(nearest, cluster.backend), runs[nearest])


def with_assumed_overheads(cluster: Cluster) -> Cluster:
    """Fills in what a benchmark of collectives cannot tell."""
    overheads = _assumed_overheads(cluster)._asdict()
    return replace(cluster, **overheads, assumed=tuple(name for name, value in overheads.items() if value))


def assumed_for(cluster: Cluster, gpu: GpuSpec | None, fitted: Fitted = FITTED) -> Cluster:
    """The cluster with its assumed overheads worked out for this GPU."""
    return _assumed_anew(cluster, cluster, gpu, fitted)


def _assumed_anew(cluster: Cluster, before: Cluster, gpu: GpuSpec | None = None, fitted: Fitted = FITTED) -> Cluster:
    """Works out again what was assumed of `before`. A figure that someone has set since then is theirs, and stays."""
    if not before.assumed:
        return cluster
    old, new = _assumed_overheads(before)._asdict(), _assumed_overheads(cluster, gpu, fitted)._asdict()
    untouched = [name for name in before.assumed if name in old and getattr(before, name) == old[name]]
    return replace(cluster, **{name: new[name] for name in untouched})


def _assumed_overheads(cluster: Cluster, gpu: GpuSpec | None = None, fitted: Fitted = FITTED) -> Overheads:
    if cluster.backend == "gloo":
        return gloo_overheads(cluster.all_reduce)
    placed = cluster.ranks_per_node is not None
    return nccl_overheads(cluster.all_reduce, placement_of(cluster), placed=placed, gpu=gpu or GpuSpec(), fitted=fitted)


def _benchmark(cluster: Cluster, run: MeasuredCurve) -> Benchmark:
    node_size = run.ranks_per_node or placement_of(cluster, run.world_size).node_size
    return Benchmark(Placement(run.world_size, node_size), run.all_reduce)


def _resized(origin: Cluster, world_size: int) -> Cluster:
    """At a measured world size this gives the measurement. Anywhere else it predicts from the measurements alone."""
    at = placement_of(origin, world_size)
    measured = next((run for run in measured_curves(origin) if run.world_size == world_size), None)
    predicted = Prediction(measured.all_reduce) if measured else _predicted(origin, at)

    def grown(curve: Curve) -> Curve:
        return in_step(curve, origin.all_reduce, predicted.all_reduce)

    def grown_contention(_: Curve, contention: Contention) -> Contention:
        return replace(contention.with_curves(grown), waiting_lost=contention.waiting_lost)

    fixed_batch = (
        f"At world size {world_size} each rank's batch, and so its compute, is held fixed: the global batch changes "
        "with the world size. To hold the global batch fixed, profile with the batch that one rank would get."
    )
    skew_growth = expected_maximum(world_size) / expected_maximum(max(origin.world_size, 2))
    return replace(
        origin.changed(grown, grown_contention),
        world_size=world_size,
        ranks_per_node=measured.ranks_per_node if measured else origin.ranks_per_node and at.per_node,
        all_reduce=predicted.all_reduce,
        reduce_scatter=measured.reduce_scatter if measured else None,
        all_gather=measured.all_gather if measured else None,
        deterministic=origin.deterministic and origin.deterministic.changed(grown, grown_contention),
        rank_skew=min(origin.rank_skew * skew_growth, 100),
        uncertainty=min(origin.uncertainty + predicted.uncertainty, _MAX_UNCERTAINTY),
        resized_from=origin,
        notes=(*origin.notes, fixed_batch, *predicted.notes),
    )


def _predicted(origin: Cluster, at: Placement) -> Prediction:
    if at.world_size == 1:
        return Prediction(Curve())
    if origin.topology:
        uncertainty = ERROR_PER_DOUBLING * doublings(origin.world_size, at.world_size)
        return Prediction(origin.topology.all_reduce(origin.backend, at.world_size), uncertainty)
    if not (benchmarks := benchmarks_of(origin)):
        raise InputError(
            f"{origin.name} was measured on one rank, which says nothing about links, so it cannot be resized to "
            f"{at.world_size}; measure two ranks or more, describe the links by hand, or take one of `ddpsim presets`"
        )
    return predict(benchmarks, origin.backend, at, placed=any(run.ranks_per_node for run in measured_curves(origin)))
