import re
from dataclasses import replace

import pytest

import ddpsim
import view_samples as samples
from ddpsim import advise, figures
from ddpsim.data.memory_limit import MemoryLimit

GIB = 2**30
WORKLOAD, SLOW = samples.workload(), samples.cluster().scaled(bandwidth=0.1)


@pytest.fixture(scope="module")
def advice():
    return advise(WORKLOAD, SLOW)


def keywords_of(lever):
    return eval(f"dict({lever.change})")


def test_the_best_is_the_fastest_of_each_strategys_own_plan(advice):
    for option in advice.options:
        assert option.plan == ddpsim.plan(WORKLOAD, SLOW, strategy=option.strategy)
    assert advice.best.step_s == min(option.step_s for option in advice.options)
    text = str(advice)
    assert " ".join(text.split()).index(advice.verdict) < text.index(advice.best.code()) < text.index("Each strategy")


def test_giving_the_memory_of_a_cpu_adds_no_gpu_workspace():
    workload = replace(ddpsim.Workload.preset("gpt2"), device="cpu", gpu=None)
    unlimited, limited = advise(workload, SLOW), advise(workload, SLOW, memory_bytes=512 * GIB)
    assert unlimited.options[0].peak_memory_bytes == limited.options[0].peak_memory_bytes > 0


def test_levers_are_sorted_and_are_what_plan_gives_for_their_keywords(advice):
    assert [next(iter(keywords_of(lever))) for lever in advice.levers[:3]] == [
        "accumulation_steps",
        "compression",
        "bandwidth",
    ]
    assert [lever.speedup for lever in advice.levers] == sorted((each.speedup for each in advice.levers), reverse=True)
    for lever in advice.levers[:3]:
        keywords = {"strategy": advice.best.strategy} | keywords_of(lever)
        count, bandwidth = keywords.pop("accumulation_steps", 1), keywords.pop("bandwidth", 1)
        plan = ddpsim.plan(WORKLOAD.scaled(accumulation_steps=count), SLOW.scaled(bandwidth=bandwidth), **keywords)
        assert (lever.step_s, lever.speedup) == pytest.approx((plan.step_s, count * advice.best.step_s / plan.step_s))


def test_accumulation_is_the_least_that_reaches_four_fifths(advice):
    count = keywords_of(advice.levers[0])["accumulation_steps"]

    def efficiency(count):
        workload = WORKLOAD.scaled(accumulation_steps=count)
        return max(option.efficiency for option in advise(workload, SLOW).options)

    assert efficiency(count - 1) < 0.8 <= efficiency(count)


def test_keywords_go_to_the_strategies_that_take_them():
    advice = advise(WORKLOAD, SLOW, deterministic=True, static_graph=True, bucket_cap_mb=3)
    ddp, sharded, *_ = (option.plan for option in advice.options)
    assert all(option.plan.deterministic for option in advice.options)
    assert ddp.settings.static_graph
    assert ddp.baseline("your setting").cap_kwargs == {"bucket_cap_mb": 3}
    assert sharded == ddpsim.plan(WORKLOAD, SLOW, strategy="sharded", deterministic=True)
    assert not any("16-bit" in lever.cost for lever in advice.levers)


def test_an_old_workload_gets_ddp_and_is_told_why():
    old = replace(WORKLOAD, gradients=[replace(gradient, needed_s=None) for gradient in WORKLOAD.gradients])
    with pytest.warns(ddpsim.DdpsimWarning) as caught:
        advice = advise(old, SLOW, memory_bytes=80 * GIB)
    assert [(option.strategy, option.fits) for option in advice.options] == [("ddp", None)]
    assert advice.best is advice.options[0].plan
    text = " ".join(str(warning.message) for warning in caught)
    assert "The sharded step was left out" in text
    assert "Memory was not checked" in text


@pytest.fixture(scope="module")
def gpt2():
    workload, cluster = ddpsim.Workload.preset("gpt2"), ddpsim.Cluster.preset("a100-infiniband").resized(8)
    return workload, cluster, advise(workload, cluster)


def memory_with_room_for(size_bytes):
    return size_bytes / 0.85 if size_bytes < 17 * GIB else (size_bytes + 2 * GIB) / 0.95


def test_the_best_must_fit_and_the_verdict_says_what_does_not(gpt2):
    workload, cluster, roomy = gpt2
    ddp, sharded, _ = roomy.options
    assert [option.fits for option in roomy.options] == [True] * 3
    memory_bytes = memory_with_room_for((ddp.peak_memory_bytes + sharded.peak_memory_bytes) / 2)
    advice = advise(workload, cluster, memory_bytes=memory_bytes)
    assert [option.fits for option in advice.options] == [False, True, True]
    assert advice.best in [option.plan for option in advice.options[1:]]
    assert "DDP does not fit" in advice.verdict
    assert not any('"ddp"' in lever.change for lever in advice.levers)
    assert "Activations" in advice._repr_html_()

    throughput, memory = (each for each in figures.strategy_curves(advice, [8]).data if each.name == "ddp")
    assert throughput.y == pytest.approx([ddp.tokens_per_s / 8])
    assert (memory.y, memory.marker.color) == (pytest.approx([ddp.peak_memory_bytes / GIB]), ("white",))


def test_the_sharded_step_takes_smaller_buckets_where_only_those_fit():
    workload = replace(ddpsim.Workload.preset("gpt2"), device="cpu", gpu=None)
    workload = replace(workload, activations=replace(workload.activations, forward=(), backward=(), cast_bytes=0))
    costly_calls = ddpsim.Cluster.from_links(nodes=8, inter_node_bytes_per_s=1e11, inter_node_latency_s=0.01)
    fastest = ddpsim.plan(workload, costly_calls, strategy="sharded")
    fitted = advise(workload, costly_calls, memory_bytes=fastest.peak_memory_bytes).options[1]
    assert fitted.fits
    assert len(fitted.plan.buckets) > len(fastest.buckets)
    assert fitted.step_s > fastest.step_s


def test_when_nothing_fits_the_advice_says_what_would(gpt2):
    workload, cluster, roomy = gpt2
    least_bytes = min(option.peak_memory_bytes for option in roomy.options)
    advice = advise(workload, cluster, memory_bytes=memory_with_room_for(0.55 * least_bytes))
    assert (advice.best, advice.levers) == (None, ())
    assert advice.verdict.startswith("Nothing fits")
    assert "prepare(" not in str(advice)
    batch, checkpointing = advice.remedies
    assert batch.startswith(f"A smaller batch: {workload.batch_samples // 2} on each rank")
    assert "checkpointing" in checkpointing


@pytest.mark.slow
def test_the_ranks_that_a_remedy_names_do_fit():
    workload, cluster = ddpsim.Workload.preset("decoder-7b"), ddpsim.Cluster.preset("a100-infiniband")
    remedies = advise(workload, cluster.resized(4), memory_bytes=20 * GIB).remedies
    ranks = int(re.search(r"More ranks: on (\d+)", " ".join(remedies))[1])
    assert any(remedy.startswith("LoRA") for remedy in remedies)
    step = ddpsim.simulate(workload, cluster.resized(ranks), strategy="fsdp")
    assert step.peak_memory_bytes <= MemoryLimit(20 * GIB).usable_bytes


def test_room_is_left_for_the_allocator_and_on_a_gpu_for_cuda_and_nccl():
    assert MemoryLimit(80 * GIB).usable_bytes == 74 * GIB
    assert MemoryLimit(80 * GIB, on_gpu=False).usable_bytes == 76 * GIB


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"memory_bytes": 80}, "such as 80"),
        ({"memory_bytes": "80GiB"}, "memory_bytes is '80GiB'"),
        ({"strategy": "ddp"}, "compares all strategies"),
        ({"bucket_size": 3}, "bucket_size"),
        ({"shard_size": 0}, "shard_size is 0"),
    ],
)
def test_bad_questions_are_refused(keywords, message):
    with pytest.raises(ddpsim.InputError, match=message):
        advise(WORKLOAD, SLOW, **keywords)
