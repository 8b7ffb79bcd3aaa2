"""The default mode as people use it, first in `make test-gpu`. The CPU cases keep these tests' own code working."""

import gc
import json
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import ddpsim
from ddpsim.data.gpus import gpu_called
from ddpsim_torch.base.devices import current_device
from ddpsim_torch.jobs.bundled import bundled_job
from ddpsim_torch.launch.launcher import run_on_ranks
from trained_models import Language

DEVICES = [pytest.param("cuda", marks=pytest.mark.gpu(count=2)), pytest.param("cpu", marks=pytest.mark.slow)]
STRATEGIES = ("sharded", "ddp", "fsdp")

SCRIPT = """
import os, sys, torch, torch.distributed as dist

device = torch.device(sys.argv[1])
if device.type == "cuda":
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    torch.cuda.set_device(device)
    os.environ.update(NCCL_HOSTID=os.environ["RANK"], NCCL_NET="Socket", NCCL_SOCKET_IFNAME="lo")  # may share a GPU
dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
torch.manual_seed(0)
model = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(4))).to(device)
ddp, optimizer = torch.nn.parallel.DistributedDataParallel(model), torch.optim.AdamW(model.parameters(), eps=1e-3)
for step in range(6):
    loss = ddp(torch.full((2, 64), float(step + dist.get_rank()), device=device)).square().mean()
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    dist.all_reduce(loss.detach())
    if step == 4:
        if dist.get_rank() == 0:
            torch.save([model.state_dict(), optimizer.state_dict()["state"]], sys.argv[2])
        dist.barrier()
dist.destroy_process_group()
"""


def trained(strategy, how):
    """The weights after four steps with fused AdamW and clipping. Without a strategy, under stock DDP."""
    torch.manual_seed(0)
    model = Language().to(device := current_device())
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-2, fused=True)
    keywords = {"param_dtype": "bfloat16"} if how == "param_dtype" and strategy in ("sharded", "fsdp") else {}
    module = ddpsim.prepare(model, optimizer, strategy=strategy, **keywords)[0] if strategy else None
    module = module or DistributedDataParallel(model)
    scaler = torch.amp.GradScaler(device.type, init_scale=256.0, enabled=how == "scaler")
    dtype = torch.float16 if how == "scaler" else torch.bfloat16
    for step in range(4):
        with torch.autocast(device.type, dtype, enabled=not keywords):
            loss = module(100 * step + dist.get_rank())
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        ddpsim.clip_grad_norm_(module, 0.5) if strategy == "fsdp" else nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    return ddpsim.full_state(module, optimizer)["model"]


def distances_from_stock_ddp():
    """As shares of how far training has moved the weights."""

    def distance(first, second):
        return float(torch.cat([(first[name] - second[name]).flatten() for name in first]).norm())

    torch.manual_seed(0)
    start, found = Language().state_dict(), {}
    for how in ("autocast", "scaler", "param_dtype"):
        stock = trained(None, how)
        found |= {f"{each} {how}": distance(trained(each, how), stock) / distance(start, stock) for each in STRATEGIES}
    return found


@pytest.mark.parametrize("device", DEVICES)
def test_mixed_precision_with_fused_adamw_trains_as_stock_ddp(device, record_property):
    for name, distance in run_on_ranks(distances_from_stock_ddp, nproc=2, device=device)[0].items():
        record_property(name, distance)
        assert distance < (0.2 if "param_dtype" in name else 0.05), name


@pytest.mark.parametrize("device", DEVICES)
def test_a_script_under_run_saves_on_rank_zero_while_the_other_sits_in_a_barrier(device, tmp_path):
    model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(4)))
    optimizer = torch.optim.AdamW(model.parameters())
    workload = ddpsim.profile(model, lambda module: module(torch.ones(2, 64)).sum(), optimizer=optimizer, steps=1)
    cluster = ddpsim.Cluster.preset("ethernet-1g").resized(2)
    ddpsim.plan(workload, cluster, strategy="sharded", bucket_cap_mb=0.02).save(tmp_path / "plan.json")
    (tmp_path / "train.py").write_text(SCRIPT)
    launchers = {
        "stock.pt": ["torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"],
        "run.pt": ["ddpsim", "run", "plan.json", "-o", "run.json", "--nproc", "2", "--"],
    }
    for name, launcher in launchers.items():
        subprocess.run([sys.executable, "-m", *launcher, "train.py", device, name], cwd=tmp_path, check=True)
    assert json.loads((tmp_path / "run.json").read_text())["strategy"] == "sharded"
    stock, planned = (torch.load(tmp_path / name, map_location="cpu") for name in launchers)
    torch.testing.assert_close(planned, stock, rtol=1e-3, atol=1e-5)


def peak_bytes():
    """For each strategy, the predicted peak and the allocator's."""
    job = bundled_job("gpt2")
    workload = ddpsim.profile(job.model, job.step, optimizer=job.optimizer, steps=1)
    cluster, found = ddpsim.Cluster.preset("ethernet-100g").resized(dist.get_world_size()), {}
    for strategy in STRATEGIES:
        job = module = optimizer = None
        gc.collect()
        before = torch.cuda.memory_allocated()
        job, plan = bundled_job("gpt2"), ddpsim.simulate(workload, cluster, strategy=strategy)
        module, optimizer = ddpsim.prepare(job.model, job.optimizer, strategy=strategy)
        for step in range(3):
            if step == 2:
                torch.cuda.reset_peak_memory_stats()
            job.step(module).backward()
            optimizer.step()
            optimizer.zero_grad()
        found[strategy] = plan.peak_memory_bytes, torch.cuda.max_memory_allocated() - before
        next(job.model.parameters()).sum()  # the last gathers
    return found


@pytest.mark.gpu(count=2)
def test_predicted_peak_memory_is_the_allocators(record_property):
    found = run_on_ranks(peak_bytes, nproc=2, device="cuda")[0]
    record_property("predicted_and_allocated_bytes", json.dumps(found))
    for strategy, (predicted, allocated) in found.items():
        assert predicted == pytest.approx(allocated, rel=0.15), strategy


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["resnet50", "gpt2", "bert-large"])
def test_an_estimate_is_near_the_profile(name, record_property):
    if (gpu := gpu_called(torch.cuda.get_device_name())) is None:
        pytest.skip("ddpsim has no figures for this GPU")
    real, shapes = bundled_job(name, torch.device("cuda", 0)), bundled_job(name, torch.device("meta"))
    measured = ddpsim.profile(real.model, real.step, optimizer=real.optimizer, steps=3)
    estimated = ddpsim.estimate(shapes.model, shapes.step, gpu=gpu.name, optimizer=shapes.optimizer)
    record_property("estimated_and_measured_s", json.dumps([estimated.compute_s, measured.compute_s]))
    assert estimated.size_bytes == measured.size_bytes
    assert 0.5 < estimated.compute_s / measured.compute_s < 2
