"""`tune` and `run` on a script that calls `fully_shard` itself."""

import json
from pathlib import Path

import pytest
import torch

import ddpsim
from command_line import run_command
from ddpsim.data.curve import Curve

pytestmark = pytest.mark.slow

SCRIPT = str(Path(__file__).parents[1] / "scripts" / "fsdp_script.py")


def test_it_is_tuned_and_runs_under_its_plan_to_the_same_weights(tmp_path):
    tuned = run_command("tune", "-o", "out", "--nproc", "2", "--", SCRIPT, "unused.pt", cwd=tmp_path)
    assert tuned.returncode == 0, tuned.stderr[-3000:]
    assert "Where the step goes" in tuned.stdout
    assert json.loads((tmp_path / "out" / "measured-step.json").read_text())
    workload = ddpsim.Plan.load(tmp_path / "out" / "plan.json").workload
    assert (workload.accumulation_steps, workload.max_grad_norm, workload.sharding.reshard_root) == (2, 1.0, True)

    # What this machine's plan changes is up to its load, so a slow link decides. `run` cannot apply a DDP plan.
    cluster = ddpsim.Cluster(world_size=2, all_reduce=Curve(latency_s=1.0), backend="gloo")
    ends = {}
    for strategy in ("fsdp", "ddp"):
        ddpsim.plan(workload, cluster, strategy=strategy).save(tmp_path / "plan.json")
        done = run_command("run", "plan.json", "-o", "run.json", "--nproc", "2", "--", SCRIPT, "end.pt", cwd=tmp_path)
        assert done.returncode == 0, done.stderr[-3000:]
        result = json.loads((tmp_path / "run.json").read_text())
        assert (result["strategy"], result["steps"]) == ("fsdp", 8)
        ends[strategy], stayed_gathered = torch.load(tmp_path / "end.pt")
        assert stayed_gathered == (strategy == "fsdp") != any("not applied" in note for note in result["notes"])
    torch.testing.assert_close(ends["fsdp"], ends["ddp"], rtol=0, atol=0)
