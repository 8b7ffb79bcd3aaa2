import itertools

import pytest
import torch
from torch.utils.data import DataLoader

from ddpsim import InputError
from ddpsim_torch.runtime.microbatches.sampler import MicrobatchSampler

DATA = range(23)


def stream(**options):
    return list(itertools.chain.from_iterable(MicrobatchSampler(DATA, 4, 3, stop_step=6, **options)))


def test_each_epoch_has_every_sample_once_in_an_order_of_its_own():
    epochs = [stream()[start : start + 23] for start in (0, 23, 46)]
    assert all(sorted(epoch) == list(DATA) for epoch in epochs)
    assert len({tuple(epoch) for epoch in [*epochs, DATA, stream(seed=1)[:23]]}) == 5


def test_without_shuffling_the_samples_come_in_order():
    assert stream(shuffle=False) == [position % 23 for position in range(72)]


def test_a_resumed_sampler_goes_on_where_the_first_one_was():
    assert stream(start_step=4) == stream()[4 * 12 :]


def test_a_microbatch_may_be_larger_than_the_dataset():
    assert sorted(MicrobatchSampler(range(3), 9, 1).samples(5, 0)) == [0, 0, 0, 1, 1, 1, 2, 2, 2]


def test_it_leaves_torchs_random_numbers_alone():
    before = torch.get_rng_state()
    stream()
    assert torch.equal(before, torch.get_rng_state())


def test_a_loader_has_a_length_only_with_a_last_step():
    assert len(DataLoader(DATA, batch_sampler=MicrobatchSampler(DATA, 4, 3, start_step=1, stop_step=6))) == 15
    with pytest.raises(TypeError, match="stop_step"):
        len(MicrobatchSampler(DATA, 4, 3))


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((23, 4, 3), {}, "has no length"),
        (([], 4, 3), {}, "no samples"),
        ((DATA, 0, 3), {}, "batch_size is 0"),
        ((DATA, 4, 2.5), {}, "total is 2.5"),
        ((DATA, 4, 3), {"start_step": 5, "stop_step": 4}, "stop_step is 4"),
    ],
)
def test_refusals(arguments, options, message):
    with pytest.raises(InputError, match=message):
        MicrobatchSampler(*arguments, **options)
