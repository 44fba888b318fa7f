// The verdict at the top of the page: a tone, a word or two, and a notice where one is needed.

import { clock, count, wholeDuration } from "./format.js";

const ENDINGS = {
  completed: ["good", "Completed", "The run completed"],
  data_exhausted: ["warn", "Out of data", "The run ran out of data"],
  requested: ["idle", "Stopped", "The run stopped on request"],
  time_limit: ["warn", "Out of time", "The run stopped for its time limit"],
  signal: ["warn", "Interrupted", "The run stopped for a signal"],
  stalled: ["bad", "Aborted", "The run stalled and was aborted"],
  error: ["bad", "Failed", "The run failed"],
};
const ACTIVITIES = { startup: "Starting", evaluate: "Evaluating", save: "Saving" };

const verdict = (tone, label, notice = "") => ({ tone, label, notice });
const moment = (timestampSeconds) => clock(timestampSeconds, { seconds: true });

export function health(status) {
  if (status.phase === "ended") {
    const [tone, label, what] = ENDINGS[status.stop_reason] ?? ["idle", "Ended", "The run ended"];
    const why = status.error ? `: ${status.error}` : ". These are its final figures.";
    return verdict(tone, label, `${what} at step ${count(status.step)}${why}`);
  }
  if (status.stalled) {
    const last = status.last_progress_timestamp_seconds;
    const notice =
      `No progress${last ? ` since ${moment(last)}` : ""}, in the phase “${status.phase}”. ` +
      "The command “trainmon stacks” shows where the run is stuck.";
    return verdict("bad", "Stalled", notice);
  }
  if (status.stop_reason) return verdict("idle", "Stopping");
  const [name, value] = Object.entries(status.scalars).find(([, v]) => typeof v === "string") ?? [];
  if (value) return verdict("bad", "Not finite", `${name} is ${value}.`);
  if (checkpointOverdue(status)) {
    const every = wholeDuration(status.save_interval_seconds);
    return verdict("warn", "Checkpoint overdue", `Saves are due every ${every}, and one is late.`);
  }
  return verdict("good", ACTIVITIES[status.phase] ?? "Training");
}

export function checkpointOverdue({ save_interval_seconds: interval, unsaved_seconds: unsaved }) {
  return interval !== null && unsaved > 2 * interval + 60;
}

/** `status` is the last one seen, if any was. */
export function unreachable(status) {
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
