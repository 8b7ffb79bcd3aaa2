"""Validating a plan for a model that fits only when it is sharded."""

import gc
import sys
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import ddpsim
from ddpsim.data.gpus import gpu_spec_of
from ddpsim.strategies.fsdp_units import workload_units
from ddpsim_torch.base.groups import from_rank
from ddpsim_torch.launch.launcher import run_on_ranks
from ddpsim_torch.validation import timing
from generated import textbook
from process_memory import held_bytes, return_freed_memory
from trained_models import assert_same

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's count of memory")]

RANKS = 2
CLUSTER = textbook(1e-4, 1e-8, world_size=RANKS, backend="gloo")


class Model(nn.Module):
    def __init__(self, width=16, layers=2):
        super().__init__()
        self.embedding, self.head = nn.Embedding(11, width), nn.Linear(width, 11, bias=False)
        self.blocks = nn.Sequential(
            *(nn.Sequential(nn.Linear(width, width), nn.LayerNorm(width)) for _ in range(layers))
        )
        self.head.weight = self.embedding.weight
        self.register_buffer("shift", torch.ones(width))

    def forward(self, tokens):
        return self.head(self.blocks(self.embedding(tokens) + self.shift)).float().square().mean()


def job_on(device, *size):
    with torch.device(device):
        model = Model(*size)
    optimizer = torch.optim.AdamW(model.parameters())
    return ddpsim.Job(model, lambda m: m(torch.arange(3)), optimizer=optimizer, accumulation_steps=2, max_grad_norm=1.0)


def profiled(*size):
    job = job_on("cpu", *size)
    options = {key: getattr(job, key) for key in ("optimizer", "accumulation_steps", "max_grad_norm")}
    return from_rank(replace(ddpsim.profile(job.model, job.step, steps=1, **options), host=None), 0)


def recorded_under_fsdp():
    model = Model()
    for module in (*model.blocks, model):
        fully_shard(module, reshard_after_forward=True)
    optimizer = torch.optim.AdamW(model.parameters())
    with ddpsim.record(model) as recording:
        for _ in range(4):
            for is_last in (False, True):
                model.set_requires_gradient_sync(is_last)
                model(torch.arange(3)).backward()
            optimizer.step()
            optimizer.zero_grad()
    return from_rank(recording.workload, 0)


def validated(job, workload, **keywords):
    return ddpsim.validate(job, from_rank(ddpsim.plan(workload, CLUSTER, **keywords), 0), rounds=1)


def scenarios():
    return_freed_memory()
    timing.STEPS_IN_BLOCK["cpu"], timing.rounds_wanted = 1, lambda speedup, taken, asked: taken
    workload, own = profiled(), job_on("cpu")
    too_small = replace(workload, gpu=replace(gpu_spec_of("A100"), memory_bytes=4 * workload.size_bytes))
    before = ddpsim.full_state(own.model, own.optimizer)
    temperature, steps = nn.Parameter(torch.ones(())), []
    hooked = replace(job_on("cpu"), step=lambda m: m(torch.arange(3)) * temperature)
    hooked.optimizer.add_param_group({"params": [temperature]})
    hooked.optimizer.register_step_post_hook(lambda *_: steps.append(None))
    found = {
        "meta": validated(job_on("meta" if dist.get_rank() else "cpu"), workload, strategy="fsdp", deterministic=True),
        "too large": validated(hooked, too_small, strategy="fsdp", param_dtype="bfloat16"),
        "sharded": validated(own, too_small, strategy="sharded", deterministic=True),
        "sharded, replayed": validated(too_small, too_small, strategy="sharded", param_dtype="bfloat16"),
        "script": validated(script := recorded_under_fsdp(), script, strategy="fsdp"),
    }
    assert_same(ddpsim.full_state(own.model, own.optimizer), before)
    assert (temperature.item(), steps) == (1.0, [])

    large = profiled(768, 12)
    least = {"units": workload_units(large), "reshard_after_forward": True}
    plan = from_rank(ddpsim.plan(large, CLUSTER, strategy="fsdp", **least), 0)
    gc.collect()
    start_bytes, _ = held_bytes()
    found["large"] = ddpsim.validate(job_on("meta", 768, 12), plan, rounds=1)
    return found, held_bytes()[1] - start_bytes


@pytest.fixture(scope="module")
def outcomes():
    return run_on_ranks(scenarios, nproc=RANKS, device="cpu")


@pytest.mark.parametrize("name", ["meta", "too large", "sharded", "sharded, replayed", "script", "large"])
def test_it_is_checked_and_timed_against_stock_fsdp(outcomes, name):
    validation = outcomes[0][0][name]
    assert (validation.failures, validation.gradients_match, validation.weights_match) == ((), True, True)
    assert validation.trial("default").predicted.strategy == "fsdp"
    assert "FSDP2's default" in validation.headline[0]
    assert "DDP" not in str(validation.checks) + validation.headline[0]


@pytest.mark.parametrize("name", ["meta", "sharded"])
def test_deterministic_mode_has_the_same_bits_as_under_fsdps_default(outcomes, name):
    digests = outcomes[0][0][name].digests
    assert digests["plan"] == digests["default"] == (digests["plan"][0],) * RANKS


def test_a_script_is_held_against_its_own_setting(outcomes):
    validation = outcomes[0][0]["script"]
    assert ([trial.name for trial in validation.trials], validation.rival) == (
        ["default", "your setting", "plan"],
        "your setting",
    )


def test_it_holds_what_the_plan_does_and_on_the_hosts_one_copy_of_the_weights(outcomes):
    plan = outcomes[0][0]["large"].plan
    allowed_bytes = plan.peak_memory_bytes + plan.workload.size_bytes / RANKS
    assert max(peak_bytes for _, peak_bytes in outcomes) < 1.05 * allowed_bytes
