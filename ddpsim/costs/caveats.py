"""What a prediction rests on that its user should know: caveats, which warn, and assumptions, which do not."""

from collections.abc import Mapping, Sequence

from ddpsim.costs.cost_model import CollectiveCost
from ddpsim.costs.coverage import curve_caveats
from ddpsim.costs.traced import slower_than_benchmark
from ddpsim.data.clocks import HostTimes
from ddpsim.data.cluster import Cluster
from ddpsim.data.gpus import gpu_called
from ddpsim.data.overheads import CollectiveKind, spelled
from ddpsim.data.workload import Workload

_HOST_FORWARD_S, _HOST_BACKWARD_S = 60e-6, 100e-6
"""For each gradient. Published host-bound steps spend 95 to 140 µs on one in backward, and less in forward."""


def caveats(workload: Workload, cluster: Cluster, deterministic: bool, sent_bytes: Sequence[int]) -> tuple[str, ...]:
    notes = [*workload.notes, *cluster.notes, *curve_caveats(cluster, sent_bytes)]
    if cluster.world_size > 1 and not cluster.all_reduce.slope:
        notes.append(
            "The cluster's all_reduce has neither seconds_per_byte nor points, so bytes cost nothing to send. Add one "
            "of them, unless that is meant."
        )
    if slower := slower_than_benchmark(workload, cluster):
        notes.append(slower)
    ours, theirs = (gpu_called(name) if name else None for name in (workload.device, cluster.device))
    if ours and theirs and ours != theirs:
        notes.append(
            f"The workload's times are for the {ours.name}, but the cluster's GPU is the {theirs.name}. Profile or "
            "estimate the model for that GPU."
        )
    if deterministic and cluster.backend and cluster.deterministic is None:
        notes.append(
            "Deterministic reduction was not measured on this cluster, so its time is assumed from "
            "the backend's all-reduce. `ddpsim calibrate` measures it."
        )
    return tuple(notes)


def assumed_host(workload: Workload) -> HostTimes:
    """For a GPU workload that has no host times: a usual pace, but never one that would lengthen its own step."""
    count = len(workload.gradients)
    return HostTimes(
        forward_s=min(workload.forward_s, count * _HOST_FORWARD_S),
        backward_s=min(workload.backward_s, count * _HOST_BACKWARD_S),
    )


def assumptions(
    workload: Workload, collectives: Mapping[CollectiveKind, CollectiveCost], host: HostTimes | None
) -> tuple[str, ...]:
    """What this step assumes beyond the inputs' own defaults. `collectives` are those that it uses."""
    found = []
    if derived := [spelled(kind) for kind, cost in collectives.items() if cost.assumed]:
        found.append(f"The times of {' and '.join(derived)} are derived from those of the all-reduce.")
    if host and not workload.host:
        found.append("The workload has no host times, so the host is taken to issue its work at a usual pace.")
    return tuple(found)
