import random
from itertools import chain
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ddpsim.costs.own_collectives import gloo_receive_bytes
from ddpsim_torch.comm import limits
from ddpsim_torch.comm.operations import Finish, Start, Sum
from ddpsim_torch.comm.pipelined import PipelinedAlgorithms
from ddpsim_torch.comm.shards import Place, even_sizes
from ddpsim_torch.comm.sums.reference import reference_reduction
from ddpsim_torch.comm.whole_collectives import WholeAlgorithms
from ddpsim_torch.validation.samples import awkward_values, repeated, same_bytes
from operation_lists import run_pipelined, run_whole
from reduction_ranks import FLOAT_TYPES


@pytest.mark.parametrize(
    ("algorithms", "run"),
    [(PipelinedAlgorithms, run_pipelined), pytest.param(WholeAlgorithms, run_whole, marks=pytest.mark.cuda_model)],
    ids=["gloo", "nccl"],
)
@given(
    nodes=st.integers(2, 5),
    node_size=st.sampled_from([1, 2, 4]),
    buckets=st.lists(
        st.tuples(
            st.integers(1, 700), st.sampled_from(FLOAT_TYPES), st.sampled_from(["one_shot", "two_shot", "shards"])
        ),
        min_size=1,
        max_size=3,
    ),
    seed=st.integers(0, 2**16),
)
def test_collectives_back_to_back_never_deadlock_and_equal_the_reference(
    algorithms, run, nodes, node_size, buckets, seed
):
    size, rng = nodes * node_size, random.Random(seed)
    buckets = [(length // size + 1 if how == "one_shot" else length, dtype, how) for length, dtype, how in buckets]
    flats = [[repeated(awkward_values(rank, dtype), n).clone() for n, dtype, _ in buckets] for rank in range(size)]
    expected = [reference_reduction(contributions, mean=True) for contributions in zip(*flats, strict=True)]
    cuts = [torch.tensor([0, *sorted(rng.choices(range(0, n, 7), k=size - 1)), n]) for n, *_ in buckets]
    shard_sizes = [each.diff().tolist() if seed % 2 else even_sizes(int(each[-1]), size) for each in cuts]

    def operations(rank):
        lists = algorithms(Place(rank=rank, size=size, node_size=node_size))
        for flat, (_, _, how), sizes in zip(flats[rank], buckets, shard_sizes, strict=True):
            if how == "shards":
                reducing = list(lists.reduce_scatter(flat, sizes, flat.split(sizes)[rank], size, None))
                # The caller waits for the one before it issues the other.
                yield [*reducing, *(Finish(each.exchange) for each in reducing if isinstance(each, Start))]
                yield lists.all_gather(flat, sizes)
            else:
                yield lists.one_shot(flat, size) if how == "one_shot" else lists.two_shot(flat, size, None)

    with mock.patch.multiple(limits, MESSAGE_BYTES=32, WHOLE_CHUNK_BYTES=512):
        run([chain.from_iterable(operations(rank)) for rank in range(size)], seed)
    for own in flats:
        assert all(map(same_bytes, own, expected))


def sends_of(flat, place):
    operations = PipelinedAlgorithms(place).two_shot(flat, 1, None)
    return [message for start in operations if isinstance(start, Start) for message in start.exchange.sends]


def test_peers_are_visited_in_rotated_order():
    assert [peer for peer, _ in sends_of(torch.zeros(50), Place(rank=3, size=5))][:4] == [4, 0, 1, 2]


@pytest.mark.parametrize(("node_size", "share"), [(1, 1.75), (8, 0.21875)])
def test_reducing_within_nodes_first_spares_the_network(node_size, share):
    flat = torch.zeros(64 * 64)
    sends = sends_of(flat, Place(rank=0, size=64, node_size=node_size))
    assert sum(tensor.nbytes for peer, tensor in sends if peer >= 8) == share * flat.nbytes


@pytest.mark.parametrize("size_bytes", [2**12, 2**20, 2**27])
@pytest.mark.parametrize("place", [Place(rank=0, size=2), Place(rank=1, size=5), Place(rank=0, size=64, node_size=2)])
def test_scratch_under_gloo_is_bounded_and_reused(size_bytes, place):
    flat, lists = torch.empty(size_bytes // 2, dtype=torch.bfloat16), PipelinedAlgorithms(place)

    def storages():
        sums = [each for each in lists.two_shot(flat, 1, None) if isinstance(each, Sum)]
        return {term.untyped_storage().data_ptr(): term.untyped_storage() for each in sums for term in each.terms}

    first, _, third = storages(), storages(), storages()
    assert third.keys() == first.keys()
    scratch_bytes = sum(storage.nbytes() for storage in first.values()) - size_bytes
    assert scratch_bytes <= min(2.5 * size_bytes, 16 * limits.PIPELINED_CHUNK_BYTES)


@pytest.mark.parametrize("algorithms", [PipelinedAlgorithms, WholeAlgorithms])
def test_auto_picks_by_size_and_world_size(algorithms):
    small, large = torch.empty(2**12), torch.empty(2**20)
    assert algorithms(Place(rank=0, size=4)).prefers_one_shot(small)
    assert not algorithms(Place(rank=0, size=4)).prefers_one_shot(large)
    assert not algorithms(Place(rank=0, size=128)).prefers_one_shot(small)


@pytest.mark.parametrize(("length", "sizes"), [(10, [3, 3, 4]), (2, [0, 0, 2]), (1000, [328, 328, 344])])
def test_the_default_shards_are_equal_but_for_the_last(length, sizes):
    assert even_sizes(length, 3) == sizes


@pytest.mark.parametrize("ranks", [2, 3, 4, 16])
@pytest.mark.parametrize("size_mib", [0.25, 7, 36, 500])
def test_the_memory_model_knows_how_much_gloo_scratch_is_kept(ranks, size_mib):
    flat = torch.empty(int(size_mib * 2**18), device="meta")
    algorithms, sizes = PipelinedAlgorithms(Place(rank=0, size=ranks)), even_sizes(len(flat), ranks)
    kept = {
        term.untyped_storage()
        for _ in range(3)
        for operation in algorithms.reduce_scatter(flat, sizes, flat[: sizes[0]], ranks, None)
        if isinstance(operation, Sum)
        for term in operation.terms[1:]
    }
    assert gloo_receive_bytes(flat.nbytes, ranks) == pytest.approx(sum(each.nbytes() for each in kept), rel=0.3)
