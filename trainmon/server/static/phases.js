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
const NO_TIME = PHASES.map(() => 0);

export function showPhases(history) {
  const edges = runningTotals(history);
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
function runningTotals({ status, whole, events }) {
  const restarts = whole.isCoarse ? [] : restartSteps(events);
  const processAt = (step) => restarts.filter((restart) => restart < step).length;
  const readings = new Map();
  PHASES.forEach(([phase], index) => {
    for (const bucket of whole.series.get(`phase_seconds/${phase}`)?.buckets ?? []) {
      if (processAt(bucket.step) !== processAt(bucket.lastStep)) continue;
      if (!readings.has(bucket.lastStep)) readings.set(bucket.lastStep, [...NO_TIME]);
      readings.get(bucket.lastStep)[index] = bucket.high;
    }
  });
  const inOrder = [...readings].sort(([a], [b]) => a - b);
  inOrder.push([Infinity, PHASES.map(([phase]) => status.phase_seconds[phase] ?? 0)]);

  const edges = [NO_TIME];
  let [process, earlier] = [0, NO_TIME];
  for (const [step, seconds] of inOrder) {
    if (processAt(step) !== process) [process, earlier] = [processAt(step), edges.at(-1)];
    edges.push(seconds.map((value, index) => earlier[index] + value));
  }
  return edges;
}

/** Leaves out a restart that a later one, from an older checkpoint, has undone. */
function restartSteps(events) {
  const steps = events.filter(({ kind }) => kind === "resume").map(({ step }) => step);
  return steps.filter((step, index) => steps.slice(index).every((later) => later >= step));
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
