// Named bars, in one or more groupings.
import { add, draw, escaped, tail } from "look";

const LONGEST = 48;

export function bars(holder, { axis, stacked, views, first }) {
  if (views.length > 1) {
    const choice = add(add(holder, "h3", "", "By "), "select", "", ...views.map((view) => new Option(view.title)));
    choice.selectedIndex = first;
    choice.ariaLabel = "Grouping";
    choice.onchange = () => show(views[choice.selectedIndex]);
  }
  const chart = add(holder, "div");

  function show({ labels, series }) {
    const places = [...labels.keys()];
    const traces = series.map(({ name, colour, values }) => ({
      type: "bar",
      orientation: "h",
      name,
      x: values,
      y: places,
      marker: { color: colour },
      customdata: labels.map(escaped),
      hovertemplate: `%{customdata}<br>${name}: %{x:.3g}<extra></extra>`,
    }));
    const ticktext = labels.map((label) => escaped(tail(label, LONGEST)));
    return draw(chart, traces, {
      height: 90 + 24 * labels.length,
      barmode: stacked ? "stack" : "group",
      showlegend: true,
      xaxis: { title: { text: axis }, minexponent: 6, fixedrange: true },
      yaxis: { tickvals: places, ticktext, ticklabelstandoff: 6, autorange: "reversed", showgrid: false, fixedrange: true },
    });
  }
  return show(views[first]);
}
