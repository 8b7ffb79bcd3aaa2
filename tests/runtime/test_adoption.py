"""A loop on stock DDP, which the sharded step takes over, gives DDP's result: sharded if it can, and else as DDP."""

import copy
import io
import math
import os
import re
import sys
import tempfile
import weakref
from contextlib import nullcontext
from dataclasses import replace
from functools import cache, partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_map
from torch.utils.checkpoint import checkpoint

import ddpsim
from ddpsim_torch.base import sharding_internals
from ddpsim_torch.base.groups import from_rank
from ddpsim_torch.base.parameters import gradients_of
from ddpsim_torch.comm.peers import Shelf
from ddpsim_torch.runtime.sharded.adoption import Adoption
from generated import textbook
from on_ranks import on_ranks

STEPS = 6
HABITS = {}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(11, 20)
        self.blocks = nn.Sequential(*(nn.Sequential(nn.Linear(20, 20), nn.Tanh()) for _ in range(2)))
        self.norm, self.head = nn.BatchNorm1d(20), nn.Linear(20, 11)
        self.checkpoints = False

    def forward(self, seed):
        tokens = torch.randint(11, (6,), generator=torch.Generator().manual_seed(seed))
        x = self.embedding(tokens)
        x = checkpoint(self.blocks, x, use_reentrant=True) if self.checkpoints else self.blocks(x)
        return nn.functional.cross_entropy(self.head(self.norm(x)).float(), tokens.roll(1))


@cache
def plan():
    gradients = gradients_of(Net())
    timed = [replace(each, ready_s=0.01 * i, needed_s=0.0) for i, each in enumerate(gradients[::-1])]
    workload = ddpsim.Workload(name="net", gradients=timed, forward_s=0.1, backward_s=0.1)
    return ddpsim.plan(workload, textbook(1e-3, 1e-5), strategy="sharded", bucket_cap_mb=0.002)


class Loop:
    """An ordinary script, with places for a habit. What it puts in `seen` is compared too."""

    def __init__(self, group, adopts, optimizer=None, **ddp_kwargs):
        torch.manual_seed(0)
        self.group, self.rank, self.seen, self.notes, self.adopts = group, group.rank(), [], [], adopts
        self.model = Net()
        self.weight = self.model.head.weight
        self.optimizer = (optimizer or partial(torch.optim.AdamW, lr=0.02, eps=1e-3))(self.model.parameters())
        self.wrap(**ddp_kwargs)

    def wrap(self, **ddp_kwargs):
        self.ddp = None
        self.ddp = DistributedDataParallel(self.model, process_group=self.group, **ddp_kwargs)
        self.adoption = Adoption(self.ddp, plan(), self.notes.append) if self.adopts else None

    def backward(self, index):
        self.ddp(100 * index + self.rank).backward()

    def train(self, between=None, after=None, steps=range(STEPS), set_to_none=True):
        for index in steps:
            self.backward(index)
            if between:
                between(index)
            self.optimizer.step()
            if after:
                after(index)
            self.optimizer.zero_grad(set_to_none)

    def once(self, action, rank=0):
        """For `between` or `after`: in one step, and on one rank unless that is None."""
        return lambda index: self.seen.append(action()) if index == 3 and rank in (None, self.rank) else None

    def outcome(self):
        state = self.optimizer.state_dict()["state"]
        return copy.deepcopy([self.seen, self.model.state_dict(), list(state), state])


def habit(ends="sharded", *, fetches=True, **options):
    """`ends` is "sharded", or words of the note that says why not."""
    return lambda body: HABITS.setdefault(body.__name__, (body, ends, fetches, options))


def saved(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@habit(fetches=False)
def clipping_of_every_kind(loop):
    def clip(index):
        parameters = list(loop.model.parameters())
        loop.seen.append(nn.utils.clip_grad_norm_(parameters, 0.3, foreach=index % 2 == 0))
        loop.seen.append(nn.utils.clip_grad_norm_(parameters[2:], 0.02, norm_type=math.inf))
        if loop.rank == 0:
            loop.seen.append([p.grad.data.norm(2) for p in parameters])
        for parameter in parameters:
            parameter.grad /= 2
            parameter.grad.data.mul_(torch.tensor([1.5]))
        nn.utils.clip_grad_value_(parameters, 0.01)

    loop.train(clip, set_to_none=False)


@habit(fetches=False)
def a_list_of_gradients_that_outlives_its_step(loop):
    kept = {}
    loop.train(lambda _: kept.update(all=[p.grad for p in loop.model.parameters()]))


@habit(fetches=False, gradient_as_bucket_view=True)
def accumulating_with_and_without_no_sync(loop):
    def more(index):
        nn.utils.clip_grad_norm_(loop.model.parameters(), 0.5)
        with loop.ddp.no_sync():
            loop.backward(20 + index)
        loop.backward(40 + index)

    loop.train(more)


def scaled(loop):
    scaler = torch.amp.GradScaler("cpu", init_scale=64.0)
    for index in range(STEPS):
        spoils = index == 3 and loop.rank == 1
        with loop.weight.register_hook(lambda gradient: gradient * math.inf) if spoils else nullcontext():
            scaler.scale(loop.ddp(100 * index + loop.rank)).backward()
        if index % 2:
            scaler.unscale_(loop.optimizer)
            nn.utils.clip_grad_norm_(loop.model.parameters(), 0.3)
        scaler.step(loop.optimizer)
        scaler.update()
        loop.optimizer.zero_grad()
    loop.seen.append(scaler.get_scale())


HABITS["a_scaler"] = scaled, "sharded", False, {}
HABITS["a_fused_step_under_a_scaler"] = (
    scaled,
    "sharded",
    False,
    {"optimizer": partial(torch.optim.Adam, eps=1e-3, fused=True)},
)


@habit(fetches=False, find_unused_parameters=True)
def a_closure_a_schedule_and_checkpoints(loop):
    schedule = torch.optim.lr_scheduler.OneCycleLR(loop.optimizer, 0.05, total_steps=9)
    for index in range(STEPS):
        loop.optimizer.zero_grad()
        loop.seen.append(loop.optimizer.step(closure=lambda index=index: loop.backward(index) or index))
        schedule.step()
        loop.model.head.requires_grad_(index not in (0, 3))


@habit(fetches=False)
def reentrant_checkpoints(loop):
    loop.model.checkpoints = True
    loop.train()


@habit(fetches=False)
def a_module_hook_that_reads_gradients_in_backward(loop):
    loop.model.blocks.register_full_backward_hook(lambda *_: loop.seen.append(loop.weight.grad.clone()))
    loop.train()


@habit(fetches=False)
def a_later_step_hook_and_a_new_group(loop):
    extra = nn.Parameter(torch.ones(3))
    loop.train(steps=range(2))
    loop.optimizer.register_step_pre_hook(lambda *_: loop.seen.append(loop.weight.detach().clone()))
    loop.optimizer.add_param_group({"params": [extra]})
    loop.train(lambda _: setattr(extra, "grad", torch.ones(3)), steps=range(2, STEPS))
    loop.seen.append(extra.detach())


@habit(fetches=False, optimizer=partial(torch.optim.SGD, lr=0.1))
def momentum_that_starts_late(loop):
    loop.train(after=loop.once(lambda: loop.optimizer.param_groups[0].update(momentum=0.9), None))


@habit(fetches=False)
def the_same_writes_to_the_weights_on_all_ranks(loop):
    def project(index):
        with torch.no_grad():
            loop.weight.clamp_(-0.2, 0.2)
        loop.model.head.bias.data = loop.model.head.bias.data * 0.9

    loop.train(after=project)


@habit()
def one_rank_reads_gradients(loop):
    read = lambda: [loop.weight.grad.numpy().copy().tolist(), loop.weight.grad.pow(2).sum(), saved(loop.weight.grad)]  # noqa: E731

    def between(index):
        loop.once(read)(index)
        nn.utils.clip_grad_norm_(loop.model.parameters(), 0.3)

    loop.train(between, loop.once(lambda: loop.model.head.bias.grad.clone(), 1))


@habit()
def one_rank_keeps_a_gradient_for_good(loop):
    loop.train(lambda index: loop.seen.append(loop.weight.grad) if (index, loop.rank) == (1, 0) else None)


@habit()
def all_ranks_replace_gradients_once(loop):
    def exchange():
        loop.weight.grad[0] = 0
        loop.model.head.bias.grad = loop.model.head.bias.grad.sign()
        loop.model.norm.weight.grad.data = torch.ones(20)
        dist.all_reduce(loop.model.norm.bias.grad, group=loop.group)

    loop.train(loop.once(exchange, None))


@habit()
def ranks_carry_different_gradients_into_the_next_backward(loop):
    def between(index):
        loop.once(lambda: loop.weight.grad.mul_(3).shape)(index)
        loop.once(lambda: setattr(loop.model.head.bias, "grad", None), 1)(index)
        loop.backward(20 + index)

    loop.train(between)


@habit(optimizer=partial(torch.optim.SGD, lr=0.1, momentum=0.9, nesterov=True, foreach=True))
def a_gradient_that_the_optimizer_has_changed(loop):
    loop.train(after=loop.once(lambda: loop.weight.grad.norm()))


def saving(loop):
    loop.train(
        loop.once(lambda: saved(loop.optimizer.state_dict())["state"]),
        loop.once(lambda: list(copy.deepcopy(loop.optimizer).state.values()), 1),
    )


HABITS["one_rank_saves"] = saving, "sharded", True, {}
HABITS["one_rank_saves_whole_tensors"] = saving, "sharded", True, {"optimizer": torch.optim.Adafactor}


@habit()
def a_kept_state_dict_follows_and_a_replaced_one_does_not(loop):
    loop.train(steps=range(2))
    kept, snapshot = loop.optimizer.state_dict(), saved(loop.optimizer.state_dict())
    loop.train(steps=range(2, 4))
    loop.seen.append(copy.deepcopy(kept["state"]))
    loop.optimizer.load_state_dict(snapshot)
    loop.seen.append(copy.deepcopy(loop.optimizer.state_dict()["state"]))
    loop.train(steps=range(4, STEPS))
    loop.seen.append(kept["state"])


@habit()
def one_rank_loads_what_it_has_saved(loop):
    loop.train(after=loop.once(lambda: loop.optimizer.load_state_dict(saved(loop.optimizer.state_dict()))))


@habit()
def all_ranks_edit_the_state(loop):
    def edit():
        state = loop.optimizer.state
        state[loop.weight]["exp_avg"].zero_()
        state[loop.weight]["step"] -= 1
        state[loop.model.norm.bias]["exp_avg_sq"] = torch.ones(20)
        del state[loop.model.embedding.weight]

    loop.train(after=loop.once(edit, None))


@habit()
def a_second_wrapper(loop):
    loop.train(steps=range(3))
    loop.wrap()
    loop.notes.clear()
    loop.train(steps=range(3, STEPS))


@habit(optimizer=partial(torch.optim.NAdam, eps=1e-3))
def distributed_checkpoints_of_one_rank_and_in_the_background(loop):
    def through(save, **options):
        with tempfile.TemporaryDirectory() as folder:
            folder = from_rank(folder, 0, loop.group) if "process_group" in options else folder
            state = {"optimizer": loop.optimizer.state_dict()["state"]}
            if hasattr(result := save(state, checkpoint_id=folder, **options), "result"):
                result.result()
            dcp.load(state := tree_map(torch.zeros_like, state), checkpoint_id=folder, **options)
        return state

    loop.train(loop.once(lambda: through(dcp.save, no_dist=True)), steps=range(4))
    loop.seen.append(through(dcp.async_save, process_group=loop.group))
    loop.optimizer.load_state_dict(saved(loop.optimizer.state_dict()))
    loop.train(steps=range(4, STEPS))


@habit()
def an_operator_that_writes_to_a_gradient_by_keyword(loop):
    loop.train(loop.once(lambda: torch.clamp(loop.weight.grad, max=0, out=loop.weight.grad).shape, None))


@habit(fetches=False)
def gradients_listed_once(loop):
    loop.train(steps=[0], set_to_none=False)
    listed = [p.grad for p in loop.model.parameters()]
    loop.train(lambda _: torch._foreach_mul_(listed, 0.01), steps=range(1, STEPS), set_to_none=False)


@habit()
def a_hook_that_keeps_its_gradient_and_reads_another(loop):
    kept = []
    loop.weight.register_post_accumulate_grad_hook(lambda weight: kept.append(weight.grad))
    loop.model.embedding.weight.register_hook(lambda _: loop.seen.append(loop.weight.grad.clone()))
    loop.train(loop.once(lambda: kept[-1].clone()), lambda _: kept.clear())


@habit("memory that the script shares")
def weights_swapped_with_kept_ones(loop):
    other = [torch.zeros(11, 20)]

    def swap():
        loop.weight.data, other[0] = other[0], loop.weight.data

    loop.train(after=loop.once(swap, None))
    loop.seen += other


@habit("cannot be sharded|memory that the script shares")
def weights_shared_with_another_process(loop):
    loop.train(after=loop.once(lambda: loop.weight.share_memory_().shape))


@habit("needs whole gradients in every step")
def all_ranks_read_all_gradients_always(loop):
    loop.train(lambda _: loop.seen.append(sum(p.grad.abs().sum() for p in loop.model.parameters())))


@habit("changed the gradients differently")
def noise_on_one_rank(loop):
    loop.train(loop.once(lambda: loop.weight.grad.add_(torch.ones(11, 20)).shape))


@habit("changed the gradients differently")
def one_rank_clips(loop):
    loop.train(loop.once(lambda: nn.utils.clip_grad_norm_(loop.model.parameters(), 0.1)))


@habit("learning rate")
def one_rank_lowers_its_rate(loop):
    loop.train(after=loop.once(lambda: loop.optimizer.param_groups[0].update(lr=0.001)))


@habit("state differs")
def one_rank_resets_its_state(loop):
    loop.train(after=loop.once(loop.optimizer.state.clear, 1))


@habit("weights differ")
def one_rank_writes_one_weight(loop):
    loop.train(after=loop.once(lambda: loop.weight.detach()[5, 3].fill_(1).shape))


@habit("weights differ")
def one_rank_writes_through_data(loop):
    loop.train(after=loop.once(lambda: loop.weight.data[5, 3].mul_(0.5).shape))


@habit("weights differ")
def one_rank_swaps_two_rows_through_numpy(loop):
    def swap():
        values = loop.weight.detach().numpy()
        values[[1, 2]] = values[[2, 1]]

    loop.train(after=loop.once(swap))


@habit("no other rank has seen")
def a_local_step(loop):
    loop.train(steps=range(3))
    with loop.ddp.no_sync():
        loop.train(steps=[3])
    loop.train(steps=range(4, STEPS))


@habit("went on to its next backward", broadcast_buffers=False)
def one_rank_skips_a_step(loop):
    for index in range(STEPS):
        loop.backward(index)
        if (index, loop.rank) != (3, 0):
            loop.optimizer.step()
        loop.optimizer.zero_grad()


@habit("join")
def uneven_inputs_from_the_second_epoch(loop):
    loop.train(steps=range(2))
    with loop.ddp.join():
        loop.train(steps=range(2, 4 + loop.rank))


@habit("a communication hook")
def a_communication_hook(loop):
    loop.ddp.register_comm_hook(loop.group, allreduce_hook)
    loop.train()


@habit("Own is not known", optimizer=type("Own", (torch.optim.SGD,), {}))
def an_unknown_optimizer(loop):
    loop.train()


@habit("weights differ")
def replicas_that_differ_from_the_start(loop):
    loop.model.embedding.max_norm = 1.0
    loop.train()


@pytest.mark.parametrize("name", HABITS)
@on_ranks(3)
def test_a_habit_gives_the_result_of_stock_ddp(group, name):
    body, ends, fetches, options = HABITS[name]
    body(stock := Loop(group, False, **options))
    with mock.patch.object(Shelf, "fetch", autospec=True, side_effect=Shelf.fetch) as fetch:
        body(adopted := Loop(group, True, **options))
    found, expected = adopted.outcome(), stock.outcome()
    dist.barrier(group)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=2e-5)
    assert fetches or not fetch.called
    assert adopted.adoption.strategy == ("sharded" if ends == "sharded" else "ddp"), adopted.notes
    assert [bool(re.search(ends, note)) for note in adopted.notes] == ([] if ends == "sharded" else [True]), (
        adopted.notes
    )


@on_ranks(2)
def test_the_switch_frees_the_reducer_and_the_other_ranks_state(group):
    loop = Loop(group, True)
    reducer, state = sys.getrefcount(held := loop.ddp.reducer), []
    loop.optimizer.register_step_post_hook(
        lambda *_: state.append(weakref.ref(loop.optimizer.state[loop.weight]["exp_avg"]))
    )
    loop.train(steps=range(2))
    assert sys.getrefcount(held) < reducer
    assert state[0]() is None


@on_ranks(2)
def test_hosts_that_cannot_connect_over_gloo_stay_with_ddp(group):
    with (
        mock.patch.object(sharding_internals, "_gloo_devices", []),
        mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="none"),
    ):
        (loop := Loop(group, True)).train()
    assert (loop.adoption.strategy, len(loop.notes)) == ("ddp", 1)
    assert "GLOO_SOCKET_IFNAME" in loop.notes[0]
