"""Master weights: under `param_dtype` the model holds rounded weights, and each rank the exact ones of its shard.

`state_dict()` gives the exact weights, and `load_state_dict` takes them. An element that the script has written in the
model, as by clamping, counts instead of its master: it is the one that no longer equals the rounded master.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ddpsim_torch.base.module_hooks import EagerOnlyHook, OwnHook, is_scripted
from ddpsim_torch.base.sharding_internals import after_state_dict
from ddpsim_torch.base.torch_internals import own_parameters, tree_map_only
from ddpsim_torch.comm.peers import Peers
from ddpsim_torch.runtime.checkpoints import State
from ddpsim_torch.runtime.sharded.ownership import ShardedBucket
from ddpsim_torch.runtime.sharded.proxies import described
from ddpsim_torch.runtime.sharded.state_tensors import StateSource, StateTensor


class Master(StateSource):
    parameter: nn.Parameter
    is_being_filled = False
    """From `torch.distributed.checkpoint.load` until the next use, the master is newer than the model."""
    _as_lent: object = None

    def read(self) -> Tensor:
        if self.is_being_filled:
            return super().read()
        if self.whole is None:
            return self.with_writes(self.fetch())
        self.pass_on_writes()
        self.whole.copy_(self.with_writes(self.whole if self.is_loaded else self.fetch().to(self.whole.device)))
        self._as_lent = self._as_lent and described(self.whole)
        return self.whole

    def resolve(self) -> Tensor:
        whole = super().resolve()
        self._as_lent = described(whole)
        return whole

    def with_writes(self, exact: Tensor) -> Tensor:
        return _with_writes(exact, self.parameter.detach().to(exact.device))

    def pass_on_writes(self) -> None:
        """A script may write to a weight through its `state_dict()`, as `torch.distributed.checkpoint.load` does."""
        if self.is_being_filled:
            self.parameter.detach().copy_(self.read())
            self.is_being_filled, self.is_loaded = False, self.whole is not None
        if self.whole is not None and self._as_lent and self._as_lent != (now := described(self.whole)):
            self.parameter.detach().copy_(self.whole)
            self._as_lent, self.is_loaded = now, True

    def own(self) -> Tensor:
        if self.is_being_filled:
            return super().own()
        return _with_writes(super().own(), self.piece.of(self.parameter.detach()).to(super().own().device))

    def list_boxes(self, *, to_fill: bool) -> None:
        if to_fill:
            self.is_being_filled, self._as_lent = True, None
            self._touched.add(self)
        super().list_boxes(to_fill=to_fill)

    def forget_whole(self) -> None:
        super().forget_whole()
        self._as_lent = None


class Masters:
    def __init__(
        self, model: nn.Module, buckets: Sequence[ShardedBucket], peers: Peers, dtype: torch.dtype | None
    ) -> None:
        self._peers, self._touched = peers, set[Any]()
        self.shelf = peers.shelf(buckets[0].weights.device)
        self.shelf.items["master"] = {}
        self.of: dict[Tensor, Master] = {}
        for bucket in (bucket for bucket in buckets if bucket.has_master):
            for parameter, piece in zip(bucket.parameters, bucket.pieces, strict=True):
                master = Master(self.shelf, ("master", piece.index), piece, piece.like, parameter.device, self._touched)
                master.parameter, master.is_vector, self.of[parameter] = parameter, True, master
                self.shelf.items["master"][piece.index] = bucket.updated[piece.place]
        self.hooks = ExitStack()
        for module in model.modules():
            if held := {name: self.of[each] for name, each in own_parameters(module).items() if each in self.of}:
                self.hooks.enter_context(after_state_dict(module, OwnHook(module, partial(self._show, held))))
                load = OwnHook(module, partial(self._load, held))
                self.hooks.enter_context(module.register_load_state_dict_pre_hook(load))
        if self.of:
            self.hooks.enter_context(after_state_dict(model, OwnHook(model, lambda *_: peers.check_alive())))
            self.hooks.enter_context(model.register_forward_pre_hook(EagerOnlyHook(model, self.pass_on_writes)))
            # As under FSDP2, the model and each repeated block get their inputs in the weights' dtype.
            for module in (model, *_blocks(model)):
                self.hooks.enter_context(module.register_forward_pre_hook(partial(_cast, dtype), with_kwargs=True))

    def pass_on_writes(self, *inputs: object) -> None:
        for master in self._touched:
            master.pass_on_writes()

    def changes(self, *, thorough: bool) -> list[object]:
        """As for the optimizer's state."""
        masters = sorted(
            (each for each in self._touched if each.whole is not None), key=lambda master: master.piece.index
        )
        values = [(master, described(master.read())) for master in masters]
        return [
            (master.piece.index, value)
            for master, value in values
            if not thorough or value != described(master.with_writes(master.fetch()))
        ]

    def take_changes(self) -> None:
        for master in self._touched:
            self.shelf.items["master"][master.piece.index].copy_(master.own())
            master.forget_whole()
        self._touched.clear()

    @staticmethod
    def before_update(bucket: ShardedBucket) -> None:
        bucket.updated.copy_(_with_writes(bucket.updated, bucket.weights[bucket.shard]))

    def _show(self, held: dict[str, Master], state: State, prefix: str, *details: object) -> None:
        for name, master in held.items():
            if state.get(prefix + name, master.parameter) is not master.parameter:  # as it is under keep_vars
                state[prefix + name] = StateTensor.of(master).for_state_dict()

    def _load(self, held: dict[str, Master], state: State, prefix: str, *details: object) -> None:
        """The stock method then rounds the value into the model."""
        for name, master in held.items():
            value = state.get(prefix + name)
            if isinstance(value, Tensor) and value.shape == master.shape:
                master.pass_on_writes()
                state[prefix + name] = whole = value.source.read() if isinstance(value, StateTensor) else value
                if getattr(value, "source", None) is not master:
                    master.forget_whole()
                    master.assign(whole.detach().to("cpu", master.dtype, copy=True))
                    master.is_loaded = True
                    master.is_being_filled = False


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost modules that stand in a list and have weights."""
    for child in module.children():
        is_listed = isinstance(module, nn.ModuleList | nn.Sequential) and not isinstance(child, nn.ModuleList)
        if not is_listed:
            yield from _blocks(child)
        elif any(True for _ in child.parameters()) and not is_scripted(child):
            yield child


def _cast(dtype: torch.dtype | None, module: nn.Module, *inputs: Any) -> Any:
    return tree_map_only(Tensor, lambda each: each.to(dtype) if each.is_floating_point() else each, inputs)


def _with_writes(exact: Tensor, rounded: Tensor) -> Tensor:
    return torch.where(rounded == exact.to(rounded.dtype), exact, rounded)
