"""`Runtime`: what a strategy does on real ranks.

`prepare`, `clip_grad_norm_`, `full_state`, `microbatches` and `validate` call these methods, and never ask which
strategy they have. A new strategy is one subclass, entered in `registry.RUNTIMES` under the strategy's name.
"""

import hashlib
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, Literal, NamedTuple, TypeVar

import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from ddpsim.data.plan import Plan
from ddpsim.data.settings import Settings
from ddpsim.errors import InputError
from ddpsim_torch.base.devices import Stamp
from ddpsim_torch.base.groups import from_all_ranks, group_in, require_group
from ddpsim_torch.base.parameters import ddp_parameters
from ddpsim_torch.base.torch_internals import uncompiled
from ddpsim_torch.comm.executors import resolved_group
from ddpsim_torch.runtime.checkpoints import State, model_state, on_cpu
from ddpsim_torch.runtime.microbatches.accumulation import Accumulation, BucketLayout
from ddpsim_torch.runtime.norms import clip_whole_gradients

OwnSettings = TypeVar("OwnSettings", bound=Settings)
Checked = TypeVar("Checked")
Purpose = Literal["training", "timing", "observing"]
"""`validate` times a runtime, or calls its `observed`. It then judges the buckets itself, so no warning is due."""
Layout = list[tuple[str, ...]]
"""The parameters of each bucket, in launch order."""
HookInto = Callable[[str, Tensor, ExitStack], None]

_ATTRIBUTE = "ddpsim_runtime"


@dataclass(kw_only=True)
class ObservedBucket:
    """Stamps are those of `clock_for(device)`: `time.perf_counter()` on the CPU, events on CUDA."""

    params: tuple[str, ...]
    size_bytes: int
    ready: Stamp
    start: Stamp = None
    end: Stamp = None


@dataclass
class ObservedStep:
    """The collectives from which `validate` makes a measured timeline."""

    reductions: list[ObservedBucket] = field(default_factory=list)
    gathers: list[ObservedBucket] = field(default_factory=list)
    waits: list[tuple[Stamp, Stamp]] = field(default_factory=list)
    """Before and after each wait for one of those gathers."""


class LayoutVerdict(NamedTuple):
    difference: str | None = None
    not_checked: str | None = None
    """Why the buckets that ran could not be compared with the planned ones."""


class Runtime(ABC, Generic[OwnSettings]):
    """One model under one strategy's settings, on this rank. All ranks call each method together.

    It has three states. Once made, it has changed nothing, and `check` may refuse. `start` then sets the model and the
    optimizer up, and `attach` gives the runtime to the module that the loop calls, which keeps it alive. After
    `release` it holds nothing.

    The defaults suit a strategy that leaves whole weights, gradients and optimizer state on every rank.
    """

    shards_optimizer: ClassVar[bool] = False
    """Whether `start` changes the optimizer. `validate` then gives it a copy, or one that does nothing."""
    shards_weights: ClassVar[bool] = False
    """Whether `start` takes a model on the meta device, for `to_empty` and `set_weight` to fill afterwards."""
    is_reversible: ClassVar[bool] = True
    """Whether `release` leaves a plain model. If not, `validate` gives it a copy."""
    starts_with_update: ClassVar[bool] = False
    """Whether its timeline begins at the update, because the gathers that follow run on into forward."""
    copies_gradients_back: ClassVar[bool] = False
    """Whether backward ends by copying the reduced buckets into the gradients."""
    settling_steps = 0
    """The steps that it takes before its final buckets."""
    warm_up_steps = 2
    """The steps that it takes before its steady speed."""
    reports_starts = True
    """Whether `observed` tells when a collective began, and not only when it ended."""

    def __init__(
        self,
        model: nn.Module,
        settings: OwnSettings,
        plan: Plan | None = None,
        placement: Mapping[str, Any] | None = None,
        purpose: Purpose = "training",
    ) -> None:
        """`settings` are the plan's under the caller's keywords, and `placement` has those such as `process_group`."""
        self.model, self.settings, self.plan, self.purpose = model, settings, plan, purpose
        self.placement = dict(placement or {})
        self.parameters: dict[str, nn.Parameter] = dict(ddp_parameters(model))
        """Those whose gradients it reduces, by name."""

    @property
    def group(self) -> dist.ProcessGroup:
        return resolved_group(group_in(self.placement))

    @property
    def module(self) -> Any:
        """What the loop calls. It is held weakly, so that dropping a wrapper frees its buckets and hooks at once."""
        return self._module()

    def attach(self, module: nn.Module) -> nn.Module:
        self._module = weakref.ref(module)
        vars(module)[_ATTRIBUTE] = self
        return module

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the module, such as a moving average or a checkpoint, has None in its place."""
        return type(None), ()

    # Starting and stopping

    @classmethod
    def holds(cls, model: nn.Module, optimizer: Optimizer) -> bool:
        """Whether this strategy has changed either of them, such that neither can be prepared again."""
        return False

    @abstractmethod
    def check(self, optimizer: Optimizer) -> object:
        """Raises InputError for what it cannot train as DDP would. It neither changes anything nor communicates.

        Returns what must be the same on all ranks, which is compared by its `repr`.
        """

    @abstractmethod
    def start(self, optimizer: Optimizer) -> nn.Module:
        """Returns the module to train with, which has `no_sync()`. All ranks start from the first rank's weights."""

    @abstractmethod
    def release(self) -> None:
        """Takes its hooks off and frees its memory, although the caller may still hold the module."""

    # Training

    def no_sync(self) -> AbstractContextManager[object]:
        """Goes around each microbatch of a step but the last."""
        manager: AbstractContextManager[object] = self.module.no_sync()
        return manager

    def clip_grad_norm_(self, max_norm: float) -> Tensor:
        """Returns the norm over all ranks' shares, as it was. It is called under `no_grad`."""
        return clip_whole_gradients(list(self.model.parameters()), max_norm, exact=self.settings.deterministic)

    def model_state(self, *, keep: bool) -> State:
        """The model's `state_dict()`, whole and on the CPU. Without `keep` a rank only helps, and holds none of it."""
        return model_state(self.model, keep=keep)

    def optimizer_state(self, optimizer: Optimizer, *, keep: bool) -> State:
        """Likewise, for the optimizer."""
        state: State = on_cpu(optimizer.state_dict(), keep=keep)
        return state

    # `ddpsim.microbatches`, for a strategy that can run it

    runs_microbatches: ClassVar[bool] = False

    @property
    def backward_count(self) -> int:
        """Counts the backward passes that reduce."""
        raise NotImplementedError

    def bucket_layouts(self) -> Sequence[BucketLayout] | None:
        """Those of the next backward pass, in launch order. None, on all ranks, while they may still change."""
        raise NotImplementedError

    def reduce_through(self, accumulation: Accumulation | None) -> None:
        """Set for the last microbatch, unless every rank has only one, and set to None after it."""
        raise NotImplementedError

    # What `validate` looks at

    @contextmanager
    def hooking(self, hook_into: HookInto) -> Iterator[None]:
        """Hands over each tensor that autograd accumulates a gradient in, and takes the hooks off afterwards."""
        with ExitStack() as hooks:
            for name, parameter in self.parameters.items():
                hook_into(name, parameter, hooks)
            yield

    def whole_gradient(self, name: str) -> Tensor | None:
        return self.parameters[name].grad

    def whole_weight(self, name: str) -> Tensor:
        """As the optimizer has it, whatever dtype the model computes in."""
        return self.parameters[name].detach()

    def set_weight(self, parameter: nn.Parameter, whole: Tensor) -> None:
        """Keeps this rank's part of a value that all ranks give. It is called under `no_grad`."""
        parameter.copy_(whole)

    def observed(self) -> AbstractContextManager[ObservedStep]:
        """Lists the collectives that start inside, whose stamps are complete on exit. It may list none."""
        return nullcontext(ObservedStep())

    def compare_layout(self, launched: Layout) -> LayoutVerdict:
        """Whether the buckets that it was seen to launch are the planned ones."""
        return LayoutVerdict(not_checked=f"the {self.settings.strategy!r} strategy does not report its collectives")


AnyRuntime = Runtime[Any]


def runtime_of(module: object) -> AnyRuntime | None:
    """The runtime behind what `prepare` or `wrap` returned, also where that was compiled afterwards."""
    if not isinstance(module, nn.Module):
        return None
    return vars(module).get(_ATTRIBUTE) or vars(uncompiled(module)).get(_ATTRIBUTE)


def agreed(check: Callable[[], tuple[Checked, object]], caller: str, group: dist.ProcessGroup | None) -> Checked:
    """Runs a check that returns its result and what must be the same on all ranks. If one rank refuses, all do."""
    try:
        checked, shared = check()
    except InputError as error:
        if dist.is_initialized():
            from_all_ranks((str(error), b""), group)  # or the other ranks would wait for this one
        raise
    require_group(caller)
    answers = from_all_ranks(("", hashlib.sha256(repr(shared).encode()).digest()), group)
    for rank, (refusal, _) in enumerate(answers):
        if refusal:
            raise InputError(f"rank {rank} refused the plan: {refusal}")
    if differing := [rank for rank, answer in enumerate(answers) if answer != answers[0]]:
        raise InputError(
            f"the plan on rank {differing[0]} differs from rank 0's, or the model does; load one saved plan on all "
            "ranks, broadcast rank 0's, or use ddpsim.autotune"
        )
    return checked
