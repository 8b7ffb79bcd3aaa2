"""Faults in plain functions on local ranks. Each test also sees that nothing stays behind."""

import ctypes
import os
import re
import signal
import subprocess
import sys
import time

import pytest
import torch
import torch.distributed as dist

import ddpsim
from ddpsim_torch.base.progress import report_progress
from ddpsim_torch.jobs.loader import load_job
from ddpsim_torch.launch.faults import RankState, blame
from ddpsim_torch.launch.launcher import run_on_ranks
from rank_faults import cut_link, hang_here, hang_holding_the_interpreter, kill_self, leaving_nothing

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="looks at /proc")
slow = pytest.mark.slow

TIMEOUT_S = 3
# The grace periods, with room for a busy machine. A fault that is not noticed takes an hour.
ENDS_WITHIN_S = TIMEOUT_S + 20


@pytest.fixture(autouse=True)
def our_processes(tmp_path):
    with leaving_nothing(tmp_path) as find:
        yield find


def message_of(fault, *, on=(1,), kind=ddpsim.RunError, **options):
    """Three ranks reduce, some meet the fault, and the others go on to reduce again."""

    def work():
        total = torch.ones(1, device="cuda" if dist.get_backend() == "nccl" else "cpu")
        dist.all_reduce(total)
        report_progress("fault", 0, 1)
        if dist.get_rank() in on and fault() == "return":
            return None
        dist.all_reduce(total)
        return total.item()

    started = []
    options = {"nproc": 3, "device": "cpu"} | options
    with pytest.raises(kind) as failed:
        run_on_ranks(work, timeout_s=TIMEOUT_S, on_progress=lambda *_: started.append(time.monotonic()), **options)
    assert all(time.monotonic() - start < ENDS_WITHIN_S for start in started)
    return str(failed.value)


def test_a_rank_that_raises_is_named_with_the_users_line_and_its_traceback():
    def wrong_shapes():
        torch.nn.Linear(2, 2)(torch.ones(3))

    summary, place, *traceback = message_of(wrong_shapes).splitlines()
    assert summary.startswith("rank 1 raised RuntimeError: mat1 and mat2")
    assert re.fullmatch(rf"at {re.escape(__file__)}, line \d+: torch.nn.Linear.*", place)
    assert "linear.py" in "".join(traceback)


@pytest.mark.parametrize(
    ("collectives_started", "start"),
    [
        ([8, 7, 8], "rank 1 did not arrive"),
        ([9, 12, 7, 7], "ranks 2 and 3 did not arrive"),
        ([5, -1], "rank 1 did not arrive"),
        ([5, 5], "ranks 0 and 1 made no progress"),
    ],
    ids=["one behind", "hosts that ran ahead", "never heard of", "level"],
)
def test_where_waiting_ranks_do_not_raise_the_one_furthest_behind_is_named(collectives_started, start):
    states = [RankState(collectives_started=count) for count in collectives_started]
    assert str(blame(states, TIMEOUT_S, lambda rank: "")).startswith(start)


def test_refused_input_on_a_rank_stays_one_line():
    def refuse():
        raise ddpsim.InputError("the job has nothing to train")

    assert message_of(refuse, kind=ddpsim.InputError) == "the job has nothing to train (on rank 1)"


def test_a_killed_rank_is_named_not_those_it_cut_off():
    assert message_of(kill_self, on=(2,)).startswith("rank 2 was killed by SIGKILL")


@pytest.mark.slow
def test_a_hung_rank_is_named_with_its_stack_not_those_that_timed_out():
    message = message_of(hang_here)
    assert message.startswith("rank 1 did not arrive at a collective within the timeout of 3 s")
    assert "in hang_here" in message.partition("Stack of rank 1")[2]


@pytest.mark.namespaces
@pytest.mark.slow
def test_a_cut_link_ends_the_run():
    message = message_of(cut_link, link="1gbit")
    assert message.startswith("the ranks lost contact")
    assert "all_reduce" in message


@pytest.mark.slow
def test_progress_and_collectives_keep_a_run_alive_until_every_rank_hangs():
    def work():
        for done in range(8):
            time.sleep(0.7)
            report_progress("working", done, 8)
        for _ in range(8):
            time.sleep(0.7)
            dist.barrier()
        hang_here()

    with pytest.raises(ddpsim.RunError, match=r"(?s)^ranks 0 and 1 made no progress within .* 2 s.*in hang_here"):
        run_on_ranks(work, nproc=2, device="cpu", timeout_s=2)


def stop_self():
    os.kill(os.getpid(), signal.SIGSTOP)
    hang_here()


def time_out_on_something_else():
    raise RuntimeError("DataLoader timed out after 5 seconds")


@slow
@pytest.mark.parametrize(
    ("fault", "start", "detail"),
    [
        (hang_holding_the_interpreter, "rank 1 did not arrive", "in hang_holding_the_interpreter"),
        (stop_self, "rank 1 did not arrive", "in stop_self"),
        (lambda: ctypes.string_at(0), "rank 1 was killed by SIGSEGV", "in string_at"),
        (lambda: os._exit(0), "rank 1 exited with status 0", ""),
        (lambda: sys.exit(3), "rank 1 raised SystemExit: 3", "Traceback"),
        (time_out_on_something_else, "rank 1 raised RuntimeError: DataLoader", "Traceback"),
        (lambda: "return", "rank 1 returned without joining a collective", "all_reduce"),
    ],
    ids=["holds the GIL", "stopped", "segfault", "os._exit", "sys.exit", "other timeout", "returns early"],
)
def test_rarer_faults_name_their_rank(fault, start, detail):
    message = message_of(fault)
    assert message.startswith(start)
    assert detail in message


@slow
def test_a_job_that_waits_for_a_hung_rank_while_it_builds_is_not_blamed():
    def job():
        if dist.get_rank() == 0:
            hang_here()
        dist.barrier()

    with pytest.raises(ddpsim.RunError, match=r"(?s)^rank 0 did not arrive.*in hang_here"):
        run_on_ranks(lambda: load_job(job), nproc=2, device="cpu", timeout_s=TIMEOUT_S)


@slow
def test_the_supervisors_death_ends_the_run():
    def kill_supervisor():
        os.kill(os.getppid(), signal.SIGKILL)
        hang_here()

    assert message_of(kill_supervisor) == "the process that supervises the ranks was killed by SIGKILL"


@pytest.mark.gpu(count=2)
def test_a_hung_rank_is_named_under_nccl():
    assert message_of(hang_here, nproc=2, device="cuda").startswith("rank 1 did not arrive")


CALLER = """
import signal, subprocess, sys, time
from ddpsim_torch.base.progress import report_progress
from ddpsim_torch.launch.faults import RankState, blame
from ddpsim_torch.launch.launcher import run_on_ranks

def work():
    subprocess.Popen(["sleep", "3600"])
    report_progress("started", 0, 1)
    time.sleep(3600)

signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)  # nohup ignores it
try:
    run_on_ranks(work, nproc=2, device="cpu", link=sys.argv[1] or None, on_progress=lambda *_: print(flush=True))
except KeyboardInterrupt:
    print("interrupted")
"""


@pytest.mark.parametrize(
    ("number", "link"),
    [
        (signal.SIGINT, ""),
        pytest.param(signal.SIGKILL, "1gbit", marks=[slow, pytest.mark.namespaces]),
        pytest.param(signal.SIGINT, "1gbit", marks=[slow, pytest.mark.namespaces]),
        pytest.param(signal.SIGTERM, "", marks=slow),
        pytest.param(signal.SIGHUP, "1gbit", marks=[slow, pytest.mark.namespaces]),
        pytest.param(signal.SIGKILL, "", marks=slow),
    ],
)
def test_the_ranks_end_with_their_caller(number, link, our_processes):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", CALLER, link], start_new_session=True, **pipes) as caller:
        caller.stdout.readline()
        assert len(our_processes()) >= 5  # the caller, the supervisor, the ranks and a child of rank 0
        os.killpg(caller.pid, number)  # as a terminal does
        printed, complained = caller.communicate(timeout=ENDS_WITHIN_S)
    assert printed == ("interrupted\n" if number == signal.SIGINT else "")
    assert "Traceback" not in complained
