"""An ordinary FSDP2 script. It writes its final weights to the file that is its argument."""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

dist.init_process_group("gloo")
torch.manual_seed(0)
model = nn.Sequential(*(nn.Sequential(nn.Linear(64, 64), nn.Tanh()) for _ in range(4)), nn.Linear(64, 1))
for module in (*model[:4], model):
    fully_shard(module, reshard_after_forward=True)
optimizer = torch.optim.AdamW(model.parameters())
torch.manual_seed(dist.get_rank())
for _ in range(8):
    for _ in range(2):
        loss = model(torch.randn(4, 64)).square().mean()
        stayed_gathered = type(model[0][0].weight) is nn.Parameter
        loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
weights = [each.full_tensor() for each in model.parameters()]
if dist.get_rank() == 0:
    torch.save((weights, stayed_gathered), sys.argv[1])
dist.destroy_process_group()
