"""What the ranks' hosts tell each other twice in a step.

The meeting at the start of backward runs in the background, and the one on entering `optimizer.step()` is waited for.
Both have one form, so a rank that steps while another is in backward finds that out, and does not hang.
"""

from collections.abc import Callable, Sequence
from signal import Signals

from torch import Tensor
from torch.futures import Future

from ddpsim_torch.base.signals import SIGNALS
from ddpsim_torch.comm.peers import Peers, linger_on
from ddpsim_torch.runtime.replicas import wait

_STEPS, _HOLDS, _IS_SLOW = range(3)
_FINDINGS = 5
_OUT_OF_STEP = "one rank called optimizer.step() while another went on to its next backward"


class Meetings:
    def __init__(self, peers: Peers, *, may_fall_back: bool, give_up: Callable[[str], None]) -> None:
        """`give_up` is told why the loop cannot stay sharded. It raises, unless the step may fall back to DDP."""
        self.peers, self._may_fall_back, self._give_up = peers, may_fall_back, give_up
        self._backward: Future[Tensor] | None = None

    def meet(self, values: Sequence[int]) -> list[list[int]]:
        """The largest of each value over the ranks, and the smallest."""
        return _result(self.peers.meet(values))

    def start_backward(self, *, holds: bool, is_slow: bool) -> None:
        """`holds`: this rank may still fetch the last pass's gradients. `is_slow`: it fetches in every step."""
        if self._backward is None:
            unused = [0] * (_FINDINGS + len(SIGNALS))
            self._backward = self.peers.meet([False, holds, is_slow and self._may_fall_back, *unused])

    def nobody_holds(self) -> bool:
        """False as long as it is not known."""
        return self._backward is not None and self._backward.done() and not _result(self._backward)[0][_HOLDS]

    def end_backward(self) -> bool:
        """Whether any rank holds gradients of the last pass."""
        assert self._backward is not None
        meeting, self._backward = self._backward, None
        largest, _ = _result(meeting)
        if largest[_STEPS]:
            self._give_up(_OUT_OF_STEP)
        elif largest[_IS_SLOW]:
            self._give_up("the script needs whole gradients in every step")
        return bool(largest[_HOLDS])

    @property
    def is_backward_awaited(self) -> bool:
        """Whether the other ranks are in a sharded backward that this one has yet to join."""
        return self._backward is not None

    def before_step(self, findings: Sequence[int], handled: Sequence[Signals]) -> list[list[int]] | None:
        """The largest and the smallest of each finding, or None if this rank is alone. `handled` have handlers here."""
        assert len(findings) == _FINDINGS
        meeting = self.peers.meet([True, True, False, *findings, *(number in handled for number in SIGNALS)])
        largest, smallest = _result(meeting)
        if not smallest[_STEPS]:
            self._give_up(_OUT_OF_STEP)
            self._backward = meeting  # it counts as that of the backward which the others are in
            return None
        for number, anywhere in zip(SIGNALS, largest[-len(SIGNALS) :], strict=True):
            if anywhere and number not in handled:
                linger_on(number)
        return [row[_IS_SLOW + 1 : -len(SIGNALS)] for row in (largest, smallest)]


def _result(meeting: Future[Tensor]) -> list[list[int]]:
    wait(meeting)
    rows: list[list[int]] = meeting.value().tolist()
    return rows
