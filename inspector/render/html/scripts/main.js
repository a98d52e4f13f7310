// Draws each part of the page from the JSON that it holds.
import { arena } from "arena";
import { bars } from "bars";
import { dark, pause } from "look";
import { operators } from "operators";
import { table } from "table";
import { timeline } from "timeline";
import { tokens } from "tokens";

const PARTS = { arena, bars, operators, table, timeline, tokens };

document.documentElement.classList.toggle("dark", dark.matches); // for DataTables
dark.addEventListener("change", () => location.reload());

// Not links: inside a notebook's frame, one would load the notebook.
for (const button of document.querySelectorAll("nav button")) {
  button.onclick = () => document.getElementById(button.dataset.section).scrollIntoView();
}

for (const holder of document.querySelectorAll("[data-part]")) {
  const data = JSON.parse(holder.textContent);
  holder.replaceChildren();
  await PARTS[holder.dataset.part](holder, data);
  await pause(); // the top of the page answers while the rest is drawn
}
document.body.dataset.ready = "true";
