// All the charts of one run or of several, with their toolbar. It follows the view.

import { Axis } from "./axis.js";
import { Chart } from "./chart.js";
import { arrange, fill, html } from "./dom.js";
import { count } from "./format.js";
import { grouped, seriesOf } from "./series.js";
import { Toolbar } from "./toolbar.js";
import { faultsOf } from "./trace.js";
import { toggled, view } from "./view.js";

const SETTLE_MS = 120; // a gesture draws from what is at hand, and fetches when it rests
const FRAME_MS = 20;
const MAX_OPEN_CHARTS = 30;
const PHONE = matchMedia("(max-width: 36rem)");
const NOTES = {
  coarse:
    "This run has no history to read, so the charts hold one reading a second since this process " +
    "started. What lasted a few steps may be missing.",
  lacksDetail:
    "The steps of this range could not be fetched, so it is coarse or incomplete. " +
    "The command “trainmon open” shows them all, also after the run has ended.",
  unreadable:
    "The history can’t be read just now, so curves are missing or out of date. " +
    "This page keeps trying.",
  bare: "Without a history there are no curves. These are the latest values.",
  noMatch: "No chart has that in its name.",
};

export class Board {
  #element;
  #toolbar = new Toolbar();
  #note = html("p", { class: "note" });
  #top = html("div", { class: "cards lead" });
  #charts = new Map();
  #groups = new Map();
  #shown = [];
  #histories = [];
  #fetching = Promise.resolve();
  #settling;
  #drawing;

  constructor(element) {
    this.#element = element;
    element.classList.add("board");
    addEventListener("resize", () => this.draw());
    view.addEventListener("change", () => {
      this.draw();
      clearTimeout(this.#settling);
      this.#settling = setTimeout(() => this.#fetch({ update: false }), SETTLE_MS);
    });
  }

  show(histories) {
    this.#histories = histories;
    this.draw();
  }

  /** Fetches what is new, and draws it. A run that does not answer keeps its curves. */
  refresh() {
    return this.#fetch({ update: true });
  }

  #fetch({ update }) {
    const each = (call) => Promise.allSettled(this.#histories.map(call));
    const work = async () => {
      if (update) await each((history) => history.update());
      await each(async (history) => {
        const focus = () => history.focus(this.#axis().steps(history.curves));
        // Detail has a finer clock, by which a range of time may turn out to be other steps.
        if ((await focus()) && view.axis === "time") await focus();
      });
      this.draw();
    };
    return (this.#fetching = this.#fetching.then(work).catch(reportError));
  }

  #axis() {
    return new Axis(this.#histories.map((history) => history.curves));
  }

  draw() {
    const [axis, series] = [this.#axis(), seriesOf(this.#histories)];
    const focused = document.activeElement;
    const { top, groups } = grouped(series);
    this.#element.classList.toggle("bare", this.#isBare);
    const wanted = view.find.trim().toLowerCase();
    const found = series.filter(({ title }) => title.toLowerCase().includes(wanted));
    const opensAll = series.length <= MAX_OPEN_CHARTS && !PHONE.matches;

    this.#element.hidden = !series.length;
    this.#toolbar.show(axis, { isSearchable: groups.size > 0 });
    this.#shown = [];
    this.#place(this.#top, wanted ? found : top);
    if (wanted) groups.clear();
    const sections = [...groups].map((group) => this.#group(...group, opensAll, focused));
    arrange(this.#element, [this.#toolbar.element, this.#note, this.#top, ...sections]);
    if (focused !== document.activeElement) focused?.focus({ preventScroll: true });

    fill(this.#note, found.length ? this.#caveat() : NOTES.noMatch);
    this.#drawCharts(axis);
  }

  /** Those on the screen at once, and the others one by one, so that gestures stay smooth. */
  #drawCharts(axis) {
    // All are measured before any is drawn, so that the browser lays the page out once.
    const boxes = new Map(this.#shown.map((chart) => [chart, chart.card.getBoundingClientRect()]));
    const draw = (chart) => {
      try {
        chart.draw(this.#histories, axis, boxes.get(chart).width);
      } catch (error) {
        reportError(error); // one odd series must not end the other charts, or the polling
      }
    };
    const isInSight = (chart) => boxes.get(chart).bottom > 0 && boxes.get(chart).top < innerHeight;
    const waiting = this.#shown.filter((chart) => !isInSight(chart));
    const drawNext = () => {
      draw(waiting.shift());
      goOn(0);
    };
    const goOn = (milliseconds) => {
      this.#toolbar.showKey((mark) => this.#element.querySelector(`path.${mark}`));
      clearTimeout(this.#drawing);
      if (waiting.length) this.#drawing = setTimeout(drawNext, milliseconds);
    };
    this.#shown.filter(isInSight).forEach(draw);
    goOn(FRAME_MS);
  }

  #place(parent, series) {
    const charts = series.map((one) => this.#chart(one));
    this.#shown.push(...charts);
    arrange(parent, charts.map((chart) => chart.card));
  }

  #chart(series) {
    if (!this.#charts.has(series.name)) {
      const shareCursor = (position) => this.#shown.forEach((chart) => chart.showCursor(position));
      this.#charts.set(series.name, new Chart(series, shareCursor));
    }
    return this.#charts.get(series.name);
  }

  #group(title, series, opensAll, focused) {
    if (!this.#groups.has(title)) this.#groups.set(title, group(title));
    const details = this.#groups.get(title);
    const hasFocus = series.some(({ name }) => this.#charts.get(name)?.card.contains(focused));
    details.open =
      hasFocus || view.open.includes(title) || (opensAll && !view.closed.includes(title));
    const faulty = series.filter((one) => this.#hasFault(one)).length;
    const warning = faulty && html("small", { "data-tone": "bad" }, `${faulty} not always finite`);
    fill(details.firstChild, title, html("small", {}, count(series.length)), warning);
    this.#place(details.lastChild, details.open ? series : []);
    return details;
  }

  #hasFault(series) {
    const faults = this.#histories.flatMap(({ curves }) => faultsOf(curves, series));
    return faults.some(({ isPlaceholder }) => !isPlaceholder);
  }

  /** Seen from `trainmon ui`, a run without a history has not even the readings in memory. */
  get #isBare() {
    return this.#histories.every(({ curves }) => curves.isCoarse && curves.lastStep === null);
  }

  #caveat() {
    if (this.#histories.some((history) => history.isUnreadable)) return NOTES.unreadable;
    if (this.#isBare) return NOTES.bare;
    if (this.#histories.some((history) => history.lacksDetail)) return NOTES.lacksDetail;
    const isCoarse = ({ curves }) => curves.isCoarse && curves.lastStep;
    return this.#histories.some(isCoarse) && NOTES.coarse;
  }
}

function group(title) {
  const details = html("details", {}, html("summary"), html("div", { class: "cards" }));
  details.firstChild.onclick = (event) => {
    event.preventDefault();
    details.firstChild.focus(); // a chart with the focus would keep its group open
    const opens = !details.open;
    const [open, closed] = [toggled(view.open, title, opens), toggled(view.closed, title, !opens)];
    view.change({ open, closed });
  };
  return details;
}
