import itertools
import threading
import time
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.checkpoint import checkpoint

import ddpsim
from ddpsim_torch.base.exchange_log import noting
from ddpsim_torch.base.parameters import ddp_parameters, gradients_of
from ddpsim_torch.measure import profiler, stopwatch
from profiled_models import Paced, Pause, Tangled, names, ready_times, sum_step, tangled_step

CPU = torch.device("cpu")


def real_buckets(model, step, **ddp_kwargs):
    ddp = DistributedDataParallel(model, **ddp_kwargs)
    for _ in range(4):
        step(ddp).backward()
    reduced = [name for name, _ in ddp_parameters(model)]
    buckets = ddp._get_ddp_logging_data()["rebuilt_per_bucket_param_indices"].split(",")
    return [[reduced[int(index)] for index in bucket.split()] for bucket in buckets]


def predicted_buckets(workload, cluster, **ddp_kwargs):
    return [list(bucket.params) for bucket in ddpsim.simulate(workload, cluster, **ddp_kwargs).buckets]


def test_times_each_phase_and_gradient(fake_time, tmp_path):
    model = Paced(fake_time)
    optimizer = torch.optim.SGD(model.parameters())
    with register_optimizer_step_post_hook(lambda *_: fake_time.spend(0.5)):
        workload = ddpsim.profile(model, sum_step, optimizer=optimizer)
    assert (workload.forward_s, workload.backward_s, workload.optimizer_s) == pytest.approx((3, 6, 0.5))
    assert ready_times(workload) == {"layers.2.weight": 2, "layers.1.weight": 4, "layers.0.weight": 6}
    assert [(each.index, each.size_bytes) for each in workload.gradients] == [(2, 64), (1, 64), (0, 64)]
    assert (workload.device, workload.origin, workload.torch_version) == ("cpu", "profile", torch.__version__)
    assert not workload.notes
    workload.save(tmp_path / "workload.json")
    assert ddpsim.Workload.load(tmp_path / "workload.json") == workload


def test_takes_medians_and_spread_without_the_warm_up(fake_time):
    extra_s = iter([100, 50, 0, 1, 8])
    workload = ddpsim.profile(Paced(fake_time), lambda m: fake_time.pause(sum_step(m), 0, next(extra_s)), steps=3)
    assert workload.backward_s == pytest.approx(7)
    assert workload.gradients[0].ready_s == pytest.approx(3)
    assert workload.gradients[0].spread_s == pytest.approx(19**0.5)
    assert workload.spread == pytest.approx(19**0.5 / 10)


def test_runs_ten_steps_by_default_each_from_cleared_gradients():
    cleared = []
    ddpsim.profile(nn.Linear(4, 4), lambda module: cleared.append(module.weight.grad is None) or sum_step(module))
    assert cleared == [True] * 10


def test_accumulation_times_the_last_microbatch_apart(fake_time):
    extra_s = itertools.cycle([1, 3, 0])
    workload = ddpsim.profile(
        Paced(fake_time), lambda m: fake_time.pause(sum_step(m), next(extra_s)), steps=2, accumulation_steps=3
    )
    assert (workload.accumulation_steps, workload.microbatch_s, workload.compute_s) == pytest.approx((3, 11, 31))


def test_parameters_and_buffers_are_those_of_real_ddp(one_rank):
    model = Tangled()
    model._ddp_params_and_buffers_to_ignore.append("scale")  # DDP's reducer overlooks this for the root module
    workload, ddp = ddpsim.profile(model, tangled_step, steps=1), DistributedDataParallel(model)
    build = getattr(ddp, "_build_params_for_reducer", None) or ddp._build_parameters_for_reducer  # renamed once
    reduced, _ = build()
    assert [id(each) for _, each in ddp_parameters(model)] == list(map(id, reduced))
    assert {(each.index, each.name) for each in workload.gradients} == {(g.index, g.name) for g in gradients_of(model)}
    assert [each.name for each in workload.gradients if each.unused] == ["spare.weight", "spare.bias"]
    assert names(workload)[-3] == "embed.weight"  # tied, so ready after its last use
    assert workload.buffer_sizes_bytes == (32, 8)
    assert sum(workload.buffer_sizes_bytes) == sum(buffer.nbytes for buffer in ddp.modules_buffers)


class Checkpointed(nn.Sequential):
    reentrant = False

    def forward(self, x):
        x = self[0](x)
        for layer in list(self)[1:]:
            x = checkpoint(layer, x, use_reentrant=self.reentrant)
        return x


def autocast_step(module):
    with torch.autocast("cpu"):
        return sum_step(module)


@pytest.mark.parametrize("kind", [nn.Sequential, Checkpointed])
@pytest.mark.parametrize("step", [sum_step, autocast_step])
def test_ready_order_gives_real_ddps_buckets(one_rank, cluster, kind, step):
    model = kind(nn.Linear(4, 8), nn.LayerNorm(8), nn.Linear(8, 8), nn.Linear(8, 2))
    workload = ddpsim.profile(model, step, steps=1)
    assert predicted_buckets(workload, cluster, bucket_cap_mb=5e-5) == real_buckets(model, step, bucket_cap_mb=5e-5)


def test_notes_a_gradient_that_reentrant_checkpointing_delivers_twice():
    shared = nn.Linear(4, 4, bias=False)
    model = Checkpointed(nn.Linear(4, 4), shared, nn.Linear(4, 4, bias=False), shared)
    assert not ddpsim.profile(model, sum_step, steps=1).notes
    model.reentrant = True
    workload = ddpsim.profile(model, sum_step, steps=1)
    assert "'1.weight' got a gradient more than once" in workload.notes[0]
    assert names(workload)[:2] == ["2.weight", "1.weight"]


def test_a_parameter_used_in_some_steps_needs_the_unused_search():
    model, turn = nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 4)]), itertools.cycle([0, 1])
    workload = ddpsim.profile(model, lambda module: sum_step(module[next(turn)]))
    assert workload.ddp_kwargs == {"find_unused_parameters": True}
    assert not any(gradient.unused for gradient in workload.gradients)
    assert all(gradient.intermittent for gradient in workload.gradients)
    assert "some steps only" in workload.notes[0]


@pytest.mark.parametrize("outside", ["in the loss", "under a reentrant checkpoint"])
def test_keywords_train_when_a_gradient_bypasses_the_output(one_rank, cluster, outside):
    model = Checkpointed(nn.Linear(4, 4), nn.Linear(4, 4))
    model.reentrant = outside != "in the loss"
    model[0].spare, model[0].temperature = nn.Parameter(torch.ones(1)), nn.Parameter(torch.ones(()))

    def step(module):
        return sum_step(module) * (1 if model.reentrant else model[0].temperature)

    plan = ddpsim.plan(ddpsim.profile(model, step, steps=1), cluster)
    assert any(("1.weight" if model.reentrant else "temperature") in note for note in plan.notes)
    ddp = DistributedDataParallel(model, **plan.ddp_kwargs())
    for _ in range(3):
        step(ddp).backward()
    assert model[1].weight.grad.any()
    assert "No keyword" in ddpsim.profile(model, step, steps=1, accumulation_steps=2).notes[0]


def test_clipping_is_timed_apart_from_the_optimizer(fake_time, monkeypatch):
    model, clip = Paced(fake_time), nn.utils.clip_grad_norm_
    monkeypatch.setattr(nn.utils, "clip_grad_norm_", lambda *args: fake_time.spend(0.25) or clip(*args))
    optimizer, norms = torch.optim.SGD(model.parameters()), []
    with register_optimizer_step_pre_hook(lambda *_: norms.append(clip(model.parameters(), 1e9))):
        workload = ddpsim.profile(model, sum_step, steps=1, optimizer=optimizer, max_grad_norm=0.01)
    assert (workload.clip_s, workload.max_grad_norm, workload.compute_s) == pytest.approx((0.25, 0.01, 9.25))
    assert norms == pytest.approx([0.01] * 3, rel=1e-3)


class QueuedDevice:
    """Works off what the host gave it, in order, as a CUDA stream does."""

    device = torch.device("cuda")

    def __init__(self, fake_time):
        self.fake_time, self.free_s = fake_time, 0.0

    def launch(self, host_s, device_s):
        self.fake_time.spend(host_s)
        self.free_s = self.now().at_s + device_s

    def now(self):
        at_s = max(self.free_s, self.fake_time.now_s)
        return SimpleNamespace(at_s=at_s, query=lambda: self.fake_time.now_s >= at_s)

    def elapsed_s(self, start, end):
        return end.at_s - start.at_s

    def synchronize(self):
        self.fake_time.now_s = self.now().at_s


@pytest.mark.parametrize(("host_s", "device_s"), [(1e-3, 1e-4), (1e-4, 1e-3)])
def test_the_devices_own_time_is_told_from_the_hosts(fake_time, monkeypatch, host_s, device_s):
    device = QueuedDevice(fake_time)
    clock = stopwatch.TwoClocks(device, lambda: fake_time.now_s)
    clock.device, clock.hold_device = CPU, lambda: device.launch(0, 4e-3)
    monkeypatch.setattr(profiler, "step_clock", lambda _: clock)
    model, launch = (
        nn.Sequential(*(nn.Linear(4, 4, bias=False) for _ in range(20))),
        partial(device.launch, host_s, device_s),
    )
    for layer in model:
        layer.register_forward_hook(lambda _, __, output: Pause.apply(output, launch, launch))
    workload = ddpsim.profile(model, sum_step, steps=2)
    assert (workload.forward_s, workload.backward_s) == pytest.approx((20 * device_s,) * 2)
    assert (workload.host.forward_s, workload.host.backward_s) == pytest.approx((20 * host_s,) * 2)
    middle = workload.gradients[9]
    assert (middle.ready_s, middle.host_ready_s) == pytest.approx((10 * device_s, 10 * host_s))
    assert (middle.needed_s, middle.host_needed_s) == pytest.approx((10 * device_s, 10 * host_s), rel=0.05)
    assert workload.compute_s == pytest.approx(40e-3, rel=0.02)


def test_a_changing_order_keeps_the_first_and_says_so(fake_time):
    model, orders = Paced(fake_time, 2), iter([(0, 1)] * 3 + [(1, 0)] * 2)

    def step(module):
        return sum(fake_time.pause(sum_step(module.layers[place]), 0, 1) for place in next(orders))

    workload = ddpsim.profile(model, step, steps=3)
    assert list(ready_times(workload).items()) == [("layers.1.weight", 2), ("layers.0.weight", 2)]
    assert "different order" in workload.notes[0]


def test_a_sleeping_backward_is_not_busy_and_a_computing_one_is():
    def spin():
        end = time.thread_time() + 0.03
        while time.thread_time() < end:
            pass

    def busy_share(wait):
        model = nn.Linear(4, 4)
        return ddpsim.profile(model, lambda m: Pause.apply(sum_step(m), lambda: None, wait), steps=3).busy_share

    assert busy_share(lambda: time.sleep(0.06)) < 0.4
    assert busy_share(spin) > 0.6


def test_exchanges_are_noted_once_and_taken_out_of_the_compute(fake_time):
    def exchange(kind):
        with noting(kind, 1000, 4, CPU), noting("send", 1, 2, CPU):
            fake_time.spend(10)

    def on_another_thread():
        thread = threading.Thread(target=exchange, args=("reduce_scatter",))
        thread.start()
        thread.join(10)

    def step(module):
        middle = Pause.apply(module(torch.ones(4)), lambda: exchange("all_gather"), on_another_thread)
        return fake_time.pause(middle.sum(), 1, 0.5)

    workload = ddpsim.profile(Paced(fake_time), step, steps=2)
    assert (workload.forward_s, workload.backward_s) == pytest.approx((4, 6.5))
    assert list(ready_times(workload).values()) == [2.5, 4.5, 6.5]
    assert [(e.kind, e.phase, round(e.at_s, 6), e.size_bytes, e.group_size) for e in workload.exchanges] == [
        ("all_gather", "forward", 3, 1000, 4),
        ("reduce_scatter", "backward", 0.5, 1000, 4),
    ]


def sparse_lookup(module):
    return nn.functional.embedding(torch.tensor([1]), module.weight, sparse=True).sum()


@pytest.mark.parametrize(
    ("model", "step", "options", "message"),
    [
        (nn.Embedding(4, 4, sparse=True), sum_step, {}, "'weight' has a sparse gradient"),
        (nn.Embedding(4, 4), sparse_lookup, {}, "'weight' has a sparse gradient"),
        (nn.Linear(4, 4).requires_grad_(False), sum_step, {}, "nothing to train"),
        (nn.LazyLinear(4), sum_step, {}, "no shape yet"),
        (nn.Linear(4, 4, device="meta"), sum_step, {}, "use ddpsim.estimate"),
        (nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4, device="meta")), sum_step, {}, "one device"),
        (sum_step, nn.Linear(4, 4), {}, "model is a function"),
        (nn.Linear(4, 4), None, {}, "step is a NoneType"),
        (nn.Linear(4, 4), lambda module: module(torch.ones(4)), {}, r"shape \(4,\)"),
        (nn.Linear(4, 4), lambda module: sum_step(module).item(), {}, "returned a float"),
        (nn.Linear(4, 4), lambda module: sum_step(module).detach(), {}, "needs no gradient"),
        (nn.Linear(4, 4), lambda module: sum_step(module).backward(), {}, "ran backward itself"),
        (nn.Linear(4, 4), lambda _: sum_step(nn.Linear(4, 4)), {}, "none of the model's parameters"),
        (nn.Linear(4, 4), lambda: None, {}, r"write it as step\(module\)"),
        (nn.Linear(4, 4), lambda module: module(next(iter(()))), {}, "ran out of data.*itertools.cycle"),
        (nn.Linear(4, 4), sum_step, {"max_grad_norm": 0}, "max_grad_norm is 0"),
        (nn.Linear(4, 4), sum_step, {"max_grad_norm": True}, "max_grad_norm is True"),
        (nn.Linear(4, 4), sum_step, {"steps": 0}, "steps is 0"),
        (nn.Linear(4, 4), sum_step, {"accumulation_steps": 1.5}, "accumulation_steps is 1.5"),
        (nn.Linear(4, 4), sum_step, {"optimizer": "adam"}, "optimizer is a str"),
    ],
)
def test_refusals(model, step, options, message):
    with pytest.raises(ddpsim.InputError, match=message):
        ddpsim.profile(model, step, **options)


def test_an_optimizer_of_another_model_gets_a_note():
    optimizer = torch.optim.SGD(nn.Linear(4, 4).parameters())
    assert "holds none" in ddpsim.profile(nn.Linear(4, 4), sum_step, steps=1, optimizer=optimizer).notes[-1]


def test_a_model_under_ddp_is_refused_and_its_module_can_be_profiled(one_rank):
    ddp = DistributedDataParallel(nn.Linear(4, 4), gradient_as_bucket_view=True)
    sum_step(ddp).backward()
    with pytest.raises(ddpsim.InputError, match=r"ddp\.module"):
        ddpsim.profile(ddp, sum_step)
    assert names(ddpsim.profile(ddp.module, sum_step, steps=1)) == ["bias", "weight"]
    sum_step(ddp).backward()
    assert ddp.module.bias.grad.tolist() == [4] * 4


@pytest.mark.gpu
def test_on_a_gpu_times_are_the_devices_and_not_the_hosts():
    cycles = 10**8  # tens of milliseconds, where launching takes microseconds

    def step(module):
        loss = module(torch.ones(4, device="cuda")).sum()
        return Pause.apply(loss, lambda: None, lambda: torch.cuda._sleep(cycles))

    workload = ddpsim.profile(nn.Linear(4, 4).cuda(), step, steps=2)
    assert workload.gradients[0].ready_s > 0.02
    assert (workload.device, workload.busy_share) == (torch.cuda.get_device_name(), None)
