"""Trains until it is stopped, and saves in the way that its first argument names. It pickles a class of its own."""

import atexit
import os
import signal
import sys
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel


class Slow:
    """Makes a save last, with its file open."""

    def __reduce__(self):
        Path("saving").touch()
        time.sleep(2)
        return Slow, ()


def save(path="checkpoint.pt"):
    if rank == 0:
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "own": Slow()}
        torch.save(state, path)


def save_and(then):
    def handler(*_):
        save()
        then()

    return handler


way = sys.argv[1]
dist.init_process_group("gloo")
rank = dist.get_rank()
model = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(4)))
ddp, optimizer = DistributedDataParallel(model), torch.optim.AdamW(model.parameters())
log = open(f"log{rank}.txt", "a")  # noqa: SIM115
steps = 8 if way in ("atexit", "thread") else 10**9

if way == "handler":
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
        signal.signal(number, save_and(sys.exit))
    signal.signal(signal.SIGUSR1, save_and(Path(f"went on {rank}").touch))
if way == "handler on rank 0" and rank == 0:
    signal.signal(signal.SIGTERM, save_and(sys.exit))
if way == "atexit":
    atexit.register(save)
if way == "thread":
    threading.Thread(target=lambda: (threading.main_thread().join(), save())).start()

try:
    for step in range(steps):
        ddp(torch.randn(4, 64)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        log.write(f"step {step}\n")
        if step == 3 and way == "background":
            threading.Thread(target=save, args=("new.pt",)).start()
        if step == 3 and way == "at once":
            save()
        if step == 3:
            Path(f"pid{rank}").write_text(str(os.getpid()))
        if step == 3 and sys.argv[2:] == ["pause"]:
            save("new.pt")
            time.sleep(600)
except (KeyboardInterrupt, RuntimeError):  # the second is what a peer's exit looks like
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    save()
