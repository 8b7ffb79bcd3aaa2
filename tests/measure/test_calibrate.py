import pytest
import torch
import torch.distributed as dist

import ddpsim
from ddpsim_torch.launch.launcher import run_on_ranks
from ddpsim_torch.measure.calibration.calibrator import _own_collectives
from stream_order import checked_streams

MIB = 2**20


def check_complete(cluster):
    sizes = [size for size, _ in cluster.all_reduce.points]
    assert sizes[0] <= 1024
    assert all(cluster.all_reduce_s(size) == seconds > 0 for size, seconds in cluster.all_reduce.points)
    assert cluster.ddp_costs.copy_in.at(8 * MIB) > cluster.ddp_costs.copy_in.at(1024) > 0
    assert cluster.ddp_costs.copy_back.at(8 * MIB) > 0
    assert cluster.contention.compute_lost.points
    assert cluster.deterministic.all_reduce.at(MIB) > 0
    assert cluster.assumed == ()
    for kind in ("reduce_scatter", "all_gather"):
        assert cluster.deterministic.times_of(kind).at(MIB) > 0
        assert cluster.deterministic.contention_of(kind).compute_lost.points
    assert cluster.all_gather.at(MIB) > 0
    assert min(cluster.ddp_costs.launch_s, cluster.ddp_costs.fine_s, cluster.ddp_costs.step_s) > 0


@pytest.mark.slow
def test_all_ranks_of_a_subgroup_get_the_same_cluster_and_keep_their_rng():
    def on_rank():
        group, state = dist.new_group([1, 2]), torch.get_rng_state()
        cluster = ddpsim.calibrate(group=group, budget_s=0) if dist.get_rank() else None
        return cluster, torch.equal(state, torch.get_rng_state())

    _, (first, rng_kept), (second, _) = run_on_ranks(on_rank, nproc=3, device="cpu")
    assert first == second
    assert rng_kept
    assert (first.world_size, first.backend, first.contention.lanes) == (2, "gloo", 2)
    assert first.collective_s("reduce_scatter", MIB) == first.deterministic.reduce_scatter.at(MIB)
    assert first.ddp_costs.copy_launch_s == 0
    check_complete(first)


@pytest.mark.namespaces
@pytest.mark.slow
def test_a_slow_link_is_seen_whatever_the_default_dtype_and_shortens_the_sweep():
    def on_rank():
        torch.set_default_dtype(torch.bfloat16)
        return ddpsim.calibrate(budget_s=0)

    cluster = run_on_ranks(on_rank, nproc=2, link="100mbit")[0]
    largest_bytes, seconds = cluster.all_reduce.points[-1]
    assert largest_bytes <= 4 * MIB
    assert seconds > (largest_bytes - 2**17) * 8 / 100e6  # the link cannot beat its rate, bursts aside
    for kind in ("reduce_scatter", "all_gather"):  # each sends half as much
        size_bytes, seconds = cluster.deterministic.times_of(kind).points[-1]
        assert seconds > (size_bytes / 2 - 2**17) * 8 / 100e6


@pytest.mark.cuda_model
def test_on_the_cuda_path_no_rank_sends_to_each_other_one():
    def on_rank():
        with checked_streams() as checker:
            for start, _ in _own_collectives(None, torch.device("cpu")).values():  # learns the hosts
                start(torch.zeros(2**16)).wait()
        return [call.name for call in checker.calls if call.peer is not None], len(checker.calls), checker.races

    for to_peers, call_count, races in run_on_ranks(on_rank, nproc=4, device="cpu"):
        assert (to_peers, races) == ([], [])
        assert call_count > 3


def test_calibrate_without_ranks_says_how_to_get_some():
    with pytest.raises(ddpsim.InputError, match="nproc"):
        ddpsim.calibrate()


@pytest.mark.gpu(count=2)
def test_calibrate_over_nccl():
    first, second = run_on_ranks(ddpsim.calibrate, nproc=2, device="cuda")
    assert first == second
    assert (first.backend, first.contention.lanes) == ("nccl", 1)
    assert first.reduce_scatter.at(MIB) > 0
    assert first.ddp_costs.copy_launch_s > 0
    check_complete(first)
