"""`tune` and `run` on a script that calls `fully_shard` itself."""

import json
from pathlib import Path

import pytest
import torch

import ddpsim
from command_line import run_command, torchrun
from ddpsim.data.curve import Curve

pytestmark = pytest.mark.slow

SCRIPT = str(Path(__file__).parents[1] / "scripts" / "fsdp_script.py")
FRAMEWORKS = str(Path(SCRIPT).with_name("fsdp_framework_script.py"))
SLOW_LINK = ddpsim.Cluster(world_size=2, all_reduce=Curve(latency_s=1.0), backend="gloo")


def test_it_is_tuned_and_runs_under_its_plan_to_the_same_weights(tmp_path):
    tuned = run_command("tune", "-o", "out", "--nproc", "2", "--", SCRIPT, "unused.pt", cwd=tmp_path)
    assert tuned.returncode == 0, tuned.stderr[-3000:]
    assert "Where the step goes" in tuned.stdout
    assert json.loads((tmp_path / "out" / "measured-step.json").read_text())
    workload = ddpsim.Plan.load(tmp_path / "out" / "plan.json").workload
    assert (workload.accumulation_steps, workload.max_grad_norm, workload.sharding.reshard_root) == (2, 1.0, True)

    # What this machine's plan changes is up to its load, so a slow link decides. `run` cannot apply a DDP plan.
    ends = {}
    for strategy in ("fsdp", "ddp"):
        ddpsim.plan(workload, SLOW_LINK, strategy=strategy).save(tmp_path / "plan.json")
        done = run_command("run", "plan.json", "-o", "run.json", "--nproc", "2", "--", SCRIPT, "end.pt", cwd=tmp_path)
        assert done.returncode == 0, done.stderr[-3000:]
        result = json.loads((tmp_path / "run.json").read_text())
        assert (result["strategy"], result["steps"]) == ("fsdp", 8)
        ends[strategy], stayed_gathered = torch.load(tmp_path / "end.pt")
        assert stayed_gathered == (strategy == "fsdp") != any("not applied" in note for note in result["notes"])
    torch.testing.assert_close(ends["fsdp"], ends["ddp"], rtol=0, atol=0)


@pytest.mark.parametrize(
    ("framework", "tying"), [("accelerate", "untied"), ("transformers", "tied"), ("lightning", "untied")]
)
def test_a_frameworks_fsdp_is_recorded_and_runs_under_a_plan_to_the_same_weights(framework, tying, tmp_path):
    pytest.importorskip(framework)
    pytest.importorskip("transformers")
    from scripts.fsdp_framework_script import MAX_NORM, MICROBATCHES, llama

    script = [FRAMEWORKS, framework, tying]
    tuned = run_command("tune", "-o", "out", "--nproc", "2", "--", *script, "unused.pt", cwd=tmp_path)
    assert tuned.returncode == 0, tuned.stderr[-3000:]
    workload = ddpsim.Plan.load(tmp_path / "out" / "plan.json").workload
    sizes = {name: each.nbytes for name, each in llama(tied=tying == "tied").named_parameters()}
    assert {each.name: each.size_bytes for each in workload.gradients} == sizes
    assert (workload.accumulation_steps, workload.max_grad_norm) == (MICROBATCHES, MAX_NORM)

    plan = ddpsim.plan(workload, SLOW_LINK, strategy="fsdp")
    plan.save(tmp_path / "plan.json")
    simulated = ddpsim.simulate(workload, SLOW_LINK, strategy="fsdp")
    assert len(simulated.gathers) - len(plan.gathers) == 3 + (framework == "accelerate")  # layers, its embedding
    done = run_command("run", "plan.json", "--nproc", "2", "--", *script, "planned.pt", cwd=tmp_path)
    assert done.returncode == 0, done.stderr[-3000:]
    torchrun(2, *script, "stock.pt", cwd=tmp_path)
    (planned, stays), (stock, stayed) = (torch.load(tmp_path / name) for name in ("planned.pt", "stock.pt"))
    torch.testing.assert_close(planned, stock, rtol=0, atol=0)
    assert (stays, stayed) == (True, False)
