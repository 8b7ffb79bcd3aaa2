"""A small DDP script that goes wrong in the way that its first argument names."""

import json
import multiprocessing
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel

way = sys.argv[1]
if way == "spawn":
    torch.multiprocessing.spawn(print, nprocs=2)
if way.endswith("processes") and __name__ == "__main__":
    own = {"backend": "gloo", "init_method": f"file://{Path.cwd()}/store", "rank": 0, "world_size": 1}
    worker = multiprocessing.get_context(way.split()[0]).Process(target=dist.init_process_group, kwargs=own)
    worker.start()
    worker.join()
    sys.exit()
dist.init_process_group("gloo")
model = nn.Sequential(*(nn.Linear(64, 32 if way == "other model" else 64, bias=False) for _ in range(4)))
if way == "fsdp":
    from torch.distributed.fsdp import fully_shard

    for layer in model:
        fully_shard(layer)
elif way != "no ddp":
    model = DistributedDataParallel(model, bucket_cap_mb=7, gradient_as_bucket_view=True)
if way == "two models":
    DistributedDataParallel(nn.Linear(2, 2))
if way == "comm hook":
    model.register_comm_hook(None, allreduce_hook)
if way == "join":
    try:
        model.join(divide_by_initial_world_size=False)
    finally:
        sys.exit("a save here would replace a checkpoint")


class SlowSGD(torch.optim.Optimizer):
    def step(self):
        time.sleep(0.2)


optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
second = SlowSGD(model.parameters(), {})
for step in range({"no steps": 0, "two steps": 2}.get(way, 8)):
    if way == "crash" and step == 1:
        raise KeyError("the script's own fault")
    (model.module if way == "unwrapped" else model)(torch.randn(4, 64)).sum().backward()
    optimizer.step()
    if way == "two optimizers":
        print(f"iteration {step}")
        second.step()
    optimizer.zero_grad()

if way == "status" and dist.get_rank() == 0:
    seen = {"arguments": sys.argv[2:], "options": sys.warnoptions[-1:], "bucket_view": model.gradient_as_bucket_view}
    Path("seen.json").write_text(json.dumps(seen | {"buckets": len(model.reducer._get_zeros_like_grad_buckets())}))
    print("the script's own output")
dist.barrier()
dist.destroy_process_group()
sys.exit(7 if way == "status" else 0)
