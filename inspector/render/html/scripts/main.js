// Draws each part of the page from the JSON that it holds.
import { arena } from "arena";
import { bars } from "bars";
import { dark, pause } from "look";
import { linkFindings, operators } from "operators";
import { table } from "table";
import { timeline } from "timeline";
import { tokens } from "tokens";

const PARTS = { arena, bars, operators, table, timeline, tokens };
const paper = matchMedia("print");

document.documentElement.classList.toggle("dark", dark.matches); // for DataTables
dark.addEventListener("change", () => dark.matches !== document.documentElement.classList.contains("dark") && !paper.matches && location.reload());

// A chart keeps the width that it was drawn at, so each is drawn again for the paper, and afterwards for the screen.
// Paper cannot scroll, so a wide table is made smaller.
function fit(isPrinting) {
  document.body.classList.toggle("printing", isPrinting);
  for (const chart of document.querySelectorAll(".js-plotly-plot")) {
    Plotly.relayout(chart, isPrinting ? { width: chart.clientWidth } : { width: null });
  }
  for (const element of document.querySelectorAll("main table")) {
    element.style.zoom = "";
    if (isPrinting && element.offsetWidth > element.parentNode.clientWidth) element.style.zoom = (0.97 * element.parentNode.clientWidth) / element.offsetWidth;
  }
}
addEventListener("beforeprint", () => fit(true));
addEventListener("afterprint", () => fit(false));
paper.addEventListener("change", () => fit(paper.matches));

// Not links: inside a notebook's frame, one would load the notebook.
for (const button of document.querySelectorAll("#sections button")) {
  button.onclick = () => document.getElementById(button.dataset.section).scrollIntoView();
}

for (const holder of document.querySelectorAll("[data-part]")) {
  const data = JSON.parse(holder.textContent);
  holder.replaceChildren();
  await PARTS[holder.dataset.part](holder, data);
  await pause(); // the top of the page answers while the rest is drawn
}
linkFindings();
document.body.dataset.ready = "true";
