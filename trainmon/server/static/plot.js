// Shapes are drawn in a 100 by 100 box that CSS stretches. Labels are HTML, and keep their size.

import { html, svg } from "./dom.js";

/** `x` and `y` are scales with a `format`. */
export function plot({ x, y, description }, ...shapes) {
  const grid = y.ticks.map((tick) => `M0,${y.place(tick)}H100`).join("");
  const labels = (axis, name, side) =>
    axis.ticks.map((tick) =>
      html("span", { class: name, style: { [side]: `${axis.place(tick)}%` } }, axis.format(tick)),
    );
  return html(
    "div",
    { class: "plot", role: "img", "aria-label": description },
    svg(
      "svg",
      { viewBox: "0 0 100 100", preserveAspectRatio: "none" },
      svg("g", { transform: "translate(0 100) scale(1 -1)" }, path("grid", grid), ...shapes),
    ),
    ...labels(x, "x", "left"),
    ...labels(y, "y", "bottom"),
  );
}

export const path = (name, d) => svg("path", { class: name, d });

// The empty stroke at the end shows a lone point as a dot.
export const line = (points) => `M${points.map(pair).join("L")}h0`;

export const area = (lower, upper) => `${line([...upper, ...lower.toReversed()])}Z`;

const pair = (point) => point.map((value) => value.toFixed(2)).join();
