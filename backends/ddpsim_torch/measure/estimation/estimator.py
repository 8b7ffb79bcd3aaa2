"""`ddpsim.estimate`."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from ddpsim.data.checks import MAX_SECONDS, check_number
from ddpsim.data.gpus import Gpu, chosen_gpu
from ddpsim.data.workload import Workload
from ddpsim.errors import InputError
from ddpsim.units import format_seconds
from ddpsim_torch.base.devices import device_of
from ddpsim_torch.base.job import Job, Step
from ddpsim_torch.base.training_state import preserved
from ddpsim_torch.measure.estimation.emulation import ANSWERED, EmulatedGpu
from ddpsim_torch.measure.estimation.roofline import Roofline
from ddpsim_torch.measure.profiler import StepRunner
from ddpsim_torch.measure.stopwatch import Stopwatch, TwoClocks
from ddpsim_torch.measure.survey import Survey

UNCERTAINTY = 0.17
"""Four in five published steps are estimated within this, each with its source left out of the fit."""
_SHORTEST_STEP_S = 1e-4
_Survey = TypeVar("_Survey", bound=Survey)


def estimate(
    model: nn.Module,
    step: Step,
    *,
    gpu: str | Mapping[str, Any] = "A100",
    step_s: float | None = None,
    optimizer: Optimizer | None = None,
    max_grad_norm: float | None = None,
) -> Workload:
    """A workload from each operator's FLOPs, bytes and launches, for a model built on the meta device.

    `gpu` is a name such as "H100", or a dict with `memory_bytes`, `memory_bytes_per_s` and `flops_per_s` for each type.
    `step_s` scales all times to a step measured on one GPU: forward, backward, and clipping and the optimizer if given.

    Example:
        with torch.device("meta"):
            model, batch = torch.nn.Linear(8192, 8192), torch.ones(4096, 8192)
        workload = ddpsim.estimate(model, lambda module: module(batch).sum(), gpu="H100")
    """
    hardware = chosen_gpu(gpu)
    if step_s is not None:
        check_number("step_s", step_s, low=_SHORTEST_STEP_S, high=MAX_SECONDS, unit=" of seconds")
    job = Job(model, step, optimizer=optimizer, max_grad_norm=max_grad_norm)
    if (device := device_of(model)).type != "meta":
        raise InputError(
            f"the model is on {device}, not the meta device; build it and its inputs under "
            "`with torch.device('meta'):`, since .to('meta') unties shared weights, or time it with ddpsim.profile"
        )
    emulated = EmulatedGpu(hardware, Roofline())
    return as_estimate(emulate(job, emulated, Survey)[0], hardware, emulated.notes, step_s)


def as_estimate(workload: Workload, hardware: Gpu, notes: Collection[str], step_s: float | None = None) -> Workload:
    """An emulated step with its GPU, its source and its caveats."""
    if step_s is None:
        source = f"roofline for the {hardware.name}"
        caveat = "A real step can differ by a sixth, and by more if it waits for the host or is compiled."
    else:
        workload = workload.scaled(compute_speed=workload.compute_s / step_s)
        source = f"roofline for the {hardware.name}, scaled to a step of {format_seconds(step_s)}"
        caveat = "Only the total was measured, not how it is shared among the layers."
    note = f"Compute times are an estimate ({source}). {caveat} Profile or trace a real step when you can."
    return replace(
        workload,
        origin="estimate",
        device=hardware.name,
        gpu=hardware.spec,
        uncertainty=UNCERTAINTY if step_s is None else 0.0,
        source=source,
        notes=(
            " ".join([note, *(each for each in notes if each == ANSWERED)]),
            *(each for each in notes if each != ANSWERED),
            *workload.notes,
        ),
    )


def emulate(job: Job, emulated: EmulatedGpu, make_survey: Callable[..., _Survey]) -> tuple[Workload, _Survey]:
    """One step, which is timed and surveyed at once, since looking takes no emulated time."""
    stopwatch = Stopwatch(job.model, TwoClocks(emulated, emulated.host_now))
    survey = make_survey(job.model, [parameter for _, parameter in stopwatch.parameters], stopwatch.mark)
    runner = StepRunner(replace(job, step=_on_meta(job.step)), stopwatch)
    with preserved(job.model, job.optimizer), torch.compiler.set_stance("force_eager"):
        with emulated.emulating(), stopwatch.attached():
            stamped = runner.run(survey)
            runner.update(stamped)  # again, since an optimizer's first step also builds its state
        return runner.workload([stamped], survey), survey


def _on_meta(step: Step) -> Step:
    """Tensors that the step makes go to the meta device too, and what cannot work there is explained."""

    def meta_step(model: nn.Module) -> torch.Tensor:
        try:
            with torch.device("meta"):
                return step(model)
        except RuntimeError as error:
            if "meta" not in str(error).lower():
                raise
            raise InputError(
                f"step cannot run on the meta device ({str(error).splitlines()[0]}); make its inputs there too, and "
                "avoid whatever depends on a tensor's values, such as .item() or a boolean mask"
            ) from error
        except ValueError as error:
            if "process group" not in str(error) or dist.is_initialized():
                raise
            raise InputError(
                "step calls torch.distributed, and there is no process group; first call "
                'torch.distributed.init_process_group("fake", rank=0, world_size=N) with the ranks that will train'
            ) from error

    return meta_step
