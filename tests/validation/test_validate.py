import gc
import itertools
import random
import time
import weakref
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

import ddpsim
from ddpsim.data.curve import Curve
from ddpsim.data.model import OptimizerState
from ddpsim.data.overheads import Contention
from ddpsim.planner.planning import quiet_plan
from ddpsim.planner.refitting import refitted
from ddpsim.strategies.ddp import DdpSettings
from ddpsim_torch.base.groups import from_rank
from ddpsim_torch.base.progress import listening
from ddpsim_torch.launch.launcher import run_on_ranks
from ddpsim_torch.runtime.ddp.runtime import DdpRuntime
from ddpsim_torch.validation.checks import check_results, memory_for_checks
from ddpsim_torch.validation.trainer import Trainer
from generated import textbook, workload_of

CLUSTER = textbook(1e-4, 1e-8, world_size=3)
WORKLOAD = workload_of(
    [4096, 65536, 8192, 131072, 4096],
    [0.001, 0.002, 0.003, 0.004, 0.005],
    forward_s=0.002,
    torch_version=str(torch.__version__),
)


def noisy_job(device="cpu"):
    """Never computes the same gradients twice, and changes its weights, buffers and optimizer as it goes."""
    model = nn.Sequential(nn.Linear(16, 64), nn.BatchNorm1d(64), nn.Dropout(), nn.Linear(64, 4)).to(device)
    optimizer = torch.optim.Adam(model.parameters())

    def step(module):
        return module(torch.randn(8, 16, device=device)).square().mean()

    return ddpsim.Job(model, step, optimizer=optimizer, accumulation_steps=2, max_grad_norm=0.5)


def planned(job, settings=None):
    options = {key: getattr(job, key) for key in ("optimizer", "accumulation_steps", "max_grad_norm")}
    workload = ddpsim.profile(job.model, job.step, steps=1, **options)
    return from_rank(quiet_plan(workload, CLUSTER, settings or DdpSettings()), 0)


def under_float16():
    """Also the largest gradient that backward handed to the output, and the norms that the optimizer was left with."""
    model, at_output, norms = nn.Linear(4, 4), [], []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)

    def step(module):
        with torch.autocast("cpu", torch.float16):
            output = module(torch.ones(4))
        output.register_hook(lambda gradient: at_output.append(float(gradient.max())))
        return output.float().sum() / 1024

    job = ddpsim.Job(model, step, optimizer=optimizer, max_grad_norm=1.0)
    plan = planned(job)
    with register_optimizer_step_pre_hook(lambda *_: norms.append(float(model.weight.grad.norm()))):
        return ddpsim.validate(job, plan, rounds=1), max(at_output), norms


def with_a_slow_plan():
    """The job waits whenever it runs in the plan's buckets, and has a cap of its own."""

    def step(module):
        time.sleep(0.1 * (getattr(module, "bucket_bytes_cap", None) == 1))
        return module(torch.ones(4)).sum()

    job = ddpsim.Job(nn.Linear(4, 4), step, ddp_kwargs={"bucket_cap_mb": 5})
    return ddpsim.validate(job, planned(job), rounds=1, bucket_cap_mb=2**-20)


def negate_gradient(parameter):
    parameter.grad.neg_()


def scenarios():
    found, job = {}, noisy_job()
    plan, before = planned(job), {key: value.clone() for key, value in job.model.state_dict().items()}
    reducers, alive, build = [], [], DdpRuntime.start

    def counting(*arguments):
        alive.append(sum(reducer() is not None for reducer in reducers))
        ddp = build(*arguments)
        reducers.append(weakref.ref(ddp.reducer))
        return ddp

    DdpRuntime.start = counting
    found["deterministic"] = ddpsim.validate(job, plan, rounds=2, deterministic=True)
    found["alive"] = alive.copy()
    found["untouched"] = not job.optimizer.state and all(
        torch.equal(value, before[key]) for key, value in job.model.state_dict().items()
    )

    def unaveraged(runtime, *rest):
        ddp = build(runtime, *rest)
        if runtime.settings.describe_caps() and not skipped:
            skipped.append(ddp.register_comm_hook(None, keep_local))
        return ddp

    def keep_local(_, bucket):
        future = torch.futures.Future()
        future.set_result(bucket.buffer())
        return future

    skipped, DdpRuntime.start = [], unaveraged
    found["broken"] = ddpsim.validate(job, plan, rounds=1, bucket_cap_mb=0.001)
    DdpRuntime.start = build

    dropping = nn.ModuleList(nn.Linear(4, 4) for _ in range(6))
    dropping.forward = lambda x: sum(
        layer(x) for layer in (*random.sample(list(dropping), 2), dropping[next(turns) % 5])
    )
    turns, pair = itertools.count(), (dropping, lambda module: module(torch.ones(4)).sum())
    dropping_plan = from_rank(quiet_plan(ddpsim.profile(*pair), CLUSTER, DdpSettings(deterministic=True)), 0)
    found["dropping"] = ddpsim.validate(pair, dropping_plan, rounds=1)
    with pytest.raises(ddpsim.InputError) as bypass:
        ddpsim.validate((dropping, lambda module: pair[1](dropping)), dropping_plan)
    found["bypass"] = str(bypass.value)
    linear = nn.Linear(4, 4), lambda module: module.forward(torch.ones(4)).sum()
    linear_plan = from_rank(quiet_plan(ddpsim.profile(*linear, steps=1), CLUSTER, DdpSettings()), 0)
    with pytest.raises(ddpsim.InputError) as method:
        ddpsim.validate((linear[0], lambda module: module(torch.ones(module.in_features)).sum()), linear_plan)
    found["attribute"] = str(method.value)
    found["direct"] = ddpsim.validate(linear, linear_plan, rounds=1)

    found["float16"] = under_float16()
    found["slow"] = with_a_slow_plan()
    with linear[0].bias.register_post_accumulate_grad_hook(negate_gradient):
        found["own hook"] = ddpsim.validate(linear, linear_plan, rounds=1)

    replay_plan = quiet_plan(WORKLOAD, CLUSTER, DdpSettings())
    found["replay"] = ddpsim.validate(WORKLOAD, replay_plan, rounds=1, max_error=0)
    hopeful_plan = quiet_plan(WORKLOAD.scaled(compute_speed=4), CLUSTER, DdpSettings())
    found["hopeful"] = ddpsim.validate(WORKLOAD.scaled(compute_speed=0.2), hopeful_plan, rounds=1, max_error=0.2)
    times_s = [gradient.ready_s for gradient in WORKLOAD.gradients]
    backwards = [replace(g, ready_s=ready_s) for g, ready_s in zip(WORKLOAD.gradients[::-1], times_s, strict=True)]
    found["reordered"] = ddpsim.validate(
        replace(WORKLOAD, gradients=backwards), replay_plan, rounds=1, bucket_cap_mb=0.06
    )
    return found


@pytest.fixture(scope="module")
def found():
    first, *others = run_on_ranks(scenarios, nproc=3, device="cpu")
    assert all(other["deterministic"] == first["deterministic"] for other in others)
    return first


def test_a_job_that_never_repeats_passes_with_one_digest(found):
    validation = found["deterministic"]
    assert validation.failures == ()
    assert set(validation.digests) == {"plan", "default"}
    assert validation.digests["plan"] == validation.digests["default"] == (validation.digests["plan"][0],) * 3
    assert [trial.name for trial in validation.trials] == ["default", "best single cap", "plan", "stock default"]


def test_trials_set_measured_beside_predicted(found):
    for trial in (*found["deterministic"].trials, *found["replay"].trials):
        assert 0 < trial.interval_s[0] <= trial.measured_s <= trial.interval_s[1]
        assert [b.params for b in trial.measured.buckets] == [b.params for b in trial.predicted.buckets]
        assert all(0 < b.ready_s <= b.start_s <= b.end_s <= trial.measured.step_s for b in trial.measured.buckets)
        assert trial.starts_inferred == (trial in found["replay"].trials or trial.name == "stock default")
    assert found["replay"].trial("default").speedup == 1


def test_the_step_is_the_jobs_own_with_its_accumulation_and_clipping(found):
    kinds = [span.kind for span in found["deterministic"].trial("plan").measured.spans]
    assert [kind for kind in kinds if kind != "copy"] == ["accumulation", "forward", "backward", "clip", "optimizer"]


def test_a_step_under_float16_is_scaled_and_then_unscaled_before_it_is_clipped(found):
    validation, at_output, norms = found["float16"]
    assert at_output == 2**16 / 1024
    assert norms[-1] == pytest.approx(4 / 1024, rel=0.01)
    assert any("GradScaler" in note for note in validation.notes)
    assert not any("GradScaler" in note for note in found["deterministic"].notes)


def test_a_slow_plan_is_called_slower_though_its_results_are_right(found):
    validation = found["slow"]
    assert (validation.outcome, validation.passed, validation.failures) == ("slower", False, ())
    assert validation.rounds >= 6
    assert (validation.gradients_match, validation.layout_matches) == (True, True)
    assert validation.rival == validation.trials[2].name == "your setting"


def test_a_plan_with_the_defaults_buckets_claims_no_gain(found):
    assert "default" in found["direct"].same_buckets_as
    assert found["direct"].outcome == "inconclusive"


def test_a_gradient_that_the_job_changes_itself_is_not_checked_and_not_failed(found):
    assert found["own hook"].failures == ()
    assert found["own hook"].checks[0].result.startswith("not checked: even under stock DDP, 'bias'")


def test_a_replay_of_another_workload_does_not_hide_the_plans_error(found):
    validation = found["hopeful"]
    assert validation.outcome == "failed"
    assert validation.trial("plan").error < -0.8
    assert any("computes for 35.0 ms a step, but the plan was made for" in note for note in validation.notes)


def tensor_bytes():
    gc.collect()
    tensors = (each for each in gc.get_objects() if type(each) is torch.Tensor and each.is_cpu)
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)


def test_the_checks_report_each_tensor_and_keep_no_copy_of_the_model(one_rank):
    model = nn.Sequential(*(nn.Linear(256, 256, bias=False) for _ in range(32)))
    job = ddpsim.Job(model, lambda module: module(torch.ones(256)).sum())
    trainer, settings = Trainer(job, quiet_plan(WORKLOAD, CLUSTER, DdpSettings())), DdpSettings()
    live_bytes, before_bytes = [], tensor_bytes()

    def measure(stage, done, total):
        live_bytes.append(tensor_bytes() - before_bytes if done == total else 0)

    with listening(measure):
        assert not check_results(trainer, settings, settings, digests=False).failures
    assert len(live_bytes) > 32
    assert 0 < live_bytes[-1] <= 32 * 2**18 + memory_for_checks(256 * 256)  # the gradients themselves


def test_a_run_that_cannot_fit_is_refused_before_its_first_step(one_rank):
    job = replace(noisy_job(), step=lambda module: pytest.fail("a step ran"))
    plan = planned(noisy_job())
    huge = replace(plan.workload, optimizer=OptimizerState(name="Adam", state_bytes=2**45))
    with pytest.raises(ddpsim.InputError, match=r"takes at least .* GiB, and this host has"):
        ddpsim.validate(job, replace(plan, workload=huge))


def test_one_wrapper_exists_at_a_time_and_the_model_is_left_as_it_was(found):
    assert len(found["alive"]) > 8
    assert not any(found["alive"])
    assert found["untouched"]


def test_a_job_whose_layers_vary_from_step_to_step_passes(found):
    assert found["dropping"].failures == ()


def test_a_step_that_bypasses_ddp_is_refused(found):
    assert "call the module that it is given" in found["bypass"]


def test_a_step_that_needs_more_of_its_module_than_ddp_passes_on_is_refused(found):
    assert "step uses .in_features of its module" in found["attribute"]


def test_a_step_may_call_forward_directly(found):
    assert found["direct"].failures == ()


def test_a_model_on_a_device_that_the_group_cannot_reach_is_refused():
    dist.init_process_group("cuda:gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        with pytest.raises(ddpsim.InputError, match=r"the model is on cpu, .*\(cuda:gloo\).*--device cpu"):
            ddpsim.validate(noisy_job, quiet_plan(WORKLOAD, CLUSTER, DdpSettings()))
    finally:
        dist.destroy_process_group()


def test_wrong_gradients_fail(found):
    assert not found["broken"].gradients_match
    assert "differs from stock DDP's" in found["broken"].failures[0]


def test_another_layout_fails(found):
    assert found["reordered"].gradients_match
    assert not found["reordered"].layout_matches
    assert not found["reordered"].passed


def test_a_missed_time_fails_only_under_a_limit(found):
    assert found["replay"].gradients_match
    assert found["replay"].layout_matches
    assert [failure.startswith("The prediction") for failure in found["replay"].failures] == [True] * 3


def test_refitting_recovers_the_interference_that_made_the_times():
    def cluster(lost_s):
        return replace(CLUSTER, contention=Contention(compute_lost=Curve(latency_s=lost_s)))

    keywords = [{}, {"bucket_cap_mb": 0.001}, {"bucket_cap_mb": 0.06}]
    measured = [(DdpSettings.parse(each), ddpsim.simulate(WORKLOAD, cluster(1e-4), **each).step_s) for each in keywords]
    assert refitted(cluster(5e-5), WORKLOAD, measured).contention.compute_lost.latency_s == pytest.approx(
        1e-4, rel=0.25
    )


@pytest.mark.gpu(count=2)
def test_validate_over_nccl():
    def on_rank():
        job = noisy_job(torch.cuda.current_device())
        real = ddpsim.validate(job, planned(job), rounds=1, deterministic=True)
        return (
            real,
            ddpsim.validate(WORKLOAD, quiet_plan(WORKLOAD, CLUSTER, DdpSettings()), rounds=1),
            dist.get_backend(),
        )

    real, replay, backend = run_on_ranks(on_rank, nproc=2, device="cuda")[0]
    assert real.failures == replay.failures == ()
    assert replay.backend == backend == "nccl"
