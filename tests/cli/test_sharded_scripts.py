"""Unchanged scripts under `run` with a sharded plan, against the same scripts under torchrun."""

import json
import platform
from pathlib import Path

import pytest
import torch

import ddpsim
from command_line import run_command, torchrun
from scripts.framework_script import Regressor
from scripts.memory_script import build

SCRIPTS = Path(__file__).parents[1] / "scripts"
SCRIPT = str(SCRIPTS / "framework_script.py")
ROUNDING = 0.01
"""Of the distance that training moved the weights. A last bit can flip a 16-bit rounding, which Adam then magnifies."""

pytestmark = pytest.mark.slow


def flat(state):
    return torch.cat([each.flatten() for each in state.values()])


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize("framework", ["torch", "accelerate", "transformers", "lightning"])
def test_a_script_stays_sharded_and_trades_checkpoints_with_stock_ddp(framework, ranks, tmp_path):
    pytest.importorskip(framework)
    torch.manual_seed(0)
    model = Regressor()
    initial, optimizer = flat(model.state_dict()), torch.optim.AdamW(model.parameters())
    workload = ddpsim.profile(model, lambda module: module(torch.ones(4, 128))["loss"], optimizer=optimizer, steps=1)
    cluster = ddpsim.Cluster.preset("ethernet-1g").resized(ranks)
    ddpsim.plan(workload, cluster, strategy="sharded", bucket_cap_mb=0.1).save(tmp_path / "plan.json")

    def stock(out, *arguments):
        torchrun(ranks, SCRIPT, framework, out, *arguments, cwd=tmp_path)
        return flat(torch.load(tmp_path / f"{out}.weights"))

    def sharded(out, *arguments):
        script = [SCRIPT, framework, out, *arguments]
        done = run_command("run", "plan.json", "-o", "run.json", "--nproc", str(ranks), "--", *script, cwd=tmp_path)
        assert done.returncode == 0, done.stderr[-3000:]
        result = json.loads((tmp_path / "run.json").read_text())
        assert (result["strategy"], result["steps"], result["notes"]) == ("sharded", 5, [])
        return flat(torch.load(tmp_path / f"{out}.weights"))

    halfway = stock("stock", "--steps=5")
    assert (sharded("sharded", "--steps=5") - halfway).norm() < ROUNDING * (halfway - initial).norm()
    end = stock("stock after sharded", "--steps=10", "--resume=sharded")
    assert (sharded("sharded after stock", "--steps=10", "--resume=stock") - end).norm() < ROUNDING * (
        end - halfway
    ).norm()


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="reads Linux's counters, and sets glibc's allocator")
def test_steady_memory_is_that_of_prepare(tmp_path):
    model, optimizer = build()
    workload = ddpsim.profile(model, lambda module: module(torch.ones(8, 1024)).sum(), optimizer=optimizer, steps=1)
    cluster = ddpsim.Cluster.preset("ethernet-1g").resized(2)
    ddpsim.plan(workload, cluster, strategy="sharded", bucket_cap_mb=8).save(tmp_path / "plan.json")
    script = str(SCRIPTS / "memory_script.py")
    torchrun(2, script, "prepared", "plan.json", cwd=tmp_path)
    done = run_command("run", "plan.json", "--nproc", "2", "--", script, "adopted", cwd=tmp_path)
    assert done.returncode == 0, done.stderr[-3000:]
    assert int((tmp_path / "adopted").read_text()) == pytest.approx(int((tmp_path / "prepared").read_text()), rel=0.1)
