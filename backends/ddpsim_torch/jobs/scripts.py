"""Runs a user's training script in this process, unchanged, and steps in where it builds DistributedDataParallel.

Plain scripts, Lightning, Accelerate and Trainer all end in DDP's constructor, so that is the one place to patch.
"""

import gc
import importlib.util
import inspect
import os
import sys
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from importlib.machinery import SourceFileLoader
from typing import Any, NoReturn
from unittest.mock import patch

import torch.multiprocessing
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ddpsim.errors import InputError
from ddpsim_torch.base.live_fsdp_internals import live_units
from ddpsim_torch.base.module_hooks import eager
from ddpsim_torch.base.training_state import optimized_tensors
from ddpsim_torch.launch.script_family import Family, note_ddp

Construct = Callable[[dict[str, Any]], DistributedDataParallel]
"""Runs DDP's own constructor with these keywords."""

STEPS_WITHOUT_DDP = 5
"""A script that has taken this many optimizer steps and built no DDP model is taken to have none."""
_OTHER_WRAPPERS = {
    "FSDPModule": "FSDP2 but no single root module",
    "FullyShardedDataParallel": "FSDP1",
    "DeepSpeedEngine": "DeepSpeed",
}


class Script:
    """A script with its arguments, as they would follow `python`. A subclass says what happens to its DDP model."""

    def __init__(self, words: Sequence[str]) -> None:
        self._words = words
        self.family = Family.inherited()
        self.name = self.family.name
        self._model: weakref.ref[nn.Module] | None = None
        """The module that the script gave DDP. It may want that memory back."""
        self._model_kind = ""
        self._steps_without_ddp = 0

    def build(
        self, ddp: DistributedDataParallel, model: nn.Module, keywords: dict[str, Any], construct: Construct
    ) -> None:
        """Stands in for the constructor of `ddp`, which the script called on `model` with these keywords."""
        raise NotImplementedError

    def take_sharded(self, root: nn.Module) -> None:
        """Called after the first optimizer step of a script that has sharded this module with `fully_shard`."""
        raise NotImplementedError

    def refuse(self, message: str) -> NoReturn:
        """Ends the script."""
        raise NotImplementedError

    def another_model(self, message: str) -> None:
        """Called before the script builds DDP around a second module."""
        raise NotImplementedError

    def without_ddp(self) -> None:
        """Called once if the script trains, or ends, without a DDP model."""
        raise NotImplementedError

    def run(self) -> None:
        """As `python script.py ARGS` or `python -m module ARGS` would. SystemExit and other exceptions pass.

        The patches stay, because the script's threads and exit handlers run after this has returned.
        """
        patch.object(DistributedDataParallel, "__init__", self._constructor()).start()
        patch.object(torch.multiprocessing, "spawn", self._refuse_spawn).start()
        self._step_hook = register_optimizer_step_pre_hook(eager(self._on_step_without_ddp))
        try:
            _run_as_main(self._words)
        except SystemExit as stop:
            if stop.code:
                raise
        finally:
            if refusal := self.family.first_refusal():  # of a process that the script started
                self.refuse(refusal)
        if self._model is None and self._steps_without_ddp < STEPS_WITHOUT_DDP:
            self.without_ddp()

    def _constructor(self) -> Callable[..., None]:
        stock = DistributedDataParallel.__init__
        signature = inspect.signature(stock)

        def constructor(ddp: DistributedDataParallel, *arguments: Any, **named: Any) -> None:
            keywords = dict(signature.bind(ddp, *arguments, **named).arguments)
            del keywords["self"]
            module = keywords.pop("module")
            # Trainers wrap the same module anew for each fit.
            if self._model is not None and self._model() is not module:
                self.another_model(
                    f"{self.name} builds several DistributedDataParallel models ({self._model_kind}, then "
                    f"{type(module).__name__}), and a plan is for one"
                )
                return stock(ddp, module, **keywords)
            self._model, self._model_kind = weakref.ref(module), type(module).__name__
            self._step_hook.remove()
            note_ddp()

            def construct(chosen: dict[str, Any]) -> DistributedDataParallel:
                stock(ddp, module, **chosen)
                return ddp

            try:
                self.build(ddp, module, keywords, construct)
            except InputError as error:
                self.refuse(f"{self.name}: {error}")

        constructor.__signature__ = signature  # type: ignore[attr-defined]  # frameworks ask which keywords it takes
        return constructor

    def _on_step_without_ddp(self, optimizer: Optimizer, *_: object) -> None:
        self._steps_without_ddp += 1
        if self._steps_without_ddp == 1 and (root := _sharded_root(optimizer)) is not None:
            # From a hook of this optimizer's own, which may add global ones, and after a closure's forward.
            optimizer.register_step_post_hook(eager(partial(self._after_sharded_step, root)))
        elif self._steps_without_ddp == 1 and (wrapper := _other_wrapper()):
            self.refuse(
                f"{self.name} trains with {wrapper}, and only a script that builds DistributedDataParallel, or shards "
                "one model with fully_shard, can be tuned or run unchanged; compare the strategies with ddpsim advise"
            )
        if self._steps_without_ddp == STEPS_WITHOUT_DDP:
            self.without_ddp()

    def _after_sharded_step(self, root: nn.Module, *_: object) -> None:
        if self._model is None:
            self._model, self._model_kind = weakref.ref(root), type(root).__name__
            self._step_hook.remove()
            note_ddp()
            try:
                self.take_sharded(root)
            except InputError as error:
                self.refuse(f"{self.name}: {error}")

    def _refuse_spawn(self, *_: object, **__: object) -> NoReturn:
        self.refuse(self.family.own_ranks_message("with torch.multiprocessing.spawn"))

    @property
    def no_ddp_message(self) -> str:
        return (
            f"{self.name} built no DistributedDataParallel model; frameworks build one only on two or more ranks, "
            "with their DDP strategy on (on the CPU, Accelerate needs cpu=True and Trainer use_cpu=True)"
        )

    @property
    def unwrapped_message(self) -> str:
        return (
            f"{self.name} builds DistributedDataParallel, but its wrapper is never called, so no gradient is reduced "
            "and the ranks train apart; call the wrapper in the loop, and not the model inside it"
        )


def called_since_asked(ddp: DistributedDataParallel) -> bool:
    """Whether the wrapper's forward has run since the last call of this function, which a hook would not always see.

    Each forward sets this flag to a bool. An int of the same truth means the same to DDP.
    """
    flag = ddp.require_forward_param_sync
    vars(ddp)["require_forward_param_sync"] = int(flag)
    return isinstance(flag, bool)


def _run_as_main(words: Sequence[str]) -> None:
    """In the real `__main__`, which `python -c` left empty.

    runpy would put the old module back afterwards, and a save from a thread or an exit handler could then not pickle
    the script's own classes.
    """
    main, is_module = vars(sys.modules["__main__"]), words[0] == "-m"
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = os.getcwd() if is_module else os.path.dirname(os.path.realpath(words[0]))
    sys.argv = ["-m", *words[2:]] if is_module else list(words)
    loader: Any
    if is_module:
        spec = importlib.util.find_spec(words[1])
        if spec is not None and spec.submodule_search_locations is not None:
            spec = importlib.util.find_spec(f"{words[1]}.__main__")
        if spec is None or spec.origin is None:
            raise InputError(f"{words[1]!r} is not a module that Python can run; check the name")
        loader, sys.argv[0] = spec.loader, spec.origin
        main.update(__spec__=spec, __package__=spec.parent, __file__=spec.origin, __cached__=spec.cached)
        code = loader.get_code(spec.name)
    else:
        loader = SourceFileLoader("__main__", os.path.abspath(words[0]))
        main.update(__file__=loader.path, __cached__=None)
        code = loader.source_to_code(loader.get_data(loader.path), loader.path)
    main["__loader__"] = loader
    exec(code, main)


def _sharded_root(optimizer: Optimizer) -> nn.Module | None:
    """The outermost module under `fully_shard` that holds what the optimizer trains, if there is just one."""
    objects, trained = gc.get_objects(), set(optimized_tensors(optimizer))
    kinds = {kind for kind in set(map(type, objects)) if "FSDPModule" in (base.__name__ for base in kind.__mro__)}
    sharded = [each for each in objects if type(each) in kinds]
    inner = {module for each in sharded for child in each.children() for module in child.modules()}
    roots = [
        each
        for each in sharded
        if each not in inner and any(p.shard in trained for unit in live_units(each) for p in unit.parameters)
    ]
    return roots[0] if len(roots) == 1 else None


def _other_wrapper() -> str | None:
    """By class name, so that nothing has to be imported to ask."""
    kinds = {type(each) for each in gc.get_objects()}
    names = {base.__name__ for kind in kinds if issubclass(kind, nn.Module) for base in kind.__mro__}
    return next((wrapper for name, wrapper in _OTHER_WRAPPERS.items() if name in names), None)
