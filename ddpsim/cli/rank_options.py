"""The flags that say where a command's work runs. Nothing here loads torch before the ranks need it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from ddpsim.cli.options import DeviceName
from ddpsim.cli.output import progress_bars
from ddpsim.errors import InputError, RunError
from ddpsim_torch.launch.environment import launched_rank

Result = TypeVar("Result")


@dataclass(frozen=True)
class Ranks:
    nproc: int | None
    link: str | None
    device: DeviceName
    timeout_s: float

    @property
    def launched(self) -> bool:
        return self.nproc is None and launched_rank() is not None

    def check(self) -> None:
        """Refuses now what `run` would, for a command that has other long work to do first."""
        from ddpsim_torch.launch.launcher import check_rank_options

        check_rank_options(nproc=self.nproc, link=self.link, timeout_s=self.timeout_s, device=self.device)

    @contextmanager
    def refusing_together(self) -> Iterator[None]:
        """For checks of this node's files. A rank that just left would keep the others waiting for the timeout."""
        try:
            yield
        except InputError as refusal:
            if self.launched:
                with suppress(RunError):  # the refusal is the better message if the others never come
                    self.run(lambda: None, refusal)
            raise

    def run(self, work: Callable[[], Result], refusal: InputError | None = None) -> Result:
        from ddpsim_torch.launch.launcher import run_on_ranks

        with progress_bars() as on_progress:
            return run_on_ranks(
                partial(_unless_refused, work, refusal) if self.launched else work,
                nproc=self.nproc,
                link=self.link,
                device=self.device,
                timeout_s=self.timeout_s,
                on_progress=on_progress,
            )[0]


def _unless_refused(work: Callable[[], Result], refusal: InputError | None) -> Result:
    from ddpsim_torch.launch.process_group import share_refusal

    share_refusal(refusal)
    return work()
