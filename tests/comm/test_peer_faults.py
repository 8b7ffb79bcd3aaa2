"""Plain processes, as under torchrun: no launcher is there to notice a fault or to end them."""

import json
import os
import subprocess
import sys

import pytest

TIMEOUT_S = 4
PRELUDE = f"""
import datetime, gc, json, os, sys, time, weakref
import torch, torch.distributed as dist
import ddpsim
from ddpsim_torch.comm.communicator import all_reduce
from ddpsim_torch.runtime.ddp.runtime import install_hook

rank, results = int(sys.argv[1]), {{}}
dist.init_process_group("gloo", init_method=sys.argv[2], rank=rank, world_size=3, timeout=datetime.timedelta(minutes=3))
timeout = datetime.timedelta(seconds={TIMEOUT_S})

def layers():
    return torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(6)))

def step(ddp):
    ddp(torch.ones(512)).sum().backward()

def trained(ddp):
    step(ddp), step(ddp)
    return ddp

def outcome(call):
    start_s = time.monotonic()
    try:
        call()
    except RuntimeError as error:
        return str(error), time.monotonic() - start_s
"""
FAULTS = """
from concurrent.futures import ThreadPoolExecutor

world = trained(ddpsim.wrap(layers(), deterministic=True, bucket_cap_mb=1))
hook_group, regrouped_group, call_group = (dist.new_group(timeout=timeout) for _ in range(3))
ddp = trained(ddpsim.wrap(layers(), deterministic=True, bucket_cap_mb=1, process_group=hook_group))
regrouped = torch.nn.parallel.DistributedDataParallel(layers(), process_group=regrouped_group, bucket_cap_mb=1e-6)
install_hook(regrouped, deterministic=True, groups=[[f"{i}.weight", f"{i}.bias"] for i in range(6)])
trained(regrouped)
calls = {
    "silent in backward": lambda: step(ddp),
    "silent when regrouped": lambda: step(regrouped),
    "silent in a call": lambda: all_reduce(torch.ones(9), group=call_group),
}
if rank != 2:
    with ThreadPoolExecutor(3) as pool:
        results |= zip(calls, pool.map(outcome, calls.values()))
dist.barrier()
if rank == 2:
    world.module[2].weight.register_hook(lambda gradient: os.kill(os.getpid(), 9))
results["killed"] = outcome(lambda: step(world))
print(json.dumps(results))
"""
ENDINGS = """
subgroup = dist.new_group()
ddp = trained(ddpsim.wrap(layers(), deterministic=True, process_group=subgroup))
reference = weakref.ref(subgroup)
dist.barrier()
dist.destroy_process_group(subgroup)
del ddp, subgroup
deadline = time.monotonic() + 20
while reference() is not None and time.monotonic() < deadline:
    gc.collect()
print(json.dumps({"group freed": reference() is None}))
models = [trained(ddpsim.wrap(layers(), deterministic=True, bucket_cap_mb=cap)) for cap in (1, 25)]
dist.barrier()
if rank != 0:
    dist.destroy_process_group()
"""


def run_ranks(script, folder):
    loopback = {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
    ranks = [
        subprocess.Popen(
            [sys.executable, "-c", PRELUDE + script, str(rank), (folder / "store").as_uri()],
            env=os.environ | loopback | {"OMP_NUM_THREADS": "1"},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank in range(3)
    ]
    try:
        return [(*rank.communicate(timeout=150), rank.returncode) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
            rank.wait(10)


@pytest.fixture(scope="module")
def survivors(tmp_path_factory):
    ranks = run_ranks(FAULTS, tmp_path_factory.mktemp("faults"))
    assert [status for _, _, status in ranks] == [0, 0, -9], ranks
    return [json.loads(stdout.splitlines()[-1]) for stdout, _, _ in ranks[:2]]  # Gloo prints too on torch 2.9


@pytest.mark.parametrize("case", ["silent in backward", "silent when regrouped", "silent in a call"])
def test_a_silent_peer_is_named_after_one_timeout_however_many_buckets_wait(survivors, case):
    assert any("rank 2 failed, or did not answer" in results[case][0] for results in survivors)
    assert all(results[case][1] < 3 * TIMEOUT_S for results in survivors)


def test_a_killed_peer_is_an_error_long_before_the_timeout(survivors):
    assert any("rank 2 failed" in results["killed"][0] for results in survivors)
    assert all(results["killed"][1] < 60 for results in survivors)


@pytest.mark.slow
def test_groups_are_freed_and_processes_exit_cleanly_with_models_alive(tmp_path):
    for stdout, stderr, status in run_ranks(ENDINGS, tmp_path):
        assert status == 0, stderr
        assert "Traceback" not in stderr
        assert json.loads(stdout.splitlines()[-1]) == {"group freed": True}
