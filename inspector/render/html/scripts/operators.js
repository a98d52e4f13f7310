// The error chart, the error table and the close-up, which share one chosen row.
import { closeup } from "closeup";
import { errorChart } from "error-chart";
import { add, pause } from "look";
import { table } from "table";

export async function operators(holder, data) {
  const columns = Object.fromEntries(data.table.map(({ title, texts }) => [title, texts]));
  const run = { ...data, text: (title, row) => columns[title]?.[row] };
  const [chart, rows, panel] = ["along", "rows", "closeup"].map((id) => Object.assign(add(holder, "div"), { id }));
  let chosen = null;

  const marker = errorChart(chart, run, choose);
  const show = closeup(panel, run, choose);
  const grid = table(rows, data.table, {
    rowCallback(element, [row]) {
      element.classList.toggle("faulty", Boolean(data.faulty[row]));
      element.classList.toggle("chosen", row === chosen);
    },
  });
  grid.on("click", "tbody tr", (event) => {
    const picked = grid.row(event.currentTarget).data();
    if (picked) choose(picked[0]);
  });

  function turnTo(row) {
    chosen = row;
    const place = () => grid.rows({ search: "applied" }).indexes().indexOf(row);
    if (place() < 0) grid.search("").draw();
    grid.page(Math.floor(place() / grid.page.len())).draw("page");
  }

  function choose(row) {
    turnTo(row);
    return Promise.all([marker.then((mark) => mark(row)), show(row)]);
  }

  for (const fact of document.querySelectorAll('#verdict dd[data-label="node"]')) {
    const own = [...columns.node.keys()].filter((row) => columns.node[row] === fact.textContent);
    if (!own.length) continue;
    fact.replaceChildren();
    add(fact, "button", "link", columns.node[own[0]]).onclick = () => {
      choose(own.find((row) => data.faulty[row]) ?? own[0]);
      panel.scrollIntoView();
    };
  }
  turnTo(data.first);
  await marker;
  await pause();
  await choose(chosen);
}
