"""What `prepare` takes from a plan, what it refuses, and what happens when a rank is lost."""

import gc
import time
import weakref
from dataclasses import replace
from datetime import timedelta
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel

import ddpsim
from ddpsim_torch.base.devices import current_device
from ddpsim_torch.base.groups import from_rank
from ddpsim_torch.base.torch_internals import cuda_sleep
from ddpsim_torch.launch.launcher import run_on_ranks
from generated import textbook
from on_ranks import on_ranks
from trained_models import Language, assert_same, built, prepared, state_alone, train


def plan_for(group, strategy):
    """With evenly spaced gradients, so that the plan has several buckets however the ranks were scheduled."""
    workload = ddpsim.profile(Language(), lambda module: module(0), steps=1)
    gradients = [replace(g, ready_s=0.01 * (i + 1), needed_s=0.1 / (i + 2)) for i, g in enumerate(workload.gradients)]
    workload = ddpsim.Workload(name="language", gradients=gradients, forward_s=0.1, backward_s=gradients[-1].ready_s)
    return from_rank(ddpsim.plan(workload, textbook(1e-3, 1e-5), strategy=strategy, deterministic=True), 0, group)


@on_ranks(3)
def test_a_plan_gives_the_strategy_the_buckets_and_the_modes(group):
    for strategy in ("ddp", "sharded"):
        plan = plan_for(group, strategy)
        module, optimizer = ddpsim.prepare(*built(), plan, process_group=group)
        assert (type(module) is DistributedDataParallel) == (strategy == "ddp")
        train(module, optimizer, group, 2, max_norm=0.1)
        assert_same(ddpsim.full_state(module, optimizer), state_alone(3, 2, max_norm=0.1))
    assert [bucket.names for bucket in module.step.buckets] == [bucket.params for bucket in plan.buckets]
    assert len(module.step.buckets) > 1
    assert len(ddpsim.prepare(*built(), plan, bucket_cap_mb=25, process_group=group)[0].step.buckets) == 1
    with pytest.raises(ddpsim.InputError, match="another model"):
        ddpsim.prepare(*built(model=partial(Language, 20)), plan, process_group=group)
    with pytest.raises(ddpsim.InputError, match="use ddpsim.prepare"):
        ddpsim.wrap(Language(), plan, process_group=group)


@on_ranks(3)
def test_a_plan_for_fsdp_gives_the_units(group):
    workload = ddpsim.profile(Language(), lambda module: module(0), steps=1)
    plan = from_rank(ddpsim.plan(workload, textbook(1e-3, 1e-5), strategy="fsdp", deterministic=True), 0, group)
    module, optimizer = ddpsim.prepare(*built(), plan, shard_size=3, process_group=group)
    sharded = {name for name, each in module.named_modules() if isinstance(each, FSDPModule)}
    assert sharded == {"", *(name for unit in plan.settings.units for name in unit.modules)}
    train(module, optimizer, group, 2)
    assert_same(ddpsim.full_state(module, optimizer), state_alone(3, 2))


def tied_by_memory():
    model = Language()
    model.head.weight = nn.Parameter(model.embedding.weight.data)
    return model


def on_meta():
    with torch.device("meta"):
        return Language()


@on_ranks(3)
def test_what_cannot_work_is_refused_on_all_ranks_by_name(group):
    model = Language()
    cases = {
        "'weight' has a sparse gradient": built("SGD", partial(nn.Embedding, 3, 3, sparse=True)),
        "'embedding.weight' and 'head.weight' are two tensors": built(model=tied_by_memory),
        "meta device": built(model=on_meta),
        "none of the model's trainable parameters": (model, built()[1]),
        "optimizer is a list": (model, [built()[1]]),
        "plain torch.nn.Module": prepared(group),
        "rank 1 refused|optimizer is a NoneType": (model, None) if group.rank() == 1 else built(),
        "differs from rank 0's": built(model=partial(Language, 20 if group.rank() == 2 else 18)),
    }
    module, _ = cases["plain torch.nn.Module"]
    cases["prepared already"] = module.module, torch.optim.SGD(module.parameters())
    for message, arguments in cases.items():
        with pytest.raises(ddpsim.InputError, match=message):
            ddpsim.prepare(*arguments, strategy="sharded", process_group=group)
    with pytest.raises(ddpsim.InputError, match="'static_graph' is not a keyword of the 'sharded' strategy"):
        prepared(group, static_graph=True)


@on_ranks(2)
def test_an_alias_from_before_prepare_follows_the_weight_or_is_refused(group):
    model, optimizer = built()
    kept, row = model.state_dict(), model.head.weight.detach()[3]
    escaped = [torch.eye(2).to_sparse(), torch.eye(2).to_sparse_csr(), torch.eye(2).to_mkldnn()]
    torch.vmap(lambda batched: escaped.append(batched) or batched)(torch.eye(2))  # none of these has a storage
    module, optimizer = ddpsim.prepare(model, optimizer, strategy="sharded", deterministic=True, process_group=group)
    train(module, optimizer, group, 2)
    expected = state_alone(2, 2)["model"]
    assert_same([kept, row], [expected, expected["head.weight"][3]])

    model, optimizer = built()
    array = model.head.bias.detach().numpy()
    with pytest.raises(ddpsim.InputError, match=r"NumPy array.*'head.bias'"):
        ddpsim.prepare(model, optimizer, strategy="sharded", process_group=group)
    assert array.ctypes.data == model.head.bias.data_ptr()

    del array
    kept = model.state_dict()
    module, optimizer = ddpsim.prepare(model, optimizer, strategy="sharded", deterministic=True, process_group=group)
    train(module, optimizer, group, 2)
    assert_same(kept, expected)


@pytest.mark.parametrize("strategy", ["sharded", "fsdp"])
@on_ranks(2)
def test_a_prepared_model_that_nobody_holds_is_freed(group, strategy):
    module, optimizer = prepared(group, strategy=strategy)
    train(module, optimizer, group, 2)
    module(0).backward()
    optimizer.step()
    held = [weakref.ref(each) for each in (module, optimizer, next(module.parameters()))]
    del module, optimizer
    for _ in range(100):  # the last gathers are finished in the background
        gc.collect()
        if not any(each() is not None for each in held):
            break
        time.sleep(0.05)
    assert [each() for each in held] == [None] * 3


@pytest.mark.parametrize("lost", [pytest.param("before backward", marks=pytest.mark.slow), "before the update"])
@on_ranks(3)
def test_a_silent_rank_ends_the_others_with_a_named_error(group, lost):
    built("AdamW", Language)  # the first optimizer of a process imports for seconds
    dist.barrier(group)
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=4), group)  # before ddpsim's own group copies it
    module, optimizer = prepared(group)
    train(module, optimizer, group, 1)
    if lost == "before the update":
        module(0).backward()
    module.wait_for_weights()
    dist.barrier(group)
    if group.rank() != 2:
        with pytest.raises(ddpsim.RunError, match=r"rank \d failed"):
            optimizer.step() if lost == "before the update" else module(0).backward()
        assert_same(module.module.state_dict(), state_alone(3, 1)["model"])


def train_on_a_lagging_gpu(strategy):
    """The GPU runs far behind the host, and unevenly, so a missing wait between streams would read stale values."""
    group = dist.group.WORLD
    torch.use_deterministic_algorithms(True, warn_only=True)

    def model():
        language = Language().to(current_device())
        for block in language.blocks:
            block.register_full_backward_pre_hook(lambda *_: cuda_sleep(10**7 * (1 + group.rank())))
        return language

    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
        module, optimizer = prepared(group, model=model, strategy=strategy)
        optimizer.register_step_pre_hook(lambda *_: cuda_sleep(10**7 * (1 + group.rank())))
        train(module, optimizer, group, 4, max_norm=0.1)
        assert_same(ddpsim.full_state(module, optimizer), state_alone(group.size(), 4, model=model, max_norm=0.1))
    return True


@pytest.mark.parametrize("count", [pytest.param(count, marks=pytest.mark.gpu(count=count)) for count in (1, 2, 4)])
def test_every_strategy_equals_one_process_over_nccl(count):
    def train_all():
        return [train_on_a_lagging_gpu(strategy) for strategy in ("sharded", "ddp", "fsdp")]

    assert run_on_ranks(train_all, nproc=count, device="cuda") == [[True] * 3] * count
