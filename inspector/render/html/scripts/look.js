// What all parts share: elements, colours, and one look for charts.

export const DOUBLE_CLICK_MS = 350;

const root = document.documentElement;
const style = getComputedStyle(root);
const charts = new WeakMap(); // what each was last drawn from

// For `draw`, which looks the colour up each time that it paints, since the theme may have changed.
export const colour = (name) => () => style.getPropertyValue(`--${name}`).trim();

function inTheme(value) {
  if (typeof value === "function") return value();
  if (Array.isArray(value)) return value.map(inTheme);
  if (value === null || typeof value !== "object") return value;
  return Object.fromEntries(Object.entries(value).map(([key, part]) => [key, inTheme(part)]));
}

// Strings among the children stay text.
export function add(parent, tag, className = "", ...children) {
  const element = parent.appendChild(Object.assign(document.createElement(tag), { className }));
  element.append(...children);
  return element;
}

// Plotly and DataTables both take markup, so whatever came from a file goes through this.
export const escaped = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

// Lets the browser paint and answer.
export const pause = () => new Promise((resume) => setTimeout(resume));

// Paths differ at their ends.
export const tail = (text, most) => (text.length > most ? `…${text.slice(1 - most)}` : text);

export async function draw(holder, traces, { xaxis, yaxis, ...layout }) {
  const axis = { gridcolor: colour("rule"), linecolor: colour("rule"), zeroline: false, automargin: true, exponentformat: "e" };
  const look = {
    paper_bgcolor: "transparent",
    plot_bgcolor: "transparent",
    font: { family: "system-ui, sans-serif", size: 12, color: colour("ink") },
    hoverlabel: { bgcolor: colour("paper"), bordercolor: colour("grey"), font: { color: colour("ink") }, align: "left" },
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom", traceorder: "normal" },
    margin: { l: 10, r: 10, t: 30, b: 10 },
    xaxis: { ...axis, ...xaxis },
    yaxis: { ...axis, ...yaxis },
  };
  holder.style.height = `${layout.height}px`;
  // Plotly would take a swipe for a drag. Kept from it, a swipe scrolls the page, and a tap arrives as a click.
  if (!charts.has(holder)) holder.addEventListener("touchstart", (event) => event.stopPropagation(), { capture: true, passive: true });
  charts.set(holder, { traces, layout: { ...look, ...layout } });
  await window.plotlyLoaded;
  return paint(holder);
}

function paint(holder) {
  const { traces, layout } = inTheme(charts.get(holder));
  const size = root.classList.contains("printing") ? { width: holder.clientWidth } : { autosize: true };
  const config = { displayModeBar: false, responsive: true, doubleClick: "autosize", doubleClickDelay: DOUBLE_CLICK_MS, showTips: false };
  return Plotly.react(holder, traces, { ...layout, ...size }, config);
}

// For a new theme, or for paper. It waits for nothing, since a browser prints as soon as its handlers return.
export const repaint = () => document.querySelectorAll(".js-plotly-plot").forEach(paint);

// Changes the shapes that lie over a chart.
export function overlay(holder, shapes) {
  charts.get(holder).layout.shapes = shapes;
  return Plotly.relayout(holder, { shapes: inTheme(shapes) });
}

// Calls `redraw(from, to)` at once, and whenever the reader zooms in or out.
// Returns a function that brings a place into view, at the same zoom.
export async function zoomable(holder, whole, redraw) {
  await redraw(...whole);
  holder.on("plotly_relayout", (change) => {
    if (change["xaxis.autorange"]) redraw(...whole);
    else if ("xaxis.range[0]" in change || "xaxis.range[1]" in change) redraw(...holder.layout.xaxis.range);
  });
  return async (place) => {
    const [from, to] = holder.layout.xaxis.range;
    if (place < from || place > to) await redraw(place - (to - from) / 2, place + (to - from) / 2);
  };
}
