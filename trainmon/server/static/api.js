// Talks to one process: the one that answered first. Its port may later be another run's.

const TIMEOUT_SECONDS = 10;
const WAIT_SECONDS = 30; // under the minute after which proxies tend to hang up
const PROCESS = "Trainmon-Process";
// Where `trainmon ui` has a run's page. All its pages share one token.
const RUN_IN_UI = /runs\/[^/]+\/$/;
const TOKEN_KEY = `trainmon-token ${location.pathname.replace(RUN_IN_UI, "")}`;

export class OtherRunError extends Error {}

/** An answer that is no success. `detail` is the server's reason, unless a proxy answered. */
export class HttpError extends Error {
  constructor(code, detail) {
    super(detail ?? `HTTP ${code}`);
    Object.assign(this, { code, detail });
  }
}

let process = null; // a run's own server names itself in each answer, and `trainmon ui` does not

/** A run's own server may have such a path too, behind a proxy. */
export const isServedByUi = () => RUN_IN_UI.test(location.pathname) && !process;

export const token = () => sessionStorage.getItem(TOKEN_KEY);

export const keepToken = (token) => sessionStorage.setItem(TOKEN_KEY, token);

/** Moves a token from the address bar, where it would be copied and shared, into this tab. */
export function takeTokenFromAddress() {
  const token = new URLSearchParams(location.hash.slice(1).replaceAll("+", "%2B")).get("token");
  if (token === null) return false;
  history.replaceState(null, "", location.pathname + location.search);
  keepToken(token);
  return true;
}

export async function get(path, { timeoutSeconds = TIMEOUT_SECONDS, isSigned = false } = {}) {
  const signal = AbortSignal.timeout(timeoutSeconds * 1000);
  const headers = isSigned ? signature() : {};
  const response = await fetch(path, { cache: "no-store", headers, signal });
  await requireSuccess(response);
  process ??= response.headers.get(PROCESS);
  if (response.headers.get(PROCESS) !== process) throw new OtherRunError();
  return response.json();
}

/** A plain link would not do, as it can't carry the token. */
export async function getFile(path) {
  const response = await fetch(path, { cache: "no-store", headers: signature() });
  await requireSuccess(response);
  return response.blob();
}

async function requireSuccess(response) {
  if (response.ok) return;
  const { detail } = await response.json().catch(() => ({}));
  throw new HttpError(response.status, detail);
}

/** Resolves to the run's final figures when it ends, or to null if the wait is cut short. */
export async function readEnding() {
  if (!process) return null;
  let response;
  do response = await fetch(`ending/${process}`);
  while (response.status === 204);
  return response.ok ? response.json() : null;
}

/**
 * Sends a command to the process whose status the person saw.
 * Resolves to the HTTP status and a body that is either a request or `{detail}`.
 */
export async function send(action, status, parameters = {}) {
  await get("status"); // throws, unless this is still our process
  const query = new URLSearchParams({ wait: WAIT_SECONDS, ...parameters });
  const response = await fetch(`${action}?${query}`, {
    method: "POST",
    headers: { ...signature(), ...(status.process_id && { [PROCESS]: status.process_id }) },
    signal: AbortSignal.timeout((WAIT_SECONDS + TIMEOUT_SECONDS) * 1000),
  });
  return { code: response.status, body: await response.json() };
}

const signature = () => (token() ? { Authorization: `Bearer ${token()}` } : {});
