// The part of the view that the ui's pages keep in the URL. The charts keep their own beside it.

export const MAX_CHOSEN = 8;

export const query = () => new URLSearchParams(location.search);

/** Each value is a text or a list of texts. An empty one leaves the address. */
export function changeQuery(fields) {
  const address = new URL(location.href);
  for (const [name, values] of Object.entries(fields)) {
    address.searchParams.delete(name);
    for (const value of [values].flat().filter(Boolean)) address.searchParams.append(name, value);
  }
  history.replaceState(null, "", address);
}

/** The keys of the runs to compare. */
export const chosenKeys = () => [...new Set(query().getAll("run"))].slice(0, MAX_CHOSEN);

export const colorOf = (key) => `var(--run-${chosenKeys().indexOf(key) + 1})`;

export const pageOf = (key) => `runs/${encodeURIComponent(key)}/`;

/** A run's name, and its id too where another of `runs` has that name. */
export function labelOf(run, runs) {
  const isShared = runs.some((other) => other !== run && other.name === run.name);
  return isShared ? `${run.name} (${run.short_id})` : run.name;
}
