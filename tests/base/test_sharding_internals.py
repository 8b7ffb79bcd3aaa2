"""One check for each private torch name behind the sharded step, so that a new torch release says what moved."""

import ast
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ddpsim_torch.base import sharding_internals as internals
from on_ranks import on_ranks


class Stub(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return True if func is internals.TYPE_CHECK else torch.tensor(7)


def stub():
    return internals.tensor_without_memory(Stub, (2, 3), (3, 1), torch.float32, torch.device("cpu"))


def test_every_name_is_checked_here():
    body = ast.parse(Path(internals.__file__).read_text()).body
    names = [node.name for node in body if isinstance(node, ast.FunctionDef | ast.ClassDef)]
    names += [node.target.id for node in body if isinstance(node, ast.AnnAssign) and node.target.id[0] != "_"]
    checks = Path(__file__).read_text()
    assert [name for name in names if f"internals.{name}" not in checks] == []


def test_a_tensor_without_memory_dispatches_to_its_class_and_has_no_pointer():
    assert (stub().shape, stub().sum().tolist()) == ((2, 3), 7)
    with pytest.raises(RuntimeError, match="data pointer"):
        stub().data_ptr()


def test_dispatching_goes_with_the_contents():
    plain, other = torch.ones(2, 3), stub()
    internals.swap_contents(plain, other)
    assert (internals.is_dispatched_to_python(plain), internals.is_dispatched_to_python(other)) == (True, False)
    internals.swap_contents(plain, other)


def test_an_assignment_as_data_is_seen_in_time():
    from ddpsim_torch.runtime.sharded.proxies import Proxy, intercept_assignments

    class Late(Stub, Proxy):
        def take_real_memory(self):
            internals.point_at(self, torch.ones(2))

    assert isinstance(intercept_assignments(), torch.library.Library)  # from internals.before_assignment_as_data
    other = torch.empty(0)
    other.data = internals.tensor_without_memory(Late, (2,), (1,), torch.float32, torch.device("cpu"))
    assert other.tolist() == [1, 1]


def test_stock_clipping_takes_a_list_of_an_allowed_class_in_one_call():
    class Listed(Stub):
        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            assert func.overloadpacket is torch.ops.aten._foreach_norm
            return [torch.tensor(3.0), torch.tensor(4.0)]

    internals.allow_in_foreach(Listed)
    tensors = [internals.tensor_without_memory(Listed, (2,), (1,), torch.float32, torch.device("cpu"))] * 2
    assert nn.utils.get_total_norm(tensors) == 5


def test_users_and_versions_are_counted():
    weight = nn.Parameter(torch.ones(3))
    storage = weight.untyped_storage()

    def counts():
        return internals.storage_use_count(internals.storage_handle(storage)), internals.tensor_use_count(weight)

    assert (counts(), internals.storage_users(weight)) == ((2, 1), 1)
    alias, edge = weight.detach(), torch.autograd.graph.get_gradient_edge(weight)
    assert edge.node is not None
    assert (counts(), internals.storage_users(alias)) == ((3, 2), 2)


def test_subclass_overrides_can_be_turned_off():
    class Loud(torch.Tensor):
        __torch_function__ = classmethod(lambda *_: "overridden")

    loud = torch.ones(2).as_subclass(Loud)
    with internals.without_subclass_overrides():
        assert loud.numel() == 2
    assert loud.numel() == "overridden"


def test_a_backward_knows_which_parameters_it_will_reach():
    used, unused, seen = nn.Parameter(torch.ones(())), nn.Parameter(torch.ones(())), []
    nodes = [torch.autograd.graph.get_gradient_edge(each).node for each in (used, unused)]
    loss = used * 2
    loss.register_hook(lambda _: seen.extend(map(internals.will_run, nodes)))
    loss.backward()
    assert seen == [True, False]


def test_a_modules_hooks():
    module, seen = nn.Linear(1, 1), []
    internals.after_state_dict(module, lambda _, state, *rest: seen.extend(state))
    module.state_dict()
    assert (seen, internals.any_has_backward_hooks([module])) == (["weight", "bias"], False)
    module.register_full_backward_hook(print)
    assert internals.any_has_backward_hooks([module])
    module.bias.register_post_accumulate_grad_hook(print)
    assert (internals.any_has_hooks([module.weight]), internals.any_has_hooks([module.bias])) == (False, True)


def test_a_hook_runs_before_a_compiled_call_until_it_is_undone(monkeypatch):
    module, seen = nn.Identity(), []
    assert internals.around_compiled_call(module, print, print) is None
    monkeypatch.setattr(torch, "compile", lambda function: function)
    module.compile()
    undo = internals.around_compiled_call(module, lambda: seen.append("before"), lambda: None)
    module(1)
    undo()
    module(1)
    assert seen == ["before"]


def test_a_hook_runs_before_compiling():
    seen = []
    internals.before_compiling(lambda *_: seen.append("before"))
    torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
    assert seen


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_tensor_can_tell_how_it_is_being_saved(tmp_path):
    """`internals.is_staging` is tested by `async_save`, in the tests of checkpoints."""
    seen = []

    class Asking(dcp.DefaultSavePlanner):
        def create_local_plan(self):
            seen.append(internals.ranks_in_checkpoint())
            return super().create_local_plan()

    dcp.save({"x": torch.ones(1)}, checkpoint_id=tmp_path, planner=Asking(), no_dist=True)
    assert (seen, internals.ranks_in_checkpoint()) == ([1], None)


def test_a_step_can_run_without_its_hooks():
    optimizer = torch.optim.SGD([weight := nn.Parameter(torch.ones(()))], lr=1)
    optimizer.register_step_pre_hook(lambda *_: 1 / 0)
    weight.grad = torch.ones(())
    internals.step_without_hooks(optimizer)(optimizer)
    assert weight.item() == 0


@on_ranks(2)
def test_ddp_runs_with_a_stand_in_and_with_its_reducer_again(group):
    def gradient(ddp):
        ddp.zero_grad()
        ddp(torch.full((1,), 2.0 * group.rank())).backward()
        return ddp.module.weight.grad.item()

    assert not hasattr(internals.DdpWithoutReducer(nn.Linear(1, 1), process_group=group), "reducer")
    ddp, forwards = DistributedDataParallel(nn.Linear(1, 1), process_group=group), []
    assert internals.reduces_in_its_own_way(ddp) is None

    def give_back():
        internals.rebuild_reducer(ddp, list(ddp.parameters()))
        return ddp

    internals.ReducerStandIn(ddp, lambda: forwards.append(1), give_back)
    assert (gradient(ddp), forwards) == (2 * group.rank(), [1])
    with ddp.join():
        assert (gradient(ddp), forwards) == (1, [1])
    assert internals.reduces_in_its_own_way(ddp) == "join()"


@on_ranks(2)
def test_a_rank_that_hangs_up_ends_the_wait_for_it(group):
    """`internals.hang_up_all_groups` does this to the script's groups, in the tests of a rank that leaves."""
    store = dist.PrefixStore("light", dist.distributed_c10d._get_process_group_store(group))
    gloo = internals.light_gloo_group(store, group.rank(), 2, timedelta(seconds=60))
    dist.barrier(group)
    if group.rank():
        internals.hang_up(gloo)
    else:
        with pytest.raises(RuntimeError, match="closed|reset"):
            gloo.recv([torch.empty(1)], 1, 0).wait()
