"""The optimizer's state in the sharded step.

Each rank keeps the state of its own pieces on a shelf. The user's optimizer lists a `StateTensor` for every tensor of
every parameter, so its stock `state_dict`, pickling and `optimizer.state[p]` work on one rank alone. What a script
loads, sets or changes there stays whole until the next step, when the ranks compare it and cut it.
"""

import weakref
from collections.abc import Sequence
from contextlib import ExitStack
from operator import is_
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, optim

from ddpsim.errors import InputError
from ddpsim_torch.base.groups import from_all_ranks
from ddpsim_torch.base.training_state import is_elementwise, optimized_tensors
from ddpsim_torch.comm.peers import Peers
from ddpsim_torch.runtime.checkpoints import State
from ddpsim_torch.runtime.sharded.ownership import Piece, ShardedBucket
from ddpsim_torch.runtime.sharded.proxies import described
from ddpsim_torch.runtime.sharded.state_tensors import StateSource, StateTensor


class OptimizerState:
    def __init__(self, optimizer: optim.Optimizer, buckets: Sequence[ShardedBucket], peers: Peers) -> None:
        self._optimizer, self._peers, self._device = optimizer, peers, buckets[0].weights.device
        self._pieces: dict[Tensor, Piece] = {
            each: piece for b in buckets for each, piece in zip(b.parameters, b.pieces, strict=True)
        }
        self._parameters = {piece.index: parameter for parameter, piece in self._pieces.items()}
        self.shelf = peers.shelf(self._device)
        self.own: dict[int, State] = self.shelf.items
        """By the parameter's index, the state of this rank's piece."""
        self.own.update({piece.index: {} for piece in self._pieces.values() if piece.is_mine})
        self._listed: dict[int, dict[str, Any]] = {}
        """What the shards hold: for a tensor, a source that the script never sees, and otherwise the value itself."""
        self._shown: dict[tuple[int, str], weakref.ref[StateSource]] = {}
        self._touched: set[StateSource] = set()
        self._as_left: list[object] | None = None
        self._changed: list[int] = []
        self._known: set[int] = set()
        """The parameters whose state all ranks have been told of."""
        self._loading: dict[Tensor, State] = {}
        self.hooks = ExitStack()
        self.hooks.enter_context(optimizer.register_state_dict_post_hook(self._after_state_dict, prepend=True))
        self.hooks.enter_context(optimizer.register_load_state_dict_pre_hook(self._before_loading))
        self.hooks.enter_context(optimizer.register_load_state_dict_post_hook(self._after_loading, prepend=True))

    # Around a step

    def changes(self, *, thorough: bool) -> list[object]:
        """What the script has done to the state since the last step. `thorough` leaves out what changed no value."""
        if not self._touched and self._is_untouched():
            self._changed = []
            return []
        self._as_left, self._changed, changes = None, [], list[object]()
        for index, parameter in self._parameters.items():
            state, listed = self._optimizer.state.get(parameter, {}), self._listed.get(index, {})
            names = [name for name in sorted(state.keys() | listed.keys()) if not self._is_as_left(index, name, state)]
            self._changed += [index] if names else []
            for name in names:
                value, old = described(state.get(name)), listed.get(name)
                if not thorough or value != described(old.fetch() if isinstance(old, StateSource) else old):
                    changes.append((index, name, value))
        return changes

    def _is_untouched(self) -> bool:
        found, left = self._flattened(), self._as_left
        return left is not None and len(found) == len(left) and all(map(is_, found, left))

    def _is_as_left(self, index: int, name: str, state: State) -> bool:
        value, old = state.get(name, self), self._listed.get(index, {}).get(name, self)
        shown = self._shown[index, name]() if (index, name) in self._shown else None
        if isinstance(value, StateTensor) and value.source is shown:
            return value.source.whole is None
        if shown is not None:  # replaced, but the script still holds it, and its shards are about to go
            shown.whole = shown.read()
        return not isinstance(value, Tensor) and not isinstance(old, StateSource) and value == old

    def take_changes(self, *, was_changed: bool) -> None:
        """Once all ranks have made the same `changes`, which `was_changed` says they did."""
        self._known = set() if was_changed else self._known
        for index in self._changed:
            state, piece = self._optimizer.state.get(self._parameters[index], {}), self._piece(index)
            own, self._listed[index] = {}, {}
            for name in [name for known, name in self._shown if known == index and name not in state]:
                del self._shown[index, name]
            for name, value in state.items():
                if isinstance(value, Tensor):
                    source = self._as_source(piece, name, value)
                    if piece.is_mine:
                        own[name] = source.own() if source.whole is None else source.cut()
                    source.forget_whole()
                    state[name] = self._show(source)
                else:
                    own[name] = self._listed[index][name] = value
            if piece.is_mine:
                self.own[index].clear()
                self.own[index].update(own)
        if self._as_left is None:
            self._touched.clear()
            self._as_left = self._flattened()

    def list_new_state(self, updated: set[int], group: dist.ProcessGroup, *, anew: bool) -> None:
        """After an update, tells all ranks of the state that it has made. `anew`: other settings may have made more."""
        self._known = set() if anew else self._known
        if not (indices := sorted(updated - self._known)):
            return
        self._known |= updated
        mine = [index for index in indices if self._piece(index).owners[0] == self._peers.rank]
        outline = {index: {name: _outline(value) for name, value in self.own[index].items()} for index in mine}
        outlines = {index: state for answer in from_all_ranks(outline, group) for index, state in answer.items()}
        in_stock_order = optimized_tensors(self._optimizer)
        for piece in (self._pieces[each] for each in in_stock_order if each in self._pieces):
            index, listed = piece.index, self._listed.setdefault(piece.index, {})
            for name, (shape, dtype, value) in outlines.get(index, {}).items():
                if isinstance(listed.get(name), StateSource):
                    continue
                if dtype is None:
                    listed[name] = value
                else:
                    like = torch.empty(
                        piece.like.shape if piece.is_cut and shape else shape, dtype=dtype, device="meta"
                    )
                    device = torch.device("cpu") if value == "cpu" else self._device
                    value = self._show(StateSource(self.shelf, (index, name), piece, like, device, self._touched))
                self._optimizer.state[self._parameters[index]][name] = value
        self._as_left = self._flattened()

    def make_whole(self) -> None:
        """Leaves the plain state of a stock optimizer. It fetches, and needs no other rank to do the same."""
        self.hooks.close()
        for state in self._optimizer.state.values():
            state.update({name: each.source.resolve() for name, each in state.items() if isinstance(each, StateTensor)})
        self._as_left = None

    def _flattened(self) -> list[object]:
        return [each for key, state in self._optimizer.state.items() for each in (key, *state, *state.values())]

    def _piece(self, index: int) -> Piece:
        return self._pieces[self._parameters[index]]

    def _as_source(self, piece: Piece, name: str, value: Tensor) -> StateSource:
        if isinstance(value, StateTensor) and self._is_for(value.source, piece, name):
            return value.source
        source = StateSource(self.shelf, (piece.index, name), piece, value, value.device, self._touched)
        source.whole = value.source.read() if isinstance(value, StateTensor) else value.detach()
        return source

    def _is_for(self, source: StateSource, piece: Piece, name: str) -> bool:
        return source.shelf is self.shelf and source.key == (piece.index, name)

    def _show(self, source: StateSource) -> StateTensor:
        index, name = source.piece.index, str(source.key[1])
        like = torch.empty(source.shape, dtype=source.dtype, device="meta")
        self._listed[index][name] = StateSource(self.shelf, source.key, source.piece, like, source.device, set())
        self._shown[index, name] = weakref.ref(source)
        tensor: StateTensor = StateTensor.of(source)
        return tensor

    # Saving and loading

    def _after_state_dict(self, optimizer: optim.Optimizer, state_dict: State) -> None:
        self._peers.check_alive()  # or torch.save would empty the last checkpoint's file, and then fail
        state_dict["state"] = {
            key: {
                name: each.for_state_dict() if isinstance(each, StateTensor) else each for name, each in state.items()
            }
            for key, state in state_dict["state"].items()
        }

    def _before_loading(self, optimizer: optim.Optimizer, state_dict: State) -> State:
        """Takes the tensors out, which the stock method would move to the device whole. It checks the groups itself."""
        keys = [key for group in state_dict["param_groups"] for key in group["params"]]
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        rest, self._loading = dict(state_dict["state"]), {}
        for key, parameter in zip(keys, parameters, strict=False):
            if key in rest and parameter in self._pieces:
                saved, piece = rest[key], self._pieces[parameter]
                self._loading[parameter] = {name: self._loaded(piece, name, each) for name, each in saved.items()}
                rest[key] = {name: each for name, each in saved.items() if not getattr(each, "ndim", 0)}
        return state_dict | {"state": rest}

    def _loaded(self, piece: Piece, name: str, value: object) -> StateTensor | None:
        """None for what the stock method loads well."""
        if not isinstance(value, Tensor) or name == "step":
            return None
        if isinstance(value, StateTensor) and self._is_for(value.source, piece, name):
            return value
        if value.dim() and value.shape != piece.like.shape and is_elementwise(self._optimizer):
            raise InputError(
                f"the optimizer's state has shape {tuple(value.shape)} for {piece.name!r}, of shape "
                f"{tuple(piece.like.shape)}; load the state that was saved for this model, with the same groups"
            )
        whole = value.detach().to("cpu", piece.like.dtype if piece.like.is_floating_point() else value.dtype)
        source = StateSource(self.shelf, (piece.index, name), piece, whole, self._device, self._touched)
        source.whole, source.is_loaded = whole.source.read() if isinstance(whole, StateTensor) else whole, True
        tensor: StateTensor = StateTensor.of(source)
        return tensor

    def _after_loading(self, optimizer: optim.Optimizer) -> None:
        for parameter, taken in self._loading.items():
            stock = optimizer.state[parameter]
            optimizer.state[parameter] = {name: stock[name] if each is None else each for name, each in taken.items()}
        self._loading = {}


def _outline(value: object) -> tuple[tuple[int, ...], torch.dtype | None, object]:
    return (tuple(value.shape), value.dtype, value.device.type) if isinstance(value, Tensor) else ((), None, value)
