"""A model under `torch.compile`: measured in even pieces, and cut where the plan's buckets end."""

import gc
import threading
import warnings
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch.nn.parallel import DistributedDataParallel

import ddpsim
from ddpsim_torch.base import dynamo_internals
from ddpsim_torch.runtime import graph_cuts
from ddpsim_torch.runtime.ddp.built_buckets import built_buckets
from trained_models import COMPILATIONS

WIDTH, LAYERS = 16, 4
KIB = 1 / 1024


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(8, WIDTH)
        self.blocks = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS))

    def forward(self, tokens):
        x = self.embedding(tokens)
        for block in self.blocks:
            x = x + block(x).tanh()
        return F.linear(x, self.embedding.weight).square().mean()


def step(module):
    return module(torch.arange(8))


class Backend:
    """Compiles as `aot_eager` does, and lists what then runs."""

    def __init__(self):
        self.pieces, self.events = 0, []
        self._compile = aot_autograd(fw_compiler=self._noting("forward"), bw_compiler=self._noting("backward"))

    def __call__(self, graph, inputs):
        self.pieces += 1
        return self._compile(graph, inputs)

    def _noting(self, event):
        def compiler(graph, _inputs):
            def run(inputs):
                self.events.append(event)
                return graph(*inputs)

            run._boxed_call = True
            return run

        return compiler


@pytest.fixture(autouse=True)
def no_cuts_left():
    yield
    gc.collect()
    torch.compiler.reset()


@pytest.fixture(scope="module")
def eager_plan():
    """Three buckets, of which two end between a layer's bias and its weight."""
    plan = ddpsim.plan(ddpsim.profile(Tied(), step, steps=1), ddpsim.Cluster.preset("ethernet-10g"))
    return replace(plan, settings=plan.settings.with_caps(bucket_cap_mb=1.1 * KIB))


def planned_buckets(plan):
    timeline = ddpsim.simulate(plan.workload, plan.cluster, **plan.settings.cap_kwargs)
    return [set(bucket.params) for bucket in timeline.buckets]


def real_buckets(ddp):
    return [{gradient.name.removeprefix("_orig_mod.") for gradient in bucket} for bucket in built_buckets(ddp)]


def trained(module, steps=3):
    optimizer = torch.optim.SGD(module.parameters(), lr=0.1)
    for _ in range(steps):
        optimizer.zero_grad()
        step(module).backward()
        optimizer.step()
    return list(module.parameters())


def wrapped(order, backend, plan, **keywords):
    if order == "compile first":
        module = ddp = ddpsim.wrap(torch.compile(Tied(), backend=backend), plan, **keywords)
    else:
        module = torch.compile(ddp := ddpsim.wrap(Tied(), plan, **keywords), backend=backend)
    return module, ddp


ORDERS = pytest.mark.parametrize("order", ["compile first", "wrap first"])


@ORDERS
def test_an_eager_plans_buckets_are_built_and_leave_during_backward(one_rank, eager_plan, order):
    backend = Backend()
    module, ddp = wrapped(order, backend, eager_plan)

    def note(_state, bucket):
        backend.events.append("reduce")
        future = torch.futures.Future()
        future.set_result(bucket.buffer())
        return future

    ddp.register_comm_hook(None, note)
    torch.testing.assert_close(trained(module), trained(Tied()))
    planned = planned_buckets(eager_plan)
    assert real_buckets(ddp) == planned
    assert backend.pieces == len(planned) > 2
    backend.events.clear()
    step(module).backward()
    assert backend.events == ["forward"] * len(planned) + ["backward", "reduce"] * len(planned)


@pytest.mark.parametrize("how", ["profile", "profile a step", "record, compile first", "record, wrap first"])
def test_a_compiled_model_is_measured_in_pieces_and_compiled_once(one_rank, how):
    backend, model = Backend(), Tied()
    if how == "profile":
        workload = ddpsim.profile(torch.compile(model, backend=backend), step, steps=1)
    elif how == "profile a step":
        workload = ddpsim.profile(model, torch.compile(step, backend=backend), steps=1)
    else:
        is_first = "compile first" in how
        ddp = DistributedDataParallel(torch.compile(model, backend=backend) if is_first else model)
        with ddpsim.record(ddp) as recording:
            trained(ddp if is_first else torch.compile(ddp, backend=backend), 4)
        workload = recording.workload
    assert (workload.compiled, workload.notes) == ("whole", ())
    assert backend.pieces == (1 if how == "profile a step" else COMPILATIONS) * (LAYERS + 1)
    weights = [each for each in workload.gradients if each.name.endswith("weight")]
    assert [each.name.split(".")[-2] for each in weights] == [*"3210", "embedding"]
    assert [each.needed_s for each in weights] == sorted({each.needed_s for each in weights}, reverse=True)
    # A plan from it serves the eager model too, and measuring has left no cuts behind.
    ddpsim.wrap(Tied(), ddpsim.plan(workload, ddpsim.Cluster.preset("ethernet-10g")))
    assert graph_cuts.cuts_of(model) is None


def test_layers_that_share_a_graph_are_told_apart():
    model = Tied()
    model.blocks = nn.ModuleList(torch.compile(block, backend="aot_eager") for block in model.blocks)
    workload = ddpsim.profile(model, step, steps=1)
    assert workload.compiled == "parts"
    assert len({each.needed_s for each in workload.gradients}) == LAYERS + 1


@ORDERS
def test_deterministic_mode_leaves_the_graph_whole_whatever_the_buckets(one_rank, eager_plan, order):
    backend = Backend()
    module, ddp = wrapped(order, backend, eager_plan, deterministic=True)
    trained(module)
    assert real_buckets(ddp) == planned_buckets(eager_plan)
    with ddpsim.record(ddp):
        trained(module)
    assert backend.events[-2:] == ["forward", "backward"]
    assert backend.events.count("forward") == 6


def test_optimize_ddp_false_is_respected_and_its_cost_is_named():
    backend = Backend()
    with torch._dynamo.config.patch(optimize_ddp=False):
        workload = ddpsim.profile(torch.compile(Tied(), backend=backend), step, steps=1)
    assert (backend.pieces, workload.compiled) == (COMPILATIONS, None)
    assert "no communication overlaps" in workload.notes[0]


def test_a_graph_that_cannot_be_cut_runs_whole_and_says_so(one_rank, eager_plan):
    def whole_graphs_only(graph, _inputs):
        if len(graph.graph.find_nodes(op="placeholder")) < 2 * LAYERS:
            raise NotImplementedError("no pieces")
        return graph

    module, _ = wrapped("compile first", whole_graphs_only, eager_plan)
    with pytest.warns(ddpsim.DdpsimWarning, match=r"could not be cut \(NotImplementedError: no pieces"):
        torch.testing.assert_close(trained(module), trained(Tied()))


@pytest.mark.parametrize("deterministic", [False, True])
def test_another_torch_trains_the_same_and_says_that_it_is_slower(one_rank, eager_plan, monkeypatch, deterministic):
    monkeypatch.delattr(dynamo_internals._stock_cutter(), "add_param_args")
    monkeypatch.setattr(graph_cuts, "_interception_fault", graph_cuts._interception_fault.__wrapped__)
    with torch._dynamo.config.patch(optimize_ddp=True), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        module, _ = wrapped("wrap first", "aot_eager", eager_plan, deterministic=deterministic)
        torch.testing.assert_close(trained(module), trained(Tied()))
        assert any("cannot cut compiled graphs" in str(each.message) for each in caught)
        assert not torch._dynamo.config.optimize_ddp


def test_inductors_idle_threads_are_known():
    from torch._inductor.async_compile import AsyncCompile

    with torch._inductor.config.patch(compile_threads=2):
        assert AsyncCompile.pool().submit(threading.current_thread).result() in dynamo_internals.inductor_threads()
