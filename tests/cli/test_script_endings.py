"""However `run` and `tune` end, every checkpoint is whole and no rank is left."""

import json
import os
import signal
import subprocess
import sys
import time
import zipfile
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

import ddpsim

SCRIPT = str(Path(__file__).parents[1] / "scripts" / "saving_script.py")
EARLIER = b"\x80 an earlier checkpoint"
slow = pytest.mark.slow


@pytest.fixture(params=[pytest.param("ddp", marks=slow), "sharded"])
def run(request, tmp_path):
    """The words that start `run`."""
    gradients = [{"name": f"{3 - i}.weight", "size_bytes": 4 * 64 * 64, "ready_s": 0.01 * (i + 1)} for i in range(4)]
    gradients = [each | {"needed_s": 0.005 * (3 - i)} for i, each in enumerate(gradients)]
    fields = {"format": "ddpsim.workload", "version": 1, "forward_s": 0.02, "backward_s": 0.04, "gradients": gradients}
    (tmp_path / "workload.json").write_text(json.dumps(fields))
    workload, cluster = ddpsim.Workload.load(tmp_path / "workload.json"), ddpsim.Cluster.preset("ethernet-1g")
    ddpsim.plan(workload, cluster.resized(2), strategy=request.param).save(tmp_path / "plan.json")
    return ["run", "plan.json", "-o", "run.json"]


@contextmanager
def started(command, *arguments, cwd, script=SCRIPT):
    """Beside an earlier checkpoint. On leaving, the command has ended and so have its ranks."""
    (cwd / "checkpoint.pt").write_bytes(EARLIER)
    words = [sys.executable, "-m", "ddpsim", *command, "--nproc", "2", "--", script, *arguments]
    with open(cwd / "stderr", "w") as errors:
        process = subprocess.Popen(
            words,
            cwd=cwd,
            env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
            stderr=errors,
            preexec_fn=lambda: [signal.signal(each, signal.SIG_DFL) for each in (2, 3, 1)],  # a shell's & ignores them
        )
    try:
        yield process
        process.wait(120)
    finally:
        process.kill()
        left = [pid for path in cwd.glob("pid?") if is_alive(pid := int(path.read_text()))]
        for pid in left:
            os.kill(pid, signal.SIGKILL)
        print((cwd / "stderr").read_text())
    assert left == []


def is_alive(pid):
    with suppress(ProcessLookupError):
        os.kill(pid, 0)
        return True
    return False


def wait_for(process, *paths):
    while not all(path.exists() for path in paths):
        assert process.poll() is None
        time.sleep(0.02)


def is_whole(path):
    with zipfile.ZipFile(path) as archive:
        pickled = next(name for name in archive.namelist() if name.endswith("data.pkl"))
        return archive.testzip() is None and b"exp_avg" in archive.read(pickled)


@pytest.mark.parametrize(
    ("number", "way"),
    [
        (signal.SIGINT, "handler"),
        pytest.param(signal.SIGTERM, "handler", marks=slow),
        pytest.param(signal.SIGHUP, "handler", marks=slow),
        pytest.param(signal.SIGQUIT, "handler", marks=slow),
        pytest.param(signal.SIGTERM, "handler on rank 0", marks=slow),
    ],
)
def test_run_lets_the_script_save_on_a_signal_even_if_it_comes_twice(number, way, run, tmp_path):
    with started(run, way, cwd=tmp_path) as process:
        wait_for(process, tmp_path / "pid0", tmp_path / "pid1")
        process.send_signal(number)
        wait_for(process, tmp_path / "saving")
        process.send_signal(number)
    assert process.returncode == 128 + number
    assert is_whole(tmp_path / "checkpoint.pt")
    assert (
        json.loads((tmp_path / "run.json").read_text())["strategy"] == ddpsim.Plan.load(tmp_path / "plan.json").strategy
    )


@slow
def test_run_passes_on_slurms_warning_and_goes_on(run, tmp_path):
    with started(run, "handler", cwd=tmp_path) as process:
        wait_for(process, tmp_path / "pid0", tmp_path / "pid1")
        process.send_signal(signal.SIGUSR1)
        wait_for(process, tmp_path / "went on 0", tmp_path / "went on 1")
        assert is_whole(tmp_path / "checkpoint.pt")
        process.terminate()
    assert is_whole(tmp_path / "checkpoint.pt")


@slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2])
def test_run_leaves_no_rank_of_a_script_that_handles_no_signal(number, run, tmp_path):
    with started(run, "nothing", cwd=tmp_path) as process:
        wait_for(process, tmp_path / "pid0", tmp_path / "pid1")
        process.send_signal(number)
    assert process.returncode == 128 + number
    assert (tmp_path / "checkpoint.pt").read_bytes() == EARLIER or is_whole(tmp_path / "checkpoint.pt")


@slow
@pytest.mark.parametrize("way", ["atexit", "thread"])
def test_run_lets_the_script_save_its_own_classes_after_its_last_line(way, run, tmp_path):
    with started(run, way, cwd=tmp_path) as process:
        pass
    assert process.returncode == 0
    assert is_whole(tmp_path / "checkpoint.pt")


@slow
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2"])
def test_a_signal_to_tune_finishes_the_save_under_way_and_starts_none(name, tmp_path):
    number = signal.Signals[name]
    with started(["tune", "-o", "results"], "handler", "pause", cwd=tmp_path) as process:
        wait_for(process, tmp_path / "saving", tmp_path / "pid1")
        process.send_signal(number)
    assert process.returncode == 128 + number
    assert (tmp_path / "checkpoint.pt").read_bytes() == EARLIER
    assert is_whole(tmp_path / "new.pt")
    assert (tmp_path / "log0.txt").read_text().splitlines()[-1] == "step 3"


@slow
def test_tune_stops_a_script_before_it_overwrites_a_checkpoint(tmp_path):
    with started(["tune", "-o", "results"], "at once", cwd=tmp_path) as process:
        pass
    assert process.returncode == 2
    assert "was about to overwrite checkpoint.pt" in (tmp_path / "stderr").read_text()
    assert (tmp_path / "checkpoint.pt").read_bytes() == EARLIER


@slow
@pytest.mark.usefixtures("kernel_guards")
def test_tune_names_the_checkpoint_that_native_code_could_not_overwrite(tmp_path):
    script = tmp_path / "train.py"
    script.write_text("import subprocess; subprocess.run('tar cf checkpoint.pt train.py'.split(), check=True)")
    with started(["tune", "-o", "results"], cwd=tmp_path, script=script) as process:
        pass
    assert process.returncode == 2
    assert f"was kept from changing {tmp_path / 'checkpoint.pt'}" in (tmp_path / "stderr").read_text()
    assert (tmp_path / "checkpoint.pt").read_bytes() == EARLIER


@slow
def test_tune_waits_for_a_save_in_the_background_and_keeps_buffered_lines(tmp_path):
    (tmp_path / "log0.txt").write_text("earlier\n")
    with started(["tune", "-o", "results"], "background", cwd=tmp_path) as process:
        wait_for(process, tmp_path / "results" / "workload.json")
        process.terminate()
    assert is_whole(tmp_path / "new.pt")
    assert (tmp_path / "log0.txt").read_text() == "earlier\nstep 0\nstep 1\nstep 2\nstep 3\n"
