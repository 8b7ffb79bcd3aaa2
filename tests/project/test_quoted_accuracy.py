"""The errors that the manual and the README quote are those that the benchmarks print."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
ACCURACY = (ROOT / "docs" / "accuracy.md").read_text(encoding="utf-8")
SECTIONS = {
    "published.py": "From known compute",
    "fit_roofline.py": "One GPU's step from `estimate`",
    "published_recipes.py": "Language models from their configs",
}


def section(title):
    return ACCURACY.partition(f"## {title}\n")[2].partition("\n## ")[0]


def mean_errors(text):
    """For each row of the table in it, by the row's first cell."""
    rows = (line.split("|")[1:] for line in text.splitlines() if line.startswith("| "))
    return {name: errors for name, *cells in rows if (errors := re.findall(r"([\d.]+)% \(", "|".join(cells)))}


def test_the_readme_quotes_the_totals_of_the_manual():
    rows = [line for line in (ROOT / "README.md").read_text(encoding="utf-8").splitlines() if "| Published" in line]
    totals = [mean_errors(section(title))[" All "] for title in SECTIONS.values()]
    assert [re.findall(r"([\d.]+)% mean", row) for row in rows] == totals


@pytest.mark.slow
@pytest.mark.parametrize("script", SECTIONS)
def test_the_manual_quotes_what_the_benchmark_prints(script):
    done = subprocess.run([sys.executable, ROOT / "benchmarks" / script], capture_output=True, text=True, check=True)
    printed, quoted = mean_errors(done.stdout), mean_errors(section(SECTIONS[script]))
    assert list(printed) == list(quoted)
    for name, errors in quoted.items():  # releases of torch and Transformers split a few operators differently
        tolerance = 0.3 if name == " All " else 1.0
        assert list(map(float, printed[name])) == pytest.approx(list(map(float, errors)), abs=tolerance), name
