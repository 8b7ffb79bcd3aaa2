import copy
import random

import numpy as np
import pytest
import torch
from torch import nn

import ddpsim
from ddpsim_torch.base import training_state
from profiled_models import Tangled, sum_step, tangled_step


def snapshot(model, optimizer):
    tensors = [*model.parameters(), *model.buffers()]
    gradients = [parameter.grad for parameter in model.parameters()]
    saved = optimizer.state_dict()
    values = [model.state_dict(), gradients, saved["state"], torch.get_rng_state(), model.centre]
    others = [[tensor.data_ptr() for tensor in tensors], saved["param_groups"], model.training, model.calls]
    return copy.deepcopy(values), copy.deepcopy([*others, random.getstate(), np.random.get_state()[1].tolist()])


def untidy_step(module):
    module.calls += 1
    module.centre.add_(1)
    module.scale.data = module.scale.data + random.random() + np.random.rand()
    module.norm.running_mean = module.norm.running_mean + 1
    return tangled_step(module.train())


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("earlier_steps", [0, 2])
@pytest.mark.parametrize("in_a_file", [False, True])
def test_profile_leaves_everything_as_it_was(monkeypatch, device, earlier_steps, in_a_file):
    if in_a_file:
        monkeypatch.setattr(training_state, "MAX_HOST_COPY_BYTES", 0)
    model = Tangled().to(device)
    model.calls, model.centre = 0, torch.zeros(2, device=device)
    model.register_buffer("expanded", torch.ones(1, device=device).expand(5))
    model.register_buffer("transposed", torch.rand(3, 2, device=device).bfloat16().t())
    model.register_buffer("empty", torch.ones(0, device=device))
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(earlier_steps):
        tangled_step(model).backward()
        optimizer.step()
    values, others = snapshot(model.eval(), optimizer)
    ddpsim.profile(model, untidy_step, steps=2, optimizer=optimizer)
    values_after, others_after = snapshot(model, optimizer)
    torch.testing.assert_close(values_after, values, rtol=0, atol=0)
    assert others_after == others
    assert not any(parameter._post_accumulate_grad_hooks for parameter in model.parameters())


def test_state_is_restored_after_an_error_and_pending_graphs_stay_valid():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    weight, pending = model[1].weight.clone(), sum_step(model)

    def fail(module):
        module[1].weight.data.zero_()
        raise KeyError("the user's own")

    with pytest.raises(KeyError):
        ddpsim.profile(model, fail)
    assert torch.equal(model[1].weight, weight)
    pending.backward()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("limit_bytes", [0, training_state.MAX_HOST_COPY_BYTES])
def test_attributes_that_cannot_be_written_are_left_alone(monkeypatch, tmp_path, limit_bytes):
    monkeypatch.setattr(training_state, "MAX_HOST_COPY_BYTES", limit_bytes)
    np.save(tmp_path / "table.npy", np.array([[1.0, np.nan], [2.0, 3.0]]))
    model = nn.Linear(2, 2)
    model.table = torch.from_numpy(np.load(tmp_path / "table.npy", mmap_mode="r")).t()
    model.ragged = torch.nested.nested_tensor([torch.ones(2), torch.ones(3)])
    model.codes = torch.quantize_per_tensor(torch.ones(3), 0.1, 0, torch.qint8)
    model.phases = torch.tensor([1j]).conj()
    with training_state.preserved(model):
        model.phases.mul_(2)
    assert model.phases.item() == -1j


@pytest.mark.filterwarnings("ignore")
def test_a_scripted_module_gets_its_mode_back():
    model = torch.jit.script(nn.Linear(2, 2)).eval()
    with training_state.preserved(model):
        model.train()
    assert not model.training


@pytest.mark.gpu
def test_a_gpu_holds_nothing_twice():
    model = nn.Linear(2048, 2048).cuda()
    model(torch.ones(2048, device="cuda")).sum().backward()
    before_bytes = torch.cuda.memory_allocated()
    with training_state.preserved(model):
        assert torch.cuda.memory_allocated() < before_bytes
    assert model.bias.grad.sum() == 2048
