"""The bucket rules against real DistributedDataParallel, on generated models."""

import inspect

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import ddpsim
from ddpsim_torch.runtime.ddp.built_buckets import built_buckets
from generated import textbook, workload_of

HAS_LISTS = "bucket_cap_mb_list" in inspect.signature(DistributedDataParallel.__init__).parameters
DTYPES = [torch.float32, torch.float16, torch.bfloat16, torch.float64]


@pytest.fixture(scope="module", autouse=True)
def one_rank():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


class Chain(nn.Module):
    """Uses its parameters in any order, some twice and some never."""

    def __init__(self, tensors, uses, tied, frozen):
        super().__init__()
        self.weights = nn.ParameterList(torch.zeros(count, dtype=dtype) for count, dtype in tensors)
        self.twin = nn.ParameterList(self.weights[i] for i in tied)
        self.uses = uses
        for i in frozen - {uses[0]}:
            self.weights[i].requires_grad_(False)

    def forward(self, x):
        for i in self.uses:
            x = x + self.weights[i][0].float()
        return x


@st.composite
def models(draw):
    dtypes = st.sampled_from(DTYPES[: draw(st.integers(1, 4))])
    tensors = draw(st.lists(st.tuples(st.integers(1, 150_000), dtypes), min_size=1, max_size=12))
    indices = st.integers(0, len(tensors) - 1)
    uses = draw(st.permutations(range(len(tensors))))
    uses = uses[draw(st.integers(0, min(2, len(uses) - 1))) :] + draw(st.lists(indices, max_size=2))
    return Chain(tensors, uses, draw(st.sets(indices, max_size=2)), draw(st.sets(indices, max_size=2)))


cap = st.floats(1e-6, 1.5)
caps = st.just({}) | st.fixed_dictionaries({"bucket_cap_mb": cap})
if HAS_LISTS:
    caps |= st.fixed_dictionaries({"bucket_cap_mb_list": st.lists(cap, min_size=1, max_size=4)})
modes = st.sets(st.sampled_from(["find_unused_parameters", "static_graph"])).map(lambda on: dict.fromkeys(on, True))


def step(module):
    return module(torch.ones(1)).sum()


def real_buckets(model, keywords):
    """As a comm hook sees them, after DDP has settled; and as `wrap` reads them from DDP's log."""
    ddp, seen = DistributedDataParallel(model, **keywords), []
    names = {parameter: name for name, parameter in model.named_parameters()}

    def note(_, bucket):
        seen.append({names[parameter] for parameter in bucket.parameters()})
        future = torch.futures.Future()
        future.set_result(bucket.buffer())
        return future

    ddp.register_comm_hook(None, note)
    for _ in range(4):
        seen.clear()
        step(ddp).backward()
    assert [{gradient.name for gradient in bucket} for bucket in built_buckets(ddp)] == seen
    return seen


@settings(max_examples=40)
@given(models(), caps, modes)
def test_predicted_buckets_equal_ddps(model, cap_keywords, mode):
    workload = ddpsim.profile(model, step, steps=1)
    if not mode and any(gradient.unused for gradient in workload.gradients):
        mode = {"find_unused_parameters": True}
    predicted = ddpsim.simulate(workload, textbook(), **cap_keywords, **mode).buckets
    assert [set(bucket.params) for bucket in predicted] == real_buckets(model, cap_keywords | mode)


@pytest.mark.filterwarnings("ignore::ddpsim.DdpsimWarning")
@settings(max_examples=30)
@given(models(), modes)
def test_a_plans_keywords_make_ddp_build_its_buckets(model, mode):
    plan = ddpsim.plan(ddpsim.profile(model, step, steps=1), textbook(1e-6, 1e-10), **mode)
    assert [set(bucket.params) for bucket in plan.buckets] == real_buckets(model, plan.ddp_kwargs())


@pytest.mark.parametrize(("bucketing", "expected"), [("coarse", ["12", "34", "05"]), ("fine", ["12", "0", "34", "5"])])
def test_fine_bucketing_shares_one_counter(bucketing, expected):
    dtypes = ["float32", *["float16"] * 4, "float32"]
    workload = workload_of([16, 128, 128, 128, 128, 16], [0.1] * 6, dtypes=dtypes)
    buckets = ddpsim.simulate(workload, textbook(), bucketing=bucketing, bucket_cap_mb=256 / 2**20).buckets
    assert ["".join(name[1] for name in bucket.params) for bucket in buckets] == expected
