"""Plan DistributedDataParallel's gradient buckets by simulation, then prove the plan on real ranks.

The names in `__all__`, `ddpsim.collectives`, `ddpsim.figures` and `ddpsim_torch.diffdist` are public.
All else is private. Planning never imports torch: the names that need it load on first use.
"""

import importlib
import os
import sys
from typing import TYPE_CHECKING, Any

from ddpsim.data.advice import Advice
from ddpsim.data.cluster import Cluster
from ddpsim.data.plan import Plan
from ddpsim.data.timeline import Timeline
from ddpsim.data.validation import Validation
from ddpsim.data.workload import Workload
from ddpsim.errors import DdpsimWarning, InputError, RunError
from ddpsim.planner.planning import plan
from ddpsim.strategies.simulation import simulate

if TYPE_CHECKING:
    from ddpsim.planner.advisor import advise
    from ddpsim.planner.sweeping import sweep
    from ddpsim.views.explorer import explore
    from ddpsim_torch.base.job import Job
    from ddpsim_torch.measure.autotuner import autotune
    from ddpsim_torch.measure.calibration.calibrator import calibrate
    from ddpsim_torch.measure.estimation.config_advisor import advise_config
    from ddpsim_torch.measure.estimation.config_estimator import estimate_config
    from ddpsim_torch.measure.estimation.estimator import estimate
    from ddpsim_torch.measure.profiler import profile
    from ddpsim_torch.measure.recorder import record
    from ddpsim_torch.runtime.api import clip_grad_norm_, full_state, prepare, wrap
    from ddpsim_torch.runtime.microbatches.loop import microbatches
    from ddpsim_torch.runtime.microbatches.sampler import MicrobatchSampler
    from ddpsim_torch.runtime.recipes import apply_recipe
    from ddpsim_torch.validation.validator import validate

__version__ = "0.1.0"
__all__ = [
    "Advice",
    "Cluster",
    "DdpsimWarning",
    "InputError",
    "Job",
    "MicrobatchSampler",
    "Plan",
    "RunError",
    "Timeline",
    "Validation",
    "Workload",
    "advise",
    "advise_config",
    "apply_recipe",
    "autotune",
    "calibrate",
    "clip_grad_norm_",
    "estimate",
    "estimate_config",
    "explore",
    "full_state",
    "microbatches",
    "plan",
    "prepare",
    "profile",
    "record",
    "simulate",
    "sweep",
    "validate",
    "wrap",
]

_LOADED_ON_USE = {
    "Job": "ddpsim_torch.base.job",
    "MicrobatchSampler": "ddpsim_torch.runtime.microbatches.sampler",
    "advise": "ddpsim.planner.advisor",
    "advise_config": "ddpsim_torch.measure.estimation.config_advisor",
    "apply_recipe": "ddpsim_torch.runtime.recipes",
    "autotune": "ddpsim_torch.measure.autotuner",
    "calibrate": "ddpsim_torch.measure.calibration.calibrator",
    "clip_grad_norm_": "ddpsim_torch.runtime.api",
    "estimate": "ddpsim_torch.measure.estimation.estimator",
    "estimate_config": "ddpsim_torch.measure.estimation.config_estimator",
    "explore": "ddpsim.views.explorer",
    "full_state": "ddpsim_torch.runtime.api",
    "microbatches": "ddpsim_torch.runtime.microbatches.loop",
    "prepare": "ddpsim_torch.runtime.api",
    "profile": "ddpsim_torch.measure.profiler",
    "record": "ddpsim_torch.measure.recorder",
    "sweep": "ddpsim.planner.sweeping",
    "validate": "ddpsim_torch.validation.validator",
    "wrap": "ddpsim_torch.runtime.api",
}

if "ipykernel" in sys.modules:
    importlib.import_module("ddpsim.views.html").show_warnings_as_boxes()


def __getattr__(name: str) -> Any:
    if name in ("collectives", "figures"):
        return importlib.import_module(f"ddpsim.{name}")
    if name not in _LOADED_ON_USE:
        raise AttributeError(f"module 'ddpsim' has no attribute {name!r}")
    return getattr(importlib.import_module(_LOADED_ON_USE[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def _workload_named(name: str) -> Workload:
    """A workload from a file, a preset or a job. It lives here because only a job needs the backend."""
    from ddpsim.formats.workload_presets import WORKLOAD_PRESETS

    if os.path.exists(name):
        return Workload.load(name)
    if name in WORKLOAD_PRESETS:
        return Workload.preset(name)
    from ddpsim_torch.measure.job_sizes import sizes_of_job

    return sizes_of_job(name)
