import pickle
from dataclasses import replace
from itertools import combinations, pairwise, product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ddpsim
from ddpsim.data.curve import Curve
from ddpsim.data.overheads import Contention, DdpCosts
from ddpsim.planner.planning import quiet_plan
from ddpsim.planner.ties import MOST_RESOLUTION
from ddpsim.strategies.ddp import DdpSettings
from generated import full_clusters, random_workload, switches, textbook, textbook_clusters, workload_of, workloads

MB, MIB = 10**6, 2**20
CONTENDED = textbook(
    2e-4,
    1e-9,
    contention=Contention(lanes=2, hidden=Curve(latency_s=1e-4), compute_lost=Curve(latency_s=2e-4)),
    ddp_costs=DdpCosts(copy_in=Curve(seconds_per_byte=5e-11), copy_back=Curve(seconds_per_byte=5e-11), launch_s=5e-5),
)


def partitions(items):
    for count in range(len(items)):
        for cuts in combinations(range(1, len(items)), count):
            yield [items[start:stop] for start, stop in pairwise((0, *cuts, len(items)))]


def textbook_step_s(workload, cluster, buckets):
    free_s = 0.0
    for bucket in buckets:
        ready_s = max(g.ready_s for g in bucket)
        free_s = max(free_s, ready_s) + cluster.all_reduce_s(sum(g.size_bytes for g in bucket))
    return free_s


@settings(max_examples=200)
@given(workloads(max_count=9), textbook_clusters(), st.booleans())
def test_plan_equals_brute_force_in_the_textbook_model(workload, cluster, searching):
    order = sorted(workload.gradients, key=lambda g: -g.index) if searching else workload.gradients
    finish_s = min(textbook_step_s(workload, cluster, buckets) for buckets in partitions(order))
    finish_s += searching * cluster.all_reduce_s(4 * len(order))
    plan = ddpsim.plan(workload, cluster, find_unused_parameters=searching)
    assert plan.step_s == pytest.approx(workload.forward_s + max(finish_s, workload.backward_s), abs=1e-12)


@settings(max_examples=15)
@given(workloads(max_count=4, dtypes=("float32", "float16")), textbook_clusters())
@pytest.mark.slow
def test_plan_equals_brute_force_over_cap_lists_with_two_dtypes(workload, cluster):
    streams = [[g.size_bytes for g in workload.gradients if g.dtype == dtype] for dtype in ("float32", "float16")]
    sizes = {sum(stream[i:j]) for stream in streams for i, j in combinations(range(len(stream) + 1), 2)} | {2**30}
    lists = product(sizes, repeat=min(max(map(len, streams)), 3))
    best_s = min(
        ddpsim.simulate(workload, cluster, bucket_cap_mb_list=[c / MIB for c in caps]).step_s for caps in lists
    )
    assert ddpsim.plan(workload, cluster).step_s <= best_s + 1e-12


@pytest.mark.parametrize("seed", range(3))
def test_refinement_comes_close_to_brute_force_in_the_full_model(seed):
    workload = random_workload(11, seed).scaled(compute_speed=20)
    best_s = min(
        ddpsim.simulate(workload, CONTENDED, bucket_cap_mb_list=[sum(bucket) / MIB for bucket in buckets]).step_s
        for buckets in partitions([g.size_bytes for g in workload.gradients])
    )
    assert ddpsim.plan(workload, CONTENDED).step_s <= best_s * 1.005


@settings(max_examples=80)
@given(
    workloads(max_count=16, dtypes=("float32", "float16"), rich=True),
    full_clusters(),
    switches(),
    st.sampled_from([0.0, 0.03]),
)
def test_plan_is_what_its_keywords_give_and_lies_between_bound_and_baselines(workload, cluster, keywords, spread):
    workload = replace(workload, spread=spread)
    plan = quiet_plan(workload, cluster, DdpSettings(**keywords))
    stock = ddpsim.simulate(workload, cluster, **plan.ddp_kwargs())
    assert (stock.step_s, stock.buckets) == (plan.step_s, plan.buckets)
    assert plan.lower_bound_s <= plan.step_s * (1 + 1e-9)
    for baseline in plan.baselines:
        simulated = ddpsim.simulate(workload, cluster, **keywords, **baseline.cap_kwargs)
        assert baseline.step_s == pytest.approx(simulated.step_s, rel=1e-9, abs=1e-15)
        assert plan.step_s <= baseline.step_s


@given(workloads(), full_clusters(), st.lists(st.floats(0.01, 30), min_size=5, max_size=5))
def test_no_cap_beats_the_best_single_cap_or_the_bound(workload, cluster, caps_mb):
    plan = ddpsim.plan(workload, cluster)
    for cap_mb in caps_mb:
        step_s = ddpsim.simulate(workload, cluster, bucket_cap_mb=cap_mb).step_s
        assert plan.lower_bound_s <= plan.baseline("best single cap").step_s <= step_s * (1 + 1e-9)


def test_mg_wfbp_merges_when_waiting_costs_less_than_one_latency():
    workload = workload_of([MB] * 4, [0.0100, 0.0105, 0.0200, 0.0215])
    assert ddpsim.plan(workload, textbook()).baseline("MG-WFBP").cap_kwargs == {
        "bucket_cap_mb_list": [2 * MB / MIB, MB / MIB, MB / MIB]
    }


def test_a_noisy_cluster_trades_a_little_time_and_a_cost_law_none():
    for seed in range(3):
        workload = random_workload(60, seed, spread=0.05)
        exact, noisy = (ddpsim.plan(workload, textbook(2e-4, 2.6e-9, spread=s)) for s in (0.0, 0.05))
        assert exact.step_s == ddpsim.plan(replace(workload, spread=0.0), textbook(2e-4, 2.6e-9)).step_s
        assert exact.step_s * (1 - 1e-9) <= noisy.step_s <= exact.step_s * (1 + MOST_RESOLUTION / 2)


def test_stressed_times_are_the_simulated_what_ifs():
    workload = random_workload(30)
    plan = ddpsim.plan(workload, CONTENDED)
    assert plan.stressed_s == pytest.approx(
        {
            "bandwidth": ddpsim.simulate(workload, CONTENDED.scaled(bandwidth=0.8), plan).step_s,
            "latency": ddpsim.simulate(workload, CONTENDED.scaled(latency=1.2), plan).step_s,
            "compute": ddpsim.simulate(workload.scaled(compute_speed=1 / 1.2), CONTENDED, plan).step_s,
        }
    )


def test_a_free_network_says_change_nothing():
    plan = ddpsim.plan(random_workload(30), textbook(0, 0))
    assert plan.ddp_kwargs() == {}
    assert plan.verdict.startswith("Change nothing")
    assert plan.limit.startswith("Compute limits")


def test_a_slow_network_is_named_as_the_limit():
    assert ddpsim.plan(random_workload(30), textbook(1e-3, 1e-7)).limit.startswith("The network limits")


def test_old_torch_gets_the_best_single_cap_and_is_told():
    workload, cluster = random_workload(60, torch_version="2.9.1+cu128"), textbook(2e-3, 3e-9)
    with pytest.warns(ddpsim.DdpsimWarning, match="best single cap"):
        plan = ddpsim.plan(workload, cluster)
    assert plan.ddp_kwargs() == plan.baseline("best single cap").cap_kwargs
    assert "bucket_cap_mb_list" in ddpsim.plan(workload, cluster, torch_version="2.11").ddp_kwargs()


def test_printed_keywords_paste_without_loss_and_leave_placement_out():
    plan = ddpsim.plan(random_workload(60), textbook(2e-3, 3e-9), gradient_as_bucket_view=True, device_ids=[0])
    pasted = eval(plan.code(), {"DistributedDataParallel": lambda model, **keywords: keywords, "model": None})
    assert pasted == plan.ddp_kwargs()
    assert set(pasted) == {"bucket_cap_mb_list", "gradient_as_bucket_view"}
    assert plan.code() in str(plan)
    assert pickle.loads(pickle.dumps(plan)) == plan


def test_switches_are_priced():
    plan = ddpsim.plan(random_workload(30), CONTENDED, find_unused_parameters=True)
    assert {switch.change: switch.step_s < plan.step_s for switch in plan.switches} == {
        "gradient_as_bucket_view=True": True,
        "find_unused_parameters=False": True,
    }


def test_a_given_cap_becomes_a_baseline():
    plan = ddpsim.plan(random_workload(30), CONTENDED, bucket_cap_mb=7)
    assert plan.baseline("your setting").cap_kwargs == {"bucket_cap_mb": 7}


def test_unused_parameters_turn_the_search_on_or_are_refused():
    workload = random_workload(5)
    workload = replace(workload, gradients=(*workload.gradients[:4], replace(workload.gradients[4], unused=True)))
    assert ddpsim.plan(workload, textbook()).ddp_kwargs()["find_unused_parameters"] is True
    with pytest.raises(ddpsim.InputError, match="'g4' gets no gradient"):
        ddpsim.plan(workload, textbook(), find_unused_parameters=False)


def test_keywords_warn_or_raise_where_only_wrap_can_run_the_plan():
    mixed = workload_of([MB] * 4, [0.01, 0.02, 0.03, 0.04], dtypes=["float32", "float16"] * 2)
    with pytest.warns(ddpsim.DdpsimWarning, match="ddpsim.wrap"):
        ddpsim.plan(mixed, textbook(), deterministic=True).ddp_kwargs()
    with pytest.raises(ddpsim.InputError, match="ddpsim.wrap"):
        ddpsim.plan(mixed, textbook(), bucketing="fine").ddp_kwargs()


def test_a_plan_for_another_model_is_refused():
    with pytest.raises(ddpsim.InputError, match="another model.*'g0' is"):
        ddpsim.simulate(random_workload(5, seed=1), textbook(), ddpsim.plan(random_workload(5), textbook()))


@pytest.mark.parametrize("torch_version", ["2.9", "2.13"])
def test_compiled_layers_get_a_largest_cap_that_torch_compile_accepts(torch_version):
    workload = workload_of([2**16] * 50, [0.001 * (i + 1) for i in range(50)])
    free, compiled = (
        ddpsim.plan(replace(workload, compiled=kind), textbook(1e-5, 1e-8), torch_version=torch_version)
        for kind in (None, "parts")
    )
    assert max(free.settings.caps_bytes) < MIB <= max(compiled.settings.caps_bytes)
    assert (compiled.step_s == pytest.approx(free.step_s)) == (torch_version == "2.13")


def test_a_wholly_compiled_model_overlaps_unless_deterministic_mode_leaves_it_uncut():
    workload, cluster = random_workload(30, compiled="whole"), textbook(2e-3, 3e-9)
    plan = ddpsim.plan(workload, cluster)
    assert plan.step_s == pytest.approx(ddpsim.plan(replace(workload, compiled=None), cluster).step_s, rel=0.01)
    assert plan.code().startswith("ddpsim.wrap(model, plan)")
    uncut = ddpsim.plan(workload, cluster, deterministic=True)
    assert plan.buckets[0].ready_s < workload.forward_s + workload.backward_s <= uncut.buckets[0].ready_s + 1e-9


@pytest.mark.parametrize("cluster_name", ["a100-efa", "h200-roce"])
def test_the_best_single_cap_of_a_large_model_holds_against_a_dense_grid(cluster_name):
    workload, cluster = ddpsim.Workload.preset("resnet50"), ddpsim.Cluster.preset(cluster_name)
    grid_s = min(ddpsim.simulate(workload, cluster, bucket_cap_mb=cap_mb).step_s for cap_mb in range(1, 100))
    plan = ddpsim.plan(workload, cluster, torch_version="2.10", bucket_cap_mb=96)
    assert plan.baseline("best single cap").step_s <= grid_s * 1.002
    assert plan.verdict.startswith(
        ("Change nothing", "Keep the", f"Set bucket_cap_mb={plan.ddp_kwargs()['bucket_cap_mb']}:")
    )


def test_a_setting_that_is_slower_than_the_default_is_not_left_alone():
    plan = ddpsim.plan(random_workload(30), textbook(1e-3, 0).scaled(latency=10), bucket_cap_mb=1e-6)
    assert plan.baseline("your setting").step_s > 1.5 * plan.step_s
    assert "less than with your setting" in plan.verdict


@pytest.mark.filterwarnings("ignore::ddpsim.DdpsimWarning")
def test_before_torch_2_4_the_first_bucket_closes_at_one_mib_and_no_list_is_shown():
    workload = workload_of([2 * MIB] * 12, [0.004 * (i + 1) for i in range(12)])
    plan = ddpsim.plan(workload, textbook(5e-3), torch_version="2.1")
    assert plan.buckets[0].size_bytes == 2 * MIB < plan.buckets[1].size_bytes
    assert ddpsim.simulate(workload, textbook(5e-3), plan).buckets == plan.buckets
    assert "MG-WFBP" not in [baseline.name for baseline in plan.baselines]


def test_the_search_stays_on_for_parameters_that_only_sometimes_go_unused():
    workload = random_workload(5, ddp_kwargs={"find_unused_parameters": True})
    gradients = (replace(workload.gradients[0], intermittent=True), *workload.gradients[1:])
    switches = ddpsim.plan(replace(workload, gradients=gradients), CONTENDED).switches
    assert [switch.change for switch in switches] == ["gradient_as_bucket_view=True"]


def test_one_late_tensor_is_named_and_the_network_is_not_blamed():
    workload = workload_of([MB] * 12 + [100 * MB], [0.005 * (i + 1) for i in range(12)] + [0.1])
    assert "the last gradient, g12" in ddpsim.plan(workload, textbook(1e-5)).limit


def test_a_gain_that_cannot_be_resolved_is_not_advised():
    workload = workload_of([30 * MIB] * 4, [0.01] * 4, forward_s=0.2, uncertainty=0.2)
    exact, assumed = (ddpsim.plan(workload, textbook(1e-3, 1e-11, assumed=a)) for a in ((), ("rank_skew",)))
    assert (len(exact.buckets), exact.verdict.startswith("Set bucket_cap_mb")) == (1, True)
    assert (assumed.ddp_kwargs(), "can resolve" in assumed.verdict) == ({}, True)


def test_the_stressed_times_of_very_many_buckets_are_the_same_when_read_late(tmp_path):
    workload = random_workload(600)
    plan = ddpsim.plan(workload, CONTENDED)
    slower = ddpsim.simulate(workload, CONTENDED.scaled(bandwidth=0.8), bucket_cap_mb=1 / MIB)
    assert plan.baseline("one per tensor").stressed_s["bandwidth"] == pytest.approx(slower.step_s)
    plan.save(tmp_path / "plan.json")
    assert ddpsim.Plan.load(tmp_path / "plan.json") == plan == pickle.loads(pickle.dumps(plan))


def test_less_bandwidth_never_shortens_a_step():
    plan = ddpsim.plan(ddpsim.Workload.preset("resnet50"), ddpsim.Cluster.preset("h100-cluster"))
    assert all(min(each.stressed_s.values()) >= each.step_s * (1 - 1e-9) for each in (plan, *plan.baselines))
