"""The commands that work from files and presets. They import torch only to estimate a MODEL or to size a job."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import ddpsim
from ddpsim.cli import options as opt
from ddpsim.cli.inputs import Goal, Inputs, Reader, WhatIf, with_traced_buckets
from ddpsim.cli.options import Setup, with_flag_groups
from ddpsim.cli.output import check_outputs, held_warnings, print_json, print_rich, show, show_short, tell, warn_of
from ddpsim.data.advice import Advice
from ddpsim.data.plan import Plan
from ddpsim.data.workload import Workload
from ddpsim.errors import warn
from ddpsim.formats.cluster_presets import CLUSTER_PRESETS
from ddpsim.formats.files import write_text
from ddpsim.formats.native import to_document
from ddpsim.formats.results import advice_document, plan_document, save_csv, timeline_document
from ddpsim.formats.workload_presets import WORKLOAD_PRESETS
from ddpsim.planner import advisor
from ddpsim.strategies.simulation import simulate_traced
from ddpsim.views.describe_advice import describe_advice, describe_advice_in_full
from ddpsim.views.terminal import renderable, rows_table, sweep_table

PlanFile = Annotated[Path | None, Option("--plan", metavar="FILE", help="Use this plan's strategy and buckets.")]


@with_flag_groups
def advise(
    inputs: Inputs,
    setup: Setup,
    what_if: WhatIf,
    goal: Goal,
    memory: opt.Memory = None,
    output: Annotated[Path | None, Option("--output", "-o", metavar="FILE", help="Write the best plan.")] = None,
    report: Annotated[Path | None, Option("--report", metavar="FILE.html", help="Write the advice as a page.")] = None,
    script: Annotated[
        Path | None, Option("--script", metavar="FILE.py", help="Write a MODEL's whole training script, as a new file.")
    ] = None,
    verbose: opt.Verbose = False,
    as_json: opt.Json = False,
    torch_version: opt.TorchVersion = None,
) -> None:
    """Which strategy to use, whether it fits, how fast it will be, and what else would help."""
    check_outputs(output, report, script, inputs=inputs.paths)
    if script and not inputs.names_model(inputs.workload):
        raise ddpsim.InputError(f"--script is for a Hugging Face model, and {inputs.workload} is not one; leave it out")
    if script and (script.exists() or script.resolve() in [each.resolve() for each in (output, report) if each]):
        raise ddpsim.InputError(f"--script would overwrite {script}; give a new file's name")
    if output and report and output.resolve() == report.resolve():
        raise ddpsim.InputError(f"-o and --report both name {output}; give each a file of its own")
    pages, plan_file = ([output, report], None) if _is_page(output) else ([report], output)
    with held_warnings() as notes:
        advice = _advice(inputs, setup, what_if, memory, torch_version, goal)
    if plan_file and advice.best:
        advice.best.save(plan_file)
    elif plan_file:
        notes.insert(0, f"{plan_file} was not written, because no plan fits")
    for page in filter(None, pages):
        _write_page(advice, page)
    next_steps = _next_steps(advice, plan_file, [*filter(None, pages)])
    if script and advice.code:
        write_text(script, f"{advice.code}\n")
        next_steps.insert(0, f"Wrote {script}.")
    elif script:
        notes.insert(0, f"{script} was not written, because no plan fits")
    elif advice.code and not verbose:
        next_steps[-1] = "Add --script train.py for the whole script, or --report advice.html."
    if not as_json and not verbose:
        show_short(replace(describe_advice(advice), next_steps=next_steps), notes)
        return
    warn_of(notes)
    if as_json:
        print_json(advice_document(advice))
    else:
        print_rich(renderable(replace(describe_advice_in_full(advice), next_steps=next_steps), notes=False))


def _advice(
    inputs: Inputs, setup: Setup, what_if: WhatIf, memory: str | None, torch_version: str | None, goal: Goal
) -> Advice:
    memory_bytes, keywords = opt.size_bytes("--memory", memory), setup.keywords()
    if inputs.names_model(inputs.workload):
        keywords |= (
            inputs.model_keywords() | vars(goal) | {"torch_version": torch_version, "memory_bytes": memory_bytes}
        )
        keywords |= {"compute_speed": what_if.compute_speed, "accumulation_steps": what_if.accumulation_steps}
        cluster = inputs.cluster_for_model().scaled(bandwidth=what_if.bandwidth, latency=what_if.latency)
        return ddpsim.advise_config(inputs.workload, cluster, **keywords)
    goal.refuse(f"is for a Hugging Face model, and {inputs.workload} is not one")
    workload, cluster = inputs.read(setup)
    keywords = with_traced_buckets(workload, keywords) | {"torch_version": torch_version}
    return advisor.advise(*what_if.applied(workload, cluster), memory_bytes=memory_bytes, **keywords)


def _next_steps(advice: Advice, plan_file: Path | None, pages: list[Path]) -> list[str]:
    written = [*([plan_file] if plan_file and advice.best else []), *pages]
    steps = [f"Wrote {' and '.join(map(str, written))}."] if written else []
    if advice.best and plan_file:
        steps.append("To measure your own script: ddpsim tune -o results -- train.py")
    elif advice.best:
        steps.append("Add -o plan.json to save the plan" + ("." if pages else ", or --report advice.html for figures."))
    return steps


def _is_page(path: Path | None) -> bool:
    return path is not None and path.suffix.lower() in (".html", ".htm")


def _write_page(subject: Advice | Plan, path: Path) -> None:
    from ddpsim.views.report import write_report  # Plotly is slow to load, and only a page needs it

    write_report(subject, path)


@with_flag_groups
def plan(
    inputs: Inputs,
    setup: Setup,
    what_if: WhatIf,
    strategy: opt.Strategy = None,
    output: opt.Output = None,
    as_json: opt.Json = False,
    torch_version: opt.TorchVersion = None,
) -> None:
    """Find the best buckets, and compare them with DDP's default."""
    check_outputs(output, inputs=inputs.paths)
    workload, cluster = inputs.read(setup)
    keywords = with_traced_buckets(workload, setup.keywords(strategy))
    result = ddpsim.plan(*what_if.applied(workload, cluster), torch_version=torch_version, **keywords)
    if output and _is_page(output):
        _write_page(result, output)
    elif output:
        result.save(output)
    show(result, plan_document, as_json=as_json)


@with_flag_groups
def simulate(
    inputs: Inputs,
    setup: Setup,
    what_if: WhatIf,
    strategy: opt.Strategy = None,
    plan_file: PlanFile = None,
    bucket_cap_mb: Annotated[float | None, Option("--bucket-cap-mb", metavar="X", help="Use one cap.")] = None,
    trace: Annotated[Path | None, Option("--trace", metavar="FILE", help="Write the step for Perfetto.")] = None,
    jitter: Annotated[bool, Option("--jitter", help="Let ranks vary by the profile's own spread.")] = False,
    slow_rank: Annotated[
        list[str] | None, Option("--slow-rank", metavar="RANK=FACTOR", help="A rank that computes longer.")
    ] = None,
    seed: Annotated[int, Option("--seed", metavar="N", help="For --jitter.")] = 0,
    as_json: opt.Json = False,
) -> None:
    """Simulate one step, with DDP's default buckets unless told otherwise."""
    if plan_file and bucket_cap_mb is not None:
        raise ddpsim.InputError("--plan and --bucket-cap-mb both set the buckets; give one of them")
    keywords = setup.keywords(strategy)
    if bucket_cap_mb is not None:
        if "bucket_cap_mb" in keywords:
            warn("--bucket-cap-mb overrides --ddp bucket_cap_mb")
        keywords["bucket_cap_mb"] = bucket_cap_mb
    check_outputs(trace, inputs=[*inputs.paths, plan_file])
    timeline = ddpsim.simulate(
        *what_if.applied(*inputs.read(setup)),
        Plan.load(plan_file) if plan_file else None,
        jitter=jitter,
        slow_ranks=opt.slow_ranks(slow_rank),
        seed=seed,
        **keywords,
    )
    if trace:
        timeline.save_trace(trace)
    show(timeline, timeline_document, as_json=as_json)


@with_flag_groups
def sweep(
    inputs: Inputs,
    setup: Setup,
    strategy: opt.Strategy = None,
    caps: Annotated[str | None, Option("--caps", metavar="1,5,25", help="Bucket caps in MiB.")] = None,
    world_sizes: Annotated[str | None, Option("--world-sizes", metavar="8,64", help="Numbers of ranks.")] = None,
    bandwidths: Annotated[str | None, Option("--bandwidths", metavar="0.5,1", help="Bandwidth factors.")] = None,
    latencies: Annotated[str | None, Option("--latencies", metavar="1,2", help="Latency factors.")] = None,
    output: opt.Output = None,
    as_json: opt.Json = False,
) -> None:
    """Simulate a grid of caps, world sizes and links. -o writes the rows as CSV."""
    check_outputs(output, inputs=inputs.paths)
    axes: dict[str, Any] = {
        "caps_mb": opt.numbers("--caps", caps, float),
        "world_sizes": opt.numbers("--world-sizes", world_sizes, int),
        "bandwidths": opt.numbers("--bandwidths", bandwidths, float),
        "latencies": opt.numbers("--latencies", latencies, float),
    }
    workload, cluster = inputs.read(setup)
    rows = ddpsim.sweep(
        workload, cluster, **{name: each for name, each in axes.items() if each}, **setup.keywords(strategy)
    )
    if output:
        save_csv(rows, output)
        tell(f"Wrote {len(rows)} rows to {output}")
    if as_json:
        print_json({"rows": rows})
    elif not output:
        print_rich(sweep_table(rows))


@with_flag_groups
def report(
    inputs: Inputs,
    setup: Setup,
    what_if: WhatIf,
    goal: Goal,
    strategy: opt.Strategy = None,
    memory: opt.Memory = None,
    output: Annotated[Path, Option("--output", "-o", metavar="FILE", help="The page to write.")] = Path("report.html"),
    as_json: opt.Json = False,
    torch_version: opt.TorchVersion = None,
) -> None:
    """Write the advice, or one strategy's plan, as an HTML page that works offline."""
    check_outputs(output, inputs=inputs.paths)
    subject: Advice | Plan
    if strategy is None:
        subject = _advice(inputs, setup, what_if, memory, torch_version, goal)
        document = plan_document(subject.closest) | advice_document(subject)
    else:
        goal.refuse("is for advice, which compares all strategies, and --strategy is given")
        workload, cluster = what_if.applied(*inputs.read(setup))
        keywords = with_traced_buckets(workload, setup.keywords(strategy))
        workload = advisor.with_memory(workload, cluster, opt.size_bytes("--memory", memory))
        subject = ddpsim.plan(workload, cluster, torch_version=torch_version, **keywords)
        document = plan_document(subject)
    _write_page(subject, output)
    tell(f"Wrote {output}")
    if as_json:
        print_json(document)


@with_flag_groups
def inspect(
    file: Annotated[str, Argument(metavar="FILE", help="Any file that ddpsim reads, or a preset.")],
    reader: Reader,
    as_json: opt.Json = False,
) -> None:
    """Show what ddpsim reads from a file, and for a trace, where its step went."""
    value = reader.read_any(file)
    retraced = simulate_traced(value) if as_json and isinstance(value, Workload) else None
    extra = {"simulated_step_s": retraced.step_s} if retraced else {}
    show(value, lambda read: to_document(read) | extra, as_json=as_json)


def presets(as_json: opt.Json = False) -> None:
    """List the bundled workloads, clusters and jobs."""
    from ddpsim_torch.jobs.catalog import BUNDLED_JOBS

    tables = {"workloads": WORKLOAD_PRESETS, "clusters": CLUSTER_PRESETS, "jobs": BUNDLED_JOBS}
    if as_json:
        print_json(tables)
        return
    for title, table in tables.items():
        print_rich(rows_table([{"name": name, "source": source} for name, source in table.items()], title.title()))
