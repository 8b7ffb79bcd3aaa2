"""No reader of a sharded model sees a stale weight, however slow the link, and no wait is there in vain."""

import copy
import io
import os
import pickle
import queue
import re
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch import nn

import ddpsim
from ddpsim_torch.base.groups import from_all_ranks
from ddpsim_torch.base.sharding_internals import without_subclass_overrides
from ddpsim_torch.comm.communicator import Communicator
from ddpsim_torch.runtime.sharded import guards, magnitudes, reduction, weights
from ddpsim_torch.runtime.sharded.compiled import CompiledForward
from on_ranks import on_ranks
from stream_order import Checker, Event, Stream, checked_streams, first_deadlock
from trained_models import COMPILATIONS, Language, assert_same, built, prepared, state_alone, train, train_alone


@contextmanager
def slowest_link():
    """The results of a collective arrive only when somebody waits for it, or for a later one. Yields those pending."""
    pending, one_at_a_time = [], threading.RLock()

    def delivered_late(future, result, target):
        def wait():
            with one_at_a_time:  # like a real future, it lets no thread go on while another is still delivering
                while delivery in pending:
                    pending.pop(0)()

        def delivery():
            future.wait()
            target.copy_(result)

        pending.append(delivery)
        return SimpleNamespace(wait=wait)

    def all_gather(self, flat, *sizes, real=Communicator.all_gather, **options):
        return delivered_late(real(self, result := flat.clone(), *sizes, **options), result, flat)

    def reduce_scatter(self, flat, sizes, *, out, real=Communicator.reduce_scatter, **options):
        return delivered_late(real(self, flat, sizes, out=(result := out.clone()), **options), result, out)

    with mock.patch.multiple(Communicator, all_gather=all_gather, reduce_scatter=reduce_scatter):
        yield pending


class Extension(nn.Module):
    """Takes its weight's raw pointer, as C++ does."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(18, 18))

    def forward(self, x):
        with without_subclass_overrides():
            self.weight.data_ptr()
            return x @ self.weight


def scaled(x, weight):
    """As a TorchScript function does, it passes the weight to an operator without asking its class."""
    with without_subclass_overrides():
        return x * weight


class Nosy(Language):
    """Besides the attention and the tied head, it reads a later layer's weight early, and one in no forward at all."""

    def __init__(self):
        super().__init__()
        self.extension, self.unread = Extension(), nn.Linear(18, 18)

    def run(self, block, x):
        return self.extension(block(scaled(x, self.blocks[1].norm2.weight)))


def saved_and_loaded(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def moving_average(module):
    totals = [torch.zeros(parameter.shape) for parameter in module.parameters()]
    with torch.no_grad():
        torch._foreach_add_(totals, list(module.parameters()))
    return totals


def evaluation(module):
    with torch.no_grad():
        loss = module.eval()(7)
    module.train()
    return loss


def as_data(parameter):
    other = torch.empty(0)
    other.data = parameter
    return other.clone()


def on_a_thread(module):
    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(as_data, module.parameters()))


def in_a_forked_child(module):
    with tempfile.TemporaryFile() as file:
        if not (child := os.fork()):
            torch.save(module.state_dict(), file)
            file.flush()
            os._exit(0)
        os.waitpid(child, 0)
        file.seek(0)
        return list(torch.load(file).values())


def each(read):
    return lambda module: [read(parameter).detach().clone() for parameter in module.parameters()]


READERS = {
    "asarray": each(lambda p: torch.asarray(p, copy=True, requires_grad=False)),
    "new_tensor": each(torch.ones(1).new_tensor),
    "as_subclass": each(lambda p: p.as_subclass(torch.Tensor)),
    "Parameter": each(nn.Parameter),
    "as data": each(as_data),
    "thread": on_a_thread,
    "fork": in_a_forked_child,
    "state_dict": lambda module: list(module.state_dict().values()),
    "data": lambda module: [parameter.data.clone() for parameter in module.parameters()],
    "log": lambda module: [f"{parameter.norm():.9f} {parameter!r}" for parameter in module.parameters()],
    "moving average": moving_average,
    "keyword": lambda module: torch.cat(tensors=[p for p in module.parameters() if p.dim() == 1]),
    "evaluation": evaluation,
    "deepcopy": lambda module: [(type(p), vars(p), p.data) for p in copy.deepcopy(module).parameters()],
    "save": lambda module: [(type(p), vars(p), p.data) for p in saved_and_loaded(module).parameters()],
    "pickle": lambda module: pickle.loads(pickle.dumps(list(module.parameters()))),
}


@on_ranks(3)
def test_every_reader_sees_finished_weights_on_one_rank_alone(group):
    with slowest_link() as pending:
        (module, optimizer), (alone, plain) = prepared(group, model=Nosy), built(model=Nosy)
        for step, (name, read) in enumerate(READERS.items()):
            train(module, optimizer, group, [step])
            train_alone(alone, plain, 3, [step])
            module.zero_grad()
            assert len(pending) == len(module.step.buckets), "nothing has waited yet"
            if group.rank() == step % 3:
                assert_same(read(module), read(alone), name)
        module.wait_for_weights()


@on_ranks(3)
def test_a_kept_state_dict_follows_the_weights_and_does_not_end_the_overlap(group):
    with slowest_link() as pending:
        module, optimizer = prepared(group)
        kept = module.module.state_dict()
        for step in range(2):
            train(module, optimizer, group, [step])
            assert len(pending) == len(module.step.buckets)
            assert_same(saved_and_loaded(kept), state_alone(3, step + 1)["model"])


@on_ranks(3)
def test_a_raw_pointer_to_a_weight_on_its_way_raises_and_a_step_that_waits_has_none(group):
    for overlaps in (True, False):
        module, optimizer = prepared(group, overlap_gathers=overlaps)
        train(module, optimizer, group, 1)
        refused = pytest.raises(RuntimeError, match="data pointer") if overlaps else nullcontext()
        with refused, without_subclass_overrides():
            module.module.head.bias.data_ptr()
        module.wait_for_weights()


def without_guards():
    return mock.patch.object(guards.Gather, "guard")


WAITS = {
    "none": nullcontext,
    "at first use": without_guards,
    "for an alias": lambda: mock.patch.object(weights.Weights, "_is_exposed", return_value=False),
    "for the reductions": lambda: mock.patch.object(reduction.Reduction, "_finish_reductions"),
}


@pytest.mark.parametrize("left_out", WAITS)
@on_ranks(3)
def test_training_goes_wrong_when_any_wait_is_taken_out(group, left_out):
    alone, plain = built(model=Nosy)
    train_alone(alone, plain, 3, 3)
    with slowest_link(), WAITS[left_out]():
        module, optimizer = prepared(group, model=Nosy, bucket_cap_mb=0)
        train(module, optimizer, group, 2)
        module.wait_for_weights()
        alias = module.module.head.weight.detach()
        train(module, optimizer, group, [2])
        seen = [alias.clone()]
        module.wait_for_weights()
    seen += module.parameters()
    is_right = all(map(torch.equal, seen, [alone.head.weight, *alone.parameters()]))
    assert all(from_all_ranks(is_right, group)) == (left_out == "none")


class Block(nn.Sequential):
    def forward(self, x):
        return self[0](x).tanh()


class Blocks(nn.Sequential):
    def __init__(self):
        super().__init__(*(Block(nn.Linear(12, 12)) for _ in range(3)))

    def forward(self, seed):
        x = torch.randn(2, 12, generator=torch.Generator().manual_seed(seed))
        return super().forward(x).square().mean()


@on_ranks(3)
def test_torchscript_and_parameter_subclasses_see_finished_weights(group):
    def model():
        blocks = Blocks()
        blocks[2] = torch.jit.trace(blocks[2], torch.ones(2, 12))
        blocks[1][0].weight.__class__ = type("Tagged", (nn.Parameter,), {})
        return blocks

    with slowest_link(), torch.jit.optimized_execution(False):
        module, optimizer = prepared(group, model=model, bucket_cap_mb=0)
        train(module, optimizer, group, 3)
        assert_same(ddpsim.full_state(module, optimizer), state_alone(3, 3, model=model))


@pytest.mark.slow
@pytest.mark.parametrize("how", ["wrapped layers", "layers in place", "after prepare", "late", "whole"])
@on_ranks(3)
def test_compiled_layers_see_finished_weights_without_recompiling(group, how):
    graphs = []
    options = {"backend": lambda graph, inputs: graphs.append(graph) or graph.forward}
    options["fullgraph"] = how not in ("late", "whole")

    def compile_layers(blocks):
        for index, block in enumerate(blocks):
            if how == "wrapped layers":
                blocks[index] = torch.compile(block, **options)
            else:
                block.compile(**options)
        return blocks

    torch.compiler.reset()
    with slowest_link():
        model = (lambda: compile_layers(Blocks())) if "layers" in how else Blocks
        module, optimizer = prepared(group, model=model, bucket_cap_mb=0)
        if how == "after prepare":
            compile_layers(module.module)
        module = torch.compile(module, **options) if how == "whole" else module
        train(module, optimizer, group, 2)
        if how == "late":
            compile_layers(module.module)
        train(module, optimizer, group, range(2, 4))
        assert_same(ddpsim.full_state(module, optimizer), state_alone(3, 4, model=Blocks))
    assert graphs
    assert how in ("late", "whole") or len(graphs) <= 2, (
        "one for the input that needs no gradient, and one for the rest"
    )


class Stack(nn.Module):
    """With `strays`, eager code that no guard would see reads the last weight before the graph."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers, self.strays = nn.ModuleList(nn.Linear(8, 8, bias=False) for _ in range(4)), False

    @torch.compiler.disable
    def peek(self):
        return torch.ones(()) * self.layers[-1].weight.tolist()[0][0] + self.layers[-1].weight.tolist()[-1][-1]

    def forward(self, x):
        x = x + self.peek() if self.strays else x
        for layer in self.layers:
            x = layer(x).tanh()
        return x.square().mean()


@pytest.mark.parametrize(
    "how",
    [
        "compile first",
        "wrap first",
        *(pytest.param(each, marks=pytest.mark.slow) for each in ("in place", "fullgraph")),
    ],
)
@on_ranks(2)
def test_gathers_hide_under_a_compiled_forward_and_a_surprise_waits_for_them(group, how):
    left, pieces = [], []

    def backend(graph, _inputs):
        pieces.append(graph)
        return lambda *inputs: left.append(len(pending)) or graph(*inputs)

    def steps(module, optimizer, count, rows=3):
        for _ in range(count):
            left.clear()
            optimizer.zero_grad()
            module(torch.ones(rows, 8)).backward()
            optimizer.step()
        return [*left]

    def life(module, optimizer, model):
        seen = [steps(module, optimizer, 2 + COMPILATIONS), len(pieces)]
        seen.append(steps(module, optimizer, 1, rows=1))  # compiles again
        with torch.compiler.set_stance("force_eager"):
            steps(module, optimizer, 1)
        seen.append(steps(module, optimizer, 2))
        model.strays = how != "fullgraph"
        seen.append(steps(module, optimizer, 3))
        return seen

    torch.compiler.reset()
    plain, model = Stack(), Stack()
    life(plain, torch.optim.SGD(plain.parameters(), lr=1.0), plain)
    with slowest_link() as pending:
        if how in ("in place", "fullgraph"):
            model.compile(backend=backend, fullgraph=how == "fullgraph")
        given = torch.compile(model, backend=backend) if how == "compile first" else model
        optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
        module, _ = ddpsim.prepare(given, optimizer, strategy="sharded", bucket_cap_mb=0, process_group=group)
        module = torch.compile(module, backend=backend) if how == "wrap first" else module
        steady, compiled, *_, again, broken = life(module, optimizer, model)
        torch.testing.assert_close(list(model.parameters()), list(plain.parameters()))
    assert steady == again == [3, 2, 1, 0]
    assert compiled == 4 * (1 if how == "wrap first" else COMPILATIONS)
    assert how == "fullgraph" or not any(broken)


@on_ranks(2)
def test_a_thread_may_read_the_weights_at_any_moment_of_a_compiled_forward(group):
    """Here that is when Dynamo checks the graph's inputs, which it would do with the weights' guards off."""
    seen, asked, answered = [], queue.SimpleQueue(), queue.SimpleQueue()

    @torch.no_grad()  # so the thread's first function is torch's
    def reader():
        while asked.get():
            answered.put(model.layers[-1].weight.detach().clone())

    def enter(self, real=CompiledForward.enter, **options):
        real(self, **options)
        asked.put(True)
        seen.append(answered.get())

    torch.compiler.reset()
    model, thread = Stack(), threading.Thread(target=reader, name="averager")
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    with slowest_link(), ExitStack() as stack:
        compiled = torch.compile(model, backend="eager")
        module, _ = ddpsim.prepare(compiled, optimizer, strategy="sharded", bucket_cap_mb=0, process_group=group)
        for step in range(4):
            if step == 3:
                stack.enter_context(pytest.warns(ddpsim.DdpsimWarning, match="averager"))
                stack.enter_context(mock.patch.object(CompiledForward, "enter", enter))
                stack.callback(thread.join)
                stack.callback(asked.put, False)
                thread.start()
            module(torch.ones(3, 8)).backward()
            expected = model.layers[-1].weight.detach().clone()
            optimizer.step()
    assert_same(seen, [expected])


def train_on_streams(group, left_out=nullcontext, deterministic=False):
    """The checker knows memory by its storage object, so it is shown each weight as the view of a bucket that it is."""
    vectors = []

    def as_view(tensor):
        if type(tensor) in (torch.Tensor, nn.Parameter, guards.StandIn) and not tensor._python_dispatch:
            with without_subclass_overrides():
                for vector in vectors if tensor.dtype == torch.float32 else ():
                    if 0 <= (offset := (tensor.data_ptr() - vector.data_ptr()) // 4) < len(vector):
                        return vector.as_strided(tensor.shape, tensor.stride(), offset)
        return tensor

    def touch(self, tensors, *arguments, real=Checker.touch, **options):
        real(self, torch.utils._pytree.tree_map(as_view, tensors), *arguments, **options)

    def model():
        blocks = Blocks()
        blocks[0][0].unread = nn.Linear(12, 12)
        blocks.register_buffer("count", torch.zeros(3))
        return blocks

    with mock.patch.object(Checker, "touch", touch), left_out(), checked_streams() as checker:
        module, optimizer = prepared(group, "SGD", model, bucket_cap_mb=0.0005, deterministic=deterministic)
        vectors += [bucket.weights for bucket in module.step.buckets]
        train(module, optimizer, group, 2, max_norm=0.1)
        (own := Stream()).wait_stream(checker.default_stream)
        for stream in (checker.default_stream, own):  # only the first reader meets the guard
            with torch.cpu.stream(stream):
                module.module[0][0].weight.sum()
        checker.default_stream.wait_stream(own)
        for step in range(2):  # an update that no forward precedes, as when two losses take turns
            for parameter in module.module[2].parameters():
                parameter.grad = torch.full(parameter.shape, float(step))
            optimizer.step()
        optimizer.state[module.module[2][0].weight]["momentum_buffer"].tolist()  # outside any operator
        state = ddpsim.full_state(module, optimizer)
        torch.distributed.barrier(group)
    in_host_memory = r"aten.copy_.default on stream \d+ does not wait for aten.empty.memory_format"  # a fetched shard's
    checker.races = [race for race in checker.races if not re.match(in_host_memory, race)]
    return checker, state


@pytest.mark.cuda_model
@pytest.mark.parametrize("deterministic", [False, True])
@on_ranks(3)
def test_on_cuda_streams_nothing_races_or_deadlocks(group, deterministic):
    checker, state = train_on_streams(group, deterministic=deterministic)
    assert checker.races == []
    assert first_deadlock(from_all_ranks(checker.calls, group)) is None
    assert_same(*from_all_ranks(state, group)[:2])


STREAM_WAITS = {
    "at first use": without_guards,
    "on the host": partial(mock.patch.object, Event, "synchronize"),
    "before freeing a bucket": partial(mock.patch.object, Communicator, "hold", lambda *_: None),
    "for the reductions": partial(mock.patch.object, reduction, "wait"),
    "before serving a shard": partial(mock.patch.object, Stream, "wait_event"),
    "for the norms": partial(mock.patch.object, magnitudes, "wait"),
}


@pytest.mark.cuda_model
@pytest.mark.parametrize("left_out", STREAM_WAITS)
@on_ranks(3)
def test_on_cuda_streams_every_wait_is_needed(group, left_out):
    assert any(from_all_ranks(train_on_streams(group, STREAM_WAITS[left_out])[0].races, group))


class Experts(nn.Module):
    """On odd ranks both buckets are ready before the collective's backward, and on even ranks one is only after it."""

    def __init__(self, group):
        super().__init__()
        self.group, self.first, self.last = group, nn.Parameter(torch.ones(3)), nn.Parameter(torch.ones(3))
        self.spare = nn.Parameter(torch.ones(3))

    def forward(self, is_odd):
        x = torch.ones(3, requires_grad=True)
        early, late = (x, self.first * self.last * self.spare) if is_odd else (x * self.first, self.last)
        return (ddpsim.collectives.all_reduce(early, group=self.group) * late).sum()


@pytest.mark.cuda_model
@on_ranks(3)
def test_on_cuda_streams_experts_keep_one_order_and_a_logged_loss_passes_the_gathers(group):
    with checked_streams() as checker:
        model = Experts(group)
        optimizer = torch.optim.SGD(model.parameters())
        module, _ = ddpsim.prepare(model, optimizer, strategy="sharded", bucket_cap_mb=0, process_group=group)
        for _ in range(3):
            optimizer.zero_grad()
            module(group.rank() % 2).backward()
            optimizer.step()
            gather = checker.calls[-1]
            torch.distributed.all_reduce(torch.ones(1), group=group)
        module.wait_for_weights()
    assert first_deadlock(from_all_ranks(checker.calls, group)) is None
    assert "gather" in gather.name
    assert gather.group != checker.calls[-1].group
    assert checker.calls[-1].clock.get(gather.stream, 0) < gather.clock[gather.stream]
