// A language model's accumulated error, by run and layer.
import { add, colour, draw, escaped, tail } from "look";

const LONGEST = 48;

export function tokens(holder, { layers, runs, errors, range, differing }) {
  const [low, high] = range.map(Math.log10);
  const decades = Array.from({ length: Math.floor(high) - Math.ceil(low) + 1 }, (_, i) => Math.ceil(low) + i);
  const places = [...layers.keys()];
  const grid = {
    type: "heatmap",
    x: runs,
    y: places,
    z: errors.map((row) => row.map((error) => (error === null ? null : Math.min(Math.max(Math.log10(error), low), high)))),
    zmin: low,
    zmax: high,
    colorscale: [[0, colour("rule")], [0.6, colour("orange")], [1, colour("vermilion")]],
    colorbar: { tickvals: decades, ticktext: decades.map((decade) => `1e${decade}`), thickness: 12, outlinewidth: 0 },
    text: errors.map((row, layer) => row.map((error, i) => `${escaped(layers[layer])}<br>run ${runs[i]}: ${error}`)),
    hoverinfo: "text",
    hoverongaps: false,
  };
  const marks = {
    name: "another token is chosen",
    mode: "markers",
    x: differing,
    y: differing.map(() => layers.length - 1),
    marker: { color: colour("ink"), size: 8 },
    hoverinfo: "skip",
  };
  return draw(add(holder, "div"), [grid, marks], {
    height: 110 + 17 * layers.length,
    showlegend: differing.length > 0,
    xaxis: { title: { text: "run" }, showgrid: false, dtick: Math.ceil(runs.length / 25), range: [runs[0] - 0.5, runs.at(-1) + 0.5] },
    yaxis: {
      tickvals: places,
      ticktext: layers.map((name) => escaped(tail(name, LONGEST))),
      ticklabelstandoff: 6,
      range: [layers.length - 0.5, -0.5],
      showgrid: false,
      fixedrange: true,
    },
  });
}
