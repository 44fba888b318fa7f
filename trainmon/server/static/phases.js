// Where the time goes: each phase's share as the run went on, and of the whole.

import { byId, fill, html } from "./dom.js";
import { duration, percent, wholeDuration } from "./format.js";
import { area, path, plot } from "./plot.js";
import { linearScale, timeScale } from "./scale.js";

const COLUMNS = 40;
const GAP = 0.5; // in percent of the width
const PHASES = Object.entries({
  compute: "Compute",
  data: "Data wait",
  evaluate: "Evaluation",
  save: "Saving",
  startup: "Start-up",
  other: "Other",
});

export function showPhases(status, points) {
  const edges = [{ elapsed_seconds: 0, phase_seconds: {} }, ...points];
  const stride = Math.ceil(edges.length / COLUMNS);
  const kept = edges.filter((_, index) => index % stride === 0 || index === points.length);
  const x = { ...timeScale(0, kept.at(-1).elapsed_seconds), format: tickDuration };
  const y = { ...linearScale(0, 1, { count: 2 }), format: percent };
  const columns = kept.slice(1).flatMap((end, index) => column(kept[index], end, x, y));
  const description = "Each phase’s share of the time, as the run went on";
  fill(byId("phases"), plot({ x, y, description }, ...columns));

  const total = sum(Object.values(status.phase_seconds));
  const rows = PHASES.filter(([phase]) => status.phase_seconds[phase]).map(([phase, label]) => {
    const seconds = status.phase_seconds[phase];
    const share = html("strong", {}, percent(seconds / total));
    return html("li", { class: phase }, label, share, html("small", {}, duration(seconds)));
  });
  fill(byId("legend"), ...rows);
}

function column(start, end, x, y) {
  const spent = PHASES.map(([phase]) =>
    Math.max((end.phase_seconds[phase] ?? 0) - (start.phase_seconds[phase] ?? 0), 0),
  );
  const left = x.place(start.elapsed_seconds);
  const right = Math.max(x.place(end.elapsed_seconds) - GAP, left);
  const level = (phases) => {
    const height = y.place(sum(spent.slice(0, phases)) / sum(spent));
    return [left, right].map((side) => [side, height]);
  };
  return PHASES.map(
    ([phase], index) =>
      spent[index] && path(`share ${phase}`, area(level(index), level(index + 1))),
  );
}

const sum = (values) => values.reduce((a, b) => a + b, 0);
const tickDuration = (seconds) => wholeDuration(seconds).replace(/ 00.$/, "");
