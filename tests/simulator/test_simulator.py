from dataclasses import replace
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ddpsim
from ddpsim.data.curve import Curve
from ddpsim.data.overheads import Contention, DdpCosts
from ddpsim.data.workload import Exchange
from ddpsim.strategies import strategy_for
from ddpsim.strategies.ddp import DdpSettings
from generated import full_clusters, random_workload, switches, textbook, textbook_clusters, workload_of, workloads

MB = 10**6
PER_TENSOR = {"bucket_cap_mb": 1e-6}
TWO = workload_of([4 * MB, 2 * MB], [0.010, 0.020])  # all-reduces of 5 ms and 3 ms on textbook()
caps_mb = st.floats(0.001, 20)


def step_s(workload, cluster, **keywords):
    return ddpsim.simulate(workload, cluster, **PER_TENSOR | keywords).step_s


@given(workloads(), textbook_clusters(), caps_mb)
def test_textbook_step_equals_the_recurrence(workload, cluster, cap_mb):
    result = ddpsim.simulate(workload, cluster, bucket_cap_mb=cap_mb)
    ready = {g.name: workload.forward_s + g.ready_s for g in workload.gradients}
    free_s = 0.0
    for bucket in result.buckets:
        ready_s = max(ready[name] for name in bucket.params)
        start_s = max(free_s, ready_s)
        free_s = start_s + cluster.all_reduce_s(bucket.size_bytes)
        assert (bucket.ready_s, bucket.start_s, bucket.end_s) == pytest.approx((ready_s, start_s, free_s), abs=1e-12)
    assert result.step_s == pytest.approx(max(free_s, workload.forward_s + workload.backward_s), abs=1e-12)


@pytest.mark.parametrize(("gap_s", "expected_s"), [(0.005, 10 * 0.005 + 0.002), (0.001, 0.001 + 10 * 0.002)])
def test_even_layers_follow_the_closed_form_on_both_sides_of_the_balance(gap_s, expected_s):
    workload = workload_of([MB] * 10, [gap_s * (i + 1) for i in range(10)], forward_s=0)
    assert step_s(workload, textbook()) == pytest.approx(expected_s)


@settings(max_examples=300)
@given(
    workloads(dtypes=("float32", "float16"), rich=True),
    full_clusters(),
    switches(),
    caps_mb,
    st.sampled_from([{}, {"bucketing": "fine"}, {"compression": "fp16"}, {"deterministic": True}]),
)
def test_fast_evaluator_equals_simpy_and_the_timeline_is_orderly(workload, cluster, keywords, cap_mb, mode):
    keywords = keywords | {"bucket_cap_mb": cap_mb}
    result = ddpsim.simulate(workload, cluster, **keywords, **mode)
    model = strategy_for(workload, cluster, DdpSettings(**keywords, **mode))
    assert model.step_s(model.layout) == pytest.approx(result.step_s, rel=1e-9, abs=1e-15)

    assert all(b.ready_s <= b.start_s <= b.end_s <= result.step_s for b in result.buckets)
    assert all(a.start_s <= b.start_s for a, b in pairwise(result.buckets))
    assert all(a.end_s <= b.start_s + 1e-12 for a, b in pairwise(result.spans))
    computing_s = sum(span.end_s - span.start_s for span in result.spans if span.kind != "exchange")
    assert computing_s >= workload.compute_s - 1e-9
    if not model.settings.searches_unused:  # the map of used parameters is not drawn as a bucket
        assert computing_s + result.exposed_s == pytest.approx(result.step_s, abs=1e-9)


def test_exposed_communication_and_overlap():
    result = ddpsim.simulate(TWO, textbook(), **PER_TENSOR)
    assert (result.communication_s, result.exposed_s, result.overlap) == pytest.approx((0.008, 0.003, 5 / 8))


def test_copies_delay_backward_and_a_bucket_view_saves_the_copy_back():
    cluster = textbook(ddp_costs=DdpCosts(copy_in=Curve(latency_s=0.001), copy_back=Curve(latency_s=0.002)))
    assert step_s(TWO, cluster) == pytest.approx(0.033 + 2 * 0.001 + 0.002)  # the first copy back is hidden
    assert step_s(TWO, cluster, gradient_as_bucket_view=True) == pytest.approx(0.033 + 2 * 0.001)


@pytest.mark.parametrize(
    "contention", [Contention(compute_lost_share=0.4), Contention(compute_lost=Curve(latency_s=0.002))]
)
def test_only_busy_compute_slows(contention):
    cluster = textbook(contention=contention)
    assert step_s(TWO, cluster) == pytest.approx(0.033 + 0.002)
    assert step_s(replace(TWO, busy_share=0.0), cluster) == pytest.approx(0.033)


def test_a_step_that_waits_loses_time_only_at_each_launch():
    cluster = textbook(contention=Contention(waiting_lost=Curve(latency_s=0.001)))
    assert step_s(TWO, cluster) == pytest.approx(0.033)
    assert step_s(replace(TWO, busy_share=0.0), cluster) == pytest.approx(0.033 + 2 * 0.001)


def test_compute_slows_an_all_reduce_only_while_it_runs():
    result = ddpsim.simulate(TWO, textbook(contention=Contention(delay=Curve(latency_s=0.002))), **PER_TENSOR)
    assert [b.end_s - b.start_s for b in result.buckets] == pytest.approx([0.007, 0.003])


def test_two_lanes_share_the_link_and_hide_latency():
    burst = workload_of([4 * MB] * 2, [0.01, 0.01])
    shared = textbook(contention=Contention(lanes=2))
    assert [b.end_s for b in ddpsim.simulate(burst, shared, **PER_TENSOR).buckets] == pytest.approx([0.03, 0.03])
    hiding = textbook(contention=Contention(lanes=2, hidden=Curve(latency_s=0.001)))
    assert step_s(burst, hiding) == pytest.approx(0.028)


def test_buffers_are_broadcast_once_before_forward():
    buffered = replace(TWO, buffer_sizes_bytes=(MB,), accumulation_steps=3)
    pair = textbook(world_size=2)
    assert step_s(buffered, pair, broadcast_buffers=False) == pytest.approx(0.033 + 2 * 0.030)
    assert step_s(buffered, pair) == pytest.approx(0.033 + 2 * 0.030 + 0.002)


def test_unused_search_adds_a_walk_and_an_all_reduce():
    cluster = textbook(ddp_costs=DdpCosts(search_s=0.0005))
    assert step_s(TWO, cluster, find_unused_parameters=True) == pytest.approx(0.033 + 0.001 + 0.001, rel=1e-5)
    assert step_s(TWO, cluster, find_unused_parameters=True, static_graph=True) == pytest.approx(0.033)


def test_an_exchange_in_backward_blocks_and_queues_behind_a_bucket():
    gather = Exchange(kind="all_gather", phase="backward", at_s=0.011, size_bytes=MB)
    result = ddpsim.simulate(replace(TWO, exchanges=(gather,)), textbook(world_size=2), **PER_TENSOR)
    assert result.step_s == pytest.approx(0.033 + 0.004 + 0.002)
    assert [span.label for span in result.spans if span.kind == "exchange"] == ["all_gather"]


@pytest.mark.parametrize(("backend", "searches"), [("nccl", True), ("nccl", False), ("gloo", True)])
def test_exchanges_beside_unused_parameters_are_flagged_under_nccl(backend, searches):
    workload = replace(TWO, exchanges=(Exchange(kind="all_to_all", phase="backward", at_s=0.011, size_bytes=MB),))
    notes = ddpsim.simulate(workload, textbook(backend=backend), find_unused_parameters=searches).notes
    assert any("process group of their own" in note for note in notes) == (backend == "nccl" and searches)


def test_a_network_on_which_bytes_are_free_is_flagged():
    assert "bytes cost nothing" in ddpsim.simulate(TWO, textbook(1e-3, 0)).notes[0]
    assert not ddpsim.simulate(TWO, textbook()).notes


def test_what_ifs():
    assert step_s(TWO, textbook().scaled(bandwidth=2)) == pytest.approx(0.032)
    assert step_s(TWO, textbook().scaled(latency=3)) == pytest.approx(0.035)
    assert step_s(TWO.scaled(compute_speed=2), textbook()) == pytest.approx(0.018)
    assert step_s(TWO.scaled(accumulation_steps=2), textbook()) == pytest.approx(0.063)
    assert step_s(TWO, textbook(), compression="bf16") == pytest.approx(0.032)


def test_every_collective_waits_for_a_slow_rank():
    assert step_s(TWO, textbook(), slow_ranks={3: 1.5}) == pytest.approx(0.030 * 1.5 + 0.003)
    with pytest.raises(ddpsim.InputError, match="from 0 to 7"):
        step_s(TWO, textbook(), slow_ranks={8: 1.5})


def test_jitter_is_seeded_and_grows_with_the_world():
    workload = random_workload(20, spread=0.05)
    few, again, other, many = (
        ddpsim.simulate(workload, textbook(world_size=size), jitter=True, seed=seed)
        for size, seed in ((2, 1), (2, 1), (2, 2), (4096, 1))
    )
    assert few == again != other
    assert ddpsim.simulate(workload, textbook()).step_s < few.step_s < few.p95_step_s < many.step_s
    with pytest.raises(ddpsim.InputError, match="no measured spread"):
        ddpsim.simulate(TWO, textbook(), jitter=True)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"bucket_cap": 5}, "did you mean bucket_cap_mb"),
        ({"bucket_cap_mb": -1}, "bucket_cap_mb is -1"),
        ({"bucket_cap_mb": float("nan")}, "bucket_cap_mb is nan"),
        ({"bucket_cap_mb_list": 5}, "give a list"),
        ({"static_graph": "yes"}, "choose one of False, True"),
        ({"mixed_precision": object()}, "does not model"),
        ({"compression": "fp8"}, "'fp16', 'bf16'"),
    ],
)
def test_bad_keywords_are_refused(keywords, message):
    with pytest.raises(ddpsim.InputError, match=message):
        ddpsim.simulate(TWO, textbook(), **keywords)


def test_swapped_arguments_are_refused():
    with pytest.raises(ddpsim.InputError, match="order of the arguments"):
        ddpsim.simulate(textbook(), TWO)
