"""Fits the figures of `ddpsim.estimate` that no data sheet or trace gives, to the published one-GPU steps.

    python benchmarks/fit_roofline.py

It prints the best values, and each source's error under the values that suit the other sources best. Those are the
errors to expect on a model that took no part in the fit. It needs no GPU.
"""

import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from math import sqrt
from statistics import fmean
from unittest.mock import patch

import numpy as np
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ddpsim.data.clocks import Work
from ddpsim.data.gpus import Gpu, chosen_gpu
from ddpsim.data.workload import Workload
from ddpsim_torch.base.job import Job
from ddpsim_torch.measure.estimation import estimator
from ddpsim_torch.measure.estimation.emulation import EmulatedGpu
from ddpsim_torch.measure.estimation.kernels import Kernel
from ddpsim_torch.measure.estimation.roofline import Roofline
from ddpsim_torch.measure.survey import Survey

CANDIDATES = {
    "python_s": [2e-6, 4e-6, 6e-6, 8e-6, 10e-6],
    "reduction_share": [0.55, 0.6, 0.65, 0.7, 0.8],
    "product_share": [0.75, 0.8, 0.85, 0.9, 0.95],
    "tile_s": [1e-6, 2e-6, 3e-6, 4e-6, 5e-6],
    "group_channels": [32, 64, 96, 128],
}


class Launches:
    """A run of kernels, each distinct one priced once."""

    def __init__(self, launches: Sequence[tuple[Kernel, bool]]) -> None:
        self._distinct = {launch: place for place, launch in enumerate(dict.fromkeys(launches))}
        self._order = np.array([self._distinct[launch] for launch in launches], dtype=int)

    def work(self, roofline: Roofline, gpu: Gpu) -> Work:
        if not self._distinct:
            return Work()
        each_s = [
            (roofline.device_s(kernel, gpu), roofline.host_s(kernel, from_python=from_python))
            for kernel, from_python in self._distinct
        ]
        device_s, host_s = np.array(each_s)[self._order].cumsum(axis=0).T
        return Work(device_s[-1], host_s[-1], device_s[-1] + max(0.0, (host_s - device_s).max()))


@dataclass(frozen=True)
class Step:
    source: str
    gpu: Gpu
    accumulation_steps: int
    measured_s: float
    microbatch: Launches
    update: Launches

    def error(self, roofline: Roofline) -> float:
        microbatches = self.microbatch.work(roofline, self.gpu).repeated(self.accumulation_steps)
        return float(microbatches.then(self.update.work(roofline, self.gpu)).elapsed_s / self.measured_s - 1)


def published_steps() -> Iterator[Step]:
    import published

    emulate, seen = estimator.emulate, []

    def keeping_kernels(job: Job, emulated: EmulatedGpu, make_survey: type[Survey]) -> tuple[Workload, Survey]:
        updates: list[int] = []
        with register_optimizer_step_pre_hook(lambda *_: updates.append(len(emulated.kernels))):
            result = emulate(job, emulated, make_survey)
        first, last = updates or [len(emulated.kernels)] * 2
        seen[:] = Launches(emulated.kernels[:first]), Launches(emulated.kernels[last:])
        return result

    for source in published.SOURCES:
        for job in source["jobs"] if source["gpu_is_known"] else ():
            gpu, alone = job.get("gpu", source["gpu"]), job["alone"]
            with patch.object(estimator, "emulate", keeping_kernels):
                published.estimate(job, gpu)
            measured_s = sum(value for name, value in alone.items() if name.endswith("_ms")) / 1e3
            yield Step(source["name"], chosen_gpu(gpu), alone.get("accumulation", 1), measured_s, *seen)


def mean_errors(steps: Sequence[Step], roofline: Roofline) -> dict[str, float]:
    sources = dict.fromkeys(step.source for step in steps)
    return {name: fmean(abs(step.error(roofline)) for step in steps if step.source == name) for name in sources}


def fitted(steps: Sequence[Step]) -> Roofline:
    """One figure at a time, from the middle of each range, until none moves.

    A source's steps share their host and their code, so it counts by the square root of their number.
    """
    counts = Counter(step.source for step in steps)

    def misfit(roofline: Roofline) -> float:
        return sum(error * sqrt(counts[source]) for source, error in mean_errors(steps, roofline).items())

    best = Roofline(**{name: values[len(values) // 2] for name, values in CANDIDATES.items()})
    while True:
        before = best
        for name, values in CANDIDATES.items():
            tried = [best, *(replace(best, **{name: value}) for value in values)]
            best = min(tried, key=misfit)
        if best == before:
            return best


def summary(errors: Sequence[float]) -> str:
    return f"{fmean(map(abs, errors)):.1%} ({max(errors, key=abs):+.0%})" if errors else ""


def report(steps: Sequence[Step]) -> None:
    def values(roofline: Roofline) -> str:
        return ", ".join(f"{getattr(roofline, name):g}" for name in CANDIDATES)

    print(f"{', '.join(CANDIDATES)}\nshipped: {values(Roofline())}\nfitted:  {values(fitted(steps))}\n")
    print("| Source | Steps | Error (worst) |\n|---|---|---|")
    left_out, fits = [], {}
    for source in dict.fromkeys(step.source for step in steps):
        fits[source] = fitted([step for step in steps if step.source != source])
        left_out += (errors := [step.error(fits[source]) for step in steps if step.source == source])
        print(f"| {source} | {len(errors)} | {summary(errors)} |")
    print(f"| All | {len(steps)} | {summary(left_out)} |")
    print(f"\nFour in five of these errors are within {np.quantile(np.abs(left_out), 0.8):.0%}.")
    print(*(f"fitted without {source}: {values(roofline)}" for source, roofline in fits.items()), sep="\n")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    report(list(published_steps()))
