// Talks to one process: the one that answered first. Its port may later be another run's.

const TIMEOUT_SECONDS = 10;
const WAIT_SECONDS = 30; // under the minute after which proxies tend to hang up
const TOKEN_KEY = `trainmon-token ${location.pathname}`;

export class OtherRunError extends Error {}

let known = { history_id: null, readings_per_point: 1, points: [] };

export const keepToken = (token) => sessionStorage.setItem(TOKEN_KEY, token);

/** Moves a token from the address bar, where it would be copied and shared, into this tab. */
export function takeTokenFromAddress() {
  const token = new URLSearchParams(location.hash.slice(1).replaceAll("+", "%2B")).get("token");
  if (token === null) return false;
  history.replaceState(null, "", location.pathname + location.search);
  keepToken(token);
  return true;
}

export async function readRun() {
  const start = Math.max(known.points.length - 1, 0); // the last point is still growing
  const news = await readHistory(start);
  if (start && news.readings_per_point !== known.readings_per_point) known = await readHistory(0);
  else known = { ...news, points: [...known.points.slice(0, start), ...news.points] };
  return { points: known.points, status: await get("status") };
}

/** Resolves to the run's final figures when it ends, or to null if the wait is cut short. */
export async function readEnding() {
  let response;
  do response = await fetch(`ending/${known.history_id}`);
  while (response.status === 204);
  if (!response.ok) return null;
  const { status, history } = await response.json();
  return { status, points: history.points };
}

/** Resolves to the HTTP status and a body that is either a request or `{detail}`. */
export async function send(action) {
  await readHistory(known.points.length); // throws, unless this is still our process
  const token = sessionStorage.getItem(TOKEN_KEY);
  const response = await fetch(`${action}?wait=${WAIT_SECONDS}`, {
    method: "POST",
    headers: token ? { Authorization: `Bearer ${token}` } : {},
    signal: AbortSignal.timeout((WAIT_SECONDS + TIMEOUT_SECONDS) * 1000),
  });
  return { code: response.status, body: await response.json() };
}

export const readRequest = (id) => get(`requests/${id}`);

async function readHistory(start) {
  const excerpt = await get(`history?start=${start}`);
  if (known.history_id && excerpt.history_id !== known.history_id) throw new OtherRunError();
  return excerpt;
}

async function get(path) {
  const signal = AbortSignal.timeout(TIMEOUT_SECONDS * 1000);
  const response = await fetch(path, { cache: "no-store", signal });
  if (!response.ok) throw new Error(`HTTP ${response.status}`);
  return response.json();
}
