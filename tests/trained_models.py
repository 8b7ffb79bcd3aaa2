"""Small models for the runtimes' tests, and the single process whose weights they must reach."""

import copy

import torch
from torch import nn

import ddpsim
from ddpsim_torch.base.parameters import in_memory_order
from ddpsim_torch.comm.sums.reference import reference_reduction
from ddpsim_torch.runtime.norms import exact_norm

OPTIMIZERS = {
    "SGD": lambda groups: torch.optim.SGD(groups, lr=0.05, momentum=0.9, weight_decay=0.01),
    "AdamW": lambda groups: torch.optim.AdamW(groups, lr=0.01),
    "fused AdamW": lambda groups: torch.optim.AdamW(groups, lr=0.01, fused=True),
    "Adafactor": lambda groups: torch.optim.Adafactor(groups, lr=0.01),
}

COMPILATIONS = 2 if torch.__version__ < "2.11" else 1
"""Of a graph that runs both with a dispatch mode and without. The guards of an older torch notice one."""


class Language(nn.Module):
    """Odd sizes, a tied head, a frozen layer, and an attention whose `out_proj` is read outside its own forward."""

    def __init__(self, width=18, depth=2):
        super().__init__()
        self.embedding = nn.Embedding(37, width)
        self.frozen = nn.Linear(width, width).requires_grad_(False)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 2, 29, dropout=0.0, batch_first=True) for _ in range(depth)
        )
        self.head = nn.Linear(width, 37)
        self.head.weight = self.embedding.weight

    def forward(self, seed):
        tokens = torch.randint(37, (2, 5), generator=torch.Generator().manual_seed(seed)).to(self.head.bias.device)
        x = self.frozen(self.embedding(tokens))
        for block in self.blocks:
            x = self.run(block, x)
        return nn.functional.cross_entropy(self.head(x).flatten(0, 1).float(), tokens.flatten().roll(1))

    def run(self, block, x):
        return block(x)


class Convolutions(nn.Module):
    """Channels-last weights, three dtypes, a scalar and an empty parameter."""

    def __init__(self):
        super().__init__()
        self.first = nn.Conv2d(3, 11, 3).to(memory_format=torch.channels_last)
        self.second = nn.Linear(11, 23, dtype=torch.bfloat16)
        self.third = nn.Linear(23, 9, dtype=torch.float64)
        self.scale, self.nothing = nn.Parameter(torch.tensor(2.0)), nn.Parameter(torch.zeros(0))

    def forward(self, seed):
        x = self.first(torch.randn(2, 3, 4, 4, generator=torch.Generator().manual_seed(seed))).mean((2, 3))
        return self.third(self.second(x.bfloat16()).double()).square().mean() * self.scale + self.nothing.sum()


class Routed(nn.Module):
    """One expert for each batch, one that no batch uses, and one that only the first step uses."""

    def __init__(self):
        super().__init__()
        self.first = nn.Linear(9, 9)
        self.experts = nn.ModuleList(nn.Linear(9, 20) for _ in range(5))

    def forward(self, seed):
        x = self.first(torch.randn(2, 9, generator=torch.Generator().manual_seed(seed)))
        return self.experts[3 if seed == 0 else (seed + seed // 100) % 3 * (seed % 100 > 0)](x).square().mean()


def built(optimizer="AdamW", model=Language, *, seed=0):
    """A model and its optimizer, with the vectors in a group of their own."""
    torch.manual_seed(seed)
    model = model()
    matrices, vectors = ([p for p in model.parameters() if (p.dim() > 1) == wanted] for wanted in (True, False))
    groups = [{"params": matrices}, {"params": vectors, "lr": 0.003, "weight_decay": 0.0}]
    return model, OPTIMIZERS.get(optimizer, optimizer)([group for group in groups if group["params"]])


def prepared(group, optimizer="AdamW", model=Language, *, strategy="sharded", **keywords):
    """In deterministic mode, from other weights on each rank."""
    keywords = ({} if strategy == "fsdp" else {"bucket_cap_mb": 0.003}) | {"deterministic": True} | keywords
    return ddpsim.prepare(
        *built(optimizer, model, seed=group.rank()), strategy=strategy, process_group=group, **keywords
    )


def train(module, optimizer, group, steps, *, max_norm=None):
    for step in range(steps) if isinstance(steps, int) else steps:
        module(100 * step + group.rank()).backward()
        if max_norm:
            ddpsim.clip_grad_norm_(module, max_norm)
        optimizer.step()
        optimizer.zero_grad()


def set_reference_gradients(model, seeds, loss=lambda model, seed: model(seed)):
    """The reference mean over one backward for each seed. A parameter that none of them uses keeps None."""
    contributions = []
    for seed in seeds:
        model.zero_grad()
        loss(model, seed).backward()
        contributions.append([parameter.grad for parameter in model.parameters()])
    for parameter, gradients in zip(model.parameters(), zip(*contributions, strict=True), strict=True):
        if any(gradient is not None for gradient in gradients):
            terms = [torch.zeros_like(parameter) if each is None else each for each in gradients]
            parameter.grad = torch.empty_like(parameter).copy_(reference_reduction(terms, mean=True))


def train_alone(model, optimizer, ranks, steps, *, max_norm=None):
    for step in range(steps) if isinstance(steps, int) else steps:
        set_reference_gradients(model, [100 * step + rank for rank in range(ranks)])
        if max_norm:
            used = [parameter for parameter in model.parameters() if parameter.grad is not None]
            norm = exact_norm([(p, in_memory_order(p.grad, p)) for p in used], used[0].device, None).float()
            nn.utils.clip_grads_with_norm_(used, max_norm, norm)
        optimizer.step()
        optimizer.zero_grad()


def state_alone(ranks, steps, optimizer="AdamW", model=Language, **options):
    model, optimizer = built(optimizer, model)
    train_alone(model, optimizer, ranks, steps, **options)
    return state_of(model, optimizer)


def state_of(model, optimizer):
    return copy.deepcopy({"model": model.state_dict(), "optimizer": optimizer.state_dict()})


def assert_same(found, expected, path="state"):
    if isinstance(expected, torch.Tensor):
        torch.testing.assert_close(found, expected, rtol=0, atol=0, check_device=False, msg=lambda m: f"{path}: {m}")
    elif isinstance(expected, dict):
        assert found.keys() == expected.keys(), path
        for key in expected:
            assert_same(found[key], expected[key], f"{path}[{key!r}]")
    elif isinstance(expected, list | tuple):
        assert len(found) == len(expected), path
        for index, pair in enumerate(zip(found, expected, strict=True)):
            assert_same(*pair, f"{path}[{index}]")
    else:
        assert found == expected, path
