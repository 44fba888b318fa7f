// Numbers for people. An unknown figure, null, stays unknown: it comes back as null.

const ifKnown = (format) => (value, extra) => (value == null ? null : format(value, extra));
const digits = (value, count) => Number(value.toPrecision(count));
const padded = (value) => String(value).padStart(2, "0");

// Making a formatter takes far longer than using one.
const formatters = new Map();
function significant(value, count, notation = "standard") {
  const key = `${count} ${notation}`;
  if (!formatters.has(key)) {
    formatters.set(key, new Intl.NumberFormat("en", { notation, maximumSignificantDigits: count }));
  }
  return formatters.get(key).format(value);
}

export const count = ifKnown((value) => significant(value, 21));

export const plural = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;

// Rounds down, so that nothing shows as 100% before it is.
export const percent = ifKnown((ratio) => `${Math.floor(ratio * 1000 + 1e-9) / 10}%`);

export const bytes = ifKnown((value) => `${digits(value / 2 ** 30, 3)} GiB`);

/** `extra` asks for so many more digits than usual, here and in `duration`. */
export const number = ifKnown((value, extra = 0) => {
  if (typeof value === "string") return value; // NaN and the infinities
  const size = Math.abs(value);
  if (size && (size < 1e-3 || size >= 1e15)) return digits(value, 3 + extra).toExponential();
  return significant(value, 4 + extra, size >= 1e5 ? "compact" : "standard");
});

export const duration = ifKnown((seconds, extra = 0) => {
  if (seconds < 1e-6) return "0s";
  if (seconds < 0.9995e-3) return `${digits(seconds * 1e6, 3 + extra)}µs`;
  if (seconds < 0.9995) return `${digits(seconds * 1000, 3 + extra)}ms`;
  if (seconds < 59.95 || extra) return `${digits(seconds, 3 + extra)}s`;
  const whole = Math.round(seconds);
  const [days, hours, minutes] = [86400, 3600, 60].map((unit) => Math.floor(whole / unit));
  if (days) return `${days}d ${padded(hours % 24)}h`;
  if (hours) return `${hours}h ${padded(minutes % 60)}m`;
  return `${minutes}m ${padded(whole % 60)}s`;
});

export const wholeDuration = ifKnown((seconds) => duration(Math.round(seconds)));

/** Down to the second, but without the units that are zero: "2h", "2h 30m", "2h 0.5s". */
export function elapsed(seconds, decimals = 3) {
  const exact = Number(seconds.toFixed(decimals));
  const parts = [
    [Math.floor(exact / 86400), "d"],
    [Math.floor(exact / 3600) % 24, "h"],
    [Math.floor(exact / 60) % 60, "m"],
    [Number((exact % 60).toFixed(decimals)), "s"],
  ].filter(([amount]) => amount);
  return parts.map((part) => part.join("")).join(" ") || "0s";
}

/** Short labels such as 1.25M where those are exact, and else every digit. */
export function stepLabels(steps) {
  const areShort = steps.every((step) => digits(step, 3) === step);
  return steps.map((step) => (areShort ? significant(step, 3, "compact") : count(step)));
}

/** Adds digits until no two labels are the same. */
export function distinctLabels(values, format) {
  for (let extra = 0; ; extra++) {
    const labels = values.map((value) => format(value, extra));
    if (new Set(labels).size === labels.length || extra === 12) return labels;
  }
}

/** A Unix time in the reader's zone, with the date unless it is today. */
export function clock(timestampSeconds, { seconds = false } = {}) {
  const moment = new Date(timestampSeconds * 1000);
  const today = moment.toDateString() === new Date().toDateString();
  return moment.toLocaleString([], {
    ...(!today && { month: "short", day: "numeric" }),
    hour: "numeric",
    minute: "2-digit",
    ...(seconds && today && { second: "2-digit" }),
  });
}

export const joined = (...parts) => parts.filter(Boolean).join(" · ");
