"""The search over a strategy's settings, for one whose layout is not bucket caps."""

from dataclasses import replace

from ddpsim.data.memory_limit import MemoryLimit
from ddpsim.data.plan import Lever
from ddpsim.data.settings import Settings
from ddpsim.planner.search import TIE
from ddpsim.strategies.base import AnyStrategy, Keywords

_Timed = tuple[float, AnyStrategy]


def best_settings(given: AnyStrategy, resolution: float) -> AnyStrategy:
    """The fastest settings that fit on the workload's GPU, or else those that need the least memory.

    Each of the strategy's stages leaves the settings so far only for a gain that the prediction can resolve, since the
    start needs the least memory.
    """
    limit = MemoryLimit.of(given.workload)
    margin = max(resolution, TIE)

    def tried(base: Settings, changes: Keywords) -> _Timed:
        strategy = given.varied(settings=replace(base, **changes))
        return strategy.step_s(strategy.layout), strategy

    def improved(best: _Timed, candidates: list[_Timed]) -> _Timed:
        """Of the candidates that gain and fit, the first that nearly ties with the fastest."""
        gaining = [each for each in candidates if each[0] < best[0] * (1 - margin)]
        fastest = next((each for each in sorted(gaining, key=lambda each: each[0]) if fits(each[1])), None)
        if fastest is None:
            return best
        return next(
            each for each in gaining if each is fastest or (each[0] <= fastest[0] * (1 + margin / 2) and fits(each[1]))
        )

    def peak_bytes(strategy: AnyStrategy) -> int:
        return strategy.peak_memory_bytes(strategy.layout) or 0

    def fits(strategy: AnyStrategy) -> bool:
        return limit is None or peak_bytes(strategy) <= limit.usable_bytes

    first, *others = given.starts()
    best = tried(given.settings, first)
    if not fits(best[1]):
        best = min([best, *(tried(given.settings, each) for each in others)], key=lambda each: peak_bytes(each[1]))
        if not fits(best[1]):
            return best[1]
    for stage in given.stages():
        best = improved(best, [tried(best[1].settings, changes) for changes in stage])
    return best[1]


def best_edits(best: AnyStrategy, resolution: float) -> tuple[Lever, ...]:
    """The strategy's edits that fit, and gain what a prediction can resolve. Of each kind, only the fastest."""
    limit, to_beat_s = MemoryLimit.of(best.workload), best.step_s(best.layout) * (1 - max(resolution, TIE))
    levers: dict[tuple[str, ...], Lever] = {}
    for code, keywords, caveat in best.edits():
        edited = best.varied(settings=replace(best.settings, **keywords))
        step_s, known = edited.step_s(edited.layout), levers.get(tuple(keywords))
        if step_s < (known.step_s if known else to_beat_s) and (
            limit is None or (edited.peak_memory_bytes(edited.layout) or 0) <= limit.usable_bytes
        ):
            levers[tuple(keywords)] = Lever(change=code, step_s=step_s, caveat=caveat)
    return tuple(sorted(levers.values(), key=lambda lever: lever.step_s))
