"""Each call against the same computation on one process: values, gradients and gradients of gradients."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist

from ddpsim import collectives as c
from ddpsim_torch.comm.sums.reference import reference_reduction
from differentiable_ranks import Checks, drawn, same_bytes


class Case(NamedTuple):
    """`on_rank(x, ranks, group)` against `alone(xs)`, which lists each member's result, or None for a token."""

    on_rank: Callable
    alone: Callable
    shape: Callable = lambda member: (7, 5)


def only_last(value, xs):
    return [None] * (len(xs) - 1) + [value]


def uneven(count, shift=0):
    """Lengths that add up to 7, one of them zero."""
    sizes = [0, *[1] * (count - 2), 9 - count]
    return sizes[shift:] + sizes[:shift]


def transposed(pieces, dim):
    return [torch.cat(column, dim) for column in zip(*pieces, strict=True)]


def chain(x, ranks, group):
    """Each member adds its tensor to what the one before sent, and sends that on."""
    member = ranks.index(dist.get_rank())
    if member:
        # autograd.grad visits only what leads to x, so the call needs x as its template or in `after`.
        template, after = (x, None) if member % 2 else (None, x)
        x = x + c.recv(template, ranks[member - 1], group=group, after=after).sin()
    return x if member == len(ranks) - 1 else c.send(x, ranks[member + 1], group=group)


# The root is the last member, so that its global rank and its rank in a subgroup differ.
CASES = {
    "all_reduce": Case(lambda x, r, g: c.all_reduce(x, group=g), lambda xs: [sum(xs)] * len(xs)),
    "all_reduce two_shot": Case(
        lambda x, r, g: c.all_reduce(x, group=g, algorithm="two_shot"), lambda xs: [sum(xs)] * len(xs)
    ),
    "reduce": Case(lambda x, r, g: c.reduce(x, r[-1], group=g), lambda xs: only_last(sum(xs), xs)),
    "broadcast": Case(lambda x, r, g: c.broadcast(x, r[-1], group=g), lambda xs: [xs[-1]] * len(xs)),
    "all_gather": Case(lambda x, r, g: c.all_gather(x, group=g), lambda xs: [torch.cat(xs)] * len(xs)),
    "all_gather uneven": Case(
        lambda x, r, g: c.all_gather(x, dim=-1, group=g),
        lambda xs: [torch.cat(xs, -1)] * len(xs),
        lambda member: (4, 3 - member),
    ),
    "all_gather scalars": Case(
        lambda x, r, g: c.all_gather(x, group=g), lambda xs: [torch.stack(xs)] * len(xs), lambda member: ()
    ),
    "gather": Case(
        lambda x, r, g: c.gather(x, r[-1], dim=1, group=g),
        lambda xs: only_last(torch.cat(xs, 1), xs),
        lambda member: (2, 1 + member),
    ),
    "scatter": Case(lambda x, r, g: c.scatter(x, r[-1], dim=1, group=g), lambda xs: xs[-1].tensor_split(len(xs), 1)),
    "scatter sizes": Case(
        lambda x, r, g: c.scatter(x, r[-1], sizes=uneven(len(r)), group=g), lambda xs: xs[-1].split(uneven(len(xs)))
    ),
    "reduce_scatter": Case(
        lambda x, r, g: c.reduce_scatter(x, dim=1, group=g), lambda xs: sum(xs).tensor_split(len(xs), 1)
    ),
    "all_to_all": Case(
        lambda x, r, g: c.all_to_all(x, group=g), lambda xs: transposed([x.tensor_split(len(xs)) for x in xs], 0)
    ),
    "all_to_all own sizes": Case(
        lambda x, r, g: c.all_to_all(x, sizes=uneven(len(r), r.index(dist.get_rank())), group=g),
        lambda xs: transposed([x.split(uneven(len(xs), member)) for member, x in enumerate(xs)], 0),
    ),
    "all_to_all two dims": Case(
        lambda x, r, g: c.all_to_all(x, dim=1, cat_dim=0, group=g),
        lambda xs: transposed([x.tensor_split(len(xs), 1) for x in xs], 0),
        lambda member: (2 + member, 5),
    ),
    "send recv": Case(chain, lambda xs: only_last(functools.reduce(lambda a, x: x + a.sin(), xs), xs)),
    "several calls": Case(
        lambda x, r, g: c.all_gather(c.broadcast(c.all_reduce(x, group=g).cos(), r[-1], group=g), group=g),
        lambda xs: [torch.cat([sum(xs).cos()] * len(xs))] * len(xs),
    ),
}

LOSSES = {
    "dense": lambda y, member: (y.sin() * drawn(100 + member, *y.shape)).sum(),
    "expanded": lambda y, member: y.sum() * (member + 2),
    "strided": lambda y, member: (y.t() * drawn(100 + member, *y.t().shape)).contiguous().square().sum(),
    "linear on one rank": lambda y, member: (y.cos() if member else y).sum(),
}


def compare(case, loss, ranks, group, *, twice=False, frozen=()):
    me, members = ranks.index(dist.get_rank()), range(len(ranks))
    xs = [drawn(m, *reversed(case.shape(m))).t().requires_grad_(m not in frozen) for m in members]
    ys = case.alone(xs)
    total = sum(loss(y, m) for m, y in enumerate(ys) if y is not None) + 0 * sum(x.square().sum() for x in xs)

    x = xs[me].detach().clone().requires_grad_(me not in frozen)
    y = case.on_rank(x, ranks, group)
    own = y if ys[me] is None else loss(y, me)
    if twice:
        total = sum(g.sin().sum() for g in torch.autograd.grad(total, xs, create_graph=True))
        own = torch.autograd.grad(own, x, create_graph=True)[0].sin().sum()
    own.backward()
    total.backward()

    torch.testing.assert_close(y, y.new_zeros(()) if ys[me] is None else ys[me])
    torch.testing.assert_close(x.grad, xs[me].grad, rtol=1e-12, atol=1e-12)
    assert same_bytes(x, xs[me])
    assert not x.numel() or y.untyped_storage().data_ptr() != x.untyped_storage().data_ptr()


def check_case(case, ranks, group):
    for loss in LOSSES.values():
        compare(case, loss, ranks, group)
        compare(case, loss, ranks, group, twice=True)
    compare(case, LOSSES["dense"], ranks, group, frozen=[0])


def check_sums_follow_the_tree(ranks, group):
    me, count, is_root = ranks.index(dist.get_rank()), len(ranks), dist.get_rank() == ranks[-1]
    for dtype in (torch.float32, torch.bfloat16):
        xs = [drawn(member, count, 500, dtype=dtype) for member in range(count)]
        total, leaf = reference_reduction(xs), xs[me].clone().requires_grad_()

        def backward(y, gradient=xs[me], leaf=leaf):
            return torch.autograd.grad(y, leaf, gradient)[0]

        results = [
            (c.all_reduce(xs[me], group=group), total),
            (c.reduce_scatter(xs[me], group=group)[0], total[me]),
            (backward(c.all_reduce(leaf, group=group)), total),
            (backward(c.all_gather(leaf[:1], group=group))[0], total[me]),
        ]
        rooted = [c.reduce(xs[me], ranks[-1], group=group), backward(c.broadcast(leaf, ranks[-1], group=group))]
        assert all(same_bytes(*pair) for pair in results)
        assert not is_root or all(same_bytes(result, total) for result in rooted)


CHECKS = {name: functools.partial(check_case, case) for name, case in CASES.items()}
CHECKS["sums follow the tree"] = check_sums_follow_the_tree
SUBGROUP = [1, 2, 3]


@functools.cache
def failures(nproc, device):
    groups = {}

    def on_world(check):
        check(list(range(nproc)), None)

    def on_subgroup(check):
        if not groups:
            groups["without rank 0"] = dist.new_group(SUBGROUP)
        if dist.get_rank() in SUBGROUP:
            check(SUBGROUP, groups["without rank 0"])

    places = {"world": on_world, "subgroup": on_subgroup} if nproc == 4 else {"world": on_world}
    checks = {(p, name): functools.partial(on, check) for p, on in places.items() for name, check in CHECKS.items()}
    return Checks(checks).run(nproc, device)


@pytest.mark.parametrize("name", CHECKS)
@pytest.mark.parametrize(
    ("nproc", "place", "device"),
    [
        pytest.param(2, "world", "cpu", marks=pytest.mark.slow),
        (3, "world", "cpu"),
        pytest.param(4, "world", "cpu", marks=pytest.mark.slow),
        pytest.param(4, "subgroup", "cpu", marks=pytest.mark.slow),
        pytest.param(2, "world", "cuda", marks=pytest.mark.gpu(count=2)),
        pytest.param(4, "subgroup", "cuda", marks=pytest.mark.gpu(count=4)),
    ],
)
def test_equals_one_process(nproc, place, device, name):
    assert not (failure := failures(nproc, device)[place, name]), failure
