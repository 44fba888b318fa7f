// One run as a row of the table. A row lasts across refreshes, and so does the focus in it.

import { pageOf } from "./address.js";
import { fill, html } from "./dom.js";
import { findingOf, headline, toneOf } from "./findings.js";
import { clock, count, joined, number, percent, plural, wholeDuration } from "./format.js";
import { health } from "./health.js";
import { trainingLosses } from "./series.js";

const CELLS = { state, progress, loss, end, checkpoint };

export class Row {
  #box = html("input", { type: "checkbox" });
  #link;
  #where = html("small");
  #cells = Object.keys(CELLS).map((name) => html("td", { class: name }));

  constructor(key, onChoice) {
    this.#link = html("a", { href: pageOf(key) });
    this.#box.onchange = () => onChoice(key, this.#box.checked);
    this.element = html(
      "tr",
      {},
      html("td", { class: "choice" }, html("label", {}, this.#box)),
      html("th", { class: "name", scope: "row" }, this.#link, this.#where),
      ...this.#cells,
    );
  }

  show(run) {
    this.#box.ariaLabel = `Compare ${run.name}`;
    fill(this.#link, run.name);
    fill(this.#where, joined(run.short_id, run.host, run.job_id && `job ${run.job_id}`));
    Object.values(CELLS).forEach((cell, i) => fill(this.#cells[i], ...cell(run)));
  }

  showChoice({ isChosen, hasRoom }) {
    this.#box.checked = isChosen;
    this.#box.disabled = !isChosen && !hasRoom;
  }
}

export function badge(run, label = health(run).label) {
  const { tone, notice } = health(run);
  const title = [notice, ...run.findings.map(({ message }) => message)].filter(Boolean).join("\n");
  return html("span", { class: "badge", "data-tone": tone, title }, label);
}

const main = (text) => html("div", {}, text);

const small = (text, attributes) => text && html("small", attributes, text);

function state(run) {
  const restarts = run.restarts > 0 && plural(run.restarts, "restart");
  const { label } = health(run);
  const unsaid = run.findings
    .filter((finding) => headline(finding) !== label)
    .map((f) => small(headline(f), { "data-tone": toneOf(f), title: f.message }));
  const note = run.error ? small(run.error, { title: run.error }) : small(restarts);
  const [word, step] = label.split(/(?= at step)/); // the column is too narrow for both
  return [badge(run, word), small(step, { "data-tone": "bad" }), ...unsaid, note];
}

function progress({ step, total_steps: total, progress_ratio: ratio, state }) {
  const steps = `step ${count(step)}${total ? ` of ${count(total)}` : ""}`;
  if (ratio === null) return [main(steps)];
  const bar = html("progress", { value: ratio, "aria-label": "Progress", "data-run": state });
  return [html("div", { class: "meter" }, bar, percent(ratio)), small(steps)];
}

function loss({ scalars }) {
  const name = trainingLosses(scalars)[0] ?? Object.keys(scalars).find((n) => /loss/i.test(n));
  return name ? [main(number(scalars[name])), small(name !== "loss" && name)] : [];
}

function end(run) {
  const [seen, finish] = [run.timestamp_seconds, run.finish_timestamp_seconds];
  if (run.state !== "live") {
    return [main(ago(seen)), small(`${run.state === "ended" ? "" : "last seen "}${clock(seen)}`)];
  }
  if (finish === null) return [small("not known")];
  return [main(`in ${wholeDuration(run.eta_seconds)}`), small(`around ${clock(finish)}`)];
}

function ago(timestampSeconds) {
  const minutes = Math.floor((Date.now() / 1000 - timestampSeconds) / 60);
  if (minutes < 1) return "just now";
  if (minutes < 120) return `${minutes}m ago`;
  return minutes < 2880 ? `${Math.floor(minutes / 60)}h ago` : `${Math.floor(minutes / 1440)}d ago`;
}

function checkpoint(run) {
  const { checkpoint: last, unsaved_steps: unsaved, state } = run;
  const hasDiverged = findingOf(run, "diverged");
  if (!last && hasDiverged) return [small("no good checkpoint")];
  if (!last) return [small(state === "live" ? "no checkpoint yet" : "no checkpoint")];
  const step = `step ${count(last.step)}`;
  const atRisk = unsaved > 0 && `${plural(unsaved, "step")} unsaved`;
  const behind = hasDiverged ? "the last good one" : atRisk;
  if (!last.path) return [main(step), small(behind)];
  const path = html("div", { class: "path", title: last.path }, html("bdi", {}, last.path));
  return [path, small(joined(step, behind))];
}
