// One answer of GET /curves, as lists of records that are in the order of their steps.

const LATE_SECONDS = 3; // values from a GPU reach the history a little after their step

export class Curves {
  static parse(answer) {
    const { step: steps, timestamp_seconds: timestamps } = answer.clock;
    let latest = -Infinity; // the clocks of two hosts may disagree, but the axis must not go back
    return Object.assign(new Curves(), {
      width: answer.width,
      firstStep: answer.first_step,
      lastStep: answer.last_step,
      revision: answer.revision,
      isCoarse: answer.is_coarse,
      gaps: answer.gaps.map(([step, lastStep]) => ({ step, lastStep })),
      clock: steps.map((step, i) => ({ step, time: (latest = Math.max(latest, timestamps[i])) })),
      series: new Map(Object.entries(answer.series).map(([name, s]) => [name, parseSeries(s)])),
    });
  }

  width = 1;
  firstStep = null;
  lastStep = null;
  gaps = [];
  clock = [];
  series = new Map();

  /** A copy with the records of `other`, which was fetched for the steps `first` to `last`. */
  with(other, first, last) {
    const { width } = other; // an answer has whole buckets
    const start = first - (first % width);
    const end = Math.min((Math.floor(last / width) + 1) * width - 1, other.lastStep);
    const splice = (outer = [], inner = []) => [
      ...outer.filter((record) => (record.lastStep ?? record.step) < start),
      ...inner,
      ...outer.filter((record) => record.step > end),
    ];
    const series = new Map();
    for (const name of new Set([...this.series.keys(), ...other.series.keys()])) {
      const [outer, inner] = [this.series.get(name), other.series.get(name)];
      const buckets = splice(outer?.buckets, inner?.buckets);
      series.set(name, { buckets, faults: splice(outer?.faults, inner?.faults) });
    }
    const gaps = [...this.gaps, ...other.gaps].filter(
      (gap, i, all) => !all.slice(i + 1).some((later) => later.step === gap.step),
    );
    const clock = splice(this.clock, other.clock);
    const lastStep = Math.max(this.lastStep, other.lastStep);
    return Object.assign(new Curves(), this, { series, gaps, clock, lastStep });
  }

  /** The Unix time from which `secondsAt` counts. */
  get origin() {
    return this.clock[0]?.time ?? 0;
  }

  /** From this step on, values may still be added. */
  get unsettledStep() {
    return Math.floor(this.stepAt(this.secondsAt(this.lastStep) - LATE_SECONDS));
  }

  secondsAt(step) {
    return interpolate(this.clock, "step", "time", step) - this.origin;
  }

  stepAt(seconds) {
    return interpolate(this.clock, "time", "step", seconds + this.origin);
  }
}

function parseSeries(series) {
  const buckets = series.step.map((step, i) => ({
    step,
    lastStep: series.last_step[i],
    count: series.count[i],
    mean: series.mean[i],
    low: series.low[i],
    lowStep: series.low_step[i],
    high: series.high[i],
    highStep: series.high_step[i],
  }));
  return { buckets, faults: series.not_finite.map(([step]) => ({ step })) };
}

function interpolate(records, known, wanted, value) {
  if (!records.length) return 0;
  let [low, high] = [0, records.length - 1];
  while (high - low > 1) {
    const middle = (low + high) >> 1;
    if (records[middle][known] <= value) low = middle;
    else high = middle;
  }
  const [before, after] = [records[low], records[high]];
  const share = (value - before[known]) / (after[known] - before[known]) || 0;
  return before[wanted] + Math.min(Math.max(share, 0), 1) * (after[wanted] - before[wanted]);
}
