"""What real training loops do, each as a short loop that stock DDP runs. `test_contract.py` holds strategies to them.

A habit gets a `Loop`, and returns what it saw. The weights and buffers that it ends with are compared too.
"""

import copy
import io
import math
import warnings
from dataclasses import dataclass
from functools import partial
from types import MethodType

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import ddpsim

WIDTH, STEPS = 11, 4
HABITS = {}


def habit(model=None, tolerance=1e-5, **refusals):
    """Each keyword names a strategy that must refuse the habit, with an InputError that matches the value."""

    def add(function):
        HABITS[function.__name__] = function
        function.model, function.tolerance, function.refusals = model or Tower, tolerance, refusals
        return function

    return add


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 29), nn.Linear(29, WIDTH)

    def forward(self, x):
        return x + self.down(self.up(x).sin())


class Tower(nn.Module):
    """Odd sizes, so that shards are uneven. Under FSDP2 each block is a unit, and the rest is the root."""

    def __init__(self):
        super().__init__()
        self.stem, self.blocks = nn.Linear(WIDTH, WIDTH), nn.ModuleList(Block() for _ in range(2))
        self.head = nn.Linear(WIDTH, 3)

    def forward(self, x, features=False):
        x = self.stem(x)
        for block in self.blocks:
            x = self.run(block, x)
        return x if features else self.head(x)

    def run(self, block, x):
        return block(x)


def momentum(parameters):
    return torch.optim.SGD(parameters, lr=0.05, momentum=0.8, weight_decay=0.1)


def adamw(parameters, **keywords):
    return torch.optim.AdamW(parameters, lr=0.01, eps=1e-3, **keywords)


class Loop:
    """One rank's run under a strategy, or with None under stock DDP. Ranks start from different weights."""

    def __init__(self, model, group, strategy, keywords):
        self.group, self.rank, self.strategy, self.keywords = group, group.rank(), strategy, keywords
        torch.manual_seed(self.rank)
        self.model = model()

    def prepare(self, optimizer=momentum, find_unused_parameters=False, **keywords):
        optimizer = optimizer if isinstance(optimizer, torch.optim.Optimizer) else optimizer(self.model.parameters())
        if self.strategy in (None, "ddp") and find_unused_parameters:
            keywords["find_unused_parameters"] = True
        if self.strategy is None:
            self.module = DistributedDataParallel(self.model, process_group=self.group, **keywords)
        else:
            keywords = {"strategy": self.strategy, "process_group": self.group} | self.keywords | keywords
            self.module, same = ddpsim.prepare(self.model, optimizer, **keywords)
            assert same is optimizer
        self.optimizer = optimizer
        return self.module, optimizer

    def batch(self, index):
        return torch.randn(6, WIDTH, generator=torch.Generator().manual_seed(1000 * self.rank + index))

    def loss(self, index, **keywords):
        return self.module(self.batch(index), **keywords).float().sub(1).square().mean()

    def evaluate(self, mode=torch.no_grad):
        self.module.eval()
        with mode():
            loss = float(self.loss(77).detach())
        self.module.train()
        return loss

    def train(self, *more, steps=range(STEPS), before=None, between=None, after=None, loss=None):
        """Returns what the callbacks did."""
        seen = []
        for index in steps:
            seen.append(before and before(index))
            (loss or self.loss)(index).backward()
            seen.append(between and between(index))
            for optimizer in (self.optimizer, *more):
                optimizer.step()
                optimizer.zero_grad()
            seen.append(after and after(index))
        return seen

    def hold_back(self, index, **keywords):
        with self.module.no_sync():
            self.loss(30 + index, **keywords).backward()


def whole(value):
    """Plain copies, however the strategy holds the values."""
    if isinstance(value, dict):
        return {key: whole(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [whole(each) for each in value]
    if isinstance(value, torch.Tensor):
        value = value.detach().clone()
        return value.full_tensor() if isinstance(value, DTensor) else value
    return value if isinstance(value, int | float | str) else None


def nothing(_):
    """For a callback whose result is not to be compared."""


# Optimizers


@habit()
def adamw_with_groups_and_a_scheduler(loop):
    groups = [{"params": [p for p in loop.model.parameters() if p.dim() == dim], "weight_decay": dim} for dim in (1, 2)]
    optimizer = adamw(groups)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.1, 0.01], total_steps=9)
    loop.prepare(optimizer)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*lr_scheduler.*")
        loop.train(after=lambda _: scheduler.step())
    return ddpsim.full_state(loop.module, optimizer)


@habit()
def fused_adamw_with_a_scheduler_made_after(loop):
    _, optimizer = loop.prepare(partial(adamw, fused=True))
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    loop.train(after=lambda _: scheduler.step())


@habit()
def adagrad_whose_state_exists_from_the_start(loop):
    loop.prepare(partial(torch.optim.Adagrad, initial_accumulator_value=0.5))
    loop.train()


@habit()
def a_second_optimizer_from_before(loop):
    vectors = torch.optim.Adagrad([p for p in loop.model.parameters() if p.dim() == 1], initial_accumulator_value=1)
    loop.prepare(momentum([p for p in loop.model.parameters() if p.dim() == 2]))
    return loop.train(vectors, between=lambda _: ddpsim.clip_grad_norm_(loop.module, 0.5))


@habit()
def a_second_optimizer_made_after_from_an_early_list(loop):
    early = list(loop.model.stem.parameters())
    loop.prepare(momentum([*loop.model.blocks.parameters(), *loop.model.head.parameters()]))
    loop.train(adamw(early))


@habit()
def a_group_added_in_the_middle(loop):
    loop.prepare(momentum(loop.model.blocks.parameters()))
    loop.train(steps=range(2), after=lambda _: loop.model.zero_grad())
    loop.optimizer.add_param_group({"params": list(loop.model.head.parameters()), "lr": 0.01})
    loop.train(steps=range(2, 4), after=lambda _: loop.model.zero_grad())


@habit()
def a_parameter_outside_the_model(loop):
    temperature = nn.Parameter(torch.ones(1))
    loop.prepare(momentum([{"params": loop.model.parameters()}, {"params": [temperature]}]))
    loop.train(loss=lambda index: (loop.loss(index) * temperature).sum())
    return temperature


@habit()
def step_hooks(loop):
    optimizer, seen = momentum(loop.model.parameters()), []
    optimizer.register_step_pre_hook(lambda *_: nothing(loop.model.head.bias.grad.mul_(3)))
    loop.prepare(optimizer)
    optimizer.register_step_post_hook(lambda *_: seen.append(whole(loop.model.stem.weight)))
    loop.train()
    return seen


@habit()
def a_step_that_the_loop_has_patched(loop):
    optimizer = momentum(loop.model.parameters())
    stock_step = optimizer.step

    def step(self):
        stock_step()
        with torch.no_grad():
            loop.model.stem.weight.mul_(0.9)

    optimizer.step = MethodType(step, optimizer)
    loop.prepare(optimizer)
    loop.train()


class Normalised(torch.optim.Optimizer):
    """It looks across tensors, counts them, and knows them by identity."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.5})
        self.rates = {p: 1 + index for index, p in enumerate(self.param_groups[0]["params"])}

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        norm = sum(p.grad.square().sum() for p in group["params"]).sqrt()
        for p in group["params"]:
            p.sub_(p.grad / norm, alpha=group["lr"] * self.rates[p] / len(group["params"]))


@habit()
def an_optimizer_that_looks_across_tensors(loop):
    loop.prepare(Normalised)
    loop.train()


@habit()
def updating_by_hand(loop):
    loop.prepare()
    for index in range(STEPS):
        loop.loss(index).backward()
        with torch.no_grad():
            for parameter in loop.model.parameters():
                parameter -= 0.1 * parameter.grad
                parameter.grad = None


@habit()
def resetting_and_editing_optimizer_state(loop):
    def edit(index):
        loop.optimizer.state.pop(loop.model.head.weight, None)
        loop.optimizer.state[loop.model.stem.weight]["exp_avg"].mul_(0.5)

    loop.prepare(adamw)
    loop.train(after=edit)


@habit(fsdp="learning rates differ", sharded="learning rate, differ")
def a_learning_rate_for_each_rank(loop):
    loop.prepare()
    loop.train(before=lambda index: loop.optimizer.param_groups[0].update(lr=0.1 + 0.1 * loop.rank * (index > 2)))


# Gradients


@habit()
def stock_clipping_of_an_early_list(loop):
    early = [p for p in loop.model.parameters() if p.requires_grad]
    loop.prepare(momentum(early))
    return loop.train(between=lambda _: whole(nn.utils.clip_grad_norm_(early, 0.3)))


@habit()
def clipping_by_value_and_by_hand(loop):
    def clip(_):
        nn.utils.clip_grad_value_(loop.module.parameters(), 0.2)
        norm = math.sqrt(sum(float(whole(p.grad.norm())) ** 2 for p in loop.module.parameters()))
        for parameter in loop.module.parameters():
            parameter.grad.div_(max(norm, 1))
        return norm

    loop.prepare()
    return loop.train(between=clip)


@habit(fsdp="only this rank's part")
def reading_each_gradients_norm_as_a_number(loop):
    loop.prepare()
    return loop.train(between=lambda _: [parameter.grad.norm().item() for parameter in loop.model.parameters()])


@habit()
def computing_with_norms_sums_and_means(loop):
    def normalise(_):
        weight, bias = (parameter.grad for parameter in loop.model.blocks[0].up.parameters())
        total = weight.norm()
        total += bias.norm()
        weight.sub_(weight.mean()).div_(total + 1)
        bias.div_(bias.abs().sum() + 1)

    loop.prepare()
    loop.train(between=normalise)


@habit()
def assigning_to_rows_of_weights_and_gradients(loop):
    def write(tensor):
        tensor[:2] = 0
        tensor[-1] = tensor[3] * 2
        tensor[4] *= 0.5

    weight = loop.model.blocks[0].up.weight
    loop.prepare()
    loop.train(between=lambda _: write(loop.model.stem.weight.grad), after=lambda _: write(weight.data))


@habit()
def changing_rows_in_place(loop):
    def write(_):
        loop.model.stem.weight.grad[0].zero_()
        loop.model.stem.bias.grad[torch.tensor([1, 2])].zero_()  # a copy under DDP too
        loop.model.blocks[0].up.bias.data.chunk(4)[1].fill_(1)
        loop.model.head.weight.data.narrow(0, 1, 2).mul_(0.5)

    loop.prepare()
    loop.train(between=write)


@habit(fsdp="which under FSDP2 is a copy")
def changing_a_part_of_a_row_in_place(loop):
    loop.prepare()
    loop.train(between=lambda _: nothing(loop.model.stem.weight.grad[0][:3].zero_()))


@habit()
def masking_and_replacing_gradients_with_whole_tensors(loop):
    mask = torch.rand(29, WIDTH, generator=torch.Generator().manual_seed(0)) < 0.5

    def edit(_):
        loop.model.blocks[0].up.weight.grad.mul_(mask)
        loop.model.blocks[1].up.weight.grad.mul_(mask[0])
        loop.model.stem.bias.grad = torch.linspace(0, 1, WIDTH)
        return ddpsim.clip_grad_norm_(loop.module, 0.5)

    loop.prepare()
    return loop.train(between=edit)


def with_a_scaler(loop, *, fused):
    """One rank overflows in one step. A fused optimizer unscales for itself."""
    _, optimizer = loop.prepare(partial(adamw, fused=fused))
    scaler = torch.amp.GradScaler("cpu", init_scale=64.0)
    for index in range(STEPS):
        overflow = torch.tensor([math.inf if (index, loop.rank) == (1, 0) else 1.0, 1.0, 1.0])
        with loop.model.head.bias.register_hook(overflow.mul):
            scaler.scale(loop.loss(index)).backward()
        if not fused:
            scaler.unscale_(optimizer)
            ddpsim.clip_grad_norm_(loop.module, 0.5)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    return scaler.get_scale()


@habit()
def a_scaler_with_clipping(loop):
    return with_a_scaler(loop, fused=False)


@habit()
def a_scaler_with_a_fused_optimizer(loop):
    return with_a_scaler(loop, fused=True)


@habit(tolerance=2e-3)
def autocast(loop):
    loop.prepare()
    loop.train(loss=torch.autocast("cpu", torch.bfloat16)(loop.loss))


@habit()
def gradient_hooks_from_before_and_after(loop):
    mask = torch.rand(29, WIDTH, generator=torch.Generator().manual_seed(0)) < 0.5
    early = loop.model.blocks[0].up.weight.register_hook(lambda gradient: gradient * mask)
    loop.prepare()
    loop.model.head.weight.register_hook(lambda gradient: gradient.clamp(-0.05, 0.05))
    loop.train(after=lambda index: index == 1 and early.remove())


@habit()
def hooks_after_accumulation_see_the_ranks_own_gradient(loop):
    names, seen = {p: name for name, p in loop.model.named_parameters()}, {}

    def hook(parameter):
        seen[names[parameter]] = parameter.grad.clone()
        parameter.grad.clamp_(-0.05, 0.05)

    loop.model.stem.bias.register_post_accumulate_grad_hook(hook)
    loop.prepare()
    loop.model.blocks[1].down.weight.register_post_accumulate_grad_hook(hook)
    loop.train()
    return seen


@habit()
def parameters_as_keys_and_with_attributes(loop):
    shrunk = {loop.model.stem.weight, loop.model.blocks[0].up.bias}
    loop.model.head.weight.factor = 0.7

    def shrink(_):
        for parameter in loop.model.parameters():
            parameter.data.mul_(0.9 if parameter in shrunk else getattr(parameter, "factor", 1))

    loop.prepare()
    loop.train(after=shrink)


@habit(fsdp=r"assigns to the \.data")
def assigning_a_gradients_data(loop):
    loop.prepare()
    loop.train(between=lambda _: setattr(loop.model.stem.bias.grad, "data", loop.model.stem.bias.grad * 2))


@habit()
def replacing_and_dropping_gradients(loop):
    def edit(_):
        loop.model.stem.weight.grad = loop.model.stem.weight.grad.sign() * 0.1
        loop.model.head.bias.grad = None

    loop.prepare()
    loop.train(between=edit)


@habit()
def a_gradient_penalty(loop):
    def loss(index):
        batch = loop.batch(index).requires_grad_()
        output = loop.module(batch).square().mean()
        return output + torch.autograd.grad(output, batch, retain_graph=True)[0].norm() * output

    loop.prepare()
    loop.train(loss=loss)


@habit(fsdp="create_graph")
def a_gradient_penalty_that_is_differentiated(loop):
    def loss(index):
        batch = loop.batch(index).requires_grad_()
        output = loop.module(batch).square().mean()
        return output + torch.autograd.grad(output, batch, create_graph=True)[0].square().sum()

    loop.prepare()
    loop.train(loss=loss)


@habit(fsdp="autograd.grad")
def weighting_a_loss_by_a_layers_gradient(loop):
    def loss(index):
        value, weight = loop.loss(index), loop.model.blocks[1].down.weight
        (gradient,) = torch.autograd.grad(value, weight, retain_graph=True, allow_unused=True)
        return value if gradient is None else value / (1 + gradient.norm())

    loop.prepare()
    loop.train(loss=loss)


@habit()
def naming_the_inputs_of_backward(loop):
    early = list(loop.model.parameters())
    _, optimizer = loop.prepare()
    for index in range(STEPS):
        loop.loss(index).backward(inputs=early if index % 2 else list(loop.model.parameters()))
        optimizer.step()
        optimizer.zero_grad()


@habit()
def penalties_on_the_weights_in_the_loss(loop):
    anchors = [torch.full(parameter.shape, 0.1) for parameter in loop.model.parameters()]

    def loss(index):
        value, norms = loop.loss(index), 0
        for parameter in loop.model.parameters():
            norms += parameter.abs().sum()
        pairs = zip(loop.model.parameters(), anchors, strict=True)
        value += 0.1 * sum((parameter - anchor).square().sum() for parameter, anchor in pairs) + 0.01 * norms
        value = value * (1 + 0.1 * loop.model.blocks[0].up.bias.sum())
        seen.append(value.item())
        return value

    seen = []
    loop.prepare()
    loop.train(loss=loss)
    return seen


@habit()
def a_penalty_from_before_forward_while_accumulating(loop):
    def loss(index):
        return 0.1 * sum(parameter.square().sum() for parameter in loop.model.parameters()) + loop.loss(index)

    def hold_back(index):
        with loop.module.no_sync():
            loss(30 + index).backward()

    loop.prepare()
    loop.train(before=hold_back, loss=loss)


@habit(fsdp="differs between the ranks")
def an_anchor_for_each_rank(loop):
    anchor = loop.model.blocks[0].up.weight.detach().clone()
    loop.prepare()
    loop.train(loss=lambda index: (loop.model.blocks[0].up.weight - anchor).square().sum() + loop.loss(index))


@habit()
def a_generator_and_a_discriminator(loop):
    critic = Loop(Tower, loop.group, loop.strategy, loop.keywords)
    loop.prepare()
    critic.prepare()
    for index in range(2):
        fake = loop.module(loop.batch(index)).repeat(1, 4)[:, :WIDTH]
        (critic.loss(index) + critic.module(fake.detach()).square().mean()).backward()
        critic.optimizer.step()
        critic.module(fake).sub(1).square().mean().backward()
        loop.optimizer.step()
        for each in (loop, critic):
            each.optimizer.zero_grad()
    return critic.model.state_dict()


# Accumulation


@habit()
def accumulating_with_and_without_no_sync(loop):
    def earlier(index):
        loop.hold_back(index)
        loop.loss(40 + index).backward()
        loop.hold_back(index + 20)

    loop.prepare()
    loop.train(before=earlier)


@habit()
def accumulating_by_the_flag_into_zeros(loop):
    module, optimizer = loop.prepare()
    for index in range(6):
        module.require_backward_grad_sync = index % 2 == 1
        loop.loss(index).backward()
        if index % 2:
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)


@habit()
def dropping_a_held_back_batch(loop):
    def drop(index):
        loop.hold_back(index)
        (loop.module if index % 2 else loop.optimizer).zero_grad(set_to_none=index < 2)

    loop.prepare()
    loop.train(before=drop)


@habit()
def zeroing_between_forward_and_backward(loop):
    module, optimizer = loop.prepare()
    for index in range(STEPS):
        loss = loop.loss(index)
        module.zero_grad(set_to_none=index % 2 == 0)
        loss.backward()
        optimizer.step()


@habit()
def two_forwards_and_one_backward(loop):
    loop.prepare()
    loop.train(loss=lambda index: loop.loss(index) + 0.5 * loop.loss(index + 9))


@habit()
def going_on_after_a_backward_that_raised(loop):
    def fail(index):
        if index == 2:
            with loop.module.no_sync():
                loss = loop.module((batch := loop.batch(9).requires_grad_()) * 1).sum()
            batch.register_hook(lambda _: 1 / 0)
            try:
                loss.backward()
            except ZeroDivisionError:
                loop.optimizer.zero_grad()

    loop.prepare()
    loop.train(before=fail)


# Unused, frozen, ignored and odd parameters


class Routed(Tower):
    """An expert for each rank, and one that nobody uses."""

    def __init__(self):
        super().__init__()
        self.left, self.right, self.spare = (nn.Linear(WIDTH, WIDTH) for _ in range(3))

    def forward(self, x, expert=0):
        return super().forward(getattr(self, ("left", "right")[expert % 2])(x))


@habit(Routed)
def ranks_that_use_different_experts(loop):
    loop.prepare(find_unused_parameters=True)
    return loop.train(
        loss=lambda index: loop.loss(index, expert=loop.rank * (index % 2)),
        between=lambda _: [name for name, p in loop.model.named_parameters() if p.grad is None],
    )


@habit(Routed)
def an_expert_that_only_an_earlier_microbatch_uses(loop):
    loop.prepare(find_unused_parameters=True)
    loop.train(before=lambda index: loop.hold_back(index, expert=loop.rank))


@habit(Routed)
def a_closure_beside_unused_layers(loop):
    _, optimizer = loop.prepare(find_unused_parameters=True)

    def closure(index):
        optimizer.zero_grad()
        (loss := loop.loss(index)).backward()
        return loss

    return [optimizer.step(partial(closure, index)) for index in range(STEPS)]


class DroppingLayers(Tower):
    dropped = None

    def run(self, block, x):
        return x if self.dropped is not None and block is self.blocks[self.dropped] else block(x)


def dropping_layers(loop, dropped):
    loop.prepare(find_unused_parameters=True)
    loop.train(before=lambda index: setattr(loop.model, "dropped", dropped(index)))


@habit(DroppingLayers)
def all_ranks_drop_the_same_layer(loop):
    dropping_layers(loop, lambda index: index % 2)


@habit(DroppingLayers, fsdp="different parts of the model")
def one_rank_drops_a_layer_from_the_start(loop):
    dropping_layers(loop, lambda index: 0 if loop.rank else None)


@habit(DroppingLayers, fsdp="different parts of the model")
def ranks_drop_different_layers_later_on(loop):
    dropping_layers(loop, lambda index: loop.rank % 2 if index == STEPS - 1 else None)


@habit()
def freezing_first_and_thawing_later(loop):
    loop.prepare(find_unused_parameters=True)
    loop.train(before=lambda index: nothing(loop.model.blocks[0].requires_grad_(index > 1)))


@habit(Routed)
def parameters_that_ddp_is_told_to_ignore(loop):
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(loop.model, ["left.weight", "left.bias"])
    loop.model.right.requires_grad_(False)
    loop.model.spare.requires_grad_(False)
    loop.prepare()
    loop.train()


class Odd(Tower):
    """An empty parameter, tied and frozen ones, a weight kept in a list, and fewer rows than ranks."""

    def __init__(self):
        super().__init__()
        self.nothing, self.row = nn.Parameter(torch.zeros(0, WIDTH)), nn.Parameter(torch.randn(1, WIDTH))
        self.blocks[1].up.bias = self.blocks[0].up.bias.requires_grad_(False)
        self.echo = nn.Linear(WIDTH, WIDTH)
        self.echo.weight = self.stem.weight
        self.kept = [self.row]

    def forward(self, x):
        return super().forward(self.echo(x) * self.kept[0]) + self.nothing.sum()


@habit(Odd)
def odd_parameters(loop):
    loop.prepare()
    loop.train()


class Checkpointed(Tower):
    def run(self, block, x):
        return checkpoint(block, x, use_reentrant=block is self.blocks[1])


@habit(Checkpointed)
def both_kinds_of_activation_checkpointing(loop):
    loop.prepare()
    loop.train()


class Viewing(Block):
    def forward(self, x):
        return self.down(self.up(x).sin()).view(-1, WIDTH)


@dataclass
class Output:
    logits: torch.Tensor


class InPlace(Tower):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Viewing() for _ in range(2))

    def run(self, block, x):
        return block(x).add_(x)

    def forward(self, x):
        return Output(super().forward(x))


@habit(InPlace)
def adding_in_place_to_a_layers_view_and_returning_a_dataclass(loop):
    loop.prepare()
    loop.train(loss=lambda index: loop.module(loop.batch(index)).logits.square().mean())


@habit()
def compiling_each_layer(loop):
    torch.compiler.reset()
    loop.model.blocks[0].compile(backend="eager")
    loop.model.blocks[1] = torch.compile(loop.model.blocks[1], backend="eager")
    loop.prepare()
    return loop.train(after=lambda _: loop.evaluate())


# Evaluation, and weights that the loop reads or writes


@habit()
def evaluating_first_and_in_every_mode(loop):
    modes = [torch.inference_mode, torch.no_grad, torch.inference_mode, torch.no_grad]
    loop.prepare()
    return loop.train(before=lambda index: loop.evaluate(modes[index]), between=lambda _: loop.evaluate())


@habit()
def writing_weights_after_an_evaluation(loop):
    def write(index):
        loop.evaluate(torch.enable_grad if index == 2 else torch.no_grad)
        with torch.no_grad():
            loop.model.head.weight.mul_(0.5)
            loop.model.stem.weight.data.clamp_(-0.2, 0.2)
            loop.model.blocks[0].up.bias.add_(0.1)
        nn.init.constant_(loop.model.head.bias, index / 10)
        loop.model.stem.bias.data.copy_(torch.linspace(0, 1, WIDTH))
        return loop.evaluate()

    loop.prepare(find_unused_parameters=True)
    return loop.train(after=write)


@habit()
def freezing_after_an_evaluation(loop):
    def freeze(index):
        loop.evaluate()
        for parameter in loop.model.stem.parameters():
            parameter.requires_grad = index != 1

    loop.prepare(find_unused_parameters=True)
    loop.train(after=freeze)


@habit()
def swapping_an_average_in_for_evaluation(loop):
    loop.prepare()
    parameters = list(loop.model.parameters())
    means = [parameter.detach().clone() for parameter in parameters]

    @torch.no_grad()
    def evaluate(_):
        torch._foreach_lerp_(means, parameters, 0.5)
        kept = [parameter.clone() for parameter in parameters]
        for parameter, mean in zip(parameters, means, strict=True):
            parameter.copy_(mean)
        loss = loop.evaluate()
        for parameter, values in zip(parameters, kept, strict=True):
            parameter.data.copy_(values)
        return loss

    return loop.train(after=evaluate)


@habit()
def a_loss_that_uses_the_head_outside_forward(loop):
    def loss(index):
        features, head = loop.module(loop.batch(index), features=True), loop.model.head
        return (features @ head.weight.T + head.bias).square().mean() + 0.1 * head(features).abs().mean()

    loop.prepare()
    loop.train(loss=loss)


@habit()
def logging_weights_through_an_early_list(loop):
    early = dict(loop.model.named_parameters())
    loop.prepare()
    return loop.train(after=lambda _: [whole(early), [tuple(parameter.shape) for parameter in early.values()]])


@habit()
def keeping_an_early_state_dict_to_save_later(loop):
    early = loop.model.state_dict()
    loop.prepare()
    return loop.train(after=lambda _: whole(early))


@habit(fsdp="clone the parameters after prepare")
def an_average_from_before(loop):
    early = list(loop.model.parameters())
    means = [torch.zeros_like(parameter) for parameter in early]
    loop.prepare()
    loop.train(after=lambda _: nothing([mean.mul_(0.9).add_(p.data) for mean, p in zip(means, early, strict=True)]))
    return means


@habit(fsdp="clone the parameters after prepare")
def an_average_from_before_whose_data_is_assigned(loop):
    mean = torch.zeros(3)
    loop.prepare()
    loop.train(after=lambda _: setattr(mean, "data", 0.9 * mean + 0.1 * loop.model.head.bias.data))
    return mean


@habit()
def an_average_from_before_that_is_rebound_and_copied_back(loop):
    means = [torch.zeros_like(parameter) for parameter in loop.model.parameters()]

    @torch.no_grad()
    def average(_):
        means[:] = [0.5 * mean + 0.5 * p for mean, p in zip(means, loop.model.parameters(), strict=True)]
        loop.model.blocks[0].up.bias.copy_(torch.linspace(0, 1, 29))
        torch._foreach_lerp_([loop.model.head.bias], [torch.ones(3)], 0.5)

    loop.prepare()
    loop.train(after=average)
    return means


@habit()
def an_average_that_starts_after_an_evaluation(loop):
    @torch.no_grad()
    def average(index):
        if index % 2:
            loop.evaluate()
        torch._foreach_lerp_(means, list(loop.model.parameters()), 0.5)

    loop.prepare()
    loop.evaluate()
    means = [parameter.detach().clone() for parameter in loop.model.parameters()]
    loop.train(after=average)
    return means


@habit()
def initialising_again_and_adding_noise(loop):
    own = torch.Generator().manual_seed(3)

    @torch.no_grad()
    def draw(index):
        loop.model.blocks[0].up.reset_parameters()
        nn.init.trunc_normal_(loop.model.blocks[1].up.weight, std=0.1, a=-0.1, b=0.1)
        nn.init.orthogonal_(loop.model.head.weight, generator=own)
        loop.model.stem.weight.add_(torch.randn_like(loop.model.stem.weight), alpha=0.1)
        loop.model.stem.bias.data.normal_(generator=own)
        return torch.rand(1)

    loop.prepare()
    torch.manual_seed(5)
    return loop.train(steps=range(2), before=draw, after=lambda _: loop.evaluate())


@habit()
def calling_a_layer_before_the_model(loop):
    loop.prepare()
    with torch.no_grad():
        seen = loop.model.blocks[1](loop.batch(0))
    loop.train()
    return seen


@habit(fsdp="outside the forward of its unit")
def calling_a_method_other_than_forward(loop):
    loop.prepare()
    return loop.train(after=lambda index: loop.model.stem(loop.batch(index)))


@habit()
def making_an_input_from_a_weight(loop):
    loop.prepare()
    loop.train(
        loss=lambda index: loop.module(loop.model.stem.bias.new_ones(6, WIDTH) * loop.batch(index)).square().mean()
    )


class Clamping(Tower):
    limit = 9.0

    def forward(self, x):
        self.head.weight.data.clamp_(-self.limit, self.limit)
        return super().forward(x)


@habit(Clamping, fsdp="forward changes a weight")
def a_forward_that_changes_a_weight_later_on(loop):
    loop.prepare()
    loop.train(after=lambda index: setattr(loop.model, "limit", 0.1 if index == 2 else 9.0))


@habit(fsdp="cannot be copied")
def copying_the_model_in_the_middle(loop):
    loop.prepare()
    return loop.train(after=lambda _: copy.deepcopy(loop.model).state_dict())


@habit(fsdp=r"assigns to the \.data")
def assigning_a_weights_data(loop):
    loop.prepare()
    loop.train(after=lambda _: setattr(loop.model.blocks[0].up.weight, "data", loop.model.blocks[0].up.weight * 0.5))


# Buffers


class Tracking(Tower):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(WIDTH)
        self.register_buffer("shift", torch.randn(WIDTH))

    def forward(self, x):
        if self.training:
            self.shift = self.shift * 0.5 + x.mean(0)
        return super().forward(self.norm(x) + self.shift)


@habit(Tracking)
def buffers_that_forward_updates(loop):
    loop.prepare()
    return loop.train(after=lambda index: index % 2 and [loop.evaluate(), loop.evaluate()])


@habit(Tracking)
def buffers_that_the_loop_updates_while_accumulating(loop):
    def shift(index):
        loop.model.shift.add_(loop.batch(index)[0])

    loop.prepare()
    loop.train(before=loop.hold_back, between=shift, after=shift)


@habit(Tracking)
def buffers_that_are_not_broadcast(loop):
    loop.prepare(broadcast_buffers=False)
    return loop.train(after=lambda _: loop.evaluate())


def in_microbatches(loop, **keywords):
    """Two on each rank. Stock DDP takes the mean over ranks of their sums."""
    module, optimizer = loop.prepare(**keywords, **({"deterministic": True} if loop.strategy else {}))
    total = 2 * loop.group.size()
    for step in range(STEPS):
        if loop.strategy:
            for index in ddpsim.microbatches(module, total):
                loop.loss(10 * step + index).backward()
        else:
            optimizer.zero_grad()
            with module.no_sync():
                (loop.loss(10 * step + 2 * loop.rank) / 2).backward()
            (loop.loss(10 * step + 2 * loop.rank + 1) / 2).backward()
        loop.model.shift.add_(loop.batch(step)[0])
        optimizer.step()


@habit(Tracking, fsdp="microbatches cannot run")
def buffers_inside_microbatches(loop):
    in_microbatches(loop)


@habit(Tracking, fsdp="microbatches cannot run")
def own_buffers_inside_microbatches(loop):
    in_microbatches(loop, broadcast_buffers=False)


# Checkpoints


def saved(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


@habit(Tracking)
def rolling_back_to_a_whole_state(loop):
    module, optimizer = loop.prepare(adamw)
    loop.train(steps=range(2))
    state = saved(ddpsim.full_state(module, optimizer))
    loop.train(steps=[5], after=lambda _: loop.evaluate())
    loop.model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    loop.train(steps=range(2, 4))
    return ddpsim.full_state(module, optimizer)


@habit()
def resuming_before_the_first_step(loop):
    torch.manual_seed(9)
    plain = Tower()
    stock = adamw(plain.parameters(), fused=True)
    plain(torch.ones(WIDTH)).sum().backward()
    stock.step()
    _, optimizer = loop.prepare(partial(adamw, fused=True))
    loop.model.blocks.load_state_dict(plain.blocks.state_dict())
    loop.model.load_state_dict({"head.bias": plain.head.bias}, strict=False)
    optimizer.load_state_dict(saved(stock.state_dict()))
    loop.train()


@habit()
def keeping_the_best_state_in_memory(loop):
    _, optimizer = loop.prepare(adamw)
    loop.train(steps=range(2))
    best = copy.deepcopy((loop.model.state_dict(), optimizer.state_dict()))
    loop.train(steps=[7])
    loop.model.load_state_dict(best[0])
    optimizer.load_state_dict(best[1])
    loop.train(steps=[2])


@habit(fsdp="ddpsim.full_state")
def saving_with_torch_save(loop):
    loop.prepare(adamw)
    loop.train()
    return saved(loop.model.state_dict())


@habit(fsdp="ddpsim.full_state")
def saving_copies_of_the_weights(loop):
    loop.prepare()
    loop.train(steps=[0])
    return saved({name: value.cpu().clone() for name, value in loop.model.state_dict().items()})


@habit(fsdp="ddpsim.full_state")
def saving_the_optimizer_with_torch_save(loop):
    loop.prepare(adamw)
    loop.train()
    return saved(loop.optimizer.state_dict())


@habit(Tracking)
def the_whole_state_on_the_first_rank_only(loop):
    loop.prepare(adamw)
    loop.train()
    state = ddpsim.full_state(loop.module, loop.optimizer, rank0_only=True)
    assert (state is None) == (loop.rank != 0)
    dist.barrier(loop.group)
    return state
