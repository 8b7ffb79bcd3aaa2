"""The main job through the CUDA path: on real NCCL where there is a GPU, and on Gloo under the stream checker."""

import json
import subprocess
import sys
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from ddpsim.data.plan import Plan
from ddpsim.data.validation import ValidationOptions
from ddpsim.strategies import parse_settings
from ddpsim_torch.comm.futures import future_on
from ddpsim_torch.comm.sums.reference import reference_reduction
from ddpsim_torch.jobs.loader import load_job
from ddpsim_torch.launch.launcher import run_on_ranks
from ddpsim_torch.runtime.ddp.reducers import TreeReducer
from ddpsim_torch.validation.tuner import tune_on_rank
from ddpsim_torch.validation.validator import validate_on_rank
from stream_order import checked_streams, first_deadlock

JOB = """
import torch
import ddpsim

def job():
    device = "cuda" if "nccl" in torch.distributed.get_backend() else "cpu"
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(301, 301) for _ in range(4))).to(device)
    batch = torch.randn(8, 301, generator=torch.Generator().manual_seed(torch.distributed.get_rank())).to(device)
    return ddpsim.Job(model, lambda module: module(batch).square().mean())
"""


@pytest.fixture
def job(tmp_path):
    (tmp_path / "layers.py").write_text(JOB)
    return f"{tmp_path / 'layers.py'}:job"


def by_the_definition(reducer, launch):
    flat = launch.joined()
    contributions = [torch.empty_like(flat) for _ in range(dist.get_world_size())]
    dist.all_gather(contributions, flat)
    flat.copy_(reference_reduction([each.cpu() for each in contributions], mean=True))
    future = future_on(flat.device)
    future.set_result(launch.conclude(flat))
    return future


def reference_digests(job, plan):
    with mock.patch.object(TreeReducer, "launch", by_the_definition):
        return validate_on_rank(load_job(job), plan, plan.settings, ValidationOptions(rounds=1, digests=True)).digests


def tune_under_the_checker(job, folder):
    with checked_streams() as checker:
        settings, options = parse_settings("ddp", {"deterministic": True}), ValidationOptions(rounds=1, digests=True)
        plan, validation = tune_on_rank(job, folder, settings, options)
    return validation, reference_digests(job, plan), checker.races, checker.calls


@pytest.mark.slow
@pytest.mark.cuda_model
def test_tune_on_three_ranks_under_the_checker_has_the_references_digests(job, tmp_path):
    ranks = run_on_ranks(partial(tune_under_the_checker, job, tmp_path), nproc=3, device="cpu")
    validations, references, races, calls = zip(*ranks, strict=True)
    assert not any(races), set(races[0])
    assert any("alltoall" in call.name for call in calls[0])
    assert first_deadlock(calls) is None
    assert validations[0].gradients_match
    assert validations[0].digests == references[0]
    assert len({digest for by_rank in references[0].values() for digest in by_rank}) == 1


@pytest.mark.gpu(count=4)
def test_tune_over_nccl_has_the_references_digests(job, tmp_path):
    options = ["--nproc=4", "--device=cuda", "--deterministic", "--rounds=1", "--json", "-o", tmp_path / "tuned"]
    done = subprocess.run([sys.executable, "-m", "ddpsim", "tune", job, *options], capture_output=True, text=True)
    assert done.stdout, done.stderr[-3000:]  # on a shared GPU the plan may well be slower, which is no fault here
    plan = Plan.load(tmp_path / "tuned" / "plan.json")
    reference = run_on_ranks(partial(reference_digests, job, plan), nproc=4, device="cuda")[0]
    assert json.loads(done.stdout)["validation"]["digests"] == {name: list(each) for name, each in reference.items()}
