// The controls of the view, which all charts share.

import { fill, html } from "./dom.js";
import { count, elapsed } from "./format.js";
import { KEYS_HELP } from "./gestures.js";
import { view } from "./view.js";

const FIND = "Find a chart";
const MARKS = {
  saved: "Save",
  restart: "Restart",
  onset: "Diverged",
  undone: "Rolled back",
  fault: "Not finite",
  gap: "Not recorded",
};

export class Toolbar {
  #axis;
  #find = html("input", { type: "search", placeholder: FIND, "aria-label": FIND });
  #smoothing = html("input", { type: "range", min: 0, max: 1, step: 0.05 });
  #axes = { step: button("Step", "Step axis"), time: button("Time", "Time axis") };
  #zoomIn = button("+", "Zoom in");
  #zoomOut = button("−", "Zoom out");
  #whole = button("All", "Show the whole run");
  #range = html("small", { class: "range" });
  #key = html("ul", { class: "key", "aria-label": "Marks" });

  element = html(
    "div",
    { class: "toolbar", role: "group", "aria-label": "View" },
    this.#find,
    html("div", { class: "captions" }, this.#range, this.#key),
    html("label", {}, "Smoothing", this.#smoothing),
    html("div", { class: "segments" }, ...Object.values(this.#axes)),
    html("div", { class: "segments" }, this.#zoomOut, this.#zoomIn, this.#whole),
    html("p", { id: "chart-keys", hidden: "" }, KEYS_HELP),
  );

  constructor() {
    this.#find.value = view.find;
    this.#smoothing.value = view.smoothing;
    this.#find.oninput = () => view.change({ find: this.#find.value });
    this.#smoothing.oninput = () => view.change({ smoothing: this.#smoothing.valueAsNumber });
    for (const [axis, choice] of Object.entries(this.#axes)) {
      choice.onclick = () => axis === view.axis || view.change({ axis, from: null, to: null });
    }
    this.#zoomIn.onclick = () => this.#axis.zoom(1 / 2);
    this.#zoomOut.onclick = () => this.#axis.zoom(2);
    this.#whole.onclick = () => this.#axis.showAll();
  }

  show(axis, { isSearchable }) {
    this.#axis = axis;
    this.#find.hidden = !isSearchable && !view.find && document.activeElement !== this.#find;
    for (const name in this.#axes) this.#axes[name].ariaPressed = name === view.axis;
    this.#zoomOut.ariaDisabled = this.#whole.ariaDisabled = view.isZoomed ? null : true;
    const [unit, format] = axis.name === "step" ? ["Steps", count] : ["From", elapsed];
    const range = `${unit} ${format(axis.from)} to ${format(axis.to)}`;
    fill(this.#range, view.isZoomed ? range : "Drag across a chart to zoom");
  }

  /** Explains those marks for which `isDrawn` holds. */
  showKey(isDrawn) {
    const marks = Object.keys(MARKS).filter(isDrawn);
    fill(this.#key, ...marks.map((mark) => html("li", { "data-mark": mark }, MARKS[mark])));
  }
}

function button(text, label) {
  return html("button", { "aria-label": label, title: label }, text);
}
