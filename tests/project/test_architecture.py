"""The rules of docs/contributing.md, checked on every import: those inside functions and for type checkers too."""

import ast
import functools
import graphlib
from pathlib import Path

import pytest

import ddpsim
from ddpsim.data.settings import BASELINE
from ddpsim.strategies import STRATEGIES

ROOT = Path(__file__).parents[2]
# A layer may import only those before it.
LAYERS = {
    "ddpsim": ("data", "costs", "simulator", "strategies", "planner", "formats", "views", "cli"),
    "ddpsim_torch": (
        *("base", "comm", "runtime", "differentiable", "diffdist"),
        *("launch", "jobs", "measure", "validation"),
    ),
}
REGISTRIES = ("ddpsim.strategies", "ddpsim_torch.runtime.registry")
MAY_IMPORT_THE_BACKEND = ("ddpsim", "ddpsim.collectives", "ddpsim.cli")
# The public methods that make, store or draw a data class. They alone may import from a later layer, when called.
LATE_IMPORTS = {
    "Workload": ("load", "preset", "save"),
    "Cluster": ("load", "preset", "save"),
    "Plan": ("load", "save"),
    "Timeline": ("save_trace",),
    "Displayed": ("figure", "__str__", "__rich__", "_repr_html_"),
}
# Underscored, but documented by Python, torch or fsspec.
DOCUMENTED = (
    *("_replace", "_asdict", "_fields", "_make", "_exit", "_current_frames", "_getframe"),
    *("_foreach_", "_strip_protocol"),
)


@functools.cache
def modules():
    found = {}
    for folder in (ROOT / "ddpsim", ROOT / "backends" / "ddpsim_torch"):
        for path in folder.rglob("*.py"):
            name = ".".join(path.relative_to(folder.parent).with_suffix("").parts).removesuffix(".__init__")
            found[name] = ast.parse(path.read_text())
    return found


def imports_of(node, owner=None):
    """The modules that the code names, apart from those in the listed methods."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.Import):
            yield from (alias.name for alias in child.names)
        elif isinstance(child, ast.ImportFrom):
            for alias in child.names:
                yield name if (name := f"{child.module}.{alias.name}") in modules() else child.module
        elif not (isinstance(child, ast.FunctionDef) and child.name in LATE_IMPORTS.get(owner, ())):
            yield from imports_of(child, child.name if isinstance(child, ast.ClassDef) else None)


def layer_of(module):
    package, _, rest = module.partition(".")
    folder = rest.partition(".")[0]
    return (package, LAYERS[package].index(folder)) if folder in LAYERS.get(package, ()) else None


def test_only_the_entry_points_import_the_backend_and_none_imports_torch():
    for module, tree in modules().items():
        if module.partition(".")[0] == "ddpsim":
            packages = {name.partition(".")[0] for name in imports_of(tree)}
            assert "torch" not in packages, module
            assert "ddpsim_torch" not in packages or ".".join(module.split(".")[:2]) in MAY_IMPORT_THE_BACKEND, module


def test_every_folder_is_a_layer():
    nested = {module for module in modules() if module.count(".") > 1 or module.startswith("ddpsim_torch.")}
    assert sorted(module for module in nested if not layer_of(module)) == []


@pytest.mark.parametrize("package", LAYERS)
def test_a_layer_imports_only_those_before_it(package):
    upward = [
        f"{module} imports {name}"
        for module, tree in modules().items()
        for name in imports_of(tree)
        if (own := layer_of(module)) and (other := layer_of(name)) and own[0] == other[0] == package and other > own
    ]
    assert upward == []


def test_imports_form_no_cycle():
    graph = {module: set(imports_of(tree)) & modules().keys() for module, tree in modules().items()}
    graphlib.TopologicalSorter(graph).prepare()  # raises CycleError, which names the cycle


def test_the_simulator_knows_no_strategy():
    for module, tree in modules().items():
        if module.startswith("ddpsim.simulator"):
            words = {getattr(node, field, None) for node in ast.walk(tree) for field in ("id", "attr", "name", "arg")}
            words |= {node.value for node in ast.walk(tree) if isinstance(node, ast.Constant)}
            names = [word.lower() for word in words if isinstance(word, str) and word.isidentifier()]
            assert [name for name in names if any(each in name for each in ("ddp", "sharded", "fsdp"))] == [], module


def strategies_named_in(tree):
    """By a string that is a strategy's name, or by an import from its files. DDP is everybody's baseline."""
    others = [name for name in STRATEGIES if name != BASELINE]
    named = {node.value for node in ast.walk(tree) if isinstance(node, ast.Constant) and node.value in others}
    return named | {name for name in others for module in imports_of(tree) if is_own_file(module, name)}


def is_own_file(module, strategy):
    return module.startswith((f"ddpsim.strategies.{strategy}", f"ddpsim_torch.runtime.{strategy}"))


def test_no_strategy_is_named_outside_its_own_files():
    found = {
        module: {name for name in strategies_named_in(tree) if not is_own_file(module, name)}
        for module, tree in modules().items()
        if module not in REGISTRIES
    }
    assert {module: names for module, names in found.items() if names} == {
        # For a script that calls fully_shard itself:
        "ddpsim_torch.jobs.planned_script": {"fsdp"},
        "ddpsim_torch.measure.fsdp_work": {"fsdp"},
    }


def private_names_in(tree):
    """Underscored names that the module imports from torch, or reads from an object without defining them itself."""
    nodes = list(ast.walk(tree))
    own = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    own |= {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    own |= {node.attr for node in attributes if getattr(node.value, "id", None) in ("self", "cls")}
    names = {node.attr for node in attributes}
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            paths = [f"{getattr(node, 'module', '')}.{alias.name}".strip(".") for alias in node.names]
            names |= {part for path in paths if path.startswith("torch") for part in path.split(".")}
        elif isinstance(node, ast.Call) and getattr(node.func, "id", None) in ("getattr", "hasattr", "setattr"):
            names.add(str(getattr(node.args[1], "value", "")))
    return sorted(name for name in names - own if name[:1] == "_" and not name.startswith(("__", *DOCUMENTED)))


def test_private_torch_names_stand_in_the_internals_modules():
    backend = {name: tree for name, tree in modules().items() if name.startswith("ddpsim_torch.")}
    for internals in [name for name in backend if ".base." in name and name.endswith("_internals")]:
        assert private_names_in(backend.pop(internals))
    assert {module: names for module, tree in backend.items() if (names := private_names_in(tree))} == {}


def test_no_submodule_would_replace_a_public_function():
    assert not {path.stem for path in (ROOT / "ddpsim").iterdir()} & set(ddpsim.__all__)
    assert not (ROOT / "backends" / "__init__.py").exists()
