"""Records a small GPT under stock FSDP2, and runs it beside itself under the plan that `ddpsim run` would apply.

    python benchmarks/fsdp_script.py --nproc 2 --link 500mbit
    python benchmarks/fsdp_script.py --nproc 3 --link 650mbit

It prints the recorded workload beside a profile of the plain model, and each setting's step beside its prediction from
either. The two settings take turns in every round, and the ratio is the median over the rounds.
"""

import argparse
import statistics
import sys
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from compiled import GPT, MAX_NORM, VOCABULARY, block_s
from torch.distributed.fsdp import fully_shard

import ddpsim
from ddpsim.units import format_bytes, format_seconds
from ddpsim_torch.base.devices import current_device, device_name
from ddpsim_torch.base.groups import from_all_ranks, from_rank
from ddpsim_torch.launch.environment import launched_rank
from ddpsim_torch.launch.launcher import run_on_ranks
from ddpsim_torch.measure.autotuner import slowest_of
from ddpsim_torch.runtime.fsdp.live import AppliedPlan


def built(args: argparse.Namespace, *, sharded: bool) -> tuple[Any, torch.optim.Optimizer]:
    torch.manual_seed(0)
    model = GPT(args).to(current_device())
    for module in (*model.blocks, model) if sharded else ():
        fully_shard(module)
    return model, torch.optim.AdamW(model.parameters(), lr=1e-4)


def measured(args: argparse.Namespace) -> str:
    torch.manual_seed(dist.get_rank())
    batch = torch.randint(VOCABULARY, (args.batch, args.seq + 1), device=current_device())
    cluster = ddpsim.calibrate()
    model, optimizer = built(args, sharded=False)
    profiled = slowest_of(ddpsim.profile(model, lambda m: m(batch), optimizer=optimizer, max_grad_norm=MAX_NORM))
    model, optimizer = built(args, sharded=True)
    with ddpsim.record(model) as recording:
        for _ in range(10):
            model(batch).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
            optimizer.step()
            optimizer.zero_grad()
    recorded = slowest_of(recording.workload)
    plan = from_rank(ddpsim.plan(recorded, cluster, strategy="fsdp"), 0)

    runs = {"FSDP2's default": built(args, sharded=True), "The plan": built(args, sharded=True)}
    for each in runs.values():
        block_s(*each, batch)
    AppliedPlan(runs["The plan"][0], plan)
    rounds = [{name: block_s(*each, batch) for name, each in runs.items()} for _ in range(args.rounds)]
    pairs = zip(*(each.parameters() for each, _ in runs.values()), strict=True)
    is_same = all(from_all_ranks(all(torch.equal(first.to_local(), second.to_local()) for first, second in pairs)))

    lines = [
        f"{format_bytes(recorded.size_bytes)} of weights, {dist.get_world_size()} ranks on "
        f"{device_name(current_device())}, link {args.link}\n{plan.verdict}\n",
        "| Phase | Profiled plain | Recorded under FSDP2 |",
        "|---" * 3 + "|",
    ]
    for phase in ("forward", "backward", "clip", "optimizer"):
        times = (format_seconds(getattr(each, f"{phase}_s")) for each in (profiled, recorded))
        lines.append(f"| {phase} | {' | '.join(times)} |")
    lines += ["\n| Setting | Step | Ratio | Error from the profile | Error from the recording |", "|---" * 5 + "|"]
    for name, keywords in zip(runs, ({}, plan.settings.keywords), strict=True):
        step_s = statistics.median(each[name] for each in rounds)
        ratio = statistics.median(each[name] / each["FSDP2's default"] for each in rounds)
        predicted = (ddpsim.simulate(each, cluster, strategy="fsdp", **keywords) for each in (profiled, recorded))
        errors = " | ".join(f"{each.step_s / step_s - 1:+.1%}" for each in predicted)
        lines.append(f"| {name} | {format_seconds(step_s)} | {ratio:.2f} | {errors} |")
    return "\n".join([*lines, f"\nThe final weights have {'the same' if is_same else 'OTHER'} bits."])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--nproc", type=int, help="local ranks to start; without it, those of torchrun or srun")
    parser.add_argument("--link", help="a rate such as 500mbit to put each local rank behind")
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--width", type=int, default=256)
    parser.add_argument("--batch", type=int, default=4, help="sequences on each rank")
    parser.add_argument("--seq", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    report = run_on_ranks(partial(measured, args), nproc=args.nproc, link=args.link)[0]
    if not launched_rank():
        print(report)


if __name__ == "__main__":
    try:
        main()
    except (ddpsim.InputError, ddpsim.RunError) as error:
        sys.exit(str(error))
