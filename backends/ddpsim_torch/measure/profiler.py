"""`ddpsim.profile`, and the training step that it shares with `ddpsim.estimate`."""

from contextlib import ExitStack, nullcontext
from dataclasses import replace

import torch
from torch import nn
from torch.optim import Optimizer

from ddpsim.data.checks import check_count
from ddpsim.data.workload import Workload
from ddpsim.errors import InputError
from ddpsim_torch.base.devices import device_of
from ddpsim_torch.base.job import Job, Step, checked_loss, run_step
from ddpsim_torch.base.live_ddp import hidden_from_ddp, refuse_sharded
from ddpsim_torch.base.progress import report_progress
from ddpsim_torch.base.training_state import clear_gradients, optimized_tensors, preserved, trained_tensors
from ddpsim_torch.measure.anatomy import optimizer_state, state_tensors
from ddpsim_torch.measure.compiled_graphs import CompiledGraphs
from ddpsim_torch.measure.stopwatch import StampedStep, Stopwatch, TwoClocks, step_clock
from ddpsim_torch.measure.summary import summarize
from ddpsim_torch.measure.survey import Survey

WARM_UP_STEPS = 2
"""The first step compiles, picks kernels and builds the optimizer's state; the second settles the allocator."""
DEFAULT_STEPS = 8
MAX_STEPS = 10_000
OPTIMIZER_COMMUNICATES = (
    "The optimizer communicates. That counts as part of its time, and is not scaled to other clusters."
)


def profile(
    model: nn.Module,
    step: Step,
    *,
    steps: int = DEFAULT_STEPS,
    optimizer: Optimizer | None = None,
    accumulation_steps: int = 1,
    max_grad_norm: float | None = None,
) -> Workload:
    """Times a plain module's training step on this process, adding no communication.

    `step(model)` runs one microbatch's forward and returns its loss. The times are medians over `steps` steps,
    after two that warm up. With `max_grad_norm` each step clips its gradients. Weights, gradients, buffers,
    optimizer state and RNG are left as they were, and so is a DDP wrapper that holds the module.

    Keywords:
        optimizer, accumulation_steps, max_grad_norm: As for a `Job`.

    Example:
        workload = ddpsim.profile(model, lambda module: module(batch).sum(), optimizer=optimizer)
    """
    check_count("steps", steps, low=1, high=MAX_STEPS)
    if isinstance(model, nn.Module):  # Job refuses anything else
        refuse_sharded(model)
    job = Job(model, step, optimizer=optimizer, accumulation_steps=accumulation_steps, max_grad_norm=max_grad_norm)
    stopwatch = Stopwatch(model, step_clock(device_of(model)))
    runner, total = StepRunner(job, stopwatch), WARM_UP_STEPS + steps
    survey = Survey(model, [parameter for _, parameter in stopwatch.parameters])
    graphs, stamped = CompiledGraphs(model, stopwatch, survey), []
    with preserved(model, optimizer), hidden_from_ddp(model), stopwatch.attached(), ExitStack() as landmarks:
        landmarks.enter_context(graphs.attached())
        for done in range(total):
            report_progress("Profiling", done, total)
            if done == WARM_UP_STEPS:
                landmarks.enter_context(stopwatch.marking(survey.landmarks()))
            # On a GPU, every other timed step shows the device's time without its waits for the host.
            stopwatch.holds_device = isinstance(stopwatch.clock, TwoClocks) and done > WARM_UP_STEPS and done % 2 == 1
            stamped.append(runner.run(survey if done == WARM_UP_STEPS - 1 else None))
        stopwatch.clock.synchronize()
        workload = graphs.described(runner.workload(stamped[WARM_UP_STEPS:], survey))
    report_progress("Profiling", total, total)
    return replace(workload, source=f"median of {steps} profiled step(s)")


class StepRunner:
    """Takes steps as a training loop does, so that memory is freed and allocated in the same pattern."""

    def __init__(self, job: Job, stopwatch: Stopwatch) -> None:
        self._job, self._stopwatch = job, stopwatch
        self._parameters = trained_tensors(job.model, job.optimizer)
        self._optimizer_communicates = False

    def run(self, survey: Survey | None = None) -> StampedStep:
        """One step. A survey sees its first microbatch and its optimizer."""
        stamped = StampedStep(held=self._stopwatch.holds_device)
        clear_gradients(self._parameters)
        torch.clear_autocast_cache()  # an autocast block around the profile would keep the casts of old weights
        self._stopwatch.clock.synchronize()
        with torch.enable_grad():
            with ExitStack() as surveying:
                for context in (survey.attached(), survey.seeing_the_model(), survey) if survey else ():
                    surveying.enter_context(context)
                self._run_microbatch(stamped, survey)
            for _ in range(self._job.accumulation_steps - 1):
                self._run_microbatch(stamped, None)
            self._stopwatch.refuse_sparse_gradients()
            with survey or nullcontext():
                self.update(stamped)
        if survey is not None:
            survey.leave_out(state_tensors(self._job.optimizer) if self._job.optimizer else ())
            survey.finish()
        return stamped

    def update(self, stamped: StampedStep) -> None:
        """Clips and steps the optimizer."""
        job, stopwatch = self._job, self._stopwatch
        if job.max_grad_norm is not None:
            start = stopwatch.start()
            nn.utils.clip_grad_norm_(self._parameters, job.max_grad_norm)
            stamped.clip_spans = [(start, stopwatch.clock.now())]
        if job.optimizer is not None:
            stopwatch.communication.set_apart()
            start = stopwatch.start()
            job.optimizer.step()
            stamped.optimizer_spans = [(start, stopwatch.clock.now())]
            self._optimizer_communicates |= stopwatch.communication.resume()

    def workload(self, stamped: list[StampedStep], survey: Survey) -> Workload:
        """While the optimizer still has the state of these steps."""
        model, optimizer = self._job.model, self._job.optimizer
        workload = summarize(model, self._stopwatch, stamped, survey)
        notes = [*workload.notes, *[OPTIMIZER_COMMUNICATES] * self._optimizer_communicates]
        if optimizer is not None and set(model.parameters()).isdisjoint(optimized_tensors(optimizer)):
            notes.append(
                "The optimizer holds none of the model's parameters, so its time says nothing; build it on this model."
            )
        return replace(
            workload,
            optimizer=optimizer_state([optimizer] if optimizer else [], survey),
            max_grad_norm=self._job.max_grad_norm and float(self._job.max_grad_norm),
            notes=tuple(notes),
        )

    def _run_microbatch(self, stamped: StampedStep, survey: Survey | None) -> None:
        stopwatch = self._stopwatch
        start = stopwatch.start()
        loss = run_step(self._job, self._job.model)
        if stopwatch.arrivals:
            raise InputError("step ran backward itself; return the loss instead, or use ddpsim.record")
        checked_loss(loss)
        stopwatch.begin_backward()
        if survey is not None:
            survey.begin_backward()
        loss.backward()
        del loss  # freeing the graph is part of every step
        if survey is not None:
            survey.end_backward()
        stamped.microbatches.append(stopwatch.end_backward(start))
