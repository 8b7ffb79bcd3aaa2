"""The errors of `estimate_config` on language-model runs that others measured. It prints the table in docs/accuracy.md.

    python benchmarks/published_recipes.py

`published_recipes.json` holds the figures, with their sources. A run without `step_s` ran out of memory.
Two rates were fitted to these runs, so the table uses their values from before that fit. A source that has other
steps in the fit of `fit_roofline.py` is predicted by a fit without them. It needs no GPU.
"""

import json
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from fit_roofline import Step, fitted, published_steps, summary

import ddpsim
from ddpsim import Cluster
from ddpsim.data.gpus import GPUS, chosen_gpu
from ddpsim.data.memory_limit import MemoryLimit
from ddpsim.data.recipe import Recipe
from ddpsim_torch.measure.estimation.config_estimator import ConfigEstimator
from ddpsim_torch.measure.estimation.hugging_face import Architecture
from ddpsim_torch.measure.estimation.roofline import Roofline

PUBLISHED = json.loads(Path(__file__).with_suffix(".json").read_text())
GIB = 2**30
BEFORE_THESE_RUNS = Roofline(attention_flops_per_s=2.6e12, product_share=0.85)
OTHER_GPUS = {"H100-96GB-HBM2e": vars(GPUS["H100"]) | {"memory_bytes": 95 * GIB, "memory_bytes_per_s": 2.4e12}}


def cluster_of(run: dict[str, Any]) -> Cluster:
    """A preset, unless the source states a slower network than the preset's."""
    is_a100 = run["gpu"] == "A100"
    preset, preset_gbit_per_s = ("a100-infiniband", 1600) if is_a100 else ("h100-cluster", 3200)
    if run.get("node_gbit_per_s", preset_gbit_per_s) >= preset_gbit_per_s:
        return Cluster.preset(preset).resized(run["gpus"])
    return Cluster.from_links(
        nodes=run["gpus"] // 8,
        gpus_per_node=8,
        intra_node_bytes_per_s=230e9 if is_a100 else 370e9,
        intra_node_latency_s=2e-6,
        inter_node_bytes_per_s=run["node_gbit_per_s"] * 1e9 / 8,
        inter_node_latency_s=10e-6,
    )


def predicted(run: dict[str, Any], estimator: ConfigEstimator) -> tuple[float, int, bool]:
    """The step, its peak memory, and whether that fits. One GPU without a wrapper holds what the leanest one does."""
    recipe = Recipe(**({"precision": "bf16-master"} | run["recipe"]))
    workload, cluster = estimator.estimate(recipe).scaled(accumulation_steps=run["microbatches"]), cluster_of(run)
    step = ddpsim.simulate(workload, cluster, strategy="fsdp", **run.get("fsdp", {}))
    step_s, peak_bytes = step.step_s, step.peak_memory_bytes or 0
    if "fsdp" not in run:
        ddp = ddpsim.simulate(workload, cluster, gradient_as_bucket_view=True)
        step_s, peak_bytes = workload.compute_s, min(peak_bytes, ddp.peak_memory_bytes or 0)
    return step_s, peak_bytes, peak_bytes <= MemoryLimit(estimator.gpu.memory_bytes).usable_bytes


def report(steps: Sequence[Step]) -> None:
    rows: dict[str, tuple[list[float], list[float]]] = {}
    fits_as_it_ran = []
    for source in PUBLISHED["sources"]:
        others = [step for step in steps if step.source != source["name"]]
        roofline = fitted(others) if len(others) < len(steps) else BEFORE_THESE_RUNS
        roofline = replace(roofline, attention_flops_per_s=BEFORE_THESE_RUNS.attention_flops_per_s)
        times, peaks = rows[f"[{source['name']}](https://github.com/{source['repository']})"] = [], []
        estimators: dict[tuple[str, str], ConfigEstimator] = {}
        for run in source["runs"]:
            if (key := (run["model"], run["gpu"])) not in estimators:
                gpu = chosen_gpu(OTHER_GPUS.get(run["gpu"], run["gpu"]))
                estimators[key] = ConfigEstimator(Architecture(PUBLISHED["models"][run["model"]]), gpu, roofline)
            step_s, peak_bytes, fits = predicted(run, estimators[key])
            times += [step_s / run["step_s"] - 1] if "step_s" in run else []
            peaks += [peak_bytes / GIB / run["allocated_gib"] - 1] if "allocated_gib" in run else []
            fits_as_it_ran.append(fits == ("step_s" in run))
    rows["All"] = [e for times, _ in rows.values() for e in times], [e for _, peaks in rows.values() for e in peaks]
    print("| Source | Timed runs | Error (worst) | Runs with memory | Error (worst) |\n|---|---|---|---|---|")
    for name, (times, peaks) in rows.items():
        print(f"| {name} | {len(times)} | {summary(times)} | {len(peaks) or ''} | {summary(peaks)} |")
    print(f"\nWhether a run fits is predicted rightly for {sum(fits_as_it_ran)} of {len(fits_as_it_ran)}.")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    report(list(published_steps()))
