"""`ddpsim.record`: a profile of a loop that ddpsim does not drive, from hooks alone."""

import weakref
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial, wraps
from typing import Any
from unittest.mock import patch

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from ddpsim.data.timeline import Timeline
from ddpsim.data.workload import Workload
from ddpsim.errors import InputError
from ddpsim_torch.base.devices import Stamp, device_of
from ddpsim_torch.base.job import check_model, is_under_ddp
from ddpsim_torch.base.live_ddp import hidden_from_ddp, refuse_sharded
from ddpsim_torch.base.live_fsdp_internals import is_fully_sharded
from ddpsim_torch.base.module_hooks import OwnHook, eager, is_scripted, tensors_in
from ddpsim_torch.base.torch_internals import (
    after_backward,
    after_clipping,
    in_backward,
    running_ddp,
    uncompiled,
    version_of,
)
from ddpsim_torch.base.training_state import optimized_tensors
from ddpsim_torch.measure.anatomy import optimizer_state
from ddpsim_torch.measure.compiled_graphs import CompiledGraphs
from ddpsim_torch.measure.ddp_work import keywords_of, without_ddps_work
from ddpsim_torch.measure.fsdp_work import FsdpWork, has_run_sharded
from ddpsim_torch.measure.profiler import OPTIMIZER_COMMUNICATES, WARM_UP_STEPS
from ddpsim_torch.measure.stopwatch import StampedStep, Stopwatch, step_clock
from ddpsim_torch.measure.summary import summarize
from ddpsim_torch.measure.survey import Survey
from ddpsim_torch.runtime.base import runtime_of

KEPT_STEPS = 50
_NOTABLE_SHARE = 0.1
_TAKE_TURNS = (
    "Parts of the model take turns: some steps froze what others trained. The workload holds all of them, and a "
    "typical step's times. Wrap the model in DDP while all of them are trainable."
)


class Recording:
    """What `record` yields."""

    _workload: Workload | None = None
    timeline: Timeline | None = None
    """Under FSDP2, a typical step as it was measured, with its all-gathers and reduce-scatters."""

    @property
    def workload(self) -> Workload:
        if self._workload is None:
            raise InputError("the recording has not finished; read .workload after the with block has ended")
        return self._workload


@contextmanager
def record(model: nn.Module) -> Iterator[Recording]:
    """Profiles the training loop that runs inside the block, without changing what it computes.

    Forward runs from the call of the model to the gradient of its output. Microbatches belong to one step until an
    optimizer steps or the gradients are cleared. The times are medians over the last 50 steps, less the warm-up.
    Under DDP each all-reduce is waited for as it starts, and left out of the times. Under FSDP2 all its work is left
    out, the workload says how the model was sharded, and the first step does not count.

    Example:
        with ddpsim.record(model) as recording:
            for _ in range(6):
                optimizer.zero_grad()
                model(batch).sum().backward()
                optimizer.step()
        print(recording.workload)
    """
    recorder, recording = Recorder(model), Recording()
    with recorder.attached():
        yield recording
    recording._workload, recording.timeline = recorder.workload(), recorder.timeline()


class Recorder:
    """Tells from hooks where forward, backward, clipping, the optimizer and each step begin and end.

    `on_step` is called after each step of an optimizer of this model, with the number of steps recorded so far.
    """

    def __init__(self, model: nn.Module, on_step: Callable[[int], None] | None = None) -> None:
        self._on_step = on_step
        self._ddp: Any = uncompiled(model) if is_under_ddp(model) else None
        self._model: nn.Module = model if self._ddp is None else self._ddp.get_submodule("module")
        check_model(self._model)
        if runtime_of(model) is not None:  # whose own collectives would pass for the model's
            refuse_sharded(model)
        if is_scripted(self._model):
            raise InputError(
                "a TorchScript module takes no hooks; use ddpsim.profile, or record a module that calls it"
            )
        self._hiding, self._hooks, self._surveying, self._landmarks = ExitStack(), ExitStack(), ExitStack(), ExitStack()
        self._on_model = ExitStack()
        self._fsdp: FsdpWork | None = None
        self._notes: dict[str, None] = {}
        self._steps: deque[StampedStep] = deque(maxlen=WARM_UP_STEPS + KEPT_STEPS)
        self._watched: dict[nn.Parameter, object] = {}
        self._optimizers: list[Optimizer] = []
        self._max_grad_norm: float | None = None
        self._scales_loss = False
        self._forwards = self._depth = 0
        self._forward_start: Stamp = None
        self._reached: dict[int, Stamp] = {}
        """The starts of the forwards, by number, whose outputs the running backward has reached."""
        self._continues_step = self._sees_operators = False

    @contextmanager
    def attached(self) -> Iterator[None]:
        model = self._model
        with ExitStack() as stack:
            for each in (self._hiding, self._hooks, self._on_model):
                stack.enter_context(each)
            is_plain = self._ddp is None and not any(map(is_fully_sharded, model.modules()))
            if is_plain and self._hiding.enter_context(hidden_from_ddp(model)):
                stack.enter_context(_before_calls(DistributedDataParallel, "__init__", self._stop_hiding))
            self._watch()
            self._hook_model()
            stack.enter_context(register_optimizer_step_pre_hook(eager(self._before_optimizer)))
            stack.enter_context(register_optimizer_step_post_hook(eager(self._after_optimizer)))
            stack.enter_context(after_clipping(eager(self._after_clipping)))
            stack.enter_context(_before_calls(torch.amp.GradScaler, "step", self._before_scaled_step))
            yield

    def timeline(self) -> Timeline | None:
        return self._fsdp.timeline(self._usual_steps()[0], self._stopwatch) if self._fsdp else None

    def _usual_steps(self) -> tuple[list[StampedStep], list[StampedStep]]:
        """Those of the commonest shape, and the others, both without the warm-up."""
        steps = list(self._steps)
        if not steps:
            raise InputError(
                "the with block ran no training step; record the module that the loop calls as module(...), which in "
                "a LightningModule may be an inner one, and run backward on a loss from the tensors that it returns"
            )
        if len(steps) == 1 and not steps[0].optimizer_spans:  # a bare loop of backwards does not mean accumulation
            steps = [StampedStep([microbatch]) for microbatch in steps[0].microbatches]
        # The loop may have been entered or left in the middle of a step.
        shapes = [(len(each.microbatches), bool(each.optimizer_spans)) for each in steps]
        usual = max(Counter(shapes).items(), key=lambda item: (item[1], item[0]))[0]
        warm_up = min(WARM_UP_STEPS, len(steps) // 2)
        whole = [place for place, shape in enumerate(shapes) if shape == usual]
        kept = [place for place in whole if place >= warm_up] or whole[-1:]
        others = [step for place, step in enumerate(steps) if place >= warm_up and place not in kept]
        return [steps[place] for place in kept], others

    def workload(self) -> Workload:
        """Of the steps so far."""
        kept, others = self._usual_steps()
        with self._as_autograd_sees_it():
            workload = summarize(self._model, self._stopwatch, kept, self._survey, saw_backward=False, others=others)
        workload = self._graphs.described(workload)
        notes = [*workload.notes, *self._notes]
        if len(self._trainable_sets) > 1 and any(gradient.intermittent for gradient in workload.gradients):
            notes.append(_TAKE_TURNS)
        if kept[-1].microbatches[0] is self._steps[0].microbatches[0]:
            notes.append("Only the first step was recorded whole, and a first step is slow. Record five or more.")
        early = [gradient for gradient in workload.gradients if not gradient.ready_s and not gradient.unused]
        if sum(each.size_bytes for each in early if not each.intermittent) > _NOTABLE_SHARE * workload.size_bytes:
            notes.append(
                f"{early[0].name!r} is used after the model returns, so that part of backward counts as forward and "
                "seems to overlap nothing. DDP needs such layers inside forward; move them there, or use profile."
            )
        host = workload.host
        if host is not None and self._scales_loss:  # it reads whether the gradients overflowed, and waits for that
            host = replace(host, clip_s=min(host.clip_s, workload.clip_s), waits_after=("backward", "optimizer"))
        workload = replace(
            workload,
            host=host,
            optimizer=optimizer_state(self._optimizers, None),
            max_grad_norm=self._max_grad_norm,
            ddp_kwargs=workload.ddp_kwargs | ({} if self._ddp is None else keywords_of(self._ddp)),
            source=f"median of {len(kept)} recorded step(s)",
            notes=tuple(notes),
        )
        return self._fsdp.as_unsharded(workload, self._fsdp.timeline(kept, self._stopwatch)) if self._fsdp else workload

    # What is watched

    def _hook_model(self) -> None:
        """Outside the hooks that it has so far."""
        model = self._model
        self._on_model.close()
        before, after = OwnHook(model, self._before_forward), OwnHook(model, self._after_forward)
        self._on_model.enter_context(model.register_forward_pre_hook(before, prepend=True, with_kwargs=True))
        self._on_model.enter_context(model.register_forward_hook(after, always_call=True))

    def _optimized_parameters(self) -> list[nn.Parameter]:
        return self._fsdp.shards if self._fsdp else list(self._model.parameters())

    def _as_autograd_sees_it(self) -> AbstractContextManager[None]:
        return self._fsdp.showing_gathered() if self._fsdp else nullcontext()

    def _watch(self) -> None:
        """Starts again, on all parameters that are trainable or have been."""
        self._hooks.close()
        self._steps.clear()
        present = set(self._optimized_parameters())
        self._watched = {each: _form(each) for each in present if each.requires_grad or each in self._watched}
        self._trainable_sets: set[frozenset[int]] = set()
        self._forwards_before_last_backward = 0
        self._gradient: _WatchedGradient | None = None
        with self._as_autograd_sees_it():
            self._stopwatch = Stopwatch(self._model, step_clock(device_of(self._model)), self._watched)
        self._now = self._stopwatch.clock.now
        self._update_start: Stamp = None
        """Where the work on the finished gradients began: unscaling, clipping, and then the optimizer."""
        self._optimizer_start: Stamp = None
        self._survey = Survey(self._model, [parameter for _, parameter in self._stopwatch.parameters])
        self._graphs = CompiledGraphs(self._model, self._stopwatch, self._survey)
        for context in (self._stopwatch.attached(), self._graphs.attached(), self._landmarks, self._surveying):
            self._hooks.enter_context(context)
        self._hooks.callback(self._stop_seeing_operators)
        self._surveying.callback(self._survey.finish)
        self._is_surveying = self._has_landmarks = False
        if self._ddp is not None:
            self._hooks.enter_context(without_ddps_work(self._ddp, self._stopwatch))
        if self._fsdp is not None:
            self._hooks.enter_context(self._fsdp.left_out(self._stopwatch, self._survey))

    def _stop_hiding(self, *_: object) -> None:
        """The loop uses DDP after all."""
        self._hooks.close()
        self._hiding.close()
        self._watch()

    def follow_parameters(self) -> None:
        """A trainer may move, cast, unfreeze or wrap the model inside the block."""
        if self._ddp is None and (ddp := running_ddp()) is not None:
            self._ddp = ddp
            self._stop_hiding()
        if self._fsdp is None and has_run_sharded(self._model):
            self._fsdp = FsdpWork(self._model)
            self._hook_model()
            self._watch()
        trainable = [each for each in self._optimized_parameters() if each.requires_grad]
        if not all(isinstance(each, nn.Parameter) for each in trainable):  # `torch.func.functional_call` is running
            return
        if any(self._watched.get(each) != _form(each) for each in trainable):
            if self._steps:
                self._notes["The trainable parameters changed inside the block, and only the steps since count."] = None
            self._watch()
        if len(self._trainable_sets) < 2:  # enough to know that they differ
            self._trainable_sets.add(frozenset(map(id, trainable)))

    # Forward

    def _before_forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._depth += 1
        if self._depth > 1:  # Lightning's training_step runs inside the call of its module, and calls it again
            return
        self._stopwatch.communication.resume()
        if not in_backward():  # which a checkpoint's recomputation is
            self._reached.clear()  # a backward that raised never reached its end
            if torch.is_grad_enabled():
                self.follow_parameters()
                self._start_looking(args, kwargs)
            else:  # hooks would turn off the fast path of PyTorch's transformer layers, which rounds differently
                self._landmarks.close()
                self._has_landmarks = False
                if self._fsdp is not None:
                    self._fsdp.begin_evaluation()
        self._forwards += 1
        self._forward_start = self._now()

    def _start_looking(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """The survey sees only forward's operators, because autograd picks other formulas under a dispatch mode."""
        if self._survey.turn is None:
            if not self._is_surveying:
                self._surveying.enter_context(self._survey.attached())
            self._is_surveying = self._sees_operators = True
            self._survey.see_input(args, kwargs)
            self._survey.__enter__()  # type: ignore[no-untyped-call]
        elif not self._has_landmarks:
            self._landmarks.enter_context(self._stopwatch.marking(self._survey.landmarks()))
            self._has_landmarks = True

    def _stop_seeing_operators(self) -> None:
        if self._sees_operators:
            self._sees_operators = False
            self._survey.__exit__(None, None, None)  # type: ignore[no-untyped-call]

    def _after_forward(self, _inputs: object, output: object) -> None:
        self._depth = max(self._depth - 1, 0)
        if self._depth:
            return
        self._stop_seeing_operators()
        self._survey.see_output(output)
        hook = partial(self._on_output_gradient, self._forwards, self._forward_start)
        for tensor in tensors_in(output):
            if tensor.grad_fn is not None:  # an evaluation forward has none, or its hook never fires
                tensor.register_hook(hook)

    # Backward

    def _on_output_gradient(self, number: int, start: Stamp, _gradient: torch.Tensor) -> None:
        if not self._reached:
            self._continues_step = self._gradient is not None and self._gradient.is_kept()
            self._continues_step |= self._fsdp is not None and not self._fsdp.has_reduced and bool(self._steps)
            after_backward(self._after_backward)
            if self._is_surveying:
                self._survey.begin_backward()
            self._stopwatch.begin_backward()
        self._reached[number] = start

    def _after_backward(self) -> None:
        first = min(self._reached)
        start = self._reached[first]
        self._reached.clear()
        if not self._stopwatch.arrivals:  # torch.autograd.grad, as in a gradient penalty, is part of forward
            if self._is_surveying:
                self._survey.turn = None
            return
        if first <= self._forwards_before_last_backward:  # that forward is already counted
            start = self._steps[-1].microbatches[-1].end
        self._forwards_before_last_backward = self._forwards
        microbatch = self._stopwatch.end_backward(start)
        if self._fsdp is not None:
            microbatch = self._fsdp.end_backward(microbatch)
        if self._is_surveying:
            self._survey.end_backward()
            self._surveying.close()
            self._is_surveying = False
        if not self._steps:
            self._stopwatch.refuse_sparse_gradients()
        if not self._continues_step:
            self._steps.append(StampedStep())
        self._steps[-1].microbatches.append(microbatch)
        # Queued from here it runs last, after DDP has written the averages into the gradients.
        after_backward(partial(self._begin_update, self._stopwatch.parameters[microbatch.arrivals[-1][0]][1]))

    # Clipping and the optimizer

    def _begin_update(self, last_ready: nn.Parameter) -> None:
        if self._fsdp is not None:
            last_ready = self._fsdp.shard_of(last_ready)
            self._stopwatch.communication.set_apart()  # the norm's all-reduce is the simulator's to add
        self._gradient = _WatchedGradient(last_ready)
        self._update_start = self._optimizer_start = self._now()  # an optimizer that took a closure goes on from here

    def _after_clipping(self, max_norm: float) -> None:
        # It may have been another model's. A DTensor does not show that it has changed.
        if self._gradient is not None and (self._fsdp is not None or self._gradient.has_changed()):
            self._max_grad_norm = max_norm if max_norm < float("inf") else None
            self._end_clipping()

    def _before_scaled_step(self, scaler: torch.amp.GradScaler) -> None:
        self._scales_loss |= scaler.is_enabled()

    def _before_optimizer(self, *_: object) -> None:
        if self._gradient is not None and (self._scales_loss or self._gradient.has_changed()):
            self._end_clipping()
        self._optimizer_start = self._now()
        self._stopwatch.communication.set_apart()

    def _end_clipping(self) -> None:
        self._optimizer_start = self._now()
        self._steps[-1].clip_spans.append((self._update_start, self._optimizer_start))
        self._update_start = self._optimizer_start

    def _after_optimizer(self, optimizer: Optimizer, *_: object) -> None:
        start, self._optimizer_start = self._optimizer_start, self._now()
        self._update_start = self._optimizer_start
        communicated = self._stopwatch.communication.resume()
        if self._steps and not self._watched.keys().isdisjoint(optimized_tensors(optimizer)):
            self._steps[-1].optimizer_spans.append((start, self._optimizer_start))
            self._gradient = None
            if communicated:
                self._notes[OPTIMIZER_COMMUNICATES] = None
            if optimizer not in self._optimizers:
                self._optimizers.append(optimizer)
            if self._on_step is not None:
                self._on_step(len(self._steps))


class _WatchedGradient:
    """Tells what has happened to a gradient since now, without keeping its memory."""

    def __init__(self, parameter: nn.Parameter) -> None:
        self._parameter, gradient = parameter, parameter.grad  # None if an optimizer in backward has used it up
        self._seen = None if gradient is None else (weakref.ref(gradient), version_of(gradient))

    def has_changed(self) -> bool:
        gradient = self._parameter.grad
        if gradient is None or self._seen is None:
            return False
        return gradient is not self._seen[0]() or version_of(gradient) != self._seen[1]

    def is_kept(self) -> bool:
        gradient = self._parameter.grad
        if gradient is None or self._seen is None or gradient is not self._seen[0]():
            return False
        # Clipping changes it in place as zeroing does, and only its values tell the two apart.
        return not self.has_changed() or bool(getattr(gradient, "to_local", gradient.detach)().any())


def _form(parameter: nn.Parameter) -> object:
    return parameter.dtype, parameter.device


def _before_calls(owner: type, name: str, hook: Callable[[Any], None]) -> AbstractContextManager[object]:
    method = getattr(owner, name)

    @wraps(method)
    def hooked(self: object, *args: Any, **kwargs: Any) -> Any:
        hook(self)
        return method(self, *args, **kwargs)

    return patch.object(owner, name, hooked)
