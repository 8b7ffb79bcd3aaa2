from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ddpsim
from ddpsim.data.clocks import HostTimes
from ddpsim.data.overheads import DdpCosts
from ddpsim.strategies import parse_settings, strategy_for
from generated import blocks_workload, full_clusters, textbook, textbook_clusters, with_two_clocks, workloads

PER_TENSOR = {"bucket_cap_mb": 1e-6}
LAUNCHING = textbook(1e-4, 0, backend="nccl", ddp_costs=DdpCosts(launch_s=5e-4))


def hosted(forward_s, backward_s, **fields):
    """The device takes 4 ms for forward and 8 ms for backward."""
    return blocks_workload(host=HostTimes(forward_s=forward_s, backward_s=backward_s, **fields))


def test_a_host_bound_step_is_the_hosts_time_with_every_launch_and_the_last_all_reduce():
    workload = hosted(0.010, 0.020)
    assert workload.compute_s == pytest.approx(0.030)
    assert ddpsim.simulate(workload, LAUNCHING, **PER_TENSOR).step_s == pytest.approx(0.030 + 4 * 5e-4 + 1e-4)
    assert ddpsim.plan(workload, LAUNCHING).limit.startswith("The step is host-bound")


def test_a_host_that_runs_ahead_hides_its_launches():
    step = ddpsim.simulate(hosted(0.001, 0.002), LAUNCHING, **PER_TENSOR)
    assert step.step_s == pytest.approx(0.012 + 1e-4)
    assert step.host_spans[-1].end_s == pytest.approx(0.003 + 4 * 5e-4)


def test_on_a_cpu_launches_hold_up_compute():
    step = ddpsim.simulate(blocks_workload(device="cpu"), LAUNCHING, **PER_TENSOR)
    assert (step.step_s, step.host_spans) == (pytest.approx(0.012 + 4 * 5e-4 + 1e-4), ())


@pytest.mark.parametrize(("waits_after", "expected_s"), [((), 0.012), (("optimizer",), 0.018), (("forward",), 0.012)])
def test_a_slow_forward_is_hidden_only_by_a_host_that_crosses_steps(waits_after, expected_s):
    workload = hosted(0.010, 0.001, waits_after=waits_after)
    assert workload.compute_s == pytest.approx(expected_s)
    assert ddpsim.simulate(workload, textbook(0, 0)).step_s == pytest.approx(expected_s)


def test_packing_buffers_costs_a_host_bound_step_until_the_broadcast_is_off():
    workload = replace(hosted(0.010, 0.020), buffer_sizes_bytes=(64,), ddp_costs=DdpCosts(buffers_s=0.007))
    on, off = (ddpsim.simulate(workload, textbook(0, 0), broadcast_buffers=b).step_s for b in (True, False))
    assert (on, off) == pytest.approx((0.037, 0.030))
    assert "set broadcast_buffers=False" in ddpsim.plan(workload, textbook(0, 1e-15)).verdict


def test_under_the_sharded_step_the_host_gets_no_further_than_the_update_and_each_gather():
    workload = hosted(0.001, 0.002)
    workload = replace(workload, gradients=[replace(each, needed_s=0.0) for each in workload.gradients])
    step = ddpsim.simulate(workload, LAUNCHING, strategy="sharded", **PER_TENSOR)
    forward, meeting = next(span for span in step.host_spans if span.kind == "forward"), step.host_spans[-1]
    assert forward.start_s == pytest.approx(max(gather.end_s for gather in step.gathers))
    assert meeting.start_s >= max(bucket.end_s for bucket in step.buckets)
    assert meeting.end_s == pytest.approx(step.step_s)


@given(with_two_clocks(workloads()), st.integers(1, 3))
def test_compute_s_is_the_step_on_a_free_network_and_scales_on_both_clocks(workload, microbatches):
    workload = workload.scaled(accumulation_steps=microbatches)
    assert ddpsim.simulate(workload, textbook(0, 0), **PER_TENSOR).step_s == pytest.approx(workload.compute_s, abs=1e-9)
    assert workload.scaled(compute_speed=4).compute_s == pytest.approx(workload.compute_s / 4)


@settings(max_examples=200)
@given(
    with_two_clocks(workloads(dtypes=("float32", "float16"), rich=True)),
    full_clusters(),
    st.sampled_from(["ddp", "sharded"]),
    st.floats(0.001, 20),
)
def test_the_engines_agree_and_stay_above_the_bound(workload, cluster, name, cap_mb):
    strategy = strategy_for(workload, cluster, parse_settings(name, {"bucket_cap_mb": cap_mb}))
    step_s = strategy.execute(strategy.layout).step_s
    assert strategy.step_s(strategy.layout) == pytest.approx(step_s, rel=1e-9, abs=1e-15)
    assert strategy.lower_bound_s() <= step_s * (1 + 1e-9) + 1e-15


@settings(max_examples=25)
@given(with_two_clocks(workloads(max_count=5)), textbook_clusters())
def test_a_cost_law_gets_the_exact_optimum_with_host_times_too(workload, cluster):
    strategy = strategy_for(workload, cluster, parse_settings("ddp", {}))
    count = len(workload.gradients)
    cuts = ([0, *(k for k in range(1, count) if bits >> k & 1), count] for bits in range(0, 2**count, 2))
    best_s = min(strategy.step_s(strategy.order.layout(strategy.order.caps(each))) for each in cuts)
    assert ddpsim.plan(workload, cluster).step_s == pytest.approx(best_s, abs=1e-12)
