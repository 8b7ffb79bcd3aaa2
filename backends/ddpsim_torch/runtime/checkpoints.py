"""Whole copies of state on the CPU, which say nothing of the strategy, the plan or the world size that made them."""

import copy
from typing import Any

from torch import Tensor, nn

from ddpsim_torch.base.torch_internals import module_versions, without_compile_prefix

State = dict[str, Any]


def on_cpu(value: Any, *, keep: bool = True) -> Any:
    """A copy that later steps leave alone. All ranks gather a DTensor together, and without `keep` drop it at once."""
    if isinstance(value, Tensor):
        value = value.detach()
        whole = value.full_tensor() if hasattr(value, "full_tensor") else value
        return whole.to("cpu", copy=True) if keep else None
    if type(value) in (list, tuple):
        return type(value)(on_cpu(each, keep=keep) for each in value)
    if type(value) is dict:
        return {key: on_cpu(each, keep=keep) for key, each in value.items()}
    return copy.deepcopy(value) if keep else None


def model_state(model: nn.Module, *, keep: bool) -> State:
    """Tied weights stay tied. The dictionary is changed in place, which keeps the modules' versions that it carries."""
    state: State = model.state_dict(keep_vars=True)
    copies: dict[Tensor, Tensor] = {}
    for name, value in state.items():
        if isinstance(value, Tensor) and value not in copies:
            copies[value] = on_cpu(value, keep=keep)
        state[name] = copies[value] if isinstance(value, Tensor) else on_cpu(value, keep=keep)
    return state


def without_compile_prefixes(state: State) -> State:
    for names in (state, module_versions(state)):
        entries = [(without_compile_prefix(name), names[name]) for name in names]
        names.clear()
        names.update(entries)
    return state
