"""Runs a Python command as local ranks, each on a private host behind a rate-limited link. The demo trains so.

The hosts reach nothing but each other, which is why `run` does not offer this for a user's script.
"""

import os
import subprocess
import sys
from collections.abc import Sequence

from ddpsim_torch.launch.links import INTERFACE, Host, create_hosts, isolated, rate_bits_per_s
from ddpsim_torch.launch.script_processes import become_python, rank_environments, run_python

_NAMESPACE = "DDPSIM_HOST_NAMESPACE"


def run_behind_links(arguments: Sequence[str], nproc: int, link: str | None) -> int:
    """The exit status of `python *arguments`, as under torchrun. With no link the ranks talk over loopback."""
    if link is None:
        return run_python(arguments, rank_environments(nproc)).status
    return subprocess.run(isolated([sys.executable, *_calling("start_ranks"), str(nproc), link, *arguments])).returncode


def start_ranks() -> None:
    nproc, link, *arguments = sys.argv[1:]
    hosts = create_hosts(int(nproc), rate_bits_per_s(link))
    # The hosts have no names, and torch warns of that at each connection.
    shared = {"MASTER_ADDR": hosts[0].address, "GLOO_SOCKET_IFNAME": INTERFACE, "TORCH_CPP_LOG_LEVEL": "ERROR"}
    environments = [
        own | shared | {_NAMESPACE: f"/proc/{os.getpid()}/fd/{host.namespace_fd}"}
        for own, host in zip(rank_environments(len(hosts)), hosts, strict=True)
    ]
    sys.exit(run_python([*_calling("enter_host"), *arguments], environments).status)


def enter_host() -> None:
    Host("", os.open(os.environ.pop(_NAMESPACE), os.O_RDONLY)).enter()
    become_python(sys.argv[1:], {})


def _calling(function: str) -> list[str]:
    return ["-c", f"import {__name__} as module; module.{function}()"]
