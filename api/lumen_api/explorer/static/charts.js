// Draws charts with Plotly, from the data that `for_browser` in charts.py makes.
// Plotly reads its labels as markup, so it gets only numbers and times. Names go into the readout above, as text.

const MIN_SLOTS = 14; // With fewer periods than this, bars keep their width and leave the left side empty.

export async function drawAll(elements) {
  await new Promise((onload, onerror) => {
    document.head.append(Object.assign(document.createElement("script"), { src: document.body.dataset.plotly, onload, onerror }));
  });
  for (const element of elements) {
    const chart = JSON.parse(element.dataset.chart);
    const draw = () => Plotly.react(element, ...figure(chart, element), { displayModeBar: false, responsive: true });
    await draw();
    matchMedia("(prefers-color-scheme: dark)").addEventListener("change", draw);
    // Candles have padding at the front, so a point is counted from the end.
    element.on("plotly_hover", ({ points: [at] }) => showReadout(element, chart.readouts.at(at.pointNumber - at.data.x.length)));
    element.on("plotly_unhover", () => showReadout(element, chart.readouts.at(-1)));
  }
}

function showReadout(element, pairs) {
  element.previousElementSibling.querySelectorAll("bdi").forEach((value, index) => (value.textContent = pairs[index][1]));
}

// Returns the stylesheet's colours for the current scheme.
function palette(element) {
  const probe = element.parentElement.appendChild(document.createElement("i"));
  const colours = {};
  for (const name of ["accent", "good", "bad", "faint", "line", "card"]) {
    probe.style.color = `var(--${name})`;
    colours[name] = getComputedStyle(probe).color;
  }
  probe.remove();
  return colours;
}

// Returns Plotly's traces and layout. A price has the main axis, and any bars then have a strip below it.
function figure(chart, element) {
  const xs = chart.times.map((time) => Date.parse(`${time.replace(" ", "T")}Z`));
  const colours = palette(element), step = chart.stepMs;
  const price = chart.series.find((series) => series.style === "line" || series.style === "candles");
  const hasStrip = price && chart.series.length > 1;
  const asTime = (ms) => new Date(ms).toISOString().slice(0, -1); // Plotly would show a number in local time.
  const shared = { x: xs.map(asTime), hoverinfo: "none" };

  const traces = chart.series.map(({ style, values }) => {
    if (style === "line") {
      const mode = values.length > 60 ? "lines" : "lines+markers";
      return { ...shared, type: "scatter", mode, y: values, line: { color: colours.accent, width: 2 }, marker: { size: 5 } };
    }
    if (style === "candles") {
      // Plotly makes candles as wide as the smallest distance between two, so two out of sight fix that at one step.
      const padding = [MIN_SLOTS + 3, MIN_SLOTS + 2].map((steps) => asTime(xs[0] - steps * step));
      const part = (index) => [values[0], values[0], ...values].map((candle) => candle[index]);
      const look = (color) => ({ line: { color, width: 1.2 }, fillcolor: color });
      return {
        ...shared, type: "candlestick", x: [...padding, ...shared.x],
        open: part(0), high: part(1), low: part(2), close: part(3), increasing: look(colours.good), decreasing: look(colours.bad),
      };
    }
    const marker = { color: style === "failures" ? colours.bad : colours.accent, opacity: hasStrip ? 0.35 : 0.9, line: { width: 0 } };
    return { ...shared, type: "bar", y: values, width: 0.72 * step, marker, yaxis: hasStrip ? "y2" : "y" };
  });

  const axis = { fixedrange: true, zeroline: false, automargin: true, gridcolor: colours.line };
  const firstShown = price?.style === "line" ? xs[0] : Math.min(xs[0], xs.at(-1) - (MIN_SLOTS - 1) * step);
  const margin = Math.max(0.6 * step, (xs.at(-1) - firstShown) / 100);
  const layout = {
    margin: { l: 16, r: 72, t: 8, b: 30 },
    font: { family: getComputedStyle(element).fontFamily, size: 11, color: colours.faint },
    paper_bgcolor: "transparent", plot_bgcolor: "transparent",
    showlegend: false, dragmode: false, hovermode: "x", hoverdistance: 1000, barmode: "overlay", boxgap: 0.15, boxgroupgap: 0.15,
    xaxis: {
      ...axis, type: "date", range: [asTime(firstShown - margin), asTime(xs.at(-1) + margin)], anchor: hasStrip ? "y2" : "y",
      showgrid: false, rangeslider: { visible: false }, tickangle: 0,
      showspikes: true, spikemode: "across", spikethickness: -1, spikedash: "dot", spikecolor: colours.faint,
    },
    yaxis: { ...axis, side: "right", domain: [hasStrip ? 0.22 : 0, 1], nticks: 6, ticklabelstandoff: 6, exponentformat: "B", minexponent: 5 },
    yaxis2: { ...axis, domain: [0, 0.18], visible: false },
  };
  if (price) {
    const last = price.style === "candles" ? price.values.at(-1)[3] : price.values.at(-1);
    const text = Number(last.toPrecision(5)).toString();
    layout.shapes = [{ type: "line", xref: "paper", x0: 0, x1: 1, y0: last, y1: last, line: { color: colours.accent, width: 1, dash: "dot" } }];
    layout.annotations = [{ text, xref: "paper", x: 1, xanchor: "left", y: last, showarrow: false, bgcolor: colours.accent, borderpad: 3, font: { color: colours.card } }];
  }
  return [traces, layout];
}
