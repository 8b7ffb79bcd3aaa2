"""The sharded step, FSDP2 and memory, against closed forms. Four blocks of 1 MB take 1 ms forward and 2 ms backward."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.distributed.fsdp import FSDPModule

import ddpsim
from ddpsim.data.model import GpuSpec
from ddpsim.planner.planning import replan
from ddpsim.strategies import strategy_for
from ddpsim.strategies.fsdp_settings import FsdpSettings
from ddpsim.strategies.simulation import timeline_of
from generated import blocks_workload, full_clusters, random_workload, textbook, with_two_clocks

MB = 10**6
PER_TENSOR = {"bucket_cap_mb": 1e-6}
FAST, SLOW = textbook(0, 1e-9, world_size=4), textbook(0, 6e-9, world_size=4)
"""Half an all-reduce of one block takes 0.5 ms and 3 ms."""
BLOCKS = blocks_workload(optimizer_s=0.004, activation_bytes=MB)


def test_the_sharded_step_exposes_one_gather_and_one_reduce_scatter_and_divides_the_update():
    step = ddpsim.simulate(replace(BLOCKS, clip_s=0.002), FAST, strategy="sharded", **PER_TENSOR)
    # The first gather starts after a quarter of the rank's update, and ends before the rest does.
    assert step.step_s == pytest.approx(0.004 / 4 + 0.012 + 0.0005 + 0.002 / 4, rel=1e-5)
    assert [each.params for each in step.gathers] == [each.params for each in reversed(step.buckets)]


def test_a_slow_link_paces_both_passes_of_the_sharded_step():
    step = ddpsim.simulate(blocks_workload(), SLOW, strategy="sharded", **PER_TENSOR)
    assert step.step_s == pytest.approx((4 * 0.003 + 0.001) + (0.002 + 4 * 0.003), rel=1e-5)


def test_sixteen_bit_weights_halve_what_the_sharded_step_sends_and_add_a_master_shard():
    def step(**keywords):
        return ddpsim.simulate(blocks_workload(), SLOW, strategy="sharded", **PER_TENSOR, **keywords)

    halved, exact_sums = step(param_dtype="bfloat16"), step(param_dtype="bfloat16", reduce_dtype="float32")
    assert halved.step_s == pytest.approx((4 * 0.0015 + 0.001) + (0.008 + 0.0015), rel=1e-5)
    assert exact_sums.step_s == pytest.approx((4 * 0.0015 + 0.001) + (0.002 + 4 * 0.003), rel=1e-5)
    assert step(reduce_dtype="bfloat16").step_s == step(compression="bf16").step_s
    # Half the weights; shards of masters, the state and the last gradients; then a gradient, its bucket and shard.
    assert halved.peak_memory_bytes == (2 + 1 + 2 + 1 + 0.5 + 0.5 + 0.25) * MB
    with pytest.raises(ddpsim.InputError, match="give one of them"):
        step(compression="bf16", reduce_dtype="float32")


def test_without_overlap_the_update_waits_for_every_gather():
    step = ddpsim.simulate(blocks_workload(), SLOW, strategy="sharded", overlap_gathers=False, **PER_TENSOR)
    assert step.step_s == pytest.approx((4 * 0.003 + 0.004) + (0.002 + 4 * 0.003), rel=1e-5)
    plan = ddpsim.plan(BLOCKS, SLOW, strategy="sharded", overlap_gathers=False)
    assert ddpsim.plan(BLOCKS, SLOW, strategy="sharded").step_s < plan.lower_bound_s <= plan.step_s


@pytest.mark.parametrize(("strategy", "factor"), [("ddp", 1.5), ("sharded", 2), ("fsdp", 2)])
def test_deterministic_sums_of_16_bit_gradients_cross_nodes_as_float32(strategy, factor):
    narrow = replace(BLOCKS, gradients=[replace(gradient, dtype="bfloat16") for gradient in BLOCKS.gradients])

    def step(workload, ranks_per_node, deterministic=True):
        cluster = replace(FAST, ranks_per_node=ranks_per_node)
        return ddpsim.simulate(workload, cluster, strategy=strategy, deterministic=deterministic)

    def busy_s(*arguments):
        return sum(bucket.end_s - bucket.start_s for bucket in step(*arguments).buckets)

    assert busy_s(narrow, 2) == pytest.approx(factor * busy_s(BLOCKS, 2))
    assert busy_s(narrow, 2, False) == pytest.approx(busy_s(BLOCKS, 2, False))
    assert busy_s(narrow, 4) == pytest.approx(busy_s(BLOCKS, 4))
    assert max(size for _, size in step(narrow, 2).memory["scratch"]) >= 3 * MB


def test_the_sharded_step_is_left_out_for_an_optimizer_that_it_does_not_know():
    class Own(torch.optim.SGD):
        pass

    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    workload = ddpsim.profile(
        model, lambda module: module(torch.ones(4)).sum(), optimizer=Own(model.parameters()), steps=1
    )
    advice = ddpsim.advise(workload, FAST)
    assert [option.strategy for option in advice.options] == ["ddp", "fsdp"]
    assert "Own is not known to update each tensor on its own" in advice.notes[0]


def test_a_workload_of_16_bit_weights_sets_param_dtype_and_refuses_ddp():
    workload = replace(BLOCKS, param_dtype="bfloat16")
    for strategy in ("sharded", "fsdp"):
        settings = ddpsim.plan(workload, SLOW, strategy=strategy).settings
        assert (settings.param_dtype, settings.reduce_dtype) == ("bfloat16", "float32")
    for keywords in ({}, {"strategy": "fsdp", "param_dtype": "float16"}):
        with pytest.raises(ddpsim.InputError, match="needs param_dtype='bfloat16'"):
            ddpsim.simulate(workload, SLOW, **keywords)


def test_a_sharded_plan_keeps_its_dtypes_in_its_file_and_its_code(tmp_path):
    plan = ddpsim.plan(BLOCKS, SLOW, strategy="sharded", param_dtype="bfloat16", reduce_dtype="float32")
    plan.save(tmp_path / "plan.json")
    assert ddpsim.Plan.load(tmp_path / "plan.json") == plan
    assert plan.code().endswith("param_dtype='bfloat16', reduce_dtype='float32')")
    assert plan.lower_bound_s <= plan.step_s


def test_a_sharded_plan_is_held_against_ddp_and_says_when_that_is_faster():
    plan = ddpsim.plan(BLOCKS, SLOW, strategy="sharded")
    assert plan.lower_bound_s <= plan.step_s < plan.baseline("best DDP plan").step_s == ddpsim.plan(BLOCKS, SLOW).step_s
    assert all(timeline_of(plan, each.name).step_s == pytest.approx(each.step_s) for each in plan.baselines)
    assert plan.verdict.startswith("Use the sharded step")
    with pytest.raises(ddpsim.InputError, match="ddpsim.prepare"):
        plan.ddp_kwargs()
    assert ddpsim.plan(blocks_workload(clip_s=1e-6), textbook(0.01, 1e-12), strategy="sharded").verdict.startswith(
        "DDP is"
    )


@pytest.mark.parametrize("strategy", ["sharded", "fsdp"])
def test_plans_are_saved_whole_and_an_old_workload_is_asked_for_a_new_profile(strategy, tmp_path):
    plan = ddpsim.plan(BLOCKS, SLOW, strategy=strategy)
    plan.save(tmp_path / "plan.json")
    assert ddpsim.Plan.load(tmp_path / "plan.json") == plan
    assert ddpsim.simulate(BLOCKS, SLOW, plan).step_s == plan.step_s
    with pytest.raises(ddpsim.InputError, match="profile or estimate the model again"):
        ddpsim.plan(random_workload(5), SLOW, strategy=strategy)


def test_fsdp_overlaps_on_a_gpu_and_not_on_a_cpu():
    def step_s(workload, **keywords):
        return ddpsim.simulate(workload, FAST, strategy="fsdp", **keywords).step_s

    # The first gather of each pass and the last reduce-scatter are exposed.
    assert step_s(BLOCKS) == pytest.approx(0.012 + 0.004 / 4 + 3 * 0.0005)
    assert step_s(BLOCKS, reshard_after_forward=False) == pytest.approx(0.013 + 2 * 0.0005)
    assert step_s(BLOCKS, param_dtype="bfloat16") == pytest.approx(0.013 + 3 * 0.00025)
    assert step_s(replace(BLOCKS, device="cpu")) == pytest.approx(0.013 + 12 * 0.0005)
    assert step_s(BLOCKS.scaled(accumulation_steps=3)) == pytest.approx(3 * (0.012 + 3 * 0.0005) + 0.001)


def test_fsdp_keeps_what_was_given_and_shards_within_nodes_over_a_slow_network():
    cluster = ddpsim.Cluster.from_links(
        nodes=2, gpus_per_node=4, intra_node_bytes_per_s=1e11, inter_node_bytes_per_s=1e9
    )
    workload = blocks_workload(8, 50 * MB, forward_s=0.01)
    plan = ddpsim.plan(workload, cluster, strategy="fsdp", reshard_after_forward=True)
    assert (plan.settings.shard_size, plan.settings.reshard_after_forward) == (4, True)
    assert replan(plan, cluster=cluster.resized(4)).given_settings == FsdpSettings(reshard_after_forward=True)
    with pytest.raises(ddpsim.InputError, match="divides the 8 ranks"):
        ddpsim.simulate(workload, cluster, strategy="fsdp", shard_size=3)


def test_fsdp_reshards_when_its_fastest_plan_would_not_fit_and_ddp_warns():
    workload = blocks_workload(32, 10 * MB)
    roomy = ddpsim.plan(workload, SLOW, strategy="fsdp")
    small = replace(workload, gpu=GpuSpec(memory_bytes=roomy.peak_memory_bytes))
    tight = ddpsim.plan(small, SLOW, strategy="fsdp")
    assert (roomy.settings.reshard_after_forward, tight.settings.reshard_after_forward) == (False, True)
    with pytest.warns(ddpsim.DdpsimWarning, match="does not fit in memory"):
        ddpsim.plan(small, SLOW)


@settings(max_examples=30)
@given(with_two_clocks(st.just(BLOCKS)), full_clusters(), st.booleans(), st.integers(0, 2), st.integers(1, 2))
def test_the_engines_agree_on_fsdp_and_a_step_frees_what_it_allocates(workload, cluster, reshard, prefetch, copies):
    cluster = replace(cluster, world_size=4)
    fsdp = FsdpSettings(reshard_after_forward=reshard, forward_prefetch=prefetch, shard_size=4 // copies)
    strategy = strategy_for(workload, cluster, fsdp)
    assert strategy.step_s(None) == pytest.approx(strategy.execute(None).step_s, rel=1e-9)
    for name in ("ddp", "sharded", "fsdp"):
        memory = ddpsim.simulate(workload, cluster, strategy=name, **fsdp.keywords if name == "fsdp" else {}).memory
        assert all(levels[0][1] == levels[-1][1] and min(size for _, size in levels) >= 0 for levels in memory.values())


def test_peak_memory_counts_each_strategys_share():
    def peak_mb(workload=BLOCKS, **keywords):
        return ddpsim.simulate(workload, FAST, **keywords).peak_memory_bytes / MB

    # Weights, optimizer state and buckets; then four activations beside the first gradient.
    assert peak_mb() == 4 + 8 + 4 + 5
    assert peak_mb(blocks_workload()) == 4 + 8 + 4 + 4
    assert peak_mb(blocks_workload(), gradient_as_bucket_view=True) == 4 + 8 + 4 + 1
    # Weights, and shards of the state and the last gradients; then one gradient, its bucket and its shard.
    assert peak_mb(blocks_workload(), strategy="sharded", **PER_TENSOR) == 4 + 2 + 1 + 2.25
    assert peak_mb(blocks_workload(32), strategy="fsdp") < peak_mb(
        blocks_workload(32), strategy="sharded", **PER_TENSOR
    )
    assert ddpsim.simulate(random_workload(3), FAST).peak_memory_bytes is None


def test_an_awkward_split_of_microbatches_pays_for_its_extra_reduce_scatter():
    def step(total):
        return ddpsim.simulate(
            blocks_workload(), textbook(0, 2e-8, world_size=4), deterministic=True, microbatches=total
        )

    assert (step(16).step_s, step(16).notes) == (pytest.approx(3 * 0.012 + 0.008 + 0.080), ())
    assert step(12).step_s == pytest.approx(0.012 + 0.040 + 0.080)
    assert "8 or 16" in step(12).notes[0]
    with pytest.raises(ddpsim.InputError, match="deterministic=True"):
        ddpsim.simulate(BLOCKS, FAST, microbatches=12)


def test_the_printed_fsdp_code_runs_as_pasted(one_rank):
    model, batch = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(4))), torch.ones(2, 8)
    workload = ddpsim.profile(model, lambda module: module(batch).sum(), steps=1)
    plan = ddpsim.plan(workload, textbook(world_size=1), strategy="fsdp", forward_prefetch=1, reduce_dtype="float32")
    assert "ddpsim" not in plan.code()
    exec(plan.code(), {"model": model})
    model(batch).sum().backward()
    assert isinstance(model[0], FSDPModule)
    assert all(parameter.grad is not None for parameter in model.parameters())


@pytest.mark.parametrize("strategy", ["ddp", "sharded", "fsdp"])
def test_ddpsims_own_reductions_keep_receive_buffers_under_gloo(strategy):
    def least_scratch(backend):
        timeline = ddpsim.simulate(BLOCKS, replace(FAST, backend=backend), strategy=strategy, deterministic=True)
        return min((level for _, level in timeline.memory.get("scratch", ())), default=0)

    assert least_scratch("gloo") > least_scratch("nccl") == 0
