"""Tells the kinds of cluster file apart by their content, and makes one cluster of several."""

import os
import re
import zlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from ddpsim.data.checks import MAX_RANKS, check_choice, check_count
from ddpsim.data.cluster import Backend, Cluster, MeasuredCurve, described_cluster, measured_curves
from ddpsim.data.topology import Topology
from ddpsim.errors import InputError
from ddpsim.formats import native
from ddpsim.formats.benchmarks import nccl_output
from ddpsim.formats.benchmarks.nccl_tests import sweeps_of
from ddpsim.formats.benchmarks.sweeps import Sweep, checked, cluster_of, measured_runs
from ddpsim.formats.benchmarks.tables import read_tables
from ddpsim.formats.files import PathLike, decode_text, read_text, reading
from ddpsim.units import MIB, format_bytes

MAX_BENCHMARK_BYTES = 64 * MIB
MAX_BENCHMARK_LINES = 1_000_000
_HEAD_BYTES = 2**16
_KINDS = "give a cluster file, an nccl-tests log, or a table with a size and a time column (as in bytes,time_ms)"
_TRACE = "is a profiler trace, which gives a workload and not a cluster; check the order of the files"
_TWO_BACKENDS = "some were measured with Gloo and some with NCCL; pass the files of one backend"
_JSON_START = re.compile(r'\s*(\{\s*("|\}|$)|\[\s*[{\]])')
_WEB_PAGE_START = re.compile(r"\s*<(!doctype )?html", re.IGNORECASE)
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0e-\x19]")
_BINARY_SHARE = 0.04
"""Half the share of those control characters among random bytes."""


def load_cluster(paths: Sequence[PathLike], *, measured_world_size: int | None, backend: str | None) -> Cluster:
    """`measured_world_size` and `backend` supply what the files leave open, and may not contradict them."""
    if not paths:
        raise InputError(f"no cluster was named; {_KINDS}")
    for path in paths:
        if not isinstance(path, str | os.PathLike):
            raise InputError(
                f"a path is a {type(path).__name__}; pass each path on its own, as in Cluster.load(*paths)"
            )
    check_choice("backend", backend, ("nccl", "gloo", None))
    if measured_world_size is not None:
        check_count("measured_world_size", measured_world_size, low=1, high=MAX_RANKS)
    asked = cast(Backend | None, backend)

    clusters, sweeps = [], []
    for path in paths:
        with reading(path):
            content = _read(path, measured_world_size, asked)
            if isinstance(content, Cluster):
                clusters.append(content)
            else:
                sweeps += checked(content)
    with reading(", ".join(os.fspath(path) for path in paths)):
        if sweeps:
            first = Path(paths[0]).absolute()
            name = first.stem if len(paths) == 1 else first.parent.name
            source = ", ".join(Path(path).name for path in paths)
            clusters = _with_sweeps(clusters, sweeps, name=name, source=source, backend=asked)
        cluster = clusters[0] if len(clusters) == 1 else _combined(clusters)
        sizes = [run.world_size for run in measured_curves(cluster)]
        if measured_world_size not in (None, *sizes):
            raise InputError(
                f"was measured at {', '.join(map(str, sizes))} ranks, not at {measured_world_size}; leave the measured "
                "world size out, and use --world-size (Cluster.resized) to predict for another"
            )
    return cluster


def _read(path: PathLike, measured_world_size: int | None, backend: Backend | None) -> Cluster | list[Sweep]:
    _refuse_by_first_bytes(path)
    text = read_text(path)
    if _JSON_START.match(text):
        return _read_json(text, measured_world_size, backend)
    if len(text) > MAX_BENCHMARK_BYTES or text.count("\n") > MAX_BENCHMARK_LINES:
        raise InputError(
            f"is larger than the limit of {format_bytes(MAX_BENCHMARK_BYTES)} or {MAX_BENCHMARK_LINES} lines for a log "
            "or a table; cut it down, as with grep -v 'NCCL INFO'"
        )
    # A log's header has a size and a time too, so logs come first.
    head = text[: 16 * _HEAD_BYTES]
    if nccl_output.looks_like_log(head):
        return sweeps_of(nccl_output.runs_in_text(text), measured_world_size)
    if re.search(r'"(nccl_version|format)"\s*:', head):
        raise InputError("holds JSON after other text, such as a code fence or a comment; keep only the JSON")
    if _WEB_PAGE_START.match(head):
        raise InputError(f"is a web page, such as a report, which is for a browser; {_KINDS}")
    if len(_CONTROL_CHARACTER.findall(head)) > _BINARY_SHARE * len(head):
        raise InputError(f"is not text; {_KINDS}")
    if sweeps := read_tables(text, measured_world_size, backend, Path(path).name):
        return sweeps
    if " NCCL INFO " in head or "NCCL WARN " in head:  # the table may still follow
        return sweeps_of(nccl_output.runs_in_text(text), measured_world_size)
    raise InputError(
        f"is text with no header that names a size and a time or a bandwidth, so not a kind of file that describes "
        f"a cluster; {_KINDS}"
    )


def _read_json(text: str, measured_world_size: int | None, backend: Backend | None) -> Cluster | list[Sweep]:
    try:
        document = native.parse_json(text)
    except InputError as error:
        if '"nccl_version"' not in text:
            raise
        raise InputError(f"was written by nccl-tests' -J, and {error}, or give the log that the run printed") from None
    if nccl_output.looks_like_json_output(document):
        return sweeps_of([nccl_output.run_in_json(document)], measured_world_size)
    if isinstance(document, list):
        raise InputError(f"is a JSON list, perhaps of a benchmark's results; {_KINDS}")
    if "traceEvents" in document:
        raise InputError(_TRACE)
    return _from_document(document, backend)


def _with_sweeps(
    clusters: list[Cluster], sweeps: Sequence[Sweep], *, name: str, source: str, backend: Backend | None
) -> list[Cluster]:
    """The sweeps as one more cluster. Those of other collectives may instead join a cluster file's all-reduce."""
    backends = {sweep.backend for sweep in sweeps if sweep.backend}
    if len(backends) > 1:
        raise InputError(_TWO_BACKENDS)
    measured = [cluster for cluster in clusters if not (cluster.topology or cluster.resized_from)]
    known = [run for cluster in measured for run in measured_curves(cluster)]
    runs, notes = measured_runs(sweeps, known)
    benchmarked = {sweep.world_size for sweep in sweeps if sweep.collective == "all_reduce"}
    for run in runs:
        if run.world_size not in benchmarked:
            clusters = [_with_run(cluster, run, notes) for cluster in clusters]
    runs = [run for run in runs if run.world_size in benchmarked]
    if not runs:
        return clusters
    if runs[-1].world_size == 1:
        notes.append(
            "The benchmark ran on one rank, so nothing was communicated. If several were meant, build nccl-tests "
            "with MPI=1 or pass -g."
        )
    stated = (backend, *backends, *(cluster.backend for cluster in clusters))
    cluster = cluster_of(runs, name=name, source=source, backend=next(filter(None, stated), "nccl"))
    device = next((sweep.device for sweep in sweeps if sweep.device), None)
    return [*clusters, replace(cluster, device=device, notes=tuple(notes))]


def _with_run(cluster: Cluster, run: MeasuredCurve, notes: Sequence[str]) -> Cluster:
    if run.world_size == cluster.world_size:
        cluster = replace(cluster, reduce_scatter=run.reduce_scatter, all_gather=run.all_gather)
    measured = tuple(run if run.world_size == other.world_size else other for other in cluster.measured)
    return replace(cluster, measured=measured, notes=tuple(dict.fromkeys((*cluster.notes, *notes))))


def _refuse_by_first_bytes(path: PathLike) -> None:
    """A trace can be gigabytes, so it is refused before it is read."""
    if os.path.isdir(path):
        raise InputError("is a folder; name the logs in it, or, if it holds profiler traces, pass it as the workload")
    if not os.path.isfile(path):  # a pipe can be read only once
        return
    with open(path, "rb") as file:
        head = file.read(_HEAD_BYTES)
    if is_compressed := head.startswith(b"\x1f\x8b"):
        with suppress(zlib.error):
            head = zlib.decompressobj(wbits=31).decompress(head, _HEAD_BYTES)
    if head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise InputError("is a workbook or an archive; save the table as CSV")
    text = decode_text(head)
    if _JSON_START.match(text) and re.search(r'"(traceEvents|deviceProperties|ph)"\s*:', text):
        raise InputError(_TRACE)
    if is_compressed:
        raise InputError("is compressed; unpack it with gunzip")


def _from_document(document: Any, backend: Backend | None) -> Cluster:
    fields = native.fields_of(Cluster, document)
    written = fields.get("backend")
    check_choice("backend", written, ("nccl", "gloo", None))
    if backend and written and backend != written:
        raise InputError(f"backend is {written!r}, but {backend!r} was asked for; leave the backend option out")
    if backend:
        fields["backend"] = backend
    if "topology" not in fields or "all_reduce" in fields:
        return native.convert(fields, Cluster)

    with reading("topology"):
        topology = native.convert(fields["topology"], Topology)
    described = described_cluster(topology, written or backend or "nccl")
    described = replace(described, assumed=tuple(name for name in described.assumed if name not in fields))
    for name in ("world_size", "ranks_per_node"):
        if fields.get(name, implied := getattr(described, name)) != implied:
            raise InputError(f"{name} is {fields[name]!r}, but the topology makes it {implied}; leave {name} out")
    return native.convert(native.to_plain(described) | fields, Cluster)


def _combined(clusters: Sequence[Cluster]) -> Cluster:
    """The largest, which keeps its overheads, with the curves of all."""
    if any(cluster.topology or cluster.resized_from for cluster in clusters):
        raise InputError("a described or resized cluster is not a measurement and cannot join others; pass it alone")
    if len({cluster.backend for cluster in clusters if cluster.backend}) > 1:
        raise InputError(_TWO_BACKENDS)
    curves = sorted((run for cluster in clusters for run in measured_curves(cluster)), key=lambda run: run.world_size)
    return replace(
        max(clusters, key=lambda cluster: cluster.world_size),
        measured=tuple(curves),
        notes=tuple(dict.fromkeys(note for cluster in clusters for note in cluster.notes)),
    )
