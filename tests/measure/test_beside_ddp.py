"""Measuring beside a live DDP wrapper, under one, and around a model's own collectives. One launch of two ranks."""

import gc
import time
import warnings
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import nn
from torch.distributed import all_reduce
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.nn.functional import all_gather
from torch.nn.parallel import DistributedDataParallel

import ddpsim
from ddpsim_torch.base.torch_internals import collectives_started, load_dynamo
from ddpsim_torch.launch.launcher import run_on_ranks
from ddpsim_torch.measure.recorder import Recorder
from generated import textbook
from profiled_models import sum_step

SLOW_S = 0.2


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4)
        self.branch, self.takes_branch = nn.Linear(4, 4), True

    def forward(self, x):
        x = self.norm(self.first(x))
        return self.last(self.branch(x) if self.takes_branch else x)


def step(module):
    return module(torch.arange(12.0).view(3, 4).sin() * (1 + dist.get_rank())).square().mean()


def hooked(model, state, hook):
    ddp = DistributedDataParallel(model)
    ddp.register_comm_hook(state, hook)
    return ddp


def delaying(model):
    delayed = list(model.last.named_parameters("last"))
    return DistributedDataParallel(
        model, delay_all_reduce_named_params=delayed, param_to_hook_all_reduce=model.first.weight
    )


MODES = {
    "default": DistributedDataParallel,
    "static_graph": partial(DistributedDataParallel, static_graph=True),
    "find_unused_parameters": partial(DistributedDataParallel, find_unused_parameters=True),
    "static and unused": partial(DistributedDataParallel, static_graph=True, find_unused_parameters=True),
    "bucket views": partial(DistributedDataParallel, gradient_as_bucket_view=True, bucket_cap_mb=1e-5),
    "delayed": delaying,
    "fp16 hook": lambda model: hooked(model, None, default_hooks.fp16_compress_hook),
    "PowerSGD": lambda model: hooked(
        model, powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2), powerSGD_hook.powerSGD_hook
    ),
    "deterministic": partial(ddpsim.wrap, deterministic=True),
}


def profile_plainly(model):
    ddpsim.profile(model, step, steps=1, optimizer=torch.optim.SGD(model.parameters(), 0.1))


def record_plainly(model):
    buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
    with ddpsim.record(model):
        step(model).backward()
    model.load_state_dict(buffers, strict=False)


DISTURBANCES = {
    "profile on one rank": lambda model: dist.get_rank() or profile_plainly(model),
    "record": record_plainly,
    "autotune": lambda model: ddpsim.autotune(model, step, steps=1, cluster=textbook(world_size=2)),
}


def trained(mode, disturb=None, before_step=0, recorded=None):
    """The weights after four steps, and the recording of them if there was one."""
    torch.manual_seed(0)
    model = Branching()
    ddp, optimizer = MODES[mode](model), torch.optim.AdamW(model.parameters(), 0.1)
    watched = {"wrapper": ddp, "module": model}.get(recorded)
    with ddpsim.record(watched) if recorded else nullcontext() as recording:
        for count in range(4):
            if disturb and count == before_step:
                model.takes_branch = True
                disturb(model)
            model.takes_branch = "unused" not in mode
            optimizer.zero_grad(set_to_none=mode != "bucket views")
            step(ddp).backward()
            if mode == "delayed":  # DDP never waits for that all-reduce, but Gloo's barrier does
                dist.group.WORLD.barrier().wait()
            optimizer.step()
    return [each.tolist() for each in model.parameters()], recording and recording.workload


def beside_a_wrapper():
    same = {}
    for mode in MODES:
        expected, _ = trained(mode)
        for name, disturb in DISTURBANCES.items():
            same[mode, name] = [trained(mode, disturb, before_step)[0] == expected for before_step in (0, 1)]
        for recorded in ("wrapper", "module"):
            weights, workload = trained(mode, recorded=recorded)
            same[mode, recorded] = weights == expected, workload
    return same


def under_a_wrapper():
    """Rank 1 is late for each bucket, so whatever of DDP's communication leaks into rank 0's times shows."""
    model, counts = Branching(), []
    ddp = hooked(
        model,
        None,
        lambda state, bucket: time.sleep(SLOW_S * dist.get_rank()) or default_hooks.allreduce_hook(state, bucket),
    )
    optimizer = torch.optim.AdamW(model.parameters())
    recorder = Recorder(ddp, counts.append)
    with recorder.attached():
        for _ in range(4):
            all_reduce(torch.zeros(5))
            with ddp.no_sync():
                step(ddp).backward()
            loss = step(ddp)
            all_reduce(loss.detach().clone())
            loss.backward()
            nn.utils.clip_grad_norm_(ddp.parameters(), 2.0)
            optimizer.step()
            optimizer.zero_grad()
    return recorder.workload(), counts


def own_collectives():
    alone = [dist.new_group([rank]) for rank in range(2)][dist.get_rank()]

    def communicating(module):
        features = module(torch.ones(2, 4))
        time.sleep(SLOW_S * dist.get_rank())
        gathered = torch.cat(all_gather(features))
        all_reduce(torch.ones(3), group=alone, async_op=True).wait()
        dist.reduce_scatter_tensor(torch.empty(5), torch.ones(10))
        return gathered.sum() + functional.all_reduce(torch.ones(7), "sum", dist.group.WORLD).sum()

    return ddpsim.profile(nn.Linear(4, 4), communicating, steps=1)


def scenarios():
    warnings.simplefilter("ignore")
    load_dynamo()
    gc.freeze()  # or most of the time would go into looking for wrappers among torch's own objects
    return {each.__name__: each() for each in (beside_a_wrapper, under_a_wrapper, own_collectives)}


@pytest.fixture(scope="module")
def results():
    return run_on_ranks(scenarios, nproc=2, device="cpu")


def calls(workload):
    return [(each.kind, each.phase, each.size_bytes, each.group_size) for each in workload.exchanges]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("disturbance", DISTURBANCES)
def test_a_live_wrapper_trains_to_the_same_bits_afterwards(results, mode, disturbance):
    assert [result["beside_a_wrapper"][mode, disturbance] for result in results] == [[True, True]] * 2


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("recorded", ["wrapper", "module"])
def test_a_recorded_wrapper_trains_to_the_same_bits(results, mode, recorded):
    assert all(result["beside_a_wrapper"][mode, recorded][0] for result in results)
    _, workload = results[0]["beside_a_wrapper"][mode, recorded]
    assert workload.name == "Branching"
    assert len(workload.exchanges) == (2 if mode == "delayed" else 0)  # the delayed all-reduce, and the barrier
    assert ("static_graph" in workload.ddp_kwargs) == ("static" in mode)
    assert ("find_unused_parameters" in workload.ddp_kwargs) == ("unused" in mode)


def test_a_recording_under_ddp_holds_the_loop_and_nothing_of_ddps(results):
    workload, counts = results[0]["under_a_wrapper"]
    assert workload.compute_s < SLOW_S / 2
    assert (counts, workload.accumulation_steps, workload.max_grad_norm) == ([1, 2, 3, 4], 2, 2.0)
    assert calls(workload) == [("all_reduce", "forward", 4, None)]
    assert workload.optimizer.name == "AdamW"


def test_the_models_own_calls_are_exchanges_and_not_compute(results):
    workload = results[0]["own_collectives"]
    assert calls(workload)[:4] == [
        ("all_gather", "forward", 32, None),
        ("all_reduce", "forward", 12, 1),
        ("reduce_scatter", "forward", 20, None),
        ("all_reduce", "forward", 28, None),
    ]
    assert {each.phase for each in workload.exchanges[4:]} == {"backward"}
    assert workload.compute_s < SLOW_S / 2


@pytest.fixture
def fake_ranks():
    dist.init_process_group("fake", rank=0, world_size=512)
    yield
    dist.destroy_process_group()


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_an_estimate_sees_the_models_own_calls(fake_ranks):
    def contrastive(module):
        features = module(torch.empty(256, 512))
        functional.all_reduce(features.detach(), "sum", dist.group.WORLD)
        return (features @ torch.cat(all_gather(features)).T).sum()

    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(512, 512), nn.SyncBatchNorm(512))
    features_bytes = 4 * 256 * 512
    assert calls(ddpsim.estimate(model, contrastive)) == [
        ("all_gather", "forward", 4 * 1025, None),
        ("all_reduce", "forward", features_bytes, None),
        ("all_gather", "forward", features_bytes, None),
        ("all_to_all", "backward", 512 * features_bytes, None),
        ("all_reduce", "backward", 4 * 1024, None),
    ]


def test_sync_batch_norm_is_listed_on_one_rank_too():
    model = nn.Sequential(nn.Linear(4, 4), nn.SyncBatchNorm(4))
    assert calls(ddpsim.profile(model, sum_step, steps=1)) == [
        ("all_gather", "forward", 36, None),
        ("all_reduce", "backward", 32, None),
    ]
    assert not ddpsim.profile(model.eval(), sum_step, steps=1).exchanges


def test_an_estimate_without_a_group_says_how_to_make_one():
    with pytest.raises(ddpsim.InputError, match="fake"):
        ddpsim.estimate(nn.Linear(4, 4, device="meta"), lambda module: all_reduce(sum_step(module)))


def test_the_users_own_hooks_fire_beside_a_wrapper(one_rank):
    model, seen = nn.Linear(4, 4), []
    model.weight.register_post_accumulate_grad_hook(lambda _: seen.append(1))
    ddp = DistributedDataParallel(model, static_graph=True)
    ddpsim.profile(model, sum_step, steps=1)
    sum_step(ddp).backward()
    assert len(seen) == 4


def test_a_backward_that_ddp_waits_for_is_refused_in_a_recording_of_the_module(one_rank):
    ddp = DistributedDataParallel(nn.Linear(4, 4))
    pending = sum_step(ddp)
    with pytest.raises(ddpsim.InputError, match="give ddpsim.record the wrapper"), ddpsim.record(ddp.module):
        pending.backward()


def test_a_wrapper_built_inside_a_recording_keeps_reducing(one_rank):
    model, buckets = nn.Linear(4, 4), []
    earlier = DistributedDataParallel(model)
    with ddpsim.record(earlier.module):
        ddp = hooked(
            model, None, lambda state, bucket: buckets.append(1) or default_hooks.allreduce_hook(state, bucket)
        )
        sum_step(ddp).backward()
    sum_step(ddp).backward()
    assert len(buckets) == 2


@pytest.mark.parametrize("strategy", ["sharded", "fsdp"])
def test_a_sharded_model_is_refused(one_rank, strategy):
    model = nn.Linear(4, 4)
    module, _ = ddpsim.prepare(model, torch.optim.SGD(model.parameters()), strategy=strategy)
    for given in (model, module):
        with pytest.raises(ddpsim.InputError, match="sharded already"):
            ddpsim.profile(given, sum_step)
        with pytest.raises(ddpsim.InputError, match="sharded already"), ddpsim.record(given):
            pass


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_scripted_model_is_hidden_from_its_wrapper_too(one_rank):
    ddp = DistributedDataParallel(torch.jit.script(nn.Sequential(nn.Linear(4, 4))), static_graph=True)
    ddpsim.profile(ddp.module, sum_step, steps=1)
    for _ in range(3):
        loss, before = sum_step(ddp), collectives_started()
        loss.backward()
        assert collectives_started() > before
