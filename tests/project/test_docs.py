"""Runs the manual's examples. A block that cannot run here says why in a `<!-- not run: ... -->` line above it."""

import inspect
import re
import shlex
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import ddpsim

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"(<!-- not run: [^\n]*-->\n+)?^```(\w+)\n(.*?)^```", re.DOTALL | re.MULTILINE)
RUN = """
_done = __import__("subprocess").run({!r}, stdout=-1, text=True)
assert _done.returncode == 0 or _done.stdout.startswith("Slower:"), _done  # that verdict is up to the machine
"""


def script_of(page):
    """One program, so that commands can use the files that the Python examples before them wrote."""
    parts = []
    for skipped, language, code in BLOCK.findall(page.read_text()):
        if language == "python" and not skipped:
            parts.append(code)
        elif language == "python":
            compile(code, str(page), "exec")
        elif language == "console" and not skipped:
            for line in re.findall(r"^\$ (ddpsim .*)", code.replace("\\\n", ""), re.MULTILINE):
                command = [sys.executable, "-m", *shlex.split(line, comments=True)]
                parts.append(RUN.format(command))
    return "\n".join(parts)


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if script_of(page)], ids=lambda page: page.name)
def test_examples_run(page, tmp_path):
    (tmp_path / "page.py").write_text(script_of(page))
    done = subprocess.run([sys.executable, "page.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in PAGES[0].read_text()] == []


@pytest.mark.slow
def test_the_docstrings_teach_by_examples_and_those_that_need_no_ranks_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    workload, cluster = ddpsim.Workload.preset("resnet50"), ddpsim.Cluster.preset("ethernet-100g")
    given = {"ddpsim": ddpsim, "workload": workload, "cluster": cluster, "plan": ddpsim.plan(workload, cluster)}
    public = [getattr(module, name) for module in (ddpsim, ddpsim.figures) for name in module.__all__]
    for value in public:
        example = textwrap.dedent(inspect.getdoc(value).partition("Example:\n")[2])
        if not value.__module__.startswith("ddpsim.") or value.__module__ == "ddpsim.errors":
            continue
        assert example, value
        if value not in (ddpsim.Validation, ddpsim.explore, ddpsim.figures.traced_step, ddpsim.figures.recipe_map):
            exec(example, dict(given))
