"""Derives the curves of the measured cluster presets from published nccl-tests logs.

    python scripts/derive_cluster_presets.py LOGS

LOGS is a folder laid out as in `LOGS_OF` below; docs/clusters.md says where each log was published. Outliers are
dropped, and each curve is made to rise with size, sampled at the powers of four and rounded to three digits. Sizes
below those of a log follow NCCL's own latencies.
"""

import argparse
import json
from pathlib import Path

import numpy as np

import ddpsim
from ddpsim.costs.coverage import without_outliers
from ddpsim.data.cluster import MeasuredCurve, measured_curves
from ddpsim.data.curve import Curve
from ddpsim.data.overheads import COLLECTIVE_KINDS
from ddpsim.data.topology import NCCL_BASE_S, Placement, hops, nccl_half_ring
from ddpsim.formats.files import write_text

OUTPUT = Path(ddpsim.__file__).parent / "formats" / "preset_curves.json"
NCCL_HOPS_S = (1e-6, 5e-6)
"""Of NCCL's tree under its quickest protocol, inside a node and between nodes."""
LOGS_OF = {
    "a100-infiniband": [f"azure_a100_ib/r{ranks:04}.txt" for ranks in (2, 4, 8, 16, 32, 64, 128)],
    # Without the 64-rank run, which was slower than the 128-rank one.
    "a100-abci": [f"abci_a100_ib/r{ranks:04}.txt" for ranks in (4, 8, 16, 32, 128)],
    "a100-efa": ["a100_efa_16r_prefixed.txt"],
    "h100-cluster": ["h100_multi_collective/r0008.txt", "h100_multi_collective/r0080.txt"],
    "h200-roce": ["h200_roce_2r.txt"],
}


def derive(logs: Path) -> str:
    presets = []
    for name, paths in LOGS_OF.items():
        curves = measured_curves(ddpsim.Cluster.load(*(logs / path for path in paths)))
        lines = ",\n".join(f"  {json.dumps(smoothed(curve))}" for curve in curves)
        presets.append(f' "{name}": [\n{lines}\n ]')
    return "{\n" + ",\n".join(presets) + "\n}\n"


def smoothed(run: MeasuredCurve) -> dict[str, object]:
    at = Placement(run.world_size, run.ranks_per_node or 1)
    inside, between = hops("tree", at)
    tree_s, half_ring_s = (
        NCCL_BASE_S + inside * NCCL_HOPS_S[0] + between * NCCL_HOPS_S[1],
        nccl_half_ring(at, 0).floor_s,
    )
    return {"world_size": run.world_size, "ranks_per_node": run.ranks_per_node} | {
        kind: sampled(curve, tree_s if kind == "all_reduce" else half_ring_s)
        for kind in COLLECTIVE_KINDS
        if (curve := getattr(run, kind))
    }


def sampled(curve: Curve, empty_s: float) -> list[tuple[int, float]]:
    """Below the smallest measured size, the time beside the bytes falls to `empty_s` as the root of the size.

    That is how long a pipeline with the best chunks takes to fill.
    """
    (first, first_s), last = curve.points[0], min(curve.points[-1][0], 2**32)
    powers = {4**power for power in range(5, 17) if 4**power < last and not 0.99 < 4**power / max(first, 1) < 1.01}
    sizes = np.array(sorted(powers | {max(first, 2**10), last}))
    filling_s = (first_s - first * curve.slope - empty_s) * np.sqrt(sizes / max(first, 1))
    times_s = np.where(sizes < first, empty_s + filling_s + sizes * curve.slope, without_outliers(curve).over(sizes))
    return [(int(size), float(f"{s:.3g}")) for size, s in zip(sizes, np.maximum.accumulate(times_s), strict=True)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("logs", type=Path)
    write_text(OUTPUT, derive(parser.parse_args().logs))
