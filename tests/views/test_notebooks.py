import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

FOLDER = Path(__file__).parents[2] / "notebooks"
NOTEBOOKS = sorted(path.name for path in FOLDER.glob("*.ipynb"))


def test_notebooks_hold_no_outputs_and_no_paths_of_a_machine():
    assert len(NOTEBOOKS) == 8
    for name in NOTEBOOKS:
        text = (FOLDER / name).read_text(encoding="utf-8")
        assert not any(cell.get("outputs") or cell.get("execution_count") for cell in json.loads(text)["cells"]), name
        assert not re.search(r"""[\s"'`(](/\w+/|\.\./|~/|[A-Z]:\\\\)""", text), name


@pytest.mark.slow
@pytest.mark.parametrize("name", NOTEBOOKS)
def test_notebook_runs_and_leaves_the_users_files_alone(name, tmp_path):
    pytest.importorskip("nbmake")
    if "import pandas" in (FOLDER / name).read_text(encoding="utf-8"):
        pytest.importorskip("pandas")
    folder = shutil.copytree(FOLDER, tmp_path / "notebooks")
    for usual in ("trace.json", "report.html", "plan.json", "workload.json", "cluster.json"):
        (folder / usual).write_text("the user's own")
    before = {path: path.read_bytes() for path in folder.iterdir() if path.is_file()}
    command = [sys.executable, "-m", "pytest", "--nbmake", name]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=540)
    assert result.returncode == 0, result.stdout + result.stderr
    assert {path: path.read_bytes() for path in before} == before


@pytest.mark.slow
def test_the_notebook_on_strategies_also_runs_where_nothing_fits():
    nbclient, nbformat = map(pytest.importorskip, ("nbclient", "nbformat"))
    text = (FOLDER / "7-which-strategy.ipynb").read_text(encoding="utf-8")
    notebook = nbclient.execute(nbformat.reads(text.replace("40 * 2**30", "8 * 2**30"), as_version=4))
    assert "Nothing fits" in notebook.cells[1].outputs[-1].data["text/html"]


@pytest.mark.slow
def test_a_warning_shows_once_in_a_cell_and_never_on_stderr():
    nbclient, nbformat = map(pytest.importorskip, ("nbclient", "nbformat"))
    setup = (
        "import dataclasses, warnings, ddpsim\n"
        "workload = ddpsim.Workload.preset('resnet50')\n"
        "cluster = dataclasses.replace(ddpsim.Cluster.preset('a100-efa'), notes=('Mind <b>the gap.',))\n"
        "warnings.simplefilter('always', ddpsim.DdpsimWarning)"
    )
    sources = [setup, "ddpsim.plan(workload, cluster)", "plan = ddpsim.plan(workload, cluster)", "warnings.warn('x')"]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources)))
    _, displayed, assigned, foreign = nbclient.execute(notebook).cells
    for cell in (displayed, assigned):
        assert "".join(output.data["text/html"] for output in cell.outputs).count("Mind &lt;b&gt;the gap.") == 1
    assert [output.name for output in foreign.outputs] == ["stderr"]
