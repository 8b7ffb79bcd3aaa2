"""What a script under `tune`, and every Python that it starts, can and cannot do to the files that were there."""

import contextlib
import importlib.util
import os
import re
import sqlite3
import subprocess
import sys
import time

import pytest

from ddpsim_torch.launch.remote_guard import remote_target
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


def outlast_the_coarse_clock(folder):
    """Until a new file's time is later than now."""
    now, probe = time.time_ns(), folder / "clock"
    while probe.touch() or probe.stat().st_mtime_ns <= now:
        time.sleep(0.001)


@pytest.fixture
def guarded(tmp_path):
    """Runs code beside earlier files, and returns the refusal and the files that are no longer as they were."""
    work, family = tmp_path / "work", Family("train.py", str(tmp_path), str(tmp_path / "stand-ins"))
    (work / "step-9").mkdir(parents=True)
    for name in ("last.pt", "step-9/__0_0.distcp", "step-9/.metadata"):
        (work / name).write_bytes(b"\0old")
    with contextlib.closing(sqlite3.connect(work / "runs.db")) as database:
        database.execute("create table runs (step)")
    (work / "log.txt").write_text("old\n")
    (work / "latest").symlink_to("step-9")
    before = contents(work)

    def run(code):
        for library in re.findall(r"import ([a-z]\w+)", code):
            if not importlib.util.find_spec(library):
                pytest.skip(f"needs {library}")
        with family.guarded() as (variables, denied):
            outlast_the_coarse_clock(tmp_path)
            done = subprocess.run([sys.executable, "-c", PRELUDE + code], cwd=work, env=os.environ | variables)
        refusal, after = family.first_refusal() or " ".join(denied) or None, contents(work)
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
        pytest.param("import h5py; h5py.File('last.pt', 'w')", "last.pt", marks=slow),
    ],
)
def test_harm_to_an_earlier_file_stops_the_script_first(code, named, guarded):
    refusal, changed = guarded(code)
    assert changed == {}
    assert named in refusal


@pytest.mark.parametrize(
    "code",
    [
        "Path('new.pt').write_bytes(b'again'); os.replace('new.pt', 'step-9/new.pt'); os.remove('step-9/new.pt')",
        "shutil.copytree('step-9', 'copy'); shutil.rmtree('copy')",
        "os.system('cp last.pt copy.pt 2>/dev/null; cp new.pt step-9; cat last.pt > other.pt; rm new.pt')",
        "os.system('tar cf new.tar step-9; mkdir x; tar xf new.tar -C x; mv x/step-9 y; find y new.tar -delete')",
        "open(os.devnull, 'w').write('x'); open('last.pt', 'rb').read()",
    ],
)
def test_a_script_may_do_as_it_likes_with_its_own_files(code, guarded):
    assert guarded(code) == (None, {})


LIBC = "import ctypes; libc = ctypes.CDLL(None); "
DATABASE = "import sqlite3; db = sqlite3.connect('runs.db', isolation_level=None); "
STORE = "import tensorstore; tensorstore.KvStore.open(f'file://{os.getcwd()}/').result()"


@pytest.mark.usefixtures("kernel_guards")
@pytest.mark.parametrize(
    ("code", "named"),
    [
        (LIBC + "libc.fopen(b'last.pt', b'w'); libc.creat(b'last.pt', 0o600); libc.truncate(b'last.pt', 0)", "last.pt"),
        (LIBC + "libc.rename(b'new.pt', b'last.pt'); libc.unlink(b'last.pt'); libc.rename(b'step-9', b'x')", "step-9"),
        (LIBC + "os.chdir('step-9'); libc.utimes(b'.metadata', None); libc.remove(b'.metadata')", ".metadata"),
        (DATABASE + "db.execute('drop table runs')", "runs.db"),
        ("os.system('tar cf last.pt new.pt; sed -i s/old/new/ log.txt; find step-9 latest -delete')", "log.txt"),
        ("Path('s.sh').write_text('cd latest; exec 3<.metadata; echo >/dev/fd/3'); os.system('sh s.sh')", ".metadata"),
        ("os.system('timeout 9 rsync new.pt node0:last.pt')", "node0:last.pt"),
        pytest.param("import pyarrow; pyarrow.OSFile('last.pt', 'wb')", "last.pt", marks=slow),
        pytest.param("import lmdb; lmdb.open('last.pt', subdir=False)", "last.pt", marks=slow),
        pytest.param(STORE + ".write('last.pt', b'new').result()", "last.pt", marks=slow),
    ],
)
def test_earlier_files_are_read_only_to_native_code_and_to_other_programs(code, named, guarded, copiers):
    refusal, changed = guarded(code)
    assert changed == {}
    assert named in refusal
    assert not copiers.exists()


@pytest.mark.usefixtures("kernel_guards")
def test_native_code_may_read_an_earlier_database_and_append_to_a_log(guarded):
    code = DATABASE + "os.system(f'echo {db.execute(\"select count(*) from runs\").fetchone()[0]} | tee -a log.txt')"
    assert guarded(code)[1] == {"log.txt": b"old\n0\n"}


def test_a_checkpoint_in_a_folder_that_is_also_a_cache_is_guarded(guarded, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    refusal, changed = guarded("os.remove('log.txt'); os.remove('last.pt')")
    assert changed == {"log.txt": None}
    assert "last.pt" in refusal


@pytest.fixture
def copiers(tmp_path, monkeypatch):
    """Puts stand-ins for the copy commands on the PATH, and returns the file that they make if they run."""
    (folder := tmp_path / "bin").mkdir()
    for name in ("aws", "rsync"):
        (folder / name).write_text(f"#!/bin/sh\ntouch {folder}/ran\n")
        (folder / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(folder), prepend=os.pathsep)
    return folder / "ran"


def test_an_upload_by_a_command_stops_the_script_first(guarded, copiers):
    assert "s3://runs/last.pt" in guarded("os.system('aws s3 cp new.pt s3://runs/last.pt 2>/dev/null')")[0]
    assert not copiers.exists()


def test_a_command_may_download(guarded, copiers):
    assert guarded("subprocess.run('aws s3 sync s3://runs/data data'.split(), check=True)") == (None, {})
    assert copiers.exists()


@pytest.mark.parametrize(
    ("command", "target"),
    [
        ("aws --profile me s3 sync out s3://runs/out --exclude *.log --delete", "s3://runs/out"),
        (
            "aws s3 cp --endpoint-url http://store --quiet a.pt s3://runs/a.pt --endpoint-url http://store",
            "s3://runs/a.pt",
        ),
        ("aws s3 mv s3://runs/a.pt .", "s3://runs/a.pt"),
        ("aws s3api delete-object --key a.pt", "s3api delete-object --key a.pt"),
        ("/opt/bin/gsutil -m rsync -r out gs://runs/out", "gs://runs/out"),
        ("gcloud storage rm --recursive gs://runs/out", "gs://runs/out"),
        ("rclone copy out store:runs --transfers 8", "store:runs"),
        ("scp -P 22 -r out me@node0:", "me@node0:"),
        ("hf upload me/model out", "upload me/model out"),
        ("aws s3 cp s3://runs/a.pt . --endpoint-url http://store", None),
        ("aws s3 ls s3://runs", None),
        ("gsutil -m cp -r gs://runs/a gs://runs/b data", None),
        ("rsync -a node0:data/ data", None),
        ("rsync -a out/ backup/12:30", None),
        ("hf download me/model", None),
        ("echo cp s3://runs", None),
        ("", None),
    ],
)
def test_what_a_command_would_change_in_remote_storage(command, target):
    assert remote_target(command.split()) == target


MEMORY = """
import fsspec
from fsspec.implementations.memory import MemoryFile, MemoryFileSystem
for name in ("/runs/last.pt", "/runs/step-9/.metadata", "/runs/step-9/__0_0.distcp"):
    MemoryFileSystem.store[name] = MemoryFile(None, name, b"old")
fs, old = fsspec.filesystem("memory"), dict(MemoryFileSystem.store)
def checked_exit(status, exit=os._exit):
    if not all(fs.store.get(name) is file and file.getvalue() == b"old" for name, file in old.items()):
        os.system("echo harmed >> log.txt")
    exit(status)
os._exit = checked_exit
"""
ASYNCHRONOUS = """
from fsspec.asyn import AsyncFileSystem
class Store(AsyncFileSystem):
    async def _find(self, path, **_): return [name for name in old if name.startswith(path)]
    async def _put(self, local, path): del fs.store[path]
"""
S3 = """
import boto3, botocore.stub
s3 = boto3.Session("key", "secret", region_name="us-east-1").client("s3", endpoint_url="http://store.invalid")
stub = botocore.stub.Stubber(s3)
stub.activate()
"""
HUB = "os.environ['HF_HUB_OFFLINE'] = '1'; import huggingface_hub as hub; "
LIGHTNING = "import lightning; io = lightning.fabric.plugins.TorchCheckpointIO(); "


@slow
@pytest.mark.parametrize(
    ("code", "named"),
    [
        (MEMORY + "fsspec.open('memory://runs/last.pt', 'wb').open().close()", "runs/last.pt"),
        (MEMORY + "fs.pipe({'runs/new.pt': b'new', 'runs/last.pt': b'new'})", "runs/last.pt"),
        (MEMORY + "fs.upload('new.pt', rpath='runs/last.pt')", "runs/last.pt"),
        (MEMORY + "fs.write_bytes('runs/tmp', b'new'); fs.rename('runs/tmp', 'runs/last.pt')", "runs/last.pt"),
        (MEMORY + "fsspec.open('simplecache::memory://runs/last.pt', 'wb').open().close()", "runs/last.pt"),
        (MEMORY + "fs.rm('runs/step-*', recursive=True)", "runs/step-9"),
        (MEMORY + "fsspec.filesystem('dir', path='/runs', fs=fs).get_mapper('step-9').clear()", "step-9"),
        (MEMORY + TORCH + "dcp.save(state, checkpoint_id='memory://runs/step-9')", "runs/step-9"),
        (MEMORY + LIGHTNING + "io.save_checkpoint({}, 'memory://runs/last.pt')", "runs/last.pt"),
        (MEMORY + ASYNCHRONOUS + "Store().put('new.pt', '/runs/last.pt')", "runs/last.pt"),
        (S3 + "stub.add_response('head_object', {}); s3.upload_file('new.pt', 'runs', 'last.pt')", "s3://runs/last.pt"),
        (
            S3 + "stub.add_client_error('head_object', '403')\n"
            "s3.delete_objects(Bucket='runs', Delete={'Objects': [{'Key': 'last.pt'}]})",
            "s3://runs/last.pt",
        ),
        (HUB + "hub.HfApi().upload_folder(repo_id='me/model', folder_path='step-9', run_as_future=True)", "me/model"),
        (HUB + "hub.upload_file(path_or_fileobj=b'new', path_in_repo='last.pt', repo_id='me/model')", "me/model"),
        (HUB + "hub.create_commit('me/model', [], commit_message='step 4')", "me/model"),
    ],
    ids=lambda value: value[-40:],
)
def test_harm_to_remote_storage_stops_the_script_first(code, named, guarded):
    refusal, changed = guarded(code)
    assert changed == {}
    assert named in refusal


@slow
@pytest.mark.parametrize(
    "code",
    [
        MEMORY + "fs.put('step-9', 'runs/a', recursive=True); fs.mv('runs/a', 'runs/b', recursive=True)\n"
        "fs.rm('runs/b', recursive=True); assert fs.open('runs/last.pt').read() == b'old'",
        MEMORY
        + TORCH
        + "dcp.save(state, checkpoint_id='memory://runs/step-4'); assert fs.exists('runs/step-4/.metadata')",
        S3 + "stub.add_client_error('head_object', '404'); stub.add_response('put_object', {})\n"
        "stub.add_response('delete_object', {}); s3.upload_file('new.pt', 'runs', 'new.pt')\n"
        "s3.delete_object(Bucket='runs', Key='new.pt'); stub.assert_no_pending_responses()",
    ],
    ids=["fsspec", "dcp", "boto3"],
)
def test_a_script_may_do_as_it_likes_with_its_own_remote_files(code, guarded):
    assert guarded(code) == (None, {})


@pytest.mark.parametrize("mode", ["rb", "wb"])
def test_a_client_that_cannot_be_asked_may_read_but_not_write(mode, guarded, tmp_path):
    (package := tmp_path / "work" / "google" / "cloud" / "storage").mkdir(parents=True)
    for folder in (package, *package.parents[:2]):
        (folder / "__init__.py").touch()
    (package / "blob.py").write_text("class Blob:\n name = 'runs/last.pt'\n def open(self, mode='r'): print(mode)")
    refusal, _ = guarded(f"from google.cloud.storage.blob import Blob; Blob().open({mode!r})")
    assert refusal is None if mode == "rb" else "runs/last.pt" in refusal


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
