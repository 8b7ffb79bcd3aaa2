"""The terminal, JSON, notebooks and the report give one short answer, and never a plan that does not fit."""

import html
import io
import json
import re
import sys
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import replace
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ddpsim
from ddpsim import figures
from ddpsim.cli.app import main
from ddpsim.data.curve import Curve
from ddpsim.data.model import GpuSpec
from ddpsim.data.overheads import DdpCosts
from ddpsim.planner.verdicts import recommended, title_of
from ddpsim.units import format_seconds
from ddpsim.views import report
from generated import blocks_workload, textbook

MIB = 2**20
NOTES = tuple(f"Warning {i} is about as long as a real one, which takes two lines and more. " * 2 for i in range(8))


@pytest.fixture(scope="module", autouse=True)
def no_figures():
    with patch.object(report, "_figures", return_value=()), patch.object(report, "get_plotlyjs", return_value=""):
        yield


def command(*arguments):
    out, err = io.StringIO(), io.StringIO()
    argv, columns = patch.object(sys, "argv", ["ddpsim", *map(str, arguments)]), patch.dict("os.environ", COLUMNS="80")
    with argv, columns, redirect_stdout(out), redirect_stderr(err), pytest.raises(SystemExit) as ended:
        main()
    assert ended.value.code == 0, err.getvalue()
    return out.getvalue(), err.getvalue()


def headline_of(page):
    return html.unescape(re.search('<p class="verdict">(.*)</p>', page)[1])


@pytest.mark.slow
@settings(max_examples=40)
@given(
    blocks=st.integers(2, 12),
    activation_mib=st.integers(0, 16),
    optimizer_s=st.sampled_from([0.0, 0.001, 0.02]),
    latency_s=st.sampled_from([1e-5, 1e-3, 1e-2]),
    seconds_per_byte=st.sampled_from([1e-11, 1e-9, 1e-8]),
    uncertainty=st.sampled_from([0.0, 0.2]),
    memory_share=st.sampled_from([0.1, 0.45, 0.8, 2.0]),
    notes=st.sampled_from([(), NOTES]),
)
def test_every_screen_gives_the_same_short_recommendation_and_it_fits(tmp_path_factory, **case):
    check_every_screen(tmp_path_factory.mktemp("advice"), **case)


@pytest.mark.parametrize("memory_share", [0.1, 0.4])
def test_so_they_do_with_many_warnings_and_little_memory(tmp_path, memory_share):
    check_every_screen(tmp_path, 8, 1, 0.02, 1e-5, 1e-9, 0.2, memory_share, NOTES)


def check_every_screen(
    folder, blocks, activation_mib, optimizer_s, latency_s, seconds_per_byte, uncertainty, memory_share, notes
):
    workload = blocks_workload(blocks, 8 * MIB, activation_bytes=activation_mib * MIB, optimizer_s=optimizer_s)
    cluster = textbook(latency_s, seconds_per_byte, uncertainty=uncertainty, notes=notes)
    workload.save(folder / "w.json")
    cluster.save(folder / "c.json")
    memory_mib = round(memory_share * blocks * (40 + activation_mib)) + 1
    question = (folder / "w.json", folder / "c.json", "--memory", f"{memory_mib}MiB")

    advice = ddpsim.advise(workload, cluster, memory_bytes=memory_mib * MIB)
    out, err = command("advise", *question, "-o", folder / "advice.html")
    document = json.loads(command("advise", *question, "--json")[0])
    command("report", *question, "-o", folder / "report.html")
    pages = [(folder / name).read_text(encoding="utf-8") for name in ("advice.html", "report.html")]

    assert document["verdict"] == advice.verdict
    assert {headline_of(page) for page in [*pages, advice._repr_html_()]} == {advice.verdict}
    for text in (out, str(advice), command("advise", *question, "--verbose")[0]):
        assert advice.verdict in " ".join(text.split())
    assert len((out + err).splitlines()) <= 30 >= len(str(advice).splitlines())
    assert all(note in pages[0] for note in notes)

    fitting = {each["strategy"]: each for each in document["options"] if each["fits"]}
    if not fitting:
        assert (advice.best, document["best"], document["code"]) == (None, None, None)
        assert advice.verdict.startswith("Nothing fits")
        return
    best = fitting[document["best"]]
    assert best["peak_memory_bytes"] <= document["usable_bytes"]
    assert min(each["step_s"] for each in fitting.values()) >= 0.97 * best["step_s"]
    assert advice.verdict.startswith(f"Use {title_of(best['strategy'])}")
    assert all(each["code"] in html.unescape(pages[0]) for each in document["options"])
    figures.write_report(advice.best, folder / "plan.html")
    assert not headline_of((folder / "plan.html").read_text(encoding="utf-8")).startswith(("DDP is", "This plan"))


def test_a_gain_that_cannot_be_resolved_goes_to_ddp_and_then_to_fsdp():
    cluster = textbook(uncertainty=0.5)
    plans = [ddpsim.plan(blocks_workload(), cluster, strategy=name) for name in ("ddp", "sharded", "fsdp")]

    def choice(*steps_s):
        timed = (
            replace(plan, step_s=s, step_range_s=(0.8 * s, 1.2 * s)) for plan, s in zip(plans, steps_s, strict=True)
        )
        return recommended(timed).strategy

    assert choice(1.0, 0.98, 0.98) == "ddp"
    assert choice(1.0, 0.90, 0.92) == "fsdp"
    assert choice(1.0, 0.90, 0.95) == "sharded"


def test_a_plan_that_does_not_fit_says_so_first_and_prints_no_code():
    workload = blocks_workload(16, 8 * MIB, gpu=GpuSpec(memory_bytes=300 * MIB))
    too_large, fsdp = (ddpsim.plan(workload, textbook(0.01, 1e-12), strategy=name) for name in ("ddp", "fsdp"))
    assert too_large.verdict.startswith("This plan does not fit")
    assert too_large.code() not in str(too_large)
    assert fsdp.step_s > too_large.step_s
    assert fsdp.verdict.startswith("Use FSDP2")


def test_the_range_beside_an_advised_switch_is_that_of_the_step_with_it():
    cluster = textbook(1e-6, 1e-12, uncertainty=0.1, ddp_costs=DdpCosts(copy_back=Curve(seconds_per_byte=1e-9)))
    plan = ddpsim.plan(blocks_workload(spread=0.05), cluster)
    [switch] = plan.switches
    assert f"set {switch.change}" in plan.verdict
    low, high = (seconds * switch.step_s / plan.step_s for seconds in plan.step_range_s)
    assert high < plan.step_s
    assert f"{format_seconds(low)} to {format_seconds(high)}" in " ".join(str(plan).split())


@pytest.mark.parametrize("keywords", [{"compression": "bf16"}, {"reduce_dtype": "bfloat16"}])
def test_all_strategies_reduce_in_16_bits_when_one_is_asked_to(keywords):
    for option in ddpsim.advise(blocks_workload(), textbook(), **keywords).options:
        assert sum(bucket.sent_bytes or 0 for bucket in option.plan.buckets) == 2 * 10**6, option.strategy


def test_ddp_is_left_out_for_a_workload_with_master_weights():
    advice = ddpsim.advise(blocks_workload(param_dtype="bfloat16"), textbook())
    assert [option.strategy for option in advice.options] == ["sharded", "fsdp"]
    assert "bfloat16" in advice.best.code()
    assert "DDP was left out" in str(advice)
