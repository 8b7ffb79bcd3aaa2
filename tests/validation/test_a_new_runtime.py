"""A fourth strategy needs one entry in each registry to be prepared, clipped, saved and validated on real ranks."""

from contextlib import contextmanager
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import nn

import ddpsim
from ddpsim.strategies import STRATEGIES
from ddpsim_torch.base.groups import from_rank
from ddpsim_torch.base.torch_internals import after_backward
from ddpsim_torch.launch.launcher import run_on_ranks
from ddpsim_torch.runtime.base import Runtime
from ddpsim_torch.runtime.registry import RUNTIMES
from generated import textbook
from toy_strategy import Toy
from trained_models import Language, built, state_alone, train


class ToyModule(nn.Module):
    """Backward runs to its end, and the all-reduces follow."""

    def __init__(self, model, reduce):
        super().__init__()
        self.module, self.reduce, self.syncs = model, reduce, True

    def forward(self, *inputs):
        output = self.module(*inputs)
        if self.syncs and output.requires_grad:
            output.register_hook(lambda _: after_backward(self.reduce))
        return output

    @contextmanager
    def no_sync(self):
        with patch.object(self, "syncs", False):
            yield


class ToyRuntime(Runtime):
    def check(self, optimizer):
        return self.settings

    def start(self, optimizer):
        for tensor in self.model.state_dict().values():
            dist.broadcast(tensor, group=self.group, group_src=0)
        return ToyModule(self.model, self.reduce)

    def release(self):
        """It has put no hook on the model."""

    def reduce(self):
        gradients, count = [each.grad for each in self.parameters.values()], self.settings.bucket_count
        for members in filter(None, (gradients[k::count] for k in range(count))):
            flat = nn.utils.parameters_to_vector(members) / self.group.size()
            dist.all_reduce(flat, group=self.group)
            nn.utils.vector_to_parameters(flat, members)


class ForgetfulRuntime(ToyRuntime):
    def reduce(self):
        """Each rank keeps its own gradients."""


def trained_and_validated(folder):
    STRATEGIES["toy"], RUNTIMES["toy"] = Toy, ToyRuntime
    model, optimizer = built("SGD")
    job = ddpsim.Job(model, lambda module: module(dist.get_rank()), optimizer=optimizer, accumulation_steps=2)
    workload = ddpsim.profile(job.model, job.step, optimizer=optimizer, accumulation_steps=2, steps=1)
    path = folder / f"{dist.get_rank()}.json"
    from_rank(ddpsim.plan(workload, textbook(1e-4, 1e-8, world_size=2), strategy="toy"), 0).save(path)
    plan = ddpsim.Plan.load(path)

    module, optimizer = ddpsim.prepare(*built("SGD", Language, seed=dist.get_rank()), plan)
    train(module, optimizer, dist.group.WORLD, 2, max_norm=0.1)
    state = ddpsim.full_state(module, optimizer)
    torch.testing.assert_close(state["model"], state_alone(2, 2, "SGD", max_norm=0.1)["model"])

    right = ddpsim.validate(job, plan, rounds=1)
    RUNTIMES["toy"] = ForgetfulRuntime
    return right, ddpsim.validate(job, plan, rounds=1)


def test_it_trains_as_one_process_and_validation_tells_it_from_a_faulty_one(tmp_path, monkeypatch):
    monkeypatch.setitem(STRATEGIES, "toy", Toy)
    right, faulty = run_on_ranks(lambda: trained_and_validated(tmp_path), nproc=2, device="cpu")[0]
    assert (right.gradients_match, right.weights_match) == (True, True)
    assert right.trial("plan").predicted.strategy == "toy"
    assert "does not report its collectives" in right.not_checked["Buckets"]
    assert str(right)
    assert (faulty.outcome, faulty.gradients_match) == ("failed", False)
