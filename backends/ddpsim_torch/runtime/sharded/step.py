"""The sharded step: DDP's all-reduce split in two, with the optimizer between the halves.

1. During backward, each bucket is reduce-scattered as soon as its gradients are complete (`reduction.py`).
2. On entering `optimizer.step()`, the ranks meet, and check that the script has done the same on all of them. Where it
   has not, DDP's replicas would drift apart, which one sharded copy cannot do.
3. The optimizer updates this rank's shard (`optimizer.py`).
4. The buckets are all-gathered in the opposite order, which is the order in which forward needs them. Nothing waits
   for a bucket until someone uses one of its weights (`guards.py`, `weights.py`).

It runs under a DistributedDataParallel whose reducer it replaces. `prepare` and `ddpsim run` differ only in how they
start it, and in what happens when a loop cannot be sharded.
"""

import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from signal import Signals
from typing import Any

import torch
from torch import Tensor, nn, optim
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from ddpsim.errors import InputError, RunError
from ddpsim.strategies.sharded import ShardedSettings
from ddpsim_torch.base.checksums import Summed, checksum_of
from ddpsim_torch.base.devices import Stamp, clock_for, on_device_of
from ddpsim_torch.base.live_ddp import sharded_parameters
from ddpsim_torch.base.module_hooks import UncopiedHook, eager
from ddpsim_torch.base.sharding_internals import ReducerStandIn, rebuild_reducer
from ddpsim_torch.base.signals import signals_deferred
from ddpsim_torch.base.training_state import is_elementwise, is_shardable, optimized_tensors
from ddpsim_torch.comm.communicator import Communicator
from ddpsim_torch.comm.peers import peers_of
from ddpsim_torch.runtime.checkpoints import State
from ddpsim_torch.runtime.replicas import wait
from ddpsim_torch.runtime.sharded.gradients import ShardedGradient
from ddpsim_torch.runtime.sharded.guards import Gather
from ddpsim_torch.runtime.sharded.masters import Masters
from ddpsim_torch.runtime.sharded.meetings import Meetings
from ddpsim_torch.runtime.sharded.optimizer import ShardedOptimizer, redirected
from ddpsim_torch.runtime.sharded.ownership import ShardedBucket, real_vector, sharded_buckets
from ddpsim_torch.runtime.sharded.proxies import digest, intercept_assignments
from ddpsim_torch.runtime.sharded.reduction import Reduction
from ddpsim_torch.runtime.sharded.state import OptimizerState
from ddpsim_torch.runtime.sharded.weights import Weights

Group = Mapping[str, nn.Parameter]

live_steps: "weakref.WeakSet[ShardedStep]" = weakref.WeakSet()


class ShardedStep:
    """One rank's state. The wrapper and the optimizer hold it. All ranks build it together, from equal replicas."""

    def __init__(
        self,
        ddp: DistributedDataParallel,
        optimizer: optim.Optimizer,
        groups: Sequence[Group],
        settings: ShardedSettings,
        on_fall_back: Callable[[str], None] | None = None,
    ) -> None:
        """`groups` are the buckets in launch order. Without `on_fall_back`, what cannot be sharded is refused."""
        self.model, self.optimizer, self.settings = ddp.module, optimizer, settings
        self._ddp, self._on_fall_back = weakref.ref(ddp), on_fall_back
        self._reason: str | None = None
        self.is_active = True
        group, device = ddp.process_group, next(iter(groups[0].values())).device
        self.communicator = Communicator(group, device, fixed_order=settings.deterministic)
        # On the group itself, a loss that is all-reduced for logging would wait for all the gathers.
        self._gatherer = Communicator(group, device, channel="gathers")
        wait(self._gatherer.all_gather(torch.zeros(self.communicator.size, device=device)))  # connects
        peers = peers_of(self.communicator.group, device)
        intercept_assignments()

        trained = [each for members in groups for each in members.values()]
        self._in_ddp_order = sorted(
            trained, key={each: i for i, each in enumerate(self.model.parameters())}.__getitem__
        )
        self._param_dtype = getattr(torch, settings.param_dtype) if settings.param_dtype else None
        buckets, frozen = self._build_buckets(groups)
        self.buckets = buckets
        self._gathered = [bucket for bucket in reversed(buckets) if bucket.parameters[0] in self._sharded]
        # Nothing short of reading them all finds a write through `data`, NumPy or a kernel.
        self._summed = Summed(bucket.weights for bucket in self._gathered)
        self._gatherer.hold([bucket.weights for bucket in buckets])  # the model may be dropped during a gather

        self._meetings = Meetings(peers, may_fall_back=on_fall_back is not None, give_up=self._give_up)
        self.reduction = Reduction(self.model, buckets, self._gathered, settings, self.communicator, self._meetings)
        self.reduction.may_take_more_memory = on_fall_back is not None
        self.reduction.usage_differs = ddp.find_unused_parameters
        self.reduction.on_end = self._after_backward
        self.weights = Weights(self.model, self._gathered, overlaps=settings.overlap_gathers)
        self.masters = Masters(self.model, [*buckets, *frozen], peers, self._param_dtype)
        self._hooks, self._optimizer_hooks = ExitStack(), ExitStack()
        if self._gathered:
            self.state = OptimizerState(optimizer, self._gathered, peers)
            self.state.changes(thorough=False)
            self.state.take_changes(was_changed=True)
            self._updater = ShardedOptimizer(optimizer, self._gathered, self.state)
            self._optimizer_hooks.enter_context(self.state.hooks)
            self._optimizer_hooks.enter_context(optimizer.register_step_pre_hook(eager(self._before_step)))
            self.state.shelf.publish()
        self.masters.shelf.publish()

        ReducerStandIn(ddp, eager(self.reduction.arm), self._for_stock_reducer)
        self._hooks.enter_context(ddp.register_forward_pre_hook(_WrapperHook(self._before_forward)))
        self._hooks.enter_context(ddp.register_forward_hook(_WrapperHook(self._after_forward)))
        self._meetings.meet([0])  # every shelf is there before anyone fetches
        live_steps.add(self)
        sharded_parameters[self] = trained

    def _build_buckets(self, groups: Sequence[Group]) -> tuple[list[ShardedBucket], list[ShardedBucket]]:
        """Those that are reduced, and those of the frozen weights that `param_dtype` rounds."""
        self._sharded = set(optimized_tensors(self.optimizer)) if is_shardable(self.optimizer) else set()
        split = [
            {name: each for name, each in group.items() if (each in self._sharded) == is_sharded}
            for group in groups
            for is_sharded in (True, False)
        ]
        reduced, trained = [group for group in split if group], set(self._in_ddp_order)
        others = {name: each for name, each in self.model.named_parameters() if each not in trained}
        self._frozen = {name: each for name, each in others.items() if not each.requires_grad}
        rounded = [{name: each} for name, each in others.items() if self._param_dtype and each.is_floating_point()]
        buckets = sharded_buckets(
            [*reduced, *rounded],
            cut=is_elementwise(self.optimizer) or not self._sharded,
            rank=self.communicator.rank,
            ranks=self.communicator.size,
            param_dtype=self._param_dtype,
        )
        return buckets[: len(reduced)], buckets[len(reduced) :]

    # Forward and backward

    def _before_forward(self, is_compiled: bool) -> None:
        # Under no_grad, transformer layers would take a guarded weight as a reason to leave their fast path.
        if not (torch.is_grad_enabled() or self.model.training):
            self.weights.wait()
        self.weights.compiled.begin_wrapper(is_compiled=is_compiled)

    def _after_forward(self, output: object) -> None:
        self.weights.compiled.end_wrapper()
        if torch.is_grad_enabled():
            self.weights.wait()  # those that forward did not use
            self.reduction.follow(output)

    def _after_backward(self) -> None:
        if self._reason:
            self.fall_back(self._reason)

    # The optimizer's step

    def _before_step(self, optimizer: optim.Optimizer, args: Any, kwargs: State) -> Any:
        return redirected(optimizer, args, kwargs, eager(self._update))

    def _update(self) -> list[State]:
        """Signal handlers wait, since one that saved a checkpoint now would mix two steps."""
        with signals_deferred() as handled, torch.no_grad(), on_device_of(self.model):
            if self.is_active:  # the closure's backward may have fallen back
                self.weights.wait()
                self._meet(handled)
            if self._reason:
                self._make_optimizer_whole()
                if not self._meetings.is_backward_awaited:
                    self.fall_back(self._reason)
                return self.optimizer.param_groups
            exposed, used = [], set()
            for number, part in enumerate(self._updater.parts):
                updated = self._updater.update(number, self.reduction.round)
                torch.autograd.graph.increment_version([self.reduction.parameters[index] for index in updated])
                used.update(updated)
                exposed += [gather for bucket in part if (gather := self._gather(bucket))]
            for shelf in (self.state.shelf, self.masters.shelf, self.reduction.shelf):
                shelf.publish()
            self.state.list_new_state(used, self.communicator.group, anew=self._updater.has_other_switches())
            for gather in exposed:
                gather.wait()
        return self._updater.groups_left()

    def _meet(self, handled: Sequence[Signals]) -> None:
        self.masters.pass_on_writes()
        fault = self._own_fault()
        # A whole gradient is rounded to param_dtype, and must not replace its shards for having been read.
        gradients, state = self._findings(thorough=self._param_dtype is not None)
        weights = checksum_of(self._summed.sums()) if self.communicator.size > 1 else 0
        findings = [gradients, state, weights, digest(self._updater.settings()), bool(fault)]
        try:
            met = self._meetings.before_step(findings, handled)
        except RunError:
            if not self._on_fall_back:
                raise
            return self._give_up("another rank has ended, and this one goes on")
        if met is None:
            return None
        (*largest, is_faulty), (*smallest, _) = met
        if is_faulty:
            return self._give_up(fault or "another rank has changed its model in a way that cannot be sharded")
        if largest[3] != smallest[3]:
            return self._give_up("the optimizer's settings, such as its learning rate, differ between the ranks")
        if largest != smallest:
            gradients, state = self._findings(thorough=True)
            if reason := self._difference(*self._meetings.meet([gradients, state, weights])):
                return self._give_up(reason)
        self.state.take_changes(was_changed=state != digest([]))
        return self.masters.take_changes()

    def _findings(self, *, thorough: bool) -> tuple[int, int]:
        changes = self.state.changes(thorough=thorough) + self.masters.changes(thorough=thorough)
        return digest(self._updater.gradients(self.reduction.round, thorough=thorough)), digest(changes)

    def _difference(self, largest: Sequence[int], smallest: Sequence[int]) -> str | None:
        gradients = "the script has changed the gradients differently on different ranks"
        if self.reduction.has_unreduced:
            gradients = (
                "optimizer.step() came after a backward whose gradients no other rank has seen, because it ran under "
                "no_sync, bypassed the wrapper, or was the second of one forward"
            )
        reasons = (gradients, "the optimizer's state differs between the ranks", "the ranks' weights differ")
        return next(
            (reason for reason, *both in zip(reasons, largest, smallest, strict=True) if both[0] != both[1]), None
        )

    def _own_fault(self) -> str | None:
        if not all(bucket.take_back_weights() for bucket in self._gathered):
            return "a weight has got another shape, dtype or device, or memory that the script shares"
        thawed = (name for name, each in self._frozen.items() if each.requires_grad and each.grad is not None)
        if not self._on_fall_back and (name := next(thawed, None)):
            return f"{name!r} was frozen when the model was prepared, so no rank reduces its gradient"
        return None

    def _gather(self, bucket: ShardedBucket) -> Gather | None:
        """Sends this rank's updated shard to the others. Returns the gather if it must be waited for right away."""
        observed = self.reduction.observed
        stamps = bucket.stamps(observed.gathers) if observed else {}
        future = self._gatherer.all_gather(real_vector(bucket.weights), bucket.real_sizes, **stamps)
        finish = partial(_wait_on_host, future, self._gatherer.event())
        if observed:
            finish = partial(_stamped, finish, clock_for(bucket.weights.device).now, observed.waits)
        return self.weights.expect(bucket, finish)

    # Leaving

    def _give_up(self, reason: str) -> None:
        if not self._on_fall_back:
            raise InputError(
                f"{reason}. The sharded step keeps one copy of the optimizer for all ranks, and has changed no weight; "
                'have every rank do the same, or train with strategy="ddp"'
            )
        self._reason = self._reason or reason

    def _for_stock_reducer(self) -> DistributedDataParallel | None:
        reason = "the script uses DDP's own reducer, as join(), static_graph and communication hooks do"
        if not self._on_fall_back:
            raise InputError(f'{reason}, and the sharded step has none; train with strategy="ddp"')
        self.fall_back(reason)
        return self._ddp()

    def _make_optimizer_whole(self) -> None:
        self.weights.wait()
        for parameter in self.reduction.parameters:
            if isinstance(parameter.grad, ShardedGradient):
                parameter.grad = parameter.grad.source.resolve()
        if self._gathered:
            self.state.make_whole()
        self._optimizer_hooks.close()

    def fall_back(self, reason: str) -> None:
        """Goes on as stock DDP, with the same values. It starts no collective."""
        if self.is_active:
            with signals_deferred():
                self._reason = reason
                self._make_optimizer_whole()
                self._stop()
                if ddp := self._ddp():
                    rebuild_reducer(ddp, self._in_ddp_order)
            assert self._on_fall_back
            self._on_fall_back(reason)

    def release(self) -> None:
        """Leaves a plain model with finished weights, and a plain optimizer with no state."""
        self.weights.wait()
        for parameter, master in self.masters.of.items():
            parameter.data = master.read().to(parameter.device)
        for parameter in self.reduction.parameters:
            parameter.grad = None
        self.optimizer.state.clear()
        self._stop()

    def _stop(self) -> None:
        self.is_active = False
        for hooks in (self._hooks, self._optimizer_hooks, self.masters.hooks):
            hooks.close()
        self.reduction.remove_hooks()
        self.weights.release()
        live_steps.discard(self)
        del sharded_parameters[self]


class _WrapperHook(UncopiedHook):
    """Calls a method outside any compiled graph, and tells it whether the wrapper is being compiled."""

    def __init__(self, method: Callable[..., None]) -> None:
        self._method = eager(method)

    def __call__(self, ddp: nn.Module, inputs: object, *output: object) -> None:
        self._method(*output or [torch.compiler.is_compiling()])


def _wait_on_host(future: Future[Tensor], event: Any) -> None:
    """The guards come off afterwards, so having one stream wait would leave readers on other streams unordered."""
    wait(future)
    if event is not None:
        event.synchronize()


def _stamped(finish: Callable[[], None], now: Callable[[], Stamp], waits: list[tuple[Stamp, Stamp]]) -> None:
    before = now()
    finish()
    waits.append((before, now()))
