// Introduced against accumulated error, in the order that the operators ran.
import { DOUBLE_CLICK_MS, colour, draw, escaped, overlay, zoomable } from "look";

const MOST_BARS = 400;

// Returns a function that marks a row.
export async function errorChart(holder, run, choose) {
  const [introduced, allowed, accumulated] = ["introduced", "allowed", "rel_l2"].map((name) => run[name].map((value) => Number(value ?? NaN)));
  const count = introduced.length;
  const fits = (value) => value > 0 && value < Infinity;
  const decades = [introduced, allowed, accumulated].flat().filter(fits).map(Math.log10);
  const low = Math.floor(decades.reduce((a, b) => Math.min(a, b), decades[0] ?? -8)) - 0.5;
  const high = Math.ceil(decades.reduce((a, b) => Math.max(a, b), low)) + 0.5;
  const offScale = (row) => introduced[row] === Infinity || accumulated[row] === Infinity || (run.faulty[row] && !fits(introduced[row]));
  const graver = (a, b) => ((run.isMarked(b) - run.isMarked(a) || (introduced[b] || 0) - (introduced[a] || 0)) > 0 ? b : a);
  let shapes = [];

  function describe(row) {
    const text = (title) => escaped(run.text(title, row));
    const figures = ["introduced", "allowed", "accumulated"].map((title) => `${title} ${text(title)}`).join(", ");
    return `<b>${text("node")}</b>: ${text("verdict")}<br>${text("module")}, ${run.words.before_number}${text(run.words.heading)}<br>${figures}`;
  }

  const panTo = await zoomable(holder, [-0.5, count - 0.5], (from, to) => {
    // Where there are more rows than pixels, each group of them is shown by its gravest.
    const [first, last] = [Math.max(0, Math.floor(from)), Math.min(count - 1, Math.ceil(to))];
    const size = Math.max(1, Math.ceil((last - first + 1) / MOST_BARS));
    const groups = [];
    for (let start = first; start <= last; start += size) {
      groups.push(Array.from({ length: Math.min(size, last + 1 - start) }, (_, index) => start + index));
    }
    const rows = groups.map((group) => group.reduce(graver));
    const x = groups.map((group) => (group[0] + group.at(-1)) / 2);
    const values = (of, keep = () => true) => rows.map((row) => (keep(row) && fits(of[row]) ? of[row] : null));
    const largest = groups.map((group) => Math.max(0, ...group.map((row) => accumulated[row]).filter(fits)) || null);
    const flags = (name, decade, test, marker) => ({ name, mode: "markers", marker, y: groups.map((group, index) => (test(group, rows[index]) ? 10 ** decade : null)) });
    const traces = [
      { name: "introduced", type: "bar", y: values(introduced, (row) => !run.faulty[row]), width: 0.8 * size, marker: { color: colour("sky") } },
      { name: "introduced, faulty", type: "bar", y: values(introduced, (row) => run.faulty[row]), width: 0.8 * size, marker: { color: colour("vermilion"), line: { color: colour("vermilion"), width: 1 } } },
      { name: "allowed", mode: "markers", y: values(allowed), marker: { symbol: "line-ew", size: Math.min(14, 900 / rows.length), line: { color: colour("grey"), width: 1.5 } } },
      { name: "accumulated", mode: "lines+markers", y: largest, line: { color: colour("ink"), width: 1.2 }, marker: { size: rows.length > 100 ? 2 : 5 } },
      flags("introduces none", low + 0.2, (_, row) => introduced[row] === 0, { color: colour("sky"), size: rows.length > 100 ? 3 : 6 }),
      flags("has NaN or Inf", high - 0.2, (group) => group.some((row) => run.nonfinite[row]), { color: colour("grey"), symbol: "x-thin-open", size: 6 }),
      flags("a finding, not the kernel's", high - 0.2, (group) => group.some((row) => run.isMarked(row) && !run.faulty[row]), { color: colour("vermilion"), symbol: "diamond", size: 11 }),
      flags("off the scale", high - 0.2, (group) => group.some(offScale), { color: colour("vermilion"), symbol: "triangle-up", size: 8 }),
    ].filter((trace) => trace.y.some((value) => value !== null));
    const tickvals = groups.filter((_, index) => index % Math.ceil(groups.length / 16) === 0).map(([row]) => row);
    // Unseen, and behind every row, so that one without a bar can be chosen too.
    const target = { mode: "none", y: rows.map(() => 10 ** (high - 0.5)), customdata: rows, hovertext: rows.map(describe), hoverinfo: "text", showlegend: false };
    return draw(holder, [...traces, target].map((trace) => ({ x, hoverinfo: "skip", ...trace })), {
      height: 330,
      barmode: "overlay",
      hovermode: "x",
      hoverdistance: -1,
      showlegend: true,
      shapes,
      xaxis: { title: { text: `${run.words.instruction}, with a bar for each output${size > 1 ? `; each shows the gravest of ${size}` : ""}` }, range: [from, to], showgrid: false, tickvals, ticktext: tickvals.map((row) => run.text(run.words.heading, row)) },
      yaxis: { title: { text: "relative L2 error" }, type: "log", range: [low, high], tickformat: ".0e", dtick: Math.ceil((high - low) / 9), fixedrange: true },
    });
  });
  // Choosing scrolls the page, so a click waits to see whether it is the first half of a double click.
  let waiting, isFirstPress;
  const onPress = ({ detail }) => {
    clearTimeout(waiting);
    isFirstPress = detail < 2;
  };
  holder.addEventListener("mousedown", onPress, { capture: true });
  holder.on("plotly_click", ({ points }) => {
    if (isFirstPress) waiting = setTimeout(choose, DOUBLE_CLICK_MS, points[0].customdata);
  });

  return async (row) => {
    await panTo(row);
    const line = { color: colour("ink"), width: 1, dash: "dot" };
    shapes = [{ type: "line", x0: row, x1: row, yref: "paper", y0: 0, y1: 1, line, layer: "below" }];
    return overlay(holder, shapes);
  };
}
