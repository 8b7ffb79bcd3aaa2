"""Values for the tests of the views."""

from dataclasses import replace

import ddpsim
from ddpsim.data.curve import Curve
from ddpsim.data.overheads import DdpCosts
from ddpsim.data.timeline import Bucket, Span
from ddpsim.data.validation import Trial
from ddpsim.data.workload import Gradient, StepBreakdown, TracedRun
from ddpsim.planner.planning import quiet_plan
from ddpsim.strategies import parse_settings

MIB = 2**20
HOSTILE = "</script><b>x"


def workload(count=24, name="model", first="head.weight"):
    sizes = [(1 + 7 * i % 5) * 48 * MIB // count + 4 * i for i in range(count)]
    names = [first, *(f"blocks.{count - i}.mlp.weight" for i in range(1, count))]
    gradients = [
        Gradient(name=names[i], size_bytes=sizes[i], ready_s=0.08 * share, needed_s=0.04 * (1 - share))
        for i, share in enumerate((i + 1) / count for i in range(count))
    ]
    return ddpsim.Workload(name=name, forward_s=0.04, backward_s=0.08, optimizer_s=0.008, gradients=gradients)


def cluster(name="network", **fields):
    points = tuple((2**k, 2e-4 + 2**k * 4e-10) for k in range(10, 29, 2))
    copy = Curve(latency_s=2e-6, seconds_per_byte=2e-11)
    costs = DdpCosts(copy_in=copy, copy_back=copy)
    return ddpsim.Cluster(name=name, world_size=8, all_reduce=Curve(points=points), ddp_costs=costs, **fields)


def plan(model=None, network=None, strategy=None, **keywords):
    return quiet_plan(model or workload(), network or cluster(), parse_settings(strategy, keywords))


def two_clock_step():
    """A sharded step of 100 ms, written by hand, whose host starts 5 ms early."""
    one = {"params": ("head.weight",), "size_bytes": MIB}
    return ddpsim.Timeline(
        strategy="sharded",
        step_s=0.1,
        step_range_s=(0.095, 0.12),
        peak_memory_bytes=3 * 2**30,
        memory={"weights": ((0, 2**30),), "activations": ((0, 0), (0.03, 2**31), (0.03, 2**30), (0.08, 0))},
        gathers=(Bucket(**one, ready_s=0, start_s=0, end_s=0.02),),
        buckets=(Bucket(**one, ready_s=0.06, start_s=0.06, end_s=0.09),),
        spans=(Span("forward", 0.005, 0.03), Span("backward", 0.03, 0.08), Span("optimizer", 0.09, 0.1)),
        host_spans=(Span("forward", -0.005, 0.01), Span("backward", 0.01, 0.04)),
    )


def traced_workload():
    parts = StepBreakdown(compute_s=0.128, exposed_s=0.03, waiting_s=0.012, host_s=0.02, ddp_s=0.006, data_s=0.004)
    return replace(workload(), traced=TracedRun(step_s=0.2, breakdown=parts))


def validation(planned, **fields):
    """Its measurements are a simulation of a slower link."""
    trials = []
    for name, layout in (("default", None), ("plan", planned)):
        predicted, slower = (
            replace(ddpsim.simulate(planned.workload, planned.cluster.scaled(bandwidth=factor), layout), name=name)
            for factor in (1, 0.8)
        )
        speedup = trials[0].measured_s / slower.step_s if trials else 1.0
        trials.append(
            Trial(
                name=name,
                measured_s=slower.step_s,
                interval_s=(slower.step_s * 0.99, slower.step_s * 1.01),
                speedup=speedup,
                speedup_interval=(speedup - 0.01, speedup + 0.01),
                predicted=predicted,
                measured=replace(slower, measured=True),
            )
        )
    passing = {
        "gradients_match": True,
        "layout_matches": True,
        "digests": {"plan": ("ab" * 32,) * 2, "default": ("ab" * 32,) * 2},
    }
    return ddpsim.Validation(
        name=planned.workload.name, world_size=2, backend="gloo", rounds=6, trials=tuple(trials), **passing | fields
    )
