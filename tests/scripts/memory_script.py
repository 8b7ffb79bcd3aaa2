"""Writes the most memory that rank 0 holds in steady steps: memory_script.py FILE [PLAN to give to `prepare`]."""

import ctypes
import gc
import re
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

M_MMAP_THRESHOLD = -3


def build():
    model = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(24)))
    return model, torch.optim.AdamW(model.parameters())


def status_bytes(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


if __name__ == "__main__":
    import torch._dynamo  # DDP would import it while memory is measured

    import ddpsim

    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 2**14)  # freed tensors go straight back to the system
    dist.init_process_group("gloo")
    prepare, plan = ddpsim.prepare, ddpsim.Plan.load(sys.argv[2]) if sys.argv[2:] else None
    before = status_bytes("VmRSS")
    model, optimizer = build()
    module = prepare(model, optimizer, plan)[0] if plan else DistributedDataParallel(model)
    for step in range(5):
        if step == 3:
            gc.collect()
            Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
        module(torch.randn(8, 1024)).sum().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    if dist.get_rank() == 0:
        Path(sys.argv[1]).write_text(str(status_bytes("VmHWM") - before))
    dist.destroy_process_group()
