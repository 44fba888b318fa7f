// Several runs' curves on the same charts, under a legend that says how each run is doing.

import { changeQuery, chosenKeys, colorOf, labelOf, pageOf } from "./address.js";
import { Board } from "./board.js";
import { arrange, byId, fill, html } from "./dom.js";
import { count, joined, plural } from "./format.js";
import { History } from "./history.js";
import { followRuns } from "./listing.js";
import { badge } from "./row.js";
import { toggled } from "./view.js";

/** A run's curves, and its entry in the legend. */
class Compared {
  #link;
  #state = html("div");
  #remove = html("button", { class: "toggle" }, "✕");

  constructor(key) {
    this.history = new History(pageOf(key));
    this.#link = html("a", { class: "swatch", href: pageOf(key) });
    this.#remove.onclick = () => remove(key);
    this.element = html("li", { class: "card" }, this.#link, this.#remove, this.#state);
  }

  show(run, label) {
    const color = colorOf(run.key);
    Object.assign(this.history, { label, color, status: run });
    this.#link.style.setProperty("--tone", color);
    this.#remove.ariaLabel = `Remove ${label}`;
    fill(this.#link, label);
    const about = joined(`step ${count(run.step)}`, !run.has_history && "no history to draw");
    fill(this.#state, badge(run), html("small", {}, about));
  }
}

const board = new Board(byId("charts"));
let compared = new Map(); // by key
let isDrawing = false;

const refresh = followRuns(() => new URLSearchParams(chosenKeys().map((k) => ["run", k])), show);

// The way back keeps the choice and the view, so that a run can be added to them.
for (const type of ["pointerenter", "focus", "click"]) {
  byId("all-runs").addEventListener(type, ({ target }) => (target.href = `./${location.search}`));
}

function remove(key) {
  changeQuery({ run: toggled(chosenKeys(), key, false) });
  byId("all-runs").focus();
  refresh();
}

function show({ chosen }) {
  const keys = chosenKeys();
  const runs = keys.map((key) => chosen.find((run) => run.key === key)).filter(Boolean);
  const entries = runs.map((run) => {
    const entry = compared.get(run.key) ?? new Compared(run.key);
    entry.show(run, labelOf(run, runs));
    return [run.key, entry];
  });
  compared = new Map(entries);
  const missing = keys.length - runs.length;
  if (missing) fill(byId("notice"), `The run directory lacks ${plural(missing, "chosen run")}.`);
  byId("empty").hidden = runs.length > 0;
  document.title = joined(runs.map((run) => run.name).join(", ") || "Compare", "trainmon");
  arrange(byId("compared"), entries.map(([, entry]) => entry.element));
  board.show(entries.map(([, entry]) => entry.history));
  draw();
}

async function draw() {
  if (isDrawing) return;
  isDrawing = true;
  await board.refresh();
  isDrawing = false;
}
