// Polls the run while the tab is in view, until its server goes or its address changes hands.

import { connectButtons } from "./actions.js";
import { get, isServedByUi, OtherRunError, readEnding, takeTokenFromAddress, token } from "./api.js";
import { Board } from "./board.js";
import { showDetails } from "./details.js";
import { byId, fill } from "./dom.js";
import { showEvents } from "./events.js";
import { showFindings } from "./findings.js";
import { joined } from "./format.js";
import { health, isOver, REPLACED, stateOf, unreachable } from "./health.js";
import { History } from "./history.js";
import { showPhases } from "./phases.js";
import { showSummary } from "./summary.js";

const POLL_MS = 2000;

const run = new History();
const board = new Board(byId("charts"));
let origin = { readFor: null };
let ending = null;
let isAwaitingEnding = false;
let isReadingPast = false;
let wake = () => {};

takeTokenFromAddress();
addEventListener("hashchange", () => takeTokenFromAddress() && location.reload());
document.addEventListener("visibilitychange", () => wake());
connectButtons(() => run.status, () => wake());
board.show([run]);
board.refresh(); // the longest read need not wait for the status
watch();

async function watch() {
  let misses = 0;
  while (true) {
    const { status, error } = ending ?? (await readStatus());
    if (ending) return showEnding();
    misses = error ? misses + 1 : 0;
    if (status) {
      showRun(status);
      readPast();
      awaitEnding();
    } else if (run.status?.phase === "ended" && !run.status.state) {
      return; // its own server has gone, as it should
    } else if (error instanceof OtherRunError) {
      return showState(REPLACED, "stale");
    } else if (misses > 1 || !run.status || error.name === "TimeoutError") {
      // One quick miss may be the ending on its way.
      showState(unreachable(run.status, error), "stale");
    }
    await nextTurn();
  }
}

async function readStatus() {
  try {
    return { status: await get("status") };
  } catch (error) {
    return { error };
  }
}

/** Beside the polls, so that a slow disk holds up neither the figures nor the buttons. */
async function readPast() {
  if (isReadingPast) return;
  isReadingPast = true;
  await board.refresh();
  showPast();
  const readFor = [run.whole.revision, run.status.process_id, token()].join();
  if (origin.readFor !== readFor) {
    origin = await get("origin", { isSigned: true }).then((o) => ({ ...o, readFor }), () => origin);
    showPast();
  }
  isReadingPast = false;
}

/** Goes on in a hidden tab, so that whoever comes back to it learns how the run ended. */
async function awaitEnding() {
  if (isAwaitingEnding) return;
  isAwaitingEnding = true;
  ending = await readEnding().catch(() => null);
  isAwaitingEnding = false;
  if (ending) wake();
}

async function nextTurn() {
  while (!ending) {
    await new Promise((resolve) => {
      wake = resolve;
      if (!document.hidden) setTimeout(resolve, POLL_MS);
    });
    if (!document.hidden) return;
  }
}

function showEnding() {
  run.close(ending.past);
  showRun(ending.status);
  board.refresh(); // to learn whether the zoomed range is complete
}

function showRun(status) {
  run.status = status;
  byId("metrics").href = status.state ? "../../metrics" : "metrics";
  showState(health(status), stateOf(status));
  showFindings(status);
  board.draw();
  showPast();
}

function showPast() {
  showPhases(run);
  showEvents(run.events);
  showDetails(run, origin);
}

/** `state` is the run's, or "stale" when the figures are those of the last answer. */
function showState({ tone, label, notice }, state) {
  const main = document.querySelector("main");
  main.hidden = false;
  main.dataset.state = state;
  byId("all-runs").hidden = !(run.status?.state || isServedByUi());
  byId("run").hidden = !run.status;
  byId("actions").disabled = state !== "live";
  byId("health").dataset.tone = byId("notice").dataset.tone = tone;
  fill(byId("health"), label);
  fill(byId("notice"), notice);
  if (run.status) showSummary(run.status, state);
  // A hidden tab is not kept up to date, so its title says nothing that could go out of date.
  document.title = joined(isOver(state) && label, run.status?.name, "trainmon");
}
