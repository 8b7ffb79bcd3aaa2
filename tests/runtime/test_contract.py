"""Every habit of `habits.py` gives stock DDP's result under every strategy, or is refused by name on all ranks."""

import warnings

import pytest
import torch
from torch.distributed.fsdp import FSDPModule

import ddpsim
from habits import HABITS, Loop, whole
from on_ranks import on_ranks

WAYS = {
    "ddp, deterministic": ("ddp", {"deterministic": True, "bucket_cap_mb": 0.001}),
    "sharded": ("sharded", {"bucket_cap_mb": 0.001}),
    "sharded, deterministic": ("sharded", {"deterministic": True}),
    "fsdp": ("fsdp", {}),
    "fsdp, deterministic, kept gathered": ("fsdp", {"deterministic": True, "reshard_after_forward": False}),
}
_under_stock_ddp = {}


def outcome(name, group, strategy=None, keywords=None):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        seen = HABITS[name](loop := Loop(HABITS[name].model, group, strategy, keywords))
    return whole({"seen": seen, "state": loop.model.state_dict()})


def assert_close(found, expected, tolerance, path=""):
    if isinstance(expected, dict | list):
        keys = expected.keys() if isinstance(expected, dict) else range(len(expected))
        assert (found.keys() if isinstance(found, dict) else range(len(found))) == keys, path
        for key in keys:
            assert_close(found[key], expected[key], tolerance, f"{path}[{key!r}]")
    elif isinstance(expected, torch.Tensor | float):
        torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance, msg=lambda text: f"{path}: {text}")
    else:
        assert found == expected, path


@pytest.mark.parametrize("way", [pytest.param(way, marks=pytest.mark.slow) if "," in way else way for way in WAYS])
@pytest.mark.parametrize("name", HABITS)
@on_ranks(2)
def test_a_habit_trains_as_under_stock_ddp(group, name, way):
    habit, (strategy, keywords) = HABITS[name], WAYS[way]
    if name not in _under_stock_ddp:
        _under_stock_ddp[name] = outcome(name, group)
    refusal = habit.refusals.get(strategy)
    if strategy == "fsdp" and "raised" in name and not hasattr(FSDPModule, "reset_iter_state"):
        refusal = "cannot go on"
    if refusal:
        with pytest.raises(ddpsim.InputError, match=refusal):
            outcome(name, group, strategy, keywords)
    else:
        assert_close(outcome(name, group, strategy, keywords), _under_stock_ddp[name], habit.tolerance)
