// Everything that is drawn from the status alone.

import { byId, fill, html } from "./dom.js";
import { findingOf } from "./findings.js";
import { clock, count, joined, percent, plural, wholeDuration } from "./format.js";
import { isInLastSave, isOver } from "./health.js";

/** `state` is live, ended, killed, silent, or stale where the server does not answer. */
export function showSummary(status, state) {
  const ranks = status.world_size > 1 && plural(status.world_size, "rank");
  const restarts = status.restarts && plural(status.restarts, "restart");
  const job = status.job_id && `job ${status.job_id}`;
  const age = state === "live" && `up ${wholeDuration(status.elapsed_seconds)}`;
  fill(byId("name"), status.name);
  fill(byId("about"), joined(status.host, job, ranks, restarts, age));

  const figures = [progress, finish, risk, deadline, goodput].map((read) => read(status, state));
  fill(byId("figures"), ...figures.filter(Boolean).map(tile));
  byId("progress").hidden = status.progress_ratio === null;
  byId("progress").value = status.progress_ratio;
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

function progress(status, state) {
  const { step, total_steps: steps, epoch, total_epochs: epochs, progress_ratio } = status;
  // The status counts epochs from 0.
  const pass = epochs ? `epoch ${Math.min(epoch + 1, epochs)} of ${epochs}` : `epoch ${epoch + 1}`;
  const unplanned = isOver(state) ? "steps" : "steps so far";
  return {
    label: "Progress",
    value: percent(progress_ratio) ?? count(step),
    notes: [
      steps ? `step ${count(step)} of ${count(steps)}` : unplanned,
      (epoch || epochs) && pass,
    ],
  };
}

function finish(status, state) {
  const { eta_seconds: eta, eta_low_seconds: low, eta_high_seconds: high } = status;
  if (isOver(state)) {
    const when = clock(status.timestamp_seconds);
    const notes = [
      status.restarts && "after its last restart",
      state === "ended" ? `ended ${when}` : `last seen ${when}`,
    ];
    return { label: "Ran for", value: wholeDuration(status.elapsed_seconds), notes };
  }
  const why = whyNoFinish(status, state);
  if (why) return { label: "Finishes in", value: "–", notes: [why] };
  const interval = low !== null && `${wholeDuration(low)} to ${wholeDuration(high)}, 80% likely`;
  const notes = [`around ${clock(status.timestamp_seconds + eta)}`, interval];
  return { label: "Finishes in", value: wholeDuration(eta), notes };
}

function whyNoFinish(status, state) {
  if (state !== "live") return `no word since ${clock(status.timestamp_seconds)}`;
  if (findingOf(status, "stalled")) return "stalled";
  if (isInLastSave(status)) return "the last save is under way";
  if (status.stop_reason) return "the run is stopping";
  if (status.eta_seconds !== null) return null;
  return status.total_steps || status.total_epochs ? "no estimate yet" : "the run has no plan";
}

function risk(status, state) {
  if (findingOf(status, "diverged")) return wayOn(status);
  const { last_checkpoint: last, unsaved_steps: steps } = status;
  const failures = status.counters.checkpoint_failures;
  return {
    label: isOver(state) ? "Unsaved work" : "A crash would cost",
    value: steps ? wholeDuration(status.unsaved_seconds) : "Nothing",
    notes: [
      steps && `${plural(steps, "step")} unsaved`,
      last ? `saved at step ${count(last.step)}` : `no checkpoint${isOver(state) ? "" : " yet"}`,
      status.save_in_flight && !isOver(state) && "a save is under way",
      failures && plural(failures, "failed save"),
    ],
    tone: findingOf(status, "save_failing") ? "bad" : "",
  };
}

/** Later checkpoints hold the divergence, so what is unsaved no longer matters. */
function wayOn({ last_good_checkpoint: good, step }) {
  if (!good) return { label: "Go on from", value: "–", notes: ["no good checkpoint is known"] };
  const notes = ["the last good checkpoint", `${plural(step - good.step, "step")} back`];
  return { label: "Go on from", value: `step ${count(good.step)}`, notes };
}

function deadline(status, state) {
  const left = status.deadline_seconds;
  if (left === null || state !== "live") return null;
  const isShort = findingOf(status, "will_not_fit");
  const isInTime = status.finishes_before_deadline && !whyNoFinish(status, state);
  return {
    label: "Deadline in",
    value: wholeDuration(left),
    notes: [
      `at ${clock(status.timestamp_seconds + left)}`,
      isShort && "may not finish in time",
      isInTime && "finishes in time",
    ],
    tone: isShort ? "warn" : "",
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
