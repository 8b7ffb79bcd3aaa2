import json
import os
import subprocess
import sys
from dataclasses import replace
from itertools import product
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

import ddpsim
from command_line import run_in_process
from ddpsim.data.recipe import Recipe
from ddpsim.planner.advisor import with_memory
from ddpsim_torch.measure.estimation.config_estimator import ConfigEstimator, gpu_for
from ddpsim_torch.measure.estimation.hugging_face import Architecture
from ddpsim_torch.measure.estimation.training_script import training_script

GIB = 2**30
pytestmark = pytest.mark.filterwarnings("ignore::ddpsim.DdpsimWarning")


def llama(width, layers, **fields):
    shape = {"hidden_size": width, "intermediate_size": 4 * width, "num_attention_heads": max(width // 128, 2)}
    return {"model_type": "llama", "num_hidden_layers": layers, "vocab_size": 4096, **shape, **fields}


def a100s(count):
    return ddpsim.Cluster.preset("a100-infiniband").resized(count)


def cpu_ranks(count):
    return ddpsim.Cluster.from_links(nodes=count, inter_node_bytes_per_s=1e9, backend="gloo")


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"global_batch": 12}, "such as 8 or 16"),
        ({"global_batch": 4}, "only tensor, pipeline or expert parallelism"),
        ({"global_batch": 32, "batch": 3}, "4 sequences on each of 8 ranks"),
        ({"global_batch": 32, "batch": 2, "accumulation_steps": 4}, "4 sequences on each of 8 ranks"),
        ({"global_batch": 2.5}, "global_batch is 2.5"),
        ({"tokens": -1}, "tokens is -1"),
        ({"strategy": "ddp"}, "leave strategy out"),
        ({"chekpointing": True}, "chekpointing"),
    ],
)
def test_refusals(keywords, message):
    with pytest.raises(ddpsim.InputError, match=message):
        ddpsim.advise_config(llama(256, 2), a100s(8), **keywords)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cluster", "gibibytes"),
    [(a100s(16), 4), (a100s(8), 2.6), (ddpsim.Cluster.preset("ethernet-25g"), 5)],
    ids=["tight", "tighter", "slow link"],
)
def test_the_search_equals_brute_force(cluster, gibibytes):
    config, memory_bytes = llama(1024, 4), gibibytes * GIB
    advice = ddpsim.advise_config(
        config, cluster, seq=4096, global_batch=4 * cluster.world_size, memory_bytes=memory_bytes
    )
    estimator, best_s = ConfigEstimator(Architecture(config), gpu_for("A100", Recipe())), {}
    ways = product(("bf16", "bf16-master"), (1, 2, 4), (False, 0.25, 0.5, 0.75, True, "ops"))
    for precision, batch, checkpointing in ways:
        workload = estimator.estimate(Recipe(batch=batch, seq=4096, precision=precision, checkpointing=checkpointing))
        workload = with_memory(workload.scaled(accumulation_steps=4 // batch), cluster, memory_bytes)
        for strategy in ("ddp", "sharded", "fsdp")[precision == "bf16-master" :]:
            if (plan := ddpsim.plan(workload, cluster, strategy=strategy)).fits:
                best_s[strategy] = min(plan.step_s, best_s.get(strategy, plan.step_s))
    assert best_s
    assert {each.strategy: each.step_s for each in advice.options if each.fits} == pytest.approx(best_s)


@pytest.mark.slow
def test_an_option_is_its_recipes_estimate():
    config, cluster = llama(4096, 8), a100s(16)
    advice = ddpsim.advise_config(config, cluster, seq=2048, global_batch=64, batch=2, tokens=1e10)
    assert [each.recipe["precision"] for each in advice.options] == ["bf16", "bf16-master", "bf16-master"]
    for option in advice.options:
        recipe = dict(option.recipe)
        assert (recipe["batch"], recipe.pop("accumulation_steps")) == (2, 2)
        workload = ddpsim.estimate_config(config, **recipe).scaled(accumulation_steps=2)
        assert ddpsim.plan(workload, cluster, strategy=option.strategy).step_s == pytest.approx(option.step_s)
        weights = 8 * 16 * 4096**2 + 4096 * 4096
        flops_per_token = 6 * weights + 6 * 8 * 4096 * 2048  # causal attention sees half of the keys
        assert option.mfu == pytest.approx(flops_per_token * option.tokens_per_s / (16 * 312e12), rel=1e-3)
        assert option.gpu_hours == 16 * option.hours == pytest.approx(16 * 1e10 / (64 * 2048) * option.step_s / 3600)
    assert "MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)" in advice.options[2].script
    assert "compile=True" in [lever.change for lever in advice.levers]
    assert len(advice.figure().data[0].x) > 1


@pytest.mark.slow
def test_without_a_global_batch_only_the_precision_is_chosen():
    advice = ddpsim.advise_config(llama(1024, 4), a100s(8), batch=3, accumulation_steps=2, precision="bf16-master")
    assert [each.strategy for each in advice.options] == ["sharded", "fsdp"]
    assert "DDP was left out" in advice.notes[0]
    chosen = {(each.recipe["batch"], each.recipe["accumulation_steps"], each.hours) for each in advice.options}
    assert chosen == {(3, 2, None)}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "keywords", "remedy"),
    [
        (llama(4096, 24), {"seq": 128, "memory_bytes": 40 * GIB}, 'precision="bf16-weights": FSDP2 then needs'),
        (llama(1024, 8), {"seq": 2**18}, "checkpointing=True: "),
        (llama(1024, 4, vocab_size=2**18), {"seq": 2**16, "global_batch": 2}, "chunked_loss=True: "),
        (llama(4096, 4), {"seq": 2**21, "global_batch": 2}, "only tensor, pipeline or expert parallelism"),
    ],
)
def test_when_nothing_fits_the_remedies_are_priced(config, keywords, remedy):
    advice = ddpsim.advise_config(config, a100s(2), **keywords)
    assert (advice.best, advice.code) == (None, None)
    assert any(remedy in each for each in advice.remedies), advice.remedies


@pytest.mark.slow
def test_the_command_takes_a_goal_and_writes_a_new_script(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(llama(256, 2)))
    command = "advise config.json h100-cluster --world-size 8 --global-batch 16 --tokens 1e9 --script train.py --json"
    flags = "--checkpoint-share 0 --fused-norm --optimizer adamw-fused --max-grad-norm none"
    status, out, _ = run_in_process(capsys, *command.split(), *flags.split(), "--report", "advice.html")
    assert "Throughput against memory" in (tmp_path / "advice.html").read_text(encoding="utf-8")
    advice = json.loads(out)
    assert (status or 0, (tmp_path / "train.py").read_text()) == (0, f"{advice['code']}\n")
    given = {"checkpointing": 0, "fused_norm": True, "optimizer": "adamw-fused", "max_grad_norm": None}
    for option in advice["options"]:
        assert option["recipe"].items() >= given.items()
        assert option["gpu_hours"] == pytest.approx(8 * option["hours"])
    assert "would overwrite train.py" in run_in_process(capsys, *command.split())[2]
    assert "is for a Hugging Face model" in run_in_process(capsys, "advise", "gpt2", "h100-cluster", "--tokens", "9")[2]


def to_empty(model, device, make_empty=torch.nn.Module.to_empty):
    """What the script then fails to fill in spoils the loss."""
    make_empty(model, device=device)
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.detach().fill_(torch.nan)


T5 = {"model_type": "t5", "d_model": 16, "d_ff": 16, "d_kv": 4, "num_layers": 2, "decoder_start_token_id": 0}
LLAVA = {"model_type": "llava", "text_config": llama(32, 2), "tie_word_embeddings": True}
BERT = llama(32, 2) | {"model_type": "bert", "architectures": ["BertForSequenceClassification"]}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "keywords", "strategy", "on_meta"),
    [
        (llama(32, 2, tie_word_embeddings=True), {"precision": "bf16-master", "chunked_loss": True}, "fsdp", True),
        (llama(32, 2), {"precision": "bf16-master", "lora_rank": 2, "checkpointing": "ops"}, "fsdp", True),
        (llama(32, 2), {"precision": "fp16", "optimizer": "adamw-fused"}, "ddp", False),
        (llama(32, 2, model_type="mixtral", num_key_value_heads=1), {"lora_rank": 2}, "sharded", False),
        (T5 | {"tie_word_embeddings": False}, {"precision": "fp32", "checkpointing": True}, "fsdp", True),
        (LLAVA, {"precision": "bf16-weights", "fused_norm": True}, "sharded", False),
        (BERT, {"max_grad_norm": None}, "ddp", False),
    ],
)
def test_a_script_trains_the_model_that_was_priced(one_rank, config, keywords, strategy, on_meta):
    if "lora_rank" in keywords:
        pytest.importorskip("peft")
    recipe = Recipe(batch=2, seq=16, **keywords)
    estimator = ConfigEstimator(Architecture(config), gpu_for("A100", recipe))
    workload = estimator.estimate(recipe).scaled(accumulation_steps=2)
    plan = ddpsim.plan(workload, cpu_ranks(1), strategy=strategy)
    script, names = training_script(estimator, recipe, replace(plan, peak_memory_bytes=1) if on_meta else plan), {}
    assert ('device("meta")' in script) == on_meta
    with (
        patch.multiple(dist, init_process_group=lambda _: None, destroy_process_group=lambda: None),
        patch.object(torch.cuda, "is_available", lambda: False),
        patch.object(torch.nn.Module, "to_empty", to_empty),
    ):
        exec(script, names)
    weights = dict(getattr(names["model"], "module", names["model"]).named_parameters())
    trained = {name: each.numel() * each.element_size() for name, each in weights.items() if each.requires_grad}
    assert trained == {gradient.name: gradient.size_bytes for gradient in workload.gradients}
    assert 0 < names["loss"] < 20


MEASURING = """
import re, runpy, sys, torch, torch.distributed.fsdp, transformers, ddpsim
def status_bytes(field):
    return 1024 * int(re.search(field + r":\\s+(\\d+)", open("/proc/self/status").read())[1])
def start_measuring(*_):
    global before
    before = status_bytes("VmRSS")
    open("/proc/self/clear_refs", "w").write("5")
# Run as a tiny model first, so that code which loads on first use is not counted.
script = open(sys.argv[1]).read().replace("destroy_process_group", "barrier")
exec(script.replace("config.use_cache =", "config.head_dim, config.intermediate_size, config.use_cache = 8, 8,"), {})
torch.distributed.init_process_group = lambda _: None
import gc; gc.collect(); start_measuring()
exec(script, {})
print("peak", status_bytes("VmHWM") - before)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
@pytest.mark.parametrize("strategy", ["ddp", "sharded", "fsdp"])
def test_each_strategys_script_runs_on_cpu_ranks_in_the_predicted_memory(strategy, tmp_path):
    config = llama(512, 6, vocab_size=1024)
    advice = ddpsim.advise_config(config, cpu_ranks(2), seq=16, global_batch=4, batch=1, checkpointing=0.5)
    option = next(each for each in advice.options if each.strategy == strategy)
    (tmp_path / "train.py").write_text(option.script)
    (tmp_path / "measure.py").write_text(MEASURING)
    environment = {"CUDA_VISIBLE_DEVICES": "", "MALLOC_MMAP_THRESHOLD_": "32768", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", "measure.py"]
    done = subprocess.run(
        [*command, "train.py"], cwd=tmp_path, env=os.environ | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    peaks_bytes = [int(line.split()[1]) for line in done.stdout.splitlines() if line.startswith("peak ")]
    print(strategy, option.recipe["precision"], option.peak_memory_bytes, peaks_bytes)
    assert option.peak_memory_bytes == pytest.approx(max(peaks_bytes), rel=0.1)
