import csv
import io
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ddpsim import Cluster, InputError

POINTS = ((2**19, 0.000125), (2**20, 0.00025), (2**30, 1.2345))
CLEAN = "bytes,time_ms\n524288,0.125\n1048576,0.25\n1073741824,1234.5\n"
SAME = {
    "clean": CLEAN,
    "excel": ("sep=;\r\n" + CLEAN.replace(",", ";").replace(".", ",").replace("\n", "\r\n")).encode("utf-8-sig"),
    "unicode text": CLEAN.replace(",", "\t").encode("utf-16"),
    "titles": "Message size, time in ms\n\nRun 7,\n" + CLEAN.upper() + ",\nTotal,1234.875\n# done\nSaved on 2 May\n",
    "units in brackets": "Size (MB),time (us)\n0.5,125\n1,250\n1024,1234500\n",
    "micro sign": "Size [KiB];Latency [µs]\n512;125\n1024;250\n1048576;1234500\n".encode("cp1252"),
    "commas in titles": "Size, bytes;Time, ms\n524288;0,125\n1048576;0,25\n1073741824;1234,5\n",
    "units row": "size,time\n(B),(s)\n524288,1.25E-04\n1048576,2.5e-4\n1073741824,1.2345\n",
    "units in cells": "size,time\n512K,125 us\n1 MiB,0.25ms\n1GiB,1.2345 s\n",
    "thousands": 'bytes,time_ms\n"524,288",0.125\n"1,048,576",0.25\n"1,073,741,824","1,234.5"\n',
    "german": "bytes;time_ms\n524.288;0,125\n1.048.576;0,25\n1.073.741.824;1.234,5\n",
    "french": "bytes;time_ms\n524\u202f288;0,125\n1\xa0048\xa0576;0,25\n1 073 741 824;1 234,5\n",
    "markdown": "| bytes | timeMs |\n|---:|---:|\n| 524288 | 0.125 |\n| 1048576 | 0.25 |\n| 1073741824 | 1234.5 |\n",
    "aligned": "# Size (B)   time (ms)\n  524288    0.125\n 1048576  0.25\n1073741824 1234.5\n",
    "unordered": ",time_ms,size_bytes\n0,1234.5,1073741824\n1,0.125,524288\n2,0.25,1048576\n",
    "statistics": "size_mb,bytes,min_ms,mean_ms,std_ms,busbw (GB/s)\n"
    "0,524288,0.1,0.125,1,2\n1,1048576,0.1,0.25,1,2\n1024,1073741824,0.1,1234.5,1,2\n",
    "ops": "Op,bytes,time_ms\nAllReduce,524288,0.125\n,1048576,0.25\nall-reduce,1073741824,1234.5\nreduce,524288,9\n",
}


@pytest.mark.parametrize("variant", SAME)
def test_spreadsheet_variants_give_the_same_curve(load, variant):
    assert load(SAME[variant], measured_world_size=8).all_reduce.points == POINTS


def test_a_mark_before_an_exponent_is_decimal(load):
    assert load("bytes,time_s\n1.024E+03,1.250E-04\n", measured_world_size=2).all_reduce.points == ((1024, 125e-6),)


def test_the_backend_is_nccl_unless_told_otherwise(load):
    nccl, gloo = (load(CLEAN, measured_world_size=8, backend=backend) for backend in (None, "gloo"))
    assert [(cluster.backend, cluster.contention.lanes) for cluster in (nccl, gloo)] == [("nccl", 1), ("gloo", 2)]


def test_world_size_and_nodes_columns_give_several_curves(load):
    cluster = load("World Size,nodes,bytes,time_ms\n8,1,1024,1\n,,2048,2\n32,4,1024,3\n")
    assert (cluster.world_size, cluster.ranks_per_node, cluster.all_reduce_s(1024)) == (32, 8, 3e-3)
    assert cluster.resized(8).all_reduce.points == ((1024, 1e-3), (2048, 2e-3))


@pytest.mark.parametrize(("sizes", "base"), [((1, 4, 25), 1024), ((1.048576, 4.194304, 25), 1000)])
def test_megabytes_are_binary_unless_the_sizes_say_otherwise(load, sizes, base):
    cluster = load("Size (MB),time_ms\n" + "".join(f"{size},1\n" for size in sizes), measured_world_size=2)
    assert [size for size, _ in cluster.all_reduce.points] == [2**20, 2**22, 25 * base**2]
    assert f"powers of {base}" in cluster.notes[0]


@pytest.mark.parametrize("row", ["2048,", "2048,N/A", "n/a,3"])
def test_a_row_with_a_gap_is_left_out_with_a_note(load, row):
    cluster = load(CLEAN + row, measured_world_size=8)
    assert (cluster.all_reduce.points, len(cluster.notes)) == (POINTS, 1)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("bytes,time\n1024,5\n", "'time' has no unit"),
        ("size,time_ms\n1024,5\n", "'size' has no unit"),
        ("bytes,time_ms\n", "no times below its header"),
        ("bytes,time_ms\n1024,nan\n", "line 2: time_ms is 'nan'"),
        ("bytes,time_ms\n1024,-1\n", "line 2: time_ms is '-1'"),
        ("bytes,time_ms\n1024,0\n", "line 2: the time is 0"),
        ("bytes,time_ms\n1024,1e20\n", "line 2: the time is"),
        ("bytes,time_ms\n1e20,1\n", "line 2: the size in bytes is"),
        ("bytes,time_ms\n#DIV/0!,1\n", "line 2: bytes is"),
        ("bytes,time_ms\nabout 5,1\n", "line 2: bytes is"),
        ("bytes,time_ms\n1024,0,5\n", "line 2 has 3 cells"),
        ('bytes,time_ms\n1024,"1,250"\n', "decimals or thousands"),
        ("bytes,ring_ms,tree_ms\n1024,1,2\n", "both 'ring_ms' and 'tree_ms'"),
        ("op,bytes,time_ms\nall_gather,1024,1\n", "measures all_gather"),
        ("world_size,bytes,time_ms\n2.5,1024,1\n", "line 2: world_size is '2.5'"),
        ("1024,5\n2048,6\n", "a size and a time column"),
    ],
)
def test_refusals_name_the_file_and_the_cause(load, text, message):
    with pytest.raises(InputError, match=f"file0: .*{message}"):
        load(text, measured_world_size=8)


def test_a_missing_world_size_is_asked_for(load):
    with pytest.raises(InputError, match="--measured-world-size"):
        load(CLEAN)


@given(
    curve=st.dictionaries(st.integers(1, 2**36), st.integers(10**7, 2 * 10**8), min_size=1, max_size=8),
    delimiter=st.sampled_from(",;\t|"),
    marks=st.sampled_from([".", ".,", ",", ",.", ", ", ".'"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
)
def test_any_written_table_is_read_back(load, curve, delimiter, marks, quoting, encoding):
    locale = str.maketrans({".": marks[0], ",": marks[1:]})
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, quoting=quoting)
    writer.writerow(["Size (B)", "Time (µs)"])
    writer.writerows([f"{size:,}".translate(locale), f"{n / 100:,.2f}".translate(locale)] for size, n in curve.items())
    cluster = load(text.getvalue().encode(encoding), measured_world_size=4)
    assert dict(cluster.all_reduce.points) == pytest.approx({size: n * 1e-8 for size, n in curve.items()})


@given(st.sampled_from(["", "op,bytes,time_ms,nodes\n", "size;time\n"]), st.text('019.,;e-"\n\t KMs\0٣²', max_size=60))
def test_a_damaged_table_is_read_or_refused(load, header, body):
    with suppress(InputError):
        assert load(header + body, measured_world_size=2).all_reduce.floor_s > 0


def timed_table(path, latency_us, bus_factor, columns="algbw (GB/s),busbw (GB/s)"):
    rows = [f"bytes,time_us,{columns}"]
    for size in (4**power for power in range(6, 13)):
        time_us = latency_us + size / 1e5
        rates = [size / time_us / 1e3 * (bus_factor if "bus" in title else 1) for title in columns.split(",")]
        rows.append(f"{size},{time_us:.2f}," + ",".join(f"{rate:.3f}" for rate in rates))
    path.write_text("\n".join(rows))
    return path


def test_tables_of_three_collectives_are_told_apart_by_their_files_names(tmp_path):
    runs = {"all_reduce": (30, 1.5), "allgather": (20, 0.75), "ReduceScatter-4": (10, 0.75)}
    paths = [timed_table(tmp_path / f"{name}.csv", *run) for name, run in runs.items()]
    cluster = Cluster.load(*paths, measured_world_size=4)
    curves = (cluster.all_reduce, cluster.all_gather, cluster.reduce_scatter)
    assert [curve.points[0][1] for curve in curves] == pytest.approx([30.04e-6, 20.04e-6, 10.04e-6])
    with pytest.raises(InputError, match="measures all_gather, and DDP needs all_reduce"):
        Cluster.load(paths[1], measured_world_size=4)


@pytest.mark.parametrize(
    ("ranks", "columns"), [(2, "busbw (GB/s)"), (4, "busbw (GB/s)"), (64, "algbw GB/s,busbw GB/s")]
)
def test_bandwidths_outweigh_a_files_name(ranks, columns, tmp_path):
    share = (ranks - 1) / ranks
    for name in ("run.csv", "all_reduce.csv"):
        with pytest.raises(InputError, match="measures all_gather, reduce_scatter or alltoall"):
            Cluster.load(timed_table(tmp_path / name, 20, share, columns), measured_world_size=ranks)
    name = "run.csv" if ranks == 2 else "all_gather.csv"
    assert Cluster.load(timed_table(tmp_path / name, 20, 2 * share, columns), measured_world_size=ranks).all_reduce
