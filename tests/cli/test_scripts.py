"""`tune -- train.py` and `run`, on scripts that know nothing of ddpsim."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import ddpsim
from command_line import run_command, run_in_process, validation_of
from ddpsim.cli.scripts import watch_script
from ddpsim_torch.launch.script_processes import Command

SCRIPTS = Path(__file__).parents[1] / "scripts"
ODD = str(SCRIPTS / "odd_script.py")
PLAIN = [str(Path(__file__).parents[2] / "examples" / "train.py"), "--steps", "8", "--width", "128"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
slow = pytest.mark.slow

# Runs a script, and notes the buckets that its DDP model ends with.
OBSERVER = """
import json, runpy, sys
import torch

def note_buckets(module, inputs, output):
    if isinstance(module, torch.nn.parallel.DistributedDataParallel) and torch.distributed.get_rank() == 0:
        names = {parameter.data_ptr(): name for name, parameter in module.module.named_parameters()}
        buckets = module.reducer._get_zeros_like_grad_buckets()
        with open("built.json", "w") as file:
            json.dump([sorted(names[each.data_ptr()] for each in bucket.parameters()) for bucket in buckets], file)

torch.nn.modules.module.register_module_forward_hook(note_buckets)
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def torchrun(*arguments, cwd):
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    command = [*TORCHRUN, "--nproc-per-node=2", *arguments]
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)


def plan_with_several_buckets(workload, folder, **modes):
    """A link about as fast as backward, whatever the machine, makes the best plan one of several buckets."""
    link = {"latency_s": workload.backward_s / 100, "seconds_per_byte": workload.backward_s / workload.size_bytes}
    (folder / "law.json").write_text(
        json.dumps({"format": "ddpsim.cluster", "version": 1, "world_size": 2, "all_reduce": link})
    )
    plan = ddpsim.plan(workload, ddpsim.Cluster.load(folder / "law.json"), **modes)
    plan.save(folder / "plan.json")
    assert len(plan.buckets) > 2
    return plan


@pytest.fixture
def odd_workload(tmp_path):
    gradients = [{"name": f"{3 - i}.weight", "size_bytes": 4 * 64 * 64, "ready_s": 0.01 * (i + 1)} for i in range(4)]
    fields = {"format": "ddpsim.workload", "version": 1, "forward_s": 0.02, "backward_s": 0.04, "gradients": gradients}
    (tmp_path / "odd.json").write_text(json.dumps(fields))
    return ddpsim.Workload.load(tmp_path / "odd.json")


@slow
@pytest.mark.parametrize("framework", ["plain", "lightning", "accelerate", "transformers"])
def test_a_script_is_tuned_and_then_run_with_no_edit(framework, tmp_path):
    if framework != "plain":
        pytest.importorskip(framework)

    def script(name):
        if framework == "plain":
            return [*PLAIN, "--save", f"{name}.weights"]
        return [str(SCRIPTS / "framework_script.py"), framework, name]

    tune = ["tune", "-o", "results", "--rounds", "1", "--json"]
    if framework == "plain":
        tuned = torchrun("-m", "ddpsim", *tune, "--", *script("tuned"), cwd=tmp_path)
    else:
        tuned = run_command(*tune, "--nproc", "2", "--", *script("tuned"), cwd=tmp_path)
    assert validation_of(tuned)["layout_matches"]
    assert "These steps are real" in tuned.stderr
    assert "Only DDP's buckets are tuned" not in tuned.stderr
    assert not (tmp_path / "tuned.weights").exists()
    assert len(re.findall(r"^step \d", tuned.stderr, re.MULTILINE)) <= 5
    workload = ddpsim.Workload.load(tmp_path / "results" / "workload.json")
    assert (workload.accumulation_steps, workload.clips) == (2, True)

    plan = plan_with_several_buckets(workload, tmp_path)
    (tmp_path / "observer.py").write_text(OBSERVER)
    ran = run_command("run", "plan.json", "--nproc", "2", "--", "observer.py", *script("a"), cwd=tmp_path)
    assert ran.returncode == 0, ran.stderr
    assert json.loads((tmp_path / "built.json").read_text()) == [sorted(bucket.params) for bucket in plan.buckets]
    assert torchrun(*script("b"), cwd=tmp_path).returncode == 0
    torch.testing.assert_close(torch.load(tmp_path / "a.weights"), torch.load(tmp_path / "b.weights"), rtol=0, atol=0)


def test_run_replaces_the_caps_and_leaves_the_rest_to_the_script(odd_workload, tmp_path):
    plan = plan_with_several_buckets(odd_workload, tmp_path, deterministic=True)
    arguments = ["--nproc", "9", "--", "a b", "$(touch x); *", "${local_rank}", "--help", ""]
    script = ["-uW", "ignore::ImportWarning", ODD, "status", *arguments]
    ran = run_command("run", "plan.json", "-o", "run.json", "--nproc", "2", "--", *script, cwd=tmp_path)
    output = re.sub(r"(?s)^\[Gloo].*\d\n+", "", ran.stdout)  # torch 2.9 reports its connections there
    assert (ran.returncode, output) == (7, "the script's own output\n"), ran.stderr
    seen = json.loads((tmp_path / "seen.json").read_text())
    result = json.loads((tmp_path / "run.json").read_text())
    assert result.pop("step_s") > 0
    assert result == {"strategy": "ddp", "steps": 8, "predicted_s": plan.step_s, "notes": []}
    assert seen.pop("options") == ["ignore::ImportWarning"]
    assert seen == {"arguments": arguments, "bucket_view": True, "buckets": len(plan.buckets)}
    assert len(re.findall(r"Measured step: .* The plan predicted", ran.stderr)) == 1


@slow
@pytest.mark.parametrize(
    ("way", "status", "message"),
    [
        ("other model", 2, "the plan was made for another model"),
        ("comm hook", 2, "registers a comm hook of its own"),
        pytest.param("join", 2, "divide_by_initial_world_size=False", marks=slow),
        ("no ddp", 0, "the plan was not applied"),
        ("two models", 0, "the later ones run as the script builds them"),
        ("unwrapped", 0, "the ranks train apart"),
        ("fork processes", 2, "starts ranks of its own"),
    ],
)
def test_run_says_why_a_plan_cannot_be_applied(way, status, message, odd_workload, tmp_path):
    plan_with_several_buckets(odd_workload, tmp_path, deterministic=True)
    ran = run_command("run", "plan.json", "--nproc", "1", "--", ODD, way, cwd=tmp_path)
    assert (ran.returncode, message in ran.stderr) == (status, True), ran.stderr


@slow
@pytest.mark.parametrize(
    ("way", "status", "message"),
    [
        ("two models", 2, "builds several DistributedDataParallel models"),
        ("no ddp", 2, "built no DistributedDataParallel model"),
        ("fsdp", 2, "no single root module"),
        ("spawn", 2, "starts ranks of its own"),
        ("fork processes", 2, "starts ranks of its own"),
        ("unwrapped", 2, "its wrapper is never called"),
        ("no steps", 2, "ended after 0 optimizer steps"),
        ("two steps", 2, "ended after 2 optimizer steps"),
        ("crash", 1, "the script's own fault"),
    ],
)
def test_tune_says_why_a_script_cannot_be_watched(way, status, message, tmp_path):
    tuned = run_command("tune", "-o", "results", "--nproc", "1", "--", ODD, way, cwd=tmp_path)
    assert (tuned.returncode, message in tuned.stderr) == (status, True), tuned.stderr
    assert not (tmp_path / "results" / "plan.json").exists()


@slow
def test_a_step_ends_when_all_its_optimizers_have_stepped(tmp_path, capfd, monkeypatch):
    monkeypatch.chdir(SCRIPTS)
    workload = watch_script(Command.parse(["-um", "odd_script", "two optimizers"]), 1, tmp_path / "stand-ins").workload
    assert workload.optimizer_s >= 0.2
    assert re.findall(r"iteration (\d)", capfd.readouterr().err) == list("01234")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--nproc", "2", "--", "missing.py"], "there is no such script"),
        (["--nproc", "2", "--", "python3", ODD], "leave out 'python3'"),
        (["--nproc", "2", "--", "-m", "no_such_package.train"], "is not a module"),
        (["--nproc", "2", "--", "-I", ODD], "cannot start Python with '-I'"),
        (["--nproc", "2", "--", "-u", "-O"], "no script is named"),
        (["--nproc", "0", "--", ODD], "nproc is 0"),
        (["--", ODD], "this needs ranks"),
    ],
)
@pytest.mark.parametrize("command", [["run", "plan.json"], ["tune", "-o", "results"]], ids=["run", "tune"])
def test_a_bad_command_is_refused_before_anything_runs(
    command, words, message, odd_workload, tmp_path, capsys, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    plan_with_several_buckets(odd_workload, tmp_path)
    status, _, errors = run_in_process(capsys, *command, *words)
    assert (status, message in errors, "These steps are real" in errors) == (2, True, False), errors


@slow
def test_run_refuses_an_fsdp_plan_for_a_script_that_builds_ddp(tmp_path):
    path = str(tmp_path / "plan.json")
    ddpsim.plan(ddpsim.Workload.preset("gpt2"), ddpsim.Cluster.preset("ethernet-10g"), strategy="fsdp").save(path)
    done = run_command("run", path, "--nproc", "1", "--", ODD, "two steps", cwd=tmp_path)
    assert done.returncode == 2
    assert "ddpsim.prepare(model, optimizer, plan)" in done.stderr
