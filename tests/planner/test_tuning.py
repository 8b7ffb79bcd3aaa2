"""What `tune` recommends for a script, given what it measured."""

import functools
from dataclasses import replace

import pytest

import ddpsim
from ddpsim.data.validation import Speedup, Trial
from ddpsim.planner.tuning import plan_to_run, verdict_of
from ddpsim.views.describe_tuning import describe_tuning
from ddpsim.views.terminal import as_text

COMMAND = "ddpsim run plan.json -- train.py"


@functools.cache
def plans():
    """DDP's, for a script with a cap of its own, and the sharded step's."""
    workload, cluster = ddpsim.Workload.preset("resnet50"), ddpsim.Cluster.preset("ethernet-10g").resized(2)
    return ddpsim.plan(workload, cluster, bucket_cap_mb=500), ddpsim.plan(workload, cluster, strategy="sharded")


def measured(steps_s, noise=0.01, **fields):
    def speedup(name, over):
        ratio = steps_s[over] / steps_s[name]
        return Speedup(ratio, (ratio, ratio) if name == over else (ratio * (1 - noise), ratio * (1 + noise)))

    predicted = ddpsim.simulate(plans()[0].workload, plans()[0].cluster)
    trials = tuple(
        Trial(
            name=name,
            measured_s=step_s,
            interval_s=(step_s, step_s),
            speedup=speedup(name, "default").ratio,
            speedup_interval=speedup(name, "default").interval,
            plan_speedup=speedup("plan", name),
            predicted=predicted,
        )
        for name, step_s in steps_s.items()
    )
    usual = {"name": "train.py", "world_size": 2, "backend": "gloo", "rounds": 6, "rival": "your setting"}
    usual |= {"gradients_match": True, "layout_matches": True, "is_replay": True, "plan": plans()[1]}
    return ddpsim.Validation(trials=trials, **usual | fields)


@pytest.mark.parametrize(
    ("default_s", "ddp_s", "sharded_s", "fields", "opening", "written"),
    [
        (1.0, 0.9, 0.8, {}, "Use the sharded step: a step took 800.0 ms instead of 1000.0 ms, 20.0% less", "sharded"),
        (1.0, 1.0, 0.9, {}, "Use the sharded step", "sharded"),
        (1.0, 0.9, 0.895, {}, "Use DDP with the planned buckets", "ddp"),
        (1.0, 0.9, 1.2, {}, "Use DDP with the planned buckets", "ddp"),
        (0.9, 0.9, 0.9, {}, "Use DDP's default buckets", "default"),
        (1.0, 1.0, 0.995, {}, "Change nothing: the sharded step took", "own"),
        (1.0, 0.9, 0.8, {"noise": 0.3}, "Change nothing", "own"),
        (1.0, 0.9, 0.8, {"rounds": 2}, "Change nothing", "own"),
        (1.0, 1.0, 1.2, {}, "Change nothing: the sharded step ran slower", "own"),
        (1.0, 0.9, 0.8, {"failures": ("The weights differ.",)}, "Change nothing: the plan failed", "own"),
    ],
)
def test_the_verdict_the_plan_and_the_next_command_agree(default_s, ddp_s, sharded_s, fields, opening, written):
    ddp, sharded = plans()
    validation = measured(
        {"default": default_s, "best DDP plan": ddp_s, "your setting": 1.0, "plan": sharded_s}, **fields
    )
    plan = plan_to_run(validation, ddp)
    own, default = ddp.settings.with_caps(bucket_cap_mb=500), ddp.settings.with_caps()
    assert plan.settings == {"sharded": sharded.settings, "ddp": ddp.settings, "own": own, "default": default}[written]
    assert plan.step_s == pytest.approx(ddpsim.simulate(plan.workload, plan.cluster, plan).step_s)
    assert verdict_of(validation).startswith(opening)
    text = " ".join(as_text(describe_tuning(plan, validation, None, run_command=COMMAND)).split())
    assert text.count("Use ") + text.count("Change nothing") == 1
    assert (COMMAND in text) == (written != "own")
    assert "replay" in text


def test_for_a_job_another_strategy_is_offered_as_a_prediction():
    ddp, sharded = plans()
    validation = measured({"default": 1.0, "your setting": 1.0, "plan": 0.9}, plan=ddp)
    advice = replace(ddpsim.advise(ddp.workload, ddp.cluster), best=sharded)
    described = describe_tuning(ddp, validation, advice)
    assert described.code == ddp.code()
    assert described.levers[-1].startswith("Predicted: the sharded step")
