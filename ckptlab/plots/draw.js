// Draws a figure at the width of `div`, in the colours of the page around it.
function drawFigure(div, json) {
  const { data, layout } = JSON.parse(json);
  const color = getComputedStyle(div).color;
  const clear = "rgba(0, 0, 0, 0)";
  const themed = {
    ...layout,
    width: div.clientWidth,
    font: { ...layout.font, color },
    paper_bgcolor: clear,
    plot_bgcolor: clear,
    modebar: { bgcolor: clear, color: "#888", activecolor: color },
  };
  return Plotly.react(div, data, themed, {
    showSendToCloud: false,
    displaylogo: false,
    modeBarButtons: [["zoom2d", "pan2d", "resetScale2d", "toImage"]],
  });
}
