"""Checks that a plan changes nothing but speed, one tensor at a time on the device.

The job runs its own step, so gradients arrive when and where they do in training. But hooks replace their values with
random numbers from a seed. That lets a job be checked although it never computes the same gradients twice, and nothing
has to be kept for the comparison: each rank draws its contribution to a tensor again, a plain all-reduce gives the mean
that stock DDP computes, and the runtime's result must equal it up to rounding.

A strategy that shards the optimizer is also held to the weights that the stock one has after the same update. Those are
too large to keep on every rank, so each rank keeps some of the tensors on its host, and judges those for all.
"""

import hashlib
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import SGD, Optimizer

from ddpsim.data.plan import DEFAULT, PLAN
from ddpsim.data.settings import MODE_KEYWORDS, Settings
from ddpsim.data.validation import BITS, GRADIENTS, WEIGHTS
from ddpsim.planner.verdicts import title_of
from ddpsim.strategies.ddp import DdpSettings
from ddpsim_torch.base.groups import from_all_ranks
from ddpsim_torch.base.parameters import ddp_parameters
from ddpsim_torch.base.progress import report_progress
from ddpsim_torch.base.training_state import preserved_rng
from ddpsim_torch.jobs.replay import PacedOptimizer
from ddpsim_torch.runtime.base import AnyRuntime
from ddpsim_torch.runtime.registry import runtime_class
from ddpsim_torch.validation.trainer import Trainer
from ddpsim_torch.validation.twins import copy_of

_ROUNDING_KEYWORDS = ("compression", "param_dtype", "reduce_dtype")
_COMPRESSED = {"fp16": "float16", "bf16": "bfloat16"}
_SCALE = 2**-6
"""Of the contributions: their norm fits in float16, and each of them stays a normal number there."""
_UPDATE_TOLERANCE = 0.1
"""Of a tensor's largest change. Some optimizers work in bfloat16, and so magnify a gradient's last bit."""


@dataclass
class Findings:
    """The same on all ranks. The dictionaries go by the name of the check."""

    failures: dict[str, str] = field(default_factory=dict)
    not_checked: dict[str, str] = field(default_factory=dict)
    digests: dict[str, tuple[str, ...]] = field(default_factory=dict)


class _Reduced(NamedTuple):
    """What one rank found in one step's mean gradients."""

    wrong: str | None
    digests: dict[str, bytes]
    arrivals: dict[str, int]
    """How often each parameter got a gradient on this rank."""


def check_results(trainer: Trainer, planned: Settings, default: Settings, *, digests: bool) -> Findings:
    """With `digests`, deterministic mode must also give the same bits under the plan as under the default."""
    exact = {PLAN: _deterministic(planned), DEFAULT: _deterministic(default)} if digests else {}
    runs = [planned, *(settings for settings in exact.values() if settings != planned)]
    # Where each microbatch is reduced on its own, the sum of two has other bits than under DDP.
    sums_first = all(runtime_class(each).runs_microbatches for each in (planned, default))
    microbatches = min(trainer.job.accumulation_steps, 2) if sums_first else 1
    checker = _Checker(trainer, passes=len(runs), microbatches=microbatches)
    findings, results, title = Findings(), [], title_of(default.strategy)
    stock = default.parse({key: value for key, value in default.keywords.items() if key not in MODE_KEYWORDS})
    if not isinstance(planned, DdpSettings):
        results.append(checker.compare_updates(planned, stock, findings))
    for settings in runs[len(results) :]:
        with checker.reduced(settings) as (runtime, arrivals):
            results.append(checker.compare_gradients(runtime, settings, arrivals))
    if wrong := _first_of_all_ranks(next((result.wrong for result in results if result.wrong), None)):
        with checker.reduced(stock) as (runtime, arrivals):
            under_stock = _first_of_all_ranks(checker.compare_gradients(runtime, stock, arrivals).wrong)
        if under_stock == wrong:  # as when a hook of the job's own changes the gradient
            findings.not_checked[GRADIENTS] = f"even under stock {title}, {wrong!r} does not get the ranks' mean"
        else:
            findings.failures[GRADIENTS] = f"The gradient of {wrong!r} differs from stock {title}'s."
    if digests:
        _compare_digests({name: results[runs.index(settings)] for name, settings in exact.items()}, findings)
    else:
        findings.not_checked[BITS] = "that takes deterministic mode"
    return findings


def memory_for_checks(largest_tensor_elements: int) -> int:
    """The device's bytes that a comparison takes beside training's own: a few copies of one tensor in float32."""
    return 3 * 4 * largest_tensor_elements


class _Checker:
    def __init__(self, trainer: Trainer, *, passes: int, microbatches: int) -> None:
        self._microbatches = microbatches
        self._trainer, self._parameters = trainer, dict(ddp_parameters(trainer.job.model))
        self._rank, self._world_size = dist.get_rank(), dist.get_world_size()
        by_size = sorted(self._parameters, key=lambda name: self._parameters[name].nbytes)
        self._keepers = {name: index % self._world_size for index, name in enumerate(by_size)}
        """Whose host keeps each weight. In the model's own order, every other rank might get only biases."""
        self._compared, self._total = 0, passes * len(self._parameters)
        report_progress("Checking gradients", 0, self._total)

    @contextmanager
    def reduced(
        self, settings: Settings, optimizer: Optimizer | None = None
    ) -> Iterator[tuple[AnyRuntime, Counter[str]]]:
        """Inside, the runtime has reduced one step's contributions. Every such step draws the same random numbers."""
        trainer, microbatches, arrivals = self._trainer, self._microbatches, Counter[str]()

        def hook_into(name: str, parameter: Tensor, hooks: ExitStack) -> None:
            def substitute(gradient: Tensor | None) -> Tensor | None:
                return None if gradient is None else _contribution(name, arrivals[name] + 1, gradient, gradient.dtype)

            def count(parameter: Tensor) -> None:  # apart, as torch.autograd.grad accumulates nothing
                arrivals[name] += 1

            hooks.enter_context(parameter.register_hook(substitute))
            hooks.enter_context(parameter.register_post_accumulate_grad_hook(count))

        same_draws = partial(preserved_rng, [torch.empty(0, device=trainer.device)])
        with trainer.running(settings, optimizer=optimizer) as runtime:
            with same_draws():
                for _ in range(runtime.settling_steps):
                    trainer.backward(runtime, microbatches, scaled=False)
            with same_draws(), runtime.hooking(hook_into):
                trainer.backward(runtime, microbatches, scaled=False)
            yield runtime, arrivals

    @torch.no_grad()
    def compare_gradients(self, runtime: AnyRuntime, settings: Settings, arrivals: Counter[str]) -> _Reduced:
        most_arrivals = torch.tensor([arrivals[name] for name in self._parameters], device=self._trainer.device)
        dist.all_reduce(most_arrivals, dist.ReduceOp.MAX)
        wrong, digests = None, {}
        for (name, parameter), most in zip(self._parameters.items(), most_arrivals.tolist(), strict=True):
            gradient = runtime.whole_gradient(name)
            mean = torch.zeros(parameter.shape, dtype=_widened(parameter.dtype), device=self._trainer.device)
            for arrival in range(1, arrivals[name] + 1):
                mean += _contribution(name, arrival, mean, parameter.dtype)
            dist.all_reduce(mean.div_(self._world_size))
            # Each rank's addition may round, in an order that depends on the buckets.
            tolerance = (self._world_size + 4) * most * _epsilon(parameter.dtype, settings) * 2 * _SCALE
            if not (most == 0 if gradient is None else bool((mean.sub_(gradient).abs() <= tolerance).all())):
                wrong = wrong or name
            if gradient is not None and settings.deterministic:
                digests[name] = _digest(gradient)
            self._compared += 1
            report_progress("Checking gradients", min(self._compared, self._total), self._total)
        return _Reduced(wrong, digests, arrivals)

    def compare_updates(self, planned: Settings, stock: Settings, findings: Findings) -> _Reduced:
        """Updates the same weights under the stock settings and under the plan, whose gradients it compares too."""
        with self.reduced(stock, self._optimizer()) as (runtime, stock_arrivals):
            expected, changes = dict(self._own_weights(runtime)), dict[str, float]()
            original = dict(expected) if self._trainer.runs_own_model else None  # or else each twin starts anew
            self._update(runtime)
            for name, weight in self._own_weights(runtime):
                expected[name], changes[name] = weight, _largest_change(expected[name], weight)
        self._restore(original)
        with self.reduced(planned, self._optimizer()) as (runtime, arrivals):
            reduced = self.compare_gradients(runtime, planned, arrivals)
            self._update(runtime)
            wrong, digests = None, dict[str, bytes]()
            for name in self._parameters:
                weight = runtime.whole_weight(name).cpu()
                if name in expected and not _same_update(weight, expected.pop(name), changes[name]):
                    wrong = wrong or name
                digests[name] = _digest(weight)
                report_progress("Checking weights", len(digests), len(self._parameters))
        first, *others = from_all_ranks(digests)
        self._restore(original)

        if unequal := next((name for name in first if any(other[name] != first[name] for other in others)), None):
            findings.failures[WEIGHTS] = f"After an update, the weight {unequal!r} differs between the ranks."
        elif any(from_all_ranks(arrivals != stock_arrivals)):
            findings.not_checked[WEIGHTS] = "the job used other parameters in the two steps"
        elif wrong := _first_of_all_ranks(wrong):
            title = title_of(stock.strategy)
            findings.failures[WEIGHTS] = f"After an update, the weight {wrong!r} differs from stock {title}'s."
        elif not any(from_all_ranks(any(changes.values()))):
            findings.not_checked[WEIGHTS] = "the optimizer's first step changes no weight"
        return reduced

    def _update(self, runtime: AnyRuntime) -> None:
        self._trainer.clip(runtime, scaled=False)
        self._trainer.update(runtime, scaled=False)

    def _optimizer(self) -> Optimizer:
        """The job's own as it is now, or one that really updates where the job has none."""
        own = self._trainer.job.optimizer
        is_real = own is not None and not isinstance(own, PacedOptimizer)
        return copy_of(own) if own and is_real else SGD(self._parameters.values(), lr=1.0)

    def _own_weights(self, runtime: AnyRuntime) -> Iterator[tuple[str, Tensor]]:
        for name, keeper in self._keepers.items():
            weight = runtime.whole_weight(name)
            if keeper == self._rank:
                yield name, weight.to("cpu", copy=True)

    def _restore(self, own_weights: dict[str, Tensor] | None) -> None:
        if own_weights is None:
            return
        for name, parameter in self._parameters.items():
            weight = own_weights.get(name, parameter.detach()).to(parameter.device).contiguous()
            dist.broadcast(weight, self._keepers[name])
            parameter.data.copy_(weight)


def _contribution(name: str, arrival: int, like: Tensor, dtype: torch.dtype) -> Tensor:
    """This rank's gradient. It stays away from zero, where rounding could turn the sign of an optimizer's update."""
    seed = hashlib.sha256(repr((name, arrival, dist.get_rank())).encode()).digest()
    generator = torch.Generator(like.device).manual_seed(int.from_bytes(seed[:8], "little"))
    values = torch.rand(like.shape, dtype=_widened(like.dtype), device=like.device, generator=generator)
    # Squaring fills the low bits, without which most sums would be exact, and the same in any order.
    return values.add_(0.4).square_().mul_(_SCALE).to(dtype)


def _largest_change(before: Tensor, after: Tensor) -> float:
    return max((float((new - old).abs().max()) for old, new in _in_parts(before, after)), default=0.0)


def _same_update(ours: Tensor, stock: Tensor, change: float) -> bool:
    rtol, atol = 2 * torch.finfo(ours.dtype).eps, _UPDATE_TOLERANCE * change
    return all(torch.allclose(one, other, rtol, atol, equal_nan=True) for one, other in _in_parts(ours, stock))


def _in_parts(first: Tensor, second: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """So that arithmetic on a large weight takes little memory."""
    parts = (each.reshape(-1).split(2**18) if each.numel() else () for each in (first, second))
    for one, other in zip(*parts, strict=True):
        yield one.to(_widened(one.dtype)), other.to(_widened(one.dtype))


def _compare_digests(results: dict[str, _Reduced], findings: Findings) -> None:
    """Routing that follows the data may use other parameters in each step. Those cannot be compared."""
    planned, default = results[PLAN], results[DEFAULT]
    own_strays = [name for name in planned.digests if planned.arrivals[name] != default.arrivals[name]]
    strays = {name for each in from_all_ranks(own_strays) for name in each}
    names = [name for name in planned.digests if name in default.digests and name not in strays]
    if not any(from_all_ranks(bool(names))):
        findings.not_checked[BITS] = "the job used other parameters in the two steps"
        return
    for layout, result in results.items():
        digest = hashlib.sha256(b"".join(result.digests[name] for name in names)).hexdigest()[:16]
        findings.digests[layout] = tuple(from_all_ranks(digest))
    if len({digest for each in findings.digests.values() for digest in each}) > 1:
        findings.failures[BITS] = "The gradient digests of deterministic mode differ between ranks or layouts."


def _deterministic(settings: Settings) -> Settings:
    """These settings in deterministic mode, less what would round the gradients or rule that mode out."""
    kept = {key: value for key, value in settings.keywords.items() if key not in _ROUNDING_KEYWORDS}
    if kept.get("shard_size") == 1:
        del kept["shard_size"]
    return settings.parse(kept | {"deterministic": True})


def _digest(tensor: Tensor) -> bytes:
    return hashlib.sha256(tensor.cpu().reshape(-1).view(torch.uint8).numpy().data).digest()


def _epsilon(dtype: torch.dtype, settings: Settings) -> float:
    names = (settings.keywords.get(key) for key in _ROUNDING_KEYWORDS)
    dtypes = (getattr(torch, _COMPRESSED.get(name, name)) for name in names if name)
    return max(torch.finfo(each).eps for each in (dtype, *dtypes))


def _widened(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _first_of_all_ranks(name: str | None) -> str | None:
    return next(filter(None, from_all_ranks(name)), None)
