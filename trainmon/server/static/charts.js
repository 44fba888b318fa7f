// One card for each scalar, and for the pace of the run, against the step.

import { byId, fill, html } from "./dom.js";
import { compact, count, duration, joined, number } from "./format.js";
import { area, line, path, plot } from "./plot.js";
import { linearScale, logScale, valueScale } from "./scale.js";

const charts = new Map();

export function showCharts(status, points) {
  const series = [...scalarSeries(status), ...paceSeries(status)];
  for (const { key, read, ...figure } of series.filter(({ now }) => now !== null)) {
    if (!charts.has(key)) charts.set(key, new Chart());
    const readings = points.filter(read).map((point) => {
      const [low, mean, high, finite, notFinite] = read(point);
      return { step: point.step, low, mean, high, finite, notFinite };
    });
    charts.get(key).show({ ...figure, readings });
  }
  const cards = series.map(({ key }) => charts.get(key)?.card).filter(Boolean);
  if (cards.length !== byId("charts").childElementCount) byId("charts").replaceChildren(...cards);
}

function scalarSeries({ scalars }) {
  const lossFirst = (a, b) => (b === "loss") - (a === "loss");
  return Object.keys(scalars)
    .sort(lossFirst)
    .map((name) => ({
      key: `scalar ${name}`,
      kind: "scalar",
      title: name,
      now: scalars[name],
      format: number,
      read: (point) => Object.hasOwn(point.scalars, name) && point.scalars[name],
    }));
}

function paceSeries(status) {
  const { step_p95_seconds: p95, step_max_seconds: max } = status;
  const series = (key, title, format) => {
    const read = (point) => point.pace[key];
    return { key, kind: "pace", title, now: status[key], format, read };
  };
  return [
    {
      ...series("seconds_per_step", "Step time", duration),
      note: p95 && joined(`p95 ${duration(p95)}`, `max ${duration(max)}`),
    },
    status.tokens_per_second === null
      ? series("samples_per_second", "Samples per second", number)
      : series("tokens_per_second", "Tokens per second", number),
  ];
}

class Chart {
  #title = html("h2");
  #readout = html("p", { class: "readout" });
  #log = html("button", { class: "toggle", "aria-pressed": false }, "log");
  #canvas = html("div", { class: "canvas" });
  #series;
  #pointer = null; // how far across the plot, from 0 to 100

  card = html("article", { class: "card" }, this.#title, this.#log, this.#readout, this.#canvas);

  constructor() {
    this.#log.onclick = () => {
      this.#log.setAttribute("aria-pressed", !this.#wantsLog);
      this.#draw();
    };
    this.#canvas.onpointermove = this.#canvas.onpointerleave = ({ type, clientX }) => {
      const { left, width } = this.#canvas.getBoundingClientRect();
      this.#pointer = type === "pointerleave" ? null : ((clientX - left) / width) * 100;
      this.#draw();
    };
  }

  show(series) {
    this.#series = series;
    this.card.dataset.kind = series.kind;
    this.#log.setAttribute("aria-label", `Log scale for ${series.title}`);
    fill(this.#title, series.title);
    this.#draw();
  }

  get #wantsLog() {
    return this.#log.getAttribute("aria-pressed") === "true";
  }

  #draw() {
    const { title, now, note, format, readings } = this.#series;
    const finite = readings.filter((reading) => reading.finite);
    const low = Math.min(...finite.map((reading) => reading.low));
    const high = Math.max(...finite.map((reading) => reading.high));
    this.#log.hidden = !(finite.length && low > 0);

    const [first, last] = [readings.at(0)?.step ?? 0, readings.at(-1)?.step ?? 0];
    const x = { ...linearScale(first, last, { count: 6, finest: 1 }), format: compact };
    const scale = this.#wantsLog && !this.#log.hidden ? logScale : valueScale;
    const y = { ...(finite.length ? scale(low, high) : { ticks: [] }), format };
    const trace = (stretch, field) => stretch.map((r) => [x.place(r.step), y.place(r[field])]);
    const upright = ({ step }) => `M${x.place(step)},0V100`;
    const stretches = finiteStretches(readings);
    const faults = readings.filter((reading) => reading.notFinite);
    const picked = this.#pointer !== null && nearest(readings, x, this.#pointer);
    const marked = picked?.finite ? picked : finite.at(-1);

    const range = finite.length ? `from ${format(low)} to ${format(high)}` : "no finite readings";
    fill(
      this.#canvas,
      plot(
        { x, y, description: `${title} by step: ${range}` },
        path("fault", faults.map(upright).join("")),
        path("band", stretches.map((s) => area(trace(s, "low"), trace(s, "high"))).join("")),
        path("line", stretches.map((s) => line(trace(s, "mean"))).join("")),
        picked && path("cursor", upright(picked)),
        marked && path("dot", line(trace([marked], "mean"))),
      ),
    );

    const fault = faults.length && `not finite at step ${count(faults[0].step)}`;
    const [value, caption] = picked ? describe(picked, format) : [format(now), joined(note, fault)];
    fill(this.#readout, html("strong", {}, value), html("small", {}, caption));
  }
}

/** The line breaks where nothing finite was read. */
function finiteStretches(readings) {
  const stretches = [[]];
  for (const reading of readings) {
    if (reading.finite) stretches.at(-1).push(reading);
    else stretches.push([]);
  }
  return stretches.filter((stretch) => stretch.length);
}

function nearest(readings, x, place) {
  const distance = ({ step }) => Math.abs(x.place(step) - place);
  return readings.toSorted((a, b) => distance(a) - distance(b))[0];
}

function describe({ step, low, mean, high }, format) {
  const range = low < high && `${format(low)} to ${format(high)}`;
  return [format(mean) ?? "not finite", joined(`step ${count(step)}`, range)];
}
