"""Runs the `ddpsim` command."""

import json
import os
import subprocess
import sys
from unittest.mock import patch

import pytest

from ddpsim.cli.app import main


def run_in_process(capsys, *arguments):
    """The exit status, stdout and stderr."""
    with patch.object(sys, "argv", ["ddpsim", *arguments]), pytest.raises(SystemExit) as ended:
        main()
    return ended.value.code, *capsys.readouterr()


def run_command(*arguments, cwd):
    """With any GPUs hidden, because the tests' jobs are on the CPU."""
    command, environment = [sys.executable, "-m", "ddpsim", *arguments], os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)


def validation_of(done):
    """From `--json`, with every check passed. Which layout ran faster is up to the machine, and so is the status."""
    assert done.stdout, done.stderr[-3000:]
    result = json.loads(done.stdout)
    validation = result.get("validation", result)
    assert validation["failures"] == []
    assert done.returncode == (validation["outcome"] == "slower") == (not validation["passed"]), done.stderr[-3000:]
    return validation


def torchrun(ranks, *script, cwd):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command, environment = [*launcher, f"--nproc-per-node={ranks}", *script], os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
