"""Results for other programs: the JSON objects that `--json` prints, and CSV that runs nothing in a spreadsheet."""

import csv
import io
from collections.abc import Mapping, Sequence
from typing import Any

from ddpsim.data.advice import Advice, Option
from ddpsim.data.plan import Plan
from ddpsim.data.timeline import Timeline
from ddpsim.data.validation import Validation
from ddpsim.errors import printable
from ddpsim.formats.files import PathLike, write_text

_FORMULA_STARTS = ("=", "+", "-", "@")


def _fields(value: object, *names: str) -> dict[str, Any]:
    return {name: getattr(value, name) for name in names}


def _step_document(step: Timeline | Plan) -> dict[str, Any]:
    return _fields(step, "strategy", "step_s", "step_range_s", "peak_memory_bytes")


def _collectives_document(step: Timeline | Plan) -> dict[str, Any]:
    fields = ("params", "size_bytes", "ready_s", "start_s", "end_s")
    lists = {"buckets": step.buckets, "gathers": step.gathers}
    return {key: [_fields(each, *fields) for each in lists[key]] for key in lists}


def timeline_document(timeline: Timeline) -> dict[str, Any]:
    return {
        **_step_document(timeline),
        "p95_step_s": timeline.p95_step_s,
        "communication_s": timeline.communication_s,
        "exposed_s": timeline.exposed_s,
        "overlap": timeline.overlap,
        **_collectives_document(timeline),
        "notes": timeline.notes,
    }


def plan_document(plan: Plan) -> dict[str, Any]:
    return {
        **_step_document(plan),
        "default_step_s": plan.default_step_s,
        "lower_bound_s": plan.lower_bound_s,
        "ddp_kwargs": plan.settings.stock_ddp_kwargs(plan.workload),
        "code": plan.code(),
        "fits": plan.fits,
        "deterministic": plan.deterministic,
        "world_size": plan.cluster.world_size,
        "verdict": plan.verdict,
        "limit": plan.limit,
        "stressed_s": dict(plan.stressed_s),
        "baselines": [vars(baseline) | {"stressed_s": dict(baseline.stressed_s)} for baseline in plan.baselines],
        "switches": [_fields(switch, "change", "step_s", "caveat") for switch in plan.switches],
        **_collectives_document(plan),
        "notes": plan.notes,
    }


def _option_document(option: Option) -> dict[str, Any]:
    document = _step_document(option.plan) | _fields(option, "fits", "efficiency", "samples_per_s", "tokens_per_s")
    of_recipe = _fields(option, "recipe", "mfu", "hours", "gpu_hours")
    return document | {name: value for name, value in of_recipe.items() if value is not None}


def advice_document(advice: Advice) -> dict[str, Any]:
    return {
        "verdict": advice.verdict,
        "best": advice.best and advice.best.strategy,
        "code": advice.best and advice.code_of(advice.best),
        "world_size": advice.cluster.world_size,
        "memory_bytes": advice.limit and advice.limit.memory_bytes,
        "usable_bytes": advice.limit and advice.limit.usable_bytes,
        "options": [_option_document(option) | {"code": advice.code_of(option.plan)} for option in advice.options],
        "levers": [_fields(lever, "change", "step_s", "step_range_s", "speedup", "cost") for lever in advice.levers],
        "remedies": advice.remedies,
        "notes": advice.notes,
    }


def validation_document(validation: Validation) -> dict[str, Any]:
    trial_fields = ("name", "predicted_s", "measured_s", "interval_s", "error", "speedup", "speedup_interval")
    fields = ("outcome", "passed", "failures", "world_size", "backend", "link", "rounds", "rival", "stock", "noise")
    checks = ("gradients_match", "weights_match", "layout_matches", "digests", "not_checked")
    return {name: getattr(validation, name) for name in (*fields, *checks, "notes")} | {
        "worst_error": validation.worst_trial.error,
        "trials": [{name: getattr(trial, name) for name in trial_fields} for trial in validation.trials],
    }


def csv_text(rows: Sequence[Mapping[str, object]]) -> str:
    """Numbers keep every digit. Text that would be read as a formula gets a leading apostrophe."""
    keys = list(dict.fromkeys(key for row in rows for key in row))
    text = io.StringIO()
    # All text is quoted, so that a spreadsheet set to another separator starts no new cell inside a name.
    writer = csv.writer(text, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(map(_inert, keys))
    writer.writerows([_inert(row.get(key)) for key in keys] for row in rows)
    return text.getvalue()


def save_csv(rows: Sequence[Mapping[str, object]], path: PathLike) -> None:
    write_text(path, csv_text(rows))


def _inert(value: object) -> object:
    if not isinstance(value, str):
        return value
    text = printable(value)
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text
