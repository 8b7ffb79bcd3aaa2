"""One check for each private torch name, so that a new torch release fails here first and says what moved."""

import ast
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ddpsim_torch.base import torch_internals as internals
from ddpsim_torch.base.sharding_internals import swap_contents


def two_layers():
    return nn.Sequential(nn.Linear(2, 3, bias=False), nn.Linear(3, 4, bias=False))


def test_every_name_is_checked_here():
    body = ast.parse(Path(internals.__file__).read_text()).body
    functions = [node.name for node in body if isinstance(node, ast.FunctionDef)]
    constants = [node.target.id for node in body if isinstance(node, ast.AnnAssign)]
    checks = Path(__file__).read_text()
    assert [name for name in (*internals.__all__, *functions, *constants) if f"internals.{name}" not in checks] == []


def test_the_classes_are_those_that_torch_hands_out():
    assert internals.GradBucket is dist.GradBucket
    assert (internals.Store, internals.PrefixStore, internals.FileStore) == (
        dist.Store,
        dist.PrefixStore,
        dist.FileStore,
    )


def test_tree_leaves_flattens_containers():
    assert internals.tree_map_only(int, str, {"a": [1, 2.0]}) == {"a": ["1", 2.0]}
    assert internals.tree_leaves({"a": [1, (2,)], "b": 3}) == [1, 2, 3]


def test_cudas_attention_kernels_run_on_meta_tensors():
    query = torch.empty(1, 2, 16, 8, dtype=torch.bfloat16, device="meta", requires_grad=True)
    flash = internals.flash_attention(query, query, query, 0.0, True)[0]
    efficient = internals.efficient_attention(query, query, query, None, True, 0.0, True)[0]
    assert torch.autograd.grad((flash + efficient).sum(), query)[0].shape == query.shape


def test_a_dispatch_mode_sees_a_scalar_being_read():
    seen = []

    class Listener(internals.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **kwargs or {})

    value = torch.ones(())
    with Listener():
        value.item()
    assert seen == [internals.READ_SCALAR]


def test_a_subclass_can_return_plain_tensors():
    class Plain(torch.Tensor):
        __torch_function__ = internals.PLAIN_TORCH_FUNCTION

    assert type(torch.ones(2).as_subclass(Plain) + 1) is torch.Tensor


def test_versions_views_and_lazy_zeros():
    tensor = torch.ones(4)
    before = internals.version_of(tensor)
    assert internals.version_of(tensor.add_(1)) > before
    assert (internals.is_view(tensor[1:]), internals.is_view(tensor)) == (True, False)
    assert internals.is_lazy_zero(torch._efficientzerotensor(2))
    assert not internals.is_lazy_zero(torch.zeros(2))


def test_a_callback_runs_when_backward_has_ended():
    weight, seen = torch.ones(1, requires_grad=True), []

    def on_gradient(_):
        seen.append(internals.in_backward())
        internals.after_backward(lambda: seen.append(weight.grad.item()))

    loss = 3 * weight
    loss.register_hook(on_gradient)
    loss.backward()
    assert seen == [True, 3.0]
    assert not internals.in_backward()


@pytest.mark.filterwarnings("ignore:Warning only once")
def test_temporary_kernels_end_with_their_block():
    with internals.temporary_kernels("aten") as library:
        library.impl("erfinv", lambda tensor: tensor + 7, "CPU")
        assert torch.zeros(1).erfinv().item() == 7
    assert torch.zeros(1).erfinv().item() == 0


@pytest.mark.gpu
def test_cuda_sleep_holds_the_stream_and_not_the_host():
    torch.cuda.synchronize()
    internals.cuda_sleep(2_000_000_000)
    assert not torch.cuda.current_stream().query()
    torch.cuda.synchronize()


def test_a_swapped_tensor_keeps_its_object_and_leaves_its_hooks():
    tensor, other, seen = torch.ones(1, requires_grad=True), torch.zeros(1, requires_grad=True), []
    tensor.register_hook(lambda _: seen.append("gradient"))
    tensor.register_post_accumulate_grad_hook(lambda _: seen.append("accumulated"))
    hooks = internals.hooks_of(tensor)
    swap_contents(tensor, other)
    tensor.backward()
    assert (tensor.item(), seen) == (0, [])
    internals.set_hooks(tensor, hooks)
    tensor.backward()
    assert seen == ["gradient", "accumulated"]


def test_an_optimizers_hooks_can_be_set_aside():
    optimizer, calls = torch.optim.SGD([torch.ones(1)]), []
    optimizer.register_step_pre_hook(lambda *_: calls.append("before"))
    optimizer.register_step_post_hook(lambda *_: calls.append("after"))
    with internals.without_step_hooks(optimizer):
        optimizer.step()
    optimizer.step()
    assert calls == ["before", "after"]


def test_an_operator_can_be_wrapped_for_every_device():
    with internals.temporary_kernels("aten") as library:
        internals.before_the_backend(library, torch.ops.aten.erfc.default, lambda call, args: call() + args[0] + 7)
        assert torch.zeros(1).erfc().item() == 8
    assert torch.zeros(1).erfc().item() == 1


def test_operators_say_whether_they_alias():
    operators = (torch.ops.aten.add.Tensor, torch.ops.aten.add_.Tensor, torch.ops.aten.t.default)
    assert list(map(internals.changes_or_views_an_input, operators)) == [False, True, True]


def test_a_watching_mode_lets_a_function_compile():
    class Watcher(internals.WatchingMode):
        @torch.compiler.disable
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            return func(*args, **kwargs or {})

    graphs = []
    compiled = torch.compile(lambda x: x.sin(), backend=lambda graph, _: graphs.append(graph) or graph)
    with Watcher():
        compiled(torch.ones(1))
    compiled(torch.ones(1))
    assert len(graphs) == 1


def test_clipping_reports_its_norm():
    clip, seen, model = nn.utils.clip_grad_norm_, [], two_layers()
    model(torch.ones(2)).sum().backward()
    with internals.after_clipping(seen.append):
        clip(model.parameters(), 0.5)
    assert seen == [0.5]


def test_a_fused_optimizer_accepts_meta_tensors():
    weight = nn.Parameter(torch.empty(4, device="meta"))
    weight.grad, optimizer = torch.empty_like(weight), torch.optim.AdamW([weight], fused=True)
    with internals.optimizing_as_on_cuda():
        optimizer.step()
    assert optimizer.state[weight]["exp_avg"].is_meta


def test_functional_collectives_name_their_group(one_rank):
    name = dist.group.WORLD.group_name
    assert internals.FUNCTIONAL_COLLECTIVES.all_reduce(torch.empty(3, device="meta"), "sum", name).shape == (3,)
    assert internals.group_named(name) is dist.group.WORLD


def test_a_parameter_can_be_rebound():
    layer, weight = nn.Linear(1, 1), nn.Parameter(torch.ones(1, 1))
    internals.own_parameters(layer)["weight"] = weight
    assert layer.weight is weight


def test_a_buffer_can_be_rebound():
    norm, mean = nn.BatchNorm1d(2), torch.ones(2)
    internals.own_buffers(norm)["running_mean"] = mean
    assert norm.running_mean is mean


def test_each_way_to_compile_is_seen():
    plain, in_place, by_forward = two_layers(), two_layers(), two_layers()
    wrapper = torch.compile(plain, backend="eager")
    in_place.compile(backend="eager")
    by_forward.forward = torch.compile(by_forward.forward, backend="eager")
    assert [internals.is_compiled(each) for each in (plain, wrapper, in_place, by_forward)] == [False, True, True, True]
    assert internals.uncompiled(wrapper) is internals.uncompiled(plain) is plain
    assert not internals.is_compiled_function(torch.compiler.disable(two_layers))


def test_dynamo_is_loaded_on_demand():
    internals.load_dynamo()
    assert internals.dynamo_is_loaded()


def test_ignored_names_are_read_back():
    model = two_layers()
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ["0.weight"])
    assert internals.names_ignored_by_ddp(model) == {"0.weight"}


def test_ddp_reports_its_buckets_and_its_forward(one_rank):
    ddp, seen = DistributedDataParallel(two_layers(), bucket_cap_mb=1e-6), []
    ddp.module.register_forward_pre_hook(lambda *_: seen.append(internals.running_ddp()))
    assert internals.first_bucket_sizes(ddp) == [72]
    assert internals.rebuilt_bucket_indices(ddp) is None
    for _ in range(3):
        ddp(torch.ones(2)).sum().backward()
    assert internals.rebuilt_bucket_indices(ddp) == [[1], [0]]
    assert seen == [ddp] * 3
    assert internals.running_ddp() is None


def test_ddp_reports_the_modes_that_pass_its_buckets_by(one_rank):
    model = two_layers()
    delayed = DistributedDataParallel(
        model,
        delay_all_reduce_named_params=list(model.named_parameters())[:1],
        param_to_hook_all_reduce=model[1].weight,
    )
    assert internals.delays_all_reduce(delayed)
    assert not internals.uses_python_reducer(delayed)


def test_a_wrapper_without_its_hooks_starts_no_collective(one_rank):
    ddp = DistributedDataParallel(two_layers())

    def started_in_backward():
        loss = ddp(torch.ones(2)).sum()
        before = internals.collectives_started()
        loss.backward()
        return internals.collectives_started() - before

    assert started_in_backward() == 1
    internals.remove_ddp_hooks(ddp)
    assert started_in_backward() == 0


def test_a_state_dict_names_its_modules_through_the_compile_wrapper():
    state = nn.Sequential(torch.compile(nn.BatchNorm1d(2), backend="eager")).state_dict()
    versions = {internals.without_compile_prefix(name): note for name, note in internals.module_versions(state).items()}
    assert versions["0"] == {"version": 2}


def test_a_parameter_can_have_a_dotted_name():
    module = nn.Module()
    internals.own_parameters(module)["a.b"] = nn.Parameter(torch.ones(1))
    assert [name for name, _ in module.named_parameters()] == ["a.b"]


def test_the_folder_that_an_import_makes_is_removed():
    from torch.distributed.nn.jit import instantiator

    internals.remove_import_time_folder()
    folder = getattr(instantiator, "INSTANTIATED_TEMPLATE_DIR_PATH", None)
    assert folder is None or not Path(folder).exists()


def test_a_bare_group_gathers(one_rank):
    assert hasattr(dist.ProcessGroup, internals.REDUCE_SCATTER_METHOD)
    cpu, world = torch.device("cpu"), dist.group.WORLD
    assert internals.timeout_of(world, cpu) == timedelta(minutes=30)
    store = dist.PrefixStore("bare", internals.store_of(world))
    group = internals.bare_process_group(store, "bare", 0, [0], cpu, timedelta(seconds=5))
    gathered = torch.zeros(2)
    getattr(group, internals.ALL_GATHER_METHOD)(gathered, torch.ones(2)).wait()
    assert gathered.tolist() == [1, 1]
