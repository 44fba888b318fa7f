// Shapes are drawn in a 100 by 100 box that CSS stretches. Labels are HTML, and keep their size.

import { html, svg } from "./dom.js";

/** `x` and `y` are scales with `labels`, one for each tick. */
export function plot({ x, y, description }, ...shapes) {
  const grid = y.ticks.map((tick) => `M0,${y.place(tick)}H100`).join("");
  const labels = (axis, name, side) =>
    axis.ticks.map((tick, i) =>
      html("span", { class: name, style: { [side]: `${axis.place(tick)}%` } }, axis.labels[i]),
    );
  return html(
    "div",
    { class: "plot", role: "img", "aria-label": description },
    layer(path("grid", grid), ...shapes),
    ...labels(x, "x", "left"),
    ...labels(y, "y", "bottom"),
  );
}

export const layer = (...shapes) =>
  svg(
    "svg",
    { viewBox: "0 0 100 100", preserveAspectRatio: "none" },
    svg("g", { transform: "translate(0 100) scale(1 -1)" }, ...shapes),
  );

/** Null if there is nothing to draw. */
export const path = (name, d) => (d ? svg("path", { class: name, d }) : null);

export const dots = (points) => points.map((point) => line([point])).join("");

export const uprights = (places, height = 100) =>
  [...new Set(places.map(short))].map((place) => `M${place},0V${height}`).join("");

// The empty stroke at the end shows a lone point as a dot.
export const line = (points) => `M${points.map(pair).join("L")}h0`;

export const area = (lower, upper) => `${line([...upper, ...lower.toReversed()])}Z`;

const pair = ([x, y]) => `${short(x)},${short(y)}`;

const short = (place) => Math.round(place * 100) / 100;
