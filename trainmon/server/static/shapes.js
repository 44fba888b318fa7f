// A trace as shapes. `x` and `y` are scales.

import { svg } from "./dom.js";
import { area, dots, line, path, uprights } from "./plot.js";

const MAX_DOTS = 64; // more would run together
const SAVE_MARK_HEIGHT = 5;

export const inColorOf = ({ history }) => ({ style: { "--tone": history.color } });

export function traceShapes(trace, x, y) {
  const { stretches, buckets, faults, at } = trace;
  const edge = (stretch, side) =>
    stretch.map((bucket) => [x.place(at(bucket[`${side}Step`])), y.place(bucket[side])]);
  const middle = (stretch) => stretch.map((b) => [x.place(b.position), y.place(b.level)]);
  const places = (some) => some.map((fault) => x.place(fault.position));
  const placeholders = places(faults.filter((fault) => fault.isPlaceholder));
  const isDotted = buckets.length <= MAX_DOTS;
  return svg(
    "g",
    inColorOf(trace),
    ...backdrop(trace, x),
    path("placeholder", dots(placeholders.map((place) => [place, 100]))),
    path("fault", uprights(places(faults.filter((fault) => !fault.isPlaceholder)))),
    // The band's edges run through the extremes at their own steps, whatever the smoothing.
    path("band", stretches.map((s) => area(edge(s, "low"), edge(s, "high"))).join("")),
    path(isDotted ? "line thin" : "line", stretches.map((s) => line(middle(s))).join("")),
    isDotted && path("values", dots([...edge(buckets, "low"), ...edge(buckets, "high")])),
  );
}

/** What happened to the run: gaps in its history, divergences, rollbacks, restarts and saves. */
function backdrop({ history, gaps, at, isByTime }, x) {
  const { events } = history;
  const eventsOf = (kind) => events.filter((event) => event.kind === kind);
  const stepsOf = (kind) => eventsOf(kind).map(({ step }) => step);
  const places = (steps) =>
    steps.map((step) => x.place(at(step))).filter((place) => place >= 0 && place <= 100);
  const box = (first, last) => {
    const [left, right] = [Math.max(x.place(at(first)), 0), Math.min(x.place(at(last)), 100)];
    return left <= right ? `M${left},0H${right}V100H${left}Z` : "";
  };
  // The steps that were undone share their numbers with those that replaced them. Their time lies
  // between the checkpoint and the next step, and there the onset has no place of its own.
  const rollbacks = eventsOf("rollback");
  const undone = ({ step, from_step: from }) => box(step, isByTime ? step + 1 : (from ?? step));
  const undoneOnsets = rollbacks.flatMap((rollback) => rollback.onset_step ?? []);
  const standing = onsets(history).filter((step) => !undoneOnsets.includes(step));
  return [
    path("gap", gaps.map(({ step, lastStep }) => box(step - 1, lastStep + 1)).join("")),
    path("undone", rollbacks.map(undone).join("")),
    path("onset", uprights(places(isByTime ? standing : [...standing, ...undoneOnsets]))),
    path("restart", uprights(places(stepsOf("resume")))),
    path("saved", uprights(places(stepsOf("save")), SAVE_MARK_HEIGHT)),
  ];
}

/** The steps at which divergences began, open or over. */
const onsets = ({ status, events }) =>
  [...(status?.findings ?? []), ...events]
    .filter(({ kind, finding }) => (finding ?? kind) === "diverged")
    .map(({ since_step: step }) => step);
