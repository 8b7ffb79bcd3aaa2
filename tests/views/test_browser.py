"""The report and the sliders in a real browser."""

import json
import os
import secrets
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import pytest

import ddpsim
import view_samples as samples
from ddpsim import figures
from ddpsim.units import format_seconds

pytestmark = pytest.mark.slow

TIMEOUT_S = 120
NAME = samples.HOSTILE + " %{x} $a$ &lt;"
OFFLINE_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
OVERLAPPING_LABELS = """() => [...document.querySelectorAll(".js-plotly-plot")].flatMap(plot => {
    const labels = [...plot.querySelectorAll("svg text")].filter(label => label.textContent.trim());
    const boxes = labels.map(label => label.getBoundingClientRect());
    const meet = (a, b) => Math.min(a.right, b.right) - Math.max(a.left, b.left) > 1
                        && Math.min(a.bottom, b.bottom) - Math.max(a.top, b.top) > 1;
    return labels.filter((_, i) => boxes.some((box, j) => j != i && meet(box, boxes[i]))).map(l => l.textContent);
})"""
CUT_OFF_LABELS = """() => [...document.querySelectorAll(".js-plotly-plot")].flatMap(plot => {
    const frame = plot.getBoundingClientRect();
    const outside = box => box.left < frame.left - 1 || box.right > frame.right + 1
                        || box.top < frame.top - 1 || box.bottom > frame.bottom + 1;
    return [...plot.querySelectorAll("svg text")]
        .filter(label => label.textContent.trim() && outside(label.getBoundingClientRect())).map(l => l.textContent);
})"""
X_RANGE = "document.querySelector('.js-plotly-plot').layout.xaxis.range"


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs chromium on the PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium, args=OFFLINE_FLAGS)


@pytest.fixture
def page(browser):
    with browser.new_context(viewport={"width": 1200, "height": 1600}) as context:
        context.set_default_timeout(TIMEOUT_S * 1000)
        yield context.new_page()


@pytest.fixture
def jupyterlab(tmp_path):
    """The address of a JupyterLab on loopback that serves `tmp_path`, keeps its state there and fetches nothing."""
    pytest.importorskip("jupyterlab")
    folders = ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR")
    state, token = tmp_path / ".state", secrets.token_hex(16)
    environment = dict.fromkeys(folders, str(state)) | {
        "JUPYTER_TOKEN": token,
        "PYTHONPATH": str(Path(samples.__file__).parent),
    }
    options = [
        "--ip=127.0.0.1",
        "--port=0",
        "--no-browser",
        "--allow-root",
        "--LabApp.news_url=None",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        "--LabApp.extension_manager=readonly",
    ]
    server = subprocess.Popen(
        [sys.executable, "-m", "jupyterlab", *options], cwd=tmp_path, env=os.environ | environment
    )
    try:
        deadline = time.monotonic() + TIMEOUT_S
        while not list(state.glob("jpserver-*-open.html")):  # written after the file with the port
            assert server.poll() is None, "JupyterLab stopped"
            assert time.monotonic() < deadline, "JupyterLab did not start"
            time.sleep(0.2)
        port = json.loads(next(state.glob("jpserver-*.json")).read_text())["port"]
        yield f"http://127.0.0.1:{port}/lab/tree/{{}}?token={token}"
    finally:
        server.terminate()
        try:
            server.wait(TIMEOUT_S)
        finally:
            server.kill()


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    workload = replace(ddpsim.Workload.preset("gpt2"), name="an-organisation/a-model-with-a-long-name-7b-instruct")
    plan = samples.plan(replace(workload, traced=samples.traced_workload().traced), strategy="sharded")
    path = tmp_path_factory.mktemp("report") / "report.html"
    figures.write_report(plan, path, validation=samples.validation(plan))
    return path


@contextmanager
def busy_browser(page):
    """Two processes take the cores, and the page runs at a quarter of what speed is left."""
    spin = f"import time\nend = time.monotonic() + {TIMEOUT_S}\nwhile time.monotonic() < end: pass"
    spinners = [subprocess.Popen([sys.executable, "-c", spin]) for _ in range(2)]
    session = page.context.new_cdp_session(page)
    try:
        session.send("Emulation.setCPUThrottlingRate", {"rate": 4})
        yield
        session.send("Emulation.setCPUThrottlingRate", {"rate": 1})
    finally:
        for spinner in spinners:
            spinner.kill()
            spinner.wait()


def wait_for_figures(page):
    page.wait_for_function("() => [...document.querySelectorAll('.plot')].every(plot => plot.querySelector('.gtitle'))")


def hover_over_first_bucket(page, plot):
    plot.scroll_into_view_if_needed()
    box = plot.locator(".point path").evaluate_all(
        """bars => bars.find(bar => bar.closest(".trace").__data__[0].trace.name == "all-reduce")
                       .getBoundingClientRect().toJSON()"""
    )
    page.mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2, steps=3)
    return plot.locator(".hovertext").text_content()


@pytest.mark.parametrize("count", [3, 1000])
def test_the_report_opens_offline(page, tmp_path, count):
    plan = samples.plan(samples.workload(count, name=NAME, first=NAME), samples.cluster(name=NAME))
    figures.write_report(plan, tmp_path / "report.html", validation=samples.validation(plan))
    problems, requests = [], []
    page.on("console", lambda message: message.type in ("error", "warning") and problems.append(message.text))
    page.on("pageerror", lambda error: problems.append(error))
    page.on("request", lambda request: request.url.startswith("data:") or requests.append(request.url))
    page.context.set_offline(True)
    page.goto((tmp_path / "report.html").as_uri())
    wait_for_figures(page)

    assert NAME in page.locator("h1").text_content()
    assert page.locator("pre.paste").all_text_contents() == ([] if "Change nothing" in plan.verdict else [plan.code()])
    assert f"What an all-reduce costs on {NAME}" in page.locator(".gtitle").all_text_contents()
    assert page.evaluate(OVERLAPPING_LABELS) == []
    assert page.evaluate(CUT_OFF_LABELS) == []
    assert page.get_by_text("Trust HTML").count() == 0
    if count == 3:
        assert NAME in hover_over_first_bucket(page, page.locator(".plot").first)
    assert (problems, requests) == ([], [(tmp_path / "report.html").as_uri()])


def test_the_report_reads_and_scrolls_on_a_phone(browser, report, tmp_path):
    with browser.new_context(viewport={"width": 390, "height": 844}, has_touch=True, is_mobile=True) as context:
        context.set_default_timeout(TIMEOUT_S * 1000)
        page = context.new_page()
        page.goto(report.as_uri())
        wait_for_figures(page)
        page.screenshot(path=tmp_path / "phone.png", full_page=True)
        assert page.evaluate("document.documentElement.scrollWidth") == 390
        assert page.evaluate(OVERLAPPING_LABELS) == []
        assert page.evaluate(CUT_OFF_LABELS) == []
        assert page.locator(".modebar-btn").count() == 0

        page.locator(".plot").first.evaluate("plot => plot.scrollIntoView({block: 'center'})")
        scrolled, x_range = page.evaluate("scrollY"), page.evaluate(X_RANGE)
        session = context.new_cdp_session(page)
        for kind, y in [("touchStart", 420), *(("touchMove", y) for y in range(400, 200, -20)), ("touchEnd", None)]:
            session.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [{"x": 220, "y": y}] if y else []})
        page.wait_for_function(f"() => scrollY > {scrolled + 100}")
        assert page.evaluate(X_RANGE) == x_range


def test_a_report_whose_scripts_are_blocked_says_how_to_trust_it(page, report):
    page.set_content('<iframe sandbox width="900" height="900"></iframe>')  # as JupyterLab shows an untrusted page
    page.locator("iframe").evaluate("(frame, html) => frame.srcdoc = html", report.read_text(encoding="utf-8"))
    page.frame_locator("iframe").get_by_text("Trust HTML").wait_for()


def test_sliders_redraw_the_timeline_in_a_busy_jupyterlab_also_after_a_reload(page, jupyterlab, tmp_path):
    import nbformat

    setup = f"import ddpsim, view_samples as samples\nworkload = samples.workload(name={NAME!r}, first={NAME!r})"
    cells = [nbformat.v4.new_code_cell(f"{setup}\nddpsim.explore(workload, samples.cluster())")]
    cells.append(nbformat.v4.new_code_cell("workload"))
    kernel = {"name": "python3", "display_name": "Python 3"}
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": kernel}), tmp_path / "sliders.ipynb")
    # anywidget's two seconds for loading a module run out at once, as they do now and then on a busy machine.
    page.add_init_script("{const at = AbortSignal.timeout; AbortSignal.timeout = ms => at(ms == 2e3 ? 0 : ms)}")
    page.goto(jupyterlab.format("sliders.ipynb"))
    page.get_by_text("| Idle").wait_for()
    page.get_by_role("menuitem", name="Run", exact=True).click()

    def wait_until_drawn(cluster, cap_mb):
        step = ddpsim.simulate(samples.workload(), cluster, bucket_cap_mb=cap_mb)
        page.locator(".annotation-text", has_text=f"{cap_mb} MiB cap: {format_seconds(step.step_s)}").wait_for()
        drawn = page.evaluate("document.querySelector('.js-plotly-plot').data.find(t => t.name == 'all-reduce').base")
        assert drawn[: len(step.buckets)] == pytest.approx([bucket.start_s * 1e3 for bucket in step.buckets])

    def drag_to_end(slider, side):
        track = page.locator(".widget-slider", has_text=slider).locator(".noUi-base")
        box = track.bounding_box()
        track.locator(".noUi-handle").hover()
        page.mouse.down()
        page.mouse.move(box["x"] + (box["width"] + 5 if side == "right" else -5), box["y"], steps=5)
        page.mouse.up()

    cluster = samples.cluster()
    with busy_browser(page):
        page.get_by_text("Run All Cells", exact=True).click()
        wait_until_drawn(cluster, 10)
        drag_to_end("Bucket cap", "left")
        wait_until_drawn(cluster, 0.1)
        with page.expect_response(lambda response: response.request.method == "PUT" and ".ipynb" in response.url):
            page.keyboard.press("Control+s")
        page.reload()
        wait_until_drawn(cluster, 0.1)
        drag_to_end("Bucket cap", "right")
        wait_until_drawn(cluster, 300)
    assert NAME in hover_over_first_bucket(page, page.locator(".js-plotly-plot"))
    assert page.locator("div.ddpsim h3").last.text_content().startswith(f"Workload {NAME}")
    drag_to_end("World size", "right")
    wait_until_drawn(cluster.resized(64), 300)
    drag_to_end("Bandwidth", "left")
    wait_until_drawn(cluster.resized(64).scaled(bandwidth=0.1), 300)
    drag_to_end("Latency", "right")
    wait_until_drawn(cluster.resized(64).scaled(bandwidth=0.1, latency=10), 300)
    assert page.evaluate(OVERLAPPING_LABELS) == []
    page.screenshot(path=tmp_path / "sliders.png")

    whole = page.evaluate(X_RANGE)
    page.locator(".js-plotly-plot .nsewdrag").drag_to(
        page.locator(".js-plotly-plot .nsewdrag"),
        source_position={"x": 50, "y": 60},
        target_position={"x": 300, "y": 60},
        force=True,
    )
    page.wait_for_function(f"() => {X_RANGE}[1] < {whole[1] / 2}")
    page.locator(".modebar-btn[data-title='Reset axes']").click()
    page.wait_for_function(f"() => Math.abs({X_RANGE}[1] - {whole[1]}) < 1e-6")
