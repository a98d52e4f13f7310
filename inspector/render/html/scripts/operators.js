// One run's error chart, error table and close-up, which share one chosen row.
import { closeup } from "closeup";
import { errorChart } from "error-chart";
import { add, pause } from "look";
import { table } from "table";

const shownRuns = [];

export async function operators(holder, data) {
  const columns = Object.fromEntries(data.table.map(({ title, texts }) => [title, texts]));
  const marked = new Set(data.marks.map(({ row }) => row));
  const isMarked = (row) => marked.has(row) || Boolean(data.faulty[row]);
  const run = { ...data, isMarked, text: (title, row) => columns[title]?.[row] };
  const suffix = shownRuns.length ? `-${data.run}` : "";
  const [chart, rows, panel] = ["along", "rows", "closeup"].map((name) => Object.assign(add(holder, "div", name), { id: name + suffix }));
  let chosen = null;

  const marker = errorChart(chart, run, open);
  const show = closeup(panel, run, (row) => choose(row).then(() => panel.focus({ preventScroll: true })));
  const grid = table(rows, data.table, {
    isMarked,
    rowCallback(element, [row]) {
      element.classList.toggle("faulty", isMarked(row));
      element.classList.toggle("chosen", row === chosen);
      element.ariaSelected = row === chosen;
      element.tabIndex = 0;
    },
  });
  const listed = () => grid.rows({ search: "applied" }).indexes().toArray();

  function turnTo(row) {
    chosen = row;
    if (!listed().includes(row)) {
      rows.querySelector("input[type=search]").value = "";
      grid.search("").draw();
    }
    grid.page(Math.floor(listed().indexOf(row) / grid.page.len())).draw("page");
  }

  function choose(row) {
    turnTo(row);
    return Promise.all([marker.then((mark) => mark(row)), show(row)]);
  }

  async function open(row) {
    await choose(row);
    panel.scrollIntoView({ block: "nearest" });
    panel.focus({ preventScroll: true });
  }

  // The arrow keys step through `order`, and Enter goes to the close-up. Returns the row that the key chose.
  function onKey(event, row, order, [back, forward]) {
    const place = order.indexOf(row);
    const next = { [back]: order[place - 1] ?? row, [forward]: order[place + 1] ?? row, Home: order[0], End: order.at(-1), " ": row, Enter: row }[event.key];
    if (next === undefined || event.altKey || event.metaKey) return undefined;
    event.preventDefault();
    (event.key === "Enter" ? open : choose)(next);
    return next;
  }

  grid.on("click", "tbody tr", (event) => {
    const picked = grid.row(event.currentTarget).data();
    if (!picked) return;
    choose(picked[0]).then(() => panel.firstChild.scrollIntoView({ block: "nearest" }));
    grid.row(picked[0]).node().focus();
  });
  grid.on("keydown", "tbody tr", (event) => {
    const picked = grid.row(event.currentTarget).data();
    const next = picked && onKey(event, picked[0], listed(), ["ArrowUp", "ArrowDown"]);
    if (next !== undefined) grid.row(next).node().focus();
  });
  Object.assign(chart, { tabIndex: 0, role: "group", ariaLabel: "Errors by operator. The left and right arrows choose a bar, and Enter opens it." });
  chart.onkeydown = (event) => onKey(event, chosen, [...data.faulty.keys()], ["ArrowLeft", "ArrowRight"]);
  // A click takes the focus to the close-up or to a row, and the left and right arrows go on working there.
  for (const part of [panel, rows.querySelector("tbody")]) {
    part.addEventListener("keydown", (event) => {
      if (!["ArrowLeft", "ArrowRight"].includes(event.key)) return;
      const next = onKey(event, chosen, [...data.faulty.keys()], ["ArrowLeft", "ArrowRight"]);
      if (next !== undefined) (part === panel ? panel : grid.row(next).node()).focus({ preventScroll: true });
    });
  }
  panel.tabIndex = -1;

  shownRuns.push({ marks: data.marks, nodes: columns.node, open });
  turnTo(data.first);
  await marker;
  await pause();
  await choose(chosen);
}

// A finding's node opens its close-up, in the first run that has one.
export function linkFindings() {
  document.querySelectorAll("#verdict .entry").forEach((entry, index) => {
    const isOwn = (mark) => mark.entry === index;
    const run = shownRuns.find(({ marks }) => marks.some(isOwn));
    if (!run) return;
    const { row } = run.marks.find(isOwn);
    const fact = entry.querySelector('dd[data-label="node"]') ?? add(entry.querySelector("dl"), "dd", "whole", run.nodes[row]);
    const node = fact.textContent;
    fact.replaceChildren();
    add(fact, "button", "link", node).onclick = () => run.open(row);
  });
}
