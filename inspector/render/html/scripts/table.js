// Tables. A column has a text for each row and, if it holds numbers, a rank.
import { jQuery } from "datatables";
import { add, escaped, tail } from "look";

const LONGEST_MODULE = 36;
const collator = new Intl.Collator("en", { numeric: true }); // layers.2 before layers.10

// A missing number goes last, whichever way the column is sorted.
const ranked = (sign) => (a, b) => (a === null) - (b === null) || sign * (a - b);
Object.assign(jQuery.fn.dataTable.ext.type.order, {
  "rank-asc": ranked(1),
  "rank-desc": ranked(-1),
  "words-asc": collator.compare,
  "words-desc": (a, b) => collator.compare(b, a),
});

// Sortable and searchable. A row's data is its number.
export function table(holder, columns, options = {}) {
  return jQuery(add(holder, "table")).DataTable({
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
}

export function plainTable(holder, columns) {
  const element = add(add(holder, "div", "scroll"), "table");
  const line = (tag, text) => {
    const row = element.insertRow();
    for (const column of columns) add(row, tag, column.ranks ? "number" : "", text(column));
  };
  line("th", (column) => column.title);
  columns[0].texts.forEach((_, row) => line("td", (column) => column.texts[row]));
}
