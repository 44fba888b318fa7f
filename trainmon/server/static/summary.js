// Everything that is drawn from the status alone.

import { byId, fill, html } from "./dom.js";
import * as format from "./format.js";
import { checkpointOverdue } from "./health.js";

const { clock, count, duration, joined, percent, plural, wholeDuration } = format;

export function showSummary(status) {
  const ranks = status.world_size > 1 && plural(status.world_size, "rank");
  const restarts = status.restarts && plural(status.restarts, "restart");
  const job = status.job_id && `job ${status.job_id}`;
  const age = `up ${wholeDuration(status.elapsed_seconds)}`;
  fill(byId("name"), status.name);
  fill(byId("about"), joined(status.host, job, ranks, restarts, age));

  const figures = [progress, finish, risk, deadline, goodput].map((figure) => figure(status));
  fill(byId("figures"), ...figures.filter(Boolean).map(tile));
  byId("progress").hidden = status.progress_ratio === null;
  byId("progress").value = status.progress_ratio;

  fill(byId("events"), ...status.events.toReversed().map(eventRow));
  fill(byId("details"), ...details(status));
}

function tile({ label, value, notes, tone = "" }) {
  return html(
    "div",
    { "data-tone": tone },
    html("dt", {}, label),
    html("dd", { class: "value" }, value),
    ...notes.filter(Boolean).map((note) => html("dd", {}, note)),
  );
}

function progress({ step, total_steps: steps, epoch, total_epochs: epochs, progress_ratio }) {
  // The status counts epochs from 0.
  const pass = epochs ? `epoch ${Math.min(epoch + 1, epochs)} of ${epochs}` : `epoch ${epoch + 1}`;
  return {
    label: "Progress",
    value: percent(progress_ratio) ?? plural(step, "step"),
    notes: [steps && `step ${count(step)} of ${count(steps)}`, (epoch || epochs) && pass],
  };
}

function finish(status) {
  const { eta_seconds: eta, eta_low_seconds: low, eta_high_seconds: high } = status;
  if (status.phase === "ended") {
    const notes = [`ended ${clock(status.timestamp_seconds)}`];
    return { label: "Ran for", value: wholeDuration(status.elapsed_seconds), notes };
  }
  if (eta === null || status.stalled) {
    const planned = status.total_steps || status.total_epochs;
    const why = status.stalled ? "stalled" : planned ? "no estimate yet" : "the run has no plan";
    return { label: "Finishes in", value: "–", notes: [why] };
  }
  const interval = low !== null && `${wholeDuration(low)} to ${wholeDuration(high)}, 80% likely`;
  const notes = [`around ${clock(status.timestamp_seconds + eta)}`, interval];
  return { label: "Finishes in", value: wholeDuration(eta), notes };
}

function risk(status) {
  const { last_checkpoint: last, unsaved_steps: steps } = status;
  const failures = status.counters.checkpoint_failures;
  return {
    label: status.phase === "ended" ? "Unsaved work" : "A crash would cost",
    value: steps ? wholeDuration(status.unsaved_seconds) : "Nothing",
    notes: [
      steps && `${plural(steps, "step")} unsaved`,
      last ? `saved at step ${count(last.step)}` : "no checkpoint yet",
      status.save_in_flight && "a save is under way",
      failures && plural(failures, "failed save"),
    ],
    tone: failures || checkpointOverdue(status) ? "warn" : "",
  };
}

function deadline({ deadline_seconds: left, finishes_before_deadline: inTime, ...status }) {
  if (left === null || status.phase === "ended") return null;
  return {
    label: "Deadline in",
    value: wholeDuration(left),
    notes: [
      `at ${clock(status.timestamp_seconds + left)}`,
      inTime === false && "may not finish in time",
      inTime && !status.stalled && "finishes in time",
    ],
    tone: inTime === false ? "warn" : "",
  };
}

function goodput({ goodput_ratio, redone_steps: redone, mfu_ratio: mfu }) {
  return {
    label: "Goodput",
    value: percent(goodput_ratio) ?? "–",
    notes: [
      "of the time is useful work",
      redone && `${plural(redone, "step")} redone`,
      mfu !== null && `MFU ${percent(mfu)}`,
    ],
  };
}

function eventRow({ kind, step, timestamp_seconds, text }) {
  return html(
    "li",
    { "data-kind": kind },
    html("span", { class: "text" }, text),
    html("small", { title: `step ${count(step)}` }, clock(timestamp_seconds, { seconds: true })),
  );
}

function details({ schedule, ranks, ...status }) {
  const slowest = ranks?.slowest;
  const rows = {
    "Save every": schedule.save_every,
    "Evaluate every": schedule.eval_every,
    Samples: format.number(status.samples),
    Tokens: format.number(status.tokens),
    "Host memory": format.bytes(status.host_memory_bytes),
    "Device memory": format.bytes(status.device_allocated_bytes),
    "Slowest rank":
      slowest && `${slowest.rank} on ${slowest.host}, ${duration(slowest.lag_seconds)} behind`,
    "Last checkpoint": status.last_checkpoint?.path,
  };
  return Object.entries(rows)
    .filter(([, value]) => value)
    .map(([label, value]) => html("div", {}, html("dt", {}, label), html("dd", {}, value)));
}
