"""Validating plans for strategies other than DDP."""

from dataclasses import replace

import pytest
import torch
from torch import nn

import ddpsim
from ddpsim.data.curve import Curve
from ddpsim.planner.planning import quiet_plan
from ddpsim.strategies.fsdp_settings import FsdpSettings
from ddpsim.strategies.sharded import ShardedSettings
from ddpsim_torch.base.groups import from_rank
from ddpsim_torch.jobs.replay import DevicePacer, replay_job
from ddpsim_torch.launch.launcher import run_on_ranks
from generated import textbook, workload_of

CLUSTER = textbook(1e-4, 1e-8, world_size=3)
SMALL_BUCKETS = ShardedSettings(bucket_cap_mb=0.001)
WORKLOAD = workload_of(
    [4096, 65536, 8192, 131072],
    [0.001, 0.002, 0.003, 0.004],
    forward_s=0.004,
    optimizer_s=0.003,
    max_grad_norm=1.0,
    torch_version=str(torch.__version__),
)
NEEDED = [replace(g, needed_s=0.001 * (3 - index) + 0.0005) for index, g in enumerate(WORKLOAD.gradients)]
WORKLOAD = replace(WORKLOAD, gradients=NEEDED)


class GlobalStep(torch.optim.Optimizer):
    """Its step size depends on all the gradients, so it goes wrong where a rank is shown only its own."""

    ddpsim_elementwise = False  # it claims that it can be sharded

    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self, closure=None):
        if closure:
            closure()
        parameters = [parameter for group in self.param_groups for parameter in group["params"]]
        total = sum(parameter.grad.sum() for parameter in parameters)
        for parameter in parameters:
            parameter -= parameter.grad / total


def job_with(make_optimizer, dtype=torch.float32):
    model = nn.Sequential(nn.Linear(16, 64), nn.BatchNorm1d(64), nn.Dropout(), nn.Linear(64, 4)).to(dtype)

    def step(module):
        return module(torch.randn(8, 16, dtype=dtype)).square().mean()

    optimizer = make_optimizer and make_optimizer(model.parameters())
    return ddpsim.Job(model, step, optimizer=optimizer, accumulation_steps=2, max_grad_norm=optimizer and 0.5)


def plan_for(workload, settings=SMALL_BUCKETS):
    return from_rank(quiet_plan(workload, CLUSTER, settings), 0)


def validated(job, settings=SMALL_BUCKETS, **keywords):
    options = {key: getattr(job, key) for key in ("optimizer", "accumulation_steps", "max_grad_norm")}
    plan = plan_for(ddpsim.profile(job.model, job.step, steps=1, **options), settings)
    return ddpsim.validate(job, plan, rounds=1, **keywords)


def reads_in_a_replayed_forward():
    """How many weights were still on their way whenever the second step's forward let time pass."""
    job, arriving = replay_job(WORKLOAD), []
    module, optimizer = ddpsim.prepare(job.model, job.optimizer, bucket_cap_mb=0.001, strategy="sharded")
    job.step(module).backward()
    optimizer.step()

    def note(seconds):
        arriving.append((round(seconds, 6), sum(type(each) is not nn.Parameter for each in job.model.parameters())))

    job.model.pacer = DevicePacer(note, Curve())
    job.step(module)
    return arriving


def scenarios():
    torch.manual_seed(0)  # the optimizer's state must be the same on all ranks, as it is in training
    job = job_with(torch.optim.AdamW)
    job.step(job.model).backward()
    job.optimizer.step()
    torch.optim.lr_scheduler.StepLR(job.optimizer, 1)
    before = ddpsim.full_state(job.model, job.optimizer)
    found = {"adamw": validated(job, deterministic=True)}
    after = ddpsim.full_state(job.model, job.optimizer)
    torch.testing.assert_close(after["model"], before["model"], rtol=0, atol=0)
    torch.testing.assert_close(after["optimizer"]["state"], before["optimizer"]["state"], rtol=0, atol=0)

    found["global"] = validated(job_with(GlobalStep))
    found["idle"] = validated(job_with(lambda parameters: torch.optim.SGD(parameters, lr=0.0), torch.bfloat16))
    found["no optimizer"] = validated(job_with(None), compression="bf16")
    found["replay"] = ddpsim.validate(WORKLOAD, plan_for(WORKLOAD), rounds=1)
    found["reads"] = reads_in_a_replayed_forward()
    return found


@pytest.fixture(scope="module")
def found():
    return run_on_ranks(scenarios, nproc=3, device="cpu")[0]


@pytest.mark.parametrize("scenario", ["adamw", "no optimizer", "replay"])
def test_a_sharded_plan_gives_stock_ddps_weights_and_is_timed_beside_it(found, scenario):
    validation = found[scenario]
    assert validation.failures == ()
    assert (validation.gradients_match, validation.weights_match, validation.layout_matches) == (True, True, True)
    assert [trial.name for trial in validation.trials][:3] == ["default", "best DDP plan", "plan"]
    assert [trial.measured.strategy for trial in validation.trials][:3] == ["ddp", "ddp", "sharded"]


def test_its_gradients_have_the_bits_of_deterministic_ddp(found):
    digests = found["adamw"].digests
    assert digests["plan"] == digests["default"] == (digests["plan"][0],) * 3


def test_its_measured_timeline_starts_with_the_update_and_has_the_gathers(found):
    trial = found["replay"].trial("plan")
    assert [gather.params for gather in trial.measured.gathers] == [b.params for b in trial.measured.buckets][::-1]
    assert all(gather.end_s <= trial.measured.buckets[0].ready_s for gather in trial.measured.gathers)
    assert not trial.starts_inferred
    assert [span.kind for span in (trial.measured.spans[0], trial.measured.spans[-1])] == ["optimizer", "clip"]


def test_an_optimizer_that_cannot_be_sharded_fails_by_its_weights(found):
    assert (found["global"].outcome, found["global"].gradients_match) == ("failed", True)
    assert "After an update, the weight" in found["global"].failures[0]


def test_an_update_that_changes_nothing_checks_nothing(found):
    assert (found["idle"].gradients_match, found["idle"].weights_match) == (True, None)
    assert found["idle"].checks[1].result == "not checked: the optimizer's first step changes no weight"


def test_a_replay_waits_for_each_weight_only_when_forward_needs_it(found):
    assert found["reads"] == [(0.0005, 4), (0.001, 3), (0.001, 2), (0.001, 1), (0.0005, 0)]


def fsdp_scenarios():
    blocks = [replace(g, name=f"blocks.{3 - index}.weight") for index, g in enumerate(WORKLOAD.gradients)]
    nested = replay_job(replace(WORKLOAD, gradients=blocks)).model.nested()
    optimizer = torch.optim.SGD(nested.parameters())
    workload = ddpsim.profile(nested, lambda m: m(torch.ones((), requires_grad=True)), steps=1, optimizer=optimizer)
    assert [gradient.name for gradient in workload.gradients] == [gradient.name for gradient in blocks]
    return {
        "exact": validated(job_with(torch.optim.AdamW), FsdpSettings(deterministic=True)),
        "rounded": validated(job_with(torch.optim.AdamW), FsdpSettings(reduce_dtype="bfloat16")),
        "replay": ddpsim.validate(workload, plan_for(workload, FsdpSettings()), rounds=1),
    }


@pytest.mark.slow
def test_an_fsdp_plan_gives_stock_ddps_weights_and_in_deterministic_mode_its_bits():
    found = run_on_ranks(fsdp_scenarios, nproc=3, device="cpu")[0]
    for validation in found.values():
        assert validation.failures == ()
        assert (validation.gradients_match, validation.weights_match, validation.layout_matches) == (True, True, None)
    digests = found["exact"].digests
    assert digests["plan"] == digests["default"] == (digests["plan"][0],) * 3


def half_scenarios():
    def job():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(16, 64), nn.LayerNorm(64), nn.Linear(64, 4))
        optimizer = torch.optim.AdamW(model.parameters())
        return ddpsim.Job(
            model,
            lambda m: m(torch.randn(8, 16)).square().mean(),
            optimizer=optimizer,
            accumulation_steps=2,
            max_grad_norm=0.5,
        )

    half, own = replace(SMALL_BUCKETS, param_dtype="bfloat16"), job()
    before = ddpsim.full_state(own.model, own.optimizer)
    found = [
        validated(own, half),
        validated(job(), replace(half, reduce_dtype="float32", deterministic=True)),
        ddpsim.validate(WORKLOAD, plan_for(WORKLOAD, half), rounds=1),
        ddpsim.validate(WORKLOAD, plan_for(replace(WORKLOAD, param_dtype="bfloat16"), half), rounds=1),
    ]
    torch.testing.assert_close(own.model.state_dict(), before["model"], rtol=0, atol=0)
    return found


@pytest.mark.slow
def test_a_sharded_plan_with_16_bit_weights_is_held_to_ddps_float32_update():
    for validation in run_on_ranks(half_scenarios, nproc=3, device="cpu")[0]:
        assert validation.failures == ()
        assert (validation.gradients_match, validation.weights_match, validation.layout_matches) == (True, True, True)
