"""What profile, record and estimate all say of a step besides the gradients: first uses, modules and memory."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import ddpsim
from profiled_models import Paced, Tangled, sum_step
from trained_models import COMPILATIONS

ROWS, WIDTH, LAYERS = 64, 32, 6
ACTIVATION_BYTES, WEIGHT_BYTES = 4 * ROWS * WIDTH, 4 * WIDTH * WIDTH


def recorded(model, step, optimizer=None):
    with ddpsim.record(model) as recording:
        for _ in range(3):
            model.zero_grad()
            step(model).backward()
            if optimizer:
                optimizer.step()
    return recording.workload


def profiled(model, step, optimizer=None):
    return ddpsim.profile(model, step, steps=1, optimizer=optimizer)


def measured(how, build, step, optimizer=None):
    with torch.device("meta" if how is ddpsim.estimate else "cpu"):
        model = build()
    return how(model, step, optimizer=optimizer and optimizer(model.parameters()))


every_way = pytest.mark.parametrize("how", [profiled, recorded, ddpsim.estimate])


class Tower(nn.Module):
    """Each block saves its input, and tanh its output, which is the next block's input."""

    def __init__(self, checkpointed=False):
        super().__init__()
        self.checkpointed = checkpointed
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(WIDTH, WIDTH, bias=False), nn.Tanh()) for _ in range(LAYERS)
        )

    def forward(self, x):
        if self.checkpointed:
            return checkpoint(nn.Sequential(*self.blocks), x, use_reentrant=False).sum()
        for block in self.blocks:
            x = block(x)
        return x.sum()


def tower_step(module):
    return module(torch.ones(ROWS, WIDTH))


def peak_bytes(levels):
    return max(size_bytes for _, size_bytes in levels)


@pytest.mark.parametrize("how", [profiled, recorded])
def test_first_uses_and_modules_are_on_the_timed_steps_clock(fake_time, how):
    workload = how(Paced(fake_time), sum_step)
    assert [each.needed_s for each in workload.gradients] == pytest.approx([2, 1, 0], abs=0.3)
    assert [(each.name, each.kind) for each in workload.modules] == [
        ("layers", "ModuleList"),
        *((f"layers.{place}", "Linear") for place in range(3)),
    ]
    assert workload.modules[0].forward_s is None
    assert [each.forward_s[0] for each in workload.modules[1:]] == pytest.approx([0, 1, 2])
    assert [each.backward_s[1] for each in workload.modules[1:]] == pytest.approx([6, 4, 2])


@every_way
def test_a_weight_read_outside_its_module_is_needed_then(how):
    class Borrowing(Tower):
        def forward(self, x):
            return super().forward(x @ self.blocks[4][0].weight.detach())

    workload = measured(how, Borrowing, tower_step)
    order = sorted(workload.gradients, key=lambda each: each.needed_s)
    assert [each.index for each in order] == [4, 0, 1, 2, 3, 5]


@every_way
def test_activations_pile_up_in_forward_and_go_in_backward(how):
    workload = measured(how, Tower, tower_step)
    activations = workload.activations
    assert activations.forward[-1][1] == pytest.approx((LAYERS + 1) * ACTIVATION_BYTES, abs=16)
    assert peak_bytes(activations.forward) == pytest.approx((LAYERS + 2) * ACTIVATION_BYTES, abs=16)
    assert LAYERS + 2 <= peak_bytes(activations.backward) / ACTIVATION_BYTES <= LAYERS + 3.1
    assert activations.backward[-1][1] <= 16
    assert (workload.batch_samples, workload.batch_tokens) == (ROWS, None)


@pytest.mark.parametrize("how", [profiled, ddpsim.estimate])
def test_a_checkpoint_moves_the_activations_into_backward(how):
    activations = measured(how, lambda: Tower(checkpointed=True), tower_step).activations
    assert activations.forward[-1][1] == pytest.approx(ACTIVATION_BYTES, abs=16)
    assert peak_bytes(activations.backward) >= (LAYERS + 1) * ACTIVATION_BYTES


@every_way
def test_autocasts_copies_of_the_weights_are_told_apart(how):
    def step(module):
        with torch.autocast("cpu", torch.bfloat16):
            return module(torch.ones(ROWS, WIDTH, requires_grad=True))

    assert measured(how, Tower, step).activations.cast_bytes == LAYERS * WEIGHT_BYTES // 2


@every_way
@pytest.mark.parametrize("keyword", ["foreach", "fused", None])
def test_the_optimizers_state_and_temporaries(how, keyword):
    settings = {keyword: True} if keyword else {"foreach": False}
    state = measured(how, Tower, tower_step, lambda weights: torch.optim.AdamW(weights, **settings)).optimizer
    assert (state.name, state.elementwise) == ("AdamW", True)
    assert state.state_bytes == pytest.approx(2 * LAYERS * WEIGHT_BYTES, abs=64)
    assert state.temporary_bytes == pytest.approx(
        {"foreach": LAYERS, "fused": 0, None: 3}[keyword] * WEIGHT_BYTES, abs=64
    )


@every_way
def test_tied_and_frozen_weights_and_tokens(how, tmp_path):
    def step(module):
        return module(torch.zeros(2, 8, dtype=torch.long)).sum()

    workload = measured(how, Tangled, step, torch.optim.Adafactor if how is profiled else None)
    assert {each.name: each.aliases for each in workload.gradients if each.aliases} == {
        "embed.weight": ("head.weight",)
    }
    assert [(each.name, each.size_bytes) for each in workload.frozen] == [
        ("frozen.weight", 256),
        ("frozen.bias", 32),
        ("ignored.weight", 256),
    ]
    assert (workload.batch_samples, workload.batch_tokens) == (2, 16)
    assert workload.optimizer is None or not workload.optimizer.elementwise
    workload.save(tmp_path / "workload.json")
    assert ddpsim.Workload.load(tmp_path / "workload.json") == workload


@pytest.mark.parametrize("how", [profiled, recorded])
def test_a_compiled_model_is_surveyed_without_compiling_again(how):
    graphs = []
    torch.compiler.reset()
    model = torch.compile(Tower(), backend=lambda graph, _: graphs.append(graph) or graph)
    workload = how(model, tower_step)
    compilations = COMPILATIONS if how is profiled else 1
    assert len(graphs) == compilations * LAYERS  # the pieces of one graph
    assert workload.activations.forward[-1][1] == pytest.approx((LAYERS + 1) * ACTIVATION_BYTES, abs=16)
    assert len({each.needed_s for each in workload.gradients}) == LAYERS
