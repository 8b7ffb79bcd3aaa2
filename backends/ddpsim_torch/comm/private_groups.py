"""Process groups for some of a group's ranks, which only those ranks make and only ddpsim sees.

`torch.distributed.new_group` would not do. Every rank of the world has to call it, and with
`use_local_synchronization` it still splits the world's communicator where `device_id=` was given, and it changes the
names of the groups that the program makes later. So these groups are built from the backend and the group's store.
"""

import weakref
from typing import Any

import torch
import torch.distributed as dist

from ddpsim_torch.base.sharding_internals import light_gloo_group
from ddpsim_torch.base.torch_internals import PrefixStore, Store, bare_process_group, store_of, timeout_of

_gloo_groups: "weakref.WeakKeyDictionary[dist.ProcessGroup, list[Any]]" = weakref.WeakKeyDictionary()
_tokens: "weakref.WeakKeyDictionary[dist.ProcessGroup, int]" = weakref.WeakKeyDictionary()


def agree_on_token(parent: dist.ProcessGroup, token: int) -> None:
    """All ranks give the same random number, under which later groups keep their addresses.

    torchrun keeps its store when it restarts a job, and with it the addresses of ranks that have ended.
    """
    _tokens[parent] = token


def private_store(parent: dist.ProcessGroup, name: str) -> Store:
    return PrefixStore(f"ddpsim:{_tokens.get(parent)}:{name}", store_of(parent))


def private_group(parent: dist.ProcessGroup, purpose: str, members: range, device: torch.device) -> dist.ProcessGroup:
    """Each member calls this once for each purpose. The group has the parent's timeout, and ends with the parent."""
    name = f"{parent.group_name}:ddpsim:{purpose}:{device.type}:{members.start}-{members[-1]}/{members.step}"
    store = private_store(parent, name)
    global_ranks = [dist.get_global_rank(parent, member) for member in members]
    rank, timeout = members.index(parent.rank()), timeout_of(parent, device)
    group = bare_process_group(store, name, rank, global_ranks, device, timeout)
    weakref.finalize(parent, group.shutdown)
    return group


def private_gloo_group(
    parent: dist.ProcessGroup, purpose: str, device: torch.device, *, ends_by_itself: bool = False
) -> Any:
    """Gloo's own group of the parent's ranks, whatever the parent's backend. Its timeout is that for `device`."""
    group = light_gloo_group(private_store(parent, purpose), parent.rank(), parent.size(), timeout_of(parent, device))
    if not ends_by_itself:
        _gloo_groups.setdefault(parent, []).append(group)
    return group


def private_gloo_groups() -> list[Any]:
    """Those that a rank closes when its script has ended."""
    return [group for groups in list(_gloo_groups.values()) for group in groups]
