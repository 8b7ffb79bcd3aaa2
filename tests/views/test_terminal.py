import io
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from rich.console import Console

import ddpsim
import view_samples as samples
from ddpsim.data.clocks import HostTimes
from ddpsim.data.curve import Curve
from ddpsim.data.workload import TracedRun
from ddpsim.units import format_seconds
from ddpsim.views.describe_results import describe_plan
from ddpsim.views.terminal import renderable, rows_table, sweep_table


@pytest.fixture(scope="module")
def plan():
    cluster = samples.cluster(assumed=("contention",), uncertainty=0.25, notes=("Mind the gap.",))
    return samples.plan(replace(samples.workload(), origin="estimate"), cluster)


def printed(value, width=80, **options):
    console = Console(file=io.StringIO(), width=width, **options)
    console.print(value)
    return console.file.getvalue()


def every_value(plan):
    return [plan.workload, plan.cluster, plan, ddpsim.simulate(plan.workload, plan.cluster), samples.validation(plan)]


def line_starting(text, start):
    return next(line for line in text.splitlines() if line.startswith(start))


@pytest.mark.parametrize("width", [30, 80, 300])
@pytest.mark.parametrize("terminal", [False, True])
def test_the_line_to_paste_is_whole_at_any_width(plan, width, terminal):
    plan = replace(plan, settings=plan.settings.with_caps(bucket_cap_mb_list=[k / 3 for k in range(1, 20)]))
    assert plan.code() in printed(plan, width, force_terminal=terminal)


def test_a_plan_shows_its_rivals_their_losses_and_its_caveats(plan):
    text = str(plan)
    assert plan.code() in text.splitlines()
    for baseline in plan.baselines:
        assert format_seconds(baseline.step_s) in line_starting(text, baseline.name)
    assert f"{plan.stressed_s['compute'] / plan.step_s - 1:+.1%}" in line_starting(text, "plan")
    assert format_seconds(plan.lower_bound_s) in line_starting(text, "lower bound")
    flowing = " ".join(text.split())
    assert f"should take {' to '.join(map(format_seconds, plan.step_range_s))}" in flowing
    for expected in (plan.verdict, plan.limit, plan.switches[0].change, *plan.assumptions, "the gap"):
        assert expected in flowing


def test_notes_can_be_left_out(plan):
    assert "Mind the gap." not in printed(renderable(plan, notes=False))


def test_nothing_is_cropped_at_80_columns(plan):
    rows = ddpsim.sweep(samples.workload(), samples.cluster(), bandwidths=[0.5, 1], latencies=[1, 2])
    whole = (plan.code(), samples.validation(plan).headline[0])
    for value in [*every_value(plan), sweep_table(rows)]:
        text = printed(value)
        assert "…" not in text
        assert all(len(line) <= 80 for line in text.splitlines() if line not in whole)
    assert "bandwidth 0.5, latency 2" in text
    assert text.count("default") == 4


def test_many_buckets_are_elided():
    text = str(ddpsim.simulate(samples.workload(1000), samples.cluster(), bucket_cap_mb=1e-6))
    assert len(text.splitlines()) < 25
    assert "990 more" in text
    assert line_starting(text, "999")


def test_a_validation_shows_errors_digests_and_failures(plan):
    digests = {"plan": ("a" * 64, "b" * 64), "default": ("c" * 64, "d" * 64)}
    validation = samples.validation(plan, digests=digests, failures=("rank 1 differs",))
    text, trial = printed(validation), validation.trial("plan")
    for expected in (format_seconds(trial.predicted_s), format_seconds(trial.interval_s[1]), f"{trial.error:+.1%}"):
        assert expected in line_starting(text, "plan")
    for expected in ("Failed", "rank 1 differs", "NOT the same", f"{trial.speedup:.3f}x", *(c * 64 for c in "abcd")):
        assert expected in text


def test_a_validation_opens_with_the_measurement_and_its_noise(plan):
    validation = samples.validation(plan, noise=0.2, layout_matches=None)
    first, second, *_ = (text := printed(validation, 80)).splitlines()
    assert first == validation.headline[0]
    assert "noisy" in first
    assert "prediction" in second
    assert "not checked" in line_starting(text, "Buckets")
    assert "proves little" in line_starting(printed(validation, 200), "Bits")


def test_tables_with_different_winners_say_why(plan):
    validation = samples.validation(plan)
    default, planned = validation.trials
    rival = replace(planned, name="best single cap", measured_s=planned.measured_s * 0.99, speedup=1.0)
    validation = replace(validation, trials=(default, rival, planned))
    assert validation.winners_note in " ".join(printed(validation).split())


@pytest.mark.parametrize(
    ("speedup", "opening", "pasted"),
    [(1.2, "The prediction: ", True), (1.0, "A prediction that this run did not", True), (0.5, "Do not use", False)],
)
def test_a_measurement_outranks_the_plans_own_verdict(plan, speedup, opening, pasted):
    validation = samples.validation(plan)
    timed = replace(validation.trial("plan"), speedup=speedup, speedup_interval=(speedup - 0.01, speedup + 0.01))
    described = describe_plan(plan, replace(validation, trials=(validation.trial("default"), timed)))
    assert described.headline[0].startswith(opening)
    assert bool(described.code) == pasted


def test_nothing_to_change_means_nothing_to_paste():
    free = ddpsim.Cluster(world_size=8, all_reduce=Curve())
    text = str(samples.plan(network=free))
    assert "Change nothing" in text
    assert "DistributedDataParallel(" not in text
    text = " ".join(str(ddpsim.plan(samples.workload(), free, deterministic=True)).split())
    assert "(deterministic=True) still needs ddpsim's wrapper: ddpsim.wrap(" in text


def test_a_step_shows_its_range_its_host_its_memory_and_its_gathers():
    text = str(samples.two_clock_step())
    assert "should take 95.0 ms to 120.0 ms" in text
    assert "45.0 ms" in line_starting(text, "Host busy")
    assert "3 GiB" in line_starting(text, "Peak memory")
    assert line_starting(text, "Activations").split()[:4] == ["Activations", "2", "GiB", "66.7%"]
    assert text.index("All-gathers in launch order") < text.index("Reduce-scatters in launch order")


def test_a_workload_shows_both_clocks():
    text = str(replace(samples.workload(), host=HostTimes(forward_s=0.055, backward_s=0.011)))
    assert line_starting(text, "Forward").split() == ["Forward", "40.0", "ms", "55.0", "ms"]


def test_a_cluster_says_which_collectives_are_assumed():
    cluster = samples.cluster(all_gather=Curve(latency_s=0.0123))
    header, _, first, *_ = str(cluster).partition("sharded strategies\n")[2].splitlines()
    assert header.split() == ["Size", "Reduce-scatter", "(assumed)", "All-gather"]
    assert first.endswith(f"{format_seconds(cluster.collective_s('reduce_scatter', 1024))}     12.3 ms")


def test_a_traced_step_is_accounted_for_with_bars():
    text = str(samples.traced_workload())
    assert line_starting(text, "Compute").split() == ["Compute", "128.0", "ms", "64.0%", "#" * 19]
    assert "200.0 ms" in line_starting(text, "In all")
    assert 'style="width: 64.0%"' in samples.traced_workload()._repr_html_()


def test_a_traced_workload_shows_the_traced_step_beside_the_simulated_one():
    workload = samples.workload()
    sizes = tuple(bucket.size_bytes for bucket in ddpsim.simulate(workload, samples.cluster()).buckets)
    traced = TracedRun(step_s=0.1425, world_size=8, bucket_sizes_bytes=sizes, all_reduce_s=(0.002,) * len(sizes))
    text = str(replace(workload, traced=traced))
    assert "142.5 ms on 8 ranks" in line_starting(text, "Traced step")
    assert "%" in line_starting(text, "Simulated step")
    assert f"{sizes[1]:,}" in text
    assert "Traced step" in str(replace(workload, traced=TracedRun(step_s=0.1425)))  # not of DDP, so no buckets


@pytest.mark.parametrize(
    ("name", "shown"), [("[red]x", "[red]x"), (":smile:", ":smile:"), ("a\x1b[2J\n", r"a\x1b[2J\n")]
)
def test_names_stay_text(name, shown):
    plan = samples.plan(samples.workload(name=name, first=name), samples.cluster(name=name, notes=(name,)))
    for value in [*every_value(plan), rows_table([{"name": name}], name)]:
        text = printed(value, 200)
        assert shown in text
        assert "\x1b" not in text


def test_printing_loads_neither_plotly_nor_jinja():
    code = "import sys, view_samples; str(view_samples.plan()); print({'plotly', 'jinja2', 'torch'} & {*sys.modules})"
    result = subprocess.run(
        [sys.executable, "-c", code], cwd=Path(samples.__file__).parent, capture_output=True, text=True, timeout=120
    )
    assert result.stdout.strip() == "set()", result.stderr
