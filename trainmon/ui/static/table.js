// The table of all runs: searching it, turning its pages, and choosing runs to compare.

import { changeQuery, chosenKeys, colorOf, labelOf, MAX_CHOSEN, query } from "./address.js";
import { arrange, byId, fill, html } from "./dom.js";
import { count, joined, plural } from "./format.js";
import { followRuns } from "./listing.js";
import { Row } from "./row.js";
import { toggled } from "./view.js";

const search = byId("search");
let page = Math.min(Math.max(parseInt(query().get("page")) || 1, 1), 1e6);
let listing = null;
let rows = new Map(); // by key

search.value = (query().get("search") ?? "").slice(0, search.maxLength);
const refresh = followRuns(parameters, show);

search.oninput = () => turnTo(1);
byId("newer").onclick = () => turnTo(page - 1);
byId("older").onclick = () => turnTo(page + 1);
byId("clear").onclick = () => choose([]);
byId("compare").onclick = () => location.assign(`compare${location.search}`);
addEventListener("keydown", takeShortcut);

function parameters() {
  const chosen = chosenKeys().map((key) => ["run", key]);
  return new URLSearchParams([["search", search.value], ["page", page], ...chosen]);
}

function turnTo(number) {
  page = Math.max(number, 1);
  changeQuery({ search: search.value, page: page > 1 && page });
  scrollTo(0, 0);
  refresh();
}

function choose(keys) {
  changeQuery({ run: keys });
  showChoice();
}

function takeShortcut(event) {
  if (event.target === search || event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.key === "/") search.select();
  else if (event.key === "c" && chosenKeys().length) byId("compare").click();
  else return;
  event.preventDefault();
}

function show(answer) {
  listing = answer;
  const { total, live, found, pages } = listing;
  page = listing.page;
  const runs = found < total ? `${count(found)} of ${plural(total, "run")}` : plural(total, "run");
  fill(byId("about"), total > 0 && joined(runs, live > 0 && `${count(live)} live`));
  fill(byId("directory"), listing.directory);
  fill(byId("page"), `Page ${count(page)} of ${count(pages)}`);
  byId("empty").hidden = total > 0;
  byId("no-match").hidden = found > 0 || !total;
  byId("runs").hidden = !found;
  byId("pager").hidden = pages === 1;
  byId("newer").ariaDisabled = page === 1 || null; // unlike `disabled`, this keeps the focus
  byId("older").ariaDisabled = page === pages || null;
  search.hidden = !total;
  showRows();
  showChoice();
}

function showRows() {
  const focused = document.activeElement;
  const onChoice = (key, isChosen) => choose(toggled(chosenKeys(), key, isChosen));
  rows = new Map(listing.runs.map(({ key }) => [key, rows.get(key) ?? new Row(key, onChoice)]));
  for (const run of listing.runs) rows.get(run.key).show(run);
  arrange(byId("rows"), [...rows.values()].map((row) => row.element));
  if (focused !== document.activeElement) focused.focus({ preventScroll: true });
}

function showChoice() {
  const keys = chosenKeys();
  const hasRoom = keys.length < MAX_CHOSEN;
  rows.forEach((row, key) => row.showChoice({ isChosen: keys.includes(key), hasRoom }));
  const known = [...listing.runs, ...listing.chosen];
  const runs = keys.map((key) => known.find((run) => run.key === key)).filter(Boolean);
  const chip = (run) =>
    html("li", { class: "swatch", style: { "--tone": colorOf(run.key) } }, labelOf(run, runs));
  fill(byId("chosen"), ...runs.map(chip), !hasRoom && html("li", {}, `(at most ${MAX_CHOSEN})`));
  byId("tray").hidden = !keys.length;
}
