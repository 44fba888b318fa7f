// Keeps a page supplied with the list of runs while its tab is in view.

import { get, takeTokenFromAddress } from "./api.js";
import { byId, fill } from "./dom.js";

const POLL_MS = 2000;
const TIMEOUT_SECONDS = 15; // the ui itself gives up on a run directory after ten
const HUNG = "The run directory is slow to answer, or hangs. This page keeps trying.";
const GONE =
  "trainmon ui does not answer. It may have been stopped, or the connection to it may be down. " +
  "This page keeps trying.";

/**
 * Asks for `parameters()` again and again, and hands each answer to `show`.
 * Returns a function to call when the parameters have changed.
 */
export function followRuns(parameters, show) {
  let timer;
  let isAsking = false;

  async function ask() {
    if (isAsking) return;
    clearTimeout(timer);
    isAsking = true;
    const asked = String(parameters());
    let [listing, problem] = [null, ""];
    try {
      listing = await get(`runs?${asked}`, { timeoutSeconds: TIMEOUT_SECONDS });
    } catch (error) {
      problem = error.code === 503 ? HUNG : GONE;
    }
    isAsking = false;
    if (asked !== String(parameters())) return ask();
    timer = setTimeout(() => document.hidden || ask(), POLL_MS);
    const main = document.querySelector("main");
    main.hidden = false;
    main.dataset.state = problem ? "stale" : "live";
    fill(byId("notice"), problem);
    if (listing) show(listing);
  }

  takeTokenFromAddress();
  addEventListener("hashchange", takeTokenFromAddress);
  document.addEventListener("visibilitychange", () => document.hidden || ask());
  ask();
  return ask;
}
