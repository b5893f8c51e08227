// Follows plots/draw.js, which defines drawFigure.

async function loadPlotly(model) {
  const library = await model.widget_manager.get_model(model.get("library_id"));
  await import(URL.createObjectURL(new Blob([library.get("value")], { type: "text/javascript" })));
}

async function render({ model, el }) {
  keepListening(model);
  await (globalThis.ckptlabPlotly ??= loadPlotly(model));
  el.classList.add("ckptlab-chart");
  const div = el.appendChild(document.createElement("div"));
  let drawn, frame;
  const draw = () => {
    if (!div.clientWidth || !model.get("spec")) return; // a hidden chart is drawn when it is shown
    const wanted = [div.clientWidth, getComputedStyle(div).color, model.get("spec")].join();
    if (wanted !== drawn) drawFigure(div, model.get("spec"));
    if (!drawn) div.on("plotly_click", ({ points }) => model.send({ label: points[0].x ?? "", cell: points[0].customdata }));
    drawn = wanted;
  };
  const drawSoon = () => {
    cancelAnimationFrame(frame);
    frame = requestAnimationFrame(draw);
  };
  const size = new ResizeObserver(drawSoon);
  size.observe(div);
  const theme = new MutationObserver(drawSoon);
  theme.observe(document.body, { attributeFilter: ["data-jp-theme-name"] });
  model.on("change:spec", drawSoon);
  return () => {
    size.disconnect();
    theme.disconnect();
    model.off("change:spec", drawSoon);
    cancelAnimationFrame(frame);
    Plotly.purge(div);
  };
}

export default { render };
