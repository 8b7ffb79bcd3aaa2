"""Fits a calibrated cluster to the steps that a real model took on it."""

from collections.abc import Sequence
from dataclasses import replace

from ddpsim.data.cluster import Cluster
from ddpsim.data.overheads import Contention
from ddpsim.data.settings import Settings
from ddpsim.data.workload import Workload
from ddpsim.strategies import strategy_for

_FACTORS = (1.0, 0.8, 1.25, 0.6, 1.6, 0.4, 2.0, 0.2, 2.5, 0.05, 3.2, 4.0)
"""Nearest to the calibration first, which stands unless another fits clearly better."""
_CLEARLY_BETTER = 0.002


def refitted(cluster: Cluster, workload: Workload, measured_s: Sequence[tuple[Settings, float]]) -> Cluster:
    """Scales the compute that all-reduces take away: the one cost that calibration measures on a stand-in."""

    def error(candidate: Cluster) -> float:
        errors = []
        for settings, seconds in measured_s:
            strategy = strategy_for(workload, candidate, settings)
            errors.append(abs(strategy.step_s(strategy.layout) / seconds - 1))
        return sum(errors) / len(errors)

    best, best_error = cluster, error(cluster)
    for factor in _FACTORS[1:]:
        own = cluster.deterministic
        candidate = replace(
            cluster,
            contention=_scaled(cluster.contention, factor),
            deterministic=own and replace(own, contention=_scaled(own.contention, factor)),
        )
        if (candidate_error := error(candidate)) < best_error - _CLEARLY_BETTER:
            best, best_error = candidate, candidate_error
    return replace(best, source=f"{cluster.source}, and refitted to a run of {workload.name}")


def _scaled(contention: Contention, factor: float) -> Contention:
    return replace(contention, compute_lost=contention.compute_lost.scaled(latency=factor, bandwidth=1 / factor))
