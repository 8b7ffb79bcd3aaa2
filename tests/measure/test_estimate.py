import runpy
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import ddpsim
from ddpsim.data.gpus import gpu_spec_of
from ddpsim.formats.workload_presets import WORKLOAD_PRESETS
from ddpsim_torch.measure.estimation.roofline import Roofline
from profiled_models import Tangled, names, sum_step, tangled_step

META = torch.device("meta")
SIDE = 8192
PRODUCT_FLOPS = 2 * SIDE**3
DESCRIBED = {"name": "L4", "memory_bytes": 24e9, "memory_bytes_per_s": 300e9}


def square_step(module, dtype=torch.float32):
    return module(torch.empty(SIDE, SIDE, dtype=dtype))[0, 0]


def linear(dtype=torch.float32):
    return nn.Linear(SIDE, SIDE, bias=False, device=META, dtype=dtype)


@pytest.mark.parametrize(
    ("gpu", "dtype", "teraflops"),
    [
        ("V100", torch.float16, 125),
        ("V100", torch.bfloat16, 15.7),
        ("a100", torch.float32, 19.5),
        ("A100 40GB", torch.bfloat16, 312),
        ("H100", torch.bfloat16, 989),
        ("h100-pcie", torch.bfloat16, 756),
        ("H200", torch.bfloat16, 989),
        ("B200", torch.bfloat16, 2250),
        ("L40S", torch.bfloat16, 362),
        ("RTX4090", torch.bfloat16, 165.2),
        ("RTX PRO 6000", torch.bfloat16, 503.8),
        ("MI300X", torch.float32, 163.4),
    ],
)
def test_a_large_product_comes_near_the_nominal_rate(gpu, dtype, teraflops):
    workload = ddpsim.estimate(linear(dtype), lambda module: square_step(module, dtype), gpu=gpu)
    assert 0.5 < PRODUCT_FLOPS / workload.forward_s / (teraflops * 1e12) < 0.95
    assert (workload.origin, workload.uncertainty > 0) == ("estimate", True)
    assert "an estimate" in workload.notes[0]
    assert workload.gpu == gpu_spec_of(workload.device)


@pytest.mark.parametrize(
    ("name", "gibibytes"),
    [
        ("NVIDIA A100-SXM4-40GB", 40),
        ("NVIDIA A100-SXM4-80GB", 80),
        ("NVIDIA H100 80GB HBM3", 80),
        ("Tesla V100-SXM2-16GB", 16),
        ("NVIDIA GeForce RTX 4090", 24),
        ("NVIDIA RTX PRO 6000 Blackwell Workstation Edition", 96),
        ("NVIDIA GB200", None),
        ("NVIDIA H20", None),
        ("cpu", None),
    ],
)
def test_a_drivers_name_finds_its_gpu(name, gibibytes):
    spec = gpu_spec_of(name)
    assert (spec and spec.memory_bytes / 2**30) == gibibytes


def test_a_described_gpu():
    slow, fast = (
        ddpsim.estimate(linear(), square_step, gpu=DESCRIBED | {"flops_per_s": {"float32": rate}})
        for rate in (10e12, 20e12)
    )
    assert slow.forward_s == pytest.approx(2 * fast.forward_s, rel=0.01)
    assert (slow.device, slow.gpu.memory_bytes) == ("L4", 24_000_000_000)


def product_rate(rows, columns=1024, gpu="A100"):
    model = nn.Linear(1024, columns, bias=False, device=META, dtype=torch.bfloat16)
    step = lambda module: module(torch.empty(rows, 1024, dtype=torch.bfloat16))[0, 0]  # noqa: E731
    return 2 * rows * 1024 * columns / ddpsim.estimate(model, step, gpu=gpu).forward_s


def test_small_and_unaligned_products_are_less_efficient():
    assert product_rate(256) < 0.5 * product_rate(16384)
    assert product_rate(16384, 50257) < 0.6 * product_rate(16384, 50304)


def test_tf32_is_used_where_it_is_allowed(request):
    matmul, plain_s = torch.backends.cuda.matmul, ddpsim.estimate(linear(), square_step).forward_s
    request.addfinalizer(partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    matmul.fp32_precision = "tf32"
    assert 6 < plain_s / ddpsim.estimate(linear(), square_step).forward_s < 156 / 19.5


def test_a_norm_is_bound_by_memory():
    workload = ddpsim.estimate(nn.LayerNorm(SIDE, device=META), square_step, gpu="H200")
    assert workload.forward_s == pytest.approx(2 * 4 * SIDE**2 / (Roofline().reduction_share * 4.8e12), rel=0.03)


def test_a_batch_norm_gains_from_16_bits_only_with_channels_last():
    def forward_s(dtype, layout):
        images = torch.empty(64, 256, 56, 56, device=META, dtype=dtype, memory_format=layout)
        norm = nn.BatchNorm2d(256, device=META, dtype=dtype)
        return ddpsim.estimate(norm, lambda module: module(images)[0, 0, 0, 0], gpu="H100").forward_s

    wide_s = forward_s(torch.float32, torch.contiguous_format)
    assert forward_s(torch.bfloat16, torch.contiguous_format) == pytest.approx(wide_s)
    assert forward_s(torch.bfloat16, torch.channels_last) < 0.5 * wide_s


def test_a_small_batch_waits_for_the_host_whatever_the_gpu():
    model = nn.Sequential(*(nn.Linear(64, 64, device=META) for _ in range(20)))
    slow, fast = (ddpsim.estimate(model, lambda m: m(torch.empty(8, 64)).sum(), gpu=gpu) for gpu in ("A100", "B200"))
    assert slow.compute_s > 2 * (slow.forward_s + slow.backward_s)
    assert slow.compute_s == pytest.approx(fast.compute_s, rel=0.02)


def test_optimizers_and_clipping_run_as_on_cuda():
    model = nn.Sequential(*(nn.Linear(2048, 2048, device=META) for _ in range(20)))
    default, foreach, looped, fused = (
        ddpsim.estimate(
            model,
            lambda module: module(torch.empty(8, 2048)).sum(),
            optimizer=torch.optim.AdamW(model.parameters(), **keywords),
            max_grad_norm=1.0,
        )
        for keywords in ({}, {"foreach": True}, {"foreach": False}, {"fused": True})
    )
    pass_s = default.size_bytes / (Roofline().pointwise_share * 2.039e12)
    assert default.optimizer_s == foreach.optimizer_s > 2 * fused.optimizer_s
    assert fused.optimizer_s == pytest.approx(7 * pass_s, rel=0.02)  # reads four tensors and writes three
    assert looped.host.optimizer_s > 2 * foreach.host.optimizer_s
    assert default.clip_s == pytest.approx(3 * pass_s, rel=0.1)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("autocast", [False, True])
def test_grouped_products_cost_what_batched_ones_do(dtype, autocast):
    """Autocast does not cast them."""

    def estimated(product, autocast=autocast):
        def step(module):
            with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
                result = product(torch.empty(4 * 4096, 4096, dtype=dtype, requires_grad=True), module[0])
            return result.square().sum()

        return ddpsim.estimate(nn.ParameterList([torch.empty(4, 4096, 2048, dtype=dtype, device=META)]), step)

    batched = estimated(lambda tokens, experts: torch.bmm(tokens.view(4, 4096, 4096), experts), autocast=False)
    grouped = estimated(lambda tokens, experts: torch._grouped_mm(tokens, experts, torch.empty(4, dtype=torch.int32)))
    assert (grouped.forward_s, grouped.backward_s) == pytest.approx((batched.forward_s, batched.backward_s), rel=0.05)
    assert ("Grouped products" in grouped.notes[-1]) == (autocast and dtype == torch.float32)


def test_an_operator_whose_arithmetic_is_unknown_is_named():
    model = nn.Bilinear(64, 64, 64, device=META)
    assert "trilinear is priced" in ddpsim.estimate(model, lambda m: m(*torch.empty(2, 8, 64)).sum()).notes[-1]


def test_a_lookup_does_not_read_the_whole_table():
    table = nn.Embedding(10**7, 1024, device=META)
    workload = ddpsim.estimate(table, lambda module: module(torch.zeros(8, dtype=torch.long)).sum())
    assert workload.forward_s < 1e-4 < 1e-2 < workload.backward_s


def test_a_grouped_convolutions_backward_costs_two_forwards():
    model = nn.Conv2d(4096, 4096, 5, groups=8, bias=False, device=META)
    workload = ddpsim.estimate(model, lambda m: m(torch.empty(8, 4096, 32, 32, requires_grad=True))[0, 0, 0, 0])
    assert workload.backward_s == pytest.approx(2 * workload.forward_s, rel=0.05)


@pytest.mark.parametrize("device_type", ["cuda", "meta", "cpu"])
def test_autocast_applies_whatever_device_it_names(device_type):
    def step(module):
        with torch.autocast(device_type, torch.bfloat16):
            return square_step(module)

    casts_s = 2 * 6 * SIDE**2 / (Roofline().pointwise_share * 2.039e12)
    product_s = ddpsim.estimate(linear(torch.bfloat16), partial(square_step, dtype=torch.bfloat16)).forward_s
    assert ddpsim.estimate(linear(), step).forward_s == pytest.approx(product_s + casts_s, rel=0.01)
    with torch.autocast("cpu"):  # nothing of the emulation stays behind
        assert linear()(torch.empty(SIDE, device=META)).dtype == torch.float32


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("checkpointed", [False, True])
def test_the_order_is_that_of_a_real_run(autocast, checkpointed):
    def build():
        return nn.Sequential(nn.Conv1d(4, 4, 1), nn.TransformerEncoderLayer(8, 2, 16, batch_first=True))

    def step(module):
        with torch.autocast("cpu", enabled=autocast):
            x = torch.ones(2, 4, 8)
            return (checkpoint(module, x, use_reentrant=False) if checkpointed else module(x)).sum()

    with META:
        model = build()
    assert names(ddpsim.estimate(model, step)) == names(ddpsim.profile(build(), step, steps=1))


def test_attention_is_fused_and_a_causal_mask_halves_it():
    def forward_s(causal):
        model = nn.ParameterList([torch.empty(1, 32, SIDE, 128, device=META, dtype=torch.bfloat16)])
        attention = nn.functional.scaled_dot_product_attention
        return ddpsim.estimate(model, lambda m: attention(m[0], m[0], m[0], is_causal=causal)[0, 0, 0, 0]).forward_s

    assert 0.6 < 4 * 32 * SIDE**2 * 128 / forward_s(False) / 312e12 < 0.7
    assert forward_s(True) == pytest.approx(forward_s(False) / 2, rel=0.1)


@pytest.mark.parametrize(
    ("gpu", "dtype", "key_heads", "is_fused"),
    [
        ("A100", torch.bfloat16, 2, True),
        ("A100", torch.float32, 8, True),
        ("A100", torch.float32, 2, False),
        ("A100", torch.float64, 8, False),
        ("V100", torch.float16, 2, False),
    ],
)
def test_attention_holds_its_scores_where_torch_has_no_kernel(gpu, dtype, key_heads, is_fused):
    model = nn.ParameterList(torch.empty(1, heads, 2048, 64, device=META, dtype=dtype) for heads in (8, key_heads))
    attention = partial(nn.functional.scaled_dot_product_attention, is_causal=True, enable_gqa=True)
    workload = ddpsim.estimate(model, lambda m: attention(m[0], m[1], m[1]).sum(), gpu=gpu)
    assert (workload.activations.forward[-1][1] < 8 * 2048**2) == is_fused
    assert ("separate operators" not in workload.notes[-1]) == is_fused


def test_autocast_keeps_its_copy_of_each_weight_under_checkpointing_as_in_a_real_run():
    def step(module):
        with torch.autocast("cpu"):
            x = torch.ones(2, 256, requires_grad=True)
            for layer in module:
                x = checkpoint(layer, x, use_reentrant=False)
            return x.sum()

    def peak_bytes(measure, device):
        model = nn.Sequential(*(nn.Linear(256, 256, device=device) for _ in range(8)))
        return max(size_bytes for _, size_bytes in measure(model, step).activations.forward)

    assert peak_bytes(ddpsim.estimate, META) == pytest.approx(peak_bytes(ddpsim.profile, "cpu"), rel=0.02)
    assert peak_bytes(ddpsim.estimate, META) > 8 * 2 * 256**2


def test_scales_to_a_measured_step_and_leaves_the_model_alone():
    with META:
        model = Tangled()
    optimizer = torch.optim.AdamW(model.parameters())
    workload = ddpsim.estimate(model, tangled_step, step_s=0.25, optimizer=optimizer)
    assert workload.compute_s == pytest.approx(0.25)
    assert workload.optimizer_s > 0
    assert "scaled to a step of 250.0 ms" in workload.notes[0]
    assert sorted(names(workload)) == sorted(names(ddpsim.profile(Tangled(), tangled_step, steps=1)))
    assert not optimizer.state
    assert model.scale.grad is None


def test_checks_on_masks_pass_and_are_noted():
    def step(module):
        assert torch.ones(3).bool().all()
        assert not torch.ones(3).isnan().any()
        return square_step(module)

    assert "all() was taken as true" in ddpsim.estimate(linear(), step).notes[0]


ON_THE_CPU = torch.ones(SIDE)


@pytest.mark.parametrize(
    ("model", "step", "options", "message"),
    [
        (linear(), square_step, {"gpu": "T4"}, "gpu is 'T4'; choose one of V100"),
        (linear(), square_step, {"gpu": DESCRIBED}, "gpu lacks flops_per_s"),
        (linear(), square_step, {"gpu": DESCRIBED | {"flops_per_s": {"float32": 30}}}, "flops_per_s for float32 is 30"),
        (linear(), square_step, {"gpu": DESCRIBED | {"tflops": 30}}, "a key of gpu is 'tflops'"),
        (linear(), square_step, {"step_s": float("nan")}, "step_s is nan"),
        (nn.Linear(4, 4), sum_step, {}, "not the meta device"),
        (linear(), lambda module: square_step(module).item(), {}, "cannot run on the meta device"),
        (linear(), lambda module: (module.weight * ON_THE_CPU).sum(), {}, "make its inputs there too"),
    ],
)
def test_refusals(model, step, options, message):
    with pytest.raises(ddpsim.InputError, match=message):
        ddpsim.estimate(model, step, **options)


@pytest.mark.parametrize("name", WORKLOAD_PRESETS)
def test_presets_are_what_the_script_writes(name):
    script = runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "make_workload_presets.py"))
    preset, fresh = ddpsim.Workload.preset(name), script["estimated"](name)
    assert [(g.name, g.size_bytes, g.dtype, g.index) for g in preset.gradients] == [
        (g.name, g.size_bytes, g.dtype, g.index) for g in fresh.gradients
    ]
    # Releases of PyTorch split a few small operators differently.
    assert [g.ready_s for g in preset.gradients] == pytest.approx([g.ready_s for g in fresh.gradients], 0.05, 1e-4)
    assert preset.compute_s == pytest.approx(fresh.compute_s, rel=0.05)
    assert (preset.notes, preset.source) == (fresh.notes, fresh.source)


def test_an_unknown_preset_is_refused():
    with pytest.raises(ddpsim.InputError, match="'gpt3'; choose one of 'resnet50'"):
        ddpsim.Workload.preset("gpt3")


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
@pytest.mark.slow
def test_a_7b_model_is_estimated_and_planned_for_1024_ranks_in_2_gb():
    code = """
import ddpsim
from ddpsim_torch.measure.job_sizes import sizes_of_job
workload = sizes_of_job("decoder-7b")
ddpsim.plan(workload, ddpsim.Cluster.preset("a100-infiniband").resized(1024))
print(workload.size_bytes, open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True, timeout=300)
    size_bytes, peak_kib = map(int, result.stdout.split())
    assert size_bytes > 13e9
    assert peak_kib * 1024 < 2e9
