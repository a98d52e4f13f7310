// Named bars, in one or more groupings.
import { add, draw, escaped, tail } from "look";

const LONGEST = 48;
const phone = matchMedia("screen and (max-width: 640px)"); // there each name stands above its bar

export function bars(holder, { axis, stacked, views, first }) {
  if (views.length > 1) {
    const choice = add(add(holder, "h3", "", "By "), "select", "", ...views.map((view) => new Option(view.title)));
    choice.selectedIndex = first;
    choice.ariaLabel = "Grouping";
    choice.onchange = () => show(views[choice.selectedIndex]);
  }
  const chart = add(holder, "div");
  let current = views[first];
  phone.addEventListener("change", () => show(current));

  function show(view) {
    const { labels, series } = (current = view);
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
    const above = (text, y) => ({ text, y, x: 0, xref: "paper", xanchor: "left", yanchor: "bottom", yshift: 6, showarrow: false });
    return draw(chart, traces, {
      height: 90 + (phone.matches ? 38 : 24) * labels.length,
      bargap: phone.matches ? 0.6 : 0.2,
      barmode: stacked ? "stack" : "group",
      annotations: phone.matches ? ticktext.map(above) : [],
      showlegend: true,
      xaxis: { title: { text: axis }, minexponent: 6, fixedrange: true },
      yaxis: { tickvals: places, ticktext, showticklabels: !phone.matches, ticklabelstandoff: 6, range: [labels.length - 0.5, phone.matches ? -0.8 : -0.5], showgrid: false, fixedrange: true },
    });
  }
  return show(current);
}
