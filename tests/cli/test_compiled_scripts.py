"""`tune` and `run` on a script that compiles its whole model."""

import json
from pathlib import Path

import pytest
import torch

import ddpsim
from command_line import run_command
from ddpsim.cli.scripts import watch_script
from ddpsim.data.curve import Curve
from ddpsim_torch.launch.script_processes import Command

pytestmark = pytest.mark.slow

SCRIPT = str(Path(__file__).parents[1] / "scripts" / "compiled_script.py")


def ran(plan, order, folder):
    plan.save(folder / "plan.json")
    done = run_command("run", "plan.json", "-o", "run.json", "--nproc", "2", "--", SCRIPT, order, "end.pt", cwd=folder)
    assert done.returncode == 0, done.stderr[-3000:]
    result = json.loads((folder / "run.json").read_text())
    assert (result["strategy"], result["notes"]) == (plan.strategy, [])
    return torch.load(folder / "end.pt")


@pytest.mark.parametrize(("watched", "run"), [("compile first", "wrap first"), ("wrap first", "compile first")])
def test_its_plans_run_in_pieces_in_either_order_to_the_eager_weights(watched, run, tmp_path):
    workload = watch_script(Command.parse([SCRIPT, watched, "unused.pt"]), 2, tmp_path / "aside").workload
    assert (workload.compiled, workload.accumulation_steps, workload.notes) == ("whole", 2, ())
    link = Curve(latency_s=workload.backward_s / 100, seconds_per_byte=workload.backward_s / workload.size_bytes)
    cluster = ddpsim.Cluster(world_size=2, all_reduce=link)
    plans = ddpsim.plan(workload, cluster), ddpsim.plan(workload, cluster, strategy="sharded", bucket_cap_mb=0.02)
    expected, _ = ran(plans[1], "eager", tmp_path)
    for plan in plans:
        weights, pieces = ran(plan, run, tmp_path)
        torch.testing.assert_close(weights, expected)
        assert 1 < pieces <= len(plan.buckets)
