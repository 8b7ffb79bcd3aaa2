// The front end of `explore`'s figure. Its whole state is one string, so the order of messages cannot matter.
{% include "figure.js" %}

async function loadPlotly(source) {
  // `module` is where Plotly's bundle leaves its export.
  const parts = ["const module = {exports: {}};\n", source, "\nexport default module.exports;"];
  const url = URL.createObjectURL(new Blob(parts, {type: "text/javascript"}));
  try {
    return (await import(url)).default;
  } finally {
    URL.revokeObjectURL(url);
  }
}

let loading;

export default {
  async render({model, el}) {
    const [bundle, figure] = await Promise.all(
      ["_plotly_id", "_figure_id"].map(name => model.widget_manager.get_model(model.get(name))),
    );
    const Plotly = await (loading ??= loadPlotly(bundle.get("value")));
    const element = el.appendChild(document.createElement("div"));
    el.style.overflow = "hidden";  // or the figure's own width would keep the cell from shrinking
    const draw = showFigure(Plotly, element, () => figure.get("value"));
    figure.on("change:value", draw);
    return () => {
      figure.off("change:value", draw);
      Plotly.purge(element);
    };
  },
};
