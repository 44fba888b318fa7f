// The card of one series, for one run or for several.

import { fill, html, svg } from "./dom.js";
import { count, distinctLabels, elapsed, joined } from "./format.js";
import { connectGestures } from "./gestures.js";
import { dots, layer, path, plot, uprights } from "./plot.js";
import { logScale, valueScale } from "./scale.js";
import { inColorOf, traceShapes } from "./shapes.js";
import { Trace } from "./trace.js";
import { toggled, view } from "./view.js";

const MARGIN_PIXELS = 100; // of a card, around the plot
const HEIGHT_WEIGHT = 0.4; // a pointer means a place along the axis more than a height

export class Chart {
  axis;

  #log = html("button", { class: "toggle" }, "log");
  #readout = html("div", { class: "readout" });
  #plot = html("div");
  #overlay = html("div");
  #canvas = html("div", { class: "canvas", tabindex: 0 }, this.#plot, this.#overlay);
  #series;
  #share;
  #traces = [];
  #x;
  #y;
  #cursor = null; // a position on the axis
  #selection = null;

  /** `shareCursor(position)` should call `showCursor` on every chart, this one included. */
  constructor(series, shareCursor) {
    const { name, kind, title } = series;
    [this.#series, this.#share] = [series, shareCursor];
    const parts = [html("h2", {}, title), this.#log, this.#readout, this.#canvas];
    this.card = html("article", { class: "card", "data-kind": kind }, ...parts);
    this.#log.ariaLabel = `Log scale for ${title}`;
    this.#log.onclick = () => view.change({ log: toggled(view.log, name, !this.#wantsLog) });
    Object.assign(this.#canvas, { role: "application", ariaLabel: `Chart of ${title}` });
    this.#canvas.setAttribute("aria-describedby", "chart-keys");
    connectGestures(this.#canvas, this);
  }

  draw(histories, axis, cardPixels) {
    const { title, format } = this.#series;
    this.axis = axis;
    this.#traces = histories.map((history) => new Trace(history, this.#series, axis));
    const buckets = this.#traces.flatMap((trace) => trace.buckets);
    const [low, high] = extent(buckets.flatMap((bucket) => [bucket.low, bucket.high]));
    this.#log.hidden = !(low >= 0 && high > 0);
    this.#log.ariaPressed = this.#wantsLog;

    const x = (this.#x = axis.scale(cardPixels - MARGIN_PIXELS));
    const y = (this.#y = this.#valueScale(buckets, low, high));
    const range = buckets.length ? `from ${format(low)} to ${format(high)}` : "no finite values";
    const description = `${title} by ${axis.name}: ${range}`;
    const drawn = this.#traces.filter((trace) => !trace.isEmpty);
    const shapes = drawn.map((trace) => traceShapes(trace, x, y));
    fill(this.#plot, plot({ x, y, description }, ...shapes));
    this.#canvas.style.setProperty("--label", Math.max(0, ...y.labels.map((l) => l.length)));
    this.#drawCursor();
  }

  get #wantsLog() {
    return view.log.includes(this.#series.name);
  }

  #valueScale(buckets, low, high) {
    if (!buckets.length) return { ticks: [], labels: [] };
    const positive = () => buckets.flatMap((b) => [b.low, b.mean, b.high]).filter((v) => v > 0);
    const isLog = this.#wantsLog && !this.#log.hidden;
    const scale = isLog ? logScale(...extent(positive())) : valueScale(low, high);
    return { ...scale, labels: distinctLabels(scale.ticks, this.#series.format) };
  }

  // The cursor.

  showCursor(position) {
    this.#cursor = position;
    if (this.axis) this.#drawCursor(); // or it has yet to be drawn
  }

  dropCursor() {
    this.#share(null);
  }

  pointNear(across, up) {
    const aspect = this.#canvas.clientHeight / this.#canvas.clientWidth;
    const distance = ({ position, value }) => {
      const height = value === null ? 0 : this.#y.place(value) - up * 100;
      return Math.hypot(this.#x.place(position) - across * 100, height * aspect * HEIGHT_WEIGHT);
    };
    this.#pointAt(least(this.#points, distance));
  }

  /** With 1 the highest value in view, and with -1 the lowest. */
  pointAtExtreme(sign) {
    const finite = this.#points.filter(({ value }) => value !== null);
    this.#pointAt(least(finite, ({ value }) => -sign * value));
  }

  moveCursor(points) {
    const positions = [...new Set(this.#points.map((p) => p.position))].sort((a, b) => a - b);
    const cursor = this.#cursor ?? this.axis.to;
    const here = positions.indexOf(least(positions, (position) => Math.abs(position - cursor)));
    const moves = this.#cursor === null && Number.isFinite(points) ? 0 : points;
    this.#share(positions[Math.min(Math.max(here + moves, 0), positions.length - 1)] ?? null);
  }

  zoomAtCursor(factor) {
    this.axis.zoom(factor, this.#cursor ?? undefined);
  }

  /** Shades the shares `[from, to]` of the width, or with null nothing. */
  select(shares) {
    if (shares === this.#selection) return;
    this.#selection = shares;
    this.#drawCursor();
  }

  get #points() {
    const { from, to } = this.axis;
    const all = this.#traces.flatMap((trace) => trace.points);
    return all.filter(({ position }) => position >= from && position <= to);
  }

  #pointAt(point) {
    this.#share(point?.position ?? null);
  }

  #drawCursor() {
    const [x, y, cursor] = [this.#x, this.#y, this.#cursor];
    const isShown = cursor !== null && cursor >= this.axis.from && cursor <= this.axis.to;
    const picks = this.#traces.map((trace) => ({
      trace,
      point: isShown ? least(trace.points, ({ position }) => Math.abs(position - cursor)) : null,
    }));
    const dot = ({ trace, point }) => {
      const { position, value = null } = point ?? trace.tip ?? {};
      const mark = value !== null && path("dot", dots([[x.place(position), y.place(value)]]));
      return svg("g", inColorOf(trace), mark);
    };
    const [from, to] = (this.#selection ?? []).map((share) => share * 100);
    const selection = this.#selection && path("selection", `M${from},0H${to}V100H${from}Z`);
    const upright = isShown && path("cursor", uprights([x.place(cursor)]));
    fill(this.#overlay, layer(selection, upright, ...picks.map(dot)));

    this.#readout.ariaLive = document.activeElement === this.#canvas && isShown ? "polite" : "off";
    fill(this.#readout, ...picks.map(({ trace, point }) => this.#reading(trace, point)));
  }

  // The words above the plot.

  #reading(trace, point) {
    const [value, caption] = point ? this.#describe(trace, point) : this.#describeLatest(trace);
    const { label } = trace.history;
    if (label && !trace.last && value === null) return null; // this run lacks the series
    const name = label && html("span", { class: "run" }, label);
    const small = html("small", { title: caption }, caption);
    return html("p", inColorOf(trace), name, html("strong", {}, value ?? "–"), small);
  }

  #describe({ history }, { step, value, bucket, position }) {
    const { format } = this.#series;
    const line = view.smoothing ? "smoothed" : "mean";
    const caption = joined(
      `${history.curves.isCoarse ? "near " : ""}step ${count(step)}`,
      this.axis.name === "time" && `after ${elapsed(position)}`,
      bucket && format(bucket.level) !== format(value) && `${line} ${format(bucket.level)}`,
    );
    return [format(value) ?? "not finite", caption];
  }

  #describeLatest({ history, last, isSparse, buckets, faults }) {
    if (last && !buckets.length && !faults.length) return [null, "no value in this range"];
    const { kind, format, latest, note } = this.#series;
    const { status, curves } = history;
    const known = status ? latest(status) : null;
    const fault = faults.find(({ isPlaceholder }) => !isPlaceholder);
    const isScore = isSparse && kind === "scalar" && !curves.isCoarse;
    const caption = joined(
      view.to !== null && !isScore && "latest",
      status && note?.(status),
      known === null && last?.count > 1 && `mean of the last ${count(last.count)}`,
      isScore && last.lastStep < curves.lastStep && `at step ${count(last.lastStep)}`,
      fault && `not finite at step ${count(fault.step)}`,
    );
    return [format(known ?? last?.mean), caption];
  }
}

function least(items, measure) {
  let [best, lowest] = [null, Infinity];
  for (const item of items) {
    const size = measure(item);
    if (size < lowest) [best, lowest] = [item, size];
  }
  return best;
}

const extent = (values) => [
  values.reduce((a, b) => Math.min(a, b), Infinity),
  values.reduce((a, b) => Math.max(a, b), -Infinity),
];
