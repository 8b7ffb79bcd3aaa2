"""Tells the kinds of workload file apart by their content: our own, a profiler trace, or a folder of traces."""

import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Literal

from ddpsim.data.checks import check_type
from ddpsim.data.settings import torch_release
from ddpsim.data.workload import Workload
from ddpsim.errors import InputError
from ddpsim.formats import native
from ddpsim.formats.files import PathLike, reading
from ddpsim.formats.trace.events import read_trace
from ddpsim.formats.trace.stream import head_of, is_gzipped
from ddpsim.formats.trace.workload import workload_of
from ddpsim.strategies.ddp import checked_ddp_kwargs
from ddpsim.units import format_seconds

MAX_FILES_READ = 8
"""Of a larger folder, this many are read, evenly spread."""
_TRACE_START = re.compile(r'\{.*?"(?:traceEvents|schemaVersion|deviceProperties)"\s*:|\[\s*\{.*?"ph"\s*:', re.DOTALL)
_Kind = Literal["folder", "trace", "workload", "json", "gzip", "nccl-tests", "text"]
_OUR_FORMAT = re.compile(r'"format"\s*:\s*"ddpsim\.(\w+)"')
_NCCL_TESTS = re.compile(r"\bbusbw\b|\bnThread \d|Avg bus bandwidth|\"(nccl_version|bus_bw)\"")
_WANTED = "a workload is a file from `ddpsim profile`, or a PyTorch profiler trace"
_REFUSALS = {
    "nccl-tests": "is an nccl-tests log, which describes a cluster, not a workload; check the order of the files",
    "gzip": f"is a gzip file that holds no profiler trace; {_WANTED}, and only a trace may be packed",
    "text": f"is not JSON; {_WANTED}. If it describes a cluster, check the order of the files",
}


def load_workload(path: PathLike, *, sizes_from: Workload | None = None) -> Workload:
    if sizes_from is not None:
        check_type("sizes_from", sizes_from, Workload)
    with reading(path):
        kind = _kind_of(path)
        if kind in _REFUSALS:
            raise InputError(_REFUSALS[kind])
    if kind == "folder":
        return _load_folder(path, sizes_from)
    if kind == "trace":
        return _load_trace(path, sizes_from)
    workload = native.load(Workload, path)
    with reading(path):
        if workload.torch_version is not None:
            torch_release(workload.torch_version)
        with reading("ddp_kwargs"):
            checked_ddp_kwargs(workload.ddp_kwargs)
    if sizes_from is not None:
        raise InputError(f"{os.fspath(path)}: is a workload file, which has its sizes; give sizes_from only to a trace")
    return workload


def is_workload_source(path: PathLike) -> bool:
    """Whether this is a workload file, a trace or a folder. Only its start is read."""
    with reading(path):
        return _kind_of(path) in ("folder", "trace", "workload")


def _kind_of(path: PathLike) -> _Kind:
    if os.path.isdir(path):
        return "folder"
    if os.path.exists(path) and not os.path.isfile(path):
        return "json"  # a pipe can be read only once
    head = head_of(path)
    ours = _OUR_FORMAT.search(head)
    if not ours and _starts_like_trace(head):
        return "trace"
    if is_gzipped(path):
        return "gzip"
    if ours:
        return "workload" if ours[1] == "workload" else "json"
    if _NCCL_TESTS.search(head):
        return "nccl-tests"
    return "json" if head[:1] in ("", "{", "[") else "text"


def _starts_like_trace(head: str) -> bool:
    return bool(_TRACE_START.match(head))


def _load_trace(path: PathLike, sizes_from: Workload | None) -> Workload:
    with reading(path):
        trace = read_trace(path)
        workload = workload_of(trace, sizes_from)
    file_name = Path(path).name
    rank = "" if trace.rank is None else f", rank {trace.rank} of {trace.world_size}"
    return replace(
        workload,
        name=re.sub(r"(\.pt\.trace)?(\.json)?(\.gz)?$", "", file_name, count=1),
        source=f"PyTorch profiler trace {file_name}{rank}",
    )


def _load_folder(folder: PathLike, sizes_from: Workload | None) -> Workload:
    """The rank that computes longest, since every all-reduce waits for it."""
    with reading(folder):
        files = [path for path in sorted(Path(folder).iterdir()) if path.is_file() and not path.name.startswith(".")]
        paths = [path for path in files if _is_trace(path)]
        if not paths:
            raise InputError(
                "is a folder with no PyTorch profiler trace in it; name the one that holds the ranks' files"
            )
    count = min(len(paths), MAX_FILES_READ)
    ranks = {path: _load_trace(path, sizes_from) for path in (paths[i * len(paths) // count] for i in range(count))}
    slowest = max(ranks, key=lambda path: ranks[path].compute_s)
    workload = ranks[slowest]
    for path, rank in ranks.items():
        if _layout(rank) != _layout(workload):
            raise InputError(
                f"{os.fspath(folder)}: {slowest.name} and {path.name} differ in their gradients, buckets or world "
                "size, so they are not ranks of one DDP run; name one file"
            )
    runs = [rank.traced for rank in ranks.values() if rank.traced]
    assert workload.traced
    # The rank that joins a collective last does not wait in it.
    wire_s = tuple(map(min, zip(*(run.all_reduce_s for run in runs if run.all_reduce_s), strict=True)))
    notes = workload.notes
    if count > 1:
        fastest_s = min(rank.compute_s for rank in ranks.values())
        notes += (
            f"Read {count} of the folder's {len(paths)} traces. They compute for {format_seconds(fastest_s)} to "
            f"{format_seconds(workload.compute_s)} a step, and the slowest, {slowest.name}, is used.",
        )
    traced = replace(workload.traced, all_reduce_s=wire_s)
    return replace(workload, name=Path(folder).resolve().name, traced=traced, notes=notes)


def _is_trace(path: Path) -> bool:
    with reading(path):
        return _starts_like_trace(head_of(path))


def _layout(workload: Workload) -> object:
    return workload.size_bytes, workload.traced and (workload.traced.world_size, workload.traced.bucket_sizes_bytes)
