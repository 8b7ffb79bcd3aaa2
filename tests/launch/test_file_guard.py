"""What a script under `tune`, and every Python that it starts, can and cannot do to the files that were there."""

import os
import subprocess
import sys
import time

import pytest

from ddpsim_torch.launch.script_family import Family

slow = pytest.mark.slow
PRELUDE = """
import multiprocessing, os, pathlib, shutil, subprocess, sys, threading
from pathlib import Path
Path("new.pt").write_bytes(b"\\0new")
"""
TORCH = "import torch, torch.distributed.checkpoint as dcp; state = {'w': torch.ones(2)}; "


def contents(folder):
    paths = (path for path in folder.rglob("*") if not path.is_dir() or path.is_symlink())
    return {path: os.readlink(path) if path.is_symlink() else path.read_bytes() for path in paths}


@pytest.fixture
def guarded(tmp_path):
    """Runs code beside earlier files, and returns the refusal and the files that are no longer as they were."""
    work, family = tmp_path / "work", Family("train.py", str(tmp_path), str(tmp_path / "stand-ins"))
    (work / "step-9").mkdir(parents=True)
    for name in ("last.pt", "step-9/__0_0.distcp", "step-9/.metadata"):
        (work / name).write_bytes(b"\0old")
    (work / "log.txt").write_text("old\n")
    (work / "latest").symlink_to("step-9")
    before, variables = contents(work), family.variables()
    time.sleep(0.02)  # the file system's clock is coarse

    def run(code):
        done = subprocess.run([sys.executable, "-c", PRELUDE + code], cwd=work, env=os.environ | variables)
        refusal, after = family.first_refusal(), contents(work)
        assert refusal or done.returncode == 0
        return refusal, {path.name: after.get(path) for path in before if after.get(path) != before[path]}

    return run


@pytest.mark.parametrize(
    ("code", "named"),
    [
        ("open('last.pt', 'wb')", "last.pt"),
        ("open('last.pt', 'ab').write(b'more')", "last.pt"),
        ("open('latest/.metadata', 'r+b').write(b'more')", ".metadata"),
        ("os.open('log.txt', os.O_WRONLY | os.O_TRUNC)", "log.txt"),
        ("os.truncate('last.pt', 1)", "last.pt"),
        ("os.replace('new.pt', 'last.pt')", "last.pt"),
        ("Path('last.pt').rename('before.pt')", "last.pt"),
        ("shutil.move('step-9', 'step-8')", "step-9"),
        ("shutil.copy2('new.pt', 'last.pt')", "last.pt"),
        ("shutil.rmtree('step-9', ignore_errors=True)", "step-9"),
        ("Path('latest').unlink()", "latest"),
        ("Path('last.pt').touch(); os.remove('last.pt')", "last.pt"),
        ("open('log.txt', 'a').close(); os.remove('log.txt')", "log.txt"),
        ("try: os.remove('last.pt')\nexcept BaseException: pass", "last.pt"),
        ("threading.Thread(target=os.remove, args=['last.pt']).start()", "last.pt"),
        ("multiprocessing.get_context('fork').Process(target=os.remove, args=['last.pt']).start()", "last.pt"),
        ("multiprocessing.get_context('spawn').Process(target=os.remove, args=['last.pt']).start()", "last.pt"),
        ("os.system('echo rotating && rm -rf step-*')", "step-9"),
        ("os.system('cat new.pt > last.pt')", "last.pt"),
        ("subprocess.run('ln -sfn new.pt latest', shell=True)", "latest"),
        ("subprocess.run(['cp', 'new.pt', 'last.pt'])", "last.pt"),
        pytest.param(TORCH + "torch.save(state, 'last.pt')", "last.pt", marks=slow),
        pytest.param(TORCH + "torch.jit.save(torch.jit.script(torch.nn.ReLU()), 'last.pt')", "last.pt", marks=slow),
        pytest.param(TORCH + "dcp.save(state, checkpoint_id='step-9')", "step-9", marks=slow),
        pytest.param(TORCH + "dcp.async_save(state, checkpoint_id='step-9').result()", "step-9", marks=slow),
        pytest.param(TORCH + "import safetensors.torch as st; st.save_file(state, 'last.pt')", "last.pt", marks=slow),
    ],
)
def test_harm_to_an_earlier_file_stops_the_script_first(code, named, guarded):
    if "safetensors" in code:
        pytest.importorskip("safetensors")
    refusal, changed = guarded(code)
    assert changed == {}
    assert named in refusal


@pytest.mark.parametrize(
    "code",
    [
        "Path('new.pt').write_bytes(b'again'); os.replace('new.pt', 'step-9/new.pt'); os.remove('step-9/new.pt')",
        "shutil.copytree('step-9', 'copy'); shutil.rmtree('copy')",
        "os.system('cp last.pt copy.pt 2>/dev/null; cp new.pt step-9; cat last.pt > other.pt; rm new.pt')",
        "open(os.devnull, 'w').write('x'); open('last.pt', 'rb').read()",
    ],
)
def test_a_script_may_do_as_it_likes_with_its_own_files(code, guarded):
    assert guarded(code) == (None, {})


def test_a_log_may_grow(guarded):
    assert guarded("print('new', file=open('log.txt', 'a'))") == (None, {"log.txt": b"old\nnew\n"})


def test_text_that_would_replace_a_log_goes_to_a_stand_in(guarded, tmp_path):
    assert guarded("Path('log.txt').write_text('new'); assert open('log.txt').read() == 'new'") == (None, {})
    assert (tmp_path / "stand-ins" / "log.txt").read_text() == "new"


def test_the_users_own_sitecustomize_still_runs(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("print('own')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    environment = os.environ | Family("train.py").variables()
    assert subprocess.run([sys.executable, "-c", ""], env=environment, capture_output=True).stdout == b"own\n"
