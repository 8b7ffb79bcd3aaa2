"""Runs a small GPT, compiled whole, under stock DDP and under ddpsim's plans, and prints a Markdown table.

    python benchmarks/compiled.py --nproc 2 --link 500mbit
    torchrun --nproc-per-node 8 benchmarks/compiled.py --width 768 --layers 12 --batch 8 --seq 1024 --caps 10 50 200

A step is forward, backward, clipping and fused AdamW, timed from one loss to the next. Contenders take turns in every
round, and a ratio is the median over the rounds. Stock DDP cuts the graph by its own rule at each of several caps, and
the fastest is the one to beat. Every contender compiles its own graph, so starting takes minutes.
"""

import argparse
import statistics
import sys
import types
from functools import partial
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import ddpsim
from ddpsim.units import format_bytes, format_seconds
from ddpsim_torch.base.devices import clock_for, current_device, device_name
from ddpsim_torch.base.groups import from_rank
from ddpsim_torch.launch.environment import launched_rank
from ddpsim_torch.launch.launcher import run_on_ranks
from ddpsim_torch.measure.autotuner import slowest_of
from ddpsim_torch.runtime.ddp.built_buckets import built_buckets

VOCABULARY, HEAD_WIDTH, MAX_NORM, STEPS_IN_BLOCK = 1024, 64, 1.0, 5
AS_VIEWS = {"gradient_as_bucket_view": True}


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, -1, HEAD_WIDTH)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class GPT(nn.Module):
    def __init__(self, args: argparse.Namespace) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCABULARY, args.width), nn.Embedding(args.seq, args.width)
        self.blocks = nn.Sequential(*(Block(args.width) for _ in range(args.layers)))
        self.norm = nn.LayerNorm(args.width)
        nn.init.normal_(self.tokens.weight, std=0.02)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.norm(self.blocks(self.tokens(tokens[:, :-1]) + self.positions.weight))
        return F.cross_entropy(F.linear(x, self.tokens.weight).flatten(0, 1), tokens[:, 1:].flatten())


def built(args: argparse.Namespace) -> tuple[Any, torch.optim.Optimizer]:
    """Dynamo keeps its graphs by the code of `forward`, so each model gets a copy of that and shares no cuts."""
    torch.manual_seed(0)
    own_class = type("GPT", (GPT,), {"forward": types.FunctionType(GPT.forward.__code__.replace(), globals())})
    model = own_class(args).to(current_device())
    return torch.compile(model, backend=args.backend), torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)


def block_s(module: nn.Module, optimizer: torch.optim.Optimizer, batch: Tensor) -> float:
    clock, stamps = clock_for(current_device()), []
    for _ in range(STEPS_IN_BLOCK):
        loss = module(batch)
        stamps.append(clock.now())
        loss.backward()
        nn.utils.clip_grad_norm_(module.parameters(), MAX_NORM)
        optimizer.step()
        optimizer.zero_grad()
    [parameter.sum() for parameter in module.parameters()]  # whatever is in flight must delay no other contender
    clock.synchronize()
    dist.barrier()
    return statistics.median(clock.elapsed_s(*pair) for pair in pairwise(stamps))


def measured(args: argparse.Namespace) -> str:
    batch = torch.randint(VOCABULARY, (args.batch, args.seq + 1), device=current_device())
    model, optimizer = built(args)
    profile = partial(ddpsim.profile, model, lambda m: m(batch), optimizer=optimizer, max_grad_norm=MAX_NORM)
    profile(steps=1)  # so that no rank is timed while another compiles
    cluster = ddpsim.calibrate()
    workload = slowest_of(profile(steps=20))
    plans = {
        "DDP, planned": from_rank(ddpsim.plan(workload, cluster, **AS_VIEWS), 0),
        "Sharded step": from_rank(ddpsim.plan(workload, cluster, strategy="sharded"), 0),
    }
    contenders = {name: ddpsim.prepare(*built(args), plan) for name, plan in plans.items()}
    for cap_mb in (None, *args.caps):
        model, optimizer = built(args)
        name = "Stock DDP, " + ("default" if cap_mb is None else f"{cap_mb:g} MiB")
        contenders[name] = DistributedDataParallel(model, bucket_cap_mb=cap_mb, **AS_VIEWS), optimizer
    _, *rounds = ({name: block_s(*each, batch) for name, each in contenders.items()} for _ in range(args.rounds + 1))

    steps_s = {name: statistics.median(each[name] for each in rounds) for name in contenders}
    best = min(steps_s.keys() - plans.keys(), key=steps_s.__getitem__)
    lines = [
        f"{format_bytes(workload.size_bytes)} of weights, {args.backend}, {dist.get_world_size()} ranks on "
        f"{device_name(current_device())}, link {args.link}\n",
        f"| Strategy | Buckets | Step | Against {best} | Error of the prediction |",
        "|---" * 5 + "|",
    ]
    for name in sorted(contenders, key=plans.__contains__):
        ratio = statistics.median(each[name] / each[best] for each in rounds)
        count = len(plans[name].buckets if name in plans else built_buckets(contenders[name][0]) or ())
        error = f"{plans[name].step_s / steps_s[name] - 1:+.1%}" if name in plans else ""
        lines.append(f"| {name} | {count} | {format_seconds(steps_s[name])} | {ratio:.2f} | {error} |")
    real = [{each.name for each in bucket} for bucket in built_buckets(contenders["DDP, planned"][0]) or ()]
    is_as_planned = real == [set(bucket.params) for bucket in plans["DDP, planned"].buckets]
    return "\n".join([*lines, f"\nDDP's real buckets are {'' if is_as_planned else 'NOT '}the planned ones."])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--nproc", type=int, help="local ranks to start; without it, those of torchrun or srun")
    parser.add_argument("--link", help="a rate such as 500mbit to put each local rank behind")
    parser.add_argument("--backend", default="inductor")
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--width", type=int, default=256)
    parser.add_argument("--batch", type=int, default=4, help="sequences on each rank")
    parser.add_argument("--seq", type=int, default=128)
    parser.add_argument("--caps", type=float, nargs="*", default=[1, 2, 5], help="for stock DDP, in MiB, from 1 up")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    report = run_on_ranks(partial(measured, args), nproc=args.nproc, link=args.link, timeout_s=3600)[0]
    if not launched_rank():
        print(report)


if __name__ == "__main__":
    try:
        main()
    except (ddpsim.InputError, ddpsim.RunError) as error:
        sys.exit(str(error))
