"""Trains a small language model that may lose ranks on the way, and still ends with the same bits.

As one plain process, and then on two torchrun agents, which stand for two nodes with two ranks and one:

    python examples/elastic_training.py alone

    export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1  # or else a restarted rank may read a dead one's address
    NODE="torchrun --nnodes 1:2 --max-restarts 3 --rdzv-backend c10d --rdzv-endpoint localhost:29400"
    $NODE --nproc-per-node 2 examples/elastic_training.py elastic &
    $NODE --nproc-per-node 1 examples/elastic_training.py elastic --die-in-step 7

The second node dies in the middle of step 7. torchrun starts the first one's ranks again, they resume from the last
checkpoint in the folder `elastic`, and both runs print the same digest.
"""

import argparse
import hashlib
import math
import os
import signal
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

import ddpsim

MICROBATCHES = 12
"""In each step, over all ranks. This fixes the result, and the number of ranks does not."""
BATCH_SIZE = 2
CONTEXT = 32
STEPS_BETWEEN_CHECKPOINTS = 3


class LanguageModel(nn.Module):
    """Predicts the next byte."""

    def __init__(self, width=32, depth=2):
        super().__init__()
        self.bytes, self.positions = nn.Embedding(256, width), nn.Embedding(CONTEXT, width)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0.1, batch_first=True) for _ in range(depth)
        )
        self.head = nn.Linear(width, 256)

    def forward(self, text):
        x = self.bytes(text[:, :-1]) + self.positions.weight
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT, device=text.device)
        for block in self.blocks:
            x = block(x, mask, is_causal=True)
        return nn.functional.cross_entropy(self.head(x).flatten(0, 1), text[:, 1:].flatten())


def join_ranks():
    """This rank's device. The same bits also need the same kernels, and on the CPU the same number of threads."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    torch.set_num_threads(1)
    device, backend = torch.device("cpu"), "gloo"
    if torch.cuda.is_available():
        device, backend = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))), "nccl"
        torch.cuda.set_device(device)
    if dist.is_torchelastic_launched():
        dist.init_process_group(backend, timeout=timedelta(minutes=2))
    else:
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    return device


def train(args):
    device = join_ranks()
    torch.manual_seed(0)
    model = LanguageModel().to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / 4, (1 + math.cos(math.pi * step / args.steps)) / 2)
    )

    checkpoint, first_step = args.folder / "checkpoint.pt", 0
    if checkpoint.exists():
        saved = torch.load(checkpoint)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        schedule.load_state_dict(saved["schedule"])
        first_step = saved["step"]
    module, optimizer = ddpsim.prepare(model, optimizer, strategy=args.strategy, deterministic=True)
    say(f"Starting at step {first_step} on {dist.get_world_size()} rank(s)")

    texts = torch.tensor(list(Path(__file__).read_bytes())).unfold(0, CONTEXT + 1, CONTEXT)
    sampler = ddpsim.MicrobatchSampler(texts, BATCH_SIZE, MICROBATCHES, start_step=first_step)
    batches = iter(DataLoader(texts, batch_sampler=sampler))
    for step in range(first_step, args.steps):
        for _ in ddpsim.microbatches(module, MICROBATCHES, step=step):
            module(next(batches).to(device)).backward()
            if step == args.die_in_step:
                lose_this_node()
        norm = ddpsim.clip_grad_norm_(module, 0.5)
        optimizer.step()
        schedule.step()
        say(f"Step {step}: gradient norm {norm:.6f}")
        if (step + 1) % STEPS_BETWEEN_CHECKPOINTS == 0 or step + 1 == args.steps:
            save(
                ddpsim.full_state(module, optimizer) | {"schedule": schedule.state_dict(), "step": step + 1}, checkpoint
            )

    weights = b"".join(weight.cpu().numpy().tobytes() for weight in model.state_dict().values())
    say(f"Digest of the weights: {hashlib.sha256(weights).hexdigest()[:16]}")
    dist.destroy_process_group()


def save(state, path):
    """By renaming, so that a crash never leaves half a checkpoint."""
    if dist.get_rank() == 0:
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.save(state, unfinished := path.with_suffix(".part"))
        unfinished.replace(path)


def lose_this_node():
    """Kills this rank, and the torchrun that started it and would otherwise start it again."""
    if dist.is_torchelastic_launched():
        os.kill(os.getppid(), signal.SIGKILL)
    os.kill(os.getpid(), signal.SIGKILL)


def say(text):
    if dist.get_rank() == 0:
        print(text, flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, help="for the checkpoint; all nodes must see it")
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--strategy", choices=["sharded", "ddp"], default="sharded")
    parser.add_argument("--die-in-step", type=int, help="kill this node in the middle of that step")
    train(parser.parse_args())
