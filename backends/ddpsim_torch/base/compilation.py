"""Whether `torch.compile` is in play, and the names that it gives a model's parts."""

from dataclasses import replace
from typing import Any, TypeVar

from torch import nn

from ddpsim.data.plan import Plan
from ddpsim_torch.base.torch_internals import is_compiled, is_compiled_function, without_compile_prefix

MaybePlan = TypeVar("MaybePlan", Plan, Plan | None)


def has_compiled_parts(model: nn.Module, step: object = None) -> bool:
    return is_compiled_function(step) or any(map(is_compiled, model.modules()))


def named_as_in(model: nn.Module, plan: MaybePlan) -> MaybePlan:
    """The plan with this model's names, which differ by `_orig_mod.` if only one of the two was compiled."""
    if not isinstance(plan, Plan) or not isinstance(model, nn.Module):  # the caller refuses those
        return plan
    # The innermost module comes last and wins, so that a name always leads past `torch.compile`'s wrapper.
    named = (*model.named_modules(remove_duplicate=False), *model.named_parameters(remove_duplicate=False))
    names = {without_compile_prefix(name): name for name, _ in named}

    def own(name: str) -> str:
        return names.get(without_compile_prefix(name), name)

    def renamed(record: Any, field: str) -> Any:
        value = getattr(record, field)
        return replace(record, **{field: own(value) if isinstance(value, str) else tuple(map(own, value))})

    workload, settings = plan.workload, plan.settings
    if workload.detail != "names" or all(own(each.name) == each.name for each in workload.gradients):
        return plan
    modules = {own(each.name): renamed(each, "name") for each in workload.modules if without_compile_prefix(each.name)}
    workload = replace(
        workload,
        gradients=tuple(renamed(renamed(each, "name"), "aliases") for each in workload.gradients),
        frozen=tuple(renamed(each, "name") for each in workload.frozen),
        modules=tuple(modules.values()),
    )
    if units := getattr(settings, "units", None):
        settings = replace(settings, **{"units": tuple(renamed(unit, "modules") for unit in units)})
    buckets, gathers = (tuple(renamed(each, "params") for each in side) for side in (plan.buckets, plan.gathers))
    return replace(plan, workload=workload, settings=settings, buckets=buckets, gathers=gathers)
