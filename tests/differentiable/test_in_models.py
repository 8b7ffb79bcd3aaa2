"""Calls inside a model: under `wrap`, checkpointing and `torch.compile`, in a profile, and in the examples."""

import copy
import functools
import runpy
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import ddpsim
from ddpsim import collectives as c
from ddpsim_torch.base.devices import current_device
from ddpsim_torch.launch.launcher import run_on_ranks
from differentiable_ranks import Checks, drawn, same_bytes

RANKS, ROWS, WIDTH = 3, 4, 96
EXAMPLES = Path(__file__).parents[2] / "examples"
check = Checks()


class Mixer(nn.Module):
    """Each block looks at the rows of all ranks, while the later blocks' buckets are on their way."""

    def __init__(self, reentrant=None, alone=False):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(4)).to(current_device(), torch.float64)
        self.reentrant, self.alone = reentrant, alone

    def block(self, layer, x):
        x = layer(x).tanh()
        everyone, total = (x, x.sum(0)) if self.alone else (c.all_gather(x), c.all_reduce(x.sum(0)))
        return (x @ everyone.T).softmax(1) @ everyone + total.sin()

    def forward(self, x):
        x = self.layers[0](x)
        for layer in self.layers[1:]:
            if self.reentrant is None:
                x = self.block(layer, x)
            else:
                x = checkpoint(self.block, layer, x, use_reentrant=self.reentrant)
        return x.square().mean()


def own_rows(step):
    return drawn(step, RANKS, ROWS, WIDTH)[dist.get_rank()]


def gradients_under_wrap(reentrant, **keywords):
    alone, ddp = Mixer(alone=True), ddpsim.wrap(Mixer(reentrant), **{"bucket_cap_mb": 0.05, **keywords})
    for step in range(3):  # DDP rebuilds its buckets after the first
        alone.zero_grad(), ddp.zero_grad()
        alone(drawn(step, RANKS, ROWS, WIDTH).flatten(0, 1)).backward()
        ddp(own_rows(step)).backward()
        gradients = [parameter.grad for parameter in ddp.parameters()]
        torch.testing.assert_close(gradients, [parameter.grad for parameter in alone.parameters()])
    return gradients


for mode in (False, True):
    for name, reentrant in {"plain": None, "checkpointed": False, "reentrant": True}.items():
        check[f"{name}, deterministic={mode}"] = functools.partial(gradients_under_wrap, reentrant, deterministic=mode)
    for keyword in ("find_unused_parameters", "static_graph"):
        check[f"{keyword}, deterministic={mode}"] = functools.partial(
            gradients_under_wrap, None, deterministic=mode, **{keyword: True}
        )


@check
def deterministic_bits_do_not_depend_on_the_buckets():
    small, large = (gradients_under_wrap(None, deterministic=True, bucket_cap_mb=cap) for cap in (0.01, 25))
    assert all(map(same_bytes, small, large))


@check
def profile_and_record_note_the_calls_and_the_simulator_waits_for_them():
    model = Mixer()
    with ddpsim.record(model) as recording:
        for step in range(4):
            model.zero_grad()
            model(own_rows(step)).backward()
    piece_bytes, sum_bytes = ROWS * WIDTH * 8, WIDTH * 8
    expected = [("forward", "all_gather", piece_bytes), ("forward", "all_reduce", sum_bytes)] * 3
    expected += [("backward", "all_reduce", sum_bytes), ("backward", "reduce_scatter", piece_bytes)] * 3
    for workload in (recording.workload, ddpsim.profile(model, lambda module: module(own_rows(0)), steps=1)):
        assert [(each.phase, each.kind, each.size_bytes) for each in workload.exchanges] == expected
        assert {each.group_size for each in workload.exchanges} == {None}
    cluster = ddpsim.Cluster.preset("a100-infiniband")
    assert ddpsim.simulate(workload, cluster).step_s > ddpsim.simulate(replace(workload, exchanges=()), cluster).step_s


@check
def profile_notes_sends_receives_and_subgroups():
    group, rank = dist.new_group([1, 2]), dist.get_rank()

    def step(module):
        y = c.reduce_scatter(module(drawn(0, 4, 2)), group=group)
        return c.send(y, 2) if rank == 1 else (y * c.recv(None, 1)).sum()

    if rank:
        workload = ddpsim.profile(nn.Linear(2, 8).to(current_device(), torch.float64), step, steps=1)
        there_and_back = [("send", 128), ("recv", 128)] if rank == 1 else [("recv", 0), ("recv", 128), ("send", 128)]
        noted = [(each.kind, each.size_bytes) for each in workload.exchanges]
        assert noted == [("reduce_scatter", 128), *there_and_back, ("all_gather", 128)]
        assert {each.group_size for each in workload.exchanges} == {2}


@functools.cache
def failures(device):
    return check.run(RANKS, device)


@pytest.mark.parametrize("name", check)
@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu(count=RANKS))]
)
def test_on_ranks(device, name):
    assert not (failure := failures(device)[name]), failure


@pytest.mark.slow
def test_a_compiled_model_breaks_its_graph_at_each_call():
    def compare():
        plain = Mixer()
        compiled = torch.compile(copy.deepcopy(plain), backend="aot_eager")
        for model in (plain, compiled):
            model(own_rows(0)).backward()
        torch.testing.assert_close(*([parameter.grad for parameter in m.parameters()] for m in (plain, compiled)))

    run_on_ranks(compare, nproc=2)


def train_examples():
    examples = {name: runpy.run_path(str(EXAMPLES / name)) for name in ("clip_loss.py", "split_model.py")}
    return {name: example["train_on_ranks"]("cpu") for name, example in examples.items()}


@pytest.fixture(scope="module")
def two_runs():
    return [run_on_ranks(train_examples, nproc=2, device="cpu") for _ in range(2)]


@pytest.mark.parametrize("name", ["clip_loss.py", "split_model.py"])
@pytest.mark.slow
def test_an_example_trains_like_one_process_and_repeats_bit_for_bit(two_runs, name):
    example = runpy.run_path(str(EXAMPLES / name))
    alone = example["train_alone"]("cpu")
    for rank, (first, second) in enumerate(zip(*two_runs, strict=True)):
        expected = alone[rank] if name == "split_model.py" else alone
        torch.testing.assert_close(first[name], expected, rtol=0, atol=example["TOLERANCE"])
        assert all(same_bytes(weight, second[name][key]) for key, weight in first[name].items())


@pytest.mark.slow
@pytest.mark.parametrize(("name", "nproc"), [("clip_loss.py", 3), ("split_model.py", 2)])
def test_an_example_runs_under_torchrun(name, nproc):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    done = subprocess.run(
        [*torchrun, f"--nproc-per-node={nproc}", EXAMPLES / name], capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    assert "of a single process's" in done.stdout
