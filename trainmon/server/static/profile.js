// What a profile found: the operators that took the most time, and its trace to download.

import { getFile } from "./api.js";
import { byId, fill, html } from "./dom.js";
import { count, duration, joined, percent, plural } from "./format.js";

const SAVING_MS = 60_000; // for the browser to take the file, before its memory is given back

const COLUMNS = [
  ["Operator", "name", String],
  ["Device time", "device_seconds", duration],
  ["Self time", "self_seconds", duration],
  ["Share", "share_ratio", percent],
  ["Calls", "calls", count],
];

/** Takes a request that is done. */
export function showProfile({ step, path, profile: { rank, host, steps, operators, note } }) {
  const title = `Profile of ${plural(steps, "step")} after step ${count(step)}`;
  fill(byId("profile-result-title"), joined(title, `rank ${rank} on ${host}`));
  fill(byId("profile-note"), note, !operators.length && " No operator of PyTorch ran.");
  fill(byId("download-problem"));
  const columns = COLUMNS.filter(([, key]) => operators[0]?.[key] != null);
  const head = html("tr", {}, ...columns.map(([label]) => html("th", { scope: "col" }, label)));
  const rows = operators.map((operator) =>
    html("tr", {}, ...columns.map(([, key, format]) => html("td", {}, format(operator[key])))),
  );
  fill(byId("operators"), html("thead", {}, head), html("tbody", {}, ...rows));
  byId("download-trace").onclick = () => download(path.split(/[\\/]/).pop());
  byId("close-profile").onclick = () => {
    byId("profile-result").hidden = true;
    byId("profile").focus();
  };
  byId("profile-result").hidden = false;
}

async function download(name) {
  fill(byId("download-problem"));
  try {
    const href = URL.createObjectURL(await getFile(`traces/${encodeURIComponent(name)}`));
    html("a", { href, download: name }).click();
    setTimeout(() => URL.revokeObjectURL(href), SAVING_MS);
  } catch (error) {
    const reason = error.detail ?? "the run does not answer";
    fill(byId("download-problem"), `The trace could not be downloaded: ${reason}.`);
  }
}
