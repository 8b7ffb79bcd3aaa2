"""`ddpsim.explore`."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache, lru_cache
from typing import Any

from plotly.graph_objects import Figure, FigureWidget
from plotly.offline import get_plotlyjs

from ddpsim.data.checks import check_type
from ddpsim.data.cluster import Cluster
from ddpsim.data.plan import Plan
from ddpsim.data.settings import BASELINE, Bucketing, BucketSettings, Compression
from ddpsim.data.workload import Workload
from ddpsim.errors import InputError
from ddpsim.planner.planning import quiet_plan
from ddpsim.strategies import parse_settings
from ddpsim.strategies.simulation import timeline_of
from ddpsim.units import MIB
from ddpsim.views.describe_results import describe_plan
from ddpsim.views.description import Description, counted
from ddpsim.views.figures import baselines_and_plan, usual_world_sizes
from ddpsim.views.html import render
from ddpsim.views.timeline_figure import timelines

_CAPS_MB = (0.1, 0.25, 0.5, 1, 2, 3, 5, 7, 10, 15, 20, 25, 35, 50, 75, 100, 150, 200, 300, 500, 1000, 2000, 5000)
_SLIDER_LAYOUT = {"width": "380px", "max_width": "98%"}
_FIRST_CAP_MB = 10
_FACTORS = (0.1, 0.15, 0.25, 0.35, 0.5, 0.7, 1, 1.4, 2, 3, 4, 7, 10)


def explore(
    workload: Workload,
    cluster: Cluster,
    *,
    strategy: str = BASELINE,
    deterministic: bool = False,
    torch_version: str | None = None,
    bucketing: Bucketing | None = None,
    compression: Compression | None = None,
    **ddp_kwargs: Any,
) -> Any:
    """A notebook widget: sliders for cap, world size, bandwidth and latency over the timelines that they redraw.

    The keywords are those of `plan`; `bucket_cap_mb` is where the first slider starts. Under DDP, the advice below
    the figure compares the plan with that slider's cap. Needs the `widgets` extra.

    Example:
        ddpsim.explore(workload, cluster, strategy="sharded")  # as a cell's last line
    """
    check_type("workload", workload, Workload)
    check_type("cluster", cluster, Cluster)
    modes = {"deterministic": deterministic, "bucketing": bucketing, "compression": compression}
    settings = parse_settings(strategy, ddp_kwargs | modes)
    try:
        import anywidget  # noqa: F401  # Plotly's FigureWidget needs it
        import ipywidgets
    except ImportError as error:
        raise ImportError(
            f"ddpsim.explore needs {error.name}; install the widgets extra with `pip install '.[widgets]'` in a clone, "
            "then restart Jupyter"
        ) from None

    @lru_cache(maxsize=32)
    def plan_for(world_size: int, bandwidth: float, latency: float, cap_mb: float | None) -> Plan:
        changed = cluster.resized(world_size).scaled(bandwidth=bandwidth, latency=latency)
        yours = settings.with_caps(bucket_cap_mb=cap_mb) if isinstance(settings, BucketSettings) else settings
        return quiet_plan(workload, changed, yours, torch_version)

    def slider(name: str, values: Iterable[float], start: float, label: Callable[[Any], str]) -> Any:
        options = [(label(value), value) for value in sorted({*values, start})]
        # Continuous updates would queue a redraw for every stop that a drag passes.
        return ipywidgets.SelectionSlider(
            description=name, options=options, value=start, continuous_update=False, layout=_SLIDER_LAYOUT
        )

    sliders = [
        slider("World size", usual_world_sizes(cluster), cluster.world_size, lambda size: counted(size, "rank")),
        slider("Bandwidth", _FACTORS, 1, "×{:g}".format),
        slider("Latency", _FACTORS, 1, "×{:g}".format),
    ]
    if isinstance(settings, BucketSettings):
        caps_mb = [cap for cap in _CAPS_MB if cap * MIB < 2.5 * workload.size_bytes]
        first_mb = _FIRST_CAP_MB if settings.bucket_cap_mb is None else settings.bucket_cap_mb
        sliders.insert(0, slider("Bucket cap", caps_mb, first_mb, "{:g} MiB".format))
    figure, summary = _live_figure_class()(), ipywidgets.HTML()

    def draw() -> None:
        values = {each.description: each.value for each in sliders}
        cap_mb = values.get("Bucket cap")
        # A DDP plan is compared with a cap that it is given, but a sharded one would keep it.
        plan = plan_for(
            values["World size"], values["Bandwidth"], values["Latency"], cap_mb if strategy == BASELINE else None
        )
        summary.value = render("cell.html", description=replace(describe_plan(plan), facts=(), tables=()))
        figure.become(_figure(plan, cap_mb))

    def redraw(_change: object) -> None:
        try:
            draw()
        except InputError as error:  # raised from a callback, it would only reach Jupyter's log
            summary.value = render("cell.html", description=Description(title="Not redrawn", failures=[str(error)]))

    draw()
    for each in sliders:
        each.observe(redraw, names="value")
    return ipywidgets.VBox([ipywidgets.HBox(sliders, layout={"flex_flow": "row wrap"}), figure, summary])


def _figure(plan: Plan, cap_mb: float | None) -> Figure:
    steps, ranks = baselines_and_plan(plan).values(), counted(plan.cluster.world_size, "rank")
    if cap_mb is None:
        return timelines(*steps, title=f"DDP and the plan on {ranks}")
    chosen = timeline_of(plan, bucket_cap_mb=cap_mb)
    return timelines(chosen, *steps, title=f"Your cap, DDP's default and the plan on {ranks}")


@cache
def _live_figure_class() -> Any:
    """Made on first use, since its base class exists only with the `widgets` extra."""
    from ipywidgets import Label
    from traitlets import Unicode

    class LiveFigure(FigureWidget):  # type: ignore[misc]
        """A FigureWidget whose front end reads Plotly and the whole figure from two plain widgets that are not shown.

        anywidget drops every later message to a widget whose module took two seconds to load, and Plotly's own front
        end loses changes that arrive while it loads. On a busy machine both happen, but not to a `Label`.
        """

        _esm = render("widget.js")
        _plotly_id, _figure_id = Unicode().tag(sync=True), Unicode().tag(sync=True)

        def __init__(self) -> None:
            # Before the widget opens, so that the browser gets the ids with its first message.
            self._plotly, self._figure = Label(get_plotlyjs()), Label()
            self._plotly_id, self._figure_id = self._plotly.model_id, self._figure.model_id
            super().__init__()

        def become(self, figure: Figure) -> None:
            with self.hold_sync():
                self.data, self.layout = (), figure.layout
                self.add_traces(figure.data)
            self._figure.value = figure.to_json()

    return LiveFigure
