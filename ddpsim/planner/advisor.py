"""`ddpsim.advise`: plans every strategy, recommends one, and prices what else could be changed.

Everything here is asked of the planner and the simulator through a strategy's settings. Where there are many
candidates, one simulated step each sorts them, and only the winner is planned in full.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ddpsim.data.advice import Advice, Option, leanest_of
from ddpsim.data.checks import MAX_BYTES, check_number, check_type
from ddpsim.data.cluster import Cluster
from ddpsim.data.gpus import gpu_spec_of
from ddpsim.data.memory_limit import MemoryLimit, fits
from ddpsim.data.model import GpuSpec
from ddpsim.data.plan import Lever, Plan
from ddpsim.data.settings import BASELINE, Settings
from ddpsim.data.timeline import Timeline
from ddpsim.data.workload import MAX_ACCUMULATION_STEPS, Workload
from ddpsim.errors import InputError, warn
from ddpsim.planner import verdicts
from ddpsim.planner.planning import quiet_plan
from ddpsim.planner.verdicts import needs, title_of
from ddpsim.strategies import STRATEGIES
from ddpsim.strategies.base import Aim, Keywords
from ddpsim.strategies.ddp import as_ddp
from ddpsim.strategies.simulation import simulate_settings
from ddpsim.units import format_bytes

TARGET_EFFICIENCY = 0.8
FASTER_LINK = 1.5
"""The factor on the bandwidth that shows how much the step depends on the link."""
_WORTH_LISTING = 1.005
_WORTH_SWITCHING = 1.02
"""Another strategy must be this much faster to be worth its changes to the script."""
_MAX_ACCUMULATION = 256
_MAX_WORLD_SIZE = 2**14


def advise(workload: Workload, cluster: Cluster, *, memory_bytes: float | None = None, **keywords: Any) -> Advice:
    """Which strategy to use, whether it fits, how fast it will be, and what else would help.

    It plans every strategy, and recommends the fastest that fits. A gain that is too small for the prediction to
    resolve goes to stock PyTorch: to DDP first, and then to FSDP2. The advice's `notes` are also raised as warnings.

    Keywords:
        memory_bytes: The memory of one rank's device. By default it is that of the workload's GPU.
        Any of `plan`'s but `strategy`: Each goes to the strategies that take it. `compression` and `reduce_dtype` stand
            for each other, so that all strategies round alike. A bucket size is taken as the script's present one.

    Example:
        workload, cluster = ddpsim.Workload.preset("decoder-7b"), ddpsim.Cluster.preset("a100-infiniband")
        advice = ddpsim.advise(workload, cluster.resized(16), memory_bytes=40 * 2**30)
        print(advice)
        advice.best.save("plan.json")  # best is None if nothing fits
    """
    check_type("workload", workload, Workload)
    check_type("cluster", cluster, Cluster)
    workload = with_memory(workload, cluster, memory_bytes)
    options, notes = Advisor(workload, cluster, keywords).options()
    advice = advice_of(options, keywords=keywords, notes=notes)
    for note in advice.notes:
        warn(note)
    return advice


def advice_of(
    options: Sequence[Option], *, keywords: Mapping[str, Any], notes: Sequence[str] = (), looks_further: bool = True
) -> Advice:
    """The advice among options that are planned already. Their workloads may differ, if a step does the same work.

    Unless it `looks_further`, the levers and the remedies are left to the caller.
    """
    best = verdicts.recommended(option.plan for option in options)
    chosen = next((option for option in options if option.plan is best), None) or leanest_of(options)
    plan = chosen.plan
    advisor = Advisor(plan.workload, plan.cluster, keywords)
    alike = [option for option in options if option.plan.workload == plan.workload]
    notes = [*notes, *(note for note in plan.notes if note != verdicts.too_large(plan))]
    if plan.peak_memory_bytes is None:
        notes.append("Memory was not checked: the workload does not record its activations. Profile it again.")
    elif advisor.limit is None:
        notes.append("Memory was not checked: the device's is not known. Give memory_bytes, or --memory.")
    return Advice(
        verdict=verdicts.among_options(best, options),
        best=best,
        options=tuple(options),
        levers=advisor.levers(chosen, [option for option in alike if option.fits is not False])
        if best and looks_further
        else (),
        remedies=() if best or not looks_further else tuple(advisor.remedies(alike, plan)),
        limit=advisor.limit,
        keywords=dict(keywords),
        notes=tuple(notes),
        workload=plan.workload,
        cluster=plan.cluster,
    )


@dataclass(frozen=True)
class Advisor:
    """One question. `replace` asks it again for another workload or cluster."""

    workload: Workload
    cluster: Cluster
    keywords: Mapping[str, Any]

    @property
    def limit(self) -> MemoryLimit | None:
        return MemoryLimit.of(self.workload)

    def options(self) -> tuple[list[Option], list[str]]:
        """Each strategy's option, and a note for each that has none."""
        options, notes = list[Option](), list[str]()
        ddp_settings, ddp = None, None
        for settings in settings_of_each(self.keywords):
            try:
                if self.keywords.get("deterministic") and not settings.deterministic:
                    raise InputError("it has no deterministic mode")
                options.append(self.option(settings, ddp if as_ddp(settings) == ddp_settings else None))
            except InputError as error:
                if settings.strategy == BASELINE and not self.workload.param_dtype:
                    raise
                notes.append(f"{title_of(settings.strategy, first=True)} was left out: {error}")
            else:
                if settings.strategy == BASELINE:
                    ddp_settings, ddp = settings, options[-1].plan
        if not options:
            raise InputError(notes[-1])
        return options, notes

    def option(self, settings: Settings, ddp: Plan | None = None) -> Option:
        return Option(quiet_plan(self.workload, self.cluster, settings, self.keywords.get("torch_version"), ddp))

    def levers(self, best: Option, usable: Sequence[Option], *, rounds_weights: bool = True) -> tuple[Lever, ...]:
        found = [self._accumulation(best, usable), self._rounded_gradients(best, usable)]
        found += [self._rounded_weights(best) if rounds_weights else None, self._faster_link(best)]
        found += [
            replace(switch, change=_change(switch.change, option, best), speedup=_ratio(best.step_s, switch.step_s))
            for option in usable
            for switch in option.plan.switches
        ]
        worthwhile = (lever for lever in found if lever and (lever.speedup or 0) >= _WORTH_LISTING)
        return tuple(sorted(worthwhile, key=lambda lever: -(lever.speedup or 0)))

    def remedies(self, options: Sequence[Option], leanest: Plan) -> list[str]:
        """Each change that would make a plan fit: on its own, or failing that, beside leaner keywords."""
        found = [*self._leaner_settings(options), *self._smaller_jobs(leanest)]
        if not found and (keywords := _keywords_for("less memory", leanest)):
            leaner = replace(leanest, settings=leanest.settings.overridden(keywords))
            where = f"With {_spelled(keywords)} under {title_of(leanest.strategy)}"
            found = [f"{where}: {each}" for each in self._smaller_jobs(leaner)]
        return found or ["No one change is enough. Combine more ranks, a smaller batch, checkpointing and LoRA."]

    def _smaller_jobs(self, plan: Plan) -> list[str]:
        settings, found = plan.settings, [self._more_ranks(plan)]
        if self.workload.activations and (share := self._affordable_activations(settings)):
            samples = int(share * (self.workload.batch_samples or 0))
            found += [
                f"A smaller batch: {samples} on each rank fits, and accumulation keeps the global batch."
                if samples
                else f"A smaller batch or shorter sequences, to shrink the activations to {share:.0%}.",
                f"Activation checkpointing, if it leaves at most {share:.0%} of the activations. It computes most of "
                "forward twice; ask again with it to see.",
            ]
        return list(filter(None, [*found, self._half_weights(settings), self._lora(settings)]))

    def _step(self, settings: Settings) -> Timeline:
        version = self.keywords.get("torch_version")
        return simulate_settings(self.workload, self.cluster, settings, "step", torch_version=version)

    def _fits(self, step: Timeline) -> bool | None:
        return fits(self.workload, step.peak_memory_bytes)

    def _best_with(self, best: Option, changes: Mapping[Option, Mapping[str, Any]]) -> Option | None:
        """The option that does best under its change, planned anew. Another strategy than `best`'s must earn it."""
        steps = {option: self._step(option.plan.settings.overridden(change)) for option, change in changes.items()}
        fitting = [option for option in steps if self._fits(steps[option]) is not False]
        if not fitting:
            return None
        chosen = min(fitting, key=lambda option: steps[option].step_s * (1 if option is best else _WORTH_SWITCHING))
        changed = self.option(chosen.plan.given_settings.overridden(changes[chosen]))
        return None if changed.fits is False else changed

    def _accumulation(self, best: Option, usable: Sequence[Option]) -> Lever | None:
        """The fewest microbatches that reach the target efficiency, or else twice as many as now."""
        now = self.workload.accumulation_steps
        most = min(now * _MAX_ACCUMULATION, MAX_ACCUMULATION_STEPS)

        def over(count: int) -> Advisor:
            return replace(self, workload=self.workload.scaled(accumulation_steps=count))

        def efficient(count: int) -> bool:
            advisor = over(count)
            steps = (advisor._step(option.plan.settings) for option in usable)
            limit_s = advisor.workload.compute_s / TARGET_EFFICIENCY
            return any(step.step_s <= limit_s and advisor._fits(step) is not False for step in steps)

        short = best.efficiency < TARGET_EFFICIENCY
        count = (_least(efficient, now + 1, most) if short else None) or min(2 * now, most)
        changed = over(count)._best_with(best, {option: {} for option in usable})
        if changed is None:
            return None
        cost = f"a global batch {count / now:.3g} times as large; "
        if short and changed.efficiency >= TARGET_EFFICIENCY:
            cost += f"the fewest microbatches that reach {TARGET_EFFICIENCY:.0%} efficiency"
        else:
            cost += f"reaches {changed.efficiency:.0%} efficiency"
        return _lever(f"accumulation_steps={count}", changed, best, cost)

    def _rounded_gradients(self, best: Option, usable: Sequence[Option]) -> Lever | None:
        if best.plan.deterministic or all(gradient.dtype.endswith("float16") for gradient in self.workload.gradients):
            return None
        changes = {option: change for option in usable if (change := _keywords_for("16-bit gradients", option.plan))}
        cost = "16-bit reduction: gradients are rounded to bfloat16, which changes the results a little"
        return self._keyword_lever(best, changes, cost)

    def _rounded_weights(self, best: Option) -> Lever | None:
        if not (change := _keywords_for("16-bit weights", best.plan)):
            return None
        if all(gradient.dtype.endswith("float16") for gradient in self.workload.gradients):
            return None
        cost = "weights are gathered, and used, in bfloat16; the optimizer keeps float32 ones"
        return self._keyword_lever(best, {best: change}, cost)

    def _keyword_lever(self, best: Option, changes: Mapping[Option, Mapping[str, str]], cost: str) -> Lever | None:
        if (changed := self._best_with(best, changes)) is None:
            return None
        change = next(change for option, change in changes.items() if option.strategy == changed.strategy)
        return _lever(_spelled(change), changed, best, cost)

    def _faster_link(self, best: Option) -> Lever | None:
        changed = replace(self, cluster=self.cluster.scaled(bandwidth=FASTER_LINK))._best_with(best, {best: {}})
        cost = "other hardware, with a faster link"
        return _lever(f"bandwidth={FASTER_LINK:g}", changed, best, cost) if changed else None

    def _more_ranks(self, plan: Plan) -> str | None:
        settings = STRATEGIES[plan.strategy].on_more_ranks(plan.settings)
        world_size = self.cluster.world_size
        while (world_size := 2 * world_size) <= _MAX_WORLD_SIZE:
            try:
                step = replace(self, cluster=self.cluster.resized(world_size))._step(settings)
            except InputError:  # a cluster that was measured on one rank
                return None
            if self._fits(step):
                return f"More ranks: on {world_size:,}, {title_of(settings.strategy)} {needs(step)}."
        return None

    def _leaner_settings(self, options: Sequence[Option]) -> Iterator[str]:
        for option in options:
            keywords = _keywords_for("less memory", option.plan)
            if keywords and self._fits(step := self._step(option.plan.settings.overridden(keywords))):
                cost = ", and computes with 16-bit weights" if _keywords_for("16-bit weights", option.plan) else ""
                yield f"{_spelled(keywords)}: {title_of(option.strategy)} then {needs(step)}{cost}."

    def _affordable_activations(self, settings: Settings) -> float:
        """The largest share of the activations with which the step fits, in whole per cent."""

        def too_large(percent: int) -> bool:
            smaller = replace(self, workload=_with_activations(self.workload, percent / 100))
            return not self._fits(smaller._step(settings))

        return ((_least(too_large, 1, 100) or 100) - 1) / 100

    def _half_weights(self, settings: Settings) -> str | None:
        """The model itself in bfloat16, so that its gradients and the optimizer's state are too."""
        workload = self.workload
        if "float32" not in {each.dtype for each in workload.gradients} | {each.dtype for each in workload.frozen}:
            return None
        step = replace(self, workload=_with_half_weights(workload))._step(settings)
        if not self._fits(step):
            return None
        return (
            f"16-bit weights: with the model in bfloat16, {title_of(settings.strategy)} needs at most "
            f"{format_bytes(step.peak_memory_bytes or 0)}. Without a float32 copy, small updates are rounded away."
        )

    def _lora(self, settings: Settings) -> str | None:
        """Frozen weights have neither gradients nor optimizer state."""
        optimizer, peak_bytes = self.workload.optimizer, self._step(settings).peak_memory_bytes
        if self.limit is None or peak_bytes is None:
            return None
        sharing = 1 if settings.strategy == BASELINE else self.cluster.world_size
        saved_bytes = (self.workload.size_bytes + (optimizer.state_bytes if optimizer else 0)) / sharing
        left_bytes = peak_bytes - saved_bytes
        if left_bytes > self.limit.usable_bytes:
            return None
        return (
            f"LoRA: without the weights' gradients and optimizer state, {title_of(settings.strategy)} needs about "
            f"{format_bytes(left_bytes)}. It trains small adapters, and not the weights."
        )


def settings_of_each(keywords: Mapping[str, Any]) -> list[Settings]:
    """Each strategy's, in the registry's order. A keyword goes to each that takes it, or else DDP refuses it."""
    if "strategy" in keywords:
        raise InputError("advise compares all strategies; leave strategy out, or call plan(strategy=...) for one")
    given = {key: value for key, value in keywords.items() if key != "torch_version"}

    shares = {name: strategy.settings_type.taken(given) for name, strategy in STRATEGIES.items()}
    shares[BASELINE] |= {key: value for key, value in given.items() if all(key not in each for each in shares.values())}
    return [STRATEGIES[name].settings_type.parse(share) for name, share in shares.items()]


def _keywords_for(aim: Aim, plan: Plan) -> Keywords | None:
    return STRATEGIES[plan.strategy].levers(plan.settings).get(aim)


def _spelled(keywords: Mapping[str, Any]) -> str:
    return ", ".join(
        f'{key}="{value}"' if isinstance(value, str) else f"{key}={value}" for key, value in keywords.items()
    )


def with_memory(workload: Workload, cluster: Cluster, memory_bytes: float | None) -> Workload:
    """The planner reads the limit from the workload's GPU, whose other figures set prices and so must stay."""
    if memory_bytes is None:
        return workload
    check_number("memory_bytes", memory_bytes, low=2**20, high=MAX_BYTES, unit=" of bytes, such as 80 * 2**30,")
    gpu = workload.gpu or gpu_spec_of(workload.device) or gpu_spec_of(cluster.device) or GpuSpec()
    return replace(workload, gpu=replace(gpu, memory_bytes=int(memory_bytes)))


def _with_activations(workload: Workload, share: float) -> Workload:
    """Autocast's copies of the weights do not shrink with the batch."""
    if (old := workload.activations) is None:
        return workload
    forward, backward = (
        tuple((at_s, size - round((1 - share) * max(size - old.cast_bytes, 0))) for at_s, size in levels)
        for levels in (old.forward, old.backward)
    )
    return replace(workload, activations=replace(old, forward=forward, backward=backward))


def _with_half_weights(workload: Workload) -> Workload:
    def halved(each: Any) -> Any:
        return replace(each, size_bytes=each.size_bytes // 2, dtype="bfloat16") if each.dtype == "float32" else each

    gradients, state = tuple(map(halved, workload.gradients)), workload.optimizer
    share = sum(each.size_bytes for each in gradients) / max(workload.size_bytes, 1)
    if state is not None:
        state_bytes, temporary_bytes = round(share * state.state_bytes), round(share * state.temporary_bytes)
        state = replace(state, state_bytes=state_bytes, temporary_bytes=temporary_bytes)
    return replace(workload, gradients=gradients, frozen=tuple(map(halved, workload.frozen)), optimizer=state)


def _least(holds: Callable[[int], bool], low: int, high: int) -> int | None:
    """The least count from `low` to `high` for which something holds that then also holds for all larger ones."""
    found = low + bisect_left(range(low, high + 1), True, key=holds)
    return found if found <= high else None


def _lever(keywords: str, changed: Option, best: Option, cost: str) -> Lever:
    samples = changed.plan.workload.accumulation_steps / best.plan.workload.accumulation_steps
    return Lever(
        change=_change(keywords, changed, best),
        step_s=changed.step_s,
        step_range_s=changed.step_range_s,
        speedup=samples * _ratio(best.step_s, changed.step_s),
        caveat=cost,
    )


def _change(keywords: str, changed: Option, best: Option) -> str:
    return keywords if changed.strategy == best.strategy else f'{keywords}, strategy="{changed.strategy}"'


def _ratio(before_s: float, after_s: float) -> float:
    return before_s / after_s if after_s else 1.0
