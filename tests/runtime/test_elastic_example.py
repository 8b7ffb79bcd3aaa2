"""The example under torchrun's elastic restarts, with a node that is really killed."""

import os
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch

from trained_models import assert_same

EXAMPLE = str(Path(__file__).parents[2] / "examples" / "elastic_training.py")


@pytest.mark.slow
def test_a_job_that_loses_a_node_ends_with_the_bits_of_one_process(tmp_path):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]

    def node(ranks, *, is_host):
        # Short heartbeats, so that the lost node is soon known to be gone. The last call waits for both at the start.
        settings = f"is_host={is_host},keep_alive_interval=2,keep_alive_max_attempt=3,last_call_timeout=10"
        return [
            *("-m", "torch.distributed.run", "--nnodes=1:2", f"--nproc-per-node={ranks}", "--max-restarts=3"),
            *("--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}", f"--rdzv-conf={settings}"),
            *("--local-addr=127.0.0.1", EXAMPLE, "elastic", "--steps=6"),
        ]

    commands = {
        "survivor": node(2, is_host=1),
        "victim": [*node(1, is_host=0), "--die-in-step=4"],
        "alone": [EXAMPLE, "alone", "--steps=6", "--strategy=ddp"],
    }
    with ExitStack() as stack:
        processes = {}
        for name, command in commands.items():
            log = stack.enter_context((tmp_path / f"{name}.log").open("w"))
            environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
            process = subprocess.Popen(
                [sys.executable, *command], cwd=tmp_path, stdout=log, stderr=log, env=environment
            )
            processes[name] = stack.enter_context(process)
            stack.callback(process.terminate)
        statuses = {name: process.wait(timeout=200) for name, process in processes.items()}

    logs = "\n".join((tmp_path / f"{name}.log").read_text() for name in commands)
    assert statuses == {"survivor": 0, "victim": -signal.SIGKILL, "alone": 0}, logs
    assert "on 3 rank(s)" in logs
    assert "Starting at step 3 on 2 rank(s)" in logs
    assert_same(*(torch.load(tmp_path / name / "checkpoint.pt") for name in ("elastic", "alone")))
