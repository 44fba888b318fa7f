// Where the time goes: each phase's share as the run went on, and of the whole.

import { byId, fill, html } from "./dom.js";
import { duration, elapsed, percent } from "./format.js";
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

export function showPhases({ status, whole }) {
  const edges = runningTotals(whole, status);
  const stride = Math.ceil(edges.length / COLUMNS);
  const kept = edges.filter((_, index) => index % stride === 0 || index === edges.length - 1);
  const totals = edges.at(-1);
  const x = labelled(timeScale(0, sum(totals)), elapsed);
  const y = labelled(linearScale(0, 1, { count: 2 }), percent);
  const columns = kept.slice(1).flatMap((end, index) => column(kept[index], end, x, y));
  const description = "Each phase’s share of the time, as the run went on";
  fill(byId("phases"), plot({ x, y, description }, ...columns));

  const rows = PHASES.map(([phase, label], index) => {
    const share = html("strong", {}, percent(totals[index] / sum(totals)));
    const time = html("small", {}, duration(totals[index]));
    return totals[index] && html("li", { class: phase }, label, share, time);
  });
  fill(byId("legend"), ...rows);
}

/** The seconds in each phase, from the run's start to each reading. A process counts from zero. */
function runningTotals(curves, status) {
  const readings = new Map();
  PHASES.forEach(([phase], index) => {
    for (const { lastStep, high } of curves.series.get(`phase_seconds/${phase}`)?.buckets ?? []) {
      if (!readings.has(lastStep)) readings.set(lastStep, PHASES.map(() => 0));
      readings.get(lastStep)[index] = high;
    }
  });
  const inOrder = [...readings].sort(([a], [b]) => a - b).map(([, seconds]) => seconds);
  const now = PHASES.map(([phase]) => status.phase_seconds[phase] ?? 0);
  // The history may have been read after the status, which must not look like a restart.
  const isNewer = status.step > curves.lastStep || sum(now) >= sum(inOrder.at(-1) ?? []);
  let earlier = PHASES.map(() => 0);
  let previous = earlier;
  const edges = [earlier];
  for (const seconds of isNewer ? [...inOrder, now] : inOrder) {
    if (sum(seconds) < sum(previous)) earlier = edges.at(-1);
    edges.push(seconds.map((value, index) => earlier[index] + value));
    previous = seconds;
  }
  return edges;
}

function column(start, end, x, y) {
  const spent = end.map((seconds, index) => Math.max(seconds - start[index], 0));
  const left = x.place(sum(start));
  const right = Math.max(x.place(sum(end)) - GAP, left);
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
const labelled = (scale, format) => ({ ...scale, labels: scale.ticks.map((t) => format(t)) });
