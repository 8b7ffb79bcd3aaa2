"""The DDP communication hook behind `wrap`: deterministic reduction, regrouped buckets, or both."""

import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NoReturn

import torch.distributed as dist
from torch import Tensor, nn
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from ddpsim.errors import InputError
from ddpsim_torch.base.devices import clock_for
from ddpsim_torch.base.parameters import ddp_parameters
from ddpsim_torch.base.torch_internals import (
    GradBucket,
    after_backward,
    delays_all_reduce,
    in_backward,
    uses_python_reducer,
)
from ddpsim_torch.comm import executors
from ddpsim_torch.comm.communicator import Communicator
from ddpsim_torch.comm.futures import raising
from ddpsim_torch.comm.shards import even_sizes
from ddpsim_torch.comm.sums.eager import as_real
from ddpsim_torch.runtime.base import ObservedBucket
from ddpsim_torch.runtime.ddp.fine_buckets import Arrival, Regrouper
from ddpsim_torch.runtime.ddp.reducers import BackendReducer, Launch, TreeReducer
from ddpsim_torch.runtime.microbatches.accumulation import Accumulation, BucketLayout, Segment
from ddpsim_torch.runtime.replicas import ForwardWatch

_BACKWARDS_BEFORE_REBUILD = 1
"""DDP rebuilds its buckets once, after so many passes. It takes longer only under static_graph."""


class Hook:
    """The hook's state.

    It must not refer to DDP, whose reducer holds it where the garbage collector cannot see.
    """

    def __init__(
        self,
        group: dist.ProcessGroup,
        parameters: dict[str, Tensor],
        deterministic: bool,
        groups: Sequence[Sequence[str]] | None,
    ) -> None:
        self.group, self.deterministic = group, deterministic
        self.parameters: Sequence[Tensor] = list(parameters.values())
        self.names = {parameter: name for name, parameter in parameters.items()}
        self.backward_count = 0
        self.accumulation: Accumulation | None = None
        self.observed: list[ObservedBucket] | None = None
        self._regrouper = Regrouper([[parameters[name] for name in names] for names in groups]) if groups else None
        self._reducers = {
            device: TreeReducer(group, device) if deterministic else BackendReducer(group, device)
            for device in dict.fromkeys(parameter.device for parameter in self.parameters)
        }
        self._layouts: dict[tuple[int, ...], BucketLayout] = {}
        self._layouts_are_final = False
        self.forward_watch: ForwardWatch | None = None
        self._held: list[Callable[[], None]] = []

    def __reduce__(self) -> NoReturn:
        """DDP's copies lose their hook, and would train with other bits or buckets without a word."""
        raise InputError(
            "a model wrapped with deterministic=True or fine-grained buckets cannot be copied or pickled, because it "
            "holds a process group; copy its .module and wrap that again if it is to train, or save its state_dict()"
        )

    def reduce(self, bucket: GradBucket) -> Future[Tensor]:
        if bucket.index() == 0:
            self.backward_count += 1
            self._held = []  # the last backward may have ended in an exception
            if not self._layouts_are_final:
                self._layouts.clear()
        holds = self.forward_watch is not None and self.forward_watch.has_communicated
        launch = self._hold if holds and in_backward() else self._launch
        if self._regrouper:
            future = self._regrouper.add(bucket, launch)
        else:
            future = launch(bucket.parameters(), [bucket.buffer()])
        if self.accumulation and bucket.is_last() and self.backward_count > _BACKWARDS_BEFORE_REBUILD:
            self._layouts_are_final = True
        return future

    def bucket_layouts(self) -> Sequence[BucketLayout] | None:
        return list(self._layouts.values()) if self._layouts_are_final else None

    def _hold(self, parameters: Sequence[Tensor], parts: Sequence[Tensor]) -> Future[Tensor]:
        if not self._held:
            after_backward(self._launch_held)  # before DDP's own callback, which waits for them
        arrival = Arrival(parts[0], 1)
        self._held.append(lambda: self._launch(parameters, parts).add_done_callback(arrival.count_done))
        return raising(arrival.future)

    def _launch_held(self) -> None:
        held, self._held = self._held, []
        for launch in held:
            launch()

    def _launch(self, parameters: Sequence[Tensor], parts: Sequence[Tensor]) -> Future[Tensor]:
        launch, device = Launch(parts=parts), parts[0].device
        if self.observed is not None:
            now = clock_for(device).now
            names = tuple(self.names[parameter] for parameter in parameters)
            seen = ObservedBucket(params=names, size_bytes=sum(part.nbytes for part in parts), ready=now())
            launch.on_start = lambda: setattr(seen, "start", now())
            launch.on_end = lambda: setattr(seen, "end", now())
            self.observed.append(seen)
        reducer = self._reducers[device]
        if self.accumulation and isinstance(reducer, TreeReducer):
            layout = self._layout_of(parameters, reducer.communicator)
            return reducer.launch_last_microbatch(launch, layout, self.accumulation)
        return reducer.launch(launch)

    def _layout_of(self, parameters: Sequence[Tensor], communicator: Communicator) -> BucketLayout:
        key = tuple(map(id, parameters))
        if key not in self._layouts:
            lengths = [as_real(parameter.detach()).numel() for parameter in parameters]
            offsets = itertools.accumulate(lengths, initial=0)
            segments = list(map(Segment, parameters, itertools.repeat(0), lengths, offsets))
            sizes = even_sizes(sum(lengths), communicator.size)
            self._layouts[key] = BucketLayout(communicator=communicator, segments=segments, sizes=sizes)
        return self._layouts[key]


def registered_hook(
    ddp: DistributedDataParallel, *, deterministic: bool, groups: Sequence[Sequence[str]] | None = None
) -> Hook:
    """All ranks call this right after building DDP. What it holds goes when DDP does.

    `groups` are the buckets to reduce, by parameter name, each of one dtype. Without them, DDP's own are.
    """
    parameters: dict[str, Tensor] = dict(ddp_parameters(ddp.module))
    _check_supported(ddp, parameters, "deterministic mode" if deterministic else "fine-grained bucketing")
    if groups:
        _check_groups(ddp, parameters, groups)
    hook = Hook(ddp.process_group, parameters, deterministic, groups)
    ddp.register_comm_hook(hook, Hook.reduce)
    on_streams = executors.runs_on_streams(ddp.process_group, hook.parameters[0].device)
    if ddp.find_unused_parameters and not ddp.static_graph and on_streams:
        hook.forward_watch = ForwardWatch(ddp.module)
    return hook


def _check_supported(ddp: DistributedDataParallel, parameters: dict[str, Tensor], mode: str) -> None:
    if delays_all_reduce(ddp):
        raise InputError(f"delay_all_reduce_named_params takes gradients past {mode}; leave it out")
    if uses_python_reducer(ddp):
        raise InputError(f"{mode} needs DDP's buckets; do not set torch._dynamo.config.optimize_ddp='python_reducer'")
    reduced = set(parameters.values())
    for name, module in ddp.module.named_modules():
        # DDP expects sparse gradients from these modules, and fails on any other.
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse and module.weight in reduced:
            raise InputError(f"{name or 'the model'!r} has sparse gradients, which {mode} refuses; use sparse=False")


def _check_groups(ddp: DistributedDataParallel, parameters: dict[str, Tensor], groups: Sequence[Sequence[str]]) -> None:
    """A gradient that is in no group, or a group that never fills, would leave backward waiting for ever."""
    if ddp.skip_all_reduce_unused_params:
        raise InputError("skip_all_reduce_unused_params would leave fine-grained buckets unfilled; leave it out")
    planned = Counter(name for names in groups for name in names)
    for name in planned | Counter(parameters.keys()):
        if planned[name] != (name in parameters):
            raise InputError(
                f"{name!r} is in {planned[name]} of the plan's buckets and in {int(name in parameters)} of DDP's; "
                "profile this model and plan again"
            )
    for names in groups:
        if len({(parameters[name].dtype, parameters[name].device) for name in names}) != 1:
            raise InputError(f"bucket {list(names)} needs one dtype and device; profile this model and plan again")
