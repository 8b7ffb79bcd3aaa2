"""The private names of `torch.compile` that cutting its graphs relies on, tested in `test_graph_cuts.py`.

Dynamo hands each graph to its backend in `OutputGraph.call_user_compiler`, with the real parameters as inputs. Under
DDP it first puts `DDPOptimizer` in front of the backend, which cuts the graph by DDP's largest cap and compiles the
pieces. `intercept_graphs` steps in at the first place, and borrows the cutting from the second.
"""

import inspect
import sys
import traceback
from collections.abc import Callable, Collection, Sequence
from functools import cache, wraps
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn.parallel import DistributedDataParallel

Compiled = Callable[..., Any]
INDUCTOR_PACKAGE = "torch._inductor"
_NEVER_FULL = 1 << 62

never_compiled: Callable[[Compiled], Compiled] = torch._compile._disable_dynamo
"""Decorates a hook that `torch.compile` would otherwise trace. It imports Dynamo when the hook is first called."""


class CapturedGraph:
    """A graph that Dynamo has traced, on its way to the backend."""

    def __init__(
        self, module: fx.GraphModule, inputs: Sequence[Any], backend: Callable[..., Compiled], name: str
    ) -> None:
        """`name` is that of the function that was traced."""
        self._module, self._inputs, self._backend, self._name = module, inputs, backend, name
        self._places = {node: place for place, node in enumerate(module.graph.nodes)}
        placeholders = module.graph.find_nodes(op="placeholder")
        self.first_uses: dict[Tensor, int] = {
            value: min(self._places[user] for user in node.users)
            for node, value in zip(placeholders, inputs, strict=True)
            if isinstance(value, nn.Parameter) and node.users
        }
        """For each parameter, the place of the first node that reads it."""

    @property
    def has_backward(self) -> bool:
        values = (node.meta.get("example_value") for node in self._module.graph.nodes if node.op != "placeholder")
        return any(isinstance(value, Tensor) and value.grad_fn is not None for value in values)

    @property
    def is_self_contained(self) -> bool:
        """It neither begins nor ends at a graph break, and takes all its weights as inputs."""
        reason = getattr(self._module, "compile_subgraph_reason", None)
        is_broken = getattr(reason, "graph_break", True) or self._name.startswith("torch_dynamo_resume_in")
        return not is_broken and not any(True for _ in self._module.parameters())

    def compile(self, cuts: Collection[int], around: Callable[[Compiled], Compiled]) -> Compiled:
        """Compiles a piece from each of these places to the next, and passes each through `around`.

        What comes before the earliest place joins the first piece.
        """

        def backend(*args: Any, **kwargs: Any) -> Compiled:
            return around(self._backend(*args, **kwargs))

        if len(cuts) < 2:
            return backend(self._module, self._inputs)
        left, places = sorted(cuts), self._places

        def fill_at_cuts(bucket: Any, node: fx.Node) -> None:
            """DDPOptimizer asks this of the nodes from last to first, and starts a new piece when one is full."""
            while left and places[node] <= left[-1]:
                bucket.size = _NEVER_FULL
                left.pop()

        cutter = _stock_cutter()(_NEVER_FULL, backend, _NEVER_FULL)
        cutter.add_param_args = fill_at_cuts
        try:
            compiled: Compiled = cutter.compile_fn(self._module, self._inputs)
        except Exception:
            if (context := torch._guards.TracingContext.try_get()) is not None:  # so that it can be compiled uncut
                context.fakify_first_call, context.ddp_optimizer_ctx = False, None
            raise
        return compiled


def asks_to_trace_again(error: Exception) -> bool:
    """Whether it is Dynamo's own control flow, and no failure."""
    return isinstance(error, torch._dynamo.exc.RestartAnalysis | torch._dynamo.exc.SkipFrame)


def intercept_graphs(
    wanted: Callable[[], bool],
    compile_graph: Callable[[CapturedGraph], Compiled],
    takes_over: Callable[[nn.Module], bool],
) -> str | None:
    """From now on, and while `wanted()`, `compile_graph` compiles each graph. Call it once.

    Stock DDP's cuts are left out under a wrapper that `takes_over`. If this torch is not as expected, nothing is
    changed, and the result says what is missing.
    """
    try:
        from torch._dynamo.backends import distributed
        from torch._dynamo.output_graph import OutputGraph

        stock_cutter, call_backend = _stock_cutter(), OutputGraph.call_user_compiler
        _expect(call_backend, "self", "gm", "example_inputs")
        _expect(stock_cutter.__init__, "self", "bucket_bytes_cap", "backend_compile_fn", "first_bucket_cap")
        _expect(stock_cutter.add_param_args, "self", "bucket", "node")
        _expect(stock_cutter.compile_fn, "self", "gm", "example_inputs")
        _expect(torch._dynamo.reset_code_caches)
    except (ImportError, AttributeError) as error:
        return str(error)

    class StandingAside(stock_cutter):  # type: ignore[misc,valid-type]
        def __init__(self, bucket_bytes_cap: int, *args: Any, **kwargs: Any) -> None:
            ddp = DistributedDataParallel._get_active_ddp_module()
            self._stands_aside = ddp is not None and takes_over(ddp)
            super().__init__(_NEVER_FULL if self._stands_aside else bucket_bytes_cap, *args, **kwargs)

        def compile_fn(self, *args: Any, **kwargs: Any) -> Any:
            return (self.backend_compile_fn if self._stands_aside else super().compile_fn)(*args, **kwargs)

    @wraps(call_backend)
    def intercepted(output: Any, gm: fx.GraphModule, example_inputs: list[Any]) -> Any:
        if not wanted() or output.export or getattr(output, "package", None) is not None:  # those two save the graph
            return call_backend(output, gm, example_inputs)
        backend = output.compiler_fn

        @wraps(backend, updated=())  # errors name the backend
        def in_its_place(module: fx.GraphModule, inputs: list[Any]) -> Compiled:
            return compile_graph(CapturedGraph(module, inputs, backend, output.root_tx.f_code.co_name))

        output.compiler_fn = in_its_place
        try:
            return call_backend(output, gm, example_inputs)
        finally:
            output.compiler_fn = backend

    distributed.DDPOptimizer = StandingAside  # type: ignore[misc]
    OutputGraph.call_user_compiler = intercepted  # type: ignore[method-assign,assignment]
    return None


def forget_graphs() -> None:
    """Has everything compile again. `torch.compiler.reset()` would also drop the user's callbacks and CUDA graphs."""
    getattr(torch._dynamo, "reset_code_caches", torch.compiler.reset)()


def is_inside_compiled_call() -> bool:
    """Whether a function from `torch.compile` is among the callers, as when the wrapper of a model is compiled."""
    return any(frame.f_code.co_name == "compile_wrapper" for frame, _ in traceback.walk_stack(None))


def is_compiling_a_graph() -> bool:
    return torch._guards.TracingContext.try_get() is not None


def is_innermost_mode(mode: object) -> bool:
    return torch.utils._python_dispatch._get_current_dispatch_mode() is mode


def runs_last_before_forward(module: nn.Module, hook: object) -> bool:
    """Whether no other hook comes between this one and the model's `forward`, also inside `torch.compile`'s wrapper."""
    inner = getattr(module, "_orig_mod", None)
    hooks = [*module._forward_pre_hooks.values(), *(inner._forward_pre_hooks.values() if inner is not None else ())]
    return hooks[-1] is hook and not nn.modules.module._global_forward_pre_hooks


def inductor_threads() -> Collection[object]:
    """Those of the pool in which it builds kernels. They stay when it is done."""
    compiler = sys.modules.get("torch._inductor.async_compile")
    pool = compiler and compiler.AsyncCompile.pool
    return pool()._threads if pool and pool.cache_info().currsize else ()


def cuts_are_allowed() -> bool:
    """False where the user has set `optimize_ddp` to leave graphs whole."""
    return torch._dynamo.config.optimize_ddp in (True, "ddp_optimizer")


def forbid_cuts() -> None:
    if cuts_are_allowed():
        torch._dynamo.config.optimize_ddp = False


def on_compile(callback: Callable[[], None]) -> None:
    if register := getattr(sys.modules["torch._dynamo"], "on_compile_start", None):
        register(lambda *_: callback())


def has_settled_buckets(ddp: DistributedDataParallel) -> bool:
    """DDP builds its buckets anew in the order of its first backward, unless it searches for unused parameters."""
    return bool(ddp._has_rebuilt_buckets or (ddp.find_unused_parameters and not ddp.static_graph))


@cache
def _stock_cutter() -> Any:
    from torch._dynamo.backends.distributed import DDPOptimizer

    return DDPOptimizer


def _expect(function: Callable[..., Any], *names: str) -> None:
    if tuple(inspect.signature(function).parameters)[: len(names)] != names:
        raise AttributeError(f"{function.__qualname__} does not take {', '.join(names)}")
