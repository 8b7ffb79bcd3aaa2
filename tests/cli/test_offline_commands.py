import json
import os
import random
import subprocess
import sys
from dataclasses import replace

import pytest

import ddpsim
import view_samples
from command_line import run_in_process
from ddpsim.data.workload import TracedRun
from ddpsim.units import format_seconds
from generated import random_workload, textbook


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    random_workload(40, spread=0.02, name="[red]x").save("w.json")
    textbook(1e-3, 3e-9).save("c.json")
    return tmp_path


@pytest.fixture
def ddpsim_json(folder, capsys):
    def run(*arguments):
        status, out, err = run_in_process(capsys, *arguments, "--json")
        assert status == 0, err
        return json.loads(out)

    return run


def test_plan_then_simulate_agree_with_the_library(ddpsim_json):
    planned = ddpsim_json("plan", "w.json", "c.json", "-o", "plan.json", "--ddp", "gradient_as_bucket_view=true")
    plan = ddpsim.plan(ddpsim.Workload.load("w.json"), ddpsim.Cluster.load("c.json"), gradient_as_bucket_view=True)
    assert ddpsim.Plan.load("plan.json") == plan
    assert planned["ddp_kwargs"] == plan.ddp_kwargs()
    assert planned["lower_bound_s"] <= planned["step_s"] < planned["default_step_s"]
    assert set(planned["buckets"][0]) == {"params", "size_bytes", "ready_s", "start_s", "end_s"}

    simulated = ddpsim_json("simulate", "w.json", "c.json", "--plan", "plan.json")
    assert (simulated["step_s"], simulated["buckets"]) == (planned["step_s"], planned["buckets"])
    assert ddpsim_json("simulate", "w.json", "c.json")["step_s"] == pytest.approx(planned["default_step_s"])


@pytest.mark.parametrize(
    ("flags", "direction"),
    [
        ("--bandwidth 2", -1),
        ("--latency 5", 1),
        ("--compute-speed 2", -1),
        ("--accumulation-steps 3", 1),
        ("--compression bf16", -1),
        ("--world-size 64", 1),
    ],
)
@pytest.mark.parametrize("command", ["plan", "simulate"])
def test_what_ifs_move_the_step(ddpsim_json, command, flags, direction):
    changed, plain = (ddpsim_json(command, "w.json", "c.json", *each)["step_s"] for each in (flags.split(), ()))
    assert (changed - plain) * direction > 0


def test_stragglers_and_the_trace(ddpsim_json, folder):
    plain = ddpsim_json("simulate", "w.json", "c.json", "--bucket-cap-mb", "2", "--trace", "step.json")
    noisy = ddpsim_json("simulate", "w.json", "c.json", "--bucket-cap-mb", "2", "--jitter", "--slow-rank", "3=1.2")
    assert plain["step_s"] < noisy["step_s"] < noisy["p95_step_s"]
    assert json.loads((folder / "step.json").read_text())["traceEvents"]


def test_inspect_tells_files_by_content(ddpsim_json):
    ddpsim_json("plan", "w.json", "c.json", "-o", "p.txt")
    formats = [ddpsim_json("inspect", name)["format"] for name in ("w.json", "c.json", "p.txt", "gpt2")]
    assert formats == ["ddpsim.workload", "ddpsim.cluster", "ddpsim.plan", "ddpsim.workload"]


@pytest.mark.parametrize("keywords", [{}, {"find_unused_parameters": True}])
def test_a_trace_alone_is_planned_against_the_buckets_that_ran(ddpsim_json, keywords):
    workload, cluster = replace(ddpsim.Workload.load("w.json"), ddp_kwargs=keywords), ddpsim.Cluster.load("c.json")
    ran = ddpsim.simulate(workload, cluster, bucket_cap_mb=3)
    sizes = tuple(bucket.size_bytes for bucket in ran.buckets)
    times_s = tuple(map(cluster.all_reduce_s, sizes))
    traced = TracedRun(step_s=ran.step_s, world_size=4, bucket_sizes_bytes=sizes, all_reduce_s=times_s)
    replace(workload, traced=traced).save("traced.json")
    planned = ddpsim_json("plan", "traced.json")
    yours = next(each for each in planned["baselines"] if each["name"] == "your setting")
    assert (planned["world_size"], yours["bucket_count"]) == (4, len(sizes))
    assert yours["step_s"] == pytest.approx(ran.step_s, rel=0.05)


def test_every_command_that_predicts_takes_a_strategy(ddpsim_json, capsys):
    view_samples.workload().save("w.json")
    planned = ddpsim_json("plan", "w.json", "c.json", "--strategy", "sharded", "-o", "plan.json")
    assert (planned["strategy"], planned["ddp_kwargs"]) == ("sharded", None)
    assert len(planned["gathers"]) == len(planned["buckets"])
    assert planned["step_range_s"][0] <= planned["step_s"] <= planned["step_range_s"][1]
    assert ddpsim_json("simulate", "w.json", "c.json", "--plan", "plan.json")["gathers"] == planned["gathers"]
    assert ddpsim_json("simulate", "w.json", "c.json", "--strategy", "sharded")["strategy"] == "sharded"
    assert ddpsim_json("report", "w.json", "c.json", "--strategy", "sharded")["step_s"] == planned["step_s"]
    status, out, _ = run_in_process(capsys, "sweep", "w.json", "c.json", "--strategy", "sharded", "--caps", "5")
    assert status == 0
    assert all(row in out for row in ("DDP default", "5 MiB cap", format_seconds(planned["step_s"])))


def test_advise_writes_its_best_plan(ddpsim_json):
    replace(view_samples.workload(), batch_tokens=1000).save("w.json")
    advice = ddpsim_json("advise", "w.json", "c.json", "--world-size", "16", "--memory", "80 GB", "-o", "best.json")
    fastest = min(advice["options"], key=lambda option: option["step_s"])
    assert advice["best"] == fastest["strategy"] == ddpsim.Plan.load("best.json").strategy
    assert fastest["tokens_per_s"] == pytest.approx(16 * 1000 / fastest["step_s"])
    assert advice["memory_bytes"] == 80 * 2**30
    assert {"change", "step_s", "speedup", "cost"} <= set(advice["levers"][0])


@pytest.mark.slow
def test_a_models_config_stands_for_a_workload(ddpsim_json, folder):
    pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    (folder / "tiny").mkdir()
    (folder / "tiny" / "config.json").write_text(json.dumps({"model_type": "llama", "vocab_size": 100, **sizes}))
    workload = ddpsim_json("inspect", "tiny", "--gpu", "V100", "--precision", "fp16", "--batch", "3", "--seq", "32")
    assert (workload["batch_tokens"], workload["device"][:4]) == (96, "V100")
    advice = ddpsim_json("advise", "tiny/config.json", "h100-cluster", "--world-size", "8", "--seq", "32")
    assert advice["options"][0]["tokens_per_s"] == pytest.approx(8 * 32 / advice["options"][0]["step_s"])
    assert any("H100" in note for note in advice["notes"])


def test_sweep_report_and_presets(ddpsim_json, folder):
    rows = ddpsim_json("sweep", "w.json", "c.json", "--caps", "1,5", "--bandwidths", "1,2", "-o", "rows.csv")["rows"]
    assert len((folder / "rows.csv").read_text().splitlines()) == len(rows) + 1 >= 5
    verdict = ddpsim_json("report", "w.json", "c.json", "-o", "r.html")["verdict"]
    assert verdict.split(":")[0] in (folder / "r.html").read_text()
    assert "a100-infiniband" in ddpsim_json("presets")["clusters"]


def test_tables_keep_names_as_text_and_warnings_go_to_stderr(folder, capsys):
    status, out, err = run_in_process(capsys, "plan", "w.json", "c.json", "--torch-version", "2.9")
    assert status == 0
    assert "[red]x" in out
    assert "DistributedDataParallel(model, bucket_cap_mb=" in out
    assert err.count("warning: torch 2.9 has no bucket_cap_mb_list") == 1


def test_a_name_outside_the_encoding_is_spelled_out(folder):
    random_workload(5, name="模型").save("w.json")
    command = [sys.executable, "-m", "ddpsim", "plan", "w.json", "c.json"]
    done = subprocess.run(command, env=os.environ | {"PYTHONIOENCODING": "ascii"}, capture_output=True, check=True)
    assert rb"\u6a21\u578b" in done.stdout


def test_a_files_notes_cannot_forge_lines_or_colours(folder, capsys):
    random_workload(5, notes=("first\nerror: forged\x1b[2J",)).save("w.json")
    for command in (["plan", "w.json", "c.json"], ["inspect", "w.json"]):
        assert run_in_process(capsys, *command)[2] == "warning: first\\nerror: forged\\x1b[2J\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("plan c.json w.json", "c.json: "),
        ("plan a100-infiniband gpt2", "the workload comes first"),
        ("plan missing.json c.json", "missing.json: no such file or workload preset"),
        ("plan w.json c.json missing.log", "missing.log: "),
        ("plan w.json", "name a cluster after it"),
        ("advise w.json c.json --memory 80", "such as 80GiB"),
        ("advise w.json c.json --memory 0GiB", "memory_bytes is 0"),
        ("plan w.json c.json --strategy fsdp --fsdp units=3", "one of param_dtype"),
        ("plan w.json c.json --strategy fsdp --fsdp param_dtype=int8", "param_dtype is 'int8'"),
        ("plan w.json c.json --strategy sharded --ddp static_graph=True", "not a keyword of the 'sharded' strategy"),
        ("plan w.json c.json --batch 8", "--batch is for a Hugging Face model"),
        ("plan config.json --batch 8", "name a cluster after it"),
        ("plan . c.json -o config.json", "is also an input"),
        ("plan w.json empty", "empty: is empty"),
        ("plan cut.json c.json", "cut.json: "),
        ("inspect cut.json", "cut.json: "),
        ("inspect missing", "missing: "),
        ("inspect page.html", "page.html: is a web page"),
        ("inspect noise", "noise: is not text"),
        ("inspect result.json", "result.json: is a result as --json prints it"),
        ("inspect misspelt.json", "format is 'ddpsim.workloads'; choose one of 'ddpsim.workload', "),
        ("simulate w.json c.json --plan result.json", "use a file that -o wrote"),
        ("plan w.json c.json --world-size 0", "world_size is 0"),
        ("plan w.json c.json --bandwidth nan", "bandwidth is nan"),
        ("plan w.json c.json --ddp static_graph", "KEY=VALUE"),
        ("plan w.json c.json --ddp static_graph=__import__('os')", "KEY=VALUE"),
        ("plan w.json c.json --ddp bucket_size=3", "not a DistributedDataParallel keyword"),
        ("plan w.json c.json --torch-version new", "torch_version is 'new'"),
        ("plan w.json c.json -o missing/plan.json", "cannot be written"),
        ("plan w.json c.json -o w.json", "is also an input"),
        ("plan gpt2 a100-efa --json true", "true: no such file"),
        ("simulate w.json c.json --plan w.json", "'ddpsim.plan' is needed"),
        ("simulate w.json c.json --plan w.json --bucket-cap-mb 1", "give one of them"),
        ("simulate w.json c.json --slow-rank 3", "RANK=FACTOR"),
        ("sweep w.json c.json --caps 1;2", "separated by commas"),
        ("calibrate --nproc 2 -o missing/c.json", "cannot be written"),
        ("tune gpt2-mini --nproc 2 -o w.json", "cannot be made a folder"),
        ("tune gpt2-mini --nproc 2 --rounds 0 -o out", "rounds is 0"),
        ("calibrate --nproc 2 --link fast", "'fast'"),
        ("calibrate", "--nproc"),
    ],
)
def test_refused_input_gives_status_2_and_one_message(folder, capsys, arguments, message):
    (folder / "empty").touch()
    (folder / "config.json").write_text('{"model_type": "llama"}')
    (folder / "cut.json").write_text((folder / "w.json").read_text()[:300])
    (folder / "page.html").write_text("<!DOCTYPE html>\n<td>4 bytes,5 ms,time</td>")
    (folder / "noise").write_bytes(random.Random(0).randbytes(3000))
    (folder / "result.json").write_text('{"step_s": 0.1, "buckets": []}')
    (folder / "misspelt.json").write_text('{"format": "ddpsim.workloads"}')
    status, out, err = run_in_process(capsys, *arguments.split())
    assert (status, out) == (2, "")
    assert err.startswith("error: ")
    assert err.count("\n") == 1
    assert message in err


@pytest.mark.parametrize("command", ["plan", "simulate"])
def test_planning_never_imports_torch(command):
    arguments = [sys.executable, "-X", "importtime", "-m", "ddpsim", command, "gpt2", "a100-infiniband"]
    done = subprocess.run([*arguments, "--world-size", "64"], capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "simpy" in imported
    assert not imported & {"torch", "plotly"}
