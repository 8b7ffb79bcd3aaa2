"""An ordinary DDP script, which knows nothing of ddpsim: a small GPT on random tokens, on the CPU.

torchrun --nproc-per-node 2 demo_script.py
"""

import statistics
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel

LAYERS, WIDTH, HEADS, VOCABULARY = 5, 256, 4, 1024
BATCH, LENGTH, STEPS = 4, 128, 20


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_input = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.attention_output = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        query, key, value = self.attention_input(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.attention_output(attended.transpose(1, 2).flatten(2))
        return torch.add(x, self.mlp(x))


def main() -> None:
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    blocks = (Block() for _ in range(LAYERS))
    gpt = nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), *blocks, nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY))
    model = DistributedDataParallel(gpt)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4)

    torch.manual_seed(1 + dist.get_rank())
    steps_s = []
    for _ in range(STEPS):
        started = time.perf_counter()
        tokens = torch.randint(VOCABULARY, (BATCH, LENGTH + 1))
        loss = F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        steps_s.append(time.perf_counter() - started)

    if dist.get_rank() == 0:
        print(f"loss {loss.item():.4f} after {STEPS} steps of {1000 * statistics.median(steps_s):.0f} ms")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
