// The horizontal axis that all charts share: what part of the runs it shows, and its labels.

import { elapsed, stepLabels } from "./format.js";
import { linearScale, timeScale } from "./scale.js";
import { view } from "./view.js";

const LABEL_PIXELS = 6.5; // for each character
const LABEL_GAP_PIXELS = 20;

// A position is a place on the axis, in its unit.
const UNITS = {
  step: {
    finest: 1,
    narrowest: 4,
    position: (curves, step) => step,
    step: (curves, position) => position,
    scale: (from, to, count) => linearScale(from, to, { count, finest: 1 }),
    labels: stepLabels,
  },
  time: {
    finest: 1e-6,
    narrowest: 1e-4,
    position: (curves, step) => curves.secondsAt(step),
    step: (curves, position) => curves.stepAt(position),
    scale: timeScale,
    labels: (ticks) => ticks.map((tick) => elapsed(tick, 6)),
  },
};

/** The view's axis at one moment, over some runs' curves. */
export class Axis {
  name = view.axis;
  #unit = UNITS[view.axis];

  constructor(allCurves) {
    const ends = allCurves
      .filter((curves) => curves.lastStep !== null)
      .flatMap((c) => [this.position(c, c.firstStep), this.position(c, c.lastStep)]);
    [this.start, this.end] = ends.length ? [Math.min(...ends), Math.max(...ends)] : [0, 0];
    [this.from, this.to] = [view.from ?? this.start, view.to ?? this.end];
    if (this.from >= this.to) [this.from, this.to] = [this.start, this.end];
  }

  position(curves, step) {
    return this.#unit.position(curves, step);
  }

  /** The steps of one run that a zoomed view shows. An open end follows the run as it grows. */
  steps(curves) {
    if (!view.isZoomed) return null;
    const step = (position) => this.#unit.step(curves, position);
    const last = view.to === null ? Infinity : Math.ceil(step(this.to));
    return { first: Math.floor(step(this.from)), last };
  }

  /** A scale with as many labels as fit in so many pixels. */
  scale(pixels) {
    for (let count = 8; ; count--) {
      const scale = this.#unit.scale(this.from, this.to, count);
      const labels = this.#unit.labels(scale.ticks);
      const each = Math.max(...labels.map((label) => label.length)) * LABEL_PIXELS;
      const room = scale.place(scale.ticks[1]) - scale.place(scale.ticks[0]);
      const isCrowded = (room / 100) * pixels < each + LABEL_GAP_PIXELS;
      if (!isCrowded || count === 2) return { ...scale, labels };
    }
  }

  /** The position that lies this share of the way across. */
  at(share) {
    return this.from + share * (this.to - this.from);
  }

  showAll() {
    view.change({ from: null, to: null });
  }

  /** Shows this range, or as near to it as the runs reach. */
  show(from, to) {
    const { finest, narrowest } = this.#unit;
    const span = Math.max(to - from, narrowest);
    const left = Math.max(Math.min((from + to - span) / 2, this.end - span), this.start);
    const rounded = (position) => Number((Math.round(position / finest) * finest).toFixed(6));
    [from, to] = [rounded(left), rounded(left + span)];
    const reachesEnd = to + finest > this.end;
    const isWhole = reachesEnd && from - finest < this.start;
    view.change({ from: isWhole ? null : from, to: reachesEnd ? null : to });
  }

  /** A factor above 1 widens the range. `fixed` stays where it is on the screen. */
  zoom(factor, fixed = this.at(0.5)) {
    // However slight the gesture, rounding to whole steps must not undo it.
    const least = (Math.sign(factor - 1) * 2 * this.#unit.finest) / (this.to - this.from || 1);
    if (Math.abs(factor - 1) < Math.abs(least)) factor = 1 + least;
    this.show(fixed - (fixed - this.from) * factor, fixed + (this.to - fixed) * factor);
  }

  pan(share) {
    this.show(this.at(share), this.at(1 + share));
  }
}
