"""A step laid out on tracks: the host, compute, one for each collective in flight, and memory.

The timeline figure draws these tracks, and `save_trace` writes them in Chrome's trace event format for Perfetto.
"""

import json
from collections.abc import Iterable
from itertools import groupby
from typing import Any, NamedTuple

from ddpsim.data.overheads import CollectiveKind, spelled
from ddpsim.data.timeline import Bucket, Span, Timeline
from ddpsim.formats.files import PathLike, write_text
from ddpsim.strategies import STRATEGIES

_ROUNDING_S = 1e-12
_HOST, _COMPUTE, _EXPOSED, _FIRST_LANE = 0, 1, 2, 3


class BucketOnTrack(NamedTuple):
    kind: CollectiveKind
    name: str
    bucket: Bucket
    lane: int
    """Collectives that run at the same time are in different lanes."""


def collectives_of(timeline: Timeline) -> list[BucketOnTrack]:
    """The reductions and then the gathers, each in launch order and in the first lane that is free when it starts."""
    reduction = STRATEGIES[timeline.strategy].reduction
    found = [BucketOnTrack(reduction, f"bucket {i}", bucket, 0) for i, bucket in enumerate(timeline.buckets)]
    found += [BucketOnTrack("all_gather", f"gather {i}", bucket, 0) for i, bucket in enumerate(timeline.gathers)]
    free_at_s: list[float] = []
    for i in sorted(range(len(found)), key=lambda i: found[i].bucket.start_s):
        start_s = found[i].bucket.start_s + _ROUNDING_S
        lane = next((lane for lane, free_s in enumerate(free_at_s) if free_s <= start_s), len(free_at_s))
        free_at_s[lane : lane + 1] = [found[i].bucket.end_s]
        found[i] = found[i]._replace(lane=lane)
    return found


def _start_of(timeline: Timeline) -> float:
    """Zero, unless the host runs ahead or a collective is left over from the step before."""
    spans = (*timeline.host_spans, *timeline.spans)
    return min([0.0, *(span.start_s for span in spans), *(b.start_s for b in timeline.buckets + timeline.gathers)])


def memory_over_time(timeline: Timeline) -> tuple[list[float], dict[str, list[int]]]:
    """Every time at which memory changes, and each part's size from then on. A time repeats for a passing peak."""
    changes: dict[tuple[float, int], dict[str, int]] = {}
    for name, levels in timeline.memory.items():
        for at_s, at_once in groupby(levels, key=lambda level: level[0]):
            for turn, (_, size_bytes) in enumerate(at_once):
                changes.setdefault((at_s, turn), {})[name] = size_bytes
    moments, sizes = sorted(changes), {name: [0] for name in timeline.memory}
    for moment in moments:
        for name, history in sizes.items():
            history.append(changes[moment].get(name, history[-1]))
    return [at_s for at_s, _ in moments], {name: history[1:] for name, history in sizes.items()}


def save_trace(timeline: Timeline, path: PathLike) -> None:
    collectives, zero_s = collectives_of(timeline), _start_of(timeline)  # Perfetto drops events before time zero

    def event(track: int, name: str, category: str, start_s: float, end_s: float) -> dict[str, Any]:
        # Both ends are rounded to Perfetto's nanoseconds first; it drops a slice that overlaps its neighbour.
        start_ns, end_ns = round((start_s - zero_s) * 1e9), round((end_s - zero_s) * 1e9)
        times_us = {"ts": start_ns / 1e3, "dur": (end_ns - start_ns) / 1e3}
        return {"ph": "X", "pid": 1, "tid": track, "name": name, "cat": category, **times_us}

    def span_events(track: int, spans: Iterable[Span]) -> list[dict[str, Any]]:
        return [event(track, f"{s.kind}: {s.label}" if s.label else s.kind, s.kind, s.start_s, s.end_s) for s in spans]

    tracks = {_HOST: "host"} if timeline.host_spans else {}
    tracks |= {_COMPUTE: "compute", _EXPOSED: "exposed communication"}
    lanes = sorted({each.lane for each in collectives})
    kinds = " and ".join(dict.fromkeys(spelled(each.kind) for each in collectives))
    tracks |= {_FIRST_LANE + lane: f"{kinds} {lane}" if len(lanes) > 1 else kinds for lane in lanes}

    events = [_name("process_name", 0, f"{timeline.name} ({'measured' if timeline.measured else 'simulated'})")]
    events += [_name("thread_name", track, name) for track, name in tracks.items()]
    events += span_events(_HOST, timeline.host_spans) + span_events(_COMPUTE, timeline.spans)
    events += [event(_EXPOSED, "exposed", "exposed", *interval) for interval in timeline.exposed]
    for kind, name, bucket, lane in collectives:
        details = {"size_bytes": bucket.size_bytes, "ready_s": bucket.ready_s, "params": bucket.params}
        events.append(event(_FIRST_LANE + lane, name, kind, bucket.start_s, bucket.end_s) | {"args": details})
    times_s, parts = memory_over_time(timeline)
    for i, at_s in enumerate(times_s):
        sizes = {name: sizes_bytes[i] for name, sizes_bytes in parts.items()}
        events.append({"ph": "C", "pid": 1, "name": "memory", "ts": max(at_s - zero_s, 0) * 1e6, "args": sizes})
    write_text(path, json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}))


def _name(what: str, track: int, name: str) -> dict[str, Any]:
    return {"ph": "M", "pid": 1, "tid": track, "name": what, "args": {"name": name}}
