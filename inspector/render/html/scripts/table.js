// Tables. A column has a text for each row and, if it holds numbers, a rank.
import { jQuery } from "datatables";
import { add, escaped, tail } from "look";

const LONGEST_MODULE = 36;
const MOST_PRINTED = 1000; // rows of one table
const pagedTables = [];
const collator = new Intl.Collator("en", { numeric: true }); // layers.2 before layers.10

// A missing number goes last, whichever way the column is sorted.
const ranked = (sign) => (a, b) => (a === null) - (b === null) || sign * (a - b);
Object.assign(jQuery.fn.dataTable.ext.type.order, {
  "rank-asc": ranked(1),
  "rank-desc": ranked(-1),
  "words-asc": collator.compare,
  "words-desc": (a, b) => collator.compare(b, a),
});

// Sortable and searchable. A row's data is its number. Paper shows a row that `isMarked` however long the table is.
export function table(holder, columns, { isMarked = () => false, ...options } = {}) {
  const grid = jQuery(add(holder, "table")).DataTable({
    data: columns[0].texts.map((_, row) => [row]),
    columns: columns.map(({ title, texts, ranks }) => ({
      title: escaped(title),
      data: 0,
      type: ranks ? "rank" : "words",
      className: ranks ? "number" : "",
      orderSequence: ranks ? ["desc", "asc", ""] : ["asc", "desc", ""],
      render(row, purpose) {
        if (purpose === "sort") return (ranks ?? texts)[row];
        return escaped(purpose === "display" && title === "module" ? tail(texts[row], LONGEST_MODULE) : texts[row]);
      },
      createdCell: (cell, row) => (cell.title = texts[row]),
    })),
    order: [],
    autoWidth: false,
    lengthMenu: [10, 25, 100],
    language: { entries: { _: "rows", 1: "row" } },
    ...options,
  });
  pagedTables.push({ holder, columns, grid, isMarked });
  return grid;
}

// Returns each row's own body. The `beneath` columns go on a second line of it.
export function plainTable(holder, columns, rows = [...columns[0].texts.keys()], beneath = []) {
  const element = add(add(holder, "div", "scroll"), "table");
  const above = columns.filter((column) => !beneath.includes(column));
  const lines = (section, tag, text) => {
    const first = add(section, "tr");
    for (const column of above) add(first, tag, column.ranks ? "number" : "", text(column));
    if (beneath.length) add(add(section, "tr", "beneath"), tag, "", beneath.map(text).join(" · ")).colSpan = above.length;
    return section;
  };
  lines(add(element, "thead"), "th", (column) => column.title);
  return rows.map((row) => lines(add(element, "tbody"), "td", (column) => column.texts[row]));
}

// Beside each paged table, all of its pages as one, in the reader's order and with the reader's search.
// Columns of words move to a second line, from the right, until the table fits.
export function addPaperTables() {
  for (const { holder, columns, grid, isMarked } of pagedTables) {
    const found = grid.rows({ search: "applied" }).indexes().toArray();
    const rows = found.filter((row, place) => place < MOST_PRINTED || isMarked(row));
    const [copy, words] = [add(holder, "div", "on-paper"), columns.filter(({ ranks }) => !ranks)];
    for (let kept = words.length; kept >= 0; kept--) {
      copy.replaceChildren();
      plainTable(copy, columns, rows, words.slice(kept)).forEach((body, place) => body.classList.toggle("faulty", isMarked(rows[place])));
      if (copy.querySelector("table").offsetWidth <= copy.clientWidth) break;
    }
    const [printed, all] = [rows.length, columns[0].texts.length].map((count) => count.toLocaleString("en"));
    if (printed !== all) add(copy, "p", "quiet", `${printed} of ${all} rows are printed.`);
  }
}
