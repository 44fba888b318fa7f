// The run's events, the newest first.

import { byId, fill, html } from "./dom.js";
import { clock, count } from "./format.js";

const PAGE = 100;

let limit = PAGE;

export function showEvents(events) {
  fill(byId("events"), ...events.slice(-limit).reverse().map(row));
  fill(byId("latest-event"), events.at(-1)?.text);
  byId("to-events").hidden = !events.length;
  const earlier = byId("earlier-events");
  earlier.hidden = events.length <= limit;
  fill(earlier, `Show earlier events (${count(events.length - limit)})`);
  earlier.onclick = () => {
    limit *= 4;
    showEvents(events);
    if (earlier.hidden) byId("event-list").focus();
  };
}

function row({ kind, step, timestamp_seconds, text }) {
  return html(
    "li",
    { "data-kind": kind },
    html("span", { class: "text" }, text),
    html("small", { title: `step ${count(step)}` }, clock(timestamp_seconds, { seconds: true })),
  );
}
