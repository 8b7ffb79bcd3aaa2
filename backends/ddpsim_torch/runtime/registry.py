"""The runtime of each strategy, by the name that `ddpsim.strategies` gives it."""

from ddpsim.data.settings import Settings
from ddpsim.errors import InputError
from ddpsim_torch.runtime.base import AnyRuntime
from ddpsim_torch.runtime.ddp.runtime import DdpRuntime
from ddpsim_torch.runtime.fsdp.runtime import FsdpRuntime
from ddpsim_torch.runtime.sharded.adoption import Adoption, why_not_adoptable
from ddpsim_torch.runtime.sharded.runtime import ShardedRuntime

__all__ = ["RUNTIMES", "Adoption", "runtime_class", "why_not_adoptable"]

RUNTIMES: dict[str, type[AnyRuntime]] = {"ddp": DdpRuntime, "sharded": ShardedRuntime, "fsdp": FsdpRuntime}


def runtime_class(settings: Settings) -> type[AnyRuntime]:
    if settings.strategy not in RUNTIMES:
        raise InputError(f"the {settings.strategy!r} strategy can only be simulated; train with {', '.join(RUNTIMES)}")
    return RUNTIMES[settings.strategy]
