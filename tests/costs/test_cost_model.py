from dataclasses import replace

import pytest

import ddpsim
from ddpsim import Cluster, InputError, Workload
from ddpsim.costs.cost_model import CostModel, Group
from ddpsim.data.cluster import with_assumed_overheads
from ddpsim.data.curve import Curve
from ddpsim.data.model import GpuSpec
from ddpsim.data.overheads import Contention, DdpCosts, Reduction
from ddpsim.data.workload import Gradient

MIB = 2**20
LINE = Curve(latency_s=5e-5, seconds_per_byte=1e-10)
TEXTBOOK = Cluster(world_size=8, all_reduce=LINE)
GRADIENTS = tuple(Gradient(name=f"w{i}", size_bytes=16 * MIB, dtype="float32", ready_s=0.002 * i) for i in range(1, 11))
WORKLOAD = Workload(forward_s=0.01, backward_s=0.02, gradients=GRADIENTS)
pytestmark = pytest.mark.filterwarnings("ignore::ddpsim.DdpsimWarning")


def benchmarked(bytes_per_s, world_size=2, ranks_per_node=None):
    curve = Curve(latency_s=1e-5, seconds_per_byte=1 / bytes_per_s)
    cluster = Cluster(world_size=world_size, ranks_per_node=ranks_per_node, all_reduce=curve, backend="nccl")
    return with_assumed_overheads(cluster)


def nodes(count):
    links = {"intra_node_bytes_per_s": 200e9, "inter_node_bytes_per_s": 25e9}
    return Cluster.from_links(nodes=count, gpus_per_node=8, algorithm="ring", **links)


def test_a_cost_law_alone_is_taken_literally():
    cost_model = CostModel(replace(WORKLOAD, device="H100"), TEXTBOOK.resized(64))
    assert (cost_model.ddp, cost_model.slowest_rank) == (DdpCosts(), 1)
    for kind in ("reduce_scatter", "all_gather"):
        assert TEXTBOOK.collective_s(kind, MIB) == pytest.approx(TEXTBOOK.all_reduce_s(MIB) / 2)
        assert (cost_model.collective(kind).contention, cost_model.collective(kind).assumed) == (Contention(), True)
    timeline = ddpsim.simulate(WORKLOAD, TEXTBOOK)
    assert timeline.step_range_s == (timeline.step_s, timeline.step_s)


def test_an_unknown_collective_is_refused():
    with pytest.raises(InputError, match="kind is 'broadcast'"):
        TEXTBOOK.collective_s("broadcast", MIB)


def test_a_measured_collective_wins_and_follows_what_ifs_and_files(tmp_path):
    cluster = replace(TEXTBOOK, all_gather=Curve(seconds_per_byte=8e-11))
    assert cluster.collective_s("all_gather", 1e9) == pytest.approx(0.08)
    assert not CostModel(WORKLOAD, cluster).collective("all_gather").assumed
    assert cluster.scaled(bandwidth=2).collective_s("all_gather", 1e9) == pytest.approx(0.04)
    assert cluster.resized(16).collective_s("all_gather", 1e9) == pytest.approx(0.08 * 15 / 14, rel=0.01)
    cluster.save(tmp_path / "cluster.json")
    assert Cluster.load(tmp_path / "cluster.json") == cluster


def test_gloos_reduce_scatter_is_a_whole_all_reduce_and_ddpsims_is_half_of_its_own():
    own = Reduction(all_reduce=Curve(seconds_per_byte=2e-10))
    cost_model = CostModel(WORKLOAD, replace(TEXTBOOK, backend="gloo", deterministic=own))
    assert cost_model.collective("reduce_scatter").times == LINE
    assert cost_model.collective("reduce_scatter", own=True).times.slope == 1e-10


@pytest.mark.parametrize(
    "logs",
    [
        ["h100_multi_collective/r0008.txt"],
        ["h100_multi_collective/r0080.txt"],
        [f"a100_nvlink_8r_{kind}.txt" for kind in ("allreduce", "allgather", "reducescatter")],
    ],
)
@pytest.mark.parametrize("kind", ["reduce_scatter", "all_gather"])
def test_derived_collectives_are_near_the_published_ones(shared_data, logs, kind):
    measured = Cluster.load(*(shared_data / "nccl" / name for name in logs))
    derived = replace(measured, **{kind: None})
    errors = [derived.collective_s(kind, size) / s - 1 for size, s in measured.times_of(kind).points if size >= MIB]
    assert sum(map(abs, errors)) / len(errors) < 0.12


def test_groups_inside_a_node_use_its_links_and_groups_across_nodes_share_the_network():
    cost_model = CostModel(WORKLOAD, nodes(4))
    assert cost_model.collective("all_reduce", group=Group(8)).times.slope == pytest.approx(2 * 7 / 8 / 200e9)
    assert cost_model.collective("all_reduce", group=Group(4, stride=8)).times.slope == pytest.approx(
        8 * 2 * 3 / 4 / 25e9
    )
    assert not cost_model.collective("all_gather", group=Group(1)).times


def test_the_slowest_rank_lags_more_among_more_ranks():
    for cluster in nodes(2), replace(TEXTBOOK, rank_skew=0.05):
        lags = [CostModel(WORKLOAD, cluster.resized(world_size)).slowest_rank for world_size in (1, 2, 16, 1024)]
        assert 1 == lags[0] < lags[1] < lags[2] < lags[3] < 1.15


def test_interference_follows_the_link():
    def slowed(cluster):
        idle_s, busy_s, _, _ = CostModel(WORKLOAD, cluster).collective("all_reduce").durations([2**30])
        return busy_s[0] / idle_s[0] - 1

    pcie, nvlink, ethernet = benchmarked(20e9), benchmarked(300e9), benchmarked(1e9, ranks_per_node=1)
    assert slowed(pcie) > 0.3 > 0.05 > slowed(ethernet) > 0
    assert nvlink.contention.compute_lost_share > 3 * pcie.contention.compute_lost_share
    assert pcie.scaled(bandwidth=15).contention.compute_lost_share == pytest.approx(
        nvlink.contention.compute_lost_share
    )


def test_assumed_costs_follow_the_gpu_but_figures_that_were_set_stay():
    def copy_slope(cluster, **fields):
        return CostModel(replace(WORKLOAD, **fields), cluster).ddp.copy_in.slope

    cluster = benchmarked(20e9)
    assert copy_slope(cluster, device="V100") / copy_slope(cluster, device="H100") == pytest.approx(3.35 / 0.9)
    assert copy_slope(cluster, gpu=GpuSpec(memory_bytes_per_s=0.9e12)) == copy_slope(replace(cluster, device="V100"))
    assert copy_slope(replace(cluster, ddp_costs=DdpCosts(copy_in=LINE)).resized(4), device="H100") == LINE.slope


def test_the_range_widens_with_each_thing_that_was_not_measured():
    def width(workload, cluster):
        timeline = ddpsim.simulate(workload, cluster)
        low_s, high_s = timeline.step_range_s
        assert 0 < low_s < timeline.step_s < high_s
        return (high_s - low_s) / timeline.step_s

    logged = benchmarked(5e9, world_size=16, ranks_per_node=4)
    calibrated, estimated = replace(logged, assumed=()), replace(WORKLOAD, uncertainty=0.3)
    assert width(WORKLOAD, calibrated) < width(WORKLOAD, logged) < width(WORKLOAD, logged.resized(256))
    assert width(WORKLOAD, logged) < width(estimated, logged)
