// Draws each part of the page from the JSON that it holds.
import { arena } from "arena";
import { bars } from "bars";
import { pause, repaint } from "look";
import { linkFindings, operators } from "operators";
import { addPaperTables, table } from "table";
import { timeline } from "timeline";
import { tokens } from "tokens";

const PARTS = { arena, bars, operators, table, timeline, tokens };
const dark = matchMedia("(prefers-color-scheme: dark)");

let isPrinting = false;
let folded = [];

function applyTheme() {
  document.documentElement.classList.toggle("dark", dark.matches && !isPrinting); // for DataTables
  repaint();
}
applyTheme();
dark.addEventListener("change", applyTheme);

// Paper is white, and nothing on it unfolds, scrolls or turns a page.
// The print media query is no guide: Chromium turns it off and on again after it has counted the pages.
function fit(forPaper) {
  if (forPaper === isPrinting) return;
  isPrinting = forPaper;
  document.documentElement.classList.toggle("printing", forPaper);
  if (forPaper) folded = [...document.querySelectorAll("details:not([open])")];
  for (const details of folded) details.open = forPaper;
  if (forPaper) addPaperTables();
  else document.querySelectorAll(".on-paper").forEach((copy) => copy.remove());
  applyTheme();
}
addEventListener("beforeprint", () => fit(true));
addEventListener("afterprint", () => fit(false));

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
