// The verdict at the top of the page: a tone, a word or two, and a notice where one is needed.

import { clock, count, plural, wholeDuration } from "./format.js";
import { trainingLosses } from "./series.js";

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
  if (status.stalled) {
    const last = status.last_progress_timestamp_seconds;
    const notice =
      `No progress${last ? ` since ${moment(last)}` : ""}, in the phase “${status.phase}”. ` +
      "The command “trainmon stacks” shows where the run is stuck.";
    return verdict("bad", "Stalled", notice);
  }
  if (isInLastSave(status)) return verdict("idle", "Last save");
  if (status.stop_reason) return verdict("idle", "Stopping");
  const broken = notFinite(status.scalars);
  if (broken) return verdict("bad", "Not finite", `${broken} is ${status.scalars[broken]}.`);
  if (checkpointOverdue(status)) {
    const every = wholeDuration(status.save_interval_seconds);
    return verdict("warn", "Checkpoint overdue", `Saves are due every ${every}, and one is late.`);
  }
  return verdict("good", ACTIVITIES[status.phase] ?? "Training");
}

/** Where no scalar is called a loss, any may be it. But an infinite one is often a best so far. */
function notFinite(scalars) {
  const losses = trainingLosses(scalars);
  if (losses.length) return losses.find((name) => typeof scalars[name] === "string");
  return Object.keys(scalars).find((name) => scalars[name] === "NaN");
}

function ending(status) {
  const [tone, label, what] = ENDINGS[status.stop_reason] ?? ["idle", "Ended", "The run ended"];
  const where = `${what} at step ${count(status.step)}`;
  if (status.error) return verdict(tone, label, `${where}: ${status.error}`);
  if (status.stop_reason === "completed" || !status.unsaved_steps) {
    return verdict(tone, label, `${where}. These are its final figures.`);
  }
  return verdict(tone === "idle" ? "warn" : tone, label, `${where}. ${loss(status)}`);
}

const loss = ({ unsaved_steps: steps }) =>
  steps ? `No checkpoint has its last ${plural(steps, "step")}.` : "";

export const isInLastSave = ({ stop_reason, phase, save_in_flight }) =>
  Boolean(stop_reason) && (phase === "save" || save_in_flight);

export function checkpointOverdue({ save_interval_seconds: interval, unsaved_seconds: unsaved }) {
  return interval !== null && unsaved > 2 * interval + 60;
}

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
