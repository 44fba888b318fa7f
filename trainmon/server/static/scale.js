// A scale has `place(value)`, from 0 to 100, and `ticks`, the round values worth a label.

const DECIMAL_STRIDES = [1, 2, 5, 10];
const TIME_STRIDES = [1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800].concat(
  [1, 2, 3, 6, 12, 24, 48, 96].map((hours) => hours * 3600),
);

/** About `count` ticks, no closer than `finest`. */
export function linearScale(low, high, { count = 5, finest = 0 } = {}) {
  const rough = Math.max(high / count - low / count, finest);
  const magnitude = 10 ** Math.floor(Math.log10(rough));
  const stride = magnitude * DECIMAL_STRIDES.find((factor) => factor * magnitude >= rough);
  return scale(low, high, stride);
}

export function timeScale(low, high, count = 5) {
  const rough = (high - low) / count;
  if (rough < 1) return linearScale(low, high, { count, finest: 1e-6 });
  const stride = TIME_STRIDES.find((seconds) => seconds >= rough);
  return scale(low, high, stride ?? Math.ceil(rough / 86400) * 86400);
}

/** Leaves room around the values, and keeps a constant or all but constant line flat. */
export function valueScale(low, high) {
  const room = Math.max(high / 12 - low / 12, Math.abs(high) / 200) || 1;
  const floor = low >= 0 ? 0 : -Number.MAX_VALUE;
  return linearScale(Math.max(low - room, floor), Math.min(high + room, Number.MAX_VALUE));
}

export function logScale(low, high) {
  const [bottom, top] = [Math.log10(low) - 0.05, Math.log10(high) + 0.05];
  const exponents = linearScale(bottom, top, { finest: top - bottom > 2 ? 1 : 0 });
  return {
    place: (value) => Math.max(exponents.place(Math.log10(value)), 0), // zero lies on the floor
    ticks: exponents.ticks.map((exponent) => Number((10 ** exponent).toPrecision(2))),
  };
}

function scale(low, high, stride) {
  const first = Math.ceil(low / stride);
  const length = Math.floor(high / stride) - first + 1;
  return {
    // In halves, because the whole span of a diverged run may exceed the largest number.
    place: (value) => (high > low ? ((value / 2 - low / 2) / (high / 2 - low / 2)) * 100 : 100),
    ticks: Array.from({ length }, (_, index) => (first + index) * stride + 0), // + 0 mends -0
  };
}
