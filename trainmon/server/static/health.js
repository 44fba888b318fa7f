// The verdict at the top of the page: a tone, a word or two, and a notice where one is needed.

import { findingOf, headline, isGrave } from "./findings.js";
import { clock, count, plural } from "./format.js";

const ENDINGS = {
  completed: ["good", "Completed", "The run completed"],
  data_exhausted: ["warn", "Out of data", "The run ran out of data"],
  requested: ["idle", "Stopped", "The run stopped on request"],
  time_limit: ["warn", "Out of time", "The run stopped for its time limit"],
  signal: ["warn", "Interrupted", "The run stopped for a signal"],
  stalled: ["bad", "Aborted", "The run stalled and was aborted"],
  error: ["bad", "Failed", "The run failed"],
  diverged: ["bad", "Diverged", "The run was stopped by its guard"],
};
const ACTIVITIES = { startup: "Starting", evaluate: "Evaluating", save: "Saving" };

const verdict = (tone, label, notice = "") => ({ tone, label, notice });
const moment = (timestampSeconds) => clock(timestampSeconds, { seconds: true });

/** Live, ended, killed or silent. Only `trainmon ui` can tell the last two. */
export const stateOf = ({ state, phase }) => state ?? (phase === "ended" ? "ended" : "live");

export const isOver = (state) => state === "ended" || state === "killed";

export function health(status) {
  const [state, lastWord] = [stateOf(status), moment(status.timestamp_seconds)];
  if (state === "ended") return ending(status);
  if (state === "killed") {
    const notice = `The run’s process is gone. It was last seen at ${lastWord}, at step`;
    return verdict("bad", "Killed", `${notice} ${count(status.step)}. ${loss(status)}`);
  }
  if (state === "silent") {
    const notice =
      `Nothing has come from the run since ${lastWord}. ` +
      "Its process may be frozen or gone, or cut off from the run directory.";
    return verdict("warn", "Silent", notice);
  }
  const alarm = status.findings.find(isGrave);
  if (alarm) return verdict("bad", headline(alarm));
  if (isInLastSave(status)) return verdict("idle", "Last save");
  if (status.stop_reason) return verdict("idle", "Stopping");
  return verdict(status.findings.length ? "warn" : "good", ACTIVITIES[status.phase] ?? "Training");
}

function ending(status) {
  const [tone, label, what] = ENDINGS[status.stop_reason] ?? ["idle", "Ended", "The run ended"];
  const where = `${what} at step ${count(status.step)}`;
  if (status.error) return verdict(tone, label, `${where}: ${status.error}`);
  const divergence = findingOf(status, "diverged");
  if (divergence) return verdict("bad", headline(divergence), `${where}, and had not recovered.`);
  const hasLoss = status.stop_reason !== "completed" && status.unsaved_steps;
  const isAmiss = tone !== "bad" && (hasLoss || status.findings.length);
  const rest = hasLoss ? loss(status) : "These are its final figures.";
  return verdict(isAmiss ? "warn" : tone, label, `${where}. ${rest}`);
}

const loss = ({ unsaved_steps: steps }) =>
  steps ? `No checkpoint has its last ${plural(steps, "step")}.` : "";

export const isInLastSave = ({ stop_reason, phase, save_in_flight }) =>
  Boolean(stop_reason) && (phase === "save" || save_in_flight);

/** `status` is the last one seen, if any was. The error may have the server's reason. */
export function unreachable(status, { code, detail } = {}) {
  if (detail) {
    const label = code === 404 ? "No such run" : "Can’t be read";
    return verdict("warn", label, `${detail[0].toUpperCase()}${detail.slice(1)}.`);
  }
  const since = status ? ` since ${moment(status.timestamp_seconds)}` : "";
  const notice =
    `No answer${since}. The run may have ended or crashed, or the connection to it may be down. ` +
    "This page keeps trying.";
  return verdict("warn", "Can’t be reached", notice);
}

export const REPLACED = verdict(
  "idle",
  "Gone",
  "Another run, or a restart of this one, now answers at this address. Reload the page to see it.",
);
