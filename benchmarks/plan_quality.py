"""The DDP plan and the sharded step against their baselines over every preset, in simulation, as a Markdown table.

python benchmarks/plan_quality.py
"""

import statistics
import warnings
from collections import defaultdict

import ddpsim
from ddpsim import Cluster, Plan, Workload
from ddpsim.data.plan import BEST_CAP, DEFAULT
from ddpsim.formats.cluster_presets import CLUSTER_PRESETS
from ddpsim.formats.workload_presets import WORKLOAD_PRESETS
from ddpsim.strategies.sharded import MEGATRON

WORLD_SIZES = (8, 64, 512)
NIL = 0.01
HEADER = (
    "DDP plan over the default",
    "Over the best cap",
    "Over MG-WFBP",
    "Sharded over the best cap",
    "Over Megatron's rule",
    "Sharded gains under 1%",
)


def gains(plans: list[Plan], rival: str) -> list[float]:
    return [1 - plan.step_s / plan.baseline(rival).step_s for plan in plans]


def summary(shares: list[float]) -> str:
    return " / ".join(f"{round(100 * pick(shares), 1) + 0:.1f}" for pick in (min, statistics.median, max))


def row(name: str, pairs: list[tuple[Plan, Plan]]) -> str:
    ddp, sharded = map(list, zip(*pairs, strict=True))
    columns = [gains(ddp, rival) for rival in (DEFAULT, BEST_CAP, "MG-WFBP")]
    columns += [gains(sharded, rival) for rival in (BEST_CAP, MEGATRON)]
    nil = sum(gain < NIL for gain in gains(sharded, BEST_CAP))
    return f"| {name} | {' | '.join(map(summary, columns))} | {nil} of {len(pairs)} |"


def main() -> None:
    warnings.simplefilter("ignore", ddpsim.DdpsimWarning)
    groups: dict[str, list[tuple[Plan, Plan]]] = defaultdict(list)
    for cluster_name in CLUSTER_PRESETS:
        for world_size in WORLD_SIZES:
            cluster = Cluster.preset(cluster_name).resized(world_size)
            for workload_name in WORKLOAD_PRESETS:
                workload = Workload.preset(workload_name)
                pair = ddpsim.plan(workload, cluster), ddpsim.plan(workload, cluster, strategy="sharded")
                for group in (workload_name, cluster_name, "all"):
                    groups[group].append(pair)
    print(f"| | {' | '.join(HEADER)} |\n|---{'|---' * len(HEADER)}|")
    for name in (*WORKLOAD_PRESETS, *CLUSTER_PRESETS, "all"):
        print(row(name, groups[name]))
    print("\nEach cell is the least / median / most time saved, in percent.")


if __name__ == "__main__":
    main()
