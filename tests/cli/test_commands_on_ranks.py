import json
import os
import re
import shutil
from pathlib import Path

import pytest

import ddpsim
from command_line import run_command, run_in_process, validation_of
from ddpsim.cli.tuning import TUNE_FILES, _results_in

JOBS = """
import os

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel


def job():
    print("building the model")
    model = nn.Sequential(nn.Linear(32, 256), nn.ReLU(), nn.Linear(256, 32))
    return model, lambda module: module(torch.randn(4, 32)).sum()


def fails_under_ddp():
    model, step = job()

    def failing(module):
        if isinstance(module, DistributedDataParallel):
            raise OverflowError("the loader ran dry")
        return step(module)

    return model, failing


def blocks_its_output():
    os.mkdir("blocked.json")
    return job()


def frozen():
    model, step = job()
    return model.requires_grad_(False), step
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("commands")
    (folder / "jobs.py").write_text(JOBS)
    (folder / "broken.py").write_text("import a_module_that_is_not_installed\n")
    return folder


@pytest.fixture(scope="module")
def tuned(folder):
    done = run_command("tune", "jobs.py:job", "-o", "out", "--nproc", "2", "--rounds", "1", "--json", cwd=folder)
    validation_of(done)
    return done


def test_tune_prints_only_json_and_writes_every_stage(folder, tuned):
    result = json.loads(tuned.stdout)
    assert result["advice"]["options"][0]["strategy"] == "ddp"
    assert len({digest for each in result["validation"]["digests"].values() for digest in each}) == 1
    assert ddpsim.Plan.load(folder / "out/plan.json").ddp_kwargs() == result["plan"]["ddp_kwargs"]
    assert len(os.listdir(folder / "out")) == 5
    assert "building the model" in tuned.stderr


@pytest.mark.slow
def test_a_missed_time_exits_with_1_under_max_error(folder, tuned):
    arguments = ("validate", "out/workload.json", "out/plan.json", "--nproc", "2", "--rounds", "1")
    done = run_command(*arguments, "--deterministic", "--max-error", "0", cwd=folder)
    assert done.returncode == 1
    assert done.stdout.startswith("Failed: The prediction for plan is off")
    assert "Predicted" in done.stdout
    assert "Digest" in done.stdout


@pytest.mark.slow
def test_a_refit_turns_assumed_values_into_measured_ones(folder, tuned):
    assert (
        run_command("plan", "out/workload.json", "ethernet-1g", "--world-size", "2", "-o", "p", cwd=folder).returncode
        == 0
    )
    done = run_command(
        "validate", "jobs.py:job", "p", "--nproc", "2", "--rounds", "1", "--refit", "c", "--json", cwd=folder
    )
    trials = validation_of(done)["trials"]
    plan, cluster = ddpsim.Plan.load(folder / "p"), ddpsim.Cluster.load(folder / "c")
    assert plan.cluster.assumed
    assert not cluster.assumed
    assert "Timing again" in done.stderr
    assert trials[2]["predicted_s"] == ddpsim.simulate(plan.workload, cluster, plan).step_s


@pytest.mark.slow
def test_tune_keeps_its_finished_stages_when_a_later_one_fails(folder):
    done = run_command("tune", "jobs.py:fails_under_ddp", "-o", "partial", "--nproc", "1", cwd=folder)
    assert done.returncode == 1
    assert "OverflowError: the loader ran dry" in done.stderr
    assert sorted(os.listdir(folder / "partial")) == ["cluster.json", "plan.json", "workload.json"]


@pytest.mark.slow
def test_a_failed_tune_leaves_an_earlier_run_whole_and_the_next_one_replaces_it(folder, tuned):
    def contents(name):
        return {path.name: path.read_bytes() for path in (folder / name).glob("*.*")}

    shutil.copytree(folder / "out", folder / "reused")
    done = run_command("tune", "jobs.py:fails_under_ddp", "-o", "reused", "--nproc", "1", cwd=folder)
    assert done.returncode == 1
    assert re.search(r"OverflowError: the loader ran dry\s+at \S*jobs.py, line", done.stderr)
    assert f"are in {Path('reused', 'unfinished')}" in done.stderr
    assert contents("reused") == contents("out")
    assert sorted(contents("reused/unfinished")) == ["cluster.json", "plan.json", "workload.json"]

    with _results_in(folder / "reused", None) as apart:
        assert not os.listdir(apart)
        for name in TUNE_FILES:
            (apart / name).write_text("new")
    assert sorted(os.listdir(folder / "reused")) == sorted(TUNE_FILES)
    assert set(contents("reused").values()) == {b"new"}


@pytest.mark.slow
def test_profile_runs_the_example_job(folder):
    example = Path(__file__).parents[2] / "examples" / "my_job.py"
    done = run_command("profile", f"{example}:job", "--steps", "1", "--ddp", "static_graph=True", cwd=folder)
    assert done.returncode == 0, done.stderr
    workload = ddpsim.Workload.load(folder / "workload.json")
    assert (workload.name, workload.ddp_kwargs["static_graph"]) == ("my_job.py:job", True)


@pytest.mark.parametrize(
    ("job", "message"),
    [
        ("broken.py:job", "broken.py, line 1"),
        pytest.param("jobs.py:frozen", "nothing to train", marks=pytest.mark.slow),
    ],
)
def test_a_bad_job_gives_status_2_and_no_traceback(folder, job, message):
    done = run_command("profile", job, "-o", "never.json", cwd=folder)
    assert done.returncode == 2
    assert message in done.stderr
    assert "Traceback" not in done.stderr
    assert not (folder / "never.json").exists()


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        ("profile job.py:job -o job.py", "job.py"),
        ("profile job.py:job -o link", "job.py"),
        ("profile workload.json", "workload.json"),
        ("tune workload.json -o . --nproc 2", "workload.json"),
        ("validate job.py:job plan.json --refit job.py --nproc 2", "job.py"),
    ],
)
def test_a_jobs_own_file_is_not_overwritten(tmp_path, monkeypatch, capsys, arguments, name):
    monkeypatch.chdir(tmp_path)
    Path(name).write_text(JOBS)
    Path("link").symlink_to(name)
    status, _, complained = run_in_process(capsys, *arguments.split())
    assert status == 2
    assert "is also an input" in complained
    assert Path(name).read_text() == JOBS


@pytest.mark.slow
def test_a_result_that_can_no_longer_be_written_is_still_printed(folder):
    done = run_command("profile", "jobs.py:blocks_its_output", "-o", "blocked.json", "--json", cwd=folder)
    assert done.returncode == 2
    assert "error: blocked.json: is a folder" in done.stderr
    assert json.loads(done.stdout)["format"] == "ddpsim.workload"


def test_tune_refuses_its_flags_before_it_runs_a_script(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("train.py").write_text("open('ran', 'w')")
    status, _, complained = run_in_process(capsys, "tune", "-o", "out", "--nproc=2", "--link=fast", "--", "train.py")
    assert status == 2
    assert "link is 'fast'" in complained
    assert os.listdir() == ["train.py"]


@pytest.mark.slow
def test_selftest_prints_its_report(folder):
    done = run_command("selftest", "--nproc", "2", cwd=folder)
    assert done.returncode == 0, done.stderr
    assert "passed" in done.stdout
    assert "FAILED" not in done.stdout
