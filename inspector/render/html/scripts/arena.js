// A method's arena over time. Each tensor is as wide as its life, and lies at its place.
import { add, colour, draw, escaped } from "look";

const FEW = 300; // tensors, with which outlines still leave something to see

export function arena(holder, { height, series }) {
  const traces = series.map(({ name, first_instruction: first, last_instruction: last, bottom, bytes, label, size, ...own }) => ({
    type: "bar",
    name,
    x: first.map((at, i) => (at + last[i]) / 2),
    width: first.map((at, i) => last[i] - at + 1),
    base: bottom,
    y: bytes,
    marker: { color: own.colour, line: { color: colour("paper"), width: bytes.map((one) => (first.length < FEW && one > height / 100 ? 1 : 0)) } },
    hovertext: label.map((text, i) => `${escaped(text)}<br>${size[i]}, instructions ${first[i]} to ${last[i]}`),
    hoverinfo: "text",
  }));
  return draw(add(holder, "div"), traces, {
    height: 400,
    barmode: "overlay",
    showlegend: true,
    xaxis: { title: { text: "instruction" }, showgrid: false, tickformat: ",d" },
    yaxis: { title: { text: "place in the arena" }, range: [0, height], tickformat: "~s", ticksuffix: "B", showgrid: false },
  });
}
