// What each series is called and how its values read, and how many of them fall into groups.

import { duration, joined, number } from "./format.js";

const SCALAR = "scalars/";
const MAX_UNGROUPED = 9;
const MAX_LOSSES_ON_TOP = 3;

const PACE = {
  step_seconds: {
    title: "Step time",
    format: duration,
    latest: (status) => status.seconds_per_step,
    note: ({ step_p95_seconds: p95, step_max_seconds: max }) =>
      p95 && joined(`p95 ${duration(p95)}`, `max ${duration(max)}`),
  },
  tokens_per_second: { title: "Tokens per second", latest: (status) => status.tokens_per_second },
  samples_per_second: { title: "Samples per second", latest: (s) => s.samples_per_second },
};

// Losses that may be no number by design: a record so far, or a score before the first evaluation.
const NOT_OF_TRAINING =
  /(^|[^a-z])(best|min|lowest|val|valid|validation|eval|dev|test|scale)([^a-z]|$)/;

/** 2 for the loss itself, 1 for a training loss by another name, such as lm_loss, and else 0. */
function lossRank(name) {
  const words = name.replace(/([a-z])([A-Z])/g, "$1 $2").toLowerCase();
  if (/^(train(ing)?[_/. -])?loss$/.test(words)) return 2;
  return Number(words.includes("loss") && !NOT_OF_TRAINING.test(words));
}

/** The names of the training losses among these scalars, the main one first. */
export const trainingLosses = (scalars) =>
  Object.keys(scalars).filter(lossRank).sort((a, b) => lossRank(b) - lossRank(a));

/** The series that these runs have and that get a chart, the loss first. */
export function seriesOf(histories) {
  const names = new Set(
    histories.flatMap(({ status, curves }) => [
      ...Object.keys(status?.scalars ?? {}).map((name) => SCALAR + name),
      ...Object.keys(PACE).filter((name) => status && PACE[name].latest(status) !== null),
      ...curves.series.keys(),
    ]),
  );
  if (names.has("tokens_per_second")) names.delete("samples_per_second"); // it has the same shape
  const scalars = [...names].filter((name) => name.startsWith(SCALAR)).map(scalar);
  const pace = Object.keys(PACE).filter((name) => names.has(name));
  return [
    ...scalars.toSorted((a, b) => lossRank(b.title) - lossRank(a.title)),
    ...pace.map((name) => ({ name, kind: "pace", format: number, ...PACE[name] })),
  ];
}

function scalar(name) {
  const title = name.slice(SCALAR.length);
  const latest = ({ scalars }) => (Object.hasOwn(scalars, title) ? scalars[title] : null);
  return { name, kind: "scalar", title, format: number, latest, isLoss: lossRank(title) > 0 };
}

/** A few series are all on top. Of many, the rest go into groups by the start of their names. */
export function grouped(series) {
  if (series.length <= MAX_UNGROUPED) return { top: series, groups: new Map() };
  const losses = series.filter(({ title }) => /loss/i.test(title)).slice(0, MAX_LOSSES_ON_TOP);
  const top = [...losses, ...series.filter(({ kind }) => kind === "pace")];
  const rest = series.filter((one) => !top.includes(one));
  const byStem = Map.groupBy(rest, ({ title }) => stem(title));
  const groups = new Map([...byStem].filter(([stem, members]) => stem && members.length > 1));
  const others = rest.filter(({ title }) => !groups.has(stem(title)));
  if (others.length) groups.set("Other scalars", others);
  return { top, groups };
}

const stem = (title) => (title.includes("/") ? title.split("/") : title.split(/[._\d\s-]/))[0];
