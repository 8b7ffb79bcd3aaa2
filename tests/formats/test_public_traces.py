"""Traces published with Holistic Trace Analysis and TraceLens."""

import functools

import pytest

import ddpsim
from ddpsim import Cluster, InputError, Workload
from ddpsim.costs.traced import slower_than_benchmark, traced_cluster
from ddpsim.strategies.simulation import simulate_traced

A100, V100 = "ddp_resnet50_a100_ws2_rank0", "ddp_resnet50_v100_ws1_rank0"
RESNET50_BUCKETS = [4 * floats for floats in (2049000, 7875584, 6563840, 6637568, 2431040)]


@pytest.fixture(scope="module")
def load(shared_data):
    return functools.cache(lambda name, **options: Workload.load(shared_data / "traces" / f"{name}.json.gz", **options))


@pytest.mark.parametrize(("name", "step_s"), [(A100, 0.222), (V100, 0.0957)])
def test_resnet50_is_simulated_as_traced(load, name, step_s):
    workload = load(name)
    assert workload.traced.step_s == pytest.approx(step_s, rel=0.005)
    assert list(workload.traced.bucket_sizes_bytes) == RESNET50_BUCKETS
    on_eight_ranks = ddpsim.simulate(workload, Cluster.preset("a100-infiniband").resized(8))
    # A preset adds interference and a slowest rank.
    for timeline, tolerance in (simulate_traced(workload), 0.01), (on_eight_ranks, 0.06):
        assert [bucket.size_bytes for bucket in timeline.buckets] == RESNET50_BUCKETS
        assert timeline.step_s == pytest.approx(step_s, rel=tolerance)


def test_the_a100_run_is_host_bound(load):
    advice = " ".join(str(ddpsim.plan(load(A100), Cluster.preset("a100-infiniband").resized(2))).split())
    assert "host-bound" in advice
    assert "buckets will not help" in advice


@pytest.mark.parametrize("name", [A100, V100, "hybrid_ddp_alltoall_a100_ws8_rank3"])
def test_the_parts_add_up_to_the_step(load, name):
    traced = load(name).traced
    assert sum(vars(traced.breakdown).values()) == pytest.approx(traced.step_s)
    assert traced.breakdown.unexplained_s < 0.05 * traced.step_s


def test_the_a100_run_is_shorter_without_broadcasting_buffers(load):
    workload = load(A100)
    cluster = traced_cluster(workload)
    step_s = ddpsim.simulate(workload, cluster).step_s
    assert step_s == pytest.approx(0.222, rel=0.01)
    assert ddpsim.simulate(workload, cluster, broadcast_buffers=False).step_s < step_s - 0.022


def test_the_a100_runs_all_reduces_are_far_slower_than_a_benchmarks(load, shared_data):
    cluster = Cluster.load(shared_data / "nccl" / "azure_a100_ib" / "r0002.txt")
    assert "14 times as long" in slower_than_benchmark(load(A100), cluster)


def test_the_v100_run_can_be_named_and_planned_for_64_ranks(load):
    workload = load(V100, sizes_from="resnet50")
    assert (workload.detail, workload.gradients[-1].name) == ("names", "conv1.weight")
    cluster = Cluster.preset("a100-infiniband").resized(64)
    plan = ddpsim.plan(workload, cluster)
    assert workload.compute_s < plan.step_s <= ddpsim.simulate(workload, cluster).step_s


def test_all_to_alls_are_not_taken_for_buckets(load):
    workload = load("hybrid_ddp_alltoall_a100_ws8_rank3")
    timeline = simulate_traced(workload)
    assert [bucket.size_bytes for bucket in timeline.buckets] == [4 * 45310188, 4 * 267040, 4 * 4432073]
    assert {exchange.kind for exchange in workload.exchanges} == {"all_to_all"}
    assert timeline.step_s == pytest.approx(workload.traced.step_s, rel=0.03)
    # That match is a fit, and is shown as one.
    assert workload.traced.fitted_s == pytest.approx(0.12 * workload.traced.step_s, rel=0.1)
    assert "Fitted" in str(workload)
    assert "Fitted" not in str(load(A100))


def test_a_single_gpu_without_step_marks(load):
    workload = load("notddp_single_gpu_resnet18_mi300x")
    assert (len(workload.gradients), workload.size_bytes) == (62, 2 * 11_689_512)
    assert (workload.device, workload.gradients[0].dtype) == ("AMD Instinct MI300X", "bfloat16")
    assert simulate_traced(workload) is None
    assert "not steady" in workload.notes[0]


@pytest.mark.parametrize(
    ("name", "message"), [("notddp_inference_bert_h100", "inference trace"), ("sampled_ws128_rank0", "subsampled")]
)
def test_refusals(load, name, message):
    with pytest.raises(InputError, match=message):
        load(name)
