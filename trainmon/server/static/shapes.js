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

/** What happened to the run: gaps in its history, restarts and saves. */
function backdrop({ history, gaps, at }, x) {
  const events = history.events;
  const places = (kind) => {
    const all = events.filter((event) => event.kind === kind).map((e) => x.place(at(e.step)));
    return all.filter((place) => place >= 0 && place <= 100);
  };
  const box = ({ step, lastStep }) => {
    const left = Math.max(x.place(at(step - 1)), 0);
    const right = Math.min(x.place(at(lastStep + 1)), 100);
    return `M${left},0H${right}V100H${left}Z`;
  };
  return [
    path("gap", gaps.map(box).join("")),
    path("restart", uprights(places("resume"))),
    path("saved", uprights(places("save"), SAVE_MARK_HEIGHT)),
  ];
}
