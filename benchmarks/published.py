"""ddpsim's errors on step times that others measured on GPUs. It prints the table in docs/accuracy.md.

    python benchmarks/published.py [--cache FOLDER] [--runs]

`published_runs.json` holds the figures, with their sources. Each job has its time on one GPU (`alone`), and may have
data-parallel `runs` as [world size, bucket cap in MiB, microbatches, milliseconds]. It needs no GPU.
"""

import argparse
import hashlib
import itertools
import json
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import astuple, dataclass, replace
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from published_models import OPTIMIZERS, LanguageModel, image_model
from torch import Tensor, nn

import ddpsim
from ddpsim import Cluster, Workload
from ddpsim.data.assumptions import FITTED, Fitted
from ddpsim.data.cluster import assumed_for, with_assumed_overheads
from ddpsim.data.curve import Curve
from ddpsim.data.gpus import gpu_spec_of
from ddpsim.strategies import strategy_for
from ddpsim.strategies.ddp import DdpSettings

Record = dict[str, Any]

SOURCES: list[Record] = json.loads(Path(__file__).with_name("published_runs.json").read_text())
CANDIDATES = [
    Fitted(*each) for each in itertools.product((0.01, 0.02, 0.025, 0.03), (0, 0.3, 0.6, 0.9), (0, 75e-6, 150e-6))
]
"""What the fitted figures are chosen from when a source is left out."""
CAPS = {
    None: {},
    "one bucket": {"bucket_cap_mb": 2**20},
    "per tensor": {"bucket_cap_mb": 2**-20, "gradient_as_bucket_view": True},
}


@dataclass(frozen=True)
class Run:
    source: str
    profile: Workload
    """What `ddpsim.profile` would have given: the estimate, stretched to the times on one GPU."""
    cluster: Cluster
    keywords: Record
    step_s: float

    def error(self, workload: Workload, fitted: Fitted = FITTED) -> float:
        """By the planner's engine, which gives the time of `ddpsim.simulate` sooner."""
        cluster = replace(assumed_for(self.cluster, gpu_spec_of(workload.device), fitted), assumed=())
        strategy = strategy_for(workload, cluster, DdpSettings.parse(self.keywords))
        return strategy.step_s(strategy.layout) / self.step_s - 1

    @cached_property
    def timeline(self) -> ddpsim.Timeline:
        return ddpsim.simulate(self.profile, self.cluster, **self.keywords)


def estimate(job: Record, gpu: str) -> Workload:
    torch.set_float32_matmul_precision("high" if job["precision"] == "tf32" else "highest")
    with torch.device("meta"):
        if "seq" in job:
            model, inputs = LanguageModel(job["model"]), torch.zeros(job["batch"], job["seq"], dtype=torch.int64)
        else:
            model, inputs = image_model(job["model"]), torch.zeros(job["batch"], 3, 224, 224)  # type: ignore[assignment]
        labels = torch.zeros(job["batch"] * job.get("seq", 1), dtype=torch.int64)
    model.to(torch.bfloat16 if job["precision"] == "bf16_weights" else torch.float32)

    def step(module: nn.Module) -> Tensor:
        with torch.autocast("cuda", dtype=torch.bfloat16, enabled=job["precision"] == "bf16_autocast"):
            return nn.functional.cross_entropy(module(inputs), labels)

    optimizer = OPTIMIZERS[job["optimizer"]](model.parameters()) if "optimizer" in job else None
    workload = ddpsim.estimate(model, step, gpu=gpu, optimizer=optimizer)
    if not job.get("reduce_in_fp32"):
        return workload
    widened = (replace(each, size_bytes=2 * each.size_bytes, dtype="float32") for each in workload.gradients)
    return replace(workload, gradients=tuple(widened))


def cached_estimate(job: Record, gpu: str, cache: Path) -> Workload:
    path = cache / f"{hashlib.sha256(json.dumps([job, gpu]).encode()).hexdigest()[:16]}.json"
    if not path.exists():
        estimate(job, gpu).save(path)
    return Workload.load(path)


def estimate_error(workload: Workload, alone: Record) -> float:
    measured_s = sum(value for name, value in alone.items() if name.endswith("_ms")) / 1e3
    return float(workload.scaled(accumulation_steps=alone.get("accumulation", 1)).compute_s / measured_s - 1)


def stretched(workload: Workload, alone: Record) -> Workload:
    """To the measured step. Measured phases are elapsed times, and so take the place of both clocks."""
    if "step_ms" in alone:
        return workload.scaled(compute_speed=1 + estimate_error(workload, alone))
    if "backward_ms" in alone:
        forward_s, backward_s = alone["forward_ms"] / 1e3, alone["backward_ms"] / 1e3
    else:
        factor = alone["forward_backward_ms"] / 1e3 / (workload.forward_s + workload.backward_s)
        forward_s, backward_s = workload.forward_s * factor, workload.backward_s * factor
    gradients = (
        replace(
            each,
            ready_s=backward_s * min(each.ready_s / workload.backward_s, 1),
            **dict.fromkeys(("needed_s", "host_ready_s", "host_needed_s")),  # type: ignore[arg-type]
        )
        for each in workload.gradients
    )
    return Workload(
        forward_s=forward_s,
        backward_s=backward_s,
        optimizer_s=alone["optimizer_ms"] / 1e3,
        gradients=tuple(gradients),
        buffer_sizes_bytes=workload.buffer_sizes_bytes,
        device=workload.device,
    )


def cluster_of(described: Record, world_size: int) -> Cluster:
    if "preset" in described:
        return Cluster.preset(described["preset"]).resized(world_size)
    if "links" in described:
        return Cluster.from_links(**described["links"]).resized(world_size)
    curve = Curve(points=tuple((size_bytes, ms / 1e3) for size_bytes, ms in described["curve_bytes_ms"]))
    return with_assumed_overheads(Cluster(world_size=world_size, all_reduce=curve, backend="nccl"))


def runs_of(source: Record, job: Record, workload: Workload) -> Iterator[Run]:
    for world_size, cap, microbatches, step_ms in job.get("runs", ()):
        yield Run(
            source["name"],
            stretched(workload, job["alone"]).scaled(accumulation_steps=microbatches),
            cluster_of(source["clusters"][str(world_size)], world_size),
            CAPS.get(cap, {"bucket_cap_mb": cap}),  # type: ignore[arg-type]
            step_ms / 1e3,
        )


def errors_when_left_out(runs: Sequence[Run]) -> tuple[list[float], dict[str, Fitted]]:
    """Each run's error under the figures that suit the other sources best, each of which counts the same."""
    errors = {fitted: [run.error(run.profile, fitted) for run in runs] for fitted in CANDIDATES}
    names = list(dict.fromkeys(run.source for run in runs))

    def misfit(fitted: Fitted, name: str) -> float:
        return fmean(abs(error) for run, error in zip(runs, errors[fitted], strict=True) if run.source == name)

    chosen = {
        name: min(CANDIDATES, key=lambda fitted: sum(misfit(fitted, other) for other in names if other != name))
        for name in names
    }
    return [errors[chosen[run.source]][index] for index, run in enumerate(runs)], chosen


def row(title: str, hardware: str, results: Sequence[tuple[Run, float]]) -> str:
    def summary(errors: Sequence[float]) -> str:
        return f"{fmean(map(abs, errors)):.1%} ({max(errors, key=abs):+.0%})" if errors else ""

    timelines = [(run, run.timeline) for run, _ in results]
    ranges = [(run.step_s, each.step_s, *(each.step_range_s or ())) for run, each in timelines]
    held = sum(low_s <= real_s <= high_s for real_s, _, low_s, high_s in ranges)
    cells = [
        summary([error for _, error in results]),
        f"{held} of {len(ranges)}, {fmean((high - low) / s for _, s, low, high in ranges):.0%} wide" if ranges else "",
    ]
    return f"| {' | '.join([title, hardware, *cells])} |"


def report(cache: Path, list_runs: bool) -> None:
    runs: list[Run] = []
    for source in SOURCES:
        for job in filter(lambda job: "runs" in job, source["jobs"]):
            workload = cached_estimate(job, job.get("gpu", source["gpu"]), cache)
            runs += runs_of(source, job, workload)
    left_out, chosen = errors_when_left_out(runs)
    results = list(zip(runs, left_out, strict=True))

    print("| Source | Hardware | Error (worst) | In range |")
    print("|---" * 4 + "|")
    for source in filter(lambda source: source["name"] in chosen, SOURCES):
        name = source["name"]
        link = f"[{name}](https://github.com/{source['repository']}/tree/{source['commit'][:12]})"
        print(row(link, source["hardware"], [each for each in results if each[0].source == name]))
    print(row("All", "", results))
    print("\nFitted without each source (speed spread, slowdown, start spread):")
    print(*(f"  {name}: {astuple(fitted)}" for name, fitted in chosen.items()), sep="\n")
    for run in runs if list_runs else ():
        print(run.source, run.cluster.world_size, run.keywords, f"{run.step_s:.4f} s {run.error(run.profile):+.1%}")


def main(report: Callable[[Path, bool], None], description: str | None) -> None:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cache", type=Path, help="keeps the estimates, which take most of the time")
    parser.add_argument("--runs", action="store_true", help="also list each run")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")  # the caveats of each prediction, and torch's about autocast without a GPU
    with tempfile.TemporaryDirectory() as temporary:
        (folder := arguments.cache or Path(temporary)).mkdir(parents=True, exist_ok=True)
        report(folder, arguments.runs)


if __name__ == "__main__":
    main(report, __doc__)
