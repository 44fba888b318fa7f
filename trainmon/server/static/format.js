// Numbers for people. An unknown figure, null, stays unknown: it comes back as null.

const ifKnown = (format) => (value) => (value == null ? null : format(value));
const digits = (value, count) => Number(value.toPrecision(count));
const padded = (value) => String(value).padStart(2, "0");

export const compact = new Intl.NumberFormat("en", {
  notation: "compact",
  maximumSignificantDigits: 4,
}).format;

export const count = ifKnown((value) => value.toLocaleString("en"));

export const plural = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;

// Rounds down, so that nothing shows as 100% before it is.
export const percent = ifKnown((ratio) => `${Math.floor(ratio * 1000 + 1e-9) / 10}%`);

export const bytes = ifKnown((value) => `${digits(value / 2 ** 30, 3)} GiB`);

export const number = ifKnown((value) => {
  if (typeof value === "string") return value; // NaN and the infinities
  const size = Math.abs(value);
  if (size && (size < 1e-3 || size >= 1e15)) return digits(value, 3).toExponential();
  return size >= 1e5 ? compact(value) : value.toLocaleString("en", { maximumSignificantDigits: 4 });
});

export const duration = ifKnown((seconds) => {
  if (seconds < 1e-6) return "0s";
  if (seconds < 0.9995) return `${digits(seconds * 1000, 3)}ms`;
  if (seconds < 59.95) return `${digits(seconds, 3)}s`;
  const whole = Math.round(seconds);
  const [days, hours, minutes] = [86400, 3600, 60].map((unit) => Math.floor(whole / unit));
  if (days) return `${days}d ${padded(hours % 24)}h`;
  if (hours) return `${hours}h ${padded(minutes % 60)}m`;
  return `${minutes}m ${padded(whole % 60)}s`;
});

export const wholeDuration = ifKnown((seconds) => duration(Math.round(seconds)));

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
