"""The `"ddp"` strategy: stock DistributedDataParallel, under a plan that all ranks agree on."""

import inspect
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from ddpsim.data.buckets import bucket_names
from ddpsim.data.checks import check_type
from ddpsim.data.plan import Plan
from ddpsim.data.settings import Compression
from ddpsim.errors import InputError
from ddpsim.strategies.ddp import DdpSettings
from ddpsim.units import MIB
from ddpsim_torch.base.compilation import named_as_in
from ddpsim_torch.base.devices import clock_for, device_of, on_device_of
from ddpsim_torch.base.groups import group_in, placement_in
from ddpsim_torch.base.parameters import gradients_of
from ddpsim_torch.base.torch_internals import GradBucket, remove_ddp_hooks
from ddpsim_torch.runtime.base import Layout, LayoutVerdict, ObservedBucket, ObservedStep, Runtime, agreed
from ddpsim_torch.runtime.ddp.built_buckets import LayoutCheck, built_buckets, layout_difference
from ddpsim_torch.runtime.ddp.hook import Hook, registered_hook
from ddpsim_torch.runtime.graph_cuts import GraphCuts, cut_graphs_for
from ddpsim_torch.runtime.microbatches.accumulation import Accumulation, BucketLayout

Constructor = Callable[[dict[str, Any]], DistributedDataParallel]
"""Builds DDP around the model, from its keywords."""
_CUDA_STATISTICS_STEPS = 11
"""DDP's statistics synchronise the device during its first ten steps."""


class DdpRuntime(Runtime[DdpSettings]):
    copies_gradients_back = runs_microbatches = True
    hook: Hook | None = None
    """Only deterministic mode and fine-grained buckets need one."""
    _cuts: GraphCuts | None = None

    def check(self, optimizer: Optimizer | None) -> object:
        """Caps that differ between ranks would abort the process inside DDP."""
        settings = self.settings
        if settings.bucketing == "fine" and (self.plan is None or self.plan.workload.detail != "names"):
            raise InputError(
                "fine-grained buckets follow the ready order of named gradients; profile the model, and pass "
                'ddpsim.plan(workload, cluster, bucketing="fine")'
            )
        groups = self._regrouped_buckets()
        accepted = inspect.signature(DistributedDataParallel.__init__).parameters
        if unknown := [key for key in (settings.with_caps() if groups else settings).ddp_kwargs if key not in accepted]:
            version = str(torch.__version__)
            raise InputError(f"torch {version} has no {unknown[0]}; plan again with torch_version={version!r}")
        others = sorted(settings.with_caps().ddp_kwargs.items()), settings.deterministic, settings.compression
        return settings.caps_bytes, others, groups

    def start(self, optimizer: Optimizer | None, construct: Constructor | None = None) -> DistributedDataParallel:
        settings, groups = self.settings, self._regrouped_buckets()
        keywords = (settings.with_caps(bucket_cap_mb=1 / MIB) if groups else settings).ddp_kwargs | self.placement
        ddp = construct(keywords) if construct else DistributedDataParallel(self.model, **keywords)
        if settings.deterministic or groups:
            self.hook = registered_hook(ddp, deterministic=settings.deterministic, groups=groups)
        elif settings.compression and self.purpose != "observing":  # DDP takes one hook only, and `observed` needs it
            ddp.register_comm_hook((ddp.process_group, settings.compression), backend_all_reduce)
        if self.hook or settings.compression:
            _refuse_dividing_by_fewer_ranks(ddp)
        if self.plan is not None and groups is None and self.purpose == "training":
            LayoutCheck(ddp, self.plan.workload, settings)
        if not self._is_stock_rival():
            self._cuts = cut_graphs_for(ddp, self.plan, settings)
        self.reports_starts = settings.deterministic
        self.settling_steps = 2 if settings.static_graph else 1
        self.warm_up_steps = _CUDA_STATISTICS_STEPS if ddp.device_type == "cuda" else self.settling_steps + 1
        return ddp

    def release(self) -> None:
        remove_ddp_hooks(self.module)
        vars(self.module).clear()
        self.hook = None
        if self._cuts is not None:
            self._cuts.release()

    @property
    def backward_count(self) -> int:
        return cast(Hook, self.hook).backward_count

    def bucket_layouts(self) -> Sequence[BucketLayout] | None:
        return cast(Hook, self.hook).bucket_layouts()

    def reduce_through(self, accumulation: Accumulation | None) -> None:
        cast(Hook, self.hook).accumulation = accumulation

    @contextmanager
    def observed(self) -> Iterator[ObservedStep]:
        """Each bucket's stamps are complete once its backward returns."""
        seen = ObservedStep()
        if self.hook is None:
            self._register_observing_hook(seen.reductions)
            yield seen
            return
        self.hook.observed = seen.reductions
        try:
            yield seen
        finally:
            self.hook.observed = None

    def compare_layout(self, launched: Layout) -> LayoutVerdict:
        gradients = {gradient.name: gradient for gradient in gradients_of(self.model)}
        built = [[gradients[name] for name in names] for names in launched]
        if self.settings.skip_all_reduce_unused_params:  # DDP does not launch all that it has built
            built = built_buckets(self.module) or []
        if not built or self.plan is None:
            return LayoutVerdict(not_checked="DDP did not report its buckets")
        return LayoutVerdict(layout_difference(built, self.plan.workload, self.settings))

    def _is_stock_rival(self) -> bool:
        """`validate` times other caps as a script would run them, with DDP's own cuts of a compiled graph."""
        if self.plan is None or self.purpose == "training" or self.settings.deterministic:
            return False
        planned, caps_bytes = self.plan.settings, self.settings.caps_bytes
        return max(caps_bytes) >= MIB and not (isinstance(planned, DdpSettings) and planned.caps_bytes == caps_bytes)

    def _regrouped_buckets(self) -> Layout | None:
        """The buckets for a hook to build, where DDP's keywords cannot."""
        if self.plan is None or not self.settings.regroups(self.plan.workload):
            return None
        return bucket_names(self.plan.workload.gradients, self.settings)

    def _register_observing_hook(self, seen: list[ObservedBucket]) -> None:
        names: dict[torch.Tensor, str] = {parameter: name for name, parameter in self.parameters.items()}
        now, compression = clock_for(device_of(self.model)).now, self.settings.compression

        def hook(group: dist.ProcessGroup, bucket: GradBucket) -> torch.futures.Future[torch.Tensor]:
            params = tuple(names[parameter] for parameter in bucket.parameters())
            observed = ObservedBucket(params=params, size_bytes=bucket.buffer().nbytes, ready=now())
            seen.append(observed)

            def note_end(future: torch.futures.Future[torch.Tensor]) -> torch.Tensor:
                observed.end = now()
                return future.value()

            return backend_all_reduce((group, compression), bucket).then(note_end)

        self.module.register_comm_hook(self.group, hook)


def _refuse_dividing_by_fewer_ranks(ddp: DistributedDataParallel) -> None:
    """DDP does not tell a comm hook how many ranks have joined. Both `ddp.join` and `Join` ask for this hook first."""
    stock = weakref.WeakMethod(ddp.join_hook)

    def join_hook(**keywords: Any) -> Any:
        if not keywords.get("divide_by_initial_world_size", True):
            raise InputError(
                "deterministic mode, compression and fine-grained buckets always divide by the world size, so "
                "divide_by_initial_world_size=False would give other gradients than DDP; leave out one or the other"
            )
        return cast(Callable[..., Any], stock())(**keywords)

    vars(ddp)["join_hook"] = join_hook


def wrap_by(
    construct: Constructor | None, model: nn.Module, plan: Plan | None, keywords: dict[str, Any]
) -> DistributedDataParallel:
    """`wrap`, for a caller that may build DDP itself. `keywords` are the modes, DDP's own and its placement."""
    with on_device_of(model):
        runtime = agreed_runtime(model, plan, keywords)
        ddp = runtime.start(None, construct)
    runtime.attach(ddp)
    return ddp


def agreed_runtime(model: nn.Module, plan: Plan | None, keywords: dict[str, Any]) -> DdpRuntime:
    """With the plan's settings under the caller's, once every rank has found that they fit and are the same."""
    plan, placement = named_as_in(model, plan), placement_in(keywords)

    def checked() -> tuple[DdpRuntime, object]:
        if not isinstance(model, nn.Module) or isinstance(model, DistributedDataParallel):
            raise InputError(f"model is a {type(model).__name__}; give wrap the plain torch.nn.Module")
        if plan is not None:
            check_type("plan", plan, Plan)
            plan.check_fits(gradients_of(model))
        planned = plan.settings if plan else DdpSettings()
        if not isinstance(planned, DdpSettings):
            raise InputError(
                f"this plan is for the {planned.strategy!r} strategy, which needs the optimizer too; "
                "use ddpsim.prepare(model, optimizer, plan)"
            )
        runtime = DdpRuntime(model, planned.overridden(keywords), plan, placement)
        return runtime, runtime.check(None)

    return agreed(checked, "wrap", group_in(placement))


def runtime_around(module: nn.Module) -> DdpRuntime | None:
    """For a DDP that the script has built itself, which it leaves as it is."""
    if not isinstance(module, DistributedDataParallel):
        return None
    return DdpRuntime(module.module, DdpSettings(), placement={"process_group": module.process_group})


def install_hook(
    ddp: DistributedDataParallel, *, deterministic: bool, groups: Sequence[Sequence[str]] | None = None
) -> None:
    """Gives a new DDP the hook with no plan, as calibration and the self-test do. `groups` are as for `Hook`."""
    runtime = DdpRuntime(
        ddp.module, DdpSettings(deterministic=deterministic), None, {"process_group": ddp.process_group}
    )
    runtime.hook = registered_hook(ddp, deterministic=deterministic, groups=groups)
    runtime.attach(ddp)


def backend_all_reduce(
    state: tuple[dist.ProcessGroup, Compression | None], bucket: GradBucket
) -> torch.futures.Future[torch.Tensor]:
    """PyTorch's own hooks. DDP would refuse the bf16 one by its name on Gloo, which can run it."""
    group, compression = state
    if compression is None:
        return default_hooks.allreduce_hook(group, bucket)
    hook = default_hooks.fp16_compress_hook if compression == "fp16" else default_hooks.bf16_compress_hook
    return hook(group, bucket)
