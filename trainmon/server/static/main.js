// Polls the run while the tab is in view, until the run ends or its address changes hands.

import { connectButtons } from "./actions.js";
import { OtherRunError, readEnding, readRun, takeTokenFromAddress } from "./api.js";
import { showCharts } from "./charts.js";
import { byId, fill } from "./dom.js";
import { joined } from "./format.js";
import { health, REPLACED, unreachable } from "./health.js";
import { showPhases } from "./phases.js";
import { showSummary } from "./summary.js";

const POLL_MS = 2000;

let ending = null;
let awaitingEnding = false;
let wake = () => {};

takeTokenFromAddress();
addEventListener("hashchange", () => takeTokenFromAddress() && location.reload());
document.addEventListener("visibilitychange", () => wake());
connectButtons(() => wake());
watch();

async function watch() {
  let status = null;
  let misses = 0;
  while (true) {
    const run = ending ?? (await readRun().catch((error) => ({ error })));
    misses = run.error ? misses + 1 : 0;
    if (run.error instanceof OtherRunError) return showHealth(REPLACED, "stale", status);
    if (!run.error) {
      status = run.status;
      showSummary(status);
      showCharts(status, run.points);
      showPhases(status, run.points);
      if (status.phase === "ended") return showHealth(health(status), "ended", status);
      showHealth(health(status), "live", status);
      awaitEnding();
    } else if (misses > 1 || !status) {
      showHealth(unreachable(status), "stale", status); // one miss may be the ending on its way
    }
    await nextTurn();
  }
}

/** Goes on in a hidden tab, so that whoever comes back to it learns how the run ended. */
async function awaitEnding() {
  if (awaitingEnding) return;
  awaitingEnding = true;
  ending = await readEnding().catch(() => null);
  awaitingEnding = false;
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

function showHealth({ tone, label, notice }, state, status) {
  const main = document.querySelector("main");
  main.hidden = false;
  main.dataset.state = state;
  byId("run").hidden = !status;
  byId("actions").disabled = state !== "live";
  byId("health").dataset.tone = byId("notice").dataset.tone = tone;
  fill(byId("health"), label);
  fill(byId("notice"), notice);
  // A hidden tab is not kept up to date, so its title says nothing that could go out of date.
  document.title = joined(state === "ended" && label, status?.name, "trainmon");
}
