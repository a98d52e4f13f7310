// What all parts share: elements, colours, and one look for charts.

export const dark = matchMedia("(prefers-color-scheme: dark)");

const style = getComputedStyle(document.documentElement);
export const colour = (name) => style.getPropertyValue(`--${name}`).trim();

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
  await window.plotlyLoaded;
  return Plotly.react(holder, traces, { ...look, ...layout }, { displayModeBar: false, responsive: true, doubleClick: "autosize" });
}

// Calls `redraw(from, to)` at once, and whenever the reader zooms in or out.
export async function zoomable(holder, whole, redraw) {
  await redraw(...whole);
  holder.on("plotly_relayout", (change) => {
    if (change["xaxis.autorange"]) redraw(...whole);
    else if ("xaxis.range[0]" in change || "xaxis.range[1]" in change) redraw(...holder.layout.xaxis.range);
  });
}
