"""Describes what a plan is made from: a workload and a cluster."""

from ddpsim.costs.usual_bandwidth import bandwidth_verdict
from ddpsim.data.clocks import HostTimes
from ddpsim.data.cluster import Cluster
from ddpsim.data.overheads import CollectiveKind, spelled
from ddpsim.data.workload import StepBreakdown, TracedRun, Workload
from ddpsim.strategies.simulation import simulate_traced
from ddpsim.units import MIB, format_bytes, format_seconds
from ddpsim.views.description import (
    Description,
    Fact,
    Table,
    counted,
    elided,
    format_change,
    format_rate,
    shares_table,
)

_ORIGINS = {"profile": "profiled", "trace": "read from a profiler trace", "estimate": "an estimate, not a measurement"}
_DETAILS = {"sizes": "sizes only; the names are made up", "buckets": "only the sums of the traced buckets"}
_FIELD_MEANINGS = {
    "contention": "how collectives and compute slow each other",
    "ddp_costs": "DDP's own work",
    "rank_skew": "how far the slowest rank lags",
}
_HALVES: tuple[CollectiveKind, ...] = ("reduce_scatter", "all_gather")
_SHOWN_SIZES_BYTES = (2**10, 2**16, MIB, 4 * MIB, 16 * MIB, 64 * MIB, 256 * MIB)
_LARGEST_GRADIENTS = 5


def describe_workload(workload: Workload) -> Description:
    largest = sorted(workload.gradients, key=lambda gradient: -gradient.size_bytes)[:_LARGEST_GRADIENTS]
    tables = [
        Table(
            title="Largest gradients",
            columns=("Parameter", "Size", "Ready in backward"),
            rows=[
                (g.name, format_bytes(g.size_bytes), "unused" if g.unused else format_seconds(g.ready_s))
                for g in largest
            ],
        )
    ]
    facts = _workload_facts(workload)
    if workload.host:
        tables.insert(0, _two_clocks(workload, workload.host))
    if workload.traced:
        if workload.traced.breakdown:
            parts = traced_parts(workload.traced.breakdown)
            tables.insert(0, shares_table("Where the traced step went", ("Part", "Time"), parts, format_seconds))
        facts += traced_facts(workload, workload.traced)
        if workload.traced.bucket_sizes_bytes:
            tables.append(_traced_buckets(workload.traced))
    return Description(
        title=f"Workload {workload.name}",
        headline=[
            f"{counted(len(workload.gradients), 'gradient')} of {format_bytes(workload.size_bytes)} in all; "
            f"a step computes for {format_seconds(workload.compute_s)}."
        ],
        facts=facts,
        tables=tables,
        assumptions=workload_assumptions(workload),
        notes=workload.notes,
    )


def describe_cluster(cluster: Cluster) -> Description:
    curve, world_size = cluster.all_reduce, cluster.world_size
    facts = [
        ("Backend", cluster.backend or ""),
        ("Device", cluster.device or ""),
        ("Ranks per node", str(cluster.ranks_per_node or "")),
    ]
    if cluster.measured:
        facts.append(("Measured on", f"{', '.join(str(run.world_size) for run in cluster.measured)} ranks"))
    if curve.points and not cluster.topology:
        smallest, largest = (format_bytes(curve.points[end][0]) for end in (0, -1))
        facts.append(("Curve", f"{counted(len(curve.points), 'point')} from {smallest} to {largest}"))
    if cluster.spread:
        facts.append(("Noise", f"{cluster.spread:.1%}"))
    facts += [("Collectives at once", str(cluster.contention.lanes)), ("Source", cluster.source)]

    bus_factor = 2 * (world_size - 1) / world_size
    columns: tuple[str, ...] = ("Size", "Time", "Algorithm bandwidth", "Bus bandwidth")
    rows: list[tuple[str, ...]] = []
    for size in _SHOWN_SIZES_BYTES:
        seconds = curve.at(size)
        rates = (format_rate(size, seconds), format_rate(size * bus_factor, seconds))
        own = [format_seconds(cluster.deterministic.all_reduce.at(size))] if cluster.deterministic else []
        rows.append((format_bytes(size), format_seconds(seconds), *rates, *own))
    if cluster.deterministic:
        columns += ("Deterministic",)
    return Description(
        title=f"Cluster {cluster.name}",
        headline=[
            f"On {counted(world_size, 'rank')} an all-reduce takes at least {format_seconds(curve.floor_s)}, "
            f"and a large one runs at {format_rate(1, curve.slope)}.",
            *filter(None, [bandwidth_verdict(cluster)]),
        ],
        facts=[fact for fact in facts if fact[1]],
        tables=[
            Table(title="All-reduce on the idle cluster", columns=columns, rows=rows, text_columns=()),
            _halves_table(cluster),
        ],
        assumptions=cluster_assumptions(cluster),
        notes=cluster.notes,
    )


def workload_assumptions(workload: Workload) -> list[str]:
    if workload.origin == "estimate":
        return ["The workload is an estimate: its times were computed, not measured."]
    return []


def cluster_assumptions(cluster: Cluster) -> list[str]:
    assumptions = []
    if cluster.topology:
        assumptions.append("All-reduce times follow from the links as they were described; none was measured.")
    if cluster.assumed:
        fields = (f"{_FIELD_MEANINGS[name]} ({name})" if name in _FIELD_MEANINGS else name for name in cluster.assumed)
        assumptions.append(f"Defaults stand in for what was not measured: {'; '.join(fields)}.")
    if cluster.uncertainty:
        assumptions.append(
            f"All-reduce times on {counted(cluster.world_size, 'rank')} are predicted, not measured; "
            f"expect them to be off by about {cluster.uncertainty:.0%}."
        )
    return assumptions


def traced_parts(breakdown: StepBreakdown) -> dict[str, float]:
    return {
        "Compute": breakdown.compute_s,
        "Exposed communication": breakdown.exposed_s,
        "Waiting for other ranks": breakdown.waiting_s,
        "Host": breakdown.host_s,
        "DDP's own work": breakdown.ddp_s,
        "Data loading": breakdown.data_s,
        "Unexplained": breakdown.unexplained_s,
    }


def _two_clocks(workload: Workload, host: HostTimes) -> Table:
    phases = {
        "Forward": (workload.forward_s, host.forward_s),
        "Backward": (workload.backward_s, host.backward_s),
        "Clipping": (workload.clip_s, host.clip_s),
        "Optimizer": (workload.optimizer_s, host.optimizer_s),
    }
    waits = f"waits for the device after {' and '.join(host.waits_after)}" if host.waits_after else "never waits"
    return Table(
        title="The device and the host",
        columns=("Phase", "Device", "Host"),
        rows=[(name, *map(format_seconds, times_s)) for name, times_s in phases.items() if any(times_s)],
        caption=f"The host issues work that the device does later, so the slower one sets the pace. The host {waits}.",
    )


def _halves_table(cluster: Cluster) -> Table:
    derived = [spelled(kind) for kind in _HALVES if cluster.times_of(kind) is None]
    return Table(
        title="The collectives of the sharded strategies",
        columns=("Size", *(spelled(k).capitalize() + " (assumed)" * (spelled(k) in derived) for k in _HALVES)),
        rows=[
            (format_bytes(size), *(format_seconds(cluster.collective_s(kind, size)) for kind in _HALVES))
            for size in _SHOWN_SIZES_BYTES
        ],
        text_columns=(),
        caption="Sizes are of the whole tensor."
        + (" Assumed times are derived from the all-reduce's." if derived else ""),
    )


def _workload_facts(workload: Workload) -> list[Fact]:
    unused = sum(gradient.unused for gradient in workload.gradients)
    exchanged = format_bytes(sum(exchange.size_bytes for exchange in workload.exchanges))
    one_clock, optimizer, activations = workload.host is None, workload.optimizer, workload.activations
    batch = [
        counted(n, noun) for n, noun in ((workload.batch_samples, "sample"), (workload.batch_tokens, "token")) if n
    ]
    levels = (size for _, size in activations.forward + activations.backward) if activations else ()
    facts = [
        ("Forward", format_seconds(workload.forward_s), one_clock),
        ("Backward", format_seconds(workload.backward_s), one_clock),
        ("Clipping", format_seconds(workload.clip_s), one_clock and workload.clip_s),
        ("Optimizer", format_seconds(workload.optimizer_s), one_clock and workload.optimizer_s),
        ("Batch on a rank", ", ".join(batch), True),
        ("Microbatches", str(workload.accumulation_steps), workload.accumulation_steps > 1),
        ("Device busy", f"{workload.busy_share or 0:.0%} of backward", one_clock and workload.busy_share is not None),
        ("Noise", f"{workload.spread:.1%} of the step", workload.spread),
        ("Data types", ", ".join(sorted({gradient.dtype for gradient in workload.gradients})), True),
        ("Unused", counted(unused, "parameter"), unused),
        ("Buffers", format_bytes(sum(workload.buffer_sizes_bytes)), workload.buffer_sizes_bytes),
        ("Frozen weights", format_bytes(sum(weight.size_bytes for weight in workload.frozen)), workload.frozen),
        ("Activations", f"{format_bytes(max(levels, default=0))} at most", activations),
        ("Optimizer state", f"{format_bytes(optimizer.state_bytes)} ({optimizer.name})" if optimizer else "", True),
        ("Own collectives", f"{counted(len(workload.exchanges), 'call')}, {exchanged}", workload.exchanges),
        ("DDP keywords", ", ".join(f"{key}={value!r}" for key, value in workload.ddp_kwargs.items()), True),
        ("Device", workload.device or "", True),
        ("PyTorch", f"{workload.torch_version or ''}{' (compiled)' if workload.compiled else ''}".strip(), True),
        ("Origin", _ORIGINS.get(workload.origin or "", ""), True),
        ("Known of gradients", _DETAILS.get(workload.detail, ""), True),
        ("Source", workload.source, True),
    ]
    return [(label, text) for label, text, shown in facts if shown and text]


def traced_facts(workload: Workload, traced: TracedRun) -> list[Fact]:
    buckets = f" with {counted(len(traced.bucket_sizes_bytes), 'bucket')}" if traced.bucket_sizes_bytes else ""
    facts = [("Traced step", f"{format_seconds(traced.step_s)} on {counted(traced.world_size, 'rank')}{buckets}")]
    if step := simulate_traced(workload):
        change = format_change(step.step_s, traced.step_s)
        facts.append(("Simulated step", f"{format_seconds(step.step_s)} ({change}), with the traced buckets"))
    if traced.fitted_s:
        text = f"{format_seconds(traced.fitted_s)} of the GPU's idle time counts as compute, so that the steps match."
        if step:
            unfitted_s = step.step_s - traced.fitted_s
            text += (
                f" Without it the step takes {format_seconds(unfitted_s)} ({format_change(unfitted_s, traced.step_s)})."
            )
        facts.append(("Fitted", text))
    return facts


def _traced_buckets(traced: TracedRun) -> Table:
    times = [format_seconds(seconds) for seconds in traced.all_reduce_s]
    return Table(
        title="Traced buckets",
        columns=("#", "Bytes", "Size", "All-reduce"),
        rows=elided(
            traced.bucket_sizes_bytes,
            lambda i, size: (str(i), f"{size:,}", format_bytes(size), times[i] if i < len(times) else "not traced"),
        ),
        text_columns=(),
    )
