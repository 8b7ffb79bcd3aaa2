"""A checkpoint that one rank saves under the sharded step is whole however the other ranks end, or is not begun."""

import multiprocessing
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import ddpsim
from ddpsim_torch.base.signals import signals_deferred
from ddpsim_torch.launch.script_processes import ENDING_SIGNALS, WARNING_SIGNALS
from trained_models import built, state_alone, train

STEPS = 2


def save(optimizer, folder):
    torch.save(optimizer.state_dict(), folder / "last.pt")


def after_the_other_has_returned(module, optimizer, folder):
    rank = dist.get_rank()
    dist.destroy_process_group()
    if rank == 0:
        time.sleep(1.5)
        save(optimizer, folder)


def after_the_other_has_raised(module, optimizer, folder):
    if dist.get_rank():
        raise KeyboardInterrupt
    with pytest.raises(ddpsim.RunError):
        module(0).backward()
    save(optimizer, folder)


def on_a_signal_that_the_other_does_not_handle(module, optimizer, folder):
    dist.barrier()
    if dist.get_rank() == 0:
        time.sleep(0.3)
    signal.raise_signal(signal.SIGTERM)


def in_a_forked_child(module, optimizer, folder):
    if dist.get_rank() == 0:
        state = optimizer.state_dict()
        if not (child := os.fork()):
            torch.save(state, folder / "last.pt")
            os._exit(0)
        os.waitpid(child, 0)
    train(module, optimizer, dist.group.WORLD, [STEPS])


def after_the_other_was_killed(module, optimizer, folder):
    module.wait_for_weights()
    dist.barrier()
    if dist.get_rank():
        time.sleep(0.2)
        signal.raise_signal(signal.SIGKILL)
    time.sleep(1)
    with pytest.raises(ddpsim.RunError, match="rank 1 has ended"):
        save(optimizer, folder)


ENDINGS = {
    after_the_other_has_returned: [0, 0],
    after_the_other_has_raised: [0, 1],
    on_a_signal_that_the_other_does_not_handle: [0, -signal.SIGTERM],
    in_a_forked_child: [0, 0],
    after_the_other_was_killed: [0, -signal.SIGKILL],
}


def run_rank(rank, ending, folder):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    module, optimizer = ddpsim.prepare(*built(), strategy="sharded", deterministic=True)
    if rank == 0:
        signal.signal(signal.SIGTERM, lambda *_: save(optimizer, folder))
    train(module, optimizer, dist.group.WORLD, STEPS)
    ending(module, optimizer, folder)


def run_forked_ranks(root):
    """From a process of its own, since pytest's has threads."""
    built(), ddpsim.prepare  # imported once
    for ending in ENDINGS:
        (folder := root / ending.__name__).mkdir()
        (folder / "last.pt").write_text("earlier")
        fork = multiprocessing.get_context("fork")
        ranks = [fork.Process(target=run_rank, args=(rank, ending, folder), daemon=True) for rank in range(2)]
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join(60)
        (folder / "statuses").write_text(str([rank.exitcode for rank in ranks]))


def start(*arguments):
    path = os.pathsep.join([str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])])
    environment = os.environ | {"PYTHONPATH": path, "GLOO_SOCKET_IFNAME": "lo"}
    return subprocess.Popen([sys.executable, __file__, *map(str, arguments)], env=environment)


def assert_saved(folder):
    """Up to rounding, since this process has more threads than a rank."""
    expected = state_alone(2, STEPS)["optimizer"]["state"]
    torch.testing.assert_close(torch.load(folder / "last.pt")["state"], expected, rtol=1e-3, atol=1e-6)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("endings")
    assert start(root).wait() == 0
    return root


@pytest.mark.parametrize("ending", ENDINGS)
def test_rank_zero_saves(root, ending):
    folder = root / ending.__name__
    assert (folder / "statuses").read_text() == str(list(map(int, ENDINGS[ending])))
    if ending is after_the_other_was_killed:
        assert (folder / "last.pt").read_text() == "earlier"
    else:
        assert_saved(folder)


@pytest.mark.slow
def test_a_script_that_ends_waits_for_a_save_on_another_rank(tmp_path):
    assert [rank.wait() for rank in [start(tmp_path, rank) for rank in range(2)]] == [0, 0]
    assert_saved(tmp_path)


if __name__ == "__main__":
    if len(sys.argv) == 2:
        run_forked_ranks(Path(sys.argv[1]))
    else:
        run_rank(int(sys.argv[2]), after_the_other_has_returned, Path(sys.argv[1]))


@pytest.mark.parametrize("number", [*ENDING_SIGNALS, *WARNING_SIGNALS, signal.SIGXCPU, signal.SIGURG], ids=repr)
def test_no_handler_of_a_launchers_signal_runs_inside_an_update(number):
    """A rank that left halfway would never send its new weights, and nobody could save."""
    events = []
    earlier = signal.signal(number, lambda *_: events.append("handled"))
    try:
        with signals_deferred():
            signal.raise_signal(number)
            events.append("updated")
    finally:
        signal.signal(number, earlier)
    assert events == ["updated", "handled"]
