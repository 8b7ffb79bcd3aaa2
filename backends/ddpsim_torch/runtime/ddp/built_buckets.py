"""The buckets that a real DistributedDataParallel has built."""

from collections.abc import Sequence
from typing import Any

from torch.nn.parallel import DistributedDataParallel

from ddpsim.data.buckets import bucket_names
from ddpsim.data.workload import Gradient, Workload
from ddpsim.errors import warn
from ddpsim.strategies.ddp import DdpSettings
from ddpsim.units import format_bytes
from ddpsim_torch.base.dynamo_internals import never_compiled
from ddpsim_torch.base.parameters import gradients_of
from ddpsim_torch.base.torch_internals import first_bucket_sizes, rebuilt_bucket_indices


def built_buckets(ddp: DistributedDataParallel) -> list[list[Gradient]] | None:
    """In launch order, or None until DDP has settled on them and says so, which takes about three steps.

    None means that nothing could be checked, and never that the buckets are as planned.
    This reads DDP's log, as asking the reducer for its buckets would allocate another copy of them.
    """
    if ddp.find_unused_parameters and not ddp.static_graph:
        return _registered_buckets(list(gradients_of(ddp.module)), first_bucket_sizes(ddp)[::-1])[::-1]
    if (indices := rebuilt_bucket_indices(ddp)) is None:
        return None
    gradients = gradients_of(ddp.module)
    return [[gradients[index] for index in bucket] for bucket in indices]


def layout_difference(built: Sequence[Sequence[Gradient]], workload: Workload, settings: DdpSettings) -> str | None:
    """How DDP's buckets differ from the planned ones. Their order is left aside: DDP promises none for the last."""
    planned = bucket_names(workload.gradients, settings)
    if workload.detail == "names":
        built_names = {frozenset(gradient.name for gradient in bucket) for bucket in built}
        missing = [f"{names[0]!r} to {names[-1]!r}" for names in planned if frozenset(names) not in built_names]
    else:
        size_of = {gradient.name: gradient.size_bytes for gradient in workload.gradients}
        built_sizes = {sum(gradient.size_bytes for gradient in bucket) for bucket in built}
        planned_sizes = (sum(size_of[name] for name in names) for names in planned)
        missing = [format_bytes(size) for size in planned_sizes if size not in built_sizes]
    if not missing:
        return None
    return f"DDP built {len(built)} buckets for the {len(planned)} planned, and none is the bucket of {missing[0]}"


class LayoutCheck:
    """Looks after each forward until DDP has settled its buckets, warns if they are not the plan's, and leaves."""

    def __init__(self, ddp: DistributedDataParallel, workload: Workload, settings: DdpSettings) -> None:
        self._workload, self._settings = workload, settings
        self._handle = ddp.register_forward_hook(self)

    @never_compiled
    def __call__(self, ddp: Any, inputs: object, output: object) -> None:
        if (built := built_buckets(ddp)) is None:
            return
        self._handle.remove()
        if difference := layout_difference(built, self._workload, self._settings):
            warn(
                f"{difference}. Training goes on, perhaps more slowly than predicted. Gradients may come in another "
                "order than when profiled (as under autocast), or DDP_SET_LAST_BUCKET_CAP may be set; "
                "profile the step that you train with and plan again."
            )


def _registered_buckets(gradients: list[Gradient], sizes_bytes: Sequence[int]) -> list[list[Gradient]]:
    """Before any rebuild, each bucket starts at the first gradient left and takes those of its dtype."""
    buckets = []
    for left_bytes in sizes_bytes:
        bucket: list[Gradient] = []
        passed_over = []
        for gradient in gradients:
            if not bucket or (left_bytes > 0 and gradient.dtype == bucket[0].dtype):
                bucket.append(gradient)
                left_bytes -= gradient.size_bytes
            else:
                passed_over.append(gradient)
        buckets.append(bucket)
        gradients = passed_over
    return buckets
