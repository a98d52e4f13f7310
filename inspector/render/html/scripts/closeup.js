// One output up close: its neighbours, where its errors lie, how they are spread, and the worst of them.
import { add, colour, draw, tail } from "look";
import { plainTable } from "table";

const MOST_NEIGHBOURS = 6;
const HEIGHT = 250;

// Returns a function that shows a row.
export function closeup(holder, run, choose) {
  const readers = {};
  for (const [row, sources] of Object.entries(run.sources)) {
    for (const source of sources.filter(Number.isInteger)) (readers[source] ??= []).push(Number(row));
  }

  // A neighbour is a row, or the name of an input or a weight.
  function chips(parent, neighbours, own) {
    const stack = add(parent, "div");
    for (const row of neighbours.slice(0, MOST_NEIGHBOURS)) {
      if (!Number.isInteger(row)) add(stack, "span", "chip", tail(row, 36)).title = row;
      else {
        const chip = add(stack, "button", run.isMarked(row) ? "chip faulty" : "chip", `${run.text("node", row)}: ${run.text("verdict", row)}`);
        Object.assign(chip, { disabled: row === own, title: run.text("module", row), onclick: () => choose(row) });
      }
    }
    if (neighbours.length > MOST_NEIGHBOURS) add(stack, "span", "quiet", `and ${neighbours.length - MOST_NEIGHBOURS} more`);
  }

  return (row) => {
    const text = (title) => run.text(title, row);
    holder.querySelectorAll(".js-plotly-plot").forEach((chart) => Plotly.purge(chart));
    holder.replaceChildren();
    const which = ["output", "pass"].filter((title) => Number(text(title))).map((title) => `, ${title} ${text(title)}`);
    const module = text("module").replace(/^\d+$/, "module:$&"); // as the verdict names a child of an nn.Sequential
    add(holder, "h3", "", `${text("op")} in ${module}, ${run.words.before_number}${text(run.words.heading)}`, ...which);
    for (const { entry } of run.marks.filter((mark) => mark.row === row && mark.entry !== null)) recall(holder, entry);
    const neighbours = add(holder, "div", "neighbours");
    [run.sources[row] ?? [], [row], readers[row] ?? []].filter((side) => side.length).forEach((side, index) => {
      if (index) neighbours.append("→");
      chips(neighbours, side, row);
    });
    const summary = run.summaries[row];
    const command = `inspector show PATH ${run.arguments[row]}`;
    if (run.isMarked(row) && !run.faulty[row] && summary) add(holder, "p", "", "The kernel is not to blame. What follows shows only what it made of its inputs.");
    if (summary) return pictures(holder, summary, text("shape"), run.faulty[row], command);
    const hint = `Pictures are kept of the gravest outputs only. To see this one: ${command}`;
    add(holder, "p", "quiet", run.arguments[row] && run.allowed[row] !== null ? hint : "It could not be judged, so there are no pictures.");
  };
}

// Repeats what the verdict says of this output, so that the two cannot differ.
function recall(holder, index) {
  const entry = document.querySelectorAll("#verdict .entry")[index];
  const copy = add(holder, "div", "finding", entry.querySelector(".title").cloneNode(true));
  const facts = entry.querySelectorAll('[data-label="cause"], [data-label="step"], [data-label="impact"], [data-label="blame"]');
  add(copy, "dl", "", ...[...facts].map((fact) => fact.cloneNode(true)));
}

function pictures(holder, { count, differing, wrong, nonfinite, maps, errors, values, worst, broken, key }, shape, faulty, command) {
  const tallies = [[count, `in all (${shape})`], [differing, "unlike the reference"], [wrong, "off by more than is allowed"]];
  if (nonfinite) tallies.push([nonfinite, "NaN or Inf on the device"]);
  const tally = tallies.map(([number, what]) => `${number.toLocaleString("en")} ${what}`).join(", ");
  add(holder, "p", "", `Elements: ${tally}. The reference is computed from the device's own inputs to this operator.`);
  const hue = colour(faulty ? "vermilion" : "blue");
  const row = add(holder, "div", "pictures");
  const jobs = maps.map((map) => (chart) => heatMap(chart, map, hue));
  if (errors) jobs.push((chart) => histogram(chart, errors, "Errors", [hue]));
  if (values) jobs.push((chart) => histogram(chart, values, "Values", [colour("sky"), colour("ink")]));
  const charts = jobs.map(() => add(row, "div")); // all first, so that each knows its width
  if (maps.some((map) => map.cells.flat().includes(null))) add(holder, "p", "quiet", "A grey cell has NaN or Inf on one side only.");
  const tables = [["The first with NaN or Inf", broken], ["The worst elements", worst]].filter(([, columns]) => columns?.[0].texts.length);
  for (const [title, columns] of tables) {
    add(holder, "p", "title", title);
    plainTable(holder, columns);
  }
  if (key && tables.length) add(holder, "p", "quiet", key);
  const isWithheld = !values || ((differing || nonfinite) && !tables.length);
  add(holder, "p", "quiet", `${isWithheld ? "This page leaves out what could give a tensor away. " : ""}To see more: ${command}`);
  return Promise.all(jobs.map((job, index) => job(charts[index])));
}

const titled = (text) => ({ height: HEIGHT, title: { text, x: 0, xref: "paper", font: { size: 12 } } });

function heatMap(holder, { cells, peak, block: [dy, dx], down, across }, hue) {
  const trace = {
    type: "heatmap",
    z: cells.map((line) => line.map((share) => (share === null ? null : (share / 100) * peak))),
    ...{ dx, dy, x0: (dx - 1) / 2, y0: (dy - 1) / 2, zmin: 0, zmax: peak || 1 },
    colorscale: [[0, colour("paper")], [1, hue]],
    colorbar: { thickness: 8, outlinewidth: 0, exponentformat: "e", xpad: 2 },
    showscale: peak > 0,
    hovertemplate: "up to %{z:.2g}<extra></extra>",
    hoverongaps: false,
  };
  const axis = (text, size) => ({ title: { text }, showgrid: false, showline: true, mirror: true, fixedrange: true, dtick: size < 8 ? 1 : undefined });
  return draw(holder, [trace], {
    ...titled("Largest absolute error"),
    plot_bgcolor: colour("grey"),
    xaxis: axis(across, cells[0].length),
    yaxis: { ...axis(down, cells.length), autorange: "reversed" },
  });
}

// The first side is filled, and a second is drawn over it as a line. An outline keeps a bar of one element in sight.
function histogram(holder, { low, width, counts }, title, colours) {
  const traces = Object.entries(counts).map(([name, y], index) => ({
    ...{ name, y, x0: low + width / 2, dx: width || 1, hovertemplate: "%{y:,} near %{x:.3g}<extra></extra>" },
    ...(index ? { mode: "lines", line: { shape: "hvh", width: 1, color: colours[index] } } : { type: "bar", marker: { color: colours[index], line: { color: colours[index], width: y.map((count) => (count ? 2 : 0)) } } }),
  }));
  const most = Math.max(...Object.values(counts).flat());
  return draw(holder, traces, {
    ...titled(title),
    bargap: 0,
    legend: { orientation: "h", x: 1, xanchor: "right", y: 1, yanchor: "bottom" },
    xaxis: { title: { text: traces.length > 1 ? "value" : traces[0].name }, showgrid: false, fixedrange: true, nticks: 5 },
    yaxis: { title: { text: "elements" }, range: [0, 1.05 * most], dtick: most < 6 ? 1 : undefined, fixedrange: true },
  });
}
