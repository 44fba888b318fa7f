// What the run says is wrong with it, in the words and tones of the page.

import { byId, fill, html } from "./dom.js";
import { count } from "./format.js";

// With these, work is being lost. The others are advice, and so is a kind of a later release.
const GRAVE_KINDS = ["diverged", "stalled", "save_failing"];

export const isGrave = ({ kind }) => GRAVE_KINDS.includes(kind);

export const toneOf = (finding) => (isGrave(finding) ? "bad" : "warn");

export const findingOf = ({ findings }, kind) => findings.find((finding) => finding.kind === kind);

export function headline({ kind, since_step: since }) {
  if (kind === "diverged") return `Diverged at step ${count(since)}`;
  return kind.replaceAll("_", " ").replace(/^./, (letter) => letter.toUpperCase());
}

export function showFindings(status) {
  fill(byId("findings"), ...status.findings.map((finding) => banner(finding, status)));
}

function banner(finding, status) {
  return html(
    "li",
    { class: "notice", "data-tone": toneOf(finding) },
    html("strong", {}, headline(finding)),
    html("p", {}, ...withCode(finding.message)),
    finding.kind === "diverged" && html("p", {}, ...wayOn(status)),
  );
}

/** Only our own commands become code. Other backticks, as in an exception's text, stay. */
const withCode = (message) =>
  message.split(/`(trainmon \w+)`/).map((part, i) => (i % 2 ? html("code", {}, part) : part));

/** Only `trainmon ui` gives `checkpoint`, which has the path also after a resume. */
function wayOn({ last_good_checkpoint: good, checkpoint }) {
  if (!good) return ["No checkpoint from before the divergence is known."];
  const words = `The last good checkpoint is of step ${count(good.step)}`;
  const path = good.path ?? checkpoint?.path;
  return path ? [`${words}: `, html("code", {}, path)] : [`${words}.`];
}
