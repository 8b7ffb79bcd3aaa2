"""The update in the sharded step.

The user's optimizer keeps its class, its groups and its `step`, so schedulers, `GradScaler`, hooks and wrappers see
what they always did. A pre-hook hands `step` a closure that does the work, and a copy of the optimizer that lists only
the tensors which are not sharded. A second, private copy updates this rank's pieces.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any

from torch import Tensor, optim

from ddpsim.strategies.sharded import PART_ENDS
from ddpsim_torch.base.sharding_internals import step_without_hooks
from ddpsim_torch.base.training_state import is_elementwise
from ddpsim_torch.runtime.checkpoints import State
from ddpsim_torch.runtime.sharded.gradients import Gradient, Round, ShardedGradient
from ddpsim_torch.runtime.sharded.masters import Masters
from ddpsim_torch.runtime.sharded.ownership import Piece, ShardedBucket
from ddpsim_torch.runtime.sharded.proxies import ShardedTensor, described
from ddpsim_torch.runtime.sharded.state import OptimizerState


def redirected(
    optimizer: optim.Optimizer, args: Sequence[Any], kwargs: State, update: Callable[[], list[State]]
) -> tuple[tuple[Any, ...], State]:
    """What a step pre-hook returns, so that `update` runs after the user's closure and after every other pre-hook.

    `update` returns the groups that are left to the stock step.
    """
    closure, rest = args[1] if len(args) > 1 else kwargs.get("closure"), _copy_of(optimizer, [], optimizer.state)

    def run() -> Any:
        loss = closure() if closure else None
        rest.param_groups = update()
        return loss

    return (rest, run), {}


class ShardedOptimizer:
    def __init__(self, optimizer: optim.Optimizer, buckets: Sequence[ShardedBucket], state: OptimizerState) -> None:
        """The buckets come in the order of their gathers."""
        self._optimizer, self._buckets = optimizer, buckets
        self.parts = _in_parts(buckets) if is_elementwise(optimizer) else [buckets]
        self._pieces = {id(each): piece for b in buckets for each, piece in zip(b.parameters, b.pieces, strict=True)}
        self._tensors = {
            piece: piece.for_optimizer(bucket.updated[piece.place]) for bucket in buckets for piece in bucket.own_pieces
        }
        self._state = defaultdict(dict, {tensor: state.own[piece.index] for piece, tensor in self._tensors.items()})
        self._members: list[list[int]] = []
        self._listed: list[list[Piece | None]] = []
        self._own_groups: list[list[list[Tensor]]] = []
        self._switches: object = None

    # What the ranks compare

    def settings(self) -> object:
        """Each group's settings, and which sharded parameters it holds."""
        groups = self._optimizer.param_groups
        if (members := [list(map(id, group["params"])) for group in groups]) != self._members:
            self._members, self._listed = members, [list(map(self._pieces.get, ids)) for ids in members]
            self._own_groups = [
                [[self._tensors[piece] for piece in listed if piece in own] for listed in self._listed]
                for own in ({piece for bucket in part for piece in bucket.own_pieces} for part in self.parts)
            ]
        scaling = [vars(self._optimizer).get(name) for name in ("grad_scale", "found_inf")]
        return described(scaling), [
            ([piece.index for piece in listed if piece], described(_settings_of(group)))
            for group, listed in zip(groups, self._listed, strict=True)
            if any(listed)
        ]

    def has_other_switches(self) -> bool:
        """Whether a setting has been turned on or off since the last call, such as momentum, which needs state."""
        groups = [
            group for group, listed in zip(self._optimizer.param_groups, self._listed, strict=True) if any(listed)
        ]
        before, self._switches = self._switches, [[each in (0, None) for each in _switches_of(g)] for g in groups]
        return before != self._switches

    def gradients(self, round_: Round | None, *, thorough: bool) -> object:
        """What has become of the gradients since backward. `thorough` tells those that were only read."""
        found: list[object] = []
        stories: dict[object, object] = {}
        for bucket in self._buckets:
            for parameter, piece in zip(bucket.parameters, bucket.pieces, strict=True):
                held: Any = parameter.grad
                gradient = held.source if held.__class__ is ShardedGradient else None
                if gradient and gradient.piece is piece and gradient.round in (round_, None):
                    gradient.is_unchanged = gradient.whole is gradient.unreduced is None or (
                        thorough and described(held) == described(gradient.fetch())
                    )
                    if gradient.is_unchanged:
                        key = gradient.round, gradient.edits, gradient.applied
                        if key not in stories:
                            stories[key] = not key[0], [edit.description for edit in key[1][key[2] :]]
                        found += [stories[key]]
                        continue
                found += [described(held)]
        return found

    # The update

    def update(self, number: int, round_: Round | None) -> list[int]:
        """Updates this rank's pieces of one of the `parts`. Returns the parameters that had a gradient."""
        part, used = self.parts[number], []
        for bucket in part:
            used += self._give_gradients(bucket, round_)
            if bucket.has_master:
                Masters.before_update(bucket)
        groups = zip(self._optimizer.param_groups, self._own_groups[number], strict=True)
        private = _copy_of(self._optimizer, [group | {"params": own} for group, own in groups if own], self._state)
        step_without_hooks(private)(private)
        # Nesterov's momentum and a fused step under GradScaler change the gradients, and a script may look afterwards.
        were_changed = vars(private).get("grad_scale") is not None or any(
            group.get("nesterov") for group in self._optimizer.param_groups
        )
        for bucket in part:
            for piece in bucket.own_pieces:
                self._tensors[piece].grad = None
            if bucket.has_master:
                bucket.weights[bucket.shard].copy_(bucket.updated)
            for gradient in _current_gradients(bucket, round_) if were_changed else ():
                if gradient:
                    gradient.whole, gradient.is_measured = None, False
        return used

    def _give_gradients(self, bucket: ShardedBucket, round_: Round | None) -> list[int]:
        """Now that all ranks are known to agree on the edits, the shards take them."""
        current = _current_gradients(bucket, round_)
        pending = {each.edits[each.applied :] if each and each.is_unchanged else None for each in current}
        are_alike = len(pending) == 1 and None not in pending
        if round_ and are_alike:
            for edit in pending.pop() or ():
                edit.apply([round_.shards[bucket.names]])
        used = []
        for parameter, piece, gradient in zip(bucket.parameters, bucket.pieces, current, strict=True):
            own = None
            if gradient and round_:
                if piece.is_mine:
                    own = round_.pieces[piece.index]
                    own = own if are_alike else own.copy_(gradient.own_piece())
                gradient.applied = len(gradient.edits)
                gradient.is_measured &= gradient.is_unchanged
            elif parameter.grad is None:
                continue
            elif piece.is_mine:
                own = own_gradient(parameter.grad, piece)
            used += [piece.index]
            if own is not None:
                self._tensors[piece].grad = piece.for_optimizer(own)
        return used

    def groups_left(self) -> list[State]:
        """Those of the tensors that are not sharded, such as a loss's temperature."""
        return [
            group | {"params": [each for each, piece in zip(group["params"], listed, strict=True) if piece is None]}
            for group, listed in zip(self._optimizer.param_groups, self._listed, strict=True)
            if None in listed
        ]


def own_gradient(held: Tensor, piece: Piece) -> Tensor:
    """This rank's part of what `parameter.grad` holds, as a new vector."""
    if isinstance(held, ShardedGradient) and held.source.piece is piece:
        return held.source.own_piece()
    whole = held.source.resolve() if isinstance(held, ShardedTensor) else held.detach()
    return piece.of(whole).to(piece.like.dtype, copy=True)


def _current_gradients(bucket: ShardedBucket, round_: Round | None) -> list[Gradient | None]:
    held: list[Any] = [parameter.grad for parameter in bucket.parameters]
    sources = [each.source if each.__class__ is ShardedGradient else None for each in held]
    pairs = zip(sources, bucket.pieces, strict=True)
    return [each if each and round_ and each.round is round_ and each.piece is piece else None for each, piece in pairs]


def _copy_of(optimizer: optim.Optimizer, groups: list[State], state: Any) -> optim.Optimizer:
    """With what `GradScaler` has set on the original for this step."""
    copy = object.__new__(type(optimizer))
    vars(copy).update(vars(optimizer), param_groups=groups, state=state)
    return copy


def _settings_of(group: State) -> State:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


def _switches_of(group: State) -> list[object]:
    return [value for key, value in _settings_of(group).items() if key != "lr" and not isinstance(value, Tensor)]


def _in_parts(buckets: Sequence[ShardedBucket]) -> list[Sequence[ShardedBucket]]:
    """One part's gathers hide the next part's update."""
    ends_bytes = list(accumulate(bucket.size_bytes for bucket in buckets))
    stops = {bisect_left(ends_bytes, share * ends_bytes[-1]) + 1 for share in PART_ENDS}
    return [buckets[start:stop] for start, stop in pairwise(sorted({0, *stops, len(buckets)}))]
