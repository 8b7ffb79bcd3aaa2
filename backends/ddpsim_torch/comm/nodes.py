"""Which ranks share a machine, and so can reduce among themselves before anything crosses the network."""

import hashlib
import secrets
import socket
import weakref
from collections.abc import Hashable, Sequence

import torch
import torch.distributed as dist

from ddpsim_torch.comm.executors import executor_for
from ddpsim_torch.comm.private_groups import agree_on_token
from ddpsim_torch.comm.shards import Place

_FEWEST_RANKS_ON_SHARED_NODES = 4
_node_sizes: weakref.WeakKeyDictionary[dist.ProcessGroup, int] = weakref.WeakKeyDictionary()


def node_size_of(hosts: Sequence[Hashable]) -> int:
    """The largest subtrees of the sum that each lie on one host, given each rank's host. 1 if there is one host."""
    if len(set(hosts)) == 1:
        return 1
    size = 1
    while len(hosts) % (2 * size) == 0 and all(host == hosts[i - i % (2 * size)] for i, host in enumerate(hosts)):
        size *= 2
    return size


def locate(group: dist.ProcessGroup, device: torch.device, host: str) -> None:
    """All ranks tell each other their hosts, and the group's later reductions follow that layout.

    Under NCCL this is one all-gather, which connects a ring and not every pair. The host waits for the answer.
    """
    digest = int.from_bytes(hashlib.sha256(host.encode()).digest()[:7], "big")
    rows = torch.tensor([[digest, secrets.randbits(62)]] * group.size(), device=device)
    executor = executor_for(group, device)
    algorithms = executor.algorithms(Place(rank=group.rank(), size=group.size()))
    executor.run(algorithms.all_gather(rows.view(-1), [2] * len(rows)))
    hosts, tokens = zip(*rows.tolist(), strict=True)
    _node_sizes[group] = node_size_of(hosts)
    agree_on_token(group, tokens[0])


def place_in(group: dist.ProcessGroup, device: torch.device) -> Place:
    """All ranks call this together, because the first call on a group may `locate` them."""
    if group not in _node_sizes and group.size() >= _FEWEST_RANKS_ON_SHARED_NODES:
        locate(group, device, socket.gethostname())
    return Place(rank=group.rank(), size=group.size(), node_size=_node_sizes.get(group, 1))
