// How the charts are looked at. It lives in the URL, so a reload or a link shows the same.

const SAVE_MS = 100; // browsers limit how often the address may change

const numberIn = (low, high, otherwise) => (texts) => {
  const value = parseFloat(texts[0]);
  return value >= low && value <= high ? value : otherwise;
};

// How each field is read from the values of its query parameter. With none, it has its default.
const FIELDS = {
  axis: ([text]) => (text === "time" ? "time" : "step"),
  from: numberIn(0, Number.MAX_SAFE_INTEGER, null), // in the axis's unit; null is the run's edge
  to: numberIn(0, Number.MAX_SAFE_INTEGER, null),
  smoothing: numberIn(0, 1, 0),
  find: ([text]) => text ?? "",
  log: (names) => names, // of series
  open: (titles) => titles, // of groups, like `closed`
  closed: (titles) => titles,
};

class View extends EventTarget {
  #saving;

  constructor() {
    super();
    const query = new URLSearchParams(location.search);
    for (const [field, read] of Object.entries(FIELDS)) this[field] = read(query.getAll(field));
  }

  get isZoomed() {
    return this.from !== null || this.to !== null;
  }

  change(fields) {
    Object.assign(this, fields);
    clearTimeout(this.#saving);
    this.#saving = setTimeout(() => this.#save(), SAVE_MS);
    this.dispatchEvent(new Event("change"));
  }

  #save() {
    const address = new URL(location.href);
    for (const [field, read] of Object.entries(FIELDS)) {
      address.searchParams.delete(field);
      if (this[field] === read([])) continue;
      for (const value of [this[field]].flat()) address.searchParams.append(field, value);
    }
    history.replaceState(null, "", address);
  }
}

export const view = new View();

/** A copy of `list` that has `item`, or lacks it. */
export const toggled = (list, item, isIn) =>
  list.filter((other) => other !== item).concat(isIn ? [item] : []);
