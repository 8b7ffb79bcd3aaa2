"""Every split of the microbatches, with all ranks' real accumulation and operation lists in one process."""

import itertools
import random
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ddpsim.costs.microbatch_split import split_microbatches
from ddpsim_torch.comm import communicator, limits
from ddpsim_torch.comm.pipelined import PipelinedAlgorithms
from ddpsim_torch.comm.shards import Place
from ddpsim_torch.comm.sums.reference import reference_reduction
from ddpsim_torch.comm.whole_collectives import WholeAlgorithms
from ddpsim_torch.runtime.microbatches.accumulation import Accumulation, BucketLayout, Segment
from ddpsim_torch.validation.samples import awkward_values, same_bytes
from operation_lists import run_pipelined, run_whole
from reduction_ranks import CPU, FLOAT_TYPES

ALL_SPLITS = [(total, size) for size in range(1, 17) for total in range(size, 65)]


def queueing_communicator(algorithms, place, lists):
    """A communicator whose lists are only kept, to be run together with the other ranks'."""
    executor = mock.Mock(
        algorithms=lambda place, **_: algorithms(place), submit=lambda operations, _: lists.append(operations)
    )
    group = mock.Mock(rank=lambda: place.rank, size=lambda: place.size)
    with mock.patch.multiple(
        communicator, resolved_group=lambda _: group, executor_for=lambda *_: executor, place_in=lambda *_: place
    ):
        return communicator.Communicator(None, CPU)


@settings(max_examples=150)
@given(
    split=st.sampled_from(ALL_SPLITS),
    dtype=st.sampled_from(FLOAT_TYPES),
    transport=st.sampled_from([(PipelinedAlgorithms, run_pipelined), (WholeAlgorithms, run_whole)]),
    buckets_are_known=st.booleans(),
    seed=st.integers(0, 2**16),
)
def test_every_split_gives_the_reference_mean(split, dtype, transport, buckets_are_known, seed):
    (total, size), (algorithms, run), rng = split, transport, random.Random(seed)
    split = split_microbatches(total, size)
    leaves = [awkward_values(index, dtype)[:90] if rng.random() < 0.9 else None for index in range(total)]
    filled = [torch.zeros(90, dtype=dtype) if leaf is None else leaf for leaf in leaves]
    sizes = torch.tensor([0, *sorted(rng.choices(range(90), k=size - 1)), 90]).diff().tolist()
    mean, lists = torch.empty(90, dtype=dtype), [[] for _ in range(size)]
    for rank in range(size):
        place = Place(rank=rank, size=size, node_size=2 if size % 2 == 0 < size - 2 else 1)
        parameter = torch.zeros(90, dtype=dtype)
        layout = BucketLayout(
            communicator=queueing_communicator(algorithms, place, lists[rank]),
            segments=[Segment(parameter, 0, 90, 0)],
            sizes=sizes,
        )
        sums = Accumulation([parameter], split, rank, [layout] if buckets_are_known else None)
        *earlier, last = split.indices(rank)
        for index in earlier:
            parameter.grad = leaves[index]
            sums.take_gradients()
        sums.reduce_scatter(layout, filled[last].clone(), out=mean.split(sizes)[rank])
    with mock.patch.multiple(limits, MESSAGE_BYTES=64, WHOLE_CHUNK_BYTES=1024):
        run([itertools.chain.from_iterable(own) for own in lists], seed)
    assert same_bytes(mean, reference_reduction(filled, mean=True))


def test_ranks_get_consecutive_runs_and_none_gets_more_than_it_must():
    for total, size in ALL_SPLITS:
        split = split_microbatches(total, size)
        runs = [sorted(split.indices(rank)) for rank in range(size)]
        assert list(itertools.chain.from_iterable(runs)) == list(range(total))
        assert 1 <= min(map(len, runs)) <= max(map(len, runs)) == split.most == -(-total // size)


@pytest.mark.parametrize(("total", "size"), [(8, 2), (12, 3), (96, 6), (5, 5), (7, 1), (2**24, 512)])
def test_a_power_of_two_on_each_rank_keeps_its_indices_and_needs_no_extra_traffic(total, size):
    split, share = split_microbatches(total, size), total // size
    assert split.pieces == tuple((range(rank * share, (rank + 1) * share),) for rank in range(size))
    assert (split.rounds, split.advice()) == ((), None)


def subtrees_in(run, leaves):
    """Counted from the root down, by the tree's definition."""
    if run.stop <= leaves.start or leaves.stop <= run.start:
        return 0
    if run.start <= leaves.start and leaves.stop <= run.stop:
        return 1
    half = 2 ** ((len(leaves) - 1).bit_length() - 1)
    return subtrees_in(run, leaves[:half]) + subtrees_in(run, leaves[half:])


def test_no_other_split_with_as_little_work_has_fewer_rounds():
    for total, size in ((total, size) for total, size in ALL_SPLITS if size <= 5):
        split = split_microbatches(total, size)
        fewest = total
        for lengths in itertools.product(range(max(split.most - size + 1, 1), split.most + 1), repeat=size):
            if sum(lengths) == total:
                runs = itertools.starmap(range, itertools.pairwise(itertools.accumulate(lengths, initial=0)))
                fewest = min(fewest, max(subtrees_in(run, range(total)) for run in runs))
        assert len(split.rounds) == fewest - 1, (total, size)


def test_the_small_piece_goes_first_so_that_its_round_has_the_most_time():
    split = split_microbatches(12, 4)
    assert [list(split.indices(rank)) for rank in range(4)] == [[2, 0, 1], [3, 4, 5], [8, 6, 7], [9, 10, 11]]
    assert [(round_.senders, round_.after) for round_ in split.rounds] == [((0, 1, 2, 3), 1)]


def test_the_advice_gives_the_costs_and_the_nearest_cheap_totals():
    advice = split_microbatches(10, 3).advice()
    assert "runs 4, which leaves 17% of the compute idle" in advice
    assert "bytes" not in advice
    assert "total of 6 or 12" in advice


def test_a_large_cluster_is_split_too():
    split = split_microbatches(100_003, 4093)
    assert sum(len(piece) for pieces in split.pieces for piece in pieces) == 100_003
    assert len(split.rounds) < 2 * split.most.bit_length()
