"""A DDP script that compiles its whole model, before or after wrapping it, or not at all.

Its arguments are that order and the file for its final weights and for what ran in its last step.
"""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

order, output = sys.argv[1:]
pieces = []


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(32, 64)
        self.blocks = nn.ModuleList(nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 64), nn.GELU()) for _ in range(4))

    def forward(self, tokens):
        x = self.embedding(tokens)
        for number, block in enumerate(self.blocks):
            x = x + (checkpoint(block, x, use_reentrant=False) if number == 1 else block(x))
        return (x @ self.embedding.weight.T).square().mean()


def backend(graph, inputs):
    compiled = torch._dynamo.lookup_backend("aot_eager")(graph, inputs)
    return lambda *arguments: pieces.append(None) or compiled(*arguments)


dist.init_process_group("gloo")
torch.manual_seed(0)
model = Model()
optimizer = torch.optim.AdamW(model.parameters(), eps=1e-3)
module = DistributedDataParallel(torch.compile(model, backend=backend) if order == "compile first" else model)
module = torch.compile(module, backend=backend) if order == "wrap first" else module
torch.manual_seed(dist.get_rank())
for step in range(8):
    if step == 6:
        with torch.no_grad():
            module(torch.zeros(2, 5, dtype=torch.long))
    pieces.clear()
    with module.no_sync():
        module(torch.randint(32, (2, 8))).backward()
    module(torch.randint(32, (2, 8 + step % 2))).backward()  # makes the shapes dynamic
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
if dist.get_rank() == 0:
    torch.save((model.state_dict(), len(pieces) // 2), output)
dist.destroy_process_group()
