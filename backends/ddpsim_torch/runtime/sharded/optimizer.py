"""Makes the user's own optimizer update only this rank's shard.

The optimizer stays the same object, with the same groups and parameters, so schedulers, `GradScaler` and `zero_grad`
see what they always did. Only while its `step` runs do the groups list this rank's pieces instead. A piece that is a
whole tensor is the parameter itself, and a cut one is a vector over the same memory. `optimizer.state` holds the
state of those pieces and nothing else.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate, compress, pairwise
from types import MethodType
from typing import Any, NoReturn

import torch
from torch import Tensor, optim

from ddpsim.errors import InputError
from ddpsim_torch.base.groups import from_all_ranks
from ddpsim_torch.base.torch_internals import (
    mark_as_seen_by_schedulers,
    note_step_for_schedulers,
    step_without_hooks,
)
from ddpsim_torch.base.training_state import is_elementwise
from ddpsim_torch.runtime.checkpoints import on_cpu
from ddpsim_torch.runtime.sharded.ownership import Piece, ShardedBucket, shaped_like
from ddpsim_torch.runtime.sharded.state_shards import OwnedElsewhere, StateShard, refuse_as_whole
from ddpsim_torch.runtime.sharded.step import ShardedStep

PART_ENDS = (1 / 32, 1 / 4)
"""An elementwise optimizer works in three parts, cut at these shares of the bytes. One part's gathers hide the next."""

State = dict[str, Any]
_REPLACED = ("step", "state_dict", "load_state_dict", "__getstate__")


@dataclass(frozen=True, kw_only=True)
class _Owned:
    piece: Piece
    tensor: Tensor
    """What the optimizer updates."""


class ShardedOptimizer:
    """Replaces the optimizer's `step` and its saving and loading, on that one instance."""

    def __init__(self, optimizer: optim.Optimizer, step: ShardedStep) -> None:
        self._optimizer, self._step = optimizer, step
        self._owned: dict[Tensor, _Owned] = {
            piece.parameter: _Owned(piece=piece, tensor=piece.parameter if piece.is_whole else piece.within(shard))
            for bucket in step.gathered
            for shard in [bucket.weight_shard]
            for piece in bucket.pieces
        }
        self._parts = _in_parts(step.gathered) if is_elementwise(optimizer) else [step.gathered]
        self._frozen = {each: name for name, each in step.model.named_parameters() if not each.requires_grad}
        self._keep_own_state(optimizer.state)

        def sharded_step(optimizer: optim.Optimizer, closure: Callable[[], Any] | None = None, **options: Any) -> Any:
            return self._update(closure, options)

        hooked = optim.Optimizer.profile_hook_step(sharded_step)  # the user's hooks run around the whole of it
        mark_as_seen_by_schedulers(hooked)
        self._replaced = {name: vars(optimizer)[name] for name in _REPLACED if name in vars(optimizer)}
        methods = (MethodType(hooked, optimizer), self._state_dict, self._load_state_dict, refuse_as_whole)
        vars(optimizer).update(zip(_REPLACED, methods, strict=True))

    @staticmethod
    def of(optimizer: optim.Optimizer) -> "ShardedOptimizer | None":
        owner = getattr(optimizer.state_dict, "__self__", None)
        return owner if isinstance(owner, ShardedOptimizer) else None

    def restore(self) -> None:
        for name in _REPLACED:
            vars(self._optimizer).pop(name, None)
        vars(self._optimizer).update(self._replaced)
        self._optimizer.state.clear()

    def _update(self, closure: Callable[[], Any] | None, options: dict[str, Any]) -> Any:
        note_step_for_schedulers(self._optimizer)
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._step.check_reduced("optimizer.step()")
        self._step.wait_for_weights()  # those that forward did not use
        exposed = []
        with torch.no_grad():
            self._check_parameters()
            for part in self._parts:
                with self._showing(part, unsharded=part is self._parts[-1]):
                    step_without_hooks(self._optimizer)(self._optimizer, **options)
                exposed += [gather for bucket in part if (gather := self._step.gather(bucket))]
        for gather in exposed:
            gather.wait()
        self._mark_started()
        return loss

    def _check_parameters(self) -> None:
        for parameter, name in self._frozen.items():
            if parameter.grad is not None and parameter.requires_grad:
                raise InputError(
                    f"{name!r} was frozen when the model was prepared, so no rank reduces its gradient; "
                    "prepare the model with it unfrozen, and freeze it afterwards for as long as you need"
                )
        for bucket in self._step.gathered:
            for parameter in bucket.parameters:
                if parameter.data_ptr() != bucket.address_of(parameter) and parameter.numel():
                    if (parameter.dtype, parameter.device) != (bucket.weights.dtype, bucket.weights.device):
                        raise InputError("the model's dtype or device has changed; convert it before prepare")
                    bucket.adopt(parameter)  # after `parameter.data = ...`, or an RNN's flatten_parameters

    @contextmanager
    def _showing(self, buckets: Sequence[ShardedBucket], *, unsharded: bool) -> Iterator[None]:
        """Lists this rank's pieces of the buckets in the groups, and perhaps the tensors that are in no bucket."""
        shown = {piece.parameter: self._owned[piece.parameter] for bucket in buckets for piece in bucket.pieces}
        groups, state = self._optimizer.param_groups, self._optimizer.state
        listings: list[State] = [
            {key: group[key] for key in ("params", "param_names") if key in group} for group in groups
        ]
        gradients = [(owned.tensor, owned.tensor.grad) for owned in shown.values()]
        cut = [(parameter, owned.tensor) for parameter, owned in shown.items() if owned.tensor is not parameter]
        try:
            state.update({tensor: state.pop(parameter) for parameter, tensor in cut if parameter in state})
            for owned in shown.values():
                gradient = self._step.own_gradient(owned.piece)
                whole = gradient is not None and owned.piece.is_whole
                owned.tensor.grad = shaped_like(gradient, owned.tensor) if whole else gradient  # type: ignore[arg-type]
            for group, listing in zip(groups, listings, strict=True):
                kept = [
                    each in shown or (unsharded and each not in self._step.placeholders) for each in group["params"]
                ]
                group.update({key: list(compress(entries, kept)) for key, entries in listing.items()})
                group["params"] = [shown[each].tensor if each in shown else each for each in group["params"]]
            yield
        finally:
            state.update({parameter: state.pop(tensor) for parameter, tensor in cut if tensor in state})
            for group, listing in zip(groups, listings, strict=True):
                group.update(listing)
            for tensor, gradient in gradients:
                tensor.grad = gradient

    def _mark_started(self) -> None:
        """`get_state_dict` makes an optimizer without state take a step, which all ranks must take or none."""
        self._optimizer.state.setdefault(self._step.gathered[0].parameters[0], {})

    # State

    def whole_state_dict(self) -> State:
        """All ranks call this, and get what one process would save, on the CPU. It travels bucket by bucket."""
        unsharded = (each for each in self._listed() if each not in self._step.placeholders)
        whole = {each: on_cpu(self._optimizer.state.get(each, {})) for each in unsharded}
        for bucket in self._step.gathered:
            own = [on_cpu(self._state_of(parameter)) for parameter in bucket.parameters]
            shares = zip(*from_all_ranks(own, self._step.group), strict=True)
            for parameter, states in zip(bucket.parameters, shares, strict=True):
                whole[parameter] = _joined([state for state in states if state], parameter)
        state_dict = self._stock_state_dict({each: whole[each] for each in self._listed() if whole.get(each)})
        return {key: value if key == "state" else on_cpu(value) for key, value in state_dict.items()}

    def _state_dict(self) -> State:
        """This rank's shards, for `torch.distributed.checkpoint`. They refuse to be read or saved in any other way."""
        state: dict[Tensor, State] = {}
        for parameter in self._listed():
            if parameter in self._owned:
                piece = self._owned[parameter].piece
                state[parameter] = {key: _as_shard(value, piece) for key, value in self._state_of(parameter).items()}
            elif parameter in self._step.placeholders:
                state[parameter] = OwnedElsewhere()
            elif self._optimizer.state.get(parameter):
                state[parameter] = self._optimizer.state[parameter]
        return self._stock_state_dict(state)

    def _load_state_dict(self, state_dict: State) -> None:
        """Takes a whole state, or the shards that `state_dict` returned on this rank."""
        keys = [key for group in state_dict["param_groups"] for key in group["params"]]
        parameter_of = dict(zip(keys, self._listed(), strict=False))  # the optimizer reports a mismatch itself
        state = {key: self._own_share(parameter_of.get(key), each) for key, each in state_dict["state"].items()}
        type(self._optimizer).load_state_dict(self._optimizer, state_dict | {"state": _without_empty(state)})
        if state:
            self._mark_started()

    def _keep_own_state(self, whole: Mapping[Tensor, State]) -> None:
        own = {each: self._own_share(each, state) for each, state in whole.items()}
        self._optimizer.state = defaultdict(dict, _without_empty(own))
        if whole:
            self._mark_started()

    def _own_share(self, parameter: Tensor | None, state: State) -> State:
        if parameter not in self._owned:
            return {} if parameter in self._step.placeholders else state
        piece = self._owned[parameter].piece
        if isinstance(state, OwnedElsewhere):
            refuse_as_whole()
        return {key: _cut(value, piece) for key, value in state.items()}

    def _stock_state_dict(self, state: dict[Tensor, State]) -> State:
        own = self._optimizer.state
        others = {key: on_cpu(value) for key, value in own.items() if not isinstance(key, Tensor)}  # such as a counter
        self._optimizer.state = defaultdict(dict, state | others)
        try:
            return type(self._optimizer).state_dict(self._optimizer)
        finally:
            self._optimizer.state = own

    def _state_of(self, parameter: Tensor) -> State:
        return self._optimizer.state.get(parameter, {}) if parameter in self._owned else {}

    def _listed(self) -> list[Tensor]:
        return [parameter for group in self._optimizer.param_groups for parameter in group["params"]]


def _in_parts(buckets: Sequence[ShardedBucket]) -> list[Sequence[ShardedBucket]]:
    ends_bytes = list(accumulate(bucket.size_bytes for bucket in buckets))
    stops = {bisect_left(ends_bytes, share * ends_bytes[-1]) + 1 for share in PART_ENDS}
    return [buckets[start:stop] for start, stop in pairwise(sorted({0, *stops, len(buckets)}))]


def _without_empty(state: dict[Any, Any]) -> dict[Any, Any]:
    return {key: each for key, each in state.items() if not isinstance(each, dict) or each}


def _is_per_element(value: object) -> bool:
    """Of an elementwise optimizer, whose other state is scalar."""
    return isinstance(value, Tensor) and value.dim() > 0


def _cut(value: Any, piece: Piece) -> Any:
    if isinstance(value, StateShard):
        return value.own_values(piece)
    if piece.is_whole or not _is_per_element(value):
        return value
    if value.shape != piece.parameter.shape:
        _refuse_shape(value, piece.parameter)
    return piece.of(value).clone()


def _as_shard(value: Any, piece: Piece) -> Any:
    return StateShard(value, piece) if _is_per_element(value) else value


def _joined(states: Sequence[State], parameter: Tensor) -> State:
    """From the states of a parameter's pieces, in rank order."""
    if len(states) < 2:
        return states[0] if states else {}
    return {
        key: shaped_like(torch.cat([state[key] for state in states]), parameter) if _is_per_element(value) else value
        for key, value in states[0].items()
    }


def _refuse_shape(value: Tensor, parameter: Tensor) -> NoReturn:
    raise InputError(
        f"the optimizer has state of shape {tuple(value.shape)} for a parameter of shape {tuple(parameter.shape)}; "
        "load the state that was saved for this model, with the same parameter groups"
    )
