// What one run shows of one series in the view: buckets, a smoothed line, and values to point at.

import { view } from "./view.js";

const WIDEST_SMOOTHING = 0.04; // of the view's width
const SPARSE = 0.5; // values for each step

export class Trace {
  #points;

  constructor(history, series, axis) {
    const { curves } = history;
    const { buckets } = curves.series.get(series.name) ?? { buckets: [] };
    const at = (step) => axis.position(curves, step);
    const isInView = (first, last = first) => at(last) >= axis.from && at(first) <= axis.to;
    const shown = buckets.filter((bucket) => isInView(bucket.step, bucket.lastStep));

    this.history = history;
    this.at = at;
    this.isByTime = axis.name === "time";
    this.isEmpty = !buckets.length;
    this.last = buckets.findLast((bucket) => bucket.count);
    this.gaps = curves.gaps.filter((gap) => isInView(gap.step, gap.lastStep));
    this.faults = faultsOf(curves, series)
      .filter((fault) => isInView(fault.step))
      .map((fault) => ({ ...fault, position: at(fault.step) }));
    /** Runs of buckets that the line joins. Each bucket has gained `position` and `level`. */
    this.stretches = unbroken(shown, this.gaps).map((stretch) =>
      stretch.map((b) => ({ position: at((b.step + b.lastStep) / 2), level: b.mean, ...b })),
    );
    this.buckets = this.stretches.flat();
    this.isSparse = isSparse(buckets);
    const reach = view.smoothing ** 2 * WIDEST_SMOOTHING * (axis.to - axis.from);
    if (reach) for (const stretch of this.stretches) smooth(stretch, reach);
  }

  /** Where the line ends, if that is in view. */
  get tip() {
    const end = this.buckets.at(-1);
    return end && end.step === this.last.step ? { position: end.position, value: end.level } : null;
  }

  /** Real values at their own steps: each bucket's extremes, and what was not finite. */
  get points() {
    const point = (bucket, step, value) => ({ step, value, bucket, position: this.at(step) });
    return (this.#points ??= this.buckets
      .flatMap((b) => [
        point(b, b.lowStep, b.low),
        ...(b.highStep === b.lowStep ? [] : [point(b, b.highStep, b.high)]),
      ])
      .concat(this.faults.map((fault) => ({ ...fault, value: null })))
      .sort((a, b) => a.step - b.step));
  }
}

/** What is not finite from the start, such as a best score so far, is only a placeholder. */
export function faultsOf(curves, { name, isLoss }) {
  const { buckets = [], faults = [] } = curves.series.get(name) ?? {};
  const finiteFrom = buckets.find((bucket) => bucket.count)?.step ?? Infinity;
  return faults.map(({ step }) => ({ step, isPlaceholder: !isLoss && step <= finiteFrom }));
}

/** The line breaks at a gap in the history, and where nothing was finite. */
function unbroken(buckets, gaps) {
  const stretches = [[]];
  for (const bucket of buckets) {
    const previous = stretches.at(-1).at(-1);
    const isBetween = (gap) => gap.step > previous.lastStep && gap.lastStep < bucket.step;
    if (!bucket.count || (previous && gaps.some(isBetween))) stretches.push([]);
    if (bucket.count) stretches.at(-1).push(bucket);
  }
  return stretches.filter((stretch) => stretch.length);
}

/** Whether most steps between its finite values have none, as with the scores of evaluations. */
function isSparse(allBuckets) {
  const buckets = allBuckets.filter((bucket) => bucket.count);
  if (!buckets.length) return false;
  const values = buckets.reduce((sum, bucket) => sum + bucket.count, 0);
  return values === 1 || values < SPARSE * (buckets.at(-1).lastStep - buckets[0].step);
}

/** An exponential average over both sides, so the line does not lag behind its values. */
function smooth(buckets, reach) {
  const oneWay = (list) => {
    let [mean, weight, position] = [0, 0, list[0].position];
    return list.map((bucket) => {
      const earlier = weight * Math.exp(-Math.abs(bucket.position - position) / reach);
      [weight, position] = [earlier + bucket.count, bucket.position];
      mean = mean * (earlier / weight) + bucket.mean * (bucket.count / weight);
      return { mean, weight };
    });
  };
  const [forward, backward] = [oneWay(buckets), oneWay(buckets.toReversed()).reverse()];
  buckets.forEach((bucket, i) => {
    const share = forward[i].weight / (forward[i].weight + backward[i].weight);
    bucket.level = forward[i].mean * share + backward[i].mean * (1 - share);
  });
}
