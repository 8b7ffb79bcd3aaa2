"""What one rank does in a collective, as an ordered list of operations for an executor to run.

Point-to-point messages travel in an `Exchange`, between its `Start` and its `Finish`:

    exchange = Exchange(sends=[(peer, piece), ...], receives=[(peer, buffer), ...])
    executor_for(group, device).run([Start(exchange), Finish(exchange), Sum(terms, out)])

Peers are ranks within the group; visit them in the order of `rotated_peers`.

- Between two ranks, the n-th message sent is the n-th received, and has the same size in bytes.
- A message's two ends stand in exchanges that both ranks reach without waiting for a later one.
- Tensors in an exchange are contiguous, of any type. Empty ones are skipped. No rank is its own peer.
- Nothing else touches an exchange's tensors between its `Start` and its `Finish`. The end of the list finishes
  whatever is still open.

Under NCCL an exchange either sends or receives. torch does not always group point-to-point calls (2.9 and 2.10 under
TORCH_DISTRIBUTED_DEBUG=DETAIL), and then two ranks that each receive before they send wait for each other for ever.
Traffic in both directions is an `AllToAll` or an `AllGather`, which only the stream executor runs.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from ddpsim_torch.comm.shards import EarlierTerms
from ddpsim_torch.comm.sums.eager import Tree, sum_subtrees, sum_tree
from ddpsim_torch.comm.sums.fused import sum_rows

Message = tuple[int, Tensor]
"""A peer, and the tensor that goes to it or comes from it."""


@dataclass(frozen=True, eq=False, slots=True)
class Exchange:
    """Messages that travel together, in no order between peers."""

    sends: Sequence[Message] = ()
    receives: Sequence[Message] = ()


@dataclass(frozen=True, slots=True)
class Expect:
    """A hint that the exchange's receives may be posted already. A list gives it for all its exchanges, in the
    order in which they start, or for none."""

    exchange: Exchange


@dataclass(frozen=True, slots=True)
class Start:
    exchange: Exchange


@dataclass(frozen=True, slots=True)
class Finish:
    """Later operations see what the exchange received, and may overwrite what it sent."""

    exchange: Exchange


class LetNextStart:
    """A hint that this list is winding down, so the next submitted one may post its first messages."""


@dataclass(eq=False, slots=True)
class AllToAll:
    """Each member of the team sends each one a run of `sent`. Sizes count elements; without them, all are equal."""

    team: range
    sent: Tensor
    received: Tensor
    sent_sizes: Sequence[int] = ()
    received_sizes: Sequence[int] = ()


@dataclass(eq=False, slots=True)
class AllGather:
    """Fills `flat` with the shards of the team's members. `own` is this rank's, and may lie in its place already."""

    team: range
    own: Tensor
    flat: Tensor
    sizes: Sequence[int]


@dataclass(eq=False, slots=True)
class BackendSum:
    """NCCL's own reduction over the whole group. Each rank gets the mean of its shard of `flat` in that shard, or,
    without `sizes`, the sum of all of it."""

    flat: Tensor
    sizes: Sequence[int] | None = None


@dataclass(eq=False, slots=True)
class Sum:
    """Writes the sum of `terms`, times 1/`count`, to `out`. The terms serve as workspace."""

    terms: Sequence[Tensor] | Tensor
    """In absolute rank order. The rows of a matrix are added by one kernel."""
    out: Tensor
    count: int = 1
    tree: Tree | None = None
    """The order of the additions, where the terms are subtrees of several sizes."""

    def compute(self) -> None:
        if self.tree is not None:
            sum_subtrees(list(self.terms), self.tree, self.out, count=self.count)
        elif isinstance(self.terms, Tensor):
            sum_rows(self.terms, self.out, count=self.count)
        else:
            sum_tree(self.terms, self.out, count=self.count, overwrite=True)


Operation = Expect | Start | Finish | LetNextStart | AllToAll | AllGather | BackendSum | Sum


class Algorithms(Protocol):
    """One rank's lists for one transport, on two or more ranks. `Communicator` says what each call does."""

    def reduce_scatter(
        self, flat: Tensor, sizes: Sequence[int], out: Tensor, count: int, earlier: EarlierTerms | None
    ) -> Iterator[Operation]: ...

    def all_gather(self, flat: Tensor, sizes: Sequence[int]) -> Iterator[Operation]: ...

    def two_shot(self, flat: Tensor, count: int, earlier: EarlierTerms | None) -> Iterator[Operation]:
        """All-reduce as a reduce-scatter and an all-gather. `earlier` holds shards of `even_sizes`."""

    def one_shot(self, flat: Tensor, count: int) -> Iterator[Operation]:
        """All-reduce in one round: every rank gets every vector, and adds them all."""

    def prefers_one_shot(self, flat: Tensor) -> bool: ...

    def all_to_all(
        self, sent: Tensor, sent_sizes: Sequence[int], received: Tensor, received_sizes: Sequence[int]
    ) -> Iterator[Operation]: ...


def rotated_peers(rank: int, size: int) -> list[int]:
    """The other ranks, starting after this one, so that no rank is everyone's first."""
    return [(rank + distance) % size for distance in range(1, size)]
