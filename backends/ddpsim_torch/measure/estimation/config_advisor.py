"""`ddpsim.advise_config`."""

import gc
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import fields, replace
from functools import cache
from typing import Any

from ddpsim.data.advice import Advice, Option
from ddpsim.data.checks import check_count, check_number, check_type
from ddpsim.data.cluster import Cluster
from ddpsim.data.gpus import gpu_called
from ddpsim.data.plan import Lever
from ddpsim.data.recipe import Recipe
from ddpsim.data.settings import Settings
from ddpsim.data.workload import MAX_ACCUMULATION_STEPS, Workload
from ddpsim.errors import InputError, warn
from ddpsim.planner.advisor import Advisor, advice_of, settings_of_each, with_memory
from ddpsim.planner.recipe_search import Choices, RecipeSearch, Trial
from ddpsim.planner.verdicts import title_of
from ddpsim.units import format_bytes
from ddpsim_torch.measure.estimation.config_estimator import ConfigEstimator, gpu_for
from ddpsim_torch.measure.estimation.hugging_face import Architecture, Config
from ddpsim_torch.measure.estimation.training_script import training_script

_LEVERS: list[tuple[dict[str, Any], str]] = [
    ({"compile": True}, "each layer and the loss are compiled, which delays the first step"),
    ({"chunked_loss": True}, "a training call returns no logits"),
]
_MASTER_WEIGHTS = {"precision": "bf16-master"}
_REMEDIES: list[tuple[dict[str, Any], str]] = [
    ({"checkpointing": True}, "It computes most of forward twice."),
    ({"batch": 1}, "Accumulation keeps the global batch."),
    ({"chunked_loss": True}, "The logits are never held whole."),
    (_MASTER_WEIGHTS, "It computes with 16-bit weights, and updates float32 ones."),
    ({"optimizer": "adamw-fused"}, "Its step needs no temporary tensors."),
    ({"precision": "bf16-weights"}, "With 16-bit weights and no float32 copy, small updates are rounded away."),
    ({"lora_rank": 16}, "LoRA trains small adapters, and not the weights."),
]
_HARMLESS_REMEDIES = 5
"""The first ones, which train the same model up to rounding."""
_WORTH_LISTING = 1.005
_LOW_EFFICIENCY = 0.7
_MAX_WORLD_SIZE = 2**14
_OTHER_PARALLELISM = "tensor, pipeline or expert parallelism"


def advise_config(
    config: Config,
    cluster: Cluster,
    *,
    global_batch: int | None = None,
    tokens: float | None = None,
    memory_bytes: float | None = None,
    **keywords: Any,
) -> Advice:
    """The fastest recipe and strategy that fit, for a language model's Hugging Face config, with a script to run it.

    Each option has its `recipe` and its `mfu`, and the advice has the script as `code`. The advice's `notes` are also
    raised as warnings.

        cluster = ddpsim.Cluster.preset("h100-cluster").resized(64)
        print(ddpsim.advise_config("Qwen/Qwen2.5-7B", cluster, seq=4096, global_batch=512, tokens=1e11))

    Args:
        config: A `config.json`, a folder with one, a name on the hub, or a dict.
        cluster: Its GPU is the default for `gpu`, where it names one.
        global_batch: The sequences of one optimizer step over all ranks. With it, `batch`, `accumulation_steps` and
            `checkpointing` are searched, except for those that are given.
        tokens: Those of the whole training, for each option's `hours` and `gpu_hours`.
        memory_bytes: The memory of one rank's device, by default the GPU's.
        **keywords: Those of `estimate_config`, `Workload.scaled` and `advise`. Without `precision`, each strategy gets
            the better of "bf16" and "bf16-master" that it can run.
    """
    check_type("cluster", cluster, Cluster)
    if tokens is not None:
        check_number("tokens", tokens, low=1, high=1e18)
    advisor = _ConfigAdvisor(config, cluster, global_batch, memory_bytes, keywords)
    with _old_objects_frozen():
        advice = advisor.advice(tokens)
    for note in advice.notes:
        warn(note)
    return advice


class _ConfigAdvisor:
    def __init__(
        self,
        config: Config,
        cluster: Cluster,
        global_batch: int | None,
        memory_bytes: float | None,
        keywords: Mapping[str, Any],
    ) -> None:
        self.cluster, self.global_batch, self.keywords = cluster, global_batch, dict(keywords)
        given = {each.name: self.keywords.pop(each.name) for each in fields(Recipe) if each.name in keywords}
        given = {key: value for key, value in given.items() if value is not None or key == "max_grad_norm"}
        recipe, speed = Recipe(**given), self.keywords.pop("compute_speed", 1.0)
        usual_gpu = cluster.device if gpu_called(cluster.device) else "A100"
        gpu = gpu_for(self.keywords.pop("gpu", None) or usual_gpu or "", recipe)
        steps = self.keywords.pop("accumulation_steps", None)
        microbatches = _microbatches(global_batch, cluster.world_size, given.get("batch"), steps)
        self.settings = {each.strategy: each for each in settings_of_each(self.keywords)}

        self.estimator = estimator = ConfigEstimator(Architecture(config), gpu)
        recipe = replace(recipe, seq=estimator.architecture.sequence_length(recipe.seq))
        precisions = [recipe.precision] if "precision" in given else ["bf16-master", "bf16"]
        searches_layers = global_batch is not None and "checkpointing" not in given
        layers = estimator.layer_count(replace(recipe, precision=precisions[0])) if searches_layers else 0
        self.choices = Choices(recipe=recipe, precisions=precisions, microbatches=microbatches, layers=layers)

        @cache
        def estimate(recipe: Recipe, steps: int) -> Workload:
            workload = estimator.estimate(recipe).scaled(compute_speed=speed, accumulation_steps=steps)
            return with_memory(workload, cluster, memory_bytes)

        self.search = RecipeSearch(estimate, cluster, self.keywords.get("torch_version"))

    def advice(self, tokens: float | None) -> Advice:
        recipes, notes = dict[Option, Recipe](), list[str]()
        for name, settings in self.settings.items():
            if self.keywords.get("deterministic") and not settings.deterministic:
                continue
            if not (choices := self._runnable(settings, self.choices)):
                notes.append(f'{title_of(name, first=True)} was left out: it cannot run precision="bf16-master".')
                continue
            try:
                option, recipe = self.search.option(settings, choices)
            except InputError as error:
                if not recipes:  # the fault may be the model's own
                    raise
                notes.append(f"{title_of(name, first=True)} was left out: {error}")
            else:
                recipes[self._described(option, recipe, tokens)] = recipe
        if not recipes:
            raise InputError('no strategy runs precision="bf16-master" with these settings; leave param_dtype out')
        tried = self.search.tried()
        advice = advice_of(list(recipes), keywords=self.keywords, notes=notes, looks_further=False)
        option, recipe = next(each for each in recipes.items() if each[0].plan is advice.closest)
        advice = replace(advice, verdict=f"{advice.verdict} {_in_words(option, recipe)}")
        if advice.best is None:
            return replace(advice, remedies=tuple(self._remedies(option, recipe)), tried=tried)
        if self.global_batch is not None and option.efficiency < _LOW_EFFICIENCY:
            caveat = (
                f"The GPUs wait for communication in {1 - option.efficiency:.0%} of the step. At this global batch and "
                f"on this network, only {_OTHER_PARALLELISM} could hide more of it, and ddpsim plans none of them."
            )
            advice = replace(advice, notes=(*advice.notes, caveat))
        levers = list(self._levers(option, recipe))
        if self.global_batch is None:
            alike = [each for each in advice.options if each.fits is not False and recipes[each] == recipe]
            levers += Advisor(advice.workload, self.cluster, self.keywords).levers(option, alike, rounds_weights=False)
        levers.sort(key=lambda lever: -(lever.speedup or 0))
        return replace(advice, levers=tuple(levers), code=option.script, tried=tried)

    def _runnable(self, settings: Settings, choices: Choices) -> Choices | None:
        """With only the precisions that the strategy can run. Weights that it casts leave autocast nothing to do."""
        takes_dtype = any(each.name == "param_dtype" for each in fields(settings))
        dtype = settings.keywords.get("param_dtype")
        precisions = [
            p for p in choices.precisions if p != "bf16-master" or (takes_dtype and dtype in (None, "bfloat16"))
        ]
        return replace(choices, precisions=precisions[: 1 if dtype else None]) if precisions else None

    def _described(self, option: Option, recipe: Recipe, tokens: float | None) -> Option:
        workload, gpu = option.plan.workload, self.estimator.gpu
        flops = self.estimator.model_flops(recipe) * (workload.samples_per_step or 0)
        peak_flops_per_s = gpu.flops_per_s.get(recipe.matmul_dtype, gpu.flops_per_s["float32"])
        hours = tokens / option.tokens_per_s / 3600 if tokens and option.tokens_per_s else None
        return replace(
            option,
            recipe=recipe.keywords | {"accumulation_steps": workload.accumulation_steps},
            mfu=flops / option.step_s / peak_flops_per_s,
            script=training_script(self.estimator, recipe, option.plan),
            hours=hours,
            gpu_hours=hours and hours * self.cluster.world_size,
        )

    def _levers(self, best: Option, recipe: Recipe) -> Iterator[Lever]:
        """Each under the best plan's settings and microbatch. The memory that it frees goes to less checkpointing."""
        levers, microbatch = list(_LEVERS), (recipe.batch, best.plan.workload.accumulation_steps)
        if self.choices.precisions == ["bf16"]:
            levers.append((_MASTER_WEIGHTS, "16-bit weights compute, and the optimizer keeps float32 ones"))
        for change, caveat in levers:
            changed = replace(recipe, checkpointing=self.choices.recipe.checkpointing, **change)
            near = replace(self.choices, recipe=changed, precisions=[changed.precision], microbatches=[microbatch])
            if replace(recipe, **change) == recipe or not self._runnable(best.plan.settings, near):
                continue
            try:
                trials = self.search.fitting(best.plan.settings, near)
            except InputError:  # such as a loss that cannot be chunked
                continue
            if trials and (speedup := best.step_s / trials[0].step_s) >= _WORTH_LISTING:
                yield Lever(change=_spelled(change), step_s=trials[0].step_s, speedup=speedup, caveat=caveat)

    def _remedies(self, leanest: Option, recipe: Recipe) -> Iterator[str]:
        """Each change that makes the leanest option fit, on its own or else beside all the harmless ones."""
        settings, title = self.settings[leanest.strategy], title_of(leanest.strategy)
        steps = leanest.plan.workload.accumulation_steps

        def trial(changed: Recipe, cluster: Cluster = self.cluster) -> Trial | None:
            alone = Choices(recipe=changed, precisions=[changed.precision], microbatches=[(changed.batch, steps)])
            search = self.search if cluster is self.cluster else RecipeSearch(self.search.estimate, cluster)
            try:
                gpu_for(self.estimator.gpu, changed)
                return search.leanest(settings, choices) if (choices := self._runnable(settings, alone)) else None
            except InputError:
                return None

        def remedies(base: Recipe, changes: Sequence[tuple[dict[str, Any], str]]) -> Iterator[str]:
            for change, caveat in changes:
                if (changed := replace(base, **change)) != base and (found := trial(changed)) and found.fits:
                    yield f"{_spelled(change)}: {title} then needs {format_bytes(found.peak_memory_bytes)}. {caveat}"

        def more_ranks(base: Recipe) -> Iterator[str]:
            world_size = self.cluster.world_size
            while (world_size := 2 * world_size) <= min(self.global_batch or _MAX_WORLD_SIZE, _MAX_WORLD_SIZE):
                try:
                    found = trial(base, self.cluster.resized(world_size))
                except InputError:  # a cluster that was measured on one rank
                    return
                if found and found.fits:
                    yield f"More ranks: on {world_size:,}, {title} needs {format_bytes(found.peak_memory_bytes)}."
                    return

        yield from (harmless := list(remedies(recipe, _REMEDIES[:_HARMLESS_REMEDIES])))
        yield from (others := [*remedies(recipe, _REMEDIES[_HARMLESS_REMEDIES:]), *more_ranks(recipe)])
        if harmless:
            return
        together: dict[str, Any] = {}
        for change, _ in _REMEDIES[:_HARMLESS_REMEDIES]:
            is_16_bit = change is _MASTER_WEIGHTS and recipe.precision == "bf16-weights"
            if replace(recipe, **change) != recipe and not is_16_bit and trial(replace(recipe, **change)):
                together |= change
        lean = replace(recipe, **together)
        if (found := trial(lean)) and found.fits:
            yield f"Together, {_spelled(together)}: {title} then needs {format_bytes(found.peak_memory_bytes)}."
            return
        too_weak = [each for each in _REMEDIES[_HARMLESS_REMEDIES:] if not any(remedies(recipe, [each]))]
        combined = [*remedies(lean, too_weak), *(() if others else more_ranks(lean))]
        yield from (f"With {_spelled(together)}, {each[0].lower()}{each[1:]}" for each in combined)
        gradient_bytes = leanest.plan.workload.size_bytes / self.cluster.world_size
        if found and found.least_state_bytes + gradient_bytes < found.peak_memory_bytes + found.spare_bytes:
            yield (
                f"On these ranks, only {_OTHER_PARALLELISM} could fit the same training, and ddpsim plans none of "
                "them. The optimizer's shards fit, but not beside whole layers and one sequence's activations."
            )
        elif not others and not combined:
            yield f"No data-parallel recipe fits. It takes more ranks, with {_OTHER_PARALLELISM}."


def _in_words(option: Option, recipe: Recipe) -> str:
    steps = option.plan.workload.accumulation_steps
    text = f"Its recipe is {f'{steps} microbatches of ' if steps > 1 else ''}{recipe}."
    if option.fits is False:
        return text
    if option.hours is None:
        return f"{text} The MFU is {option.mfu:.0%}."
    duration = f"{option.hours:,.1f} hours, or {option.gpu_hours:,.0f} GPU-hours"
    return f"{text} At an MFU of {option.mfu:.0%}, training takes {duration}."


@contextmanager
def _old_objects_frozen() -> Iterator[None]:
    """Python's collector would walk all of torch and Transformers again and again, for a fifth of the search's time."""
    was_frozen = gc.get_freeze_count() > 0
    gc.freeze()
    try:
        yield
    finally:
        if not was_frozen:
            gc.unfreeze()


def _microbatches(global_batch: int | None, ranks: int, batch: int | None, steps: int | None) -> list[tuple[int, int]]:
    """The ways to make up the global batch that agree with what was given."""
    if steps is not None:
        check_count("accumulation_steps", steps, low=1, high=MAX_ACCUMULATION_STEPS)
    if global_batch is None:
        return [(batch or 1, steps or 1)]
    check_count("global_batch", global_batch, low=1, high=ranks * 2**16)
    if global_batch < ranks:
        raise InputError(
            f"global_batch is {global_batch}, and each of the {ranks} ranks needs a sequence; give a multiple of "
            f"{ranks} or use fewer ranks, since only {_OTHER_PARALLELISM} shares a sequence among ranks"
        )
    share, left = divmod(global_batch, ranks)
    if left:
        raise InputError(
            f"global_batch is {global_batch}, which {ranks} ranks cannot share evenly; give a multiple of {ranks}, "
            f"such as {share * ranks} or {(share + 1) * ranks}"
        )
    ways = [(size, share // size) for size in range(1, share + 1) if not share % size]
    if not (agreeing := [way for way in ways if batch in (None, way[0]) and steps in (None, way[1])]):
        raise InputError(
            f"global_batch is {global_batch}, or {share} sequences on each of {ranks} ranks, and batch times "
            "accumulation_steps must make that; change them, or leave them out to have them searched"
        )
    return agreeing


def _spelled(keywords: Mapping[str, Any]) -> str:
    return ", ".join(f"{key}={value!r}".replace("'", '"') for key, value in keywords.items())
