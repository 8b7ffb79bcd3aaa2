"""A strategy that only joins the registry goes through everything that needs no ranks."""

import html
import json

import pytest

import ddpsim
from command_line import run_in_process
from ddpsim import figures
from ddpsim.strategies import STRATEGIES
from generated import blocks_workload, textbook
from toy_strategy import Toy

WORKLOAD, CLUSTER = blocks_workload(), textbook(1e-3, 1e-9, world_size=4)


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setitem(STRATEGIES, "toy", Toy)


def test_it_is_simulated_planned_printed_saved_and_loaded(tmp_path):
    assert ddpsim.simulate(WORKLOAD, CLUSTER, strategy="toy", bucket_count=2).step_s == pytest.approx(0.012 + 0.006)
    plan = ddpsim.plan(WORKLOAD, CLUSTER, strategy="toy")
    assert plan.lower_bound_s <= plan.step_s == pytest.approx(0.012 + 0.005)
    assert "the toy step" in plan.verdict
    assert plan.code() in str(plan)
    plan.save(tmp_path / "plan.json")
    assert ddpsim.Plan.load(tmp_path / "plan.json") == plan
    assert ddpsim.sweep(WORKLOAD, CLUSTER, strategy="toy", caps_mb=[1])[-1]["step_s"] == plan.step_s


def test_it_is_advised_and_reported(tmp_path):
    advice = ddpsim.advise(WORKLOAD, CLUSTER, memory_bytes=2**30)
    assert advice.options[-1].strategy == "toy"
    assert "toy" in str(advice)
    assert "The toy step was left out" in str(ddpsim.advise(WORKLOAD, CLUSTER, deterministic=True))
    for subject in (advice, advice.options[-1].plan):
        figures.write_report(subject, tmp_path / "page.html")
        assert "he toy step" in html.unescape((tmp_path / "page.html").read_text(encoding="utf-8"))


def test_the_command_line_takes_it_and_its_keywords(tmp_path, capsys):
    WORKLOAD.save(tmp_path / "w.json")
    CLUSTER.save(tmp_path / "c.json")
    files = [str(tmp_path / name) for name in ("w.json", "c.json")]
    _, out, _ = run_in_process(capsys, "simulate", *files, "--strategy", "toy", "--set", "bucket_count=4", "--json")
    assert len(json.loads(out)["buckets"]) == 4
