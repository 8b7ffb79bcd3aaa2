"""`@on_ranks(size)` runs a test's body on real Gloo ranks. All such tests of a session share one launch.

The body gets a process group of its own as `group`, so one that fails midway leaves the others undisturbed. If it takes
`subgroups`, it also gets a group of the last n ranks for each smaller n.
"""

import gc
import inspect
import traceback
import warnings
from datetime import timedelta
from functools import partial

import pytest
import torch
import torch.distributed as dist

import ddpsim
from ddpsim_torch.launch.launcher import run_on_ranks

_outcomes = {}


def on_ranks(size=None):
    """Without `size`, the test's parameter of that name gives it."""

    def decorate(body):
        def test(request, **parameters):
            if request.node.nodeid not in _outcomes:
                _launch([item for item in request.session.items if hasattr(getattr(item, "function", None), "body")])
            failures = [f"On rank {rank}: {text}" for rank, text in enumerate(_outcomes[request.node.nodeid]) if text]
            if failures:
                pytest.fail("\n".join(failures), pytrace=False)

        group, *parameters = inspect.signature(body).parameters.values()
        parameters = [parameter for parameter in parameters if parameter.name != "subgroups"]
        test.__signature__ = inspect.Signature([group.replace(name="request"), *parameters])
        test.body, test.size = body, size
        return pytest.mark.timeout(1800)(test)  # the first to run waits for all

    return decorate


def _launch(items):
    cases = []
    for item in items:
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        cases.append((item.function.size or parameters["size"], partial(item.function.body, **parameters)))
    _outcomes.update({item.nodeid: ["the launch of the ranks failed"] for item in items})
    results = run_on_ranks(partial(_run, cases), nproc=max(size for size, _ in cases), device="cpu")
    _outcomes.update(zip((item.nodeid for item in items), zip(*results, strict=True), strict=True))


def _run(cases):
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", ddpsim.DdpsimWarning)
    failures = []
    for size, body in cases:
        gc.collect()
        gc.freeze()  # as in conftest.py
        group = _last_ranks(size)
        subgroups = {}
        if "subgroups" in inspect.signature(body).parameters:
            subgroups = {count: _last_ranks(count) for count in range(1, size + 1)}
            body = partial(body, subgroups=subgroups)
        failures.append(None)
        if isinstance(group, dist.ProcessGroup):
            try:
                body(group)
            except (Exception, pytest.fail.Exception):
                failures[-1] = traceback.format_exc()
        dist.barrier()
        for each in (group, *subgroups.values()):  # each has a thread that polls, and hundreds would slow all down
            if isinstance(each, dist.ProcessGroup):
                dist.destroy_process_group(each)
    return failures


def _last_ranks(count):
    """The last ones, so that ranks in the group are not those in the world."""
    return dist.new_group(list(range(dist.get_world_size()))[-count:], timeout=timedelta(seconds=30))
