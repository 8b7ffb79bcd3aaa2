"""Which modules FSDP gathers together: the usual units, others worth trying, and what each one holds."""

from collections import Counter
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby

from ddpsim.data.model import Submodule
from ddpsim.data.workload import Workload, cast_ratio
from ddpsim.errors import InputError


@dataclass(frozen=True, kw_only=True)
class FsdpUnit:
    """The modules of one `fully_shard` call, which are gathered and reduced together."""

    modules: tuple[str, ...]
    reshard_after_forward: bool = True

    def __post_init__(self) -> None:
        if not self.modules:
            raise InputError("a unit has no modules; make the plan again")


@dataclass(eq=False)
class Unit:
    """Sizes are of the whole unit."""

    modules: tuple[Submodule, ...] = ()
    reshards: bool = False
    trained: list[str] = field(default_factory=list)
    frozen: list[str] = field(default_factory=list)
    weight_bytes: int = 0
    """As stored."""
    gathered_bytes: int = 0
    """In `param_dtype`."""
    gradient_bytes: int = 0
    """As stored."""
    computed_bytes: int = 0
    """The gradients as backward makes them, in `param_dtype`."""
    reduced_bytes: int = 0
    """The gradients in `reduce_dtype`."""
    last_ready_s: float = 0.0

    @property
    def count(self) -> int:
        return len(self.trained) + len(self.frozen)

    @property
    def forward_s(self) -> tuple[float, float] | None:
        return _covering([module.forward_s for module in self.modules])

    @property
    def backward_s(self) -> tuple[float, float] | None:
        span = _covering([module.backward_s for module in self.modules])
        if not self.trained:
            return span
        start_s, end_s = span or (self.last_ready_s, self.last_ready_s)
        return start_s, max(end_s, self.last_ready_s)

    def encloses(self, other: "Unit") -> bool:
        outer, inner = self.forward_s, other.forward_s
        return bool(outer and inner and outer[0] < inner[0] and inner[1] < outer[1])


def default_units(kinds: Mapping[str, object], tied: Iterable[Sequence[str]]) -> tuple[FsdpUnit, ...]:
    """One for each repeated block. The planner and the runtime both follow this rule.

    `kinds` has the class of each module that holds parameters and can be called, by name, and `tied` all the names of
    each parameter that has several. A block is an outermost numbered child, as of a ModuleList, with a sibling of its
    class. One that shares a weight with another part of the model, even a frozen weight, is left to the root.
    """
    numbered = {
        name: (name.rpartition(".")[0], kind) for name, kind in kinds.items() if name.rpartition(".")[2].isdigit()
    }
    siblings = Counter(numbered.values())
    blocks = _outermost([name for name, row in numbered.items() if siblings[row] > 1])
    return tuple(FsdpUnit(modules=(name,)) for name in _separate(blocks, tied))


def workload_units(workload: Workload) -> tuple[FsdpUnit, ...]:
    return default_units({module.name: module.kind for module in workload.modules if module.forward_s}, _tied(workload))


def unit_choices(workload: Workload) -> Iterator[tuple[FsdpUnit, ...]]:
    """The default first, then blocks in ever larger groups; each also with the large modules around them apart."""
    blocks = [unit.modules[0] for unit in workload_units(workload)]
    rows: dict[str, list[str]] = {}
    for block in blocks:
        rows.setdefault(block.rpartition(".")[0], []).append(block)
    others = [FsdpUnit(modules=(module.name,)) for module in _large_outside(workload, set(blocks))]
    starts_s = {module.name: module.forward_s or (0.0, 0.0) for module in workload.modules}
    for size in (1, 2, 4, 8):
        if size == 1 or size < max(map(len, rows.values()), default=0):
            groups = [
                FsdpUnit(modules=tuple(row[k : k + size])) for row in rows.values() for k in range(0, len(row), size)
            ]
            yield tuple(groups)
            if others:
                yield tuple(sorted(groups + others, key=lambda unit: starts_s[unit.modules[0]]))


def spelled_units(units: Sequence[FsdpUnit]) -> str:
    """A list of lists of names, in which a row of numbered blocks in equal groups is a comprehension."""
    parts = []
    for parent, group in groupby(units, key=lambda unit: unit.modules[0].rstrip("0123456789")):
        row = [list(unit.modules) for unit in group]
        size, count = len(row[0]), sum(map(len, row))
        regular = [[f"{parent}{i}" for i in range(k, min(k + size, count))] for k in range(0, count, size)]
        if row != regular or len(row) < 3:
            parts.append(repr(row))
        elif size == 1:
            parts.append(f"[[{parent!r} + str(i)] for i in range({count})]")
        else:
            inner = f"[{parent!r} + str(i) for i in range(k, min(k + {size}, {count}))]"
            parts.append(f"[{inner} for k in range(0, {count}, {size})]")
    return " + ".join(parts)


def _large_outside(workload: Workload, names: set[str]) -> list[Submodule]:
    """Modules such as an embedding or a head, which hold a twentieth of the gradients and alone use them."""
    parents = {prefix for name in names for prefix in _prefixes(name)}
    outside = {
        m.name: m for m in workload.modules if m.forward_s and m.name not in parents and not _owner(m.name, names)
    }
    modules = {name: outside[name] for name in _separate(_outermost(list(outside)), _tied(workload))}
    sizes, used_elsewhere = Counter[str](), set[str]()
    for gradient in workload.gradients:
        if name := _owner(gradient.name, modules):
            sizes[name] += gradient.size_bytes
            forward_s, backward_s = modules[name].forward_s or (0.0, 0.0), modules[name].backward_s or (0.0, -1.0)
            if (gradient.needed_s or 0.0) < forward_s[0] or not backward_s[0] <= gradient.ready_s <= backward_s[1]:
                used_elsewhere.add(name)
    return [modules[name] for name in sizes if 20 * sizes[name] >= workload.size_bytes and name not in used_elsewhere]


def _tied(workload: Workload) -> list[tuple[str, ...]]:
    trained = [(each.name, *each.aliases) for each in workload.gradients if each.aliases]
    return trained + [(each.name, *each.aliases) for each in workload.frozen if each.aliases]


def _separate(modules: Sequence[str], tied: Iterable[Sequence[str]]) -> list[str]:
    known, sharing = set(modules), set[str]()
    for names in tied:
        if len(owners := {_owner(name, known) for name in names}) > 1:
            sharing |= owners
    return [name for name in modules if name not in sharing]


def _outermost(modules: Sequence[str]) -> list[str]:
    known = set(modules)
    return [name for name in modules if not _owner(name.rpartition(".")[0], known)]


def measured_units(
    workload: Workload,
    units: Sequence[FsdpUnit],
    reshard: bool | None,
    param_dtype: str | None,
    reduce_dtype: str | None,
) -> list[Unit]:
    """The root, and then each of the units. `reshard` overrides each one's own `reshard_after_forward`.

    A unit whose forward encloses another's, as that of a tied embedding and head does, is held as long as the root is,
    and counts as part of it.
    """
    modules, found = {module.name: module for module in workload.modules}, [Unit()]
    for unit in units:
        if missing := [name for name in unit.modules if name not in modules]:
            raise InputError(f"the workload has no module {missing[0]!r}; plan again for this workload")
        reshards = unit.reshard_after_forward if reshard is None else reshard
        found.append(Unit(tuple(modules[name] for name in unit.modules), reshards))
    for each in [each for each in found[1:] if len(each.modules) > 1 and any(map(each.encloses, found[1:]))]:
        found[0].reshards |= each.reshards
        found.remove(each)
    unit_of = {module.name: each for each in found for module in each.modules}
    for weight in workload.frozen:
        each = unit_of.get(_owner(weight.name, unit_of), found[0])
        each.frozen.append(weight.name)
        each.weight_bytes += weight.size_bytes
        each.gathered_bytes += round(weight.size_bytes * cast_ratio(param_dtype, weight.dtype))
    for gradient, ready_s in zip(workload.gradients, workload.columns.ready_s.tolist(), strict=True):
        each, size_bytes = unit_of.get(_owner(gradient.name, unit_of), found[0]), gradient.size_bytes
        cast_bytes = round(size_bytes * cast_ratio(param_dtype, gradient.dtype))
        each.trained.append(gradient.name)
        each.weight_bytes += size_bytes
        each.gradient_bytes += size_bytes
        each.gathered_bytes += cast_bytes
        each.computed_bytes += cast_bytes
        each.reduced_bytes += round(size_bytes * cast_ratio(reduce_dtype or param_dtype, gradient.dtype))
        each.last_ready_s = max(each.last_ready_s, ready_s)
    return found


def _covering(spans: Sequence[tuple[float, float] | None]) -> tuple[float, float] | None:
    known = [span for span in spans if span]
    return (min(start_s for start_s, _ in known), max(end_s for _, end_s in known)) if known else None


def _prefixes(name: str) -> Iterator[str]:
    """The name, and then each module that it lies in, from the innermost."""
    while name:
        yield name
        name = name.rpartition(".")[0]


def _owner(name: str, modules: Container[str]) -> str:
    """The innermost of these modules that the name lies in, or else the root's empty name."""
    return next((prefix for prefix in _prefixes(name) if prefix in modules), "")
