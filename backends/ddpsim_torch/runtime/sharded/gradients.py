"""What `parameter.grad` holds in the sharded step, where no rank has the whole gradient.

It behaves as DDP's would, and no use of it starts a collective:

- The ranks exchange each gradient's 2-norm and largest magnitude when backward ends. Clipping and `GradScaler` ask for
  nothing else.
- Scaling or clamping by a number is only noted as an `Edit`. The shards stay as backward left them, so another rank can
  still fetch them, until `optimizer.step()` has found that all ranks made the same edits.
- Anything else fetches the whole gradient, replays this rank's edits on it, and goes on with that real tensor.
"""

import math
import sys
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ddpsim.errors import InputError
from ddpsim_torch.base.sharding_internals import allow_in_foreach, swap_contents
from ddpsim_torch.base.torch_internals import in_backward, version_of
from ddpsim_torch.comm.peers import Shelf
from ddpsim_torch.runtime.sharded.ownership import Piece
from ddpsim_torch.runtime.sharded.proxies import Sharded, ShardedTensor

_SCALINGS = ("mul_", "div_")
_EDITS = (*_SCALINGS, "clamp_", "clamp_min_", "clamp_max_", "nan_to_num_")
_UNSCALE = "_amp_foreach_non_finite_check_and_unscale_"


class Edit:
    """An elementwise operation in place, whose other arguments are numbers."""

    _latest: "tuple[object, Sequence[Any], Edit] | None" = None

    def __init__(self, name: str, arguments: Sequence[Any]) -> None:
        self.name = name
        self.arguments = [each.detach().reshape(()).clone() if isinstance(each, Tensor) else each for each in arguments]

    @classmethod
    def of(cls, name: str, arguments: Sequence[Any]) -> "Edit":
        """A loop over the gradients gets one edit for all, so that they can be treated together."""
        plain = not any(isinstance(each, Tensor) and each.is_inference() for each in arguments)
        key = name, [(id(each), version_of(each)) if isinstance(each, Tensor) and plain else each for each in arguments]
        if not plain or cls._latest is None or cls._latest[0] != key:
            cls._latest = key if plain else None, arguments, cls(name, arguments)
        return cls._latest[2]

    @cached_property
    def description(self) -> object:
        return self.name, [each.item() if isinstance(each, Tensor) else each for each in self.arguments]

    def apply(self, tensors: Sequence[Tensor]) -> None:
        if not tensors:
            return
        arguments = [each.to(tensors[0].device) if isinstance(each, Tensor) else each for each in self.arguments]
        if self.name not in _SCALINGS:
            for tensor in tensors:
                getattr(tensor, self.name)(*arguments)
        elif not tensors[0].is_cpu or arguments[0] != 1:  # only the CPU can look at the factor without waiting
            getattr(torch, f"_foreach_{self.name}")(list(tensors), *arguments)


class Round:
    """The result of one backward pass that reduces: this rank's shards, and what all ranks know of each gradient."""

    def __init__(self, number: int, shelf: Shelf, *, has_exact_norms: bool) -> None:
        self.number, self.shelf, self.has_exact_norms = number, shelf, has_exact_norms
        self.pieces: dict[int, Tensor] = {}
        """By the parameter's index. They are views of `shards`."""
        self.shards: dict[tuple[str, ...], Tensor] = {}
        """By the bucket's names. Through the bucket itself, `parameter.grad` would keep its parameter for good."""
        self.gradients: list[weakref.ref[Gradient]] = []
        self.magnitudes: Callable[[], Tensor] | None = None
        """Set when the pass has ended. The rows are the 2-norms and the largest magnitudes, in float64."""
        self.was_fetched = False
        shelf.items[number] = self.pieces

    def still_needed_by(self) -> list["Gradient"]:
        alive = [each for noted in self.gradients if (each := noted()) is not None]
        return [each for each in alive if each.round is self and each.whole is None]


class Gradient(Sharded):
    """One parameter's gradient: the mean of a `round`, or zeros without one, then the `edits`, plus `unreduced`."""

    round: Round | None = None
    edits: tuple[Edit, ...] = ()
    applied = 0
    """How many of the edits the shards already have."""
    unreduced: Tensor | None = None
    """What this rank's later backward passes have added, until the next reduction takes it."""
    is_measured = True
    """False once the shards have changed in a way that the edits do not tell."""
    is_unchanged = False
    """Whether `whole` has been found to be what the shards and the edits give."""

    def __init__(self, piece: Piece, parameter: Tensor, summing_dtype: torch.dtype) -> None:
        self.piece, self.summing_dtype = piece, summing_dtype
        self.shape, self.strides, self.dtype = parameter.shape, piece.strides, parameter.dtype
        self.device = parameter.device

    def restart(self, round_: Round | None) -> None:
        self.round, self.edits, self.applied, self.is_measured = round_, (), 0, True
        self.whole, self.unreduced, self.is_unchanged = None, None, False
        if round_ is not None:
            round_.gradients += [weakref.ref(self)]

    def fetch(self) -> Tensor:
        return self.exact().to(self.dtype)

    def exact(self) -> Tensor:
        """What the shards and the edits give, in the dtype that the optimizer updates."""
        piece, round_ = self.piece, self.round
        if round_ is None:
            vector = torch.zeros(piece.like.numel(), dtype=piece.like.dtype, device=self.device)
        elif round_.magnitudes is None:
            raise InputError(
                f"the gradient of {piece.name!r} was used in the middle of backward, after it had been sent to its "
                'owners; use it in a hook on that parameter or after backward, or train with strategy="ddp"'
            )
        else:
            round_.was_fetched = True
            vector = round_.shelf.fetch((round_.number, piece.index), piece.sizes, piece.like.dtype).to(self.device)
        return piece.shaped(self.edited(vector))

    def read(self) -> Tensor:
        """It is kept, since one use of a gradient is seldom alone."""
        if self.whole is None:
            with torch.inference_mode(False), torch.no_grad():
                self.whole = self.fetch() if self.unreduced is None else self.fetch().add_(self.unreduced)
            self.unreduced = None
        return self.whole

    def resolve(self) -> Tensor:
        self.is_unchanged = False
        return self.read()

    def assign(self, values: Tensor) -> None:
        self.whole, self.unreduced, self.is_unchanged = values, None, False

    def edited(self, vector: Tensor) -> Tensor:
        for edit in self.edits[self.applied :]:
            edit.apply([vector])
        return vector

    def own_piece(self) -> Tensor:
        """This rank's part as a new vector, in the dtype that the optimizer updates."""
        piece = self.piece
        if (self.whole is not None and not self.is_unchanged) or self.unreduced is not None:
            return piece.of(self.read()).to(piece.like.dtype, copy=True)
        if self.round is None:
            return self.edited(torch.zeros(piece.stop - piece.start, dtype=piece.like.dtype, device=self.device))
        return self.edited(self.round.pieces[piece.index].clone())


class ShardedGradient(ShardedTensor):
    source: Gradient

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        first: Any
        name, (first, *rest) = func.overloadpacket.__name__, args or (None,)
        several = isinstance(first, list | tuple)
        tensors, options = (
            first if several else [first],
            {key for key, each in (kwargs or {}).items() if each is not None},
        )
        single = name.removeprefix("_foreach_")
        if any(isinstance(each, ShardedTensor) for each in rest) or options or name == "detach":
            pass
        elif name == "add_" and in_backward() and isinstance(rest[0], Tensor) and rest[0].shape == first.shape:
            _accumulate(first.source, rest[0])
            return first
        elif single == "zero_":
            _zero(tensors)
            return None if several else first
        elif single in _EDITS and all(map(_is_number, rest)):
            _edit(tensors, Edit.of(single, rest))
            return None if several else first
        elif name == _UNSCALE:
            _unscale(func, tensors, *rest)
            return None
        elif (single == "norm" or name == "linalg_vector_norm") and len(rest) <= 1:
            norms = _norms(tensors, rest[0] if rest else 2)
            return norms if several else norms[0]
        return super().__torch_dispatch__(func, types, args, kwargs)


allow_in_foreach(ShardedGradient)


def _is_number(value: object) -> bool:
    return value.numel() == 1 if isinstance(value, Tensor) else not isinstance(value, list | tuple)


def _accumulate(gradient: Gradient, addend: Tensor) -> None:
    if gradient.whole is not None:
        gradient.whole.add_(addend)
    elif gradient.unreduced is not None:
        gradient.unreduced.add_(addend)
    else:
        gradient.unreduced = addend.to(gradient.summing_dtype, copy=True)


def _zero(tensors: Iterable[Tensor]) -> None:
    for tensor in tensors:
        if not isinstance(tensor, ShardedGradient):
            tensor.zero_()
        else:
            if tensor.source.whole is not None:  # the script may hold a view of it
                tensor.source.whole.zero_()
            tensor.source.restart(None)


def _edit(tensors: Iterable[Any], edit: Edit, *, is_applied_to_wholes: bool = False) -> None:
    wholes = []
    for tensor in tensors:
        if tensor.__class__ is not ShardedGradient:
            wholes += [tensor]
            continue
        gradient = tensor.source
        if gradient.whole is not None or gradient.unreduced is not None or _is_on_its_way(gradient):
            wholes += [gradient.resolve()]
        gradient.edits += (edit,)
    for whole in () if is_applied_to_wholes else wholes:
        edit.apply([whole])


def _is_on_its_way(gradient: Gradient) -> bool:
    return gradient.round is not None and gradient.round.magnitudes is None


def _known_magnitudes(tensors: Sequence[Any], row: int) -> Iterable[tuple[list[int], Tensor]]:
    """Places in the list, and the 2-norms (row 0) or the largest magnitudes (row 1) there, where no fetch is needed."""
    alike: dict[tuple[Round, tuple[Edit, ...], torch.dtype], list[int]] = defaultdict(list)
    for place, tensor in enumerate(tensors):
        gradient = tensor.source if tensor.__class__ is ShardedGradient else None
        if gradient and gradient.round and gradient.is_measured and gradient.whole is gradient.unreduced is None:
            alike[gradient.round, gradient.edits, gradient.piece.like.dtype] += [place]
    for (round_, edits, dtype), places in alike.items():
        is_inexact = round_.has_exact_norms if row == 0 else dtype.is_complex
        if round_.magnitudes and not is_inexact and all(edit.name in _SCALINGS for edit in edits):
            known = round_.magnitudes()[row, [tensors[place].source.piece.index for place in places]]
            for edit in edits:
                edit.apply([known])
            yield places, known.abs().to(dtype.to_real())


def _norms(tensors: Sequence[Any], order: float) -> list[Tensor]:
    norms: dict[int, Tensor] = {}
    for places, known in _known_magnitudes(tensors, int(order != 2)) if order in (2, math.inf) else ():
        norms.update(zip(places, known.unbind(), strict=True))
    return [
        norms[place] if place in norms else torch.linalg.vector_norm(_whole(tensor), order)
        for place, tensor in enumerate(tensors)
    ]


def _unscale(stock: Any, tensors: Sequence[Any], found_inf: Tensor, inverse_scale: Tensor) -> None:
    checked: set[int] = set()
    for places, largest in _known_magnitudes(tensors, 1):
        found_inf.masked_fill_(~largest.isfinite().all(), 1)
        checked.update(places)
    if wholes := [_whole(tensor) for place, tensor in enumerate(tensors) if place not in checked]:
        stock(wholes, found_inf, inverse_scale)
    _edit(tensors, Edit("mul_", [inverse_scale]), is_applied_to_wholes=True)


def _whole(tensor: Tensor) -> Tensor:
    whole: Tensor = tensor.source.resolve() if isinstance(tensor, ShardedTensor) else tensor
    return whole


def held_by_the_script(gradients: list[Any]) -> list[int]:
    """The places of the plain tensors that something holds besides their parameter and this list."""
    counts = _reference_counts(gradients)
    return [place for place, count in enumerate(counts) if count > _UNSHARED and gradients[place].__class__ is Tensor]


def turned_into(gradient: Any, proxy: ShardedGradient) -> Any:
    """The same Python object as the proxy, so that it goes on being the gradient, as under DDP."""
    swap_contents(gradient, proxy)
    gradient.__class__, gradient.source = ShardedGradient, proxy.source
    return gradient


def _reference_counts(gradients: list[Any]) -> list[int]:
    return list(map(sys.getrefcount, gradients))


def _count_of_an_unshared_gradient() -> int:
    """It depends on the versions of Python and torch."""
    parameter = torch.zeros(1, device="cpu")
    parameter.grad = torch.zeros_like(parameter)
    return _reference_counts([parameter.grad])[0]


_UNSHARED = _count_of_an_unshared_gradient()
