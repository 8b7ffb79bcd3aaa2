"""Recording a model that stock FSDP2 has sharded, and applying a plan to it."""

import warnings
from dataclasses import replace
from itertools import pairwise

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

import ddpsim
from ddpsim.data.curve import Curve
from ddpsim.data.model import Sharding
from ddpsim.data.overheads import UnitCosts
from ddpsim.strategies.fsdp_units import FsdpUnit, workload_units
from ddpsim_torch.launch.launcher import run_on_ranks
from ddpsim_torch.measure.calibration.unit_costs import measure_unit_costs
from ddpsim_torch.runtime.fsdp.live import AppliedPlan

LAYERS, WIDTH = 3, 8
UNITS = tuple((f"blocks.{k}",) for k in range(LAYERS))
SLOW_LINK = ddpsim.Cluster(world_size=2, all_reduce=Curve(latency_s=0.1), backend="gloo")


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(5, WIDTH)
        self.blocks = nn.Sequential(*(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(LAYERS)))
        self.frozen = nn.Linear(WIDTH, WIDTH).requires_grad_(False)

    def forward(self, tokens):
        return (self.frozen(self.blocks(self.embedding(tokens))) @ self.embedding.weight.T).float().square().mean()


def sharded(model=None, **keywords):
    model = model or Model()
    for module in (*model.blocks, model):
        fully_shard(module, **keywords)
    return model


def step(model):
    return model(torch.arange(4).view(1, 4) + dist.get_rank())


def trained(model, *, microbatches=1, syncs=True, between=lambda: None):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    for _ in range(5):
        for left in reversed(range(microbatches)):
            model.set_requires_gradient_sync(syncs or not left)
            step(model).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        between()
        optimizer.step()
        optimizer.zero_grad()
    model.reshard()
    return [each.full_tensor().tolist() for each in model.parameters()]


def recorded(model, **loop):
    with ddpsim.record(model) as recording:
        weights = trained(model, **loop)
    return recording, weights


def refusal(call):
    with pytest.raises(ddpsim.InputError) as raised:
        call()
    return str(raised.value)


def evaluations(model, plan, *, with_grad):
    """The weights, and whether the units were resharded after each evaluation."""
    resharded = []

    def evaluate():
        with torch.set_grad_enabled(with_grad):
            step(model)
        model.reshard()
        resharded.append(all(isinstance(each, DTensor) for each in model.parameters()))

    if plan is not None:
        AppliedPlan(model, plan)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        return trained(model, between=evaluate), resharded, [str(each.message) for each in caught]


def everything():
    plain = Model()
    found = {"profiled": ddpsim.profile(plain, step, optimizer=torch.optim.AdamW(plain.parameters()), steps=1)}
    found["stock"], found["default"] = trained(sharded()), recorded(sharded())
    with ddpsim.record(plain) as found["late"]:
        trained(sharded(plain))
    found["accumulated"] = recorded(sharded(), microbatches=3)

    mesh = init_device_mesh("cpu", (2, 1), mesh_dim_names=("replicate", "shard"))
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    unusual = sharded(mesh=mesh, mp_policy=policy, reshard_after_forward=True)
    unusual.blocks[0].set_modules_to_forward_prefetch(list(unusual.blocks[1:]))
    unusual.blocks[2].set_reshard_after_forward(False)
    found["unusual"] = recorded(unusual, microbatches=2, syncs=False)

    nested = Model()
    fully_shard(nested.blocks[0][0])
    found["nested"] = refusal(lambda: recorded(sharded(nested)))

    plan = found["plan"] = ddpsim.plan(found["default"][0].workload, SLOW_LINK, strategy="fsdp")
    AppliedPlan(planned := sharded(), plan)
    found["planned"] = recorded(planned)
    exec(plan.code(), {"model": (pasted := sharded())})
    found["pasted"] = recorded(pasted)
    for with_grad in (False, True):
        found["evaluating", with_grad] = [evaluations(sharded(), each, with_grad=with_grad) for each in (None, plan)]
    found["other units"] = refusal(lambda: AppliedPlan(fully_shard(Model()), plan))
    found["costs"] = measure_unit_costs(torch.device("cpu"), None, Curve(seconds_per_byte=1e-10))
    return found


@pytest.fixture(scope="module")
def found():
    return run_on_ranks(everything, nproc=2, device="cpu")[0]


def untimed(workload):
    gradients = [(each.name, each.index, each.size_bytes, each.dtype) for each in workload.gradients]
    modules = [(each.name, each.kind) for each in workload.modules]
    return workload.name, gradients, workload.frozen, modules, workload.optimizer.state_bytes, workload.exchanges


def setting_of(workload):
    return replace(workload.sharding, measured_s={})


def test_the_workload_is_the_plain_models_and_the_training_keeps_its_bits(found):
    recording, weights = found["default"]
    assert weights == found["stock"]
    for workload in (recording.workload, found["late"].workload, found["unusual"][0].workload):
        assert untimed(workload) == untimed(found["profiled"])
        assert (workload.max_grad_norm, workload.notes) == (0.5, ())
    held_bytes = recording.workload.activations.forward[-1][1], found["profiled"].activations.forward[-1][1]
    assert held_bytes[0] == pytest.approx(held_bytes[1], rel=0.1)


def test_the_scripts_own_setting_is_read_and_saved(found, tmp_path):
    assert setting_of(found["default"][0].workload) == Sharding(strategy="fsdp", units=UNITS, reshards=(True,) * LAYERS)
    accumulated, unusual = found["accumulated"][0].workload, found["unusual"][0].workload
    assert (accumulated.accumulation_steps, accumulated.sharding.reduce_every_microbatch) == (3, True)
    assert (unusual.accumulation_steps, unusual.param_dtype) == (2, "bfloat16")
    assert setting_of(unusual) == Sharding(
        strategy="fsdp",
        units=UNITS,
        reshards=(True, True, False),
        reshard_root=True,
        shard_size=1,
        param_dtype="bfloat16",
        reduce_dtype="float32",
        forward_prefetch=2,
        reduce_every_microbatch=False,
    )
    plan = ddpsim.plan(unusual, SLOW_LINK, strategy="fsdp")
    plan.save(tmp_path / "plan.json")
    assert ddpsim.Plan.load(tmp_path / "plan.json") == plan


@pytest.mark.parametrize("run", ["default", "planned", "pasted"])
def test_the_measured_collectives_are_the_simulated_ones(found, run):
    recording, weights = found[run]
    measured, simulated = recording.timeline, ddpsim.simulate(recording.workload, SLOW_LINK, strategy="fsdp")
    for kind in ("gathers", "buckets"):
        sent = [[(set(each.params), each.size_bytes) for each in getattr(side, kind)] for side in (measured, simulated)]
        assert sent[0] == sent[1]
    assert len(measured.gathers) == 1 + LAYERS * (2 if run == "default" else 1)
    assert all(earlier.end_s <= later.start_s for earlier, later in pairwise(measured.spans))
    for timeline in (measured, simulated):
        assert sum(timeline.parts_s.values()) == pytest.approx(timeline.step_s)
        assert timeline.parts_s["all-gathers"] == pytest.approx(sum(g.end_s - g.start_s for g in timeline.gathers))
    assert recording.workload.sharding.measured_s == measured.parts_s
    assert weights == found["stock"]


def test_the_plan_is_held_against_the_scripts_setting(found):
    plan = found["plan"]
    assert plan.verdict.startswith(f"Keep all {LAYERS} units gathered after forward")
    assert plan.step_s < plan.baseline("your setting").step_s
    assert ddpsim.plan(found["planned"][0].workload, SLOW_LINK, strategy="fsdp").verdict.startswith("Change nothing")
    levers = ddpsim.plan(found["accumulated"][0].workload, SLOW_LINK, strategy="fsdp").switches
    assert any("set_requires_gradient_sync" in lever.change for lever in levers)


def test_a_unit_around_the_others_is_held_as_the_root_is():
    workload = ddpsim.Workload.preset("decoder-7b")
    cluster = ddpsim.Cluster.preset("ethernet-100g").resized(16)
    blocks = workload_units(workload)
    ends = FsdpUnit(modules=("model.norm", "model.embed_tokens", "lm_head"), reshard_after_forward=False)
    plain, wrapped = (
        ddpsim.simulate(workload, cluster, strategy="fsdp", units=each) for each in (blocks, (ends, *blocks))
    )
    assert (wrapped.step_s, wrapped.peak_memory_bytes) == (plain.step_s, plain.peak_memory_bytes)


def test_only_as_many_units_stay_gathered_as_fit():
    workload = ddpsim.Workload.preset("decoder-7b")
    cluster = ddpsim.Cluster.preset("ethernet-100g").resized(16)
    units = tuple(unit.modules for unit in ddpsim.plan(workload, cluster, strategy="fsdp").settings.units)
    sharding = Sharding(strategy="fsdp", units=units, reshards=(True,) * len(units), reshard_root=True)
    own = ddpsim.simulate(replace(workload, sharding=sharding), cluster, strategy="fsdp")
    gpu = replace(workload.gpu, memory_bytes=own.peak_memory_bytes + workload.size_bytes * 2 // 3)
    plan = ddpsim.plan(replace(workload, sharding=sharding, gpu=gpu), cluster, strategy="fsdp")
    reshards = plan.settings.reshards
    assert reshards == sorted(reshards, reverse=True)
    assert 0 < sum(reshards) < len(units)
    assert own.peak_memory_bytes < plan.peak_memory_bytes < gpu.memory_bytes
    assert not plan.settings.reshard_root


@pytest.mark.parametrize("with_grad", [False, True])
def test_an_evaluation_before_the_update_leaves_no_old_weights(found, with_grad):
    (stock, _, _), (weights, resharded, said) = found["evaluating", with_grad]
    assert weights == stock
    assert all(resharded[with_grad:])
    assert any("no backward follows" in each for each in said) == with_grad


def test_what_cannot_be_simulated_or_applied_is_refused(found):
    assert "units inside the unit 'blocks.0'" in found["nested"]
    assert "differ in their units" in found["other units"]


@pytest.mark.slow
def test_calibrated_host_costs_are_near_the_defaults(found):
    costs, usual = found["costs"], UnitCosts()
    for name in ("parameter_s", "looping_optimizer_s"):  # in CPU time, which a busy machine stretches least
        assert getattr(usual, name) / 8 < getattr(costs, name) < getattr(usual, name) * 8, costs


def test_calibrated_host_costs_are_priced(found):
    costs, workload = found["costs"], found["default"][0].workload
    steps_s = [
        ddpsim.simulate(workload, replace(SLOW_LINK, ddp_costs=each), strategy="fsdp").step_s
        for each in (replace(SLOW_LINK.ddp_costs, units=replace(costs, unit_s=seconds)) for seconds in (0.0, 1.0))
    ]
    assert steps_s[1] - steps_s[0] == pytest.approx(3 * LAYERS + 2)
