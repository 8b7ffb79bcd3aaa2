"""Predicted against measured step times on real ranks, as a Markdown table.

    python benchmarks/accuracy.py --nproc 2 --link 1gbit [CASE ...]

Under torchrun, leave --nproc out. Every setting gets one step in each round, and errors are medians of the ratios
within a round. A second copy of DDP's default shows the noise floor.
"""

import argparse
import copy
import statistics
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import ddpsim
from ddpsim.data.workload import Workload
from ddpsim.planner.planning import quiet_plan
from ddpsim.strategies.ddp import DdpSettings
from ddpsim_torch.base.groups import from_all_ranks, from_rank
from ddpsim_torch.base.job import Job
from ddpsim_torch.jobs.loader import load_job
from ddpsim_torch.jobs.replay import ReplayModel
from ddpsim_torch.launch.environment import launched_rank
from ddpsim_torch.launch.launcher import run_on_ranks
from ddpsim_torch.measure.autotuner import slowest_profile
from ddpsim_torch.validation.timing import observe
from ddpsim_torch.validation.trainer import Trainer

CAPS_MB = (0.25, 1, 4, 25)
PACED_BYTES, PACED_BACKWARD_S = 16e6, 0.14


class Case(NamedTuple):
    model: str
    """A bundled job, which really computes; or a workload preset, which is shrunk and replayed."""
    ddp_kwargs: dict[str, Any] | None = None
    accumulation_steps: int = 1
    deterministic: bool = False


CASES = {
    "paced-resnet": Case("resnet50"),
    "paced-gpt2": Case("gpt2"),
    "paced-resnet-view": Case("resnet50", {"gradient_as_bucket_view": True}),
    "paced-resnet-accumulating": Case("resnet50", accumulation_steps=2),
    "paced-resnet-deterministic": Case("resnet50", deterministic=True),
    "paced-gpt2-unused": Case("gpt2", {"find_unused_parameters": True}),
    "resnet-mini": Case("resnet-mini"),
    "gpt2-mini": Case("gpt2-mini"),
}


def job_of(case: Case) -> Job:
    if case.model.endswith("-mini"):
        return replace(load_job(case.model), optimizer=None)
    preset = Workload.preset(case.model)
    shrink = PACED_BYTES / preset.size_bytes
    gradients = [replace(g, size_bytes=4 * max(round(g.size_bytes * shrink / 4), 1)) for g in preset.gradients]
    small = replace(preset, gradients=tuple(gradients), optimizer_s=0.0)
    speed = preset.backward_s / PACED_BACKWARD_S
    return load_job(small.scaled(compute_speed=speed, accumulation_steps=case.accumulation_steps))


def measure(name: str, cluster: ddpsim.Cluster, rounds: int) -> str:
    case = CASES[name]
    job, base = job_of(case), DdpSettings(**case.ddp_kwargs or {}, deterministic=case.deterministic)
    workload = slowest_profile(job, 8)
    plan = from_rank(quiet_plan(workload, cluster, base), 0)
    contenders = {"default": base, "twin": base, "plan": plan.settings}
    contenders |= {f"{cap_mb} MiB": base.with_caps(bucket_cap_mb=cap_mb) for cap_mb in CAPS_MB}

    if case.deterministic:
        contenders["stock"] = from_rank(quiet_plan(workload, cluster, replace(base, deterministic=False)), 0).settings

    def predicted(settings: DdpSettings) -> ddpsim.Timeline:
        return ddpsim.simulate(workload, cluster, deterministic=settings.deterministic, **settings.ddp_kwargs)

    trainers = {key: Trainer(replace(job, model=copy.deepcopy(job.model)), plan) for key in contenders}
    times_s: list[dict[str, float]] = []
    ratios: dict[str, list[float]] = {key: [] for key in contenders}
    with ExitStack() as stack:
        runtimes = {key: stack.enter_context(trainers[key].running(settings)) for key, settings in contenders.items()}
        for _ in range(rounds):
            if not isinstance(job.model, ReplayModel):  # the CPU's speed drifts
                workload = slowest_profile(job, 3)
            own_s = {key: trainers[key].timed_steps(runtime, 1)[0] for key, runtime in runtimes.items()}
            ranks_s = from_all_ranks(own_s)
            times_s.append({key: max(each[key] for each in ranks_s) for key in own_s})
            for key, settings in contenders.items():
                ratios[key].append(predicted(settings).step_s / times_s[-1][key])

    def over(key: str, other: str) -> float:
        return statistics.median(each[key] / each[other] for each in times_s)

    errors = {key: statistics.median(each) - 1 for key, each in ratios.items() if key not in ("twin", "stock")}
    worst = max(errors, key=lambda key: abs(errors[key]))
    seen, expected = observe(trainers["plan"], plan.settings, "plan").timeline, predicted(plan.settings)
    ends = statistics.fmean(abs(a.end_s - b.end_s) for a, b in zip(seen.buckets, expected.buckets, strict=True))
    cost = f", {over('plan', 'stock'):.2f}x planned stock DDP's time" if case.deterministic else ""
    return (
        f"| {name}{cost} | {statistics.fmean(map(abs, errors.values())):.1%} | {errors[worst]:+.1%} ({worst}) "
        f"| {ends / seen.step_s:.1%} | {max(over('plan', key) for key in errors if key != 'plan') - 1:+.1%} "
        f"| {over('default', 'plan'):.2f}x | {abs(over('twin', 'default') - 1):.1%} |"
    )


def on_rank(names: list[str], rounds: int) -> list[str]:
    cluster = ddpsim.calibrate()
    return [measure(name, cluster, rounds) for name in names]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", help=", ".join(CASES))
    parser.add_argument("--nproc", type=int)
    parser.add_argument("--link")
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    function = partial(on_rank, arguments.cases or list(CASES), arguments.rounds)
    rows = run_on_ranks(function, nproc=arguments.nproc, link=arguments.link)[0]
    if not launched_rank():
        print("| Case | Mean error | Worst error | Bucket ends | Plan over best swept | Speed-up | Noise floor |")
        print("|---|---|---|---|---|---|---|", *rows, sep="\n")


if __name__ == "__main__":
    main()
