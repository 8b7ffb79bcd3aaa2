"""What forward and backward do under DDP and not under FSDP2, added around FSDP2's own steps.

1. Before forward, the first rank's buffers are broadcast, and weights that an earlier forward left gathered are freed,
   as their shards may have changed since.
2. A parameter's hooks run on its whole, unreduced gradient.
3. A rank sends zeros for a parameter that it did not use, and one that no rank used is left without a gradient.
4. Under `no_sync` each backward still reduces, since whole gradients would take the memory that FSDP2 saves. Only
   deterministic mode, whose bits are those of DDP's order of additions, keeps them, in `p.grad` as DDP does.
5. A forward that changes a gathered weight, and a backward that builds a graph over them, are refused.
"""

import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from ddpsim.errors import InputError
from ddpsim_torch.base import fsdp_internals
from ddpsim_torch.base.fsdp_internals import Unit, base_of, local_of
from ddpsim_torch.base.module_hooks import eager, tensors_in
from ddpsim_torch.base.parameters import ddp_buffers
from ddpsim_torch.base.sharding_internals import tensor_use_count, without_subclass_overrides
from ddpsim_torch.base.torch_internals import hooks_of, in_backward, set_hooks, version_of
from ddpsim_torch.comm.communicator import Communicator
from ddpsim_torch.runtime.fsdp.dtensors import check_copies
from ddpsim_torch.runtime.fsdp.lockstep import Lockstep
from ddpsim_torch.runtime.fsdp.stand_ins import Followed, stand_in
from ddpsim_torch.runtime.fsdp.state import own_rows
from ddpsim_torch.runtime.replicas import broadcast, used_anywhere


class _RunByUs(OrderedDict[int, Any]):
    """A sharded parameter's hooks after accumulation, which FSDP2 would run again once the gradient is reduced."""

    def values(self) -> Any:
        return ()


class Trained(Followed):
    """One weight, and the hooks that the loop has put on it, before or after `prepare`."""

    def take_hooks(self, original: nn.Parameter) -> None:
        before, after = hooks_of(original)
        self._original = original
        """Hooks get this stand-in, whose `grad` is the whole gradient, and which is the same key as the shard."""
        self._before, self._after = OrderedDict() if before is None else before, [after or {}, _RunByUs()]
        self._is_connected = self.adds_to_reduced = False
        set_hooks(self.weight.sharded, (self._before, self._after[1]))

    def connect_hooks(self) -> None:
        """To the gathered parameter, before each backward. `to_empty` and `to` leave the shard with new tables."""
        before, after = hooks_of(self.weight.sharded)
        if after is not self._after[1]:
            self._before.update(before or {})
            self._after[1].update(after or {})
            set_hooks(self.weight.sharded, (self._before, self._after[1]))
        if not self._is_connected and self.weight.gathered is not None and (self._before or any(self._after)):
            self._is_connected, run = True, weakref.WeakMethod(self.after_accumulation)
            own_after = hooks_of(self.weight.gathered)[1] or OrderedDict()
            own_after[-1] = lambda _: (method := run()) and method()  # the garbage collector cannot see into hooks
            set_hooks(self.weight.gathered, (self._before, own_after))

    def after_accumulation(self) -> None:
        gathered = cast(Tensor, self.weight.gathered)
        gradient, version = gathered.grad, version_of(cast(Tensor, gathered.grad))
        for table in self._after:
            for _, hook in list(table.items()):
                hook(self._original)
        if self.adds_to_reduced and (gathered.grad is not gradient or version_of(cast(Tensor, gradient)) != version):
            raise InputError(
                f"a hook changes the accumulated gradient of {self.name!r}, but FSDP2 has reduced the earlier "
                'microbatches already; use register_hook, which sees each microbatch, or strategy="sharded"'
            )


class Passes:
    def __init__(
        self,
        model: nn.Module,
        weights: Mapping[Unit, list[Trained]],
        communicator: Communicator,
        mesh: DeviceMesh,
        *,
        broadcasts_buffers: bool,
        keeps_whole_gradients: bool,
    ) -> None:
        self._model, self._weights, self._communicator, self._mesh = model, weights, communicator, mesh
        self._all = [weight for each in weights.values() for weight in each]
        self._broadcasts_buffers, self._keeps_whole_gradients = broadcasts_buffers, keeps_whole_gradients
        self.lockstep = Lockstep(communicator.group, communicator.device, mesh)
        self.learning_rates: Callable[[], object] = list
        self._buffers_are_due = self._syncs = True
        self._in_forward = self._in_backward = self._has_unsynced = self._has_earlier = self._holds_back = False
        self._left_gathered: dict[Unit, None] = {}
        """The units whose gathered parameters the loop may have seen. Between passes those are stand-ins."""
        self._is_idle = True
        self._used: dict[Trained, bool] = {}

        vars(model).update(no_sync=self.no_sync, require_backward_grad_sync=True)
        model.register_forward_pre_hook(eager(self._before_forward), prepend=True)
        model.register_forward_hook(eager(self._after_forward))
        fsdp_internals.after_each_backward(model, self._after_backward)
        fsdp_internals.start_from_the_root(model)
        for unit in weights:
            unit.around("unshard", self._gather)
            unit.around("wait_for_unshard", self._receive)
            unit.around("post_forward", self._after_unit)
            unit.around("pre_backward", self._before_unit_backward)
            unit.around("post_backward", self._reduce)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Goes around the forward of each microbatch but the last, as under DDP."""
        state = vars(self._model)
        outer, state["require_backward_grad_sync"] = state["require_backward_grad_sync"], False
        try:
            yield
        finally:
            state["require_backward_grad_sync"] = outer

    # Forward

    def _before_forward(self, model: nn.Module, inputs: object) -> None:
        if in_backward():  # recomputed under a checkpoint
            return
        if self._in_forward or self._in_backward:
            self._recover()
        self._wake()
        check_copies()
        self._in_forward = True
        if self._broadcasts_buffers and self._buffers_are_due and (buffers := ddp_buffers(model)):
            self.lockstep.before_collective("buffers")
            broadcast(buffers, self._communicator)

    def _after_forward(self, model: nn.Module, inputs: object, output: object) -> None:
        if in_backward():
            return
        self._in_forward, syncs = False, bool(vars(model)["require_backward_grad_sync"])
        self._buffers_are_due = syncs and torch.is_grad_enabled()
        self._syncs = syncs if torch.is_grad_enabled() else self._syncs
        self._idle()
        self.lockstep.after_forward(self.learning_rates())

    def _gather(self, unit: Unit, gather: Callable[..., None], *arguments: Any, **keywords: Any) -> None:
        self._wake()
        if in_backward():
            self._begin_backward()
        if unit.needs_gather:
            self.lockstep.before_collective(f"gather {self._weights[unit][0].name}")
        gather(*arguments, **keywords)

    def _receive(self, unit: Unit, receive: Callable[[], None]) -> None:
        """The gathered parameters are made once, and could never train if that were in inference mode."""
        if unit.weights[0].gathered is None and torch.is_inference_mode_enabled():
            with torch.inference_mode(False), torch.no_grad():
                return receive()
        return receive()

    def _after_unit(self, unit: Unit, finish: Callable[..., Any], module: object, inputs: object, output: Any) -> Any:
        """FSDP2 hooks the outputs, but a view loses its hook when it is changed in place, as by `x += y`."""
        if torch.is_grad_enabled():
            given = {id(base_of(each)) for each in tensors_in(inputs)}
            bases = (base_of(each) for each in tensors_in(output) if each is not output or base_of(each) is not each)
            unit.gather_before_gradients_of([each for each in bases if each.grad_fn and id(each) not in given])
        if unit.is_gathered and not in_backward():
            self._look_for_writes(unit)
        output = finish(module, inputs, output)
        if not self._in_forward and not in_backward():  # the loop called a part of the model
            self._idle()
        return output

    def _look_for_writes(self, unit: Unit) -> None:
        """By the values, since a write through `data` leaves no other trace. A NaN counts as equal."""
        found, expected = [], []
        with torch.no_grad(), without_subclass_overrides():
            for weight in unit.weights:
                gathered, shard = cast(Tensor, weight.gathered), local_of(weight.sharded)
                if gathered.is_floating_point() and gathered.itemsize > 1 and shard.numel():
                    found.append(own_rows(gathered, self._mesh).reshape(-1))
                    expected.append(shard.reshape(-1).to(gathered.dtype))
            if found:
                self.lockstep.lost_writes.append(torch.cat(found).sub_(torch.cat(expected)).abs_().gt(0).any())

    def _idle(self) -> None:
        self._left_gathered |= {unit: None for unit in self._weights if unit.is_gathered}
        for each in self._weights_of(self._left_gathered):
            each.is_written = False
            stand_in(cast(Tensor, each.weight.gathered), each)
        self._is_idle = True

    def _wake(self) -> None:
        if self._is_idle:
            self._is_idle = False
            for each in self._weights_of(self._left_gathered):
                each.weight.gathered.__class__ = nn.Parameter
            if not in_backward():
                self.reshard()

    def reshard(self) -> None:
        for unit in self._left_gathered:
            unit.reshard()

    def _recover(self) -> None:
        """A loop may catch an error, such as running out of memory, and go on with the next batch."""
        if not fsdp_internals.forget_failed_pass(self._model):
            raise InputError(
                f"an earlier forward or backward raised, from which the FSDP2 of torch {torch.__version__} cannot go "
                'on; resume from a checkpoint, upgrade torch, or use strategy="sharded"'
            )
        self._in_forward = self._in_backward = False
        self._wake()
        for each in self._all:
            _take_whole_gradient(each)

    # Backward

    def _before_unit_backward(self, unit: Unit, begin: Callable[..., None], *arguments: object) -> None:
        if torch.is_grad_enabled():
            raise InputError(
                "a backward with create_graph=True, as for a gradient penalty, builds a graph over weights that "
                'FSDP2 frees at once; use strategy="sharded"'
            )
        begin(*arguments)

    def _begin_backward(self) -> None:
        if self._in_backward:
            return
        self._in_backward, self._used = True, {}
        self._holds_back = self._keeps_whole_gradients and not self._syncs
        if self._keeps_whole_gradients:
            cast(FSDPModule, self._model).set_requires_gradient_sync(self._syncs)
        for each in self._all:
            each.connect_hooks()
            gradient = each.weight.sharded.grad
            if gradient is not None and each.weight.gathered is not None:
                if self._holds_back and isinstance(gradient, DTensor):
                    gradient = gradient.full_tensor()
                if not isinstance(gradient, DTensor):
                    each.weight.sharded.grad = None
                    _give_whole_gradient(each, gradient)
            each.adds_to_reduced = self._has_earlier and each.weight.sharded.grad is not None

    def _reduce(self, unit: Unit, reduce: Callable[..., None], *arguments: object) -> None:
        """FSDP2 packs whichever gradients a rank has, so ranks that use different experts would add unrelated ones."""
        self._wake()
        self._begin_backward()
        weights = [each for each in self._weights[unit] if each.weight.gathered is not None]
        widened = next((found for each in weights if (found := each.weight.widened_gradient) is not None), None)
        for each in () if self._holds_back else weights:
            weight, gathered = each.weight, cast(Tensor, each.weight.gathered)
            if not gathered.numel():  # FSDP2 cannot pack it
                _take_whole_gradient(each)
                continue
            earlier = weight.sharded.grad  # a penalty on the shard may have left it in another form
            if isinstance(earlier, DTensor) and earlier.placements != weight.sharded.placements:
                weight.sharded.grad = earlier.redistribute(placements=weight.sharded.placements).contiguous()
            has_gradient = gathered.grad is not None or weight.widened_gradient is not None
            if has_gradient or gathered.requires_grad:
                self._used[each] = has_gradient or self._used.get(each, weight.sharded.grad is not None)
                if widened is not None and weight.widened_gradient is None:
                    weight.widened_gradient = torch.zeros_like(gathered, dtype=widened.dtype)
                elif not has_gradient:
                    gathered.grad = torch.zeros_like(gathered)
        if any(each in self._used for each in weights):
            unit.notice_thawed_weights()
            self.lockstep.before_collective(f"reduce {weights[0].name}")
        reduce(*arguments)
        if any(tensor_use_count(each.weight.sharded) > 1 for each in weights):
            unit.wait_for_reduction()  # a penalty's graph holds the shard, and may yet add to its gradient

    def _after_backward(self) -> None:
        self._in_backward, self._has_unsynced, self._has_earlier = False, not self._syncs, True
        try:
            self.lockstep.after_backward()
            if self._holds_back:
                for each in self._all:
                    _show_whole_gradient(each)
            elif reduced := [each for each in self._all if each in self._used]:
                used = used_anywhere([self._used[each] for each in reduced], self._communicator)
                for each, is_used in zip(reduced, used, strict=True):
                    if not is_used:
                        each.weight.sharded.grad = None
        finally:
            self._idle()

    # Between backward and the next forward

    def check_reduced(self, caller: str) -> None:
        if self._has_unsynced and any(each.weight.sharded.grad is not None for each in self._all):
            raise InputError(
                f"{caller} came after a backward under no_sync, when DDP's ranks would each have their own "
                "gradients; run the last microbatch outside no_sync"
            )

    def before_update(self, *, has_closure: bool) -> None:
        if not has_closure:
            self.check_reduced("optimizer.step()")
        check_copies()
        self.lockstep.before_collective("update")
        self._wake()  # which frees the gathered weights that the update makes old
        try:
            for each in self._weights_of(self._left_gathered):
                if cast(Tensor, each.weight.gathered).grad is not None:
                    raise InputError(
                        f"FSDP2 did not see the backward that reached {each.name!r}; have the model return its "
                        "tensors in a tuple, a list, a dictionary or a dataclass"
                    )
        finally:
            self._has_earlier = False
            self._idle()

    def _weights_of(self, units: Iterable[Unit]) -> Iterator[Trained]:
        return (each for unit in units for each in self._weights[unit])


def _take_whole_gradient(trained: Trained) -> Tensor | None:
    weight = trained.weight
    if weight.gathered is None:
        return None
    gradient = weight.gathered.grad if weight.widened_gradient is None else weight.widened_gradient
    weight.gathered.grad = weight.widened_gradient = None
    return gradient


def _give_whole_gradient(trained: Trained, gradient: Tensor) -> None:
    gathered = cast(Tensor, trained.weight.gathered)
    if gradient.dtype == gathered.dtype:
        gathered.grad = gradient
    else:
        trained.weight.widened_gradient = gradient


def _show_whole_gradient(trained: Trained) -> None:
    """As the shard's `grad`, where `zero_grad` finds it. Only through `data` may that have another dtype."""
    if (gradient := _take_whole_gradient(trained)) is not None:
        sharded = trained.weight.sharded
        if isinstance(sharded.grad, DTensor):  # a penalty's
            gradient += sharded.grad.full_tensor()
        with without_subclass_overrides():
            sharded.grad = gradient.new_empty((), dtype=sharded.dtype).expand(gradient.shape)
        sharded.grad.data = gradient
