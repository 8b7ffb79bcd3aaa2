"""The deterministic norm, which needs no ranks to be held to its promise."""

import math
from fractions import Fraction
from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import ddpsim
from ddpsim_torch.runtime import norms
from ddpsim_torch.runtime.norms import exact_norm

CPU = torch.device("cpu")


def norm_of(*tensors):
    return exact_norm([(tensor, tensor.flatten()) for tensor in tensors], CPU, None).item()


@given(
    shapes=st.lists(st.sampled_from([(700,), (9, 64), (31, 24), (5, 3, 3, 3), (), (0, 4)]), min_size=1, max_size=4),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float64, torch.complex64]),
    random=st.randoms(use_true_random=False),
)
def test_the_bits_depend_on_no_cut_that_a_strategy_makes(shapes, dtype, random):
    generator = torch.Generator().manual_seed(random.randrange(99))
    tensors = [torch.randn(shape, generator=generator, dtype=dtype) * 10.0 ** random.randint(-9, 9) for shape in shapes]
    shares = []
    for tensor in tensors:
        step = random.choice([64, math.prod(tensor.shape[1:])])
        cuts = sorted({0, tensor.numel(), *(min(step * random.randrange(12), tensor.numel()) for _ in range(3))})
        shares += [(tensor, tensor.flatten()[start:stop]) for start, stop in pairwise(cuts)]
    random.shuffle(shares)
    assert exact_norm(shares, CPU, None).item() == norm_of(*tensors)
    expected = math.hypot(
        *(value for tensor in tensors for value in tensor.to(torch.complex128).abs().flatten().tolist())
    )
    assert norm_of(*tensors) == pytest.approx(expected, rel=1e-14 if dtype == torch.float64 else 1e-6)


def test_batches_and_a_gpus_lanes_change_nothing(monkeypatch):
    tensors = [torch.randn(100, 64), torch.randn(999)]
    expected = norm_of(*tensors)
    monkeypatch.setitem(norms._BATCH_ELEMENTS, "cpu", 256)
    monkeypatch.setitem(norms._LANES, "cpu", 64)
    assert norm_of(*tensors) == expected


def test_tiny_squares_are_not_lost_beside_a_large_one():
    values = torch.tensor([2.0**12] + [1.0] * 1001)
    assert norm_of(values) == math.sqrt(Fraction(2**24 + 1001))


@pytest.mark.parametrize(
    ("values", "expected"),
    [([0.0, -0.0], 0.0), ([1.0, -math.inf], math.inf), ([math.inf, math.nan], math.nan), ([-math.nan], math.nan)],
)
def test_zeros_infinities_and_nans(values, expected):
    assert norm_of(torch.tensor(values)) == pytest.approx(expected, nan_ok=True)


def test_a_plain_model_is_clipped_as_torch_does_and_bad_input_is_refused():
    model = nn.Linear(1, 1)
    model.weight.grad, model.bias.grad = torch.tensor([[3.0]]), torch.tensor([4.0])
    assert ddpsim.clip_grad_norm_(model, 1) == 5
    assert model.bias.grad.item() == pytest.approx(0.8)
    with pytest.raises(ddpsim.InputError, match="not parameters"):
        ddpsim.clip_grad_norm_(model.parameters(), 1.0)
    for max_norm in (-1, math.nan, None):
        with pytest.raises(ddpsim.InputError, match="max_norm is"):
            ddpsim.clip_grad_norm_(model, max_norm)
