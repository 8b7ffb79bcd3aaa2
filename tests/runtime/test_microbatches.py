import copy
import warnings
import weakref
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import ddpsim
from ddpsim.units import MIB
from ddpsim_torch.comm.communicator import Communicator
from ddpsim_torch.comm.sums.reference import reference_reduction
from ddpsim_torch.launch.launcher import run_on_ranks
from ddpsim_torch.runtime.base import runtime_of
from ddpsim_torch.runtime.ddp.runtime import install_hook
from ddpsim_torch.runtime.microbatches.sampler import MicrobatchSampler
from ddpsim_torch.validation.samples import GivenGradients, awkward_values
from reduction_ranks import FLOAT_TYPES, answers, digest, last_ranks, refusal

SPLITS = {8: (1, 2, 4, 8), 12: (1, 3, 4), 10: (1, 3, 4), 7: (1, 2, 6)}
"""World sizes for each number of microbatches."""
STRATEGIES = [("ddp", "sharded", "ddp"), ("sharded", "ddp", "sharded")]
MODES = ("plain", "bucket views", "unused", "regrouped", "sharded")


def small_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Dropout(0.3), nn.Linear(32, 4))


def wrapped(model, group, **ddp_kwargs):
    return ddpsim.wrap(model, deterministic=True, process_group=group, **ddp_kwargs)


def train(model, optimizer, group, total, steps, *, resumed=False):
    data = torch.randn(20, total, 6, 16, generator=torch.Generator().manual_seed(1))
    torch.manual_seed(group.rank())
    ddp = wrapped(model, group, bucket_cap_mb=group.size() / 2048)
    for step in steps:
        for index in ddpsim.microbatches(ddp, total, step=step if resumed and step == steps[0] else None):
            ddp(data[step, index]).square().mean().backward()
        optimizer.step()
    return digest(model.parameters())


def with_optimizer():
    model = small_model()
    return model, torch.optim.AdamW(model.parameters(), lr=0.01)


def losing_ranks(groups, total, strategies):
    """Three steps each on four, three and two ranks, with clipping. From the third, DDP's pieces go ahead."""
    state = None
    for stage, (group, strategy) in enumerate(zip(groups, strategies, strict=True)):
        if group is None:
            return None
        model, optimizer = with_optimizer()
        if state:
            model.load_state_dict(state["model"])
            optimizer.load_state_dict(state["optimizer"])
        options = {"strategy": strategy, "process_group": group, "bucket_cap_mb": group.size() / 4096}
        module, optimizer = ddpsim.prepare(model, optimizer, deterministic=True, **options)
        for step in range(3 * stage, 3 * stage + 3):
            for _ in ddpsim.microbatches(module, total, step=step):
                module(torch.randn(6, 16)).square().mean().backward()
            ddpsim.clip_grad_norm_(module, 0.05)
            optimizer.step()
        state = ddpsim.full_state(module, optimizer)
    return digest(state["model"].values())


def leaves(index, *, unused):
    """With `unused`, microbatch i uses every tensor but those i, i + 1 and i + 2 places on, and none uses the last."""
    given = [awkward_values(index, dtype, seed) for seed in range(2) for dtype in FLOAT_TYPES]
    given.append(given[0][:120].view(2, 3, 4, 5).contiguous(memory_format=torch.channels_last))
    given.append(given[4][:2])
    return [None if unused and (i in (index, index + 1, index + 2, 9)) else leaf for i, leaf in enumerate(given)]


def expected_gradients(total, *, unused):
    like = leaves(0, unused=False)
    columns = zip(like, zip(*(leaves(index, unused=unused) for index in range(total)), strict=True), strict=True)
    return digest(
        reference_reduction([torch.zeros_like(shape) if leaf is None else leaf for leaf in column], mean=True)
        for shape, column in columns
        if any(leaf is not None for leaf in column)
    )


def accumulated_gradients(group, total, mode):
    model = GivenGradients(leaves(0, unused=False))
    if mode == "regrouped":
        ddp = DistributedDataParallel(model, process_group=group, bucket_cap_mb=1 / MIB)
        groups = [[name for name, p in model.named_parameters() if p.dtype == dtype] for dtype in FLOAT_TYPES]
        install_hook(ddp, deterministic=True, groups=groups)
    elif mode == "sharded":
        optimizer = torch.optim.SGD(model.parameters())
        ddp, _ = ddpsim.prepare(model, optimizer, strategy=mode, deterministic=True, process_group=group)
    else:
        options = {"gradient_as_bucket_view": mode == "bucket views", "find_unused_parameters": mode == "unused"}
        ddp = wrapped(model, group, **options)
    found = set()
    for _ in range(3):  # from the third on, the buckets are known, and pieces go ahead
        for index in ddpsim.microbatches(ddp, total):
            ddp(leaves(index, unused=mode in ("unused", "sharded"))).backward()
        found.add(digest(weight.grad.clone() for weight in model.weights if weight.grad is not None))
    return found


def run_loop(ddp, total=8, body=lambda index: None, **options):
    for index in ddpsim.microbatches(ddp, total, **options):
        ddp(torch.randn(2, 16)).sum().backward()
        body(index)
    return digest(parameter.grad for parameter in ddp.parameters())


def randomness(group):
    ddp, draws = wrapped(small_model(), group), {}
    before = torch.get_rng_state()
    for name, options in {"first": {}, "second": {}, "again": {"step": 0}, "seed": {"step": 0, "seed": 1}}.items():
        run_loop(ddp, body=lambda i, name=name: draws.setdefault(name, {}).update({i: torch.rand(1).item()}), **options)
    return draws | {"restored": torch.equal(before, torch.get_rng_state())}


def survives_early_exits(group):
    ddp = wrapped(small_model(), group)
    expected, before = run_loop(wrapped(small_model(), group)), torch.get_rng_state()

    def is_clean():
        cleared = all(parameter.grad is None for parameter in ddp.parameters())
        return cleared and ddp.require_backward_grad_sync and torch.equal(before, torch.get_rng_state())

    for _ in ddpsim.microbatches(ddp, 8):
        ddp(torch.randn(2, 16)).sum().backward()
        break
    held = {"break": is_clean()}
    held["exception"] = "ZeroDivisionError" in refusal(lambda: run_loop(ddp, body=lambda index: 1 / 0)) and is_clean()
    kept = ddpsim.microbatches(ddp, 8)
    next(kept)
    held["after an abandoned loop"] = run_loop(ddp) == expected and torch.equal(before, torch.get_rng_state())
    for index in ddpsim.microbatches(ddp, 8, step=0):
        ddp(torch.randn(2, 16)).sum().backward()
        if index % 4 == 3:
            break
    return held | {"break after the last": digest(p.grad for p in ddp.parameters()) == expected}


def buckets_by_microbatch(group):
    ddp, counts = wrapped(small_model(), group), []
    with runtime_of(ddp).observed() as observed:
        seen = observed.reductions
        run_loop(ddp, body=lambda index: counts.append(len(seen)))
    return counts


def rounds_by_microbatch(group):
    """Six microbatches on two ranks: how many all-to-alls have been issued by the start of each, in three steps."""
    ddp, counts = wrapped(small_model(), group), []
    with mock.patch.object(Communicator, "all_to_all", autospec=True, side_effect=Communicator.all_to_all) as sent:
        for _ in range(3):
            sent.reset_mock()
            for _ in ddpsim.microbatches(ddp, 6):
                counts.append(sent.call_count)
                ddp(torch.randn(2, 16)).sum().backward()
    return counts


def advice(group):
    ddp = wrapped(small_model(), group)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for total in (8, 6, 6):
            run_loop(ddp, total)
    return [str(warning.message) for warning in caught if warning.category is ddpsim.DdpsimWarning]


def sampled(group):
    """What a DataLoader gives each step and microbatch, from step 2 on."""
    ddp, data, seen = wrapped(small_model(), group), torch.arange(50), {}
    batches = iter(DataLoader(data, batch_sampler=MicrobatchSampler(data, 2, 10, start_step=2, group=group)))
    for step in range(2, 5):
        for index in ddpsim.microbatches(ddp, 10, step=step):
            seen[step, index] = next(batches).tolist()
            ddp(torch.randn(2, 16)).sum().backward()
    return seen


def most_copies_held(group):
    """Counts live tensors of one gradient's odd size, at the end of each of 32 microbatches."""
    ddp, copies, seen = wrapped(GivenGradients([torch.ones(1013)]), group), [], []

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor) and result.shape == (1013,):
                seen.append(weakref.ref(result.untyped_storage()))
            return result

    given = torch.ones(1013)
    with Watch():
        for _ in ddpsim.microbatches(ddp, 32):
            ddp([given]).backward()
            alive = {storage.data_ptr() for reference in seen if (storage := reference()) is not None}
            copies.append(len(alive | {ddp.module.weights[0].grad.data_ptr()}))
    return max(copies[:-1])


def batch_norm_warnings(group):
    model = nn.Sequential(nn.Linear(16, 4), nn.BatchNorm1d(4))
    training, frozen = wrapped(model, group), wrapped(copy.deepcopy(model).eval(), group)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for ddp in (training, training, frozen):
            run_loop(ddp)
    return [str(warning.message) for warning in caught if warning.category is ddpsim.DdpsimWarning]


def with_synced_norm(group):
    ddp = wrapped(small_model(), group)
    ddp.module.append(nn.SyncBatchNorm(4))  # afterwards, because DDP refuses it on the CPU
    return ddp


def refusals(group):
    ddp = wrapped(small_model(), group)
    stock = DistributedDataParallel(small_model(), process_group=group)
    return {
        "stock": refusal(lambda: ddpsim.microbatches(stock, 8)),
        "module": refusal(lambda: ddpsim.microbatches(ddp.module, 8)),
        "too few": refusal(lambda: ddpsim.microbatches(ddp, 1)),
        "synced norm": refusal(lambda: ddpsim.microbatches(with_synced_norm(group), 7)),
        "none": refusal(lambda: ddpsim.microbatches(ddp, 0)),
        "step": refusal(lambda: ddpsim.microbatches(ddp, 8, step=-1)),
        "seed": refusal(lambda: ddpsim.microbatches(ddp, 8, seed=0.5)),
        "no backward": refusal(lambda: list(ddpsim.microbatches(ddp, 8))),
        "no last backward": refusal(lambda: list(ddpsim.microbatches(ddp, 2))),
        "two backwards": refusal(lambda: run_loop(ddp, 2, lambda index: ddp(torch.ones(16)).sum().backward())),
        "static graph": refusal(lambda: run_loop(wrapped(small_model(), group, static_graph=True))),
    }


def on_each_rank():
    groups = {size: last_ranks(size) for size in (8, 6, 4, 3, 2, 1)}
    results = {}
    for size, group in groups.items():
        for total in (total for total, sizes in SPLITS.items() if group and size in sizes):
            if total in (8, 12):
                results["weights", total, size] = train(*with_optimizer(), group, total, range(20))
            for mode in MODES:
                results[mode, total, size] = accumulated_gradients(group, total, mode)
    for total in (10, 12):
        results["alone", total] = losing_ranks([groups[1]] * 3, total, ["ddp"] * 3)
        for strategies in STRATEGIES:
            results[strategies, total] = losing_ranks([groups[4], groups[3], groups[2]], total, strategies)
    if groups[4]:
        model, optimizer = with_optimizer()
        results["halfway"] = train(model, optimizer, groups[4], 8, range(10))
    if pair := groups[2]:
        results["resumed"] = train(*copy.deepcopy((model, optimizer)), pair, 8, range(10, 20), resumed=True)
        results["resumed without step"] = train(*copy.deepcopy((model, optimizer)), pair, 8, range(10, 20))
        results |= refusals(pair) | {
            "randomness": randomness(pair),
            "exits": survives_early_exits(pair),
            "buckets": buckets_by_microbatch(pair),
            "rounds": rounds_by_microbatch(pair),
            "advice": advice(pair),
            "batch norm": batch_norm_warnings(pair),
        }
    results |= {("sampled", size): sampled(groups[size]) for size in (4, 3) if groups[size]}
    if groups[1]:
        results["copies"] = most_copies_held(groups[1])
    return results


@pytest.fixture(scope="module")
def results():
    return run_on_ranks(on_each_rank, nproc=8, device="cpu")


@pytest.mark.parametrize("total", [8, 12])
def test_twenty_steps_with_dropout_end_in_the_same_weights_at_every_world_size(results, total):
    weights = [found for size in SPLITS[total] for found in answers(results, ("weights", total, size))]
    assert len(weights) == sum(SPLITS[total])
    assert len(set(weights)) == 1
    assert weights[0] not in (digest(small_model().parameters()), *answers(results, "halfway"))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("total", SPLITS)
def test_gradients_are_the_reference_mean_over_all_microbatches(results, total, mode):
    expected = expected_gradients(total, unused=mode in ("unused", "sharded"))
    for size in SPLITS[total]:
        assert answers(results, (mode, total, size)) == [{expected}] * size


def test_a_job_resumes_on_another_number_of_ranks_if_it_passes_its_step(results):
    uninterrupted = answers(results, ("weights", 8, 1))[0]
    assert answers(results, "resumed") == [uninterrupted] * 2
    assert uninterrupted not in answers(results, "resumed without step")


@pytest.mark.parametrize("strategies", STRATEGIES, ids="-".join)
@pytest.mark.parametrize("total", [10, 12])
def test_four_then_three_then_two_ranks_that_change_strategy_end_as_one_rank_does(results, total, strategies):
    *_, alone = answers(results, ("alone", total))
    assert alone is not None
    assert answers(results, (strategies, total))[-2:] == [alone] * 2


def test_randomness_depends_on_seed_step_and_index_and_is_restored(results):
    ranks = answers(results, "randomness")
    assert [list(draws["first"]) for draws in ranks] == [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert all(draws["restored"] and draws["first"] == draws["again"] for draws in ranks)
    assert len({v for draws in ranks for name in ("first", "second", "seed") for v in draws[name].values()}) == 24


def test_early_exits_leave_the_model_usable(results):
    for held in answers(results, "exits"):
        assert all(held.values()), held


def test_only_the_last_microbatch_communicates_and_does_so_inside_its_backward(results):
    assert answers(results, "buckets") == [[0, 0, 0, 1]] * 2


def test_once_the_buckets_are_known_a_piece_goes_ahead_as_soon_as_it_is_complete(results):
    assert answers(results, "rounds") == [[0, 0, 0, 0, 0, 0, 0, 1, 1]] * 2


def test_an_awkward_total_warns_once_on_one_rank(results):
    (message,), none = answers(results, "advice")
    assert not none
    assert "1.5 times the usual bytes" in message
    assert "total of 4 or 8" in message


@pytest.mark.parametrize("size", [4, 3])
def test_a_data_loader_gives_each_microbatch_its_samples_whatever_the_rank(results, size):
    alone = MicrobatchSampler(range(50), 2, 10)
    seen = {key: samples for rank in answers(results, ("sampled", size)) for key, samples in rank.items()}
    assert seen == {(step, index): alone.samples(step, index) for step in range(2, 5) for index in range(10)}


def test_it_holds_a_logarithmic_number_of_gradient_copies(results):
    assert 4 <= answers(results, "copies")[0] <= 5 + 1


def test_running_statistics_warn_once(results):
    first, *others = answers(results, "batch norm")
    assert len(first) == 1
    assert first[0].startswith("forward updates the buffer '1.running_mean'")
    assert not any(others)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("stock", "ddpsim.wrap(model, deterministic=True)"),
        ("module", "this Sequential is not in"),
        ("too few", "total is 1 on 2 ranks, but every rank needs a microbatch"),
        ("synced norm", "use a multiple of 2"),
        ("none", "total is 0"),
        ("step", "step is -1"),
        ("seed", "seed is 0.5"),
        ("no backward", "0 times"),
        ("no last backward", "0 times"),
        ("two backwards", "2 times"),
        ("static graph", "leave static_graph out"),
    ],
)
def test_refusals(results, case, message):
    assert all(text.startswith("InputError") and message in text for text in answers(results, case))
