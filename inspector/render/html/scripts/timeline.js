// One run along its clock.
import { add, colour, draw, escaped, zoomable } from "look";

const MOST_SLICES = 600; // of each kind

export function timeline(holder, { unit, lanes, series }) {
  const chart = add(holder, "div");
  const caption = add(holder, "p", "quiet");
  const end = series.flatMap(({ start, length }) => start.map((at, i) => at + length[i])).reduce((a, b) => Math.max(a, b), 0);

  return zoomable(chart, [0, end], (from, to) => {
    let hidden = 0;
    const traces = series.map(({ name, start, length, lane, label, module, ...own }) => {
      const inView = [...start.keys()].filter((i) => start[i] <= to && start[i] + length[i] >= from);
      const shown = inView.sort((a, b) => length[b] - length[a]).slice(0, MOST_SLICES);
      shown.reverse(); // the wide ones last, so that their edges show
      const isWide = (i, share) => length[i] > (to - from) * share;
      hidden += inView.length - shown.length;
      return {
        type: "bar",
        orientation: "h",
        name,
        base: shown.map((i) => start[i]),
        x: shown.map((i) => length[i]),
        y: shown.map((i) => lane[i]),
        width: 0.8,
        marker: { color: own.colour, line: { color: shown.map((i) => (isWide(i, 0.004) ? colour("paper") : own.colour)), width: 1 } },
        text: shown.map((i) => (isWide(i, 0.006 * (label[i].length + 1)) ? escaped(label[i]) : "")),
        textposition: "inside",
        insidetextanchor: "middle",
        hovertext: shown.map((i) => [label[i], module[i], `${length[i]} ${unit}`].filter(Boolean).map(escaped).join("<br>")),
        hoverinfo: "text",
      };
    });
    caption.textContent = hidden ? `The ${hidden.toLocaleString("en")} shortest are hidden. ` : "";
    add(caption, "span", "on-screen with-mouse", "Drag to zoom; double-click to see all.");
    return draw(chart, traces, {
      height: 85 + 38 * lanes.length,
      barmode: "overlay",
      showlegend: true,
      xaxis: { title: { text: unit }, minexponent: 6, range: [from, to] },
      yaxis: { tickvals: [...lanes.keys()], ticktext: lanes, ticklabelstandoff: 6, range: [lanes.length - 0.5, -0.5], showgrid: false, fixedrange: true },
    });
  });
}
