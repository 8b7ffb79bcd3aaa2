import json
import os
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ddpsim
from ddpsim import Cluster, InputError, Plan, Workload
from ddpsim.formats import files
from ddpsim.formats.native import to_document
from ddpsim.planner.planning import quiet_plan
from ddpsim.strategies.ddp import DdpSettings
from generated import full_clusters, random_workload, textbook, workloads

FIXTURES = Path(__file__).parents[1] / "fixtures"
GRADIENT = {"name": "head.weight", "size_bytes": 4096, "dtype": "float32", "ready_s": 0.001}
WORKLOAD = {"format": "ddpsim.workload", "version": 1, "forward_s": 0.010, "backward_s": 0.020, "gradients": [GRADIENT]}
CLUSTER = {
    "format": "ddpsim.cluster",
    "version": 1,
    "world_size": 8,
    "all_reduce": {"latency_s": 5e-5, "seconds_per_byte": 1e-10},
}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("files") / "input.json"


def test_the_smallest_files_are_the_textbook_model(tmp_path):
    (tmp_path / "w").write_text(json.dumps(WORKLOAD | {"backward_s": 0.001}))
    (tmp_path / "c").write_text(json.dumps(CLUSTER))
    result = ddpsim.simulate(Workload.load(tmp_path / "w"), Cluster.load(tmp_path / "c"))
    assert result.step_s == pytest.approx(0.011 + 5e-5 + 4096e-10, abs=1e-15)


@settings(max_examples=25)
@given(workloads(rich=True), full_clusters())
def test_saved_files_load_whole(path, workload, cluster):
    for value in (workload, cluster, quiet_plan(workload, cluster, DdpSettings())):
        value.save(path)
        assert type(value).load(path) == value


@pytest.mark.parametrize("kind", [Workload, Cluster, Plan])
def test_released_files_still_open_whole(kind):
    fixture = FIXTURES / f"{kind.__name__.lower()}-v1.json"
    assert to_document(kind.load(fixture)) == json.loads(fixture.read_text())


@pytest.mark.parametrize("strategy", ["sharded", "fsdp"])
def test_released_plans_of_the_other_strategies_open_whole_and_simulate_as_they_did(strategy):
    fixture = FIXTURES / f"plan-{strategy}-v1.json"
    plan = Plan.load(fixture)
    assert to_document(plan) == json.loads(fixture.read_text())
    assert ddpsim.simulate(plan.workload, plan.cluster, plan).step_s == pytest.approx(plan.step_s)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
def test_any_encoding_and_line_end(path, encoding):
    path.write_bytes(json.dumps(WORKLOAD, indent=1).replace("\n", "\r\n").replace("4096", "4.096e3").encode(encoding))
    assert Workload.load(path).gradients[0].size_bytes == 4096


def with_gradients(*changes):
    return WORKLOAD | {"gradients": [GRADIENT | change for change in changes]}


@pytest.mark.parametrize(
    ("kind", "content", "message"),
    [
        (Workload, "", "is empty"),
        (Workload, json.dumps(WORKLOAD)[:70], "cut short"),
        (Workload, CLUSTER, "cluster"),
        (Cluster, WORKLOAD, "workload"),
        (Plan, WORKLOAD, "'ddpsim.plan' is needed"),
        (Workload, WORKLOAD | {"version": 2}, "version is 2.*upgrade ddpsim"),
        (Workload, WORKLOAD | {"ddp_kwargs": {"static_graph": "x"}}, "ddp_kwargs: static_graph is 'x'"),
        (Workload, WORKLOAD | {"torch_version": "new"}, "torch_version is 'new'"),
        (Workload, WORKLOAD | {"version": "1"}, "version is '1'"),
        (Workload, WORKLOAD | {"forward_s": float("nan")}, "forward_s is nan"),
        (Workload, WORKLOAD | {"forward_s": 1e300}, "forward_s is 1e"),
        (Workload, WORKLOAD | {"forward_s": "fast"}, "forward_s: Expected `float`"),
        (Workload, WORKLOAD | {"optimiser_s": 1}, "did you mean optimizer_s"),
        (Workload, with_gradients(), "something to train"),
        (Workload, with_gradients({"size_bytes": -4}), "'head.weight': size_bytes is -4"),
        (Workload, with_gradients({"size_bytes": 2**60}), "size_bytes is 1152921504606846976"),
        (Workload, with_gradients({"dtype": "int8"}), "dtype is 'int8'; choose one of"),
        (Workload, with_gradients({}, {}), "repeats the name 'head.weight'"),
        (Workload, with_gradients({"index": 0}, {"name": "b"}), "only some gradients have an index"),
        (Workload, with_gradients({}, {"name": "b", "ready_s": 0}), "in the order in which they become ready"),
        (Workload, with_gradients({"ready_s": 1}), "after backward_s"),
        (Workload, json.dumps(WORKLOAD)[:-1] + ', "forward_s": 1}', "'forward_s' stands twice"),
        (Cluster, CLUSTER | {"world_size": 0}, "world_size is 0"),
        (Cluster, CLUSTER | {"world_size": 10**9}, "from 1 to 1048576"),
        (Cluster, CLUSTER | {"all_reduce": {"latency_s": -1}}, "all_reduce: latency_s is -1"),
        (Cluster, CLUSTER | {"all_reduce": {"latency": 1}}, "all_reduce.latency is not a known field"),
        (Cluster, CLUSTER | {"all_reduce": {"points": [[8, 1], [4, 1]]}}, "smallest first"),
        (Plan, "[" * 100_000, "nests deeper"),
        (Plan, "[" * 40 + "]" * 40, "nests deeper"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_bad_files_are_refused_by_file_and_field(path, kind, content, message):
    path.write_text(content if isinstance(content, str) else json.dumps(content))
    with pytest.raises(InputError, match=message) as refusal:
        kind.load(path)
    assert str(refusal.value).startswith(str(path))


def test_too_many_gradients_are_refused():
    with pytest.raises(InputError, match="the limit is 100000"):
        Workload(forward_s=0, backward_s=1, gradients=random_workload(1).gradients * 100_001)


def test_an_oversized_file_is_refused_unread(path):
    with open(path, "wb") as file:
        file.truncate(files.MAX_TEXT_BYTES + 1)
    with pytest.raises(InputError, match="larger than the limit"):
        Plan.load(path)


json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=4), inner, max_size=2),
    max_leaves=3,
)


@settings(max_examples=300)
@given(st.data(), json_values)
def test_a_damaged_plan_loads_and_simulates_or_is_refused(path, data, value):
    document = place = json.loads((FIXTURES / "plan-v1.json").read_text())
    while True:
        key = data.draw(st.sampled_from(list(place) if isinstance(place, dict) else range(len(place))))
        if not (isinstance(place[key], dict | list) and place[key] and data.draw(st.integers(0, 4))):
            break
        place = place[key]
    place[key] = value
    path.write_text(json.dumps(document))
    try:
        plan = Plan.load(path)
        assert 0 <= ddpsim.simulate(plan.workload, plan.cluster, plan).step_s < float("inf")
        assert plan.verdict.split() == [] or str(plan)
    except InputError:
        pass


def test_a_failed_write_keeps_the_old_file(tmp_path):
    target = tmp_path / "cluster.json"
    textbook().save(target)
    with pytest.raises(TypeError):
        files.write_text(target, None)
    assert Cluster.load(target) == textbook()
    assert os.listdir(tmp_path) == ["cluster.json"]


@pytest.mark.parametrize(("name", "message"), [("missing/out.json", "cannot be written"), (".", "is a folder")])
def test_an_unwritable_output_is_refused(tmp_path, name, message):
    with pytest.raises(InputError, match=message):
        files.check_writable(tmp_path / name)
