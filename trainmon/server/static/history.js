// One run's curves and events, kept up to date with as little reading as will do.

import { get, HttpError } from "./api.js";
import { Curves } from "./curves.js";
import { isOver } from "./health.js";

const POINTS = 500;
const EVERYTHING = { first: 0, last: Infinity };
const TIMEOUT_SECONDS = 60; // the server paces its reads
const LAG_SECONDS = 90; // the status may show an end before the history does, on NFS by a minute

export class History {
  /** The whole run, and in more detail the part that is zoomed into. */
  curves = new Curves();
  /** The run's latest status, if the owner has it. It knows of values and events first. */
  status = null;
  /** The server answered the last update with an error. */
  isUnreadable = false;
  /** The zoomed part could not be fetched, so it is as coarse as the whole. */
  lacksDetail = false;

  #base;
  #whole = new Curves();
  #detail = null; // {first, last, curves}, and the `whole` that it was fetched with
  #events = [];
  #eventsReadAt = null;
  #finalOf = null; // the process whose end has been read. Until a restart, only zooming fetches
  #isClosed = false;

  /** `base` is the URL of the run's page. `label` and `color` tell it from others on a chart. */
  constructor(base = "", { label = "", color = "" } = {}) {
    this.#base = base;
    Object.assign(this, { label, color });
  }

  get whole() {
    return this.#whole;
  }

  /** Oldest first. */
  get events() {
    return [...this.#events, ...this.#unstoredEvents()];
  }

  async update() {
    // Only `trainmon ui` gives a state. A run's own server hands its end to `close`.
    const { state, process_id: process, timestamp_seconds: seen } = this.status ?? {};
    const isFinal = isOver(state) && Date.now() / 1000 - seen > LAG_SECONDS;
    const finalOf = isFinal ? String(process) : null;
    if (this.#isClosed || (finalOf && finalOf === this.#finalOf)) return;
    try {
      await this.#read(finalOf);
      this.isUnreadable = false;
    } catch (error) {
      this.isUnreadable = error instanceof HttpError && !this.#isClosed;
    }
  }

  async #read(finalOf) {
    const known = { ...EVERYTHING, curves: this.#whole, whole: this.#whole };
    const isNew = this.#whole.lastStep === null;
    const whole = await (isNew ? this.#fetch(EVERYTHING) : this.#follow(known));
    const events = await this.#followEvents(whole, finalOf);
    if (this.#isClosed) return;
    [this.#whole, this.#events, this.#finalOf] = [whole, events, finalOf];
    this.#join();
  }

  /** Gets the detail of the steps `{first, last}`, or of none. Tells whether there is more now. */
  async focus(range) {
    const isNeeded = range && this.#whole.width > 1;
    const serves = isNeeded && this.#detailServes(range);
    const isCurrent = serves && this.#detailIsCurrent(range);
    let curves = null;
    if (!isNeeded) this.#detail = null;
    else if (!isCurrent && !this.#isClosed) {
      const { first, last } = serves ? this.#detail : range;
      const whole = this.#whole;
      curves = await (serves ? this.#follow(this.#detail) : this.#fetch(range)).catch(() => null);
      if (curves) this.#detail = { first, last, curves, whole };
    }
    this.lacksDetail = Boolean(isNeeded && !isCurrent && !curves);
    this.#join();
    return Boolean(curves);
  }

  /** Takes the last words of a run whose server is about to go. */
  close(past) {
    [this.#isClosed, this.isUnreadable] = [true, false];
    if (!past) return;
    [this.#whole, this.#events] = [Curves.parse(past.curves), past.events];
    this.#join();
  }

  #join() {
    if (this.#detail?.curves.revision !== this.#whole.revision) this.#detail = null;
    const { first, last, curves } = this.#detail ?? {};
    this.curves = curves ? this.#whole.with(curves, first, last) : this.#whole;
  }

  /** Whether the detail at hand spans this range, and is fine enough for it. */
  #detailServes(range) {
    if (!this.#detail) return false;
    const { first, last, curves } = this.#detail;
    const buckets = (this.#lastStepOf(range) - range.first) / curves.width;
    const isFine = curves.width === 1 || buckets >= POINTS / 2 - 2;
    return first <= range.first && last >= range.last && isFine;
  }

  #detailIsCurrent(range) {
    const { curves, whole } = this.#detail;
    if (this.#isClosed) return curves.lastStep >= this.#lastStepOf(range);
    return whole === this.#whole || whole.unsettledStep > range.last;
  }

  #lastStepOf(range) {
    return Math.min(range.last, this.#whole.lastStep);
  }

  /** Adds the tail to what is known, unless that is out of date or has grown too long. */
  async #follow({ first, last, curves, whole }) {
    const { width, revision } = curves;
    const bucket = (step) => Math.floor(step / width);
    const start = Math.max(bucket(whole.unsettledStep) * width, first);
    const tail = await this.#fetch({ first: start, last, width });
    const buckets = bucket(Math.min(tail.lastStep, last)) - bucket(Math.max(tail.firstStep, first));
    if (tail.revision === revision && buckets < POINTS) return curves.with(tail, start, last);
    return this.#fetch({ first, last });
  }

  async #fetch({ first, last, width = 0 }) {
    const query = { first, ...(last < Infinity && { last }), width, points: POINTS };
    return Curves.parse(await this.#get(`curves?${new URLSearchParams(query)}`));
  }

  /** The status tells when there are new events. Without one, new steps may mean so. */
  async #followEvents(whole, finalOf) {
    const known = whole.revision === this.#whole.revision ? this.#events : [];
    const progress = this.status ? [this.status.state, whole.gaps.length] : whole.lastStep;
    const mark = [whole.revision, finalOf, progress].join();
    if (mark === this.#eventsReadAt && !this.#unstoredEvents().length) return known;
    const later = await this.#get(`events?after=${known.at(-1)?.timestamp_seconds ?? 0}`);
    this.#eventsReadAt = mark;
    return [...known, ...later];
  }

  #unstoredEvents() {
    const storedUntil = this.#events.at(-1)?.timestamp_seconds ?? -Infinity;
    return (this.status?.events ?? []).filter((event) => event.timestamp_seconds > storedUntil);
  }

  #get(path) {
    return get(this.#base + path, { timeoutSeconds: TIMEOUT_SECONDS });
  }
}
